//! Rearranges weights into the order that a kernel reads them in.

use std::ops::Range;

use fewmul_macros::simd;
use fewmul_winograd::guard::into_gains;

use super::{
    Address, Frame, Kernel,
    multiply::{Panel, Panels},
    simd::{Floats, Isa, prefetch},
    transpose::transpose,
    winograd::{MOST_POINTS, Tile},
};
use crate::{
    buffer::LINE,
    level::with_simd,
    view::{View, assert_flat},
};

/// The channels of one task. That is a cache line of each filter even with one tap.
const TASK_CHANNELS: usize = LINE;

/// Packs `[group, filter, channel, tap]` as `[group][panel][tap][channel][filter]`. With a Winograd
/// tile, points and slabs take the place of taps, and the guard's gains follow as `[group][channel]`.
pub struct Pack {
    source: View,
    panels: Panels,
    tile: Option<Tile>,
    /// Those of one filter in the target.
    rows: usize,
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
        let gains = if tile.is_some() { source.shape[2] } else { 0 };
        assert_flat(&target, source.shape[0] * (panels.padded() * rows + gains));
        Self { source, panels, tile, rows, target }
    }

    /// Adds up `squares`, which has `[group][panel][channel]`, over the panels, and stores the gains.
    fn store_gains(&self, frame: &Frame, squares: &[f32]) {
        let (groups, channels) = (self.source.shape[0], self.source.shape[2]);
        let start = frame.write(&self.target).at(groups * self.panels.padded() * self.rows);
        // SAFETY: `new` has asserted that the gains follow the panels, and no task is running.
        let gains = unsafe { std::slice::from_raw_parts_mut(start, groups * channels) };
        for (gains, group) in
            gains.chunks_mut(channels).zip(squares.chunks(self.panels.count * channels))
        {
            gains.fill(0.0);
            for panel in group.chunks(channels) {
                gains.iter_mut().zip(panel).for_each(|(sum, square)| *sum += square);
            }
            into_gains(gains);
        }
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
        let (rows, parts) = (self.rows, channels.div_ceil(TASK_CHANNELS));
        let mut all_squares =
            vec![0.0; self.tile.map_or(0, |_| groups * self.panels.count * channels)];
        let squares = Address(all_squares.as_mut_ptr());
        frame.team.run(groups * self.panels.count * parts, |index, _| {
            let (first, index) = (index % parts * TASK_CHANNELS, index / parts);
            let (group, panel) =
                (index / self.panels.count, self.panels.get(index % self.panels.count));
            let squares = squares.at(index * channels + first);
            let channels = first..channels.min(first + TASK_CHANNELS);
            let offset = [group, panel.start, first]
                .iter()
                .zip(&self.source.strides)
                .map(|(&i, stride)| i as isize * stride)
                .sum();
            let source = Address(source.at_signed(offset));
            let target = Rows {
                start: Address(
                    target
                        .at((group * self.panels.padded() + panel.start) * rows
                            + first * panel.width),
                ),
                stride: self.source.shape[2] * panel.width,
            };
            // SAFETY: `new` has asserted both sizes, and tasks differ in panel or channels.
            with_simd!(level, simd => unsafe { self.pack(simd, panel, channels, source, target, squares) });
        });
        if self.tile.is_some() {
            self.store_gains(frame, &all_squares);
        }
    }
}

/// `[row][channel][filter]` for one task. A row is a tap, or a point of a slab.
#[derive(Clone, Copy)]
pub(super) struct Rows {
    pub start: Address,
    pub stride: usize,
}

impl Pack {
    /// # Safety
    /// `source` and `target` must be at the panel's first filter and at the first of the channels. With
    /// a tile, `squares` must have room for the sum of the squared weights on each of them.
    unsafe fn pack<S: Isa>(
        &self,
        simd: S,
        panel: Panel,
        channels: Range<usize>,
        source: Address,
        target: Rows,
        squares: *mut f32,
    ) {
        let Some(tile) = &self.tile else {
            // SAFETY: the caller's promise.
            return unsafe {
                rearrange(simd, Strides::of(&self.source), panel, channels.len(), source, target)
            };
        };
        let stride = channels.len() * panel.width;
        let mut taps = Vec::<f32>::with_capacity(self.source.shape[3] * stride + LINE);
        let aligned =
            taps.as_mut_ptr().wrapping_add(taps.as_ptr().align_offset(LINE * size_of::<f32>()));
        let taps = Rows { start: Address(aligned), stride };
        // SAFETY: the caller's promise, and the first call fills the taps.
        unsafe {
            rearrange(simd, Strides::of(&self.source), panel, channels.len(), source, taps);
            sum_squares(simd, taps, self.source.shape[3], panel.width, squares);
            match tile.is_three_by_three() {
                true => transform::<S, 3>(simd, tile, taps, target),
                false => transform::<S, { MOST_POINTS - 1 }>(simd, tile, taps, target),
            }
        }
    }
}

/// How one group's unpacked weights lie in memory.
#[derive(Clone, Copy)]
pub(super) struct Strides {
    pub taps: usize,
    pub by_filter: isize,
    pub by_channel: isize,
    pub by_tap: isize,
}

impl Strides {
    /// `view` is `[group, filter, channel, tap]`.
    pub fn of(view: &View) -> Self {
        let &[_, by_filter, by_channel, by_tap] = &view.strides[..] else { unreachable!() };
        Self { taps: view.shape[3], by_filter, by_channel, by_tap }
    }
}

