//! The accelerator as a device of a plan: which nodes it takes, and what it offers the search for them.

mod candidates;
mod order;
mod templates;

use std::sync::Arc;

use fewmul_compiler::{
    Alternative, BuildError, Compiler, Failure, Goal, Plan, Segment, SegmentRequest,
    integer::{Reasons, Recognised, recognise},
};
use fewmul_ir::{Budget, Fault, NodeId, Op, TypedGraph};

use self::{
    candidates::SegmentBackend,
    order::{Declined, with_tails_last},
};
use crate::{
    Architecture, Runtime,
    compiler::{batch::images_in_run, network::Network, tiling::Tiling},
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
        // The most images of a run. All the programs share the memory limit, so all take fewer if it is tight.
        let mut most_images = usize::MAX;
        loop {
            let Recognised { graph, mut reasons, origins } =
                recognise(graph, in_float.clone(), budget)?;
            let mut declined = Network::new(&graph, &self.architecture, Tiling::exists).declined;
            let late_reason = |(id, _)| Some((id, late.get(graph.result_name(id))?.clone()));
            declined.extend(graph.operations().filter_map(late_reason));
            let count = in_float.len();
            for (&id, reason) in &mut declined {
                let name = graph.result_name(id);
                let is_faster_in_float = matches!(
                    graph[id].op,
                    Op::Integer(_) | Op::Resize(_) | Op::Slice(_) | Op::Split(_)
                );
                if let Some(origin) = origins.get(name).filter(|_| is_faster_in_float) {
                    in_float.insert(origin.clone(), reason.clone());
                } else if let Some(better) = reasons.remove(name) {
                    *reason = better;
                }
            }
            if in_float.len() > count {
                continue;
            }
            let (graph, declined) = with_tails_last(&graph, declined, budget)?;
            let taken = graph.operations().filter(|(id, _)| !declined.contains_key(id));
            let images = taken.map(|(id, _)| {
                images_in_run(graph.shape(id)[0], self.architecture.cores(), most_images)
            });
            let images = images.max().unwrap_or(1);
            let own = GraphCompiler { fpga: self, declined, most_images };
            let devices = [&[&own as &dyn Compiler], others].concat();
            match Plan::build_as_it_is(&devices, &graph, goal, budget) {
                Err(BuildError::Declined { result, reason, .. }) if !late.contains_key(&result) => {
                    late.insert(result, reason);
                }
                Err(BuildError::Failed(Failure::Plan(Fault::Memory { .. }))) if images > 1 => {
                    most_images = images.div_ceil(2);
                }
                plan => return Ok(plan?),
            }
        }
    }
}

/// The compiler for one graph, with the reason for each node of it that the accelerator declines.
struct GraphCompiler<'a> {
    fpga: &'a Fpga,
    declined: Declined,
    most_images: usize,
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
        let (first, _) = graph.operations().next().expect("a segment has an operation");
        let images =
            images_in_run(graph.shape(first)[0], self.fpga.architecture.cores(), self.most_images);
        SegmentBackend { fpga: self.fpga, network, images }.compile(request)
    }
}
