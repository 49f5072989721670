//! The algorithms for layers on bytes. All give the same result, since their sums are exact.
//!
//! Kernels multiply the input's raw bytes, and pad with its zero point. The output stage then takes the zero
//! point times the sum of the weights off each result.

mod cases;
mod cost;
mod depthwise;
mod direct;
mod kernel;
mod pool;
mod weights;
mod winograd;

use std::sync::Arc;

use fewmul_compiler::{CHECKED, geometry::Geometry};
use fewmul_ir::{
    DType, Op, Tensor, TypedGraph,
    ops::{Product, QLinear},
};

pub use self::cases::self_check_cases;
use self::weights::ZeroPoints;
use super::{Algorithm, Declined, Layer};
use crate::{Cpu, IntegerIsa, gemm::IntegerFormat};

/// An int8 convolution or matrix product, for which algorithms are sought.
struct Int8Conv<'a> {
    isa: IntegerIsa,
    geometry: Geometry,
    zero_points: ZeroPoints,
    /// The weights of a convolution that is not transposed, if they are constant.
    weights: Option<&'a Tensor>,
}

impl Int8Conv<'_> {
    /// The fastest format that holds its weights.
    fn format(&self) -> IntegerFormat {
        match self.zero_points.are_uneven() {
            true => IntegerFormat::pairs(self.isa),
            false => IntegerFormat::for_bytes(self.isa),
        }
    }

    /// How many groups run as one, with zeros for each other's channels. Narrow groups would leave the vectors
    /// mostly empty, and spend their time on addresses.
    fn merged_groups(&self) -> usize {
        let Geometry { groups, filters, .. } = self.geometry;
        let most = (self.isa.isa().registers().lanes.max(16) / filters).max(1);
        (1..=most).rev().find(|merged| groups.is_multiple_of(*merged)).unwrap_or(1)
    }
}

/// `geometry`, with so many groups in one.
fn with_merged_groups(geometry: &Geometry, merged: usize) -> Geometry {
    let Geometry { groups, channels, filters, .. } = *geometry;
    Geometry {
        groups: groups / merged,
        channels: channels * merged,
        filters: filters * merged,
        ..*geometry
    }
}

/// The algorithms that apply to a layer on bytes. Those that a user might expect, and that do not, are added
/// to `declined`.
pub fn candidates(
    cpu: &Cpu,
    graph: &TypedGraph,
    layer: &Layer,
    declined: &mut Declined,
) -> Vec<Algorithm> {
    let (isa, node, geometry) = (cpu.int8_isa(), &graph[layer.head], layer.geometry);
    let product = match &node.op {
        Op::QLinear(QLinear::Layer(layer)) => &layer.product,
        Op::QLinear(QLinear::Mean(mean)) => {
            return vec![Arc::new(pool::Pooling::new(isa, Some(mean)))];
        }
        _ => return vec![Arc::new(pool::Pooling::new(isa, None))],
    };
    let zeros = graph.constant(node.inputs[3]).expect(CHECKED);
    let values = zeros.view().floats().map(|zero| zero as i32).collect();
    let zero_points = ZeroPoints { values, is_signed: zeros.dtype() == DType::I8 };
    let weights = graph.constant(node.inputs[1]).filter(|_| matches!(product, Product::Conv(_)));
    let conv = Int8Conv { isa, geometry, zero_points, weights };
    match depthwise::candidate(&conv) {
        Some(depthwise) => vec![depthwise],
        None => direct::candidates(&conv)
            .into_iter()
            .chain(winograd::candidate(&conv, &cpu.pass_lengths, declined))
            .collect(),
    }
}
