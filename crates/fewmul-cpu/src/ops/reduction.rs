//! Reductions, softmax and standardisation: whatever needs a statistic of a whole axis.
//!
//! A fiber is the elements along that axis. If it is contiguous, vectors run along it and end in a
//! horizontal step. Otherwise each element of a vector belongs to a fiber of its own.

use fewmul_compiler::view::{View, simplify};
use fewmul_ir::ops::Statistic;
use fewmul_macros::simd;

use crate::{
    epilogue::exp,
    isa::{Floats, Mask, Simd, Vector, with_simd},
    runtime::{Address, Frame, Kernel, TASK_ELEMENTS, matrix_offset, share},
};

const GROUP_ELEMENTS: usize = 4096;

/// What a kernel computes from each fiber.
#[derive(Clone, Copy, Debug)]
pub enum ReductionOp {
    /// One value: the maximum, minimum, sum or mean.
    Reduce(Statistic),
    Softmax {
        log: bool,
    },
    Standardize {
        epsilon: f32,
    },
}

/// Applies a [`ReductionOp`] to every fiber.
pub struct Reduction {
    op: ReductionOp,
    /// The input and the output, with the fibers' axis last.
    whole: [View; 2],
    /// The same without that axis, simplified together.
    starts: [View; 2],
}

impl Reduction {
    /// The fibers run along the last axis, which has size 1 in the output of a reduction.
    pub fn new(op: ReductionOp, input: View, output: View) -> Self {
        let last = input.shape.len() - 1;
        let length = if let ReductionOp::Reduce(_) = op { 1 } else { input.shape[last] };
        assert_eq!(output.shape, [&input.shape[..last], &[length]].concat());
        let mut starts = [&input, &output].map(|view| view.permute(&Vec::from_iter(0..last)));
        simplify(&mut starts);
        Self { op, whole: [input, output], starts }
    }
}

impl Kernel for Reduction {
    fn views(&self) -> Vec<&View> {
        self.whole.iter().collect()
    }

    fn run(&self, frame: &Frame) {
        let (addresses, isa) =
            ([frame.read(&self.whole[0]), frame.write(&self.whole[1])], frame.isa);
        let axis = self.whole[0].shape.len() - 1;
        let (length, strides) =
            (self.whole[0].shape[axis], self.whole.each_ref().map(|view| view.strides[axis]));
        let last = self.starts[0].shape.len() - 1;
        let (rows, columns) = (self.starts[0].shape[last - 1], self.starts[0].shape[last]);
        let along = length > 1 && self.whole.iter().all(|view| view.is_unit(axis));
        let side_by_side = !along && self.starts.iter().all(|view| view.is_unit(last));
        // Short fibers come many to a group, to pay for finding it.
        let together = if side_by_side { isa.registers().lanes } else { 1 };
        let width = together * (GROUP_ELEMENTS / (together * length)).max(1);
        let steps = self.starts.each_ref().map(|view| view.strides[last]);
        let across = columns.div_ceil(width);
        let groups = self.starts[0].elements() / columns * across;
        let tasks = self.whole[0].elements().div_ceil(TASK_ELEMENTS).min(groups);
        frame.team.run(tasks, |index, _| {
            for group in share(groups, tasks, index) {
                let (row, column) = (group / across, group % across * width);
                let ends = [0, 1].map(|i| {
                    let view = &self.starts[i];
                    let down = (row % rows) as isize * view.strides[last - 1];
                    let within = down + column as isize * view.strides[last];
                    Address(addresses[i].at_signed(matrix_offset(view, row / rows) + within))
                });
                let columns = width.min(columns - column);
                // SAFETY: these fibers lie within both views, and are this task's alone.
                with_simd!(isa, simd => unsafe {
                    let (op, count) = (self.op, together);
                    if along {
                        let first = FiberGroup::<true> { ends, strides, length, count };
                        apply_each(simd, op, first, columns, steps)
                    } else {
                        let first = FiberGroup::<false> { ends, strides, length, count };
                        apply_each(simd, op, first, columns, steps)
                    }
                });
            }
        });
    }
}

/// One contiguous fiber if `ALONG`, and otherwise `count` fibers side by side.
///
/// # Safety
/// For every method, the fibers must lie within the input and the output.
#[derive(Clone, Copy)]
struct FiberGroup<const ALONG: bool> {
    ends: [Address; 2],
    strides: [isize; 2],
    length: usize,
    count: usize,
}

impl<const ALONG: bool> FiberGroup<ALONG> {
    #[inline(always)]
    fn vectors<S: Simd>(&self) -> usize {
        if ALONG { self.length.div_ceil(S::LANES) } else { self.length }
    }

    /// Where vector `i` of the input or the output lies, and how many elements it has at most.
    #[inline(always)]
    fn place<S: Simd>(&self, end: usize, i: usize) -> (*mut f32, usize) {
        match ALONG {
            true => (self.ends[end].at(i * S::LANES), self.length - i * S::LANES),
            false => (self.ends[end].at_signed(i as isize * self.strides[end]), self.count),
        }
    }

