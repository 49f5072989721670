//! Adds the segments' sums, in a fixed order and with Kahan's compensation.

use std::ops::Range;

use fewmul_compiler::view::View;
use fewmul_macros::simd;

use crate::{
    isa::{Floats, Mask, Simd, with_simd},
    runtime::{Address, Frame, Kernel, TASK_ELEMENTS},
};

/// Leaves the total of the first `count` buckets in the first.
pub struct AddBuckets {
    buckets: View,
    size: usize,
    count: usize,
}

impl AddBuckets {
    pub fn new(buckets: View, size: usize, count: usize) -> Self {
        assert!(buckets.shape.len() == 1 && buckets.is_unit(0) && size * count <= buckets.shape[0]);
        Self { buckets, size, count }
    }
}

impl Kernel for AddBuckets {
    fn views(&self) -> Vec<&View> {
        vec![&self.buckets]
    }

    fn run(&self, frame: &Frame) {
        let (first, isa, part) = (frame.write(&self.buckets), frame.isa, TASK_ELEMENTS / 4);
        frame.team.run(self.size.div_ceil(part), |index, _| {
            let own = index * part..self.size.min((index + 1) * part);
            // SAFETY: `new` has asserted the size, and these elements are this task's.
            with_simd!(isa, simd => unsafe { add(simd, self, first, own) });
        });
    }
}

/// # Safety
/// `first` must be the buckets' address, and `own` must lie within one.
#[simd]
unsafe fn add<S: Simd>(simd: S, kernel: &AddBuckets, first: Address, own: Range<usize>) {
    let zero = simd.splat(0.0);
    for at in own.clone().step_by(S::LANES) {
        let (mut total, mut lost) = (zero, zero);
        for bucket in 0..kernel.count {
            // SAFETY: `own` lies within a bucket, and `new` has asserted that there are `count` of them.
            let term =
                unsafe { simd.load_up_to(first.at(bucket * kernel.size + at), own.end - at) }
                    - lost;
            let sum = total + term;
            // An infinite total has lost nothing, but the difference would be NaN.
            lost = (sum - total) - term;
            (total, lost) = (sum, lost.abs().simd_lt(f32::INFINITY).select(lost, zero));
        }
        // SAFETY: `own` lies within the first bucket, and is this task's.
        unsafe { simd.store_up_to(first.at(at), own.end - at, total) };
    }
}
