//! Which nodes the CPU runs.

use fewmul_compiler::{Family, lowering::support};
use fewmul_ir::{
    DType, NodeId, Op, Tensor, TypedGraph, index,
    ops::{Binary, Cast, Edge, Interpolation, Reduce, Statistic},
};

/// What kernels keep a tensor of this type in. uint8 is the type of every quantised activation. The other narrow
/// types are held as fp32, and converted only where a segment starts and ends.
pub fn storage_type(dtype: DType) -> DType {
    if dtype != DType::U8 && fits_fp32(dtype) { DType::F32 } else { dtype }
}

/// Whether every value of a type is an fp32 number.
fn fits_fp32(dtype: DType) -> bool {
    use DType::*;
    matches!(dtype, F32 | F16 | Bool | I8 | U8 | I16 | U16)
}

/// The kind of kernel that a node needs, unless it suits those that stream fp32 values or bytes.
pub fn family_of_irregular(graph: &TypedGraph, id: NodeId) -> Option<Family> {
    use Binary::{And, Or, Xor};
    let (node, result) = (&graph[id], graph.ty(id).dtype);
    let operand = |i: usize| graph.ty(node.inputs[i]);
    let streams = match node.op {
        // The result must be a value that its type can hold, without being narrowed.
        Op::Binary(op) => {
            let is_logic =
                result == DType::Bool && (op.is_comparison() || matches!(op, And | Or | Xor));
            (result == DType::F32 || is_logic) && (0..2).all(|i| fits_fp32(operand(i).dtype))
        }
        Op::Activation(_) => result == DType::F32,
        Op::Where(_) => fits_fp32(result),
        Op::Cast(Cast::To(_) | Cast::Like) => {
            result == operand(0).dtype || result == DType::F32 && fits_fp32(operand(0).dtype)
        }
        Op::Reduce(Reduce { statistic, .. }) => {
            let is_common = !matches!(statistic, Statistic::Product | Statistic::LogSumExp);
            return (result != DType::F32 || !is_common).then_some(Family::Reduce);
        }
        Op::Gather(_) => {
            let is_view = operand(1).elements() == 1 && graph.constant(node.inputs[1]).is_some();
            return (!is_view).then_some(Family::Gather);
        }
        Op::Pick(_) | Op::Scatter(_) => return Some(Family::Gather),
        Op::ArgMax(_) | Op::NonMaxSuppression(_) | Op::NonZero(_) | Op::TopK(_) => {
            return Some(Family::Search);
        }
        Op::GridSample(_) | Op::RoiAlign(_) => return Some(Family::Resample),
        Op::CumSum(_) => return Some(Family::Reduce),
        Op::Fourier(_) => return Some(Family::Fourier),
        Op::LocalResponse(_) => return Some(Family::Normalize),
        Op::Recurrent(_) => return Some(Family::Recurrent),
        _ => true,
    };
    (!streams).then_some(Family::Elementwise)
}

/// Why no kernel runs a node that [`family_of_irregular`] knows.
fn irregular_decline_reason(graph: &TypedGraph, id: NodeId) -> Option<String> {
    let node = &graph[id];
    let (input, result) = (graph.ty(node.inputs[0]), graph.ty(id));
    let operand = |i: usize| graph.ty(node.inputs[i]);
    let no_kernel = |dtype: DType| Some(format!("no kernel for {dtype} data"));
    // A recurrent layer's empty operands are those that it leaves out.
    let needed =
        if matches!(node.op, Op::Recurrent(_) | Op::Reduce(_) | Op::Fourier(_)) { 1 } else { 3 };
    let mut tensors = node.inputs.iter().take(needed).chain([&id]).map(|&own| graph.ty(own));
    let has_float_indices = |i: usize| operand(i).dtype.is_float();
    let reason = match node.op {
        Op::NonMaxSuppression(_) | Op::NonZero(_) => return None,
        _ if tensors.any(|ty| ty.elements() == 0) => "a tensor is empty",
        Op::Gather(_) | Op::Pick(_) | Op::Scatter(_)
            if has_float_indices(1) || operand(1).dtype == DType::U64 =>
        {
            return no_kernel(operand(1).dtype);
        }
        Op::RoiAlign(_) if has_float_indices(2) => return no_kernel(operand(2).dtype),
        Op::RoiAlign(_) if operand(1).dtype != DType::F32 => return no_kernel(operand(1).dtype),
        Op::Recurrent(_) if node.inputs.len() > 3 && has_float_indices(3) => {
            return no_kernel(operand(3).dtype);
        }
        Op::Gather(_) | Op::Pick(_)
            if storage_type(input.dtype) != input.dtype
                && input.elements() > 4 * result.elements() =>
        {
            "widening all the data would take longer"
        }
        Op::Scatter(op) if !op.reduction.is_none_or(|own| scatters(own, input.dtype)) => {
            "no kernel for this reduction"
        }
        Op::Gather(_) | Op::Pick(_) | Op::Scatter(_) | Op::Where(_) => return None,
        _ if [input, result].iter().any(|ty| ty.dtype == DType::U64) => {
            return no_kernel(DType::U64);
        }
        Op::Binary(_)
            if operand(1).dtype == DType::U64
                || operand(1).dtype.is_float() && !input.dtype.is_float() =>
        {
            "no kernel for this exponent"
        }
        Op::CumSum(_)
            if !graph
                .constant(node.inputs[1])
                .is_some_and(|axis| is_axis(axis, input.shape.len())) =>
        {
            "its axis is not a valid constant"
        }
        Op::LocalResponse(_) if input.dtype != DType::F32 => {
            return no_kernel(input.dtype);
        }
        _ => return None,
    };
    Some(reason.to_owned())
}

