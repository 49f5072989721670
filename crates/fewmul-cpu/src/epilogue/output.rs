//! The output stage of a layer: what its kernel does to the accumulators, and where it stores them.

use std::ops::Range;

use fewmul_compiler::{lowering::PostOp, view::View};
use fewmul_ir::ops::{Activation, Binary};
use fewmul_macros::simd;

use super::activation::{Runs, activate, hard_swish};
use crate::{
    isa::{LINE, Simd, Vector, prefetch, prefetch_for_write},
    runtime::{Address, Frame, NhwcView, assert_flat},
};

/// Whether an activation is more than a clamp, and so may come after a kernel has pooled and stored its values.
pub fn is_costly(activation: &Activation) -> bool {
    !matches!(activation, Activation::Clamp { .. })
}

/// An epilogue in the one form that kernels apply: `output = activation(accumulators + bias + residual)`.
#[derive(Clone, Debug)]
pub struct OutputStage {
    bias: Option<View>,
    residual: Option<NhwcView>,
    activation: Option<Activation>,
    pub output: NhwcView,
}

impl OutputStage {
    /// # Panics
    /// Unless [`Fused`](super::Fused) has accepted the epilogue's nodes, and its operand and `output` are
    /// NHWC.
    pub fn new(bias: Option<View>, epilogue: Vec<PostOp>, output: View) -> Self {
        let mut stage =
            Self { bias, residual: None, activation: None, output: NhwcView::new(output) };
        for post_op in epilogue {
            match (post_op, &stage.residual, stage.activation) {
                (PostOp::Binary { op: Binary::Add, operand, .. }, None, None) => {
                    stage.residual = Some(NhwcView::new(operand));
                }
                (PostOp::Activation(activation), _, None) => stage.activation = Some(activation),
                (post_op, ..) => panic!("no layer's kernel applies {post_op:?} there"),
            }
        }
        stage
    }

    pub fn views(&self) -> impl Iterator<Item = &View> {
        let residual = self.residual.as_ref().map(|residual| &residual.view);
        [self.bias.as_ref(), residual, Some(&self.output.view)].into_iter().flatten()
    }

    /// For [`Kernel::in_place`](crate::runtime::Kernel::in_place).
    pub fn in_place(&self) -> Option<[&View; 2]> {
        Some([&self.residual.as_ref()?.view, &self.output.view])
    }

    /// The kernel has sums for `pixels`, and stores `stored_pixels`: fewer if it pools them.
    pub fn assert_size(&self, pixels: usize, stored_pixels: usize, channels: usize) {
        self.bias.iter().for_each(|bias| assert_flat(bias, channels));
        self.residual.iter().for_each(|residual| residual.assert_size(pixels, channels));
        self.output.assert_size(stored_pixels, channels);
    }

    pub fn costly_activation(&self) -> Option<Activation> {
        self.activation.filter(is_costly)
    }

    /// Looks up the addresses for one run.
    pub fn bind(&self, frame: &Frame) -> OutputWriter {
        let bounds = match self.activation {
            Some(Activation::Clamp { low, high }) => [low, high],
            _ => [f32::NEG_INFINITY, f32::INFINITY],
        };
        OutputWriter {
            bias: self.bias.as_ref().map(|bias| frame.read(bias)),
            residual: self.residual.as_ref().map(|r| (frame.read(&r.view), r.stride)),
            bounds,
            is_hard_swish: self.activation == Some(Activation::HardSwish),
            costly: self.costly_activation().filter(|&own| own != Activation::HardSwish),
            output: frame.write(&self.output.view),
            output_stride: self.output.stride,
            is_cached: frame.strip.is_some_and(|strip| strip.is_inner),
        }
    }
}

/// An [`OutputStage`] with addresses.
///
/// A kernel starts each sum from [`Self::bias`], hands it to [`Self::emit`], and calls
/// [`Self::activate_stored`] on what it has stored. A clamp and HardSwish are applied in registers. Other
/// activations would bloat every kernel, which is why they run over the stored values.
///
/// # Safety
/// For every method, `pixel` and the `count` channels from `channel` must lie within the tensors.
/// Those that handle one vector take at most a vector's worth of `count`.
#[derive(Clone, Copy)]
pub struct OutputWriter {
    bias: Option<Address>,
    residual: Option<(Address, usize)>,
    bounds: [f32; 2],
    is_hard_swish: bool,
    costly: Option<Activation>,
    output: Address,
    output_stride: usize,
    /// Whether the output is known to be in this core's cache.
    is_cached: bool,
}

