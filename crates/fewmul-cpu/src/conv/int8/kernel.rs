//! The operands that every int8 layer with weights has, whichever algorithm runs it.

use std::ops::Range;

use fewmul_compiler::{geometry::Geometry, view::View};

use crate::{
    conv::Operands,
    epilogue::{Int8Output, Int8Writer},
    runtime::{Address, ByteSource, Frame, Kernel, NhwcView, assert_flat},
};

/// How an algorithm runs a layer, apart from its operands.
pub trait Int8Plan: Send + Sync + Sized + 'static {
    fn geometry(&self) -> &Geometry;

    /// The size of the packed weights.
    fn weight_bytes(&self) -> usize;

    /// The pixels that it stores, if those are the maxima of 2×2 blocks.
    fn pooled_pixels(&self) -> Option<usize> {
        None
    }

    /// What each worker needs.
    fn scratch_bytes(&self) -> usize;

    fn run(kernel: &Int8Kernel<Self>, frame: &Frame);
}

/// A plan, with operands that are known to have its sizes.
pub struct Int8Kernel<P> {
    plan: P,
    input: NhwcView,
    weights: View,
    output: Int8Output,
}

impl<P: Int8Plan> Int8Kernel<P> {
    pub fn new(plan: P, Operands { input, weights, output, .. }: Operands) -> Self {
        let (input, weights, output) =
            (NhwcView::new(input), weights.expect("it has a layout"), output.int8());
        let (geometry, pooled) = (plan.geometry(), plan.pooled_pixels());
        input.assert_size(geometry.input_pixels(), geometry.groups * geometry.channels);
        assert_flat(&weights, plan.weight_bytes());
        let stored = pooled.unwrap_or(geometry.output_pixels());
        output.assert_size(stored, geometry.groups * geometry.filters, pooled.is_some());
        Self { plan, input, weights, output }
    }

    pub fn plan(&self) -> &P {
        &self.plan
    }

    /// The input, the packed weights and the output, for one run.
    pub fn bind(&self, frame: &Frame) -> (ByteSource, Range<Address<u8>>, Int8Writer<'_>) {
        let start = frame.read(&self.weights);
        let weights = start..Address(start.at(self.weights.elements()));
        (ByteSource::new(frame, &self.input), weights, self.output.bind(frame))
    }
}

impl<P: Int8Plan> Kernel for Int8Kernel<P> {
    fn views(&self) -> Vec<&View> {
        self.output.views().chain([&self.input.view, &self.weights]).collect()
    }

    fn scratch_bytes(&self) -> usize {
        self.plan.scratch_bytes()
    }

    fn in_place(&self) -> Option<[&View; 2]> {
        self.output.in_place()
    }

    fn run(&self, frame: &Frame) {
        P::run(self, frame);
    }
}
