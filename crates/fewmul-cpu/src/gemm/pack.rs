//! Packs weights into the panels that the micro-kernel reads.

use std::ops::Range;

use fewmul_compiler::view::View;
use fewmul_ir::DType;
use fewmul_macros::simd;

use super::panels::{Panel, Panels};
use crate::{
    isa::{Isa, LINE, Simd, prefetch, with_simd},
    ops::transpose,
    runtime::{Address, Frame, Kernel, WeightLayout, assert_flat},
};

/// The channels of one task. That is a cache line of each filter even with one tap.
pub const TASK_CHANNELS: usize = LINE;

/// Weights as `[group][panel][tap][channel][filter]`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PackedPanels(pub Panels);

impl WeightLayout for PackedPanels {
    fn size(&self, [groups, _, channels, taps]: [usize; 4]) -> (DType, usize) {
        (DType::F32, groups * self.0.padded() * taps * channels)
    }

    fn packer(&self, source: &View, target: &View) -> Box<dyn Kernel> {
        Box::new(Pack::new(source, self.0, source.shape[3], 0, target))
    }
}

/// Packs `[group, filter, channel, tap]` into panels. As a kernel, it keeps the taps as they are.
pub struct Pack {
    pub source: View,
    pub panels: Panels,
    /// The rows that one channel has in a panel: its taps, or what a transform makes of them.
    rows: usize,
    pub target: View,
}

/// A few channels of one panel, which one thread packs.
pub struct PackTask {
    /// The panel's number, counted through all the groups.
    pub index: usize,
    pub panel: Panel,
    pub channels: Range<usize>,
    /// The unpacked weight of the panel's first filter and the first of the channels.
    pub source: Address,
    pub target: PanelRows,
}

impl Pack {
    /// The flat `target` has `extra` elements after the panels.
    pub fn new(source: &View, panels: Panels, rows: usize, extra: usize, target: &View) -> Self {
        assert_eq!(source.shape[1], panels.filters);
        assert_flat(target, source.shape[0] * panels.padded() * rows * source.shape[2] + extra);
        Self { source: source.clone(), panels, rows, target: target.clone() }
    }

    /// Calls `work` on parts that cover the panels once.
    pub fn for_tasks(&self, frame: &Frame, work: impl Fn(PackTask) + Sync) {
        let (source, target) = (frame.read(&self.source), frame.write(&self.target));
        let (groups, channels, panels) = (self.source.shape[0], self.source.shape[2], self.panels);
        let parts = channels.div_ceil(TASK_CHANNELS);
        frame.team.run(groups * panels.count * parts, |index, _| {
            let (first, index) = (index % parts * TASK_CHANNELS, index / parts);
            let (group, panel) = (index / panels.count, panels.get(index % panels.count));
            let start = (group * panels.padded() + panel.start) * self.rows * channels;
            let start = Address(target.at(start + first * panel.width));
            let source =
                Address(source.at_signed(self.source.distance(&[group, panel.start, first])));
            let target = PanelRows { start, stride: channels * panel.width };
            let channels = first..channels.min(first + TASK_CHANNELS);
            work(PackTask { index, panel, channels, source, target });
        });
    }
}

impl Kernel for Pack {
    fn views(&self) -> Vec<&View> {
        vec![&self.source, &self.target]
    }

    fn run(&self, frame: &Frame) {
        assert_eq!(self.rows, self.source.shape[3]);
        self.for_tasks(frame, copy_taps(frame.isa, &self.source));
    }
}

/// Fills in a task's rows with the taps of `source` as they are.
pub fn copy_taps(isa: Isa, source: &View) -> impl Fn(PackTask) + Sync + use<> {
    let strides = Strides::of(source);
    move |PackTask { panel, channels, source, target, .. }| {
        // SAFETY: the task lies within the source, and its target has a row for each tap.
        with_simd!(isa, simd => unsafe { rearrange(simd, strides, panel, channels.len(), source, target) })
    }
}

/// `[row][channel][filter]` for one task. A row is a tap, or a point of a Winograd tile.
#[derive(Clone, Copy)]
pub struct PanelRows {
    pub start: Address,
    pub stride: usize,
}

/// How one group's unpacked weights lie in memory.
#[derive(Clone, Copy)]
pub struct Strides {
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
pub unsafe fn rearrange<S: Simd>(
    simd: S,
    Strides { taps, by_filter, by_channel, by_tap }: Strides,
    panel: Panel,
    channels: usize,
    source: Address,
    target: PanelRows,
) {
    let from = |tap: usize, channel: usize| {
        Address(source.at_signed(tap as isize * by_tap + channel as isize * by_channel))
    };
    let to = |tap: usize, channel: usize| {
        Address(target.start.at(tap * target.stride + channel * panel.width))
    };
    let all = (0..taps).flat_map(|tap| (0..channels).map(move |channel| (tap, channel)));
    let next_task = TASK_CHANNELS as isize * by_channel;
    // SAFETY: `source` has the panel's filters on every tap and channel, and `target` a row for each.
    unsafe {
        if panel.filters < panel.width {
            for (tap, channel) in all.clone() {
                simd.store(to(tap, channel).at(panel.width - S::LANES), simd.splat(0.0));
            }
        }
        if by_filter != 1 && by_channel == 1 {
            let (strides, size) = ([by_filter, panel.width as isize], [channels, panel.filters]);
            for tap in 0..taps {
                transpose(simd, [from(tap, 0), to(tap, 0)], strides, size, next_task);
            }
        } else if by_filter != 1 && by_tap.abs() == 1 && taps > 1 {
            let first = if by_tap > 0 { 0 } else { taps - 1 };
            for channel in 0..channels {
                let strides = [by_filter, by_tap * target.stride as isize];
                let ends = [from(first, channel), to(first, channel)];
                transpose(simd, ends, strides, [taps, panel.filters], next_task);
            }
        } else {
            for (tap, channel) in all {
                for first in (0..panel.width).step_by(S::LANES) {
                    let from = from(tap, channel).at_signed(first as isize * by_filter);
                    let count = panel.filters - first;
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