impl OutputWriter {
    /// A writer that only adds the bias, and stores in a worker's own memory.
    pub fn in_scratch(bias: Option<Address>, output: Address, output_stride: usize) -> Self {
        let bounds = [f32::NEG_INFINITY, f32::INFINITY];
        Self {
            bias,
            residual: None,
            bounds,
            is_hard_swish: false,
            costly: None,
            output,
            output_stride,
            is_cached: true,
        }
    }

    /// The writer whose pixel 0 and channel 0 are these.
    #[inline(always)]
    pub fn shifted(self, pixel: usize, channel: usize) -> Self {
        let moved = |start: Address, stride: usize| Address(start.at(pixel * stride + channel));
        Self {
            bias: self.bias.map(|start| moved(start, 0)),
            residual: self.residual.map(|(start, stride)| (moved(start, stride), stride)),
            output: moved(self.output, self.output_stride),
            ..self
        }
    }

    #[inline(always)]
    pub unsafe fn bias<S: Simd>(&self, simd: S, channel: usize, count: usize) -> Vector<S> {
        match self.bias {
            // SAFETY: the bias has `count` channels from `channel`.
            Some(bias) => unsafe { simd.load_up_to(bias.at(channel), count) },
            None => simd.splat(0.0),
        }
    }

    /// Adds the residual to a biased sum, and applies an activation that is cheap.
    #[inline(always)]
    pub unsafe fn finish<S: Simd>(
        &self,
        simd: S,
        mut sum: Vector<S>,
        pixel: usize,
        channel: usize,
        count: usize,
    ) -> Vector<S> {
        if let Some((residual, stride)) = self.residual {
            // SAFETY: the residual has this pixel, and `count` channels from `channel`.
            sum += unsafe { simd.load_up_to(residual.at(pixel * stride + channel), count) };
        }
        if self.is_hard_swish {
            return hard_swish(simd, sum);
        }
        simd.clamp(sum, simd.splat(self.bounds[0]), simd.splat(self.bounds[1]))
    }

    #[inline(always)]
    pub unsafe fn store<S: Simd>(
        &self,
        simd: S,
        value: Vector<S>,
        pixel: usize,
        channel: usize,
        count: usize,
    ) {
        // SAFETY: the output has this pixel's `count` channels, and they are this task's.
        unsafe {
            simd.store_up_to(self.output.at(pixel * self.output_stride + channel), count, value)
        };
    }

    /// [`Self::finish`] and [`Self::store`] at the same pixel.
    #[inline(always)]
    pub unsafe fn emit<S: Simd>(
        &self,
        simd: S,
        sum: Vector<S>,
        pixel: usize,
        channel: usize,
        count: usize,
    ) {
        // SAFETY: the residual and the output have this pixel's `count` channels.
        unsafe {
            self.store(simd, self.finish(simd, sum, pixel, channel, count), pixel, channel, count)
        };
    }

