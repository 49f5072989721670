//! What the CPU offers the compiler.

use std::sync::Arc;

use fewmul_compiler::{
    Backend, Candidate, Executable, Failure, Offer, Peak, Step, Template, lowering::is_one_pass,
};
use fewmul_ir::{Budget, NodeId, Op, TypedGraph};

use crate::{
    Level,
    binary::BitChoice,
    cost::{self, Machine},
    kernels::{binary::counting_lanes, peak, tasks::Split},
    layer::{self, Fused, Layer},
    lower::lower,
    method::Method,
    offer::Request,
    pool::{OpenMp, Pool},
    runtime::Runtime,
    support,
    templates::{self, ARITHMETIC},
    weights::WeightCache,
};

/// How a step runs.
#[derive(Clone, Debug)]
pub enum Choice {
    Layer(Box<(Layer, Method)>, Split),
    /// A chain, in strips that have this many rows of its last layer.
    Strips(Vec<(Layer, Method)>, usize),
    Siblings(Vec<Layer>, Split),
    Bits(BitChoice),
    Arithmetic,
    Lanes,
    Movement,
    Recurrent,
    Resize,
}

/// The CPU, with its threads and the weights that its plans have packed.
pub struct Cpu {
    pub(crate) runtime: Arc<Runtime>,
    pub(crate) weights: WeightCache,
    pub(crate) machine: Machine,
}

impl Cpu {
    /// `threads` counts the caller.
    ///
    /// # Panics
    /// If it is 0.
    pub fn new(level: Level, threads: usize) -> Self {
        Self::with_openmp(level, threads, None)
    }

    /// As [`Self::new`], but if there is an OpenMP runtime, its threads do the work.
    pub fn with_openmp(level: Level, threads: usize, openmp: Option<OpenMp>) -> Self {
        let machine = Machine::new(level.registers(), threads);
        Self {
            runtime: Arc::new(Runtime::new(level, Pool::new(threads, openmp))),
            weights: WeightCache::default(),
            machine,
        }
    }

    /// The vector level of the kernels.
    pub fn level(&self) -> Level {
        self.runtime.level
    }

    /// All that the costs assume about this machine. Choices carry over where it is the same.
    pub fn hardware(&self) -> String {
        let Machine { threads, private_cache, memory, .. } = self.machine;
        let (level, kibibytes) = (self.level().name(), private_cache / 1024.0);
        let is_narrow = counting_lanes(self.level()) < self.machine.registers.lanes;
        let (memory, bits) = (memory.name, if is_narrow { ", no vector popcount" } else { "" });
        format!("{level}, {threads} threads, {kibibytes} KiB of private cache, {memory}{bits}")
    }

    /// Measures what the threads can do together.
    pub fn measure_peak(&self) -> Result<Peak, Failure> {
        peak::measure(&self.runtime)
    }
}

impl Backend for Cpu {
    type Choice = Choice;

    fn device(&self) -> &'static str {
        "cpu"
    }

    fn declines(&self, graph: &TypedGraph, id: NodeId) -> Option<String> {
        support::objection(graph, id)
    }

    fn templates(&self, graph: &TypedGraph) -> &[Template] {
        templates::of(graph)
    }

    fn offer(
        &self,
        graph: &TypedGraph,
        nodes: &[NodeId],
        preferred: Option<&str>,
    ) -> Offer<Choice> {
        let (head, op) = (nodes[0], &graph[nodes[0]].op);
        let glue = |choice| cost::glue(&self.machine, graph, nodes, choice);
        let request = Request { cpu: self, graph, nodes, preferred };
        if let Some(offer) = request.offer_bits() {
            return offer;
        }
        if ARITHMETIC(op) {
            return if is_one_pass(graph, nodes) {
                glue(Choice::Arithmetic)
            } else {
                Offer::default()
            };
        }
        if layer::geometry(graph, head).is_some() {
            return request.offer();
        }
        if Fused::of(graph, nodes).is_none() {
            return Offer::default();
        }
        glue(match op {
            Op::Reduce(_) | Op::Softmax(_) | Op::Standardize(_) => Choice::Lanes,
            Op::Recurrent(_) => Choice::Recurrent,
            Op::Resize(_) => Choice::Resize,
            _ => Choice::Movement,
        })
    }

    fn variations(
        &self,
        _: &TypedGraph,
        _: &[NodeId],
        candidate: &Candidate<Choice>,
    ) -> Vec<Candidate<Choice>> {
        cost::variations(&self.machine, candidate)
    }

    fn lower(
        &self,
        graph: &TypedGraph,
        steps: &[Step<Choice>],
        budget: &mut Budget,
    ) -> Result<Box<dyn Executable>, Failure> {
        self.weights.forget_unused();
        Ok(Box::new(lower(self, graph, steps, budget)?))
    }
}
