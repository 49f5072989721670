//! Makes a program of the chosen steps.

use std::collections::HashSet;

use fewmul_compiler::{Executable, Failure, Step, lowering};
use fewmul_ir::{Budget, Fault, Tensor, TypedGraph, interrupt};

use crate::{
    Cpu,
    builder::{Builder, Lowering},
    program::Program,
    runtime::{Memory, Subnormals},
    step::Choice,
    underflow::Underflow,
};

/// Builds a segment's program and, if that fits `budget`, packs its weights.
pub fn lower(
    cpu: &Cpu,
    graph: &TypedGraph,
    steps: &[Step<Choice>],
    budget: &mut Budget,
) -> Result<Program, Failure> {
    let lower_step =
        |ctx: &mut Lowering, step: &Step<Choice>| step.candidate.choice.lower(ctx, &step.nodes);
    let Builder { code, packing, .. } =
        lowering::lower(graph, steps, Builder::new(cpu, *budget), lower_step)?;

    let underflow = Underflow::of(graph);
    let mode = |step: &Step<Choice>| match step.candidate.choice.keeps_subnormals() {
        true => Subnormals::Kept,
        false => underflow.mode(&step.nodes),
    };
    let outputs = graph.outputs().iter().map(|output| graph.ty(output.node).clone()).collect();
    let output_bytes = code.outputs.iter().map(|view| code.buffer(view).bytes).sum();
    let program = Program::new(&cpu.runtime, code, steps.iter().map(mode).collect(), outputs);

    // Only now is it known whether everything fits, and so no weight has been packed yet. The session's
    // other plans keep their weights, and they all share one arena.
    let (mut weights, [arena_bytes, _]) = (program.weights(), cpu.runtime.arena.trim());
    weights.extend(cpu.weights.blocks());
    budget.allow(weights.values().sum::<usize>() + arena_bytes + output_bytes)?;
    budget.spend(output_bytes)?;

    // A constant is packed without flushing if any step reads it so.
    let keeping =
        steps.iter().filter(|step| mode(step) == Subnormals::Kept).flat_map(|step| &step.nodes);
    let constants = keeping.flat_map(|&id| &graph[id].inputs).filter_map(|&id| graph.constant(id));
    let kept: HashSet<_> = constants.map(Tensor::address).collect();
    let (team, memory) =
        (cpu.runtime.pool.team(), Memory { buffers: &program.buffers, ..Memory::default() });
    for (packed, packer) in packing.values().flatten() {
        let is_kept = kept.contains(&packed.source.address());
        team.set_subnormals(if is_kept { Subnormals::Kept } else { Subnormals::Flushed });
        packer.run(&cpu.runtime.frame(&team, memory));
        if interrupt::requested() {
            return Err(Fault::Interrupted.into());
        }
        cpu.weights.insert(packed);
    }
    Ok(program)
}
