//! Compiles the integer layers of a quantised model to programs.
//!
//! A [`network`] has each node as a [`layer`]. The common search groups layers into steps, at the costs
//! that [`offer`] gives. Each step gets a [`tiling`], from which [`emit`] writes its instructions, and
//! [`link`] orders them and derives their tokens.

mod emit;
mod filter;
mod group;
mod homes;
mod layer;
mod layout;
mod link;
mod network;
mod offer;
mod patch;
mod ring;
mod schedule;
mod stem;
mod sweep;
mod tiling;

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError},
};

use fewmul_compiler::{
    Alternative, Compiler, Decision, DeviceError, Failure, Goal, Plan, Segment,
    integer::{Reasons, Recognised, recognise},
};
use fewmul_ir::{
    Budget, NodeId, Op, TypedGraph,
    ops::{Arithmetic, Integer},
};

pub(crate) use self::{layer::excess, link::Linked, network::Network};
use self::{offer::Target, tiling::Tiling};
use crate::{Architecture, Runtime, device::Device};

pub(crate) type Step = fewmul_compiler::Step<Option<Tiling>>;

/// The multiply-adds of a node by its definition, for the whole batch.
pub(crate) fn macs(graph: &TypedGraph, id: NodeId) -> u64 {
    match &graph[id].op {
        Op::Integer(Integer { arithmetic: Arithmetic::Filter(layer), .. }) => {
            layer.macs() * graph.shape(id)[0] as u64
        }
        _ => 0,
    }
}

/// An accelerator, and the compiler for it.
pub struct Fpga {
    name: &'static str,
    architecture: Architecture,
    runtime: Arc<Runtime>,
}

impl Fpga {
    /// Compiles for `architecture`, and runs on `device`, which reports call `name`.
    pub fn new(name: &'static str, architecture: &Architecture, device: Box<dyn Device>) -> Self {
        let runtime = Arc::new(Runtime::new(device, architecture.cores()));
        Self { name, architecture: architecture.clone(), runtime }
    }

    /// What it compiles for.
    pub fn architecture(&self) -> &Architecture {
        &self.architecture
    }

    /// What reports call it.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Gives the accelerator each node that it takes, and `others` the rest.
    pub fn plan(
        &self,
        graph: &TypedGraph,
        others: &[&dyn Compiler],
        goal: &Goal,
        budget: Budget,
    ) -> Result<Plan, Failure> {
        // An integer layer that is refused goes back to floats, which the other devices are fast at.
        let mut kept = Reasons::new();
        let late = Mutex::new(Reasons::new());
        let late_refusals = || late.lock().unwrap_or_else(PoisonError::into_inner).clone();
        loop {
            let Recognised { graph, mut reasons, origins } =
                recognise(graph, kept.clone(), budget)?;
            let (mut refusals, count) =
                (Network::new(&graph, &self.architecture).refusals, kept.len());
            let known = late_refusals();
            let late_refusal = |(id, _)| Some((id, known.get(graph.result_name(id))?.clone()));
            refusals.extend(graph.operations().filter_map(late_refusal));
            for (&id, reason) in &mut refusals {
                let name = graph.result_name(id);
                if let Some(origin) =
                    origins.get(name).filter(|_| matches!(graph[id].op, Op::Integer(_)))
                {
                    kept.insert(origin.clone(), reason.clone());
                } else if let Some(better) = reasons.remove(name) {
                    *reason = better;
                }
            }
            if kept.len() == count {
                let own = Refusing { fpga: self, refusals, late: &late };
                let devices = [&[&own as &dyn Compiler], others].concat();
                let plan = Plan::build_as_it_is(&devices, &graph, goal, budget);
                if plan.is_ok() || late_refusals().len() == known.len() {
                    return plan;
                }
            }
        }
    }
}

/// The compiler for one graph, whose nodes it has looked at.
struct Refusing<'a> {
    fpga: &'a Fpga,
    refusals: HashMap<NodeId, String>,
    /// Those that show only in a segment, for the next attempt.
    late: &'a Mutex<Reasons>,
}

impl Compiler for Refusing<'_> {
    fn refusal(&self, _: &TypedGraph, node: NodeId) -> Option<Alternative> {
        Some(Alternative::new(self.fpga.name, self.refusals.get(&node)?))
    }

    fn compile(
        &self,
        graph: TypedGraph,
        goal: &Goal,
        earlier: &[Decision],
        budget: &mut Budget,
    ) -> Result<Segment, Failure> {
        // A segment's inputs are laid out afresh, which can move a group across a word's edge.
        let network = Arc::new(Network::new(&graph, &self.fpga.architecture));
        if let Some((&id, reason)) = network.refusals.iter().min() {
            let mut late = self.late.lock().unwrap_or_else(PoisonError::into_inner);
            late.insert(graph.result_name(id).to_owned(), reason.clone());
            let problem = format!("'{}' cannot be compiled: {reason}", graph[id].label());
            return Err(DeviceError::Failed(problem).into());
        }
        Target { fpga: self.fpga, network }.compile(graph, goal, earlier, budget)
    }
}
