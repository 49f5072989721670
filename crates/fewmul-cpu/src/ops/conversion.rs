//! Converts the blocks of an element-wise pass from bytes and to bytes.

use std::{ops::Range, slice};

use fewmul_compiler::{lowering::PostOp, view::View};
use fewmul_ir::ops::{Activation, Binary};
use fewmul_macros::simd;

use crate::{
    isa::Simd,
    runtime::{Address, Frame, matrix_offset},
};

/// Part of a view's last two axes.
#[derive(Clone, Copy)]
pub struct Matrix<T = f32> {
    pub start: Address<T>,
    pub row_stride: isize,
    pub stride: isize,
}

impl<T: Copy> Matrix<T> {
    /// The matrix with this index in a view that starts at this address.
    pub fn new((view, start, index): (&View, Address<u8>, usize)) -> Self {
        let (start, last) =
            (Address(start.cast().at_signed(matrix_offset(view, index))), view.shape.len() - 1);
        Self { start, row_stride: view.strides[last - 1], stride: view.strides[last] }
    }

    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> *mut T {
        self.start.at_signed(row as isize * self.row_stride + column as isize * self.stride)
    }
}

/// A conversion between bytes and floats. It takes over the post-ops of a Dequantize or a Quantize with one
/// scale and zero point, which would each be a pass over the block.
pub struct Conversion(Option<[View; 2]>);

/// The operand of a post-op that applies `wanted` with one number.
fn number(post_op: &PostOp, wanted: Binary) -> Option<View> {
    let PostOp::Binary { op, swapped: false, operand } = post_op else { return None };
    Some(operand.without_repeats()).filter(|own| *op == wanted && own.elements() == 1)
}

impl Conversion {
    /// For an input of bytes.
    pub fn take_dequantization(epilogue: &mut Vec<PostOp>) -> Self {
        let [zero, scale, ..] = &epilogue[..] else { return Self(None) };
        let parameters = number(scale, Binary::Mul).zip(number(zero, Binary::Sub));
        Self(parameters.inspect(|_| _ = epilogue.drain(..2)).map(Into::into))
    }

    /// For an output of bytes.
    pub fn take_quantization(epilogue: &mut Vec<PostOp>) -> Self {
        let [.., scale, PostOp::Activation(Activation::Round), zero, PostOp::Saturate(_)] =
            &epilogue[..]
        else {
            return Self(None);
        };
        let parameters = number(scale, Binary::Div).zip(number(zero, Binary::Add));
        Self(parameters.inspect(|_| epilogue.truncate(epilogue.len() - 4)).map(Into::into))
    }

    pub fn views(&self) -> &[View] {
        self.0.as_ref().map_or(&[], |views| views)
    }

    /// Reads the parameters for one run.
    pub fn bind(&self, frame: &Frame) -> Parameters {
        // SAFETY: `read` has checked the view, which has an element.
        let read = |view: &View| unsafe { *frame.read::<f32>(view).0 };
        let [scale, zero_point] =
            self.0.as_ref().map_or([1.0, 0.0], |views| views.each_ref().map(read));
        Parameters { scale, zero_point }
    }
}

/// The scale and the zero point of a [`Conversion`].
#[derive(Clone, Copy)]
pub struct Parameters {
    scale: f32,
    zero_point: f32,
}

/// The rows and the columns of a block.
type Block<'a> = [&'a Range<usize>; 2];

impl Parameters {
    /// # Safety
    /// As for [`convert`].
    #[inline(always)]
    pub unsafe fn dequantize<S: Simd>(
        self,
        simd: S,
        from: Matrix<u8>,
        to: Matrix<f32>,
        block: Block,
    ) {
        // SAFETY: the requirements are the same.
        unsafe {
            convert(simd, from, to, block, move |byte| {
                (f32::from(byte) - self.zero_point) * self.scale
            })
        }
    }

    /// # Safety
    /// As for [`convert`].
    #[inline(always)]
    pub unsafe fn quantize<S: Simd>(
        self,
        simd: S,
        from: Matrix<f32>,
        to: Matrix<u8>,
        block: Block,
    ) {
        /// Adding this rounds a small number, with halves to even, and leaves it in the low bits.
        const COARSE: f32 = 12_582_912.0;
        let (low, high, zero_point) =
            (-self.zero_point, 255.0 - self.zero_point, self.zero_point as u8);
        let quantize = move |value: f32| {
            let steps = value / self.scale;
            // NaN fails the first comparison, and so gives the least byte.
            let steps = if steps > low { steps } else { low };
            let steps = if steps < high { steps } else { high };
            ((steps + COARSE).to_bits() as u8).wrapping_add(zero_point)
        };
        // SAFETY: the requirements are the same.
        unsafe { convert(simd, from, to, block, quantize) }
    }
}

/// # Safety
/// Both matrices must have the block, and must not overlap. The rows of `to` must be contiguous.
#[simd]
unsafe fn convert<S: Simd, A: Copy, B: Copy>(
    _simd: S,
    from: Matrix<A>,
    to: Matrix<B>,
    [rows, columns]: Block,
    change: impl Fn(A) -> B,
) {
    let is_one_run =
        from.stride == 1 && [from.row_stride, to.row_stride] == [columns.len() as isize; 2];
    let together = if is_one_run { rows.len() } else { 1 };
    for row in rows.clone().step_by(together) {
        // SAFETY: both matrices have these rows and columns.
        unsafe {
            let targets =
                slice::from_raw_parts_mut(to.at(row, columns.start), together * columns.len());
            if from.stride == 1 {
                let sources = slice::from_raw_parts(from.at(row, columns.start), targets.len());
                for (target, &source) in targets.iter_mut().zip(sources) {
                    *target = change(source);
                }
            } else {
                for (target, column) in targets.iter_mut().zip(columns.clone()) {
                    *target = change(*from.at(row, column));
                }
            }
        }
    }
}
