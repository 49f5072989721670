//! Recognises the many ways in which a model can take a sign.
//!
//! A comparison with a pivot, or a Sign, tells only whether a value lies below the pivot, on it or above
//! it. Whatever element-wise nodes make of that is found by evaluating them on those three cases.

use std::collections::BTreeSet;

use fewmul_ir::{
    DType, Node, NodeId, Op, Tensor, Type, TypedGraph,
    ops::{Activation, Binary, Threshold, ThresholdBounds},
    reference,
};

use super::{MOST_VISITS, threshold_node};

/// A tensor, and the value that each of its channels is compared with.
type Pivot = (NodeId, Vec<f32>);

/// The values of a node in the three cases. One that is the same everywhere has no pivot, and one value.
struct Cases {
    pivot: Option<Pivot>,
    values: Tensor,
}

/// `id` as a threshold with its channels on `axis`, if it gives a magnitude, its negative, and perhaps 0.
pub fn threshold(graph: &TypedGraph, id: NodeId, axis: usize) -> Option<Node> {
    let shape = graph.shape(id);
    if axis >= shape.len() || graph.ty(id).elements() == 0 {
        return None;
    }
    let Cases { pivot, values } = Reader { graph, shape, axis, visits: 0 }.cases(id)?;
    let (source, pivots) = pivot?;
    let &[below, on, above] = values.values::<f32>().ok()? else { return None };
    if !above.is_normal() || below != -above || ![below, 0.0, above].contains(&on) {
        return None;
    }
    let bounds = |pivot: f32| ThresholdBounds {
        low: if on == below { pivot.next_up() } else { pivot },
        high: if on == above { pivot } else { pivot.next_up() },
        is_flipped: above < 0.0,
    };
    let bounds = pivots.into_iter().map(bounds).collect();
    let threshold = Threshold { axis, bounds, magnitude: above.abs() };
    Some(threshold_node(threshold, names_between(graph, source, id), source))
}

/// The names of the model's nodes after `source`, up to and including `last`.
fn names_between(graph: &TypedGraph, source: NodeId, last: NodeId) -> Vec<String> {
    let (mut pending, mut between) = (vec![last], BTreeSet::new());
    while let Some(id) = pending.pop().filter(|_| between.len() < MOST_VISITS) {
        if id > source && graph[id].op.operator().is_some() && between.insert(id) {
            pending.extend(&graph[id].inputs);
        }
    }
    graph.names_of(between)
}

/// Finds the [`Cases`] of nodes, for a sign of `shape` whose channels are on `axis`.
struct Reader<'a> {
    graph: &'a TypedGraph,
    shape: &'a [usize],
    axis: usize,
    visits: usize,
}

impl Reader<'_> {
    fn visit(&mut self) -> Option<()> {
        self.visits += 1;
        (self.visits <= MOST_VISITS).then_some(())
    }

    fn cases(&mut self, id: NodeId) -> Option<Cases> {
        self.visit()?;
        let node = &self.graph[id];
        match &node.op {
            Op::Constant(tensor) => uniform(tensor),
            Op::Expand(_) => self.cases(node.inputs[0]),
            Op::Activation(_) | Op::Binary(_) | Op::Cast(_) | Op::Where(_) => self
                .straight_through(node)
                .or_else(|| self.combined(node))
                .or_else(|| self.compared(node)),
            _ => None,
        }
    }

    /// A node whose operands all have cases, about one pivot.
    fn combined(&mut self, node: &Node) -> Option<Cases> {
        let operands = node.inputs.iter().map(|&id| self.cases(id)).collect::<Option<Vec<_>>>()?;
        let mut pivots = operands.iter().filter_map(|cases| cases.pivot.as_ref());
        let pivot = pivots.next();
        let values =
            reference::evaluate_tensors(node, operands.iter().map(|cases| &cases.values)).ok()?;
        pivots.all(|other| Some(other) == pivot).then(|| Cases { pivot: pivot.cloned(), values })
    }

    /// A Sign, or a comparison with a constant.
    fn compared(&mut self, node: &Node) -> Option<Cases> {
        // PyTorch writes `zeros_like` as a constant that is expanded.
        let repeated = |id: NodeId| match self.graph[id].op {
            Op::Expand(_) => self.graph[id].inputs[0],
            _ => id,
        };
        let side =
            node.inputs.iter().position(|&id| self.graph.constant(repeated(id)).is_none())?;
        let pivots = match node.op {
            Op::Activation(Activation::Sign) => vec![0.0; self.shape[self.axis]],
            Op::Binary(op) if op.is_comparison() => {
                let constant = self.graph.constant(repeated(node.inputs[1 - side]))?;
                constant.per_channel(self.shape.len(), self.axis, self.shape[self.axis])?
            }
            _ => return None,
        };
        let source = node.inputs[side];
        let mut operands = vec![Tensor::scalar(0f32); node.inputs.len()];
        operands[side] = Tensor::vector(vec![-1f32, 0.0, 1.0]);
        let values = reference::evaluate_tensors(node, &operands).ok()?;
        let Type { dtype, shape } = self.graph.ty(source);
        let is_finite = pivots.iter().all(|pivot| pivot.is_finite());
        let fits = *dtype == DType::F32 && shape == self.shape && is_finite;
        fits.then_some(Cases { values, pivot: Some((source, pivots)) })
    }

    /// A sign plus and minus the same tensor, whose gradient stands in for the sign's during training.
    /// What the two roundings would leave of that tensor is dropped.
    fn straight_through(&mut self, node: &Node) -> Option<Cases> {
        let graph = self.graph;
        let parts = |node: &Node, op: Binary| {
            (node.op == Op::Binary(op)).then(|| [node.inputs[0], node.inputs[1]])
        };
        let either_way = |[a, b]: [NodeId; 2]| [[a, b], [b, a]];
        // Each is what may be the sign, the tensor that is added, and the one that is subtracted.
        let mut sums = Vec::new();
        let sum_of = |terms, minus| either_way(terms).map(|[sign, plus]| [sign, plus, minus]);
        for [term, difference] in parts(node, Binary::Add).into_iter().flat_map(either_way) {
            let Some([other, minus]) = parts(&graph[difference], Binary::Sub) else { continue };
            sums.extend(sum_of([term, other], minus));
        }
        if let Some([sum, minus]) = parts(node, Binary::Sub) {
            sums.extend(sum_of(parts(&graph[sum], Binary::Add)?, minus));
        }
        let mut sums = sums.into_iter();
        sums.find_map(|[sign, plus, minus]| self.is_same(plus, minus).then(|| self.cases(sign))?)
    }

    /// Whether two nodes compute the same tensor. Some exporters write one out for each use.
    fn is_same(&mut self, a: NodeId, b: NodeId) -> bool {
        let (first, second) = (&self.graph[a], &self.graph[b]);
        a == b
            || self.visit().is_some()
                && first.op != Op::Input
                && (&first.op, first.inputs.len()) == (&second.op, second.inputs.len())
                && first.inputs.iter().zip(&second.inputs).all(|(&a, &b)| self.is_same(a, b))
    }
}

fn uniform(tensor: &Tensor) -> Option<Cases> {
    let mut values = tensor.view().floats();
    let first = values.next()?;
    let value = Tensor::scalar(first).cast(tensor.dtype());
    values.all(|other| other == first).then_some(Cases { pivot: None, values: value })
}
