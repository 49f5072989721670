//! A graph cut into parts that run one after another.

use std::collections::HashMap;

use fewmul_ir::{Graph, NodeId, Subgraph, Tensor, TensorView};

/// Where a part's input, or an output of the whole, comes from.
#[derive(Debug)]
enum Source {
    Input(usize),
    Constant(Tensor),
    /// An index into the results of all the parts so far.
    Result(usize),
}

#[derive(Debug)]
struct Part<P> {
    part: P,
    inputs: Vec<Source>,
    /// The results that nothing needs after this part.
    last_uses: Vec<usize>,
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
        let inputs: HashMap<_, _> = graph.inputs().zip(0..).collect();
        let results: HashMap<_, _> =
            parts.iter().flat_map(|p| p.outputs.clone()).zip(0..).collect();
        let source = |id: &NodeId| match (graph.constant(*id), inputs.get(id)) {
            (Some(tensor), _) => Source::Constant(tensor.clone()),
            (None, Some(&input)) => Source::Input(input),
            (None, None) => Source::Result(results[id]),
        };
        let outputs = graph.outputs().iter().map(|output| source(&output.node)).collect();

        let mut needed_later = vec![false; results.len()];
        let mut newly_needed = |sources: &Vec<Source>| -> Vec<usize> {
            let results = sources.iter().filter_map(|source| match source {
                Source::Result(at) => Some(*at),
                _ => None,
            });
            results.filter(|&at| !std::mem::replace(&mut needed_later[at], true)).collect()
        };
        newly_needed(&outputs);
        let wire = |part: Subgraph<P>| {
            let inputs = part.inputs.iter().map(source).collect();
            Part { last_uses: newly_needed(&inputs), part: part.graph, inputs }
        };
        let mut parts: Vec<_> = parts.into_iter().rev().map(wire).collect();
        parts.reverse();
        Self { parts, outputs }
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
        let input = |source: &Source| if let Source::Input(i) = source { Some(*i) } else { None };
        let first = self.parts.first()?;
        Some((&first.part, first.inputs.iter().filter_map(input).collect()))
    }

    /// Feeds each part through `run_part`, and returns the outputs of the whole.
    pub fn run<E>(
        &self,
        inputs: &[TensorView],
        mut run_part: impl FnMut(&P, &[TensorView]) -> Result<Vec<Tensor>, E>,
    ) -> Result<Vec<Tensor>, E> {
        const KEPT: &str = "a result is dropped only after its last use";
        let mut results: Vec<Option<Tensor>> = Vec::new();
        for part in &self.parts {
            let views = part.inputs.iter().map(|source| match source {
                Source::Input(i) => inputs[*i],
                Source::Constant(tensor) => tensor.view(),
                Source::Result(at) => results[*at].as_ref().expect(KEPT).view(),
            });
            let produced = run_part(&part.part, &views.collect::<Vec<_>>())?;
            results.extend(produced.into_iter().map(Some));
            part.last_uses.iter().for_each(|&at| results[at] = None);
        }
        let outputs = self.outputs.iter().map(|source| match source {
            Source::Input(i) => inputs[*i].to_tensor(),
            Source::Constant(tensor) => tensor.clone(),
            Source::Result(at) => results[*at].clone().expect(KEPT),
        });
        Ok(outputs.collect())
    }
}
