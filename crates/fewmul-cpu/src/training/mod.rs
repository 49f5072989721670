//! The passes that train a convolution, on memory that the caller owns.

mod cost;
mod filter;
mod kernels;
mod layer;
mod slices;

use fewmul_compiler::{
    Failure,
    filters::FilterTraits,
    geometry::Geometry,
    lowering::Emit,
    view::{Layout, View},
};
use fewmul_ir::{Budget, DType, TensorView, Type, ops::Axis};

use crate::{
    Cpu,
    builder::Builder,
    program::Program,
    runtime::{Binding, Output, Subnormals},
};
pub use fewmul_winograd::winrs::Nesting;

/// Where a tensor's elements lie in a slice.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Placement {
    /// The sizes of its axes, none of which is 0.
    pub shape: Vec<usize>,
    /// The floats from one index to the next, on each axis.
    pub strides: Vec<isize>,
    /// Where its first element lies.
    pub offset: usize,
}

impl Placement {
    /// Whether the bounds that a run checks can be computed without overflow.
    fn is_addressable(&self) -> bool {
        let reach = |(&size, stride): (&usize, &isize)| {
            size.saturating_sub(1).saturating_mul(stride.unsigned_abs())
        };
        let reaches = self.shape.iter().zip(&self.strides).map(reach);
        has_elements(&self.shape)
            && self.strides.len() == self.shape.len()
            && reaches.fold(self.offset, usize::saturating_add) < isize::MAX as usize
    }
}

/// Whether a tensor can have `shape`, and is not empty then.
fn has_elements(shape: &[usize]) -> bool {
    Type::new(DType::F32, shape).is_ok_and(|ty| ty.elements() > 0)
}

/// Whether `axis` is that of a convolution from `size` positions to `windows`.
fn slides(axis: &Axis, size: usize, windows: usize) -> bool {
    let steps = [axis.kernel, axis.stride, axis.dilation];
    let is_small = steps.iter().all(|&step| i32::try_from(step).is_ok_and(|step| step > 0))
        && axis.pads.iter().all(|&pad| u32::try_from(pad).is_ok());
    let room = || (size + (axis.pads[0] + axis.pads[1]) as usize).checked_sub(axis.span());
    is_small
        && (axis.size, axis.windows) == (size, windows)
        && room().is_some_and(|room| room / axis.stride + 1 == windows)
}

/// What a pass computes, and from which operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Task {
    /// The output, from the input, the weights and perhaps a bias.
    Forward,
    /// The input's gradient, from the output's and the weights.
    BackwardData,
    /// The weights' gradient, from the input and the output's gradient.
    BackwardFilter,
    /// The bias's gradient, from the output's.
    BackwardBias,
}

/// A pass for operands that suit each other.
pub struct Request<'a> {
    /// What to compute.
    pub task: Task,
    /// The groups of the convolution.
    pub groups: usize,
    /// Its spatial axes.
    pub axes: &'a [Axis],
    /// In the order that [`Task`] gives.
    pub operands: &'a [Placement],
    /// The result's shape.
    pub shape: &'a [usize],
    /// Whether the result has its second axis innermost, rather than its last.
    pub channels_last: bool,
    /// The most that Winograd may do.
    pub nesting: Nesting,
}

/// What a pass does, and the memory that it takes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PassReport {
    /// The algorithm's name, which starts with its family.
    pub algorithm: String,
    /// The tasks that the threads share.
    pub tasks: usize,
    /// Scratch memory, transformed weights and partial sums.
    pub workspace_bytes: usize,
    /// Copies of feature maps that were not NHWC. The weights' gradient copies a slice at a time.
    pub copy_bytes: usize,
}

/// A pass that is ready to run.
pub struct Pass {
    program: Program,
    /// What it does, if the weights suit that.
    pub report: PassReport,
    /// For a Winograd or a paired layer: its weights as `[group, filter, channel, taps...]`, what tells whether they
    /// suit it, and the direct pass that runs when they do not.
    fallback: Option<(View, DeclineReason, Box<Pass>)>,
}

type DeclineReason = fn(&FilterTraits) -> Option<&'static str>;

