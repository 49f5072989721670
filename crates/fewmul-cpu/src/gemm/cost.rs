//! Prices the GEMM.

use fewmul_compiler::geometry::Geometry;

use super::{
    integer::IntegerFormat,
    micro_kernel::MAX_MR,
    paired::{PAIRED_MR, PairedPanels, QUAD},
    panels::Panels,
};
use crate::cost::{FLOAT, Machine};

/// Seconds for one core to multiply `m` rows by `k` rows of every panel, in calls of that K and in groups of
/// `mc` rows.
pub fn gemm_seconds(machine: &Machine, panels: Panels, m: f64, mc: usize, k: f64) -> f64 {
    let vectors = (panels.padded() / machine.registers.lanes) as f64;
    let (mr, nr) = (mc as f64 / mc.div_ceil(MAX_MR) as f64, vectors / panels.count as f64);
    // With fewer than about ten accumulators in flight, each waits for its previous addition.
    let slowdown = (10.0 / (mr * nr)).max(1.0);
    let call = (machine.constants.gemm_call_cycles + mr * nr) * machine.cycle();
    m * vectors * k * machine.multiply_add() * slowdown + m / mr * panels.count as f64 * call
}

/// As [`gemm_seconds`], for the paired GEMM.
pub fn paired_seconds(machine: &Machine, layout: &PairedPanels, m: f64, mc: usize) -> f64 {
    let PairedPanels { panels, slices } = layout;
    let vectors = panels.padded() / machine.registers.lanes;
    // A short last block takes longer than its share. With few blocks, they also use the weights faster than they arrive.
    let rows = m * (mc as f64 + 1.5).max(3.0 * PAIRED_MR as f64) / mc as f64;
    // A panel of one vector waits for its own sums, and takes nearly as long as one of two.
    let slots =
        (vectors as f64).max(1.8 * panels.count as f64) * slices.k.next_multiple_of(QUAD) as f64;
    let calls = (panels.count * slices.count) as f64 / PAIRED_MR as f64;
    let call = 2.0 * machine.constants.gemm_call_cycles * machine.cycle();
    rows * (slots * machine.multiply_add() * machine.paired_share + calls * call)
}

/// The cycles for adding the dot products of one vector.
pub fn multiply_cycles(format: IntegerFormat) -> f64 {
    let lanes = format.isa().isa().registers().lanes;
    match (format.is_quads(), format.isa().has_dot_products() && cfg!(target_arch = "x86_64")) {
        (true, _) | (_, true) => 0.5,
        // It takes two instructions. Only AVX2 has ports to spare for the second.
        _ if lanes == 8 => 0.62,
        _ => 1.0,
    }
}

/// What it costs when threads share out a layer's `filters` in `parts`. They then pass their shares of
/// the feature maps to each other, before the layer and after it.
pub fn exchange_seconds(machine: &Machine, geometry: &Geometry, filters: f64, parts: usize) -> f64 {
    let read =
        geometry.input_pixels().min(geometry.output_pixels().saturating_mul(geometry.taps()));
    let inputs = read * geometry.groups * geometry.channels;
    let bytes = FLOAT * (inputs as f64 + geometry.output_pixels() as f64 * filters);
    let rate = machine.constants.between_cores * machine.threads as f64;
    if parts == 1 { 0.0 } else { bytes / rate }
}
