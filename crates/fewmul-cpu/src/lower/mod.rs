//! Turns the chosen steps into kernels on views.

mod arithmetic;
mod axes;
mod binary;
pub mod builder;
mod layers;
mod movement;
pub mod packing;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use fewmul_compiler::{
    Executable, Failure, Step,
    lowering::{CHECKED, house_concatenated},
};
use fewmul_ir::{Budget, DType, Fault, NodeId, Op, Tensor, Type, TypedGraph, interrupt};

use self::builder::Builder;
use crate::{
    Cpu,
    backend::Choice,
    kernels::{Kernel, Memory, Storage, binary::Bits, subnormals::Subnormals},
    program::{Program, Stored},
    underflow::Underflow,
    view::{Layout, View},
    weights::Packed,
};

/// Builds a segment's program and, if that fits `budget`, packs its weights.
pub fn lower(
    cpu: &Cpu,
    graph: &TypedGraph,
    steps: &[Step<Choice>],
    budget: &mut Budget,
) -> Result<Program, Failure> {
    let (builder, values, bits, homes, packing) = Default::default();
    let mut lowering =
        Lowering { cpu, graph, budget: *budget, builder, values, bits, homes, packing };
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
    house_concatenated(graph, &mut lowering.homes, |id| {
        lowering.builder.allocate(graph.shape(id), Layout::ChannelsLast)
    });

    let underflow = Underflow::of(graph);
    // The addresses of the constants that are packed without flushing.
    let mut kept = HashSet::new();
    for step in steps {
        let mut results = lowering.step(step)?;
        results.sort_by_key(|(id, _)| *id);
        for (id, result) in &results {
            match result.clone() {
                Stored::Floats(view) => _ = lowering.values.insert(*id, view),
                Stored::Bits(bits) => _ = lowering.bits.insert(*id, bits),
            }
            if let Some(output) = outputs.get(id) {
                let view = lowering.value(*id);
                lowering.builder.copy(&view, output);
            }
        }
        let typed = results.into_iter().map(|(id, stored)| (stored, graph.ty(id).clone()));
        let subnormals = match step.candidate.choice {
            // The bound of a sign is the least subnormal, and bit counts cannot underflow.
            Choice::Bits(_) => Subnormals::Kept,
            _ => underflow.mode(&step.nodes),
        };
        if subnormals == Subnormals::Kept {
            let operands = step.nodes.iter().flat_map(|&id| &graph[id].inputs);
            kept.extend(operands.filter_map(|&id| graph.constant(id)).map(Tensor::address));
        }
        lowering.builder.end_step(subnormals, typed.collect());
    }
    let outputs = graph.outputs().iter().map(|output| graph.ty(output.node).clone());
    let program = lowering.builder.finish(&cpu.runtime, outputs.collect());

    // Only now is it known whether everything fits, and so no weight has been packed yet.
    let outputs = program.outputs.iter().map(Type::elements).sum::<usize>() * size_of::<f32>();
    // The session's other plans keep their weights, and they all share one arena.
    let mut weights = program.weights();
    weights.extend(cpu.weights.sizes());
    budget.allow(weights.values().sum::<usize>() + cpu.runtime.arena_bytes() + outputs)?;
    budget.spend(outputs)?;
    let (team, memory) =
        (cpu.runtime.pool.team(), Memory { buffers: &program.buffers, ..Memory::default() });
    for (packed, packer) in lowering.packing.values().flatten() {
        let is_kept = kept.contains(&packed.source.0.address());
        team.set_subnormals(if is_kept { Subnormals::Kept } else { Subnormals::Flushed });
        packer.run(&cpu.runtime.frame(&team, memory));
        if interrupt::requested() {
            return Err(Fault::Interrupted.into());
        }
        cpu.weights.insert(packed);
    }
    Ok(program)
}

/// Weights that have yet to be packed, and the kernel that does it.
type Packing = (Arc<Packed>, Box<dyn Kernel>);

struct Lowering<'a> {
    cpu: &'a Cpu,
    graph: &'a TypedGraph,
    budget: Budget,
    builder: Builder,
    /// By the address of the constant.
    packing: HashMap<usize, Vec<Packing>>,
    /// Where each node's result lies.
    values: HashMap<NodeId, View>,
    /// The same for those that are held as bits. A result may be both.
    bits: HashMap<NodeId, Bits>,
    /// Where a result is wanted: in an output, or in its part of a concatenation. A kernel that can
    /// write there saves a copy.
    homes: HashMap<NodeId, View>,
}

impl Lowering<'_> {
    /// Emits a step's kernels, and says where its results lie.
    fn step(&mut self, step: &Step<Choice>) -> Result<Vec<(NodeId, Stored)>, Failure> {
        let (nodes, head) = (&step.nodes[..], &self.graph[step.nodes[0]]);
        let result = match &step.candidate.choice {
            Choice::Siblings(layers, split) => {
                let results = self.siblings(layers, *split)?.into_iter();
                return Ok(results.map(|(id, view)| (id, Stored::Floats(view))).collect());
            }
            Choice::Bits(choice) => {
                return Ok(vec![(step.results[0], self.bit_step(nodes[0], choice)?)]);
            }
            Choice::Movement
                if matches!(head.op, Op::Reshape(_)) && self.bits.contains_key(&head.inputs[0]) =>
            {
                return Ok(vec![(nodes[0], Stored::Bits(self.bits[&head.inputs[0]].clone()))]);
            }
            Choice::Layer(chosen, split) => self.layer(&chosen.0, chosen.1, *split)?,
            Choice::Strips(chain, height) => self.strips(chain, *height)?,
            Choice::Arithmetic => self.arithmetic(nodes),
            Choice::Lanes => self.lanes(nodes[0]),
            Choice::Movement => self.movement(nodes[0]),
            Choice::Recurrent => self.recurrent(nodes[0]),
            Choice::Resize => self.resize(nodes),
        };
        Ok(vec![(step.results[0], Stored::Floats(result))])
    }

    /// Where an operand lies.
    fn value(&mut self, id: NodeId) -> View {
        if let Some(bits) = self.bits.get(&id).filter(|_| !self.values.contains_key(&id)) {
            let floats = self.unpack_bits(id, bits.clone());
            self.values.insert(id, floats);
        }
        let Self { graph, builder, values, .. } = self;
        let constant = || {
            let tensor = graph.constant(id).expect("steps come in order");
            builder.external(Storage::Constant(tensor.cast(DType::F32)), tensor.shape())
        };
        values.entry(id).or_insert_with(constant).clone()
    }

    /// An operand in `layout`, copied if it has another.
    fn value_in(&mut self, id: NodeId, layout: Layout) -> View {
        let view = self.value(id);
        self.builder.convert(&view, layout)
    }

    /// Memory for a result whose innermost axis is that of `order`.
    fn result_in_order(&mut self, id: NodeId, order: &[usize]) -> View {
        let suits = |home: &&View| order.last().is_none_or(|&innermost| home.is_unit(innermost));
        let home = self.homes.get(&id).filter(suits).cloned();
        home.unwrap_or_else(|| self.builder.allocate_in_order(self.graph.shape(id), order))
    }

    /// Memory for a result in `layout`: its home if that will do, or else a new buffer.
    fn result_view(&mut self, id: NodeId, layout: Layout) -> View {
        let home = self.homes.get(&id).filter(|home| home.has(layout)).cloned();
        home.unwrap_or_else(|| self.builder.allocate(self.graph.shape(id), layout))
    }
}
