//! The gradient of a depthwise layer's input, at any stride. Lanes run along the channels.

use fewmul_compiler::{geometry::Geometry, view::View};
use fewmul_ir::ops::Axis;
use fewmul_macros::simd;

use crate::{
    isa::{Floats, Simd, with_simd},
    runtime::{Address, Frame, Kernel, NhwcView, TASK_ELEMENTS, assert_flat, share},
};

/// Each position sums the windows that read it, so tasks write rows of their own.
pub struct DepthwiseInputGradient {
    /// The geometry of the forward pass.
    geometry: Geometry,
    gradient: NhwcView,
    /// `[tap][channel]`.
    weights: View,
    result: NhwcView,
}

impl DepthwiseInputGradient {
    pub fn new(geometry: Geometry, gradient: NhwcView, weights: View, result: NhwcView) -> Self {
        gradient.assert_size(geometry.output_pixels(), geometry.groups);
        result.assert_size(geometry.input_pixels(), geometry.groups);
        assert!(geometry.is_depthwise());
        assert_flat(&weights, geometry.taps() * geometry.groups);
        Self { geometry, gradient, weights, result }
    }

    fn rows(&self) -> usize {
        self.geometry.input_pixels() / self.geometry.axes[2].size
    }

    pub fn tasks(&self) -> usize {
        self.result.view.elements().div_ceil(TASK_ELEMENTS).min(self.rows())
    }
}

impl Kernel for DepthwiseInputGradient {
    fn views(&self) -> Vec<&View> {
        vec![&self.gradient.view, &self.weights, &self.result.view]
    }

    fn run(&self, frame: &Frame) {
        let (gradient, weights) = (frame.read(&self.gradient.view), frame.read(&self.weights));
        let addresses = [gradient, weights, frame.write(&self.result.view)];
        let (isa, tasks) = (frame.isa, self.tasks());
        frame.team.run(tasks, |index, _| {
            for row in share(self.rows(), tasks, index) {
                // SAFETY: `new` has asserted the sizes, and the row is this task's.
                with_simd!(isa, simd => unsafe { compute_row(simd, self, addresses, row) });
            }
        });
    }
}

/// # Safety
/// The addresses must be the kernel's, and the input must have this row.
#[simd]
unsafe fn compute_row<S: Simd>(
    simd: S,
    kernel: &DepthwiseInputGradient,
    [gradient, weights, result]: [Address; 3],
    row: usize,
) {
    let Geometry { axes: [deep, down, across], groups: channels, .. } = kernel.geometry;
    let (plane, stride) = (row / down.size, kernel.gradient.stride);
    let (mut terms, mut active) = (Vec::new(), Vec::new());
    // Positions that are a stride apart have the same taps, and consecutive windows.
    for phase in 0..across.stride.min(across.size) {
        terms.clear();
        for (i, z) in existing(&deep, plane % deep.size) {
            for (j, y) in existing(&down, row % down.size) {
                let row = (plane / deep.size * deep.windows + z) * down.windows + y;
                let first = gradient.at(row * across.windows * stride);
                let weights =
                    |k| weights.at(((i * down.kernel + j) * across.kernel + k) * channels);
                terms.extend(across.readers(phase).map(|(k, window)| (first, window, weights(k))));
            }
        }
        for (step, x) in (phase..across.size).step_by(across.stride).enumerate() {
            active.clear();
            active.extend(terms.iter().filter_map(|&(first, window, weights)| {
                let window =
                    usize::try_from(window + step as isize).ok().filter(|&w| w < across.windows)?;
                Some([first.wrapping_add(window * stride), weights])
            }));
            let to = result.at((row * across.size + x) * kernel.result.stride);
            for channel in (0..channels).step_by(S::LANES) {
                let (lanes, mut sum) = (channels - channel, simd.splat(0.0));
                // SAFETY: the result has this position, which is this task's, and the active terms have
                // windows that exist.
                unsafe {
                    for [gradient, weights] in &active {
                        let x = simd.load_up_to(gradient.add(channel), lanes);
                        sum = x.mul_add(simd.load_up_to(weights.add(channel), lanes), sum);
                    }
                    simd.store_up_to(to.add(channel), lanes, sum);
                }
            }
        }
    }
}

/// The taps that read a position, each with its window.
#[inline]
fn existing(axis: &Axis, position: usize) -> impl Iterator<Item = (usize, usize)> {
    axis.readers(position).filter_map(|(tap, window)| {
        Some((tap, usize::try_from(window).ok().filter(|&window| window < axis.windows)?))
    })
}
