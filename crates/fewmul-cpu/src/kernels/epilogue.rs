//! What a kernel does to its sums before it stores them.

use std::ops::Range;

use fewmul_ir::ops::Activation;

use super::{
    Address, Frame,
    activation::{Runs, activate},
    simd::{Isa, Vector, prefetch},
};
use crate::view::{Pixels, View};

/// Whether an activation is applied to stored values rather than in registers.
pub fn is_costly(activation: &Activation) -> bool {
    !matches!(activation, Activation::Clamp { .. })
}

/// `output = activation(sums + bias + residual)`.
#[derive(Clone, Debug)]
pub struct Epilogue {
    pub bias: Option<View>,
    pub residual: Option<Pixels>,
    pub activation: Option<Activation>,
    pub output: Pixels,
}

impl Epilogue {
    pub(super) fn views(&self) -> impl Iterator<Item = &View> {
        let residual = self.residual.as_ref().map(|residual| &residual.view);
        [self.bias.as_ref(), residual, Some(&self.output.view)].into_iter().flatten()
    }

    /// The kernel has sums for `pixels`, and stores `stored_pixels`: fewer if it pools them.
    pub(super) fn assert_size(&self, pixels: usize, stored_pixels: usize, channels: usize) {
        assert!(self.bias.as_ref().is_none_or(|bias| bias.shape == [channels] && bias.is_unit(0)));
        self.residual.iter().for_each(|residual| residual.assert_size(pixels, channels));
        self.output.assert_size(stored_pixels, channels);
    }

    pub(super) fn costly_activation(&self) -> Option<Activation> {
        self.activation.filter(is_costly)
    }

    pub(super) fn bind(&self, frame: &Frame) -> Sink {
        let bounds = match self.activation {
            Some(Activation::Clamp { low, high }) => [low, high],
            _ => [f32::NEG_INFINITY, f32::INFINITY],
        };
        Sink {
            bias: self.bias.as_ref().map(|bias| frame.read(bias)),
            residual: self.residual.as_ref().map(|r| (frame.read(&r.view), r.stride)),
            bounds,
            costly: self.costly_activation(),
            output: frame.write(&self.output.view),
            output_stride: self.output.stride,
        }
    }
}

/// An [`Epilogue`] with addresses.
///
/// A clamp is applied in registers. Other activations would bloat every kernel, so they run over
/// the values just stored.
///
/// # Safety
/// For every method, `pixel` and the `count` channels from `channel` must lie within the tensors.
/// Those that handle one vector take at most a vector's worth of `count`.
#[derive(Clone, Copy)]
pub struct Sink {
    bias: Option<Address>,
    residual: Option<(Address, usize)>,
    bounds: [f32; 2],
    costly: Option<Activation>,
    output: Address,
    output_stride: usize,
}

impl Sink {
    #[inline(always)]
    pub(super) unsafe fn bias<S: Isa>(&self, simd: S, channel: usize, count: usize) -> Vector<S> {
        match self.bias {
            // SAFETY: the caller's promise.
            Some(bias) => unsafe { simd.load_up_to(bias.at(channel), count) },
            None => simd.splat(0.0),
        }
    }

    /// Adds the residual to a biased sum, and clamps it.
    #[inline(always)]
    pub(super) unsafe fn finish<S: Isa>(
        &self,
        simd: S,
        mut sum: Vector<S>,
        pixel: usize,
        channel: usize,
        count: usize,
    ) -> Vector<S> {
        if let Some((residual, stride)) = self.residual {
            // SAFETY: the caller's promise.
            sum += unsafe { simd.load_up_to(residual.at(pixel * stride + channel), count) };
        }
        simd.clamp(sum, simd.splat(self.bounds[0]), simd.splat(self.bounds[1]))
    }

    #[inline(always)]
    pub(super) unsafe fn store<S: Isa>(
        &self,
        simd: S,
        value: Vector<S>,
        pixel: usize,
        channel: usize,
        count: usize,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            simd.store_up_to(self.output.at(pixel * self.output_stride + channel), count, value)
        };
    }

    /// [`Self::finish`] and [`Self::store`] at the same pixel.
    #[inline(always)]
    pub(super) unsafe fn emit<S: Isa>(
        &self,
        simd: S,
        sum: Vector<S>,
        pixel: usize,
        channel: usize,
        count: usize,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            self.store(simd, self.finish(simd, sum, pixel, channel, count), pixel, channel, count)
        };
    }

    /// Whether stored values still need [`Self::activate_stored`].
    #[inline(always)]
    pub(super) fn has_costly_activation(&self) -> bool {
        self.costly.is_some()
    }

    /// Finishes `channels` of `count` pixels that lie `step` apart.
    #[inline(always)]
    pub(super) unsafe fn activate_stored<S: Isa>(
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
            // SAFETY: the caller's promise.
            unsafe { activate(simd, activation, values, values, runs) };
        }
    }

    /// Asks for the lines that finishing a pixel's channel will touch.
    #[inline(always)]
    pub(super) fn prefetch(&self, pixel: usize, channel: usize) {
        prefetch(self.output.at(pixel * self.output_stride + channel));
        if let Some((residual, stride)) = self.residual {
            prefetch(residual.at(pixel * stride + channel));
        }
    }
}
