//! What the shared lowering needs of a GPU.

use fewmul_compiler::{
    binary::Signs,
    lowering::{Bits, Boundary, Code, Emit, PostOp, Storage, change_operands},
    view::{View, simplify},
};
use fewmul_ir::{DType, Op, TypedGraph, ops::ThresholdBounds};

use super::builder::{Builder, lifted};
use crate::{context::Binding, kernel::Kernel, source::AXES};

impl Emit for Builder<'_> {
    type Kernel = Kernel;
    type External = Binding;

    fn code(&mut self) -> &mut Code<Kernel, Binding> {
        &mut self.code
    }

    /// A run copies its inputs to the arena, and its outputs from there.
    fn storage_of(&self, _: Boundary) -> Storage<Binding> {
        Storage::Arena
    }

    /// In fp16, a result is stored as fp16 only if a convolution or a MatMul reads it,
    /// so the likes of box coordinates and the inputs of an exponential keep their range and digits. So do
    /// signs, whatever their magnitude, and the values that they are taken of.
    fn storage_types(&self, graph: &TypedGraph) -> Vec<DType> {
        let is_exact = |id| graph.is_rounded_later(id) || Signs::of(graph, id).is_some();
        let mut dtypes = vec![DType::F32; graph.nodes().len()];
        for (id, node) in graph.operations().rev() {
            let (operands, dtype) = match node.op {
                Op::Conv(_) | Op::ConvTranspose(_) | Op::MatMul(_) => {
                    (&node.inputs[..1], self.gpu.format_of(graph, id).dtype())
                }
                Op::Concat(_) => (&node.inputs[..], dtypes[id.index()]),
                Op::Pad(_)
                | Op::Pool(_)
                | Op::Resize(_)
                | Op::Reshape(_)
                | Op::Shuffle(_)
                | Op::Transpose(_) => (&node.inputs[..1], dtypes[id.index()]),
                _ => continue,
            };
            for operand in operands.iter().filter(|&&id| dtype == DType::F16 && !is_exact(id)) {
                dtypes[operand.index()] = dtype;
            }
        }
        dtypes
    }

    /// Every kernel can write with any strides.
    fn can_store(&self, _: &View, _: &[usize]) -> bool {
        true
    }

    /// The views have at most [`AXES`] sizes over 1.
    fn elementwise(&mut self, input: &View, mut epilogue: Vec<PostOp>, output: &View) {
        let mut views = vec![output.clone(), input.clone()];
        views.extend(epilogue.iter_mut().flat_map(PostOp::operands).map(|view| view.clone()));
        simplify(&mut views);
        let (mut order, source) = (Vec::from_iter(0..AXES), lifted(&views[1]));
        let contiguous = (0..AXES - 1).find(|&axis| source.strides[axis] == 1);
        contiguous.iter().for_each(|&axis| order.swap(axis, AXES - 2));
        let mut views = views.iter().map(|view| lifted(view).permute(&order));
        let mut next = || views.next().expect("each view was listed");
        let (output, input) = (next(), next());
        change_operands(&mut epilogue, |_| next());
        self.sum(&input, &epilogue, &output);
    }

    fn pack_signs(&mut self, input: &View, Signs { magnitude, has_zeros }: Signs) -> Bits {
        let bounds = if has_zeros {
            ThresholdBounds::SIGN
        } else {
            ThresholdBounds { high: 0.0, ..ThresholdBounds::SIGN }
        };
        self.threshold(input, &vec![bounds; input.shape[1]], magnitude)
    }

    fn unpack_bits(&mut self, bits: Bits, output: &View) {
        self.unpack(bits, output);
    }
}
