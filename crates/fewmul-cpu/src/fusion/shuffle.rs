//! ShuffleNet's step between blocks: two feature maps are concatenated, and their channels then take turns.
//!
//! One pass reads both where they lie. The Split that follows only makes views of its result.

#![allow(unsafe_code)]

use fewmul_compiler::{
    Failure, Family, Request,
    lowering::Value,
    view::{Layout, View},
};
use fewmul_ir::{DType, NodeId, Op, index};
use fewmul_macros::simd;

use crate::{
    builder::Lowering,
    cost::Machine,
    isa::{Floats, Simd, with_simd},
    runtime::{Frame, Kernel, NhwcView, TASK_ELEMENTS, share},
    step::{Candidate, StepPlan, memory_bound},
};

#[derive(Debug)]
struct ChannelShuffle;

/// The candidate for a Concat, a Reshape, a Transpose and a Reshape, if they are such a shuffle.
pub fn candidate(machine: &Machine, request: Request) -> Option<Candidate> {
    let Request { graph, nodes: &[joined, split, swapped, last], .. } = request else {
        return None;
    };
    let (Op::Concat(concat), Op::Transpose(transpose), &[first, second]) =
        (&graph[joined].op, &graph[swapped].op, &graph[joined].inputs[..])
    else {
        return None;
    };
    let &[images, half, height, width] = graph.shape(first) else { return None };
    let is_shuffle = graph.ty(last).dtype == DType::F32
        && index::axis(concat.0, 4).ok()? == 1
        && graph.shape(second) == graph.shape(first)
        && graph.shape(split) == [images, 2, half, height, width]
        && transpose.order(5).ok()? == [0, 2, 1, 3, 4]
        && graph.shape(last) == graph.shape(joined);
    // Apart, the nodes are views whose copies no estimate counts. This makes one copy where they make two.
    is_shuffle.then(|| Candidate {
        seconds: 0.0,
        ..memory_bound(machine, request, Family::Copy, ChannelShuffle)
    })
}

impl StepPlan for ChannelShuffle {
    fn lower(&self, ctx: &mut Lowering, nodes: &[NodeId]) -> Result<Vec<Value>, Failure> {
        let halves = [0, 1]
            .map(|i| NhwcView::new(ctx.value_in(ctx.graph[nodes[0]].inputs[i], Layout::Nhwc)));
        let result = ctx.result_in(nodes[nodes.len() - 1], Layout::Nhwc);
        let (output, channels) = (NhwcView::new(result.clone()), result.shape[1] / 2);
        let pixels = result.elements() / (2 * channels);
        halves.iter().for_each(|half| half.assert_size(pixels, channels));
        output.assert_size(pixels, 2 * channels);
        ctx.builder.emit(Interleave { halves, output, pixels, channels });
        Ok(vec![Value::Strided(result)])
    }
}

/// The halves have so many pixels of so many channels, and the output twice the channels.
struct Interleave {
    halves: [NhwcView; 2],
    output: NhwcView,
    pixels: usize,
    channels: usize,
}

impl Kernel for Interleave {
    fn views(&self) -> Vec<&View> {
        vec![&self.halves[0].view, &self.halves[1].view, &self.output.view]
    }

    fn run(&self, frame: &Frame) {
        let halves =
            self.halves.each_ref().map(|half| (frame.read::<f32>(&half.view), half.stride));
        let (output, isa) = (frame.write::<f32>(&self.output.view), frame.isa);
        let tasks = (4 * self.pixels * self.channels).div_ceil(TASK_ELEMENTS).min(self.pixels);
        frame.team.run(tasks, |index, _| {
            for pixel in share(self.pixels, tasks, index) {
                let from = halves.map(|(start, stride)| start.at(pixel * stride).cast_const());
                let to = output.at(pixel * self.output.stride);
                // SAFETY: lowering has asserted the sizes, and the pixel is this task's.
                with_simd!(isa, simd => unsafe { interleave(simd, from, to, self.channels) });
            }
        });
    }
}

/// # Safety
/// Both of `from` must have `count` floats, and `to` room for them all.
#[simd]
unsafe fn interleave<S: Simd>(simd: S, from: [*const f32; 2], to: *mut f32, count: usize) {
    for at in (0..count).step_by(S::LANES) {
        let left = count - at;
        // SAFETY: no access goes past what is left.
        unsafe {
            let (low, high) = simd
                .load_up_to(from[0].add(at), left)
                .interleave(simd.load_up_to(from[1].add(at), left));
            simd.store_up_to(to.add(2 * at), 2 * left, low);
            if 2 * left > S::LANES {
                simd.store_up_to(to.add(2 * at + S::LANES), 2 * left - S::LANES, high);
            }
        }
    }
}
