//! Measures the machine's limits, for a profile to compare the steps with.

use std::{hint::black_box, time::Instant};

use fewmul_compiler::{Failure, Peak};
use fewmul_ir::{Fault, interrupt};
use fewmul_macros::simd;

use super::{
    Address,
    simd::{Floats, Isa},
};
use crate::{buffer::Buffer, level::with_simd, runtime::Runtime};

/// Enough independent sums to hide the latency, and few enough for any level's registers.
const SUMS: usize = 12;
const TASK_ROUNDS: usize = 1 << 16;
const TASK_FLOATS: usize = 1 << 18;
/// Together they read 256 MiB, which is more than the caches hold.
const READ_TASKS: usize = 256;

/// The best of a few tries, on all the threads.
pub fn measure(runtime: &Runtime) -> Result<Peak, Failure> {
    let (team, level) = (runtime.pool.team(), runtime.level);
    let best_rate = |tasks: usize, work: usize, task: &(dyn Fn(usize) + Sync)| {
        let rate = |_| {
            let start = Instant::now();
            team.run(tasks, |index, _| task(index));
            (tasks * work) as f64 / start.elapsed().as_secs_f64()
        };
        (0..5).map(rate).fold(0.0, f64::max)
    };
    let buffer = Buffer::zeroed(READ_TASKS * TASK_FLOATS)?;
    let start = Address(buffer.as_ptr());
    // Pages that were never written are all the same page.
    // SAFETY: each task has its own part of the buffer.
    team.run(READ_TASKS, |i, _| unsafe { start.at(i * TASK_FLOATS).write_bytes(0, TASK_FLOATS) });
    // SAFETY: as above.
    let read_part = |i| with_simd!(level, simd => unsafe { read(simd, start.at(i * TASK_FLOATS)) });
    let macs = TASK_ROUNDS * SUMS * level.registers().lanes;
    let peak = Peak::new(
        best_rate(
            64 * runtime.pool.threads(),
            macs,
            &|_| with_simd!(level, simd => multiply(simd)),
        ),
        best_rate(READ_TASKS, TASK_FLOATS * size_of::<f32>(), &read_part),
    );
    // The tasks that an interrupt has dropped would count as done in no time.
    if interrupt::requested() { Err(Fault::Interrupted.into()) } else { Ok(peak) }
}

#[simd]
fn multiply<S: Isa>(simd: S) {
    let [a, b] = black_box([simd.splat(0.5); 2]);
    // An array that has been through `black_box` would stay in memory.
    let mut sums = [simd.splat(0.0); SUMS];
    for _ in 0..TASK_ROUNDS {
        for sum in &mut sums {
            *sum = simd.settle(a.mul_add(b, *sum));
        }
    }
    black_box(sums.into_iter().reduce(|a, b| a + b));
}

/// # Safety
/// `from` must be readable for [`TASK_FLOATS`].
#[simd]
unsafe fn read<S: Isa>(simd: S, from: *const f32) {
    // Several streams keep more requests in flight than one.
    let mut sums = [simd.splat(0.0); 4];
    let part = TASK_FLOATS / sums.len();
    for at in (0..part).step_by(S::LANES) {
        for (i, sum) in sums.iter_mut().enumerate() {
            // SAFETY: the caller's promise.
            *sum += unsafe { simd.load(from.add(i * part + at)) };
        }
    }
    black_box(sums.into_iter().reduce(|a, b| a + b));
}