fn scatters(reduction: Statistic, dtype: DType) -> bool {
    use Statistic::{Max, Min, Product, Sum};
    matches!(dtype, DType::F32 | DType::F64 | DType::I32 | DType::I64)
        && matches!(reduction, Max | Min | Product | Sum)
}

fn is_axis(axis: &Tensor, rank: usize) -> bool {
    matches!(axis.view().integers().as_deref(), Ok(&[axis]) if index::axis(axis, rank).is_ok())
}

/// Why the CPU leaves a node to the reference.
pub fn decline_reason(graph: &TypedGraph, id: NodeId) -> Option<String> {
    if family_of_irregular(graph, id).is_some() {
        return irregular_decline_reason(graph, id);
    }
    let node = &graph[id];
    let (input, result) = (graph.ty(node.inputs[0]), graph.ty(id));
    // These only choose among their operands' values, or rearrange them.
    let only_moves = match &node.op {
        Op::Cast(cast) => !matches!(cast, Cast::Bits(_)),
        Op::Pad(pad) => pad.0 == Edge::Constant,
        Op::Concat(_) | Op::Expand(_) | Op::Gather(_) | Op::Where(_) => true,
        Op::Reshape(_) | Op::Shuffle(_) | Op::Slice(_) | Op::Split(_) | Op::Transpose(_) => true,
        _ => false,
    };
    // These never make a value that their type cannot hold.
    let takes_narrow_types = match &node.op {
        Op::Binary(_) | Op::Pad(_) => true,
        // A window that lies wholly in the padding would give minus infinity.
        Op::Pool(pool) if input.dtype != DType::F32 && pool.statistic == Statistic::Max => {
            let axes = graph.with_operands(node, |inputs| pool.axes(inputs)).unwrap_or_default();
            !axes.iter().any(|axis| axis.has_empty_window())
        }
        Op::Dequantize(_) | Op::QLinear(_) | Op::Quantize(_) => true,
        Op::Resize(resize) => {
            input.dtype == DType::U8 && matches!(resize.interpolation, Interpolation::Nearest(_))
        }
        _ => false,
    };
    let accepts =
        |dtype: DType| dtype == DType::F32 || only_moves || takes_narrow_types && fits_fp32(dtype);
    if let Some(other) = [input.dtype, result.dtype].into_iter().find(|&dtype| !accepts(dtype)) {
        return Some(format!("no kernel for {other} data"));
    }

    if let Some(reason) = support::decline_reason(graph, id) {
        return Some(reason.to_owned());
    }
    let operands_fit = || node.inputs.iter().all(|&id| fits_fp32(graph.ty(id).dtype));
    let reason = match &node.op {
        Op::Dequantize(_) if !operands_fit() => Some("an operand's type does not fit float32"),
        Op::Cast(Cast::Bits(_)) => Some("no kernel for this operator"),
        Op::Quantize(op) if op.granularity.block > 1 => Some("no kernel for blocks"),
        Op::Dequantize(op) if op.0.block > 1 => Some("no kernel for blocks"),
        Op::Cast(_) | Op::Dequantize(_) | Op::Quantize(_) | Op::Where(_) => None,
        Op::QLinear(_) => None,
        op if support::is_common(op) => None,
        _ => Some("no kernel for this operator"),
    };
    reason.map(str::to_owned)
}
