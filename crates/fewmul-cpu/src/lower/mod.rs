//! Turns the chosen steps into kernels on views.

mod builder;
mod glue;
mod layers;

use std::collections::HashMap;

use fewmul_compiler::{Failure, Step};
use fewmul_ir::{NodeId, Op, TypedGraph, index, ops::Span};

use self::builder::Builder;
use crate::{
    Cpu,
    backend::Choice,
    kernels::Storage,
    layer::Fused,
    program::Program,
    view::{Layout, View},
};

pub fn lower(cpu: &Cpu, graph: &TypedGraph, steps: &[Step<Choice>]) -> Result<Program, Failure> {
    let mut lowering = Lowering {
        cpu,
        graph,
        builder: Builder::default(),
        values: HashMap::new(),
        homes: HashMap::new(),
    };
    for (i, id) in graph.inputs().enumerate() {
        let view = lowering.builder.external(Storage::Input(i), graph.shape(id));
        lowering.values.insert(id, view);
    }
    let mut outputs = HashMap::new();
    for (i, output) in graph.outputs().iter().enumerate() {
        let view = lowering.builder.external(Storage::Output(i), graph.shape(output.node));
        outputs.insert(output.node, view);
    }
    lowering.homes = outputs.clone();
    lowering.house_concatenated();

    for step in steps {
        let fused = Fused::of(graph, &step.nodes).expect("only suitable matches have candidates");
        let result = match step.candidate.choice {
            Choice::Layer(algorithm) => lowering.layer(&step.nodes, fused, algorithm)?,
            Choice::Glue => lowering.glue(&step.nodes, fused),
        };
        if let Some(output) = outputs.get(&step.last()) {
            lowering.builder.copy(&result, output);
        }
        lowering.builder.end_step(result.clone());
        lowering.values.insert(step.last(), result);
    }
    let output_shapes = graph.outputs().iter().map(|output| graph.shape(output.node).to_vec());
    Ok(lowering.builder.finish(&cpu.runtime, output_shapes.collect()))
}

struct Lowering<'a> {
    cpu: &'a Cpu,
    graph: &'a TypedGraph,
    builder: Builder,
    /// Where each node's result lies.
    values: HashMap<NodeId, View>,
    /// Where a result is wanted: in an output, or in its part of a concatenation. A kernel that can
    /// write there saves a copy.
    homes: HashMap<NodeId, View>,
}

impl Lowering<'_> {
    /// Gives each concatenation its memory ahead of time, and its operands their parts of it.
    fn house_concatenated(&mut self) {
        for (id, node) in self.graph.operations().rev() {
            if matches!(node.op, Op::Concat(_)) {
                let whole = self.result_view(id, Layout::ChannelsLast);
                for (input, part) in self.concatenated_parts(id, &whole) {
                    self.homes.entry(input).or_insert(part);
                }
                self.homes.insert(id, whole);
            }
        }
    }

    fn concatenated_parts(&self, id: NodeId, whole: &View) -> Vec<(NodeId, View)> {
        let Op::Concat(concat) = self.graph[id].op else { unreachable!("not a concatenation") };
        let axis = index::axis(concat.0, whole.shape.len()).expect("shape inference accepted it");
        let mut start = 0;
        let part = |&input: &NodeId| {
            let span = Span { start, step: 1, count: self.graph.shape(input)[axis] };
            start += span.count;
            (input, whole.slice(axis, span))
        };
        self.graph[id].inputs.iter().map(part).collect()
    }

    /// Where an operand lies.
    fn value(&mut self, id: NodeId) -> View {
        let Self { graph, builder, values, .. } = self;
        let constant = || {
            let tensor = graph.constant(id).expect("steps come in order");
            builder.external(Storage::Constant(tensor.clone()), tensor.shape())
        };
        values.entry(id).or_insert_with(constant).clone()
    }

    /// An operand in `layout`, copied if it has another.
    fn value_in(&mut self, id: NodeId, layout: Layout) -> View {
        let view = self.value(id);
        self.builder.convert(&view, layout)
    }

    /// Memory for a result in `layout`: its home if that will do, or else a new buffer.
    fn result_view(&mut self, id: NodeId, layout: Layout) -> View {
        let home = self.homes.get(&id).filter(|home| home.has(layout)).cloned();
        home.unwrap_or_else(|| self.builder.allocate(self.graph.shape(id), layout))
    }
}
