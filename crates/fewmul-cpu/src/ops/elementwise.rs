//! Copies and element-wise arithmetic, on views with any strides.
//!
//! A task takes a block that fits the first-level cache through every operation in turn. An input of bytes
//! is widened first, and a result of bytes is computed in scratch memory and narrowed last.

use std::ops::Range;

use fewmul_compiler::{
    lowering::PostOp,
    view::{View, simplify},
};
use fewmul_ir::{
    DType, Scalar,
    ops::{Activation, Binary},
};
use fewmul_macros::simd;

use super::conversion::{Conversion, Matrix};
use crate::{
    epilogue::{Runs, activate},
    isa::{Floats, LINE, Mask, Simd, Vector, with_simd},
    runtime::{Address, Frame, Kernel, TASK_ELEMENTS, share},
};

const BLOCK_ELEMENTS: usize = 2048;
/// The output and the operands, for the longest chain that a template allows.
const MOST_VIEWS: usize = 12;

/// Takes an input through an epilogue. With an empty one it is a copy.
pub struct Elementwise {
    /// The output, the input and the epilogue's operands in order, simplified together.
    views: Vec<View>,
    epilogue: Vec<PostOp<()>>,
    /// How the output and the input are converted, if they hold bytes. The other operands hold floats.
    conversions: [Option<Conversion>; 2],
}

impl Elementwise {
    /// All the views have the output's shape. It is fast where each has a stride of 0 or 1 along
    /// the output's innermost axis.
    pub fn new(input: View, epilogue: Vec<PostOp>, output: View) -> Self {
        Self::between([DType::F32; 2], input, epilogue, output)
    }

    /// The same on an input and an output of these types, each of which is fp32 or uint8.
    pub fn between(
        dtypes: [DType; 2],
        input: View,
        mut epilogue: Vec<PostOp>,
        output: View,
    ) -> Self {
        let narrowing =
            (dtypes[1] == DType::U8).then(|| Conversion::take_quantization(&mut epilogue));
        let widening =
            (dtypes[0] == DType::U8).then(|| Conversion::take_dequantization(&mut epilogue));
        let mut views = vec![output, input];
        let epilogue = epilogue.into_iter().map(|own| own.map(|view| views.push(view))).collect();
        assert!(views.len() <= MOST_VIEWS && views.iter().all(|v| v.shape == views[0].shape));
        simplify(&mut views);
        // The output's rows have to be contiguous, if need be by having one element.
        if !views[0].is_unit(views[0].shape.len() - 1) {
            for view in &mut views {
                view.shape.push(1);
                view.strides.push(1);
            }
        }
        Self { views, epilogue, conversions: [narrowing, widening] }
    }
}

impl Matrix<f32> {
    #[inline(always)]
    fn row(self, row: usize, column: usize) -> Row {
        Row { start: self.at(row, column), stride: self.stride }
    }
}

/// # Safety
/// For every method, the elements that it reads must lie within the row.
#[derive(Clone, Copy)]
struct Row {
    start: *const f32,
    stride: isize,
}

/// A row that is contiguous, or else one repeated value.
struct SimpleRow<S: Simd>(Option<*const f32>, Vector<S>);

impl Row {
    #[inline(always)]
    fn is_simple(self) -> bool {
        matches!(self.stride, 0 | 1)
    }

    #[inline(always)]
    unsafe fn prepare<S: Simd>(self, simd: S) -> SimpleRow<S> {
        // SAFETY: the row has a first element.
        SimpleRow((self.stride == 1).then_some(self.start), simd.splat(unsafe { *self.start }))
    }

    #[inline(always)]
    unsafe fn load_up_to<S: Simd>(self, simd: S, at: usize, available: usize) -> Vector<S> {
        // SAFETY: the row has `available` elements from `at`, and no more are read.
        unsafe {
            match self.stride {
                1 => simd.load_up_to(self.start.add(at), available),
                0 => simd.splat(*self.start),
                _ => {
                    let mut values = [0.0; LINE];
                    self.gather(at, &mut values[..available.min(S::LANES)]);
                    simd.load(values.as_ptr())
                }
            }
        }
    }

