//! Layer normalisation, a factor and an offset for each channel, and a clamp, in one pass over rows.
//!
//! It is a kernel of its own, and also the prologue that a 1×1 or dense layer applies to the rows that it stages.

use fewmul_compiler::view::View;
use fewmul_macros::simd;

use crate::{
    isa::{Floats, Mask, Simd, with_simd},
    runtime::{Address, Frame, Kernel, NhwcView, TASK_ELEMENTS, share},
};

/// The rows that go through together, so that one's sums fill the waits of another's.
pub const TOGETHER: usize = 4;

/// `clamp(standardize(row) * factors + offsets)`, any part of which may be missing.
#[derive(Clone, Debug)]
pub struct RowAffine {
    /// The epsilon, if the rows are standardised.
    pub epsilon: Option<f32>,
    /// The factors and the offsets, each as `[image, channel]` with contiguous channels.
    pub operands: [Option<View>; 2],
    pub bounds: [f32; 2],
    /// The rows of one image.
    pub image_rows: usize,
}

impl RowAffine {
    pub fn views(&self) -> impl Iterator<Item = &View> {
        self.operands.iter().flatten()
    }

    pub fn assert_size(&self, rows: usize, channels: usize) {
        let shape = [rows.div_ceil(self.image_rows), channels];
        assert!(self.views().all(|view| view.shape == shape && view.is_unit(1)));
    }

    /// Looks up the addresses for one run.
    pub fn bind(&self, frame: &Frame, channels: usize) -> BoundRowAffine {
        let Self { epsilon, bounds, image_rows, .. } = *self;
        let bind = |view: &View| (frame.read(view), view.strides[0]);
        let operands = self.operands.each_ref().map(|view| view.as_ref().map(bind));
        BoundRowAffine { epsilon, operands, bounds, image_rows, channels }
    }
}

/// A [`RowAffine`] with addresses.
#[derive(Clone, Copy)]
pub struct BoundRowAffine {
    epsilon: Option<f32>,
    /// Each with the distance from one image's to the next.
    operands: [Option<(Address, isize)>; 2],
    bounds: [f32; 2],
    image_rows: usize,
    channels: usize,
}