    /// [`Self::emit`] for the first `rows` of a block, each of which is `channels` of `pixel(row)`. Only
    /// a row's last vector may be partial. Each choice is made once for the whole block.
    #[inline(always)]
    pub unsafe fn emit_block<S: Simd, const MR: usize, const NR: usize>(
        &self,
        simd: S,
        accumulators: &mut [[Vector<S>; NR]; MR],
        rows: usize,
        pixel: impl Fn(usize) -> usize,
        channels: &Range<usize>,
    ) {
        if channels.len() < NR * S::LANES {
            // Inlined, this would keep LLVM from unrolling the loops below, and the accumulators would live in memory.
            let (sums, mut pixels) = (*accumulators, [0; MR]);
            for (row, own) in pixels.iter_mut().enumerate() {
                *own = if row < rows { pixel(row) } else { 0 };
            }
            // SAFETY: the tensors have `channels` of the first `rows` pixels.
            return unsafe {
                emit_ragged(
                    simd,
                    *self,
                    sums.as_flattened(),
                    NR,
                    &pixels[..rows.min(MR)],
                    channels.clone(),
                )
            };
        }
        macro_rules! each {
            (|$sum:ident, $place:ident| in $start:expr, $stride:expr => $action:expr) => {
                for row in 0..MR {
                    if row < rows {
                        let first = $start.at(pixel(row) * $stride + channels.start);
                        for v in 0..NR {
                            let ($sum, $place) = (&mut accumulators[row][v], first.wrapping_add(v * S::LANES));
                            // SAFETY: the tensors have `channels` of the first `rows` pixels, which are whole vectors.
                            unsafe { $action };
                        }
                    }
                }
            };
        }
        if let Some((residual, stride)) = self.residual {
            each!(|sum, place| in residual, stride => *sum += simd.load(place));
        }
        let [low, high] = self.bounds;
        if high < f32::INFINITY {
            for sum in accumulators.as_flattened_mut() {
                *sum = simd.clamp(*sum, simd.splat(low), simd.splat(high));
            }
        } else if low > f32::NEG_INFINITY {
            for sum in accumulators.as_flattened_mut() {
                *sum = simd.at_least(*sum, simd.splat(low));
            }
        } else if self.is_hard_swish {
            for sum in accumulators.as_flattened_mut() {
                *sum = hard_swish(simd, *sum);
            }
        }
        each!(|sum, place| in self.output, self.output_stride => simd.store(place, *sum));
    }

    /// Whether stored values still need [`Self::activate_stored`].
    #[inline(always)]
    pub fn has_costly_activation(&self) -> bool {
        self.costly.is_some()
    }

    /// Finishes `channels` of `count` pixels that lie `step` apart.
    #[inline(always)]
    pub unsafe fn activate_stored<S: Simd>(
        &self,
        simd: S,
        pixel: usize,
        step: usize,
        count: usize,
        channels: Range<usize>,
    ) {
        if let Some(activation) = self.costly {
            let values = self.output.at(pixel * self.output_stride + channels.start);
            let runs = Runs { count, length: channels.len(), stride: step * self.output_stride };
            // SAFETY: the output has these pixels' channels, which this task has stored.
            unsafe { activate(simd, activation, values, values, runs) };
        }
    }

    /// [`Self::prefetch`] for `NR` vectors of each of `MR` pixels.
    #[inline(always)]
    pub fn prefetch_block<S: Simd, const MR: usize, const NR: usize>(
        &self,
        pixel: impl Fn(usize) -> usize,
        channel: usize,
    ) {
        // An iterator over the two feature maps would be built on the stack for every block.
        let fetch = |start: Address, stride: usize, is_written: bool| {
            for row in 0..MR {
                for line in 0..const { (NR * S::LANES).div_ceil(LINE) } {
                    let place = start.at(pixel(row) * stride + channel + line * LINE);
                    if is_written { prefetch_for_write(place) } else { prefetch(place) }
                }
            }
        };
        if !self.is_cached {
            fetch(self.output, self.output_stride, true);
        }
        if let Some((residual, stride)) = self.residual {
            fetch(residual, stride, false);
        }
    }

    /// Asks for the lines that finishing a pixel's channel will touch.
    #[inline(always)]
    pub fn prefetch(&self, pixel: usize, channel: usize) {
        prefetch(self.output.at(pixel * self.output_stride + channel));
        if let Some((residual, stride)) = self.residual {
            prefetch(residual.at(pixel * stride + channel));
        }
    }
}

/// [`OutputWriter::emit_block`] for rows of `nr` vectors, the last of which is partial.
///
/// # Safety
/// The tensors must have `channels` of these pixels.
#[simd]
#[inline(never)]
unsafe fn emit_ragged<S: Simd>(
    simd: S,
    writer: OutputWriter,
    sums: &[Vector<S>],
    nr: usize,
    pixels: &[usize],
    channels: Range<usize>,
) {
    for (v, channel) in channels.clone().step_by(S::LANES).enumerate() {
        for (row, &pixel) in pixels.iter().enumerate() {
            // SAFETY: the tensors have the rest of the channels at this pixel.
            unsafe {
                writer.emit(simd, sums[row * nr + v], pixel, channel, channels.end - channel)
            };
        }
    }
}
