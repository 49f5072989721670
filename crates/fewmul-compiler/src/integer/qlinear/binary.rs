//! Sums, differences and products of two quantised tensors.

use fewmul_ir::{
    DType, NodeId, Tensor,
    ops::{Binary, Combination, OutputStage, QLinear},
};

use super::{checked_ratio, source};
use crate::integer::{
    lifter::{Lifter, Translation, translated},
    params::QuantParams,
};

/// The operator for `id`, which is an Add, a Sub or a Mul whose result is quantised by `params`.
pub fn translate(
    lifter: &mut Lifter,
    id: NodeId,
    op: Binary,
    params: QuantParams,
    depth: usize,
) -> Translation {
    let inputs = &lifter.old[id].inputs;
    let (a, b) = (operand(lifter, inputs[0], depth)?, operand(lifter, inputs[1], depth)?);
    let (combination, output_stage) = if op == Binary::Mul {
        let factor = checked_ratio(a.scale * b.scale / params.scale)?;
        (Combination::Product { zeros: [a.zero, b.zero], factor }, params.output_stage)
    } else {
        let sign = if op == Binary::Sub { -1.0 } else { 1.0 };
        let factors =
            [checked_ratio(a.scale / params.scale)?, sign * checked_ratio(b.scale / params.scale)?];
        sum(factors, [a.zero, b.zero], params.output_stage)
    };
    translated(QLinear::Binary(combination, output_stage), vec![a.bytes, b.bytes])
}

/// ONNX Runtime adds the result's zero point before it rounds, and so do we, to give the same bytes. That
/// would send halves to an odd step, so it comes afterwards where the factors are so short that halves are
/// common and exact.
fn sum(
    factors: [f32; 2],
    zeros: [i32; 2],
    output_stage: OutputStage,
) -> (Combination, OutputStage) {
    const SPARE_BITS: u32 = 12;
    let is_short = factors.iter().all(|factor| factor.to_bits().trailing_zeros() >= SPARE_BITS);
    let early_zero = if is_short { 0 } else { output_stage.zero };
    let shift = factors[0].mul_add(zeros[0] as f32, factors[1] * zeros[1] as f32);
    let output_stage = OutputStage { zero: output_stage.zero - early_zero, ..output_stage };
    (Combination::Sum { factors, constant: early_zero as f32 - shift }, output_stage)
}

struct Operand {
    bytes: NodeId,
    scale: f32,
    zero: i32,
}

/// A quantised tensor, or a constant that was dequantised with one scale.
fn operand(lifter: &mut Lifter, id: NodeId, depth: usize) -> Result<Operand, String> {
    let Some(constant) = lifter.old.constant(id) else {
        let (bytes, own) = source(lifter, id, depth)?;
        return Ok(Operand { bytes, scale: own.scale, zero: own.zero() });
    };
    let form = constant.exact_form().ok_or("its constant is not quantised to 8 bits")?;
    let (&[scale], &[zero]) = (&form.scales[..], &form.zero_points[..]) else {
        return Err("its constant has several scales".to_owned());
    };
    if !(scale.is_normal() && scale > 0.0) {
        return Err(format!("its constant has the scale {scale}"));
    }
    let shift = if form.integers.dtype() == DType::I8 { 128 } else { 0 };
    let values = (0..lifter.old.ty(id).elements()).map(|at| (form.integer(at) + shift) as u8);
    let bytes =
        Tensor::new(constant.shape(), values.collect()).expect("there is one for each float");
    Ok(Operand { bytes: lifter.new.add_constant(bytes), scale, zero: zero + shift })
}
