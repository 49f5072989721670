//! Lowers a chain of Reshapes and Transposes to one copy at most.
//!
//! A view cannot express a Reshape that merges axes which lie apart in memory. So the tensor goes through the chain
//! as a list of finer axes, in its logical order, and only the end has to be a view.

use fewmul_ir::{NodeId, Op, TypedGraph};

use super::{Emit, Lowering};
use crate::{CHECKED, view::View};

/// The size and the stride of each finer axis, from the outermost in.
type Factors = Vec<(usize, isize)>;

/// The factors that make up each axis of `shape`, unless one would have to be cut unevenly.
fn by_axis(factors: &Factors, shape: &[usize]) -> Option<Vec<Factors>> {
    // From the outermost in, with neighbours merged wherever they are evenly spaced.
    let mut left = Factors::new();
    for &(size, stride) in factors.iter().filter(|(size, _)| *size > 1) {
        match left.last_mut() {
            Some(outer) if outer.1 == stride * size as isize => *outer = (outer.0 * size, stride),
            _ => left.push((size, stride)),
        }
    }
    let mut axes = vec![Factors::new(); shape.len()];
    for (own, &size) in axes.iter_mut().zip(shape).rev() {
        let mut missing = size;
        while missing > 1 {
            let (size, stride) = left.pop()?;
            let taken = size.min(missing);
            (size.is_multiple_of(taken) && missing.is_multiple_of(taken)).then_some(())?;
            left.extend((taken < size).then_some((size / taken, stride * taken as isize)));
            own.insert(0, (taken, stride));
            missing /= taken;
        }
    }
    Some(axes)
}

/// The factors of each axis of what `nodes` make of `source`.
fn follow(graph: &TypedGraph, nodes: &[NodeId], source: &View) -> Option<Vec<Factors>> {
    let mut factors =
        Vec::from_iter(source.shape.iter().copied().zip(source.strides.iter().copied()));
    for &id in nodes {
        if let Op::Transpose(transpose) = &graph[id].op {
            let axes = by_axis(&factors, graph.shape(graph[id].inputs[0]))?;
            let order = transpose.order(axes.len()).expect(CHECKED);
            factors = order.into_iter().flat_map(|axis| axes[axis].clone()).collect();
        }
    }
    by_axis(&factors, graph.shape(nodes[nodes.len() - 1]))
}

impl<B: Emit> Lowering<'_, B> {
    /// Lowers Reshapes and Transposes, each of which takes the one before.
    pub fn rearrangement(&mut self, nodes: &[NodeId]) -> View {
        let (graph, last) = (self.graph, nodes[nodes.len() - 1]);
        let source = self.value(graph[nodes[0]].inputs[0]);
        let Some(axes) = follow(graph, nodes, &source) else {
            return nodes.iter().fold(source, |view, &id| match &graph[id].op {
                Op::Transpose(own) => view.permute(&own.order(view.shape.len()).expect(CHECKED)),
                _ => self.builder.reshape(&view, graph.shape(id)),
            });
        };
        let (shape, strides) = axes.concat().into_iter().unzip();
        let fine = View { shape, strides, ..source };
        if let Some(view) = fine.reshape(graph.shape(last)) {
            return view;
        }
        // What lies close together stays so, which makes the copy one of whole runs.
        let nearest =
            |own: &Factors| own.iter().map(|factor| factor.1).min_by_key(|stride| stride.abs());
        let strides = axes.iter().map(|own| nearest(own).unwrap_or(0)).collect();
        let result =
            self.result(last, &View { shape: graph.shape(last).to_vec(), strides, ..fine }.order());
        self.builder.copy(&fine, &result.reshape(&fine.shape).expect("any axis can be split"));
        result
    }
}
