//! Computes the sums that the guard has taken away from the transform.
//!
//! They are left in scratch memory, where the output transform finds them. So each output is still
//! finished and stored once, which a residual in place and a fused pooling rely on.

use std::ops::Range;

use fewmul_macros::simd;

use super::{Job, Origin, WinogradPlan, Workspace, window::tap_offset};
use crate::{
    gemm::{Fp32, MAX_MR, Panel, step},
    isa::{LINE, Simd},
};

/// About how many rows of a panel are packed at a time, so that they stay in the cache.
const SLICE_ROWS: usize = 576;

impl WinogradPlan {
    /// The channels whose weights are packed at a time.
    pub(super) fn slice_channels(&self) -> usize {
        let fitting = (SLICE_ROWS / self.geometry.taps()).max(1);
        let whole_lines = if fitting < LINE { fitting } else { fitting / LINE * LINE };
        whole_lines.min(self.geometry.channels)
    }
}

/// Up to [`MAX_MR`] outputs times some channels of one panel.
struct Block {
    /// Each output's position, and its sums.
    outputs: [(Origin, *mut f32); MAX_MR],
    count: usize,
    /// The slice of the input's channels.
    channels: Range<usize>,
    weights: *const f32,
    /// The floats from one tap's weights to the next, and from one channel's.
    strides: [usize; 2],
}

/// The positions of the bits that are set.
#[inline(always)]
fn ones(bits: u64) -> impl Iterator<Item = usize> {
    std::iter::successors(Some(bits), |rest| Some(rest & rest.wrapping_sub(1)))
        .take_while(|&rest| rest != 0)
        .map(|rest| rest.trailing_zeros() as usize)
}

/// Computes one panel's sums for the outputs of `tiles` that the guard has flagged.
///
/// # Safety
/// `workspace` must be this worker's and hold the flags of `tiles`. The layer must have the panel.
#[simd]
#[inline(never)]
pub(super) unsafe fn recompute<S: Simd>(
    simd: S,
    job: &Job,
    tiles: Range<usize>,
    (group, panel): (usize, Panel),
    workspace: &Workspace,
) {
    let (plan, mut has_direct) = (&job.layer.plan, false);
    // SAFETY: the workspace has flags for each row, and a panel of sums for each of its outputs.
    unsafe {
        for row in 0..tiles.len() {
            let flags = *workspace.flags(row, group);
            has_direct |= flags.direct != 0;
            for output in ones(flags.recomputed()) {
                let start = if flags.nan >> output & 1 == 1 { f32::NAN } else { 0.0 };
                for at in (0..panel.width).step_by(S::LANES) {
                    simd.store(workspace.sums(row, output).add(at), simd.splat(start));
                }
            }
        }
    }
    if !has_direct {
        return;
    }

    let ([down, across], channels) = (plan.tilings, plan.geometry.channels);
    for first in (0..channels).step_by(plan.slice_channels()) {
        let slice = first..channels.min(first + plan.slice_channels());
        let mut block = Block {
            outputs: [(Origin::default(), std::ptr::null_mut()); MAX_MR],
            count: 0,
            channels: group * channels + slice.start..group * channels + slice.end,
            weights: workspace.weights.at(0),
            strides: [0; 2],
        };
        // SAFETY: the workspace has room for a slice of the widest panel. The flags name only outputs
        // that exist, and each is in a block once.
        unsafe {
            let rows = job.unpacked.pack_in_any_order(simd, group, panel, slice, workspace.weights);
            block.strides = rows.map(|rows| rows * panel.width);
            for (row, tile) in tiles.clone().enumerate() {
                let corner = plan.origin(tile);
                for output in ones((*workspace.flags(row, group)).direct) {
                    let y = corner.y + output / across.tile * down.dilation;
                    let x = corner.x + output % across.tile * across.dilation;
                    block.outputs[block.count] =
                        (Origin { y, x, ..corner }, workspace.sums(row, output));
                    block.count += 1;
                    if block.count == MAX_MR {
                        flush(simd, job, &mut block, panel);
                    }
                }
            }
            if block.count > 0 {
                flush(simd, job, &mut block, panel);
            }
        }
    }
}

/// Adds a block's products to its sums, and empties it.
///
/// # Safety
/// The block's weights must be `panel`'s, and its outputs must exist and have sums of that width.
#[inline(always)]
unsafe fn flush<S: Simd>(simd: S, job: &Job, block: &mut Block, panel: Panel) {
    // SAFETY: the kernel's width is the panel's.
    unsafe {
        match panel.width / S::LANES {
            1 => micro_kernel::<S, 1>(simd, job, block),
            2 => micro_kernel::<S, 2>(simd, job, block),
            3 if const { S::MAX_NR >= 3 } => micro_kernel::<S, 3>(simd, job, block),
            4 if const { S::MAX_NR >= 4 } => micro_kernel::<S, 4>(simd, job, block),
            _ => unreachable!("the panels were cut for another ISA"),
        }
    }
    block.count = 0;
}

/// # Safety
/// As for [`flush`], with a panel that is `NR` vectors wide.
#[simd]
#[inline(never)]
unsafe fn micro_kernel<S: Simd, const NR: usize>(simd: S, job: &Job, block: &Block) {
    let [deep, down, across] = &job.layer.plan.geometry.axes;
    let (outputs, kc) = (&block.outputs[..block.count], block.channels.len());
    let (mut weights, zeros) = (block.weights, job.layer.zeros.as_ptr());
    let mut accumulators = [[simd.splat(0.0); NR]; MAX_MR];
    let [by_tap, by_channel] = block.strides;
    let (mut corners, steps) = ([job.corner(outputs[0].0); MAX_MR], job.tap_steps());
    let (mut meets_padding, last) = (false, [deep, down, across].map(|axis| axis.kernel - 1));
    for (corner, &(origin, _)) in corners.iter_mut().zip(outputs) {
        *corner = job.corner(origin);
        meets_padding |= job.pixel(origin, [0; 3]).and(job.pixel(origin, last)).is_none();
    }
    for k in 0..deep.kernel {
        for i in 0..down.kernel {
            for j in 0..across.kernel {
                let mut rows =
                    corners.map(|corner| corner.wrapping_add(tap_offset(steps, [k, i, j])));
                if meets_padding {
                    rows = [zeros; MAX_MR];
                    for (row, &(origin, _)) in rows.iter_mut().zip(outputs) {
                        *row = job.pixel(origin, [k, i, j]).unwrap_or(zeros);
                    }
                }
                let rows =
                    rows.map(|row| simd.opaque_address(row.wrapping_add(block.channels.start)));
                for channel in 0..kc {
                    // SAFETY: a pixel and the zeros have every channel, and so has each packed tap.
                    unsafe {
                        let weights = weights.add(channel * by_channel);
                        step::<Fp32, S, MAX_MR, NR>(
                            simd,
                            &mut accumulators,
                            rows,
                            channel,
                            weights,
                        );
                    }
                }
                weights = weights.wrapping_add(by_tap);
            }
        }
    }
    for (row, sums) in accumulators.iter().enumerate() {
        let Some(&(_, place)) = outputs.get(row) else { break };
        for (v, &sum) in sums.iter().enumerate() {
            let place = place.wrapping_add(v * S::LANES);
            // SAFETY: each output has `NR` vectors of sums in this worker's memory.
            unsafe { simd.store(place, simd.load(place) + sum) };
        }
    }
}