/// Brings the filters innermost, with zeros after the last.
///
/// # Safety
/// `source` must have the panel's filters and the channels at these strides, and `target` room.
#[simd]
#[inline(never)]
pub(super) unsafe fn rearrange<S: Isa>(
    simd: S,
    Strides { taps, by_filter, by_channel, by_tap }: Strides,
    panel: Panel,
    channels: usize,
    source: Address,
    target: Rows,
) {
    let from = |tap: usize, channel: usize| {
        Address(source.at_signed(tap as isize * by_tap + channel as isize * by_channel))
    };
    let to = |tap: usize, channel: usize| {
        Address(target.start.at(tap * target.stride + channel * panel.width))
    };
    let all = (0..taps).flat_map(|tap| (0..channels).map(move |channel| (tap, channel)));
    let next_task = TASK_CHANNELS as isize * by_channel;
    // SAFETY: the caller's promise.
    unsafe {
        if panel.filters < panel.width {
            for (tap, channel) in all.clone() {
                simd.store(to(tap, channel).at(panel.width - S::LANES), simd.splat(0.0));
            }
        }
        if by_filter != 1 && by_channel == 1 {
            for tap in 0..taps {
                transpose(
                    simd,
                    [from(tap, 0), to(tap, 0)],
                    [by_filter, panel.width as isize],
                    [channels, panel.filters],
                    next_task,
                );
            }
        } else if by_filter != 1 && by_tap.abs() == 1 && taps > 1 {
            let first = if by_tap > 0 { 0 } else { taps - 1 };
            for channel in 0..channels {
                let strides = [by_filter, by_tap * target.stride as isize];
                transpose(
                    simd,
                    [from(first, channel), to(first, channel)],
                    strides,
                    [taps, panel.filters],
                    next_task,
                );
            }
        } else {
            for (tap, channel) in all {
                for first in (0..panel.width).step_by(S::LANES) {
                    let (from, count) = (
                        from(tap, channel).at_signed(first as isize * by_filter),
                        panel.filters - first,
                    );
                    prefetch(from.wrapping_offset(next_task));
                    let vector = match by_filter {
                        1 => simd.load_up_to(from, count),
                        _ => simd.each_lane(|i| {
                            if i < count { *from.offset(i as isize * by_filter) } else { 0.0 }
                        }),
                    };
                    simd.store(to(tap, channel).at(first), vector);
                }
            }
        }
    }
}

/// Writes the sum of the squared weights on each channel of `taps`.
///
/// # Safety
/// `taps` must have `count` complete rows of a panel of this `width`, and `sums` a float for each channel.
#[simd]
unsafe fn sum_squares<S: Isa>(simd: S, taps: Rows, count: usize, width: usize, sums: *mut f32) {
    for channel in 0..taps.stride / width {
        let mut total = simd.splat(0.0);
        for at in (channel * width..(channel + 1) * width).step_by(S::LANES) {
            let mut sum = simd.splat(0.0);
            for tap in 0..count {
                // SAFETY: that is a vector of one of the rows.
                let weights = unsafe { simd.load(taps.start.at(tap * taps.stride + at)) };
                sum = weights.mul_add(weights, sum);
            }
            total += sum;
        }
        // SAFETY: `sums` has this channel, and no other task writes it.
        unsafe { sums.add(channel).write(total.reduce_sum()) };
    }
}

/// Takes `taps` to the points of every slab, a column at a time: all the points at once would be more
/// streams than a set of the cache holds. They are in column-major order, as the inputs' points are.
///
/// # Safety
/// `taps` must be complete, no slab may have more than `MOST` on an axis, and `target` must have room.
#[simd]
unsafe fn transform<S: Isa, const MOST: usize>(simd: S, tile: &Tile, taps: Rows, target: Rows) {
    let ([_, tall, wide], slabs, zero) = (&tile.sides, tile.slabs(), simd.splat(0.0));
    let down = &tall.coefficients().filter[..tall.points];
    for slab in 0..slabs {
        let [z, top, left] = tile.slab(slab);
        // The last taps of a slab may lie past the filter's end.
        let rows = (0..tall.taps).filter(|&i| tall.tap(top, i) < tall.kernel).count();
        let columns = (0..wide.taps).filter(|&k| wide.tap(left, k) < wide.kernel).count();
        let place = |i, k| {
            taps.start.at(((z * tall.kernel + tall.tap(top, i)) * wide.kernel + wide.tap(left, k))
                * taps.stride)
        };
        let places: [[_; MOST]; MOST] =
            std::array::from_fn(|i| std::array::from_fn(|k| place(i, k)));
        for (j, &across) in wide.coefficients().filter[..wide.points].iter().enumerate() {
            let first = target.start.at((j * tall.points * slabs + slab) * target.stride);
            for at in (0..taps.stride).step_by(S::LANES) {
                let mut column = [zero; MOST];
                for (i, k) in (0..MOST * MOST).map(|tap| (tap / MOST, tap % MOST)) {
                    if i < rows && k < columns {
                        // SAFETY: the caller's promise, and the filter has this tap.
                        column[i] = unsafe { simd.load(places[i][k].add(at)) }
                            .mul_add(across[k], column[i]);
                    }
                }
                for (i, factors) in down.iter().enumerate() {
                    let mut point = zero;
                    for row in 0..MOST {
                        point = column[row].mul_add(factors[row], point);
                    }
                    let to = first.wrapping_add(i * slabs * target.stride + at);
                    // The next task's.
                    prefetch(to.wrapping_add(taps.stride));
                    // SAFETY: the caller's promise.
                    unsafe { simd.store(to, point) };
                }
            }
        }
    }
}