    /// Kept out of line, so that it does not crowd the registers of the common loops.
    #[inline(never)]
    unsafe fn gather(self, at: usize, values: &mut [f32]) {
        for (i, value) in (at..).zip(values) {
            // SAFETY: the row has as many elements from `at` as `values` holds.
            *value = unsafe { *self.start.offset(i as isize * self.stride) };
        }
    }
}

impl<S: Simd> SimpleRow<S> {
    /// # Safety
    /// The row must have a whole vector from `at`.
    #[inline(always)]
    unsafe fn load(&self, simd: S, at: usize) -> Vector<S> {
        match self.0 {
            // SAFETY: the row is contiguous, and has a whole vector from `at`.
            Some(start) => unsafe { simd.load(start.add(at)) },
            None => self.1,
        }
    }
}

impl Kernel for Elementwise {
    fn views(&self) -> Vec<&View> {
        self.views
            .iter()
            .chain(self.conversions.iter().flatten().flat_map(Conversion::views))
            .collect()
    }

    fn scratch_bytes(&self) -> usize {
        if self.conversions[0].is_some() { BLOCK_ELEMENTS * size_of::<f32>() } else { 0 }
    }

    fn in_place(&self) -> Option<[&View; 2]> {
        Some([&self.views[1], &self.views[0]])
    }

    fn run(&self, frame: &Frame) {
        let mut addresses = [frame.locate_writable(&self.views[0]).0; MOST_VIEWS];
        for (i, (address, view)) in addresses.iter_mut().zip(&self.views).enumerate() {
            *address = match self.conversions.get(i) {
                Some(Some(_)) => frame.read::<u8>(view),
                _ => frame.read::<f32>(view).cast(),
            };
        }
        let [narrowing, widening] =
            self.conversions.each_ref().map(|own| own.as_ref().map(|own| own.bind(frame)));
        let scratch = narrowing.map(|_| frame.scratch(self));
        let (output, isa) = (&self.views[0], frame.isa);
        let last = output.shape.len() - 1;
        let (rows, columns) = (output.shape[last - 1], output.shape[last]);
        let height = (BLOCK_ELEMENTS / columns).max(1);
        let (down, across) = (rows.div_ceil(height), columns.div_ceil(BLOCK_ELEMENTS));
        let blocks = output.elements() / (rows * columns) * down * across;
        let tasks = output.elements().div_ceil(TASK_ELEMENTS).min(blocks);
        frame.team.run(tasks, |index, worker| {
            for block in share(blocks, tasks, index) {
                let (column, row) =
                    (block % across * BLOCK_ELEMENTS, block / across % down * height);
                let (rows, columns) =
                    (row..rows.min(row + height), column..columns.min(column + BLOCK_ELEMENTS));
                let of = |i: usize| (&self.views[i], addresses[i], block / (across * down));
                let floats = match scratch {
                    None => Matrix::new(of(0)),
                    Some(scratch) => {
                        let before = (row * columns.len() + column) as isize;
                        let start = Address(scratch.of(worker).at_signed(-before));
                        Matrix { start, row_stride: columns.len() as isize, stride: 1 }
                    }
                };
                let matrix = |i: usize| {
                    if i == 0 || i == 1 && widening.is_some() { floats } else { Matrix::new(of(i)) }
                };
                // SAFETY: the block lies within the shape that all the views have, and is this task's. The
                // scratch memory has room for a block.
                with_simd!(isa, simd => unsafe {
                    if let Some(widening) = widening {
                        widening.dequantize(simd, Matrix::new(of(1)), floats, [&rows, &columns]);
                    }
                    if widening.is_none() || !self.epilogue.is_empty() {
                        run_block(simd, self, &matrix, rows.clone(), columns.clone());
                    }
                    if let Some(narrowing) = narrowing {
                        narrowing.quantize(simd, floats, Matrix::new(of(0)), [&rows, &columns]);
                    }
                });
            }
        });
    }
}

