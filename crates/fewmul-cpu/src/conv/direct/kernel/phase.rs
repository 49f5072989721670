//! Which inputs and weights each output pixel of a direct layer needs.
//!
//! A convolution is one phase. A transposed convolution has a phase for each output position modulo
//! the stride: an ordinary convolution with just the taps that land there, so no zeros are stuffed.

use std::ops::Range;

use fewmul_compiler::geometry::{Geometry, windows_with};
use fewmul_ir::{index::map_indices, ops::Axis};

use super::merges_taps;
use crate::{gemm::Run, runtime::share};

/// A phase on one axis. Its output `i` lies at `first_output + i * output_step`, and reads the
/// input at `i * input_step` plus each tap's offset.
#[derive(Clone, Debug)]
pub struct PhaseAxis {
    pub count: usize,
    pub first_output: usize,
    pub output_step: usize,
    pub input_step: usize,
    /// Each tap's index in the kernel, and its offset.
    taps: Vec<(usize, isize)>,
    /// The outputs that have no tap in the padding.
    pub interior: Range<usize>,
}

impl PhaseAxis {
    fn all(axis: Axis, transposed: bool) -> Vec<Self> {
        if !transposed {
            let taps = (0..axis.kernel).map(|tap| (tap, axis.position(0, tap))).collect();
            return vec![Self::new(axis.windows, axis.size, axis.stride, taps)];
        }
        let phase = |first_output: usize| {
            let taps = axis.readers(first_output);
            let count = (axis.size - first_output).div_ceil(axis.stride);
            let dense = Self::new(count, axis.windows, 1, taps.collect());
            Self { first_output, output_step: axis.stride, ..dense }
        };
        (0..axis.stride.min(axis.size)).map(phase).collect()
    }

    fn new(count: usize, input_size: usize, input_step: usize, taps: Vec<(usize, isize)>) -> Self {
        let offsets = || taps.iter().map(|&(_, offset)| offset);
        let reaching = |position: isize| (position.max(0) as usize).div_ceil(input_step).min(count);
        let interior = reaching(-offsets().min().unwrap_or(0))
            ..reaching(input_size as isize - offsets().max().unwrap_or(0));
        Self { count, first_output: 0, output_step: 1, input_step, taps, interior }
    }
}

/// One pointer's worth of a window: a pixel, or a row of pixels where taps are merged.
#[derive(Clone, Copy, Debug)]
pub struct Tap {
    /// Its offset on each axis.
    pub offsets: [isize; 3],
    /// The pixels from the window's origin to it.
    pub distance: isize,
}

/// Output pixels on a regular grid that use the same taps.
#[derive(Clone, Debug)]
pub struct Phase {
    pub axes: [PhaseAxis; 3],
    pub taps: Vec<Tap>,
    /// The GEMM's K, in slices whose weights stay in cache. There is at least one.
    pub slices: Vec<Vec<Run>>,
    /// Its output pixels in the whole batch.
    pub pixels: usize,
}

impl Phase {
    /// With `skips_padding`, a tap that is in the padding for every window has no run. A slice has at most
    /// `max_kc` rows.
    pub fn all(geometry: &Geometry, skips_padding: bool, max_kc: usize) -> Vec<Self> {
        let axes = geometry.axes.map(|axis| PhaseAxis::all(axis, geometry.transposed));
        map_indices(&axes.each_ref().map(Vec::len), |at| {
            let own = std::array::from_fn(|axis| axes[axis][at[axis]].clone());
            Self::new(geometry, own, skips_padding, max_kc)
        })
    }

    fn new(geometry: &Geometry, axes: [PhaseAxis; 3], skips_padding: bool, max_kc: usize) -> Self {
        let [_, height, width] = geometry.input_sizes().map(|size| size as isize);
        let [_, kernel_height, kernel_width] = geometry.axes.map(|axis| axis.kernel);
        let mut counts = axes.each_ref().map(|own| own.taps.len());
        let merged = if merges_taps(geometry) { std::mem::replace(&mut counts[2], 1) } else { 1 };
        let tap_k = merged * geometry.channels;
        let pieces = tap_k.div_ceil(max_kc);

        let (mut taps, mut runs, mut is_needed) = (Vec::new(), Vec::new(), Vec::new());
        map_indices(&counts, |at| {
            let [(kz, z), (ky, y), (kx, x)] = std::array::from_fn(|axis| axes[axis].taps[at[axis]]);
            let first_row = ((kz * kernel_height + ky) * kernel_width + kx) * geometry.channels;
            for piece in (0..pieces).map(|piece| share(tap_k, pieces, piece)) {
                let (start, kc) = (piece.start, piece.len());
                runs.push(Run { tap: taps.len(), start, weight_row: first_row + start, kc });
            }
            // A tap far in the padding may overflow here, and its distance is then never used.
            let distance =
                z.wrapping_mul(height).wrapping_add(y).wrapping_mul(width).wrapping_add(x);
            taps.push(Tap { offsets: [z, y, x], distance });
            let is_read = |(axis, tap)| !windows_with(axis, tap).is_empty();
            is_needed.push(!skips_padding || geometry.axes.iter().zip([kz, ky, kx]).all(is_read));
        });

        let slice_count = runs.len().div_ceil((max_kc / tap_k).max(1)).max(1);
        // Runs are dropped after slicing, so that the order of a sum is the same in any strip of rows.
        let slice = |index| {
            let own = &runs[share(runs.len(), slice_count, index)];
            Vec::from_iter(own.iter().copied().filter(|run| is_needed[run.tap]))
        };
        let mut slices: Vec<_> =
            (0..slice_count).map(slice).filter(|runs| !runs.is_empty()).collect();
        slices.resize(slices.len().max(1), Vec::new());
        let pixels = geometry.batch * axes.iter().map(|own| own.count).product::<usize>();
        Self { slices, axes, taps, pixels }
    }
}
