//! Group normalisation of a feature map where it lies.
//!
//! PyTorch exports it as an instance normalisation between two Reshapes, each of which would copy an NHWC map. Here
//! the statistics are taken for each channel and then merged, and an element-wise pass applies them.

#![allow(unsafe_code)]

use std::slice;

use fewmul_compiler::{
    Failure, Family, Request,
    lowering::{Emit, PostOp, Value},
    view::{Layout, View},
};
use fewmul_ir::{DType, NodeId, Op, TypedGraph, index, ops::Binary};
use fewmul_macros::simd;

use crate::{
    builder::Lowering,
    cost::Machine,
    isa::{Floats, Simd, with_simd},
    runtime::{Frame, Kernel, NhwcView, TASK_ELEMENTS, assert_flat, share},
    step::{Candidate, StepPlan, memory_bound},
};

/// The pixels whose moments are taken together. They are read twice, and summed in one level.
const STRETCH: usize = 128;
/// The sum of the deviations from a rough mean, and of their squares, follow that mean.
const MOMENTS: usize = 3;

#[derive(Debug)]
struct GroupNorm {
    groups: usize,
    epsilon: f32,
}

/// The candidate for a Reshape, a Standardize, perhaps a batch norm that changes nothing, and a Reshape back.
pub fn candidate(machine: &Machine, request: Request) -> Option<Candidate> {
    let Request { graph, nodes: &[grouped, standardized, ref norm @ .., last], .. } = request
    else {
        return None;
    };
    let (Op::Standardize(own), &[images, groups, _]) =
        (&graph[standardized].op, graph.shape(grouped))
    else {
        return None;
    };
    let shape = graph.shape(last);
    let applies = graph.ty(last).dtype == DType::F32
        && graph.shape(graph[grouped].inputs[0]) == shape
        && shape.len() > 3
        && shape[0] == images
        && shape[1].is_multiple_of(groups)
        && 2 * shape[1] >= machine.registers.lanes
        && own.groups == 1
        && index::axis(own.axis, 3).ok()? == 2
        && norm.iter().all(|&id| is_identity(graph, id));
    applies.then(|| {
        memory_bound(
            machine,
            request,
            Family::Normalize,
            GroupNorm { groups, epsilon: own.epsilon },
        )
    })
}

fn is_identity(graph: &TypedGraph, id: NodeId) -> bool {
    let Op::BatchNorm(norm) = &graph[id].op else { return false };
    let lists = [1, 2, 3, 4].map(|i| graph.constant(graph[id].inputs[i])?.values::<f32>().ok());
    let [Some(a), Some(b), Some(c), Some(d)] = lists else { return false };
    norm.affine([a, b, c, d]).iter().all(|&own| own == (1.0, 0.0))
}

impl StepPlan for GroupNorm {
    fn lower(&self, ctx: &mut Lowering, nodes: &[NodeId]) -> Result<Vec<Value>, Failure> {
        let input = ctx.value_in(ctx.graph[nodes[0]].inputs[0], Layout::Nhwc);
        let (images, channels) = (input.shape[0], input.shape[1]);
        let pixels = input.elements() / (images * channels);
        let mut flat = |count: usize| {
            ctx.builder.allocate(&[images * count * channels], Layout::Nchw, DType::F32)
        };
        let (moments, terms) =
            (flat(pixels.div_ceil(STRETCH) * MOMENTS), [(); 3].map(|()| flat(1)));
        let broadcast = |term: &View| {
            let strides = [channels as isize, 1]
                .into_iter()
                .chain(std::iter::repeat(0))
                .take(input.shape.len());
            View { shape: input.shape.clone(), strides: strides.collect(), ..*term }
        };
        let epilogue = [Binary::Sub, Binary::Mul, Binary::Add].into_iter().zip(&terms);
        let epilogue = epilogue.map(|(op, term)| PostOp::binary(op, broadcast(term))).collect();
        let (&Self { groups, epsilon }, map) = (self, NhwcView::new(input.clone()));
        ctx.builder.emit(Statistics { input: map, pixels, groups, epsilon, moments, terms });
        let result = ctx.result_in(nodes[nodes.len() - 1], Layout::Nhwc);
        ctx.builder.elementwise(&input, epilogue, &result);
        Ok(vec![Value::Strided(result)])
    }
}

/// Works out what standardises each channel of each image.
struct Statistics {
    input: NhwcView,
    /// Those of one image.
    pixels: usize,
    groups: usize,
    epsilon: f32,
    /// `[image][stretch][moment][channel]`
    moments: View,
    /// `[image][channel]` of the mean, the factor, and the offset that makes up for the mean's rounding.
    terms: [View; 3],
}

impl Kernel for Statistics {
    fn views(&self) -> Vec<&View> {
        self.terms.iter().chain([&self.input.view, &self.moments]).collect()
    }