/// Stores what `affine` makes of each of `sources`, which are these `rows` of the tensor, in its target.
///
/// # Safety
/// The operands must have the rows' images, and the sources and the targets their channels. No target may overlap
/// a source.
#[simd]
pub unsafe fn transform_rows<S: Simd>(
    simd: S,
    affine: &BoundRowAffine,
    rows: [usize; TOGETHER],
    sources: [*const f32; TOGETHER],
    targets: [*mut f32; TOGETHER],
) {
    let (channels, zero) = (affine.channels, simd.splat(0.0));
    let whole = channels / S::LANES * S::LANES;
    // Evaluates the body for each vector of the channels, with the whole ones in a loop of their own.
    macro_rules! vectors {
        (|$at:ident, $lanes:ident| $body:block) => {
            for $at in (0..whole).step_by(S::LANES) {
                let $lanes = S::LANES;
                $body
            }
            if whole < channels {
                let ($at, $lanes) = (whole, channels % S::LANES);
                $body
            }
        };
    }
    // SAFETY: every access ends with the channels, which the rows and the operands have.
    unsafe {
        // The mean is in two parts, since its rounding matters where the spread is small.
        let (mut rough, mut rest, mut scales) =
            ([zero; TOGETHER], [zero; TOGETHER], [zero; TOGETHER]);
        if let Some(epsilon) = affine.epsilon {
            let (mut squares, count) = ([zero; TOGETHER], channels as f32);
            let indices = simd.each_lane(|i| i as f32);
            vectors!(|at, lanes| {
                for (sum, source) in rough.iter_mut().zip(sources) {
                    *sum += simd.load_up_to(source.add(at), lanes);
                }
            });
            for mean in &mut rough {
                *mean = simd.splat(mean.reduce_sum() / count);
            }
            vectors!(|at, lanes| {
                for i in 0..TOGETHER {
                    let mut deviation = simd.load_up_to(sources[i].add(at), lanes) - rough[i];
                    if lanes < S::LANES {
                        deviation = indices.simd_lt(lanes as f32).select(deviation, zero);
                    }
                    rest[i] += deviation;
                    squares[i] = deviation.mul_add(deviation, squares[i]);
                }
            });
            for i in 0..TOGETHER {
                let [mean, square] =
                    [rest[i].reduce_sum() / count, squares[i].reduce_sum() / count];
                let variance = square - (mean * mean).min(square);
                rest[i] = simd.splat(mean);
                scales[i] = simd.splat((variance + epsilon).sqrt().recip());
            }
        }
        let [low, high] = [simd.splat(affine.bounds[0]), simd.splat(affine.bounds[1])];
        let has_bounds = affine.bounds != [f32::NEG_INFINITY, f32::INFINITY];
        for i in 0..TOGETHER {
            let image = (rows[i] / affine.image_rows) as isize;
            let [factors, offsets] = affine
                .operands
                .map(|own| own.map(|(start, stride)| start.at_signed(image * stride)));
            // The gate of a squeeze-and-excite block, which is common enough for a loop without tests.
            if let (None, Some(factors), None, false) =
                (affine.epsilon, factors, offsets, has_bounds)
            {
                vectors!(|at, lanes| {
                    let x = simd.load_up_to(sources[i].add(at), lanes);
                    simd.store_up_to(
                        targets[i].add(at),
                        lanes,
                        x * simd.load_up_to(factors.add(at), lanes),
                    );
                });
                continue;
            }
            vectors!(|at, lanes| {
                let mut x = simd.load_up_to(sources[i].add(at), lanes);
                if affine.epsilon.is_some() {
                    x = (x - rough[i] - rest[i]) * scales[i];
                }
                if let Some(factors) = factors {
                    x = x * simd.load_up_to(factors.add(at), lanes);
                }
                if let Some(offsets) = offsets {
                    x += simd.load_up_to(offsets.add(at), lanes);
                }
                simd.store_up_to(targets[i].add(at), lanes, simd.clamp(x, low, high));
            });
        }
    }
}

/// Applies a [`RowAffine`] to each row of a matrix.
pub struct AffineRows {
    affine: RowAffine,
    input: NhwcView,
    output: NhwcView,
}

impl AffineRows {
    /// The views are `[row, channel]`.
    pub fn new(affine: RowAffine, input: NhwcView, output: NhwcView) -> Self {
        let &[rows, channels] = &input.view.shape[..] else { panic!("the input is a matrix") };
        output.assert_size(rows, channels);
        affine.assert_size(rows, channels);
        Self { affine, input, output }
    }
}

impl Kernel for AffineRows {
    fn views(&self) -> Vec<&View> {
        self.affine.views().chain([&self.input.view, &self.output.view]).collect()
    }

    fn run(&self, frame: &Frame) {
        let (input, output) =
            (frame.read::<f32>(&self.input.view), frame.write::<f32>(&self.output.view));
        let (count, channels, isa) =
            (self.input.view.shape[0], self.input.view.shape[1], frame.isa);
        let (affine, blocks) = (&self.affine.bind(frame, channels), count.div_ceil(TOGETHER));
        let tasks = (count * channels).div_ceil(TASK_ELEMENTS).min(blocks);
        frame.team.run(tasks, |index, _| {
            for block in share(blocks, tasks, index) {
                let rows = std::array::from_fn(|i| (block * TOGETHER + i).min(count - 1));
                let sources = rows.map(|row| input.at(row * self.input.stride).cast_const());
                let targets = rows.map(|row| output.at(row * self.output.stride));
                // SAFETY: `new` has asserted the sizes, and these rows are this task's.
                with_simd!(isa, simd => unsafe { transform_rows(simd, affine, rows, sources, targets) });
            }
        });
    }
}