    /// The sum of `term` of each input, or with `MAX` the largest, for each element of a vector.
    #[inline(always)]
    unsafe fn total<S: Simd, const MAX: bool>(
        &self,
        simd: S,
        term: impl Fn(Vector<S>, usize) -> Vector<S>,
    ) -> Vector<S> {
        // Summing in two levels keeps a long fiber's rounding error small.
        const STRETCH: usize = 256;
        let neutral = simd.splat(if MAX { f32::NEG_INFINITY } else { 0.0 });
        let (mut total, vectors) = (neutral, self.vectors::<S>());
        for first in (0..vectors).step_by(STRETCH) {
            let mut partial = neutral;
            for i in first..vectors.min(first + STRETCH) {
                let (from, available) = self.place::<S>(0, i);
                // SAFETY: vector `i` lies in the input's fibers, and `available` ends with them.
                let mut x = term(unsafe { simd.load_up_to(from, available) }, i);
                if ALONG && available < S::LANES {
                    let indices = simd.each_lane(|i| i as f32);
                    x = indices.simd_lt(available as f32).select(x, neutral);
                }
                partial = if MAX { simd.maximum(x, partial) } else { x + partial };
            }
            total = if MAX { simd.maximum(partial, total) } else { partial + total };
        }
        match (ALONG, MAX) {
            (false, _) => total,
            (true, false) => simd.splat(total.reduce_sum()),
            (true, true) => {
                simd.splat(if total.is_nan().any_true() { f32::NAN } else { total.reduce_max() })
            }
        }
    }

    #[inline(always)]
    unsafe fn store<S: Simd>(&self, simd: S, i: usize, value: Vector<S>) -> Vector<S> {
        let (to, available) = self.place::<S>(1, i);
        // SAFETY: vector `i` lies in the output's fibers, which are this task's.
        unsafe { simd.store_up_to(to, available, value) };
        value
    }

    /// Stores `(x - offset) * factor` for each element of the input or the output.
    #[inline(always)]
    unsafe fn rescale<S: Simd>(
        &self,
        simd: S,
        end: usize,
        offsets: [Vector<S>; 2],
        factor: Vector<S>,
    ) {
        for i in 0..self.vectors::<S>() {
            let (from, available) = self.place::<S>(end, i);
            // SAFETY: the input and the output both have vector `i`.
            unsafe {
                let x = simd.load_up_to(from, available);
                self.store(simd, i, (x - offsets[0] - offsets[1]) * factor);
            }
        }
    }
}

/// Works through so many `fibers`, which are `steps` apart, starting with those of `first`.
///
/// # Safety
/// They must lie within the input and the output.
#[simd]
unsafe fn apply_each<S: Simd, const ALONG: bool>(
    simd: S,
    op: ReductionOp,
    first: FiberGroup<ALONG>,
    fibers: usize,
    steps: [isize; 2],
) {
    for fiber in (0..fibers).step_by(first.count) {
        let ends = [0, 1].map(|i| Address(first.ends[i].at_signed(fiber as isize * steps[i])));
        // SAFETY: these are among the fibers that lie within the input and the output.
        unsafe {
            apply(simd, op, FiberGroup { ends, count: first.count.min(fibers - fiber), ..first })
        };
    }
}

/// # Safety
/// The group's fibers must lie within the input and the output.
#[inline(always)]
unsafe fn apply<S: Simd, const ALONG: bool>(simd: S, op: ReductionOp, group: FiberGroup<ALONG>) {
    macro_rules! total {
        ($max:literal, |$x:ident, $i:pat_param| $term:expr) => {
            group.total::<S, $max>(
                simd,
                #[inline(always)]
                |$x, $i| $term,
            )
        };
    }
    let (zero, one, length) = (simd.splat(0.0), simd.splat(1.0), group.length as f32);
    // SAFETY: the fibers lie within the input and the output, and are this task's.
    unsafe {
        match op {
            ReductionOp::Reduce(statistic) => {
                let is_mean = statistic == Statistic::Mean;
                let result = match statistic {
                    Statistic::Max => total!(true, |x, _| x),
                    Statistic::Min => -total!(true, |x, _| -x),
                    _ => total!(false, |x, _| x) / if is_mean { length } else { 1.0 },
                };
                simd.store_up_to(group.ends[1].at(0), group.count, result);
            }
            ReductionOp::Softmax { log: false } => {
                let peak = total!(true, |x, _| x);
                let sum = total!(false, |x, i| group.store(simd, i, exp(simd, x - peak)));
                group.rescale(simd, 1, [zero; 2], one / sum);
            }
            ReductionOp::Softmax { log: true } => {
                // The peak's own 1 is left out of the sum, where it would swamp tiny terms.
                let peak = total!(true, |x, _| x);
                let peaks = total!(false, |x, _| (x - peak).simd_eq(0.0).select(one, zero));
                let rest =
                    total!(false, |x, _| (x - peak).simd_eq(0.0).select(zero, exp(simd, x - peak)))
                        + (peaks - 1.0);
                let log = if ALONG {
                    simd.splat(rest.as_slice()[0].ln_1p())
                } else {
                    simd.each_lane(|i| rest.as_slice()[i].ln_1p())
                };
                group.rescale(simd, 0, [peak, log], one);
            }
            ReductionOp::Standardize { epsilon } => {
                // The second pass corrects the mean, whose rounding matters where the spread is small.
                let rough = total!(false, |x, _| x) / length;
                let rest = total!(false, |x, _| x - rough) / length;
                let variance =
                    total!(false, |x, _| (x - rough - rest) * (x - rough - rest)) / length;
                group.rescale(simd, 0, [rough, rest], one / (variance + epsilon).sqrt());
            }
        }
    }
}
