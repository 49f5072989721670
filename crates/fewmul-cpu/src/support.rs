//! Which nodes the CPU runs.

use fewmul_compiler::lowering::support;
use fewmul_ir::{
    DType, NodeId, Op, TypedGraph,
    ops::{Binary, Cast, Interpolation, Statistic},
};

/// What kernels keep a tensor of this type in. uint8 is the type of every quantised activation. The other narrow
/// types are converted only where a segment starts and ends.
pub fn storage_type(dtype: DType) -> DType {
    if dtype == DType::U8 { dtype } else { DType::F32 }
}

/// Whether every value of a type is an fp32 number.
fn fits_fp32(dtype: DType) -> bool {
    use DType::*;
    matches!(dtype, F32 | F16 | Bool | I8 | U8 | I16 | U16)
}

/// Why the CPU leaves a node to the reference.
pub fn decline_reason(graph: &TypedGraph, id: NodeId) -> Option<String> {
    let node = &graph[id];
    let (input, result) = (graph.ty(node.inputs[0]), graph.ty(id));
    // These never make a value that their type cannot hold.
    let takes_narrow_types = match &node.op {
        Op::Binary(op) => {
            use Binary::*;
            let compares = matches!(op, Equal | Less | LessOrEqual | Greater | GreaterOrEqual);
            result.dtype == DType::Bool && (compares || matches!(op, And | Or | Xor))
        }
        Op::Cast(Cast::To(DType::F32)) => true,
        // A window that lies wholly in the padding would give minus infinity.
        Op::Pool(pool) if input.dtype != DType::F32 && pool.statistic == Statistic::Max => {
            let axes = graph.with_operands(node, |inputs| pool.axes(inputs)).unwrap_or_default();
            !axes.iter().any(|axis| axis.has_empty_window())
        }
        Op::Dequantize(_) | Op::QLinear(_) | Op::Quantize(_) => true,
        Op::Resize(resize) => {
            input.dtype == DType::U8 && matches!(resize.interpolation, Interpolation::Nearest(_))
        }
        // These only choose among their operands' values, or rearrange them.
        Op::Concat(_) | Op::Expand(_) | Op::Gather(_) | Op::Pad(_) | Op::Where(_) => true,
        Op::Reshape(_) | Op::Shuffle(_) | Op::Slice(_) | Op::Split(_) | Op::Transpose(_) => true,
        _ => false,
    };
    let accepts = |dtype: DType| dtype == DType::F32 || takes_narrow_types && fits_fp32(dtype);
    if let Some(other) = [input.dtype, result.dtype].into_iter().find(|&dtype| !accepts(dtype)) {
        return Some(format!("no kernel for {other} data"));
    }

    if let Some(reason) = support::decline_reason(graph, id) {
        return Some(reason.to_owned());
    }
    let operands_fit = || node.inputs.iter().all(|&id| fits_fp32(graph.ty(id).dtype));
    let reason = graph.with_operands(node, |inputs| match &node.op {
        Op::Binary(_) | Op::Dequantize(_) if !operands_fit() => {
            Some("an operand's type does not fit float32")
        }
        Op::Cast(Cast::Like) => Some("no kernel for this operator"),
        Op::Quantize(op) if op.granularity.block > 1 => Some("no kernel for blocks"),
        Op::Dequantize(op) if op.0.block > 1 => Some("no kernel for blocks"),
        Op::Recurrent(_) if inputs.given(3) => Some("no kernel for sequences of different lengths"),
        Op::Cast(_) | Op::Dequantize(_) | Op::Quantize(_) | Op::Recurrent(_) | Op::Where(_) => None,
        Op::QLinear(_) => None,
        op if support::is_common(op) => None,
        _ => Some("no kernel for this operator"),
    });
    reason.map(str::to_owned)
}
