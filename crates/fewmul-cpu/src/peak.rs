//! Measures the machine's limits, for a profile to compare the steps with.

#![allow(unsafe_code)]

use std::{hint::black_box, time::Instant};

use fewmul_compiler::{Failure, Peak};
use fewmul_ir::{Fault, interrupt};
use fewmul_macros::simd;

use crate::{
    isa::{Floats, Simd, with_simd},
    runtime::{AlignedBuffer, Runtime},
};

/// Enough independent accumulators to hide the latency, and few enough for any ISA's registers.
const ACCUMULATORS: usize = 12;
const TASK_ROUNDS: usize = 1 << 16;
const TASK_FLOATS: usize = 1 << 18;
/// Together they read 256 MiB, which is more than the caches hold.
const READ_TASKS: usize = 256;

/// The best of a few tries, on all the threads.
pub fn measure(runtime: &Runtime) -> Result<Peak, Failure> {
    let (team, isa) = (runtime.pool.team(), runtime.isa);
    let best_rate = |tasks: usize, work: usize, task: &(dyn Fn(usize) + Sync)| {
        let rate = |_| {
            let start = Instant::now();
            team.run(tasks, |index, _| task(index));
            (tasks * work) as f64 / start.elapsed().as_secs_f64()
        };
        (0..5).map(rate).fold(0.0, f64::max)
    };
    let buffer = AlignedBuffer::zeroed(READ_TASKS * TASK_FLOATS * size_of::<f32>())?;
    let start = buffer.start().cast::<f32>();
    // Pages that were never written are all the same page.
    // SAFETY: each task has its own part of the buffer.
    team.run(READ_TASKS, |i, _| unsafe { start.at(i * TASK_FLOATS).write_bytes(0, TASK_FLOATS) });
    // SAFETY: the buffer has this task's part, which nothing writes any more.
    let read_part = |i| with_simd!(isa, simd => unsafe { read(simd, start.at(i * TASK_FLOATS)) });
    let macs = TASK_ROUNDS * ACCUMULATORS * isa.registers().lanes;
    let peak = Peak::new(
        best_rate(64 * runtime.pool.threads(), macs, &|_| with_simd!(isa, simd => multiply(simd))),
        best_rate(READ_TASKS, TASK_FLOATS * size_of::<f32>(), &read_part),
    );
    // The tasks that an interrupt has dropped would count as done in no time.
    if interrupt::requested() { Err(Fault::Interrupted.into()) } else { Ok(peak) }
}

#[simd]
fn multiply<S: Simd>(simd: S) {
    let [a, b] = black_box([simd.splat(0.5); 2]);
    // An array that has been through `black_box` would stay in memory.
    let mut accumulators = [simd.splat(0.0); ACCUMULATORS];
    for _ in 0..TASK_ROUNDS {
        for sum in &mut accumulators {
            *sum = simd.fence(a.mul_add(b, *sum));
        }
    }
    black_box(accumulators.into_iter().reduce(|a, b| a + b));
}

/// # Safety
/// `from` must be readable for [`TASK_FLOATS`].
#[simd]
unsafe fn read<S: Simd>(simd: S, from: *const f32) {
    // Several streams keep more requests in flight than one.
    let mut accumulators = [simd.splat(0.0); 4];
    let part = TASK_FLOATS / accumulators.len();
    for at in (0..part).step_by(S::LANES) {
        for (i, sum) in accumulators.iter_mut().enumerate() {
            // SAFETY: the load lies in one of the parts, which add up to `TASK_FLOATS`.
            *sum += unsafe { simd.load(from.add(i * part + at)) };
        }
    }
    black_box(accumulators.into_iter().reduce(|a, b| a + b));
}
