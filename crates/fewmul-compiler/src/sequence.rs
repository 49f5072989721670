//! A graph cut into parts that run one after another.

use std::{collections::HashMap, mem};

use fewmul_ir::{Graph, NodeId, Subgraph, Tensor, TensorView, Value};

use crate::Targets;

/// What passes between the parts of a [`Sequence`].
pub trait Carried: Clone + From<Tensor> {
    /// What is left of one that has been handed to its last reader.
    const ABSENT: Self;

    /// The host's memory that it holds, and that the caller does not.
    fn bytes(&self) -> usize;
}

impl Carried for Value<'_> {
    const ABSENT: Self = Self::Absent;

    fn bytes(&self) -> usize {
        Value::bytes(self)
    }
}

/// Where a part's input, or an output of the whole, comes from.
#[derive(Debug)]
enum Source {
    Constant(Tensor),
    /// One of the inputs of the whole, which the results of all the parts so far follow.
    Slot {
        at: usize,
        is_last_use: bool,
    },
}

#[derive(Debug)]
struct Part<P> {
    part: P,
    inputs: Vec<Source>,
    /// For each of its results, the output of the whole that is its only use, if one is.
    outputs: Vec<Option<usize>>,
}

/// The parts of a graph, and the wiring between them.
#[derive(Debug)]
pub struct Sequence<P> {
    parts: Vec<Part<P>>,
    outputs: Vec<Source>,
}

impl<P> Sequence<P> {
    /// Wires up `parts`, which were cut from `graph` and cover it in order.
    pub(crate) fn new(graph: &Graph, parts: Vec<Subgraph<P>>) -> Self {
        let results = parts.iter().flat_map(|part| part.outputs.clone());
        let slots: HashMap<_, _> = graph.inputs().chain(results).zip(0..).collect();
        let outputs = Vec::from_iter(graph.outputs().iter().map(|output| output.node));
        let mut uses = vec![0usize; slots.len()];
        let users = parts.iter().flat_map(|part| &part.inputs).chain(&outputs);
        users.filter_map(|id| slots.get(id)).for_each(|&at: &usize| uses[at] += 1);
        let only_used_by: HashMap<_, _> = (outputs.iter().copied().zip(0..))
            .filter(|(id, _)| slots.get(id).is_some_and(|&at| uses[at] == 1))
            .collect();

        let mut source = |id: &NodeId| match graph.constant(*id) {
            Some(tensor) => Source::Constant(tensor.clone()),
            None => {
                let at = slots[id];
                uses[at] -= 1;
                Source::Slot { at, is_last_use: uses[at] == 0 }
            }
        };
        let wire = |part: Subgraph<P>| Part {
            part: part.graph,
            inputs: part.inputs.iter().map(&mut source).collect(),
            outputs: part.outputs.iter().map(|id| only_used_by.get(id).copied()).collect(),
        };
        let parts = parts.into_iter().map(wire).collect();
        Self { parts, outputs: outputs.iter().map(source).collect() }
    }

    /// The parts, in order.
    pub fn parts(&self) -> impl Iterator<Item = &P> {
        self.parts.iter().map(|part| &part.part)
    }

    /// The parts, in order, to change them.
    pub(crate) fn parts_mut(&mut self) -> impl Iterator<Item = &mut P> {
        self.parts.iter_mut().map(|part| &mut part.part)
    }

    /// The first part, and which input of the whole feeds each of its inputs.
    pub fn first(&self) -> Option<(&P, Vec<usize>)> {
        let input =
            |source: &Source| if let Source::Slot { at, .. } = source { Some(*at) } else { None };
        let first = self.parts.first()?;
        Some((&first.part, first.inputs.iter().filter_map(input).collect()))
    }

    /// For each result of the first part, the output of the whole that is its only use, if one is.
    pub fn outputs_of_first(&self) -> &[Option<usize>] {
        self.parts.first().map_or(&[], |first| &first.outputs)
    }

    /// Whether it has one part, whose results are the outputs of the whole, each once.
    pub fn is_one_part(&self) -> bool {
        self.parts.len() == 1
            && self.outputs_of_first().iter().flatten().count() == self.outputs.len()
    }

    /// Feeds each part through `run_part`, and returns the outputs of the whole. The last part to read a
    /// value is handed it, and a part gets the `targets` of those of its results that nothing else reads. It
    /// is also told how many bytes of earlier results are held meanwhile.
    pub fn run<V: Carried, T, E>(
        &self,
        inputs: Vec<V>,
        targets: &mut [Option<T>],
        mut run_part: impl FnMut(&P, Vec<V>, &mut [Option<T>], usize) -> Result<Vec<V>, E>,
    ) -> Result<Vec<V>, E> {
        let (fed, mut slots, mut held) = (inputs.len(), inputs, 0);
        let fetch = |sources: &[Source], slots: &mut [V]| {
            Vec::from_iter(sources.iter().map(|source| match *source {
                Source::Constant(ref tensor) => tensor.clone().into(),
                Source::Slot { at, is_last_use: true } => mem::replace(&mut slots[at], V::ABSENT),
                Source::Slot { at, .. } => slots[at].clone(),
            }))
        };
        for Part { part, inputs, outputs } in &self.parts {
            let outputs = if targets.is_empty() { &[][..] } else { outputs };
            let mut own = Vec::from_iter(outputs.iter().map(|&at| targets.get_mut(at?)?.take()));
            for source in inputs {
                if let Source::Slot { at, is_last_use: true } = *source
                    && at >= fed
                {
                    held -= slots[at].bytes();
                }
            }
            let produced = run_part(part, fetch(inputs, &mut slots), &mut own, held)?;
            held += produced.iter().map(V::bytes).sum::<usize>();
            slots.extend(produced);
            for (unwritten, at) in own.into_iter().zip(outputs) {
                if let (Some(target), &Some(at)) = (unwritten, at) {
                    targets[at] = Some(target);
                }
            }
        }
        Ok(fetch(&self.outputs, &mut slots))
    }

    /// As [`Self::run`], for parts that take and give only tensors.
    pub fn run_on_tensors<E>(
        &self,
        inputs: &[TensorView],
        targets: Targets,
        mut run_part: impl FnMut(&P, &[TensorView], Targets) -> Result<Vec<Tensor>, E>,
    ) -> Result<Vec<Tensor>, E> {
        const TENSOR: &str = "only tensors go in, and the parts give only tensors";
        let inputs = Vec::from_iter(inputs.iter().map(|&input| Value::from(input)));
        let outputs = self.run(inputs, targets, |part, inputs, targets, _| {
            let views = Vec::from_iter(inputs.iter().map(|input| input.view().expect(TENSOR)));
            Ok(run_part(part, &views, targets)?.into_iter().map(Value::from).collect())
        })?;
        Ok(outputs.into_iter().map(|output| output.into_tensor().expect(TENSOR)).collect())
    }
}