/// # Safety
/// `matrix(i)` must have `rows` and `columns`, for each of the kernel's views.
#[simd]
unsafe fn run_block<S: Simd>(
    simd: S,
    kernel: &Elementwise,
    matrix: &dyn Fn(usize) -> Matrix,
    rows: Range<usize>,
    columns: Range<usize>,
) {
    let (output, mut source) = (matrix(0), matrix(1));
    let mut operands = (2..).map(matrix);
    let mut next = || operands.next().expect("the range has no end");
    macro_rules! each {
        ($($name:ident in $matrix:expr),* => $result:expr) => {
            for row in rows.clone() {
                let (to, width) = (output.at(row, columns.start), columns.len());
                $(let $name = $matrix.row(row, columns.start);)*
                let mut at = 0;
                // SAFETY: every matrix has this row and `columns`, and no access passes `width`.
                unsafe {
                    if $($name.is_simple())&&* {
                        $(let $name = $name.prepare(simd);)*
                        while at + S::LANES <= width {
                            $(let $name = $name.load(simd, at);)*
                            simd.store(to.add(at), $result);
                            at += S::LANES;
                        }
                    }
                    while at < width {
                        $(let $name = $name.load_up_to(simd, at, width - at);)*
                        simd.store_up_to(to.add(at), width - at, $result);
                        at += S::LANES;
                    }
                }
            }
        };
    }
    let needs_copy =
        |first: &PostOp<()>| matches!(first, PostOp::Activation(_)) && source.stride != 1;
    if kernel.epilogue.first().is_none_or(needs_copy) {
        each!(x in source => x);
        source = output;
    }
    for post_op in &kernel.epilogue {
        match *post_op {
            PostOp::Activation(Activation::Clamp { low, high }) => {
                each!(x in source => simd.clamp(x, simd.splat(low), simd.splat(high)));
            }
            PostOp::Activation(activation) => {
                let is_one_run =
                    [source, output].iter().all(|m| m.row_stride == columns.len() as isize);
                let together = if is_one_run { rows.len() } else { 1 };
                for row in rows.clone().step_by(together) {
                    let (from, to) = (source.at(row, columns.start), output.at(row, columns.start));
                    // SAFETY: both matrices have these rows and `columns`, and both rows are contiguous by
                    // now.
                    unsafe {
                        activate(simd, activation, from, to, Runs::one(together * columns.len()))
                    };
                }
            }
            PostOp::Binary { op, swapped, .. } => {
                let (left, right) = if swapped { (next(), source) } else { (source, next()) };
                match op {
                    Binary::Add => each!(a in left, b in right => a + b),
                    Binary::Sub => each!(a in left, b in right => a - b),
                    Binary::Mul => each!(a in left, b in right => a * b),
                    Binary::Div => each!(a in left, b in right => a / b),
                    _ => each!(a in left, b in right => combine(simd, op, a, b)),
                }
            }
            PostOp::Select(_) => {
                let (tests, others) = (next(), next());
                each!(x in source, test in tests, other in others => test.simd_eq(0.0).select(other, x));
            }
            PostOp::Saturate([low, high]) => {
                let (low, high) = (simd.splat(low), simd.splat(high));
                each!(x in source => x.is_nan().select(low, simd.clamp(x, low, high)));
            }
            PostOp::MulAdd(_) | PostOp::Threshold(_) => {
                unreachable!("only binary layers have these")
            }
        }
        source = output;
    }
}

#[inline(always)]
fn combine<S: Simd>(simd: S, op: Binary, a: Vector<S>, b: Vector<S>) -> Vector<S> {
    let holds = match op {
        Binary::Max | Binary::Or => return simd.maximum(a, b),
        Binary::Min | Binary::And => return -simd.maximum(-a, -b),
        Binary::Xor => return (a - b).abs(),
        Binary::PRelu => return a.simd_lt(0.0).select(a * b, a),
        Binary::Equal => a.simd_eq(b),
        Binary::Less => a.simd_lt(b),
        Binary::LessOrEqual => a.simd_le(b),
        Binary::Greater => a.simd_gt(b),
        Binary::GreaterOrEqual => a.simd_ge(b),
        // The rest are rare on large tensors.
        _ => {
            let mut result = a;
            one_by_one(op, result.as_mut_slice(), b.as_slice());
            return result;
        }
    };
    holds.select(simd.splat(1.0), simd.splat(0.0))
}

#[inline(never)]
fn one_by_one(op: Binary, left: &mut [f32], right: &[f32]) {
    for (a, &b) in left.iter_mut().zip(right) {
        *a = op.apply(Scalar::Float((*a).into()), Scalar::Float(b.into())).float() as f32;
    }
}
