//! What lowering asks of a back end, and the allocations and copies that follow from it.

use fewmul_ir::{DType, Tensor, TypedGraph};

use super::{Bits, Code, PostOp, Storage};
use crate::{
    binary::Signs,
    view::{Layout, View},
};

/// An input or an output of a segment, by its position.
#[derive(Clone, Copy, Debug)]
pub enum Boundary {
    /// An input.
    Input(usize),
    /// An output.
    Output(usize),
}

/// A back end's builder of [`Code`].
pub trait Emit {
    /// One launch or one parallel job.
    type Kernel;
    /// The places for a buffer besides the arena and the model's constants.
    type External;

    /// What has been emitted so far.
    fn code(&mut self) -> &mut Code<Self::Kernel, Self::External>;

    /// Where an input or an output lives.
    fn storage_of(&self, boundary: Boundary) -> Storage<Self::External>;

    /// The element type that an input, an output or a constant of type `_dtype` is stored in.
    fn outer_type(_dtype: DType) -> DType {
        DType::F32
    }

    /// The element type that each node's result is stored in, by the node's index.
    fn storage_types(&self, graph: &TypedGraph) -> Vec<DType>;

    /// Whether a kernel that would choose the axes' `order` for a new buffer is as fast into `view`.
    fn can_store(&self, view: &View, order: &[usize]) -> bool;

    /// Emits a kernel that takes `input` through `epilogue`. All the views have one shape.
    fn elementwise(&mut self, input: &View, epilogue: Vec<PostOp>, output: &View);

    /// Emits a kernel that packs a feature map which is known to hold `signs`.
    fn pack_signs(&mut self, input: &View, signs: Signs) -> Bits;

    /// Emits a kernel that stores the values of `bits` in `output`, which is NHWC and has their shape.
    fn unpack_bits(&mut self, bits: Bits, output: &View);

    /// A whole buffer outside the arena, in NCHW.
    fn external(&mut self, place: Self::External, shape: &[usize], dtype: DType) -> View {
        let buffer =
            self.code().add_buffer(Storage::External(place), dtype, shape.iter().product());
        View::dense(buffer, shape, Layout::Nchw)
    }

    /// A view of a constant. All its users share one buffer.
    fn constant(&mut self, tensor: Tensor) -> View {
        let (code, address, shape) = (self.code(), tensor.address(), tensor.shape().to_vec());
        let buffer = code.constants.get(&address).copied().unwrap_or_else(|| {
            let dtype = tensor.dtype();
            code.add_buffer(Storage::Constant(tensor), dtype, shape.iter().product())
        });
        code.constants.insert(address, buffer);
        View::dense(buffer, &shape, Layout::Nchw)
    }

    /// A new buffer in the arena.
    fn allocate(&mut self, shape: &[usize], layout: Layout, dtype: DType) -> View {
        self.allocate_in_order(shape, &layout.order(shape.len()), dtype)
    }

    /// A new buffer in the arena, with the axes in `order` from outermost to innermost.
    fn allocate_in_order(&mut self, shape: &[usize], order: &[usize], dtype: DType) -> View {
        let buffer = self.code().add_buffer(Storage::Arena, dtype, shape.iter().product());
        View::in_order(buffer, shape, order)
    }

    /// Copies `source` to `target`, unless it is there already.
    fn copy(&mut self, source: &View, target: &View) {
        // Broadcasting zeroes the strides of axes that have one element, which make no difference.
        if source.broadcast(&source.shape) != target.broadcast(&target.shape) {
            self.elementwise(source, Vec::new(), target);
        }
    }

    /// A copy of `view` without gaps, with the axes in `order`. Equal requests share one copy.
    fn compact(&mut self, view: &View, order: &[usize]) -> View {
        let dtype = self.code().buffer(view).dtype;
        self.compact_as(view, order, dtype)
    }

    /// As [`Self::compact`], and the elements are converted to `dtype`.
    fn compact_as(&mut self, view: &View, order: &[usize], dtype: DType) -> View {
        let key = (view.clone(), order.to_vec(), dtype);
        if let Some(copy) = self.code().copies.get(&key) {
            return copy.clone();
        }
        let copy = self.allocate_in_order(&view.shape, order, dtype);
        self.copy(view, &copy);
        self.code().copies.insert(key, copy.clone());
        copy
    }

    /// `view` if it has `layout`, or else a copy that has.
    fn in_layout(&mut self, view: &View, layout: Layout) -> View {
        match view.has(layout) {
            true => view.clone(),
            false => self.compact(view, &layout.order(view.shape.len())),
        }
    }

    /// The same elements under another shape, copied if strides cannot express it.
    fn reshape(&mut self, view: &View, shape: &[usize]) -> View {
        let reshaped =
            view.reshape(shape).or_else(|| self.in_layout(view, Layout::Nchw).reshape(shape));
        reshaped.expect("an NCHW view takes any shape")
    }
}
