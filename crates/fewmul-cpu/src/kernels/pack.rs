//! Rearranges weights into the order that a kernel reads them in.

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

use super::{
    Address, Frame, Kernel,
    multiply::{Panel, Panels},
    simd::{Isa, Vector},
    winograd::Tile,
};
use crate::{buffer::LINE, level::with_simd, view::View};

/// The channels of one task. That is a cache line of each filter even with one tap.
const TASK_CHANNELS: usize = LINE;

/// Packs `[group, filter, channel, tap]` as `[group][panel][tap][channel][filter]`. With a Winograd
/// tile, points take the place of taps.
pub struct Pack {
    source: View,
    panels: Panels,
    /// The filter transform's rows, if there is one.
    winograd: Option<Vec<[f32; 3]>>,
    target: View,
}

impl Pack {
    pub fn new(source: View, panels: Panels, tile: Option<Tile>, target: View) -> Self {
        let winograd = tile.map(|tile| {
            let transform = tile.transform();
            let row = |point| [0, 1, 2].map(|tap| transform.filter.at(point, tap) as f32);
            (0..transform.points()).map(row).collect()
        });
        assert!(source.shape[1] == panels.filters && (tile.is_none() || source.shape[3] == 9));
        let rows = source.shape[2] * tile.map_or(source.shape[3], Tile::points);
        assert_eq!(target.shape, [source.shape[0] * panels.padded() * rows]);
        Self { source, panels, winograd, target }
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
    for first in (0..panel.width).step_by(S::LANES) {
        let filters = (panel.filters - first).min(S::LANES);
        for channel in channels.clone() {
            let start = first as isize * strides[1] + channel as isize * strides[2];
            let first_filter = |tap: usize| source.at_signed(start + tap as isize * strides[3]);
            let place = |row: usize| target.at((row * shape[2] + channel) * panel.width + first);
            let Some(g) = &pack.winograd else {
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
            let mut taps = [simd.splat(0.0); 9];
            for (tap, vector) in taps.iter_mut().enumerate() {
                // SAFETY: the filters, the channel and the tap are within the source.
                *vector = unsafe { load_filters(simd, first_filter(tap), strides[1], filters) };
            }
            // The points are in column-major order, in which the input transform produces them.
            for (j, across) in g.iter().enumerate() {
                let mut column = [simd.splat(0.0); 3];
                for (value, row) in column.iter_mut().zip(taps.as_chunks::<3>().0) {
                    *value =
                        row[2].mul_add(across[2], row[1].mul_add(across[1], row[0] * across[0]));
                }
                for (i, down) in g.iter().enumerate() {
                    let point =
                        column[2].mul_add(down[2], column[1].mul_add(down[1], column[0] * down[0]));
                    // SAFETY: as above.
                    unsafe { simd.store(place(j * g.len() + i), point) };
                }
            }
        }
    }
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
