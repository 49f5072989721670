//! Which nodes a GPU runs.

use fewmul_compiler::{
    CHECKED,
    geometry::geometry,
    lowering::support::{self, is_common},
};
use fewmul_ir::{DType, NodeId, Op, TypedGraph, ops::Activation};

use crate::source::AXES;

/// Each phase of a transposed convolution is a kernel of its own.
const MOST_PHASES: usize = 64;

/// Why the GPU leaves a node to the CPU.
pub fn decline_reason(graph: &TypedGraph, id: NodeId) -> Option<String> {
    use Activation::{Acos, Acosh, Asin, Asinh, Atanh, Cosh, Sinh};
    let node = &graph[id];
    let is_rare =
        matches!(node.op, Op::Activation(Acos | Acosh | Asin | Asinh | Atanh | Cosh | Sinh));
    // The other operands of the rest are indices and sizes.
    let data = match node.op {
        Op::BatchNorm(_) | Op::Binary(_) | Op::Concat(_) => &node.inputs[..],
        Op::Conv(_) | Op::ConvTranspose(_) | Op::MatMul(_) => &node.inputs[..],
        ref op if is_common(op) && !is_rare => &node.inputs[..1],
        _ => return Some("no kernel for this operator".to_owned()),
    };
    let types = || data.iter().chain([&id]).map(|&id| graph.ty(id));
    if let Some(other) = types().find(|ty| ty.dtype != DType::F32) {
        return Some(format!("no kernel for {} data", other.dtype));
    }
    if let Some(reason) = support::decline_reason(graph, id) {
        return Some(reason.to_owned());
    }

    let rank = types().map(|ty| ty.shape.len()).max().unwrap_or(0);
    let axes = match &node.op {
        Op::Shuffle(shuffle) => {
            let pattern =
                graph.with_operands(node, |inputs| shuffle.pattern(inputs)).expect(CHECKED);
            pattern.spread.iter().filter(|&&size| size > 1).count().max(rank)
        }
        // Their kernel has one more axis than they do.
        Op::Reduce(_) | Op::Softmax(_) | Op::Standardize(_) => rank + 1,
        _ => rank,
    };
    if axes > AXES {
        Some(format!("it takes {axes} axes, and the kernels have {AXES}"))
    } else if types().any(|ty| ty.elements() == 0) {
        Some("a tensor is empty".to_owned())
    } else {
        let phases = geometry(graph, id)?.phases();
        (phases > MOST_PHASES)
            .then(|| format!("its strides make {phases} phases, and the most is {MOST_PHASES}"))
    }
}