    fn run(&self, frame: &Frame) {
        let (&Self { pixels, groups, epsilon, .. }, isa, stride) =
            (self, frame.isa, self.input.stride);
        let (images, channels, stretches) =
            (self.input.view.shape[0], self.input.view.shape[1], pixels.div_ceil(STRETCH));
        self.input.assert_size(images * pixels, channels);
        assert_flat(&self.moments, images * stretches * MOMENTS * channels);
        self.terms.iter().for_each(|term| assert_flat(term, images * channels));
        let (input, moments) =
            (frame.read::<f32>(&self.input.view), frame.write::<f32>(&self.moments));
        let terms = self.terms.each_ref().map(|term| frame.write::<f32>(term));
        let tasks = self.input.view.elements().div_ceil(TASK_ELEMENTS).min(images * stretches);
        frame.team.run(tasks, |index, _| {
            for own in share(images * stretches, tasks, index) {
                let part = share(pixels, stretches, own % stretches);
                let (from, to) = (input.at((own / stretches * pixels + part.start) * stride), moments.at(own * MOMENTS * channels));
                // SAFETY: the input has these pixels, and the stretch's moments are this task's.
                with_simd!(isa, simd => unsafe { take_moments(simd, (from, stride), part.len(), channels, to) });
            }
        });
        // SAFETY: the view has been checked, and no task writes it any more.
        let moments = unsafe { slice::from_raw_parts(moments.at(0), self.moments.elements()) };
        let tasks = moments.len().div_ceil(TASK_ELEMENTS).min(images * groups);
        frame.team.run(tasks, |index, _| {
            for own in share(images * groups, tasks, index) {
                let (image, members) = (own / groups, share(channels, groups, own % groups));
                let of_image =
                    moments.chunks(MOMENTS * channels).skip(image * stretches).take(stretches);
                // Sums about the first rough mean, in which float64 loses nothing.
                let pivot =
                    f64::from(moments[image * stretches * MOMENTS * channels + members.start]);
                let (mut sum, mut squares) = (0.0, 0.0);
                for (stretch, own) in of_image.enumerate() {
                    let count = share(pixels, stretches, stretch).len() as f64;
                    for channel in members.clone() {
                        let [rough, first, second] =
                            [0, 1, 2].map(|i| f64::from(own[i * channels + channel]));
                        let shift = rough - pivot;
                        sum += first + count * shift;
                        squares += second + shift * (2.0 * first + count * shift);
                    }
                }
                let [shift, square] =
                    [sum, squares].map(|total| total / (pixels * members.len()) as f64);
                let (mean, variance) = (pivot + shift, square - (shift * shift).min(square));
                let factor = (variance + f64::from(epsilon)).sqrt().recip();
                let values = [mean, factor, (f64::from(mean as f32) - mean) * factor];
                for (term, value) in terms.iter().zip(values) {
                    // SAFETY: each term has this image's channels, and the group's are this task's.
                    unsafe {
                        slice::from_raw_parts_mut(
                            term.at(image * channels + members.start),
                            members.len(),
                        )
                    }
                    .fill(value as f32);
                }
            }
        });
    }
}

/// # Safety
/// `from` must have so many pixels of the channels, a `stride` apart, and `to` room for each channel's moments.
#[simd]
unsafe fn take_moments<S: Simd>(
    simd: S,
    (from, stride): (*const f32, usize),
    pixels: usize,
    channels: usize,
    to: *mut f32,
) {
    for channel in (0..channels).step_by(S::LANES) {
        let (zero, left) = (simd.splat(0.0), channels - channel);
        // Takes the pixels two at a time, so that one's sums fill the waits of the other's.
        macro_rules! each {
            (|$i:ident, $x:ident| $body:block) => {
                for first in (0..pixels).step_by(2) {
                    for $i in (0..2).filter(|i| first + i < pixels) {
                        // SAFETY: that pixel has these channels.
                        let $x = unsafe {
                            simd.load_up_to(from.add((first + $i) * stride + channel), left)
                        };
                        $body
                    }
                }
            };
        }
        let [mut sums, mut deviations, mut squares] = [[zero; 2]; 3];
        each!(|i, x| { sums[i] += x });
        let rough = (sums[0] + sums[1]) / pixels as f32;
        each!(|i, x| {
            deviations[i] += x - rough;
            squares[i] = (x - rough).mul_add(x - rough, squares[i]);
        });
        for (i, moment) in
            [rough, deviations[0] + deviations[1], squares[0] + squares[1]].into_iter().enumerate()
        {
            // SAFETY: `to` has each moment of these channels.
            unsafe { simd.store_up_to(to.add(i * channels + channel), left, moment) };
        }
    }
}