impl Pass {
    /// Plans `request`.
    ///
    /// # Panics
    /// Unless its shapes and axes suit each other, and no tensor is empty.
    pub fn new(cpu: &Cpu, request: &Request) -> Self {
        let are_addressable = request.operands.iter().all(Placement::is_addressable);
        assert!(has_elements(request.shape) && are_addressable, "a tensor is empty or too large");
        let mut builder = Builder::new(cpu, Budget::UNLIMITED);
        let operand = |(i, Placement { shape, strides, offset }): (usize, &Placement)| {
            let whole = builder.external(Binding::Input(i), shape, DType::F32);
            View { strides: strides.clone(), offset: *offset, ..whole }
        };
        let operands: Vec<_> = request.operands.iter().enumerate().map(operand).collect();
        let layout = if request.channels_last { Layout::Nhwc } else { Layout::Nchw };
        let buffer = builder.external(Binding::Output(0), request.shape, DType::F32).buffer;
        let result = View::dense(buffer, request.shape, layout);
        let mut lowering = PassBuilder {
            cpu,
            request,
            builder,
            report: PassReport::default(),
            decline_reason: None,
        };
        match request.task {
            Task::Forward => lowering.forward(&operands, &result),
            Task::BackwardData => lowering.backward_data(&operands[0], &operands[1], &result),
            Task::BackwardFilter => lowering.backward_filter(&operands[0], &operands[1], &result),
            Task::BackwardBias => lowering.backward_bias(&operands[0], &result),
        }
        let PassBuilder { mut builder, mut report, decline_reason, .. } = lowering;
        builder.code.end_step(Vec::new());
        let program =
            Program::new(&cpu.runtime, builder.code, vec![Subnormals::Flushed], Vec::new());
        report.workspace_bytes += program.scratch_bytes * cpu.machine.threads;
        let fallback = decline_reason.map(|decline_reason| {
            let (whole, groups) = (&operands[1], request.groups);
            let grouped = [&[groups, whole.shape[0] / groups], &whole.shape[1..]].concat();
            let mut weights = whole.reshape(&grouped).expect("any axis can be split");
            if request.task == Task::BackwardData {
                weights.shape.swap(1, 2);
                weights.strides.swap(1, 2);
            }
            (
                weights,
                decline_reason,
                Box::new(Self::new(cpu, &Request { nesting: Nesting::Direct, ..*request })),
            )
        });
        Self { program, report, fallback }
    }

    /// The pass that is right for the weights among `operands`: this one, or one that forms every product.
    fn for_weights(&self, operands: &[&[f32]]) -> &Self {
        let Some((weights, decline_reason, direct)) = &self.fallback else { return self };
        let is_declined = decline_reason(&FilterTraits::of(operands[1], weights)).is_some();
        if is_declined { direct } else { self }
    }

    /// Computes `result`, and says how.
    ///
    /// # Panics
    /// Unless the slices hold the operands and the result as they were requested.
    pub fn run(&self, operands: &[&[f32]], result: &mut [f32]) -> Result<&PassReport, Failure> {
        let pass = self.for_weights(operands);
        let shapes: Vec<_> = operands.iter().map(|values| [values.len()]).collect();
        let inputs =
            shapes.iter().zip(operands).map(|(shape, values)| TensorView::new(shape, values));
        let inputs = inputs.collect::<Result<Vec<_>, _>>()?;
        pass.program.run_steps(&inputs, &[Output::new(result)], None)?;
        Ok(&pass.report)
    }
}

/// Whether the kernels can read `map` where it is.
fn is_readable(map: &View, needs_no_gaps: bool) -> bool {
    map.pixel_stride().is_some_and(|stride| !needs_no_gaps || stride == map.shape[1])
}

struct PassBuilder<'a> {
    cpu: &'a Cpu,
    request: &'a Request<'a>,
    builder: Builder<'a>,
    report: PassReport,
    /// Set if the forward pass or the input's gradient has got a kernel that does not suit all weights.
    decline_reason: Option<DeclineReason>,
}

impl PassBuilder<'_> {
    fn geometry(&self, input: &View, output: &View) -> Geometry {
        let Request { groups, axes, .. } = *self.request;
        let suits = |(i, axis)| slides(axis, input.shape[2 + i], output.shape[2 + i]);
        assert!(axes.iter().enumerate().all(suits), "the axes do not suit the maps");
        Geometry::new(&input.shape, &output.shape, groups, axes)
    }

    /// `map` in NHWC and, if that is needed, without gaps.
    fn in_nhwc(&mut self, map: &View, needs_no_gaps: bool) -> View {
        if is_readable(map, needs_no_gaps) {
            return map.clone();
        }
        let copy = self.builder.compact(map, &Layout::Nhwc.order(map.shape.len()));
        self.report.copy_bytes += self.bytes_of(&copy);
        copy
    }

    fn workspace(&mut self, len: usize) -> View {
        let view = self.builder.allocate(&[len], Layout::Nchw, DType::F32);
        self.report.workspace_bytes += self.bytes_of(&view);
        view
    }

    /// A buffer for a copy of a feature map.
    fn room_for_copy(&mut self, shape: &[usize]) -> View {
        let view = self.builder.allocate(shape, Layout::Nhwc, DType::F32);
        self.report.copy_bytes += self.bytes_of(&view);
        view
    }

    /// The size of the buffer that `view` lies in.
    fn bytes_of(&self, view: &View) -> usize {
        self.builder.code.buffer(view).bytes
    }
}
