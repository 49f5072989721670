//! The accelerator as a device of a plan: which nodes it takes, and what it offers the search for them.

mod candidates;
mod templates;

use std::{collections::HashMap, sync::Arc};

use fewmul_compiler::{
    Alternative, BuildError, Compiler, Failure, Goal, Plan, Segment, SegmentRequest,
    integer::{Reasons, Recognised, recognise},
};
use fewmul_ir::{Budget, NodeId, Op, TypedGraph};

use self::candidates::SegmentBackend;
use crate::{
    Architecture, Runtime,
    compiler::{network::Network, tiling::Tiling},
    device::Device,
};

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

    /// The architecture that it compiles for.
    pub fn architecture(&self) -> &Architecture {
        &self.architecture
    }

    /// The device's name in reports.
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
        // An integer layer that is declined goes back to floats, which the other devices are fast at.
        let mut in_float = Reasons::new();
        // The nodes that an earlier attempt declined only once it had cut their segment out.
        let mut late = Reasons::new();
        loop {
            let Recognised { graph, mut reasons, origins } =
                recognise(graph, in_float.clone(), budget)?;
            let mut declined = Network::new(&graph, &self.architecture, Tiling::exists).declined;
            let late_reason = |(id, _)| Some((id, late.get(graph.result_name(id))?.clone()));
            declined.extend(graph.operations().filter_map(late_reason));
            let count = in_float.len();
            for (&id, reason) in &mut declined {
                let name = graph.result_name(id);
                if let (Op::Integer(_), Some(origin)) = (&graph[id].op, origins.get(name)) {
                    in_float.insert(origin.clone(), reason.clone());
                } else if let Some(better) = reasons.remove(name) {
                    *reason = better;
                }
            }
            if in_float.len() > count {
                continue;
            }
            let own = GraphCompiler { fpga: self, declined };
            let devices = [&[&own as &dyn Compiler], others].concat();
            match Plan::build_as_it_is(&devices, &graph, goal, budget) {
                Err(BuildError::Declined { result, reason, .. }) if !late.contains_key(&result) => {
                    late.insert(result, reason);
                }
                plan => return Ok(plan?),
            }
        }
    }
}

/// The compiler for one graph, with the reason for each node of it that the accelerator declines.
struct GraphCompiler<'a> {
    fpga: &'a Fpga,
    declined: HashMap<NodeId, String>,
}

impl Compiler for GraphCompiler<'_> {
    fn decline_reason(&self, _: &TypedGraph, node: NodeId) -> Option<Alternative> {
        Some(Alternative::new(self.fpga.name, self.declined.get(&node)?))
    }

    fn compile(&self, request: SegmentRequest) -> Result<Segment, BuildError> {
        // A segment's inputs are laid out afresh, which can move a group across a word's edge.
        let graph = &request.graph;
        let network = Arc::new(Network::new(graph, &self.fpga.architecture, Tiling::exists));
        if let Some((&id, reason)) = network.declined.iter().min() {
            let (label, result) = (graph[id].label().into(), graph.result_name(id).into());
            return Err(BuildError::Declined { label, result, reason: reason.clone() });
        }
        SegmentBackend { fpga: self.fpga, network }.compile(request)
    }
}
