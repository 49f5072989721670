//! Turns the chosen steps into kernels on views. It only describes them, and touches no device.

mod bits;
mod builder;
mod emit;
mod layers;
mod memory_bound;
mod weights;
mod winograd;

use fewmul_compiler::{
    Failure, Step,
    lowering::{self, Code, Value},
};
use fewmul_ir::{NodeId, TypedGraph};

use self::builder::Lowering;
pub use self::{
    bits::{Chain, decode, packed_bytes},
    builder::Builder,
    layers::in_groups,
};
use crate::{
    Gpu, algorithm::Algorithm, choice::Choice, context::Binding, cost::Demand, kernel::Kernel,
};

/// All that a segment needs on the device.
pub struct Lowered {
    pub code: Code<Kernel, Binding>,
    /// See [`Builder::packers`].
    pub packers: Vec<Kernel>,
    /// What the cost model made of each step.
    pub demands: Vec<Vec<Demand>>,
}

impl From<Builder<'_>> for Lowered {
    /// One step, for kernels that work on lent buffers alone.
    fn from(Builder { mut code, packers, .. }: Builder) -> Self {
        code.end_step(Vec::new());
        Self { code, packers, demands: Vec::new() }
    }
}

pub fn lower(gpu: &Gpu, graph: &TypedGraph, steps: &[Step<Choice>]) -> Result<Lowered, Failure> {
    let Builder { code, packers, .. } =
        lowering::lower(graph, steps, Builder::new(gpu), |ctx, step| {
            Ok(vec![lower_step(ctx, &step.nodes, step.candidate.choice.algorithm)])
        })?;
    let demands = steps.iter().map(|step| step.candidate.choice.demands.clone()).collect();
    Ok(Lowered { code, packers, demands })
}

/// Emits a step's kernels, and says where its result lies.
fn lower_step(ctx: &mut Lowering, nodes: &[NodeId], algorithm: Algorithm) -> Value {
    ctx.builder.format = ctx.builder.gpu.format_of(ctx.graph, nodes[0]);
    Value::Strided(match algorithm {
        Algorithm::Binary(blocks) => return bits::bit_layer(ctx, nodes, blocks),
        Algorithm::BitWindow => return Value::Bits(bits::bit_window(ctx, nodes)),
        Algorithm::Movement => return ctx.movement(nodes[0]),
        Algorithm::Direct(blocks) => layers::direct(ctx, nodes, blocks),
        Algorithm::Winograd(tile, variant) => winograd::winograd(ctx, nodes, tile, variant),
        Algorithm::Window => layers::window(ctx, nodes),
        Algorithm::Resample => memory_bound::resample(ctx, nodes),
        Algorithm::Reduce => memory_bound::reduce(ctx, nodes[0]),
        Algorithm::Arithmetic => ctx.elementwise(nodes, 0),
    })
}
