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

/// Weights as `[group][panel][point][slab][channel][filter]`. The guard's gains follow as `[group][channel]`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TransformedPanels {
    pub panels: Panels,
    pub tile: Tile,
}

impl WeightLayout for TransformedPanels {
    fn size(&self, [groups, _, channels, _]: [usize; 4]) -> (DType, usize) {
        let rows = self.tile.points() * self.tile.slabs();
        (DType::F32, groups * (self.panels.padded() * rows + 1) * channels)
    }

    fn packer(&self, source: &View, target: &View) -> Box<dyn Kernel> {
        let (Self { panels, tile }, gains) = (*self, source.shape[0] * source.shape[2]);
        assert_eq!(source.shape[3], tile.sides.iter().map(|side| side.kernel).product());
        let pack = Pack::new(source, panels, tile.points() * tile.slabs(), gains, target);
        Box::new(FilterTransform { pack, tile })
    }

    fn is_large_tile(&self) -> bool {
        self.tile.width() > Tile::POINTS[0]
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
            with_simd!(isa, simd => unsafe { self.transform(simd, task, squares) });
        });

        let start = frame.write::<f32>(target).at(target.shape[0] - groups * channels);
        // SAFETY: `Pack::new` has asserted that the gains end the target, and no task is running.
        let gains = unsafe { std::slice::from_raw_parts_mut(start, groups * channels) };
        for (gains, group) in
            gains.chunks_mut(channels).zip(all_squares.chunks(panels.count * channels))
        {
            gains.fill(0.0);
            for panel in group.chunks(channels) {
                gains.iter_mut().zip(panel).for_each(|(sum, square)| *sum += square);
            }
            into_gains(gains);
        }
    }
}

impl FilterTransform {
    /// # Safety
    /// The task must be one of this kernel's, and `squares` must have a float for each of its channels.
    unsafe fn transform<S: Simd>(&self, simd: S, task: PackTask, squares: *mut f32) {
        let PackTask { panel, channels, source, target, .. } = task;
        let (strides, stride) = (Strides::of(&self.pack.source), channels.len() * panel.width);
        let mut taps = Vec::<f32>::with_capacity(strides.taps * stride + LINE);
        let aligned = taps.as_mut_ptr().wrapping_add(taps.as_ptr().align_offset(LINE_BYTES));
        let taps = PanelRows { start: Address(aligned), stride };
        // SAFETY: the task's source and target lie in their views. `taps` has room for every tap of its
        // channels, and the first call fills them.
        unsafe {
            rearrange(simd, strides, panel, channels.len(), source, taps);
            sum_squares(simd, taps, strides.taps, panel.width, squares);
            match self.tile.is_three_by_three() {
                true => transform::<S, 3>(simd, &self.tile, taps, target),
                false => transform::<S, { MOST_POINTS - 1 }>(simd, &self.tile, taps, target),
            }
        }
    }
}

/// Writes the sum of the squared weights on each channel of `taps`.
///
/// # Safety
/// `taps` must have `count` complete rows of a panel of this `width`, and `sums` a float for each channel.
#[simd]
unsafe fn sum_squares<S: Simd>(
    simd: S,
    taps: PanelRows,
    count: usize,
    width: usize,
    sums: *mut f32,
) {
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
unsafe fn transform<S: Simd, const MOST: usize>(
    simd: S,
    tile: &Tile,
    taps: PanelRows,
    target: PanelRows,
) {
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
