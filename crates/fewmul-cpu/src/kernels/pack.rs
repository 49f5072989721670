//! Rearranges weights into the order that a kernel reads them in.

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use super::{
    Address, Frame, Kernel,
    multiply::{Panel, Panels},
    simd::{Isa, Vector},
    winograd::{MOST_POINTS, Tile},
};
use crate::{buffer::LINE, level::with_simd, view::View};

/// The channels of one task. That is a cache line of each filter even with one tap.
const TASK_CHANNELS: usize = LINE;

/// Packs `[group, filter, channel, tap]` as `[group][panel][tap][channel][filter]`. With a Winograd
/// tile, points and slabs take the place of taps.
pub struct Pack {
    source: View,
    panels: Panels,
    tile: Option<Tile>,
    target: View,
}

impl Pack {
    pub fn new(source: View, panels: Panels, tile: Option<Tile>, target: View) -> Self {
        let kernel = |tile: Tile| tile.sides.iter().map(|side| side.kernel).product::<usize>();
        assert!(
            source.shape[1] == panels.filters
                && tile.is_none_or(|tile| kernel(tile) == source.shape[3])
        );
        let rows =
            source.shape[2] * tile.map_or(source.shape[3], |tile| tile.points() * tile.slabs());
        assert_eq!(target.shape, [source.shape[0] * panels.padded() * rows]);
        Self { source, panels, tile, target }
    }
}

impl Kernel for Pack {
    fn views(&self) -> Vec<&View> {
        vec![&self.source, &self.target]
    }

    fn run(&self, frame: &Frame) {
        let (source, target, level) =
            (frame.read(&self.source), frame.write(&self.target), frame.level);
        let (groups, channels) = (self.source.shape[0], self.source.shape[2]);
        let rows = self.target.shape[0] / (groups * self.panels.padded());
        let parts = channels.div_ceil(TASK_CHANNELS);
        frame.team.run(groups * self.panels.count * parts, |index, _| {
            let (first, index) = (index % parts * TASK_CHANNELS, index / parts);
            let (group, panel) =
                (index / self.panels.count, self.panels.get(index % self.panels.count));
            let offset = group as isize * self.source.strides[0]
                + panel.start as isize * self.source.strides[1];
            let source = Address(source.at_signed(offset));
            let target = Address(target.at((group * self.panels.padded() + panel.start) * rows));
            let channels = first..channels.min(first + TASK_CHANNELS);
            with_simd!(level, simd => pack(simd, self, panel, channels, source, target));
        });
    }
}

/// `source` and `target` are the panel's.
#[simd]
fn pack<S: Isa>(
    simd: S,
    pack: &Pack,
    panel: Panel,
    channels: std::ops::Range<usize>,
    source: Address,
    target: Address,
) {
    let (shape, strides) = (&pack.source.shape, &pack.source.strides);
    let mut taps = [[simd.splat(0.0); MOST_POINTS]; MOST_POINTS];
    let mut column = taps[0];
    for channel in channels {
        for first in (0..panel.width).step_by(S::LANES) {
            let filters = (panel.filters - first).min(S::LANES);
            let start = first as isize * strides[1] + channel as isize * strides[2];
            let first_filter = |tap: usize| source.at_signed(start + tap as isize * strides[3]);
            let place = |row: usize| target.at((row * shape[2] + channel) * panel.width + first);
            let Some(tile) = &pack.tile else {
                for tap in 0..shape[3] {
                    // SAFETY: `Pack::new` has asserted both sizes, and tasks differ in channels.
                    unsafe {
                        simd.store(
                            place(tap),
                            load_filters(simd, first_filter(tap), strides[1], filters),
                        )
                    };
                }
                continue;
            };
            let ([_, tall, wide], slabs) = (&tile.sides, tile.slabs());
            for slab in 0..slabs {
                let [z, down, across] = tile.slab(slab);
                for (i, row) in taps[..tall.taps].iter_mut().enumerate() {
                    let y = tall.tap(down, i);
                    for (j, vector) in row[..wide.taps].iter_mut().enumerate() {
                        let x = wide.tap(across, j);
                        let tap = first_filter((z * tall.kernel + y) * wide.kernel + x);
                        *vector = match y < tall.kernel && x < wide.kernel {
                            // SAFETY: the filters, the channel and the tap are within the source.
                            true => unsafe { load_filters(simd, tap, strides[1], filters) },
                            false => simd.splat(0.0),
                        };
                    }
                }
                // The points are in column-major order, in which the input transform produces them.
                for (j, factors) in wide.coefficients().filter[..wide.points].iter().enumerate() {
                    for (value, row) in column.iter_mut().zip(&taps[..tall.taps]) {
                        *value = dot(simd, &row[..wide.taps], factors);
                    }
                    for (i, factors) in tall.coefficients().filter[..tall.points].iter().enumerate()
                    {
                        let point = dot(simd, &column[..tall.taps], factors);
                        // SAFETY: as above.
                        unsafe { simd.store(place((j * tall.points + i) * slabs + slab), point) };
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn dot<S: Isa>(simd: S, values: &[Vector<S>], factors: &[f32]) -> Vector<S> {
    let mut sum = simd.splat(0.0);
    for (value, &factor) in values.iter().zip(factors) {
        sum = value.mul_add(factor, sum);
    }
    sum
}

/// One weight of each of `count` filters, and zeros after them.
///
/// # Safety
/// That many floats, `stride` apart, must be readable.
#[inline(always)]
unsafe fn load_filters<S: Isa>(
    simd: S,
    first: *const f32,
    stride: isize,
    count: usize,
) -> Vector<S> {
    // SAFETY: the caller's promise.
    unsafe {
        match stride {
            1 => simd.load_up_to(first, count),
            _ => S::f32s::from_fn(simd, |i| {
                if i < count { *first.offset(i as isize * stride) } else { 0.0 }
            }),
        }
    }
}
