//! The filter transform: packs weights in the Winograd domain.

#![allow(unsafe_code)]

use fewmul_compiler::view::View;
use fewmul_ir::DType;
use fewmul_macros::simd;
use fewmul_winograd::guard::into_gains;

use super::{tile::Tile, transform::MOST_POINTS};
use crate::{
    gemm::{
        Panels,
        pack::{Pack, PackTask, PanelRows, Strides, rearrange},
    },
    isa::{Floats, LINE, LINE_BYTES, Simd, prefetch, with_simd},
    runtime::{Address, Frame, Kernel, WeightLayout},
};

/// Weights as `[group][panel][point][subfilter][channel][filter]`. The guard's gains follow as
/// `[group][channel]`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TransformedPanels {
    pub panels: Panels,
    pub tile: Tile,
}

impl WeightLayout for TransformedPanels {
    fn size(&self, [groups, _, channels, _]: [usize; 4]) -> (DType, usize) {
        let rows = self.tile.points() * self.tile.subfilters();
        (DType::F32, groups * (self.panels.padded() * rows + 1) * channels)
    }

    fn packer(&self, source: &View, target: &View) -> Box<dyn Kernel> {
        let (Self { panels, tile }, gains) = (*self, source.shape[0] * source.shape[2]);
        assert_eq!(source.shape[3], tile.sides.iter().map(|side| side.kernel).product());
        let pack = Pack::new(source, panels, tile.points() * tile.subfilters(), gains, target);
        Box::new(FilterTransform { pack, tile })
    }

    fn is_for_large_inputs(&self) -> bool {
        self.tile.is_large()
    }
}

struct FilterTransform {
    pack: Pack,
    tile: Tile,
}

impl Kernel for FilterTransform {
    fn views(&self) -> Vec<&View> {
        self.pack.views()
    }

    fn run(&self, frame: &Frame) {
        let (Pack { source, panels, target, .. }, isa) = (&self.pack, frame.isa);
        let (groups, channels) = (source.shape[0], source.shape[2]);
        // The sums of the squared weights, as `[group][panel][channel]`.
        let mut all_squares = vec![0.0; groups * panels.count * channels];
        let squares = Address(all_squares.as_mut_ptr());
        self.pack.for_tasks(frame, |task| {
            let squares = squares.at(task.index * channels + task.channels.start);
            // SAFETY: `Pack::new` has asserted the sizes, and tasks differ in panel or channels.
            with_simd!(isa, simd => unsafe { transform_filters(simd, &self.tile, Strides::of(source), task, Some(squares)) });
        });

        let start = frame.write::<f32>(target).at(target.shape[0] - groups * channels);
        // SAFETY: `Pack::new` has asserted that the gains end the target, and no task is running.
        let gains = unsafe { std::slice::from_raw_parts_mut(start, groups * channels) };
        let by_group = all_squares.chunks(panels.count * channels);
        for (gains, group) in gains.chunks_mut(channels).zip(by_group) {
            gains.fill(0.0);
            for panel in group.chunks(channels) {
                gains.iter_mut().zip(panel).for_each(|(sum, square)| *sum += square);
            }
            into_gains(gains);
        }
    }
}

/// Transforms the filters of one task, and writes the sum of their `squares` on each channel if that is wanted.
///
/// # Safety
/// The task's source must have these `strides`, its target a row for each point and subfilter, and `squares` a float
/// for each of its channels.
pub unsafe fn transform_filters<S: Simd>(
    simd: S,
    tile: &Tile,
    strides: Strides,
    task: PackTask,
    squares: Option<*mut f32>,
) {
    let PackTask { panel, channels, source, target, .. } = task;
    let stride = channels.len() * panel.width;
    let mut taps = Vec::<f32>::with_capacity(strides.taps * stride + LINE);
    let aligned = taps.as_mut_ptr().wrapping_add(taps.as_ptr().align_offset(LINE_BYTES));
    let taps = PanelRows { start: Address(aligned), stride };
    // SAFETY: the task's source and target lie in their views. `taps` has room for every tap of its
    // channels, and the first call fills them.
    unsafe {
        rearrange(simd, strides, panel, channels.len(), source, taps);
        if let Some(squares) = squares {
            sum_squares(simd, taps, strides.taps, panel.width, squares);
        }
        match tile.is_three_by_three() {
            true => transform::<S, 3>(simd, tile, taps, target),
            false => transform::<S, { MOST_POINTS - 1 }>(simd, tile, taps, target),
        }
    }
}

/// Writes the sum of the squared weights on each channel of `taps`.
///
/// # Safety
/// `taps` must have `count` complete rows of a panel of this `width`, and `to` a float for each channel.
#[simd]
unsafe fn sum_squares<S: Simd>(simd: S, taps: PanelRows, count: usize, width: usize, to: *mut f32) {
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
        // SAFETY: `to` has this channel, and no other task writes it.
        unsafe { to.add(channel).write(total.reduce_sum()) };
    }
}

/// Takes `taps` to the points of every subfilter, a column at a time: all the points at once would be more
/// streams than a set of the cache holds. They are in column-major order, as the inputs' points are.
///
/// # Safety
/// `taps` must be complete, no subfilter may have more than `MOST` on an axis, and `target` must have room.
#[simd]
unsafe fn transform<S: Simd, const MOST: usize>(
    simd: S,
    tile: &Tile,
    taps: PanelRows,
    target: PanelRows,
) {
    let ([_, tall, wide], subfilters, zero) = (&tile.sides, tile.subfilters(), simd.splat(0.0));
    let down = &tall.coefficients().filter[..tall.points];
    for subfilter in 0..subfilters {
        let [z, top, left] = tile.subfilter(subfilter);
        // The last taps of a subfilter may lie past the filter's end.
        let rows = (0..tall.taps).filter(|&i| tall.tap(top, i) < tall.kernel).count();
        let columns = (0..wide.taps).filter(|&k| wide.tap(left, k) < wide.kernel).count();
        let place = |i, k| {
            taps.start.at(((z * tall.kernel + tall.tap(top, i)) * wide.kernel + wide.tap(left, k))
                * taps.stride)
        };
        let places: [[_; MOST]; MOST] =
            std::array::from_fn(|i| std::array::from_fn(|k| place(i, k)));
        for (j, &across) in wide.coefficients().filter[..wide.points].iter().enumerate() {
            let first = target.start.at((j * tall.points * subfilters + subfilter) * target.stride);
            for at in (0..taps.stride).step_by(S::LANES) {
                let mut column = [zero; MOST];
                for (i, k) in (0..MOST * MOST).map(|tap| (tap / MOST, tap % MOST)) {
                    if i < rows && k < columns {
                        // SAFETY: `taps` is complete, and the filter has this tap.
                        column[i] = unsafe { simd.load(places[i][k].add(at)) }
                            .mul_add(across[k], column[i]);
                    }
                }
                for (i, factors) in down.iter().enumerate() {
                    let mut point = zero;
                    for row in 0..MOST {
                        point = column[row].mul_add(factors[row], point);
                    }
                    let to = first.wrapping_add(i * subfilters * target.stride + at);
                    // The next task will write there.
                    prefetch(to.wrapping_add(taps.stride));
                    // SAFETY: `target` has this task's channels for every point and subfilter.
                    unsafe { simd.store(to, point) };
                }
            }
        }
    }
}
