//! Element-wise work that fp32 cannot do: arithmetic on integers and on float64, and casts.
//!
//! A task widens a block of each operand to 64 bits, combines the blocks, and narrows the result. So
//! there is one loop for each operator and one for each type, rather than one for each pair of them.

use std::ops::Range;

use fewmul_compiler::view::{View, simplify};
use fewmul_ir::{
    DType, Fault, Node, Scalar, f16,
    ops::{Activation, Binary},
};

use super::conversion::Matrix;
use crate::{
    runtime::{Address, Frame, Kernel, TASK_ELEMENTS, share},
    support::storage_type,
};

const BLOCK: usize = 512;

#[derive(Clone, Copy, Debug)]
pub enum WideOp {
    /// A copy or a cast.
    Convert,
    Activation(Activation),
    Binary(Binary),
    /// The operands are the values for true, those for false, and the condition.
    Select,
}

/// One operation on views with any strides.
pub struct Wide {
    op: WideOp,
    /// The output and then the operands, simplified together.
    views: Vec<View>,
    /// The type of each view's values. Its buffer has the [storage type](storage_type) of that.
    dtypes: Vec<DType>,
    /// The node that an error names, if there can be one.
    node: Option<Node>,
}

impl Wide {
    /// `tensors` are the output and the operands, which have one shape. It computes in floats if the first
    /// operand is one, and otherwise in int64, which holds a uint64 well enough to copy it.
    pub fn new(op: WideOp, tensors: Vec<(View, DType)>, node: Option<Node>) -> Self {
        let (mut views, dtypes): (Vec<_>, _) = tensors.into_iter().unzip();
        assert!(views.iter().all(|view| view.shape == views[0].shape));
        simplify(&mut views);
        Self { op, views, dtypes, node }
    }

    fn run_in<T: Lane>(&self, frame: &Frame) {
        let located = self.views.iter().zip(&self.dtypes).enumerate().map(|(i, (view, &dtype))| {
            assert_eq!(frame.memory.buffers[view.buffer.0].dtype, storage_type(dtype));
            if i == 0 { frame.locate_writable(view).0 } else { frame.locate(view).0 }
        });
        let (addresses, output) = (Vec::from_iter(located), &self.views[0]);
        let last = output.shape.len() - 1;
        let (rows, columns) = (output.shape[last - 1], output.shape[last]);
        let height = (BLOCK / columns).max(1);
        let (down, across) = (rows.div_ceil(height), columns.div_ceil(BLOCK));
        let blocks = output.elements() / (rows * columns) * down * across;
        let tasks = output.elements().div_ceil(TASK_ELEMENTS).min(blocks);
        let first_fault = std::sync::OnceLock::new();
        frame.team.run(tasks, |index, _| {
            let mut values = [[T::default(); BLOCK]; 3];
            for block in share(blocks, tasks, index) {
                let (column, row) = (block % across * BLOCK, block / across % down * height);
                let (rows, columns) =
                    (row..rows.min(row + height), column..columns.min(column + BLOCK));
                let (count, matrix) = (rows.len() * columns.len(), block / (across * down));
                let of = |i: usize| Block {
                    of: (&self.views[i], addresses[i], matrix),
                    rows: &rows,
                    columns: &columns,
                };
                for (i, values) in (1..self.views.len()).zip(&mut values) {
                    // SAFETY: the block lies within the shape that all the views have, and their types
                    // are asserted above.
                    unsafe { of(i).load(self.dtypes[i], &mut values[..count]) };
                }
                let [a, b, c] = values.each_mut().map(|own| &mut own[..count]);
                if let Err(fault) = compute(self.op, a, b, c) {
                    first_fault.get_or_init(|| fault);
                }
                // SAFETY: as for the operands, and the block is this task's.
                unsafe { of(0).store(self.dtypes[0], a) };
            }
        });
        if let Some((fault, node)) = first_fault.into_inner().zip(self.node.as_ref()) {
            frame.fail(node.error(fault));
        }
    }
}

impl Kernel for Wide {
    fn views(&self) -> Vec<&View> {
        self.views.iter().collect()
    }

    fn run(&self, frame: &Frame) {
        if self.dtypes[1].is_float() {
            self.run_in::<f64>(frame)
        } else {
            self.run_in::<i64>(frame)
        }
    }
}

/// What a block is computed in. The conversions are those of ONNX's Cast.
pub trait Lane: bytemuck::Pod + Default + PartialOrd + Send + Sync {
    fn of_integer(value: i64) -> Self;
    fn of_float(value: f64) -> Self;
    fn integer(self) -> i64;
    fn float(self) -> f64;
    fn single(self) -> f32;
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    fn activate(self, activation: Activation) -> Self;
    /// Combines each of `a` with its partner, for an operator that [`compute`] has no loop for.
    fn combine(op: Binary, a: &mut [Self], b: &[Self]) -> Result<(), Fault>;
}

/// The larger of two values, or NaN if either is.
#[inline]
pub fn larger<T: PartialOrd>(a: T, b: T) -> T {
    if a >= b || a.partial_cmp(&a).is_none() { a } else { b }
}

/// The smaller of two values, or NaN if either is.
#[inline]
pub fn smaller<T: PartialOrd>(a: T, b: T) -> T {
    if a <= b || a.partial_cmp(&a).is_none() { a } else { b }
}

#[inline]
fn each<T: Copy>(a: &mut [T], b: &[T], combine: impl Fn(T, T) -> T) {
    a.iter_mut().zip(b).for_each(|(a, &b)| *a = combine(*a, b));
}

/// Leaves the result in `a`.
fn compute<T: Lane>(op: WideOp, a: &mut [T], b: &[T], c: &[T]) -> Result<(), Fault> {
    let truth = |holds: bool| T::of_integer(holds.into());
    match op {
        WideOp::Convert => {}
        WideOp::Activation(activation) => a.iter_mut().for_each(|a| *a = a.activate(activation)),
        WideOp::Select => {
            let others = b.iter().zip(c);
            a.iter_mut()
                .zip(others)
                .for_each(|(a, (&b, &c))| *a = if c == T::default() { b } else { *a });
        }
        WideOp::Binary(Binary::Add) => each(a, b, T::plus),
        WideOp::Binary(Binary::Mul) => each(a, b, T::times),
        WideOp::Binary(Binary::Max) => each(a, b, larger),
        WideOp::Binary(Binary::Min) => each(a, b, smaller),
        WideOp::Binary(Binary::Equal) => each(a, b, |a, b| truth(a == b)),
        WideOp::Binary(Binary::Less) => each(a, b, |a, b| truth(a < b)),
        WideOp::Binary(Binary::LessOrEqual) => each(a, b, |a, b| truth(a <= b)),
        WideOp::Binary(Binary::Greater) => each(a, b, |a, b| truth(a > b)),
        WideOp::Binary(Binary::GreaterOrEqual) => each(a, b, |a, b| truth(a >= b)),
        WideOp::Binary(op) => return T::combine(op, a, b),
    }
    Ok(())
}

impl Lane for i64 {
    fn of_integer(value: i64) -> Self {
        value
    }

    fn of_float(value: f64) -> Self {
        value as Self
    }

    fn integer(self) -> i64 {
        self
    }

    fn float(self) -> f64 {
        self as f64
    }

    fn single(self) -> f32 {
        self as f32
    }

    fn plus(self, other: Self) -> Self {
        self.wrapping_add(other)
    }

    fn times(self, other: Self) -> Self {
        self.wrapping_mul(other)
    }

    fn activate(self, activation: Activation) -> Self {
        match activation {
            Activation::Abs => self.wrapping_abs(),
            Activation::Neg => self.wrapping_neg(),
            Activation::Square => self.times(self),
            Activation::Clamp { low, high }
                if (low.into()..=high.into()).contains(&self.float()) =>
            {
                self
            }
            _ => activation.apply(self.float()).integer(),
        }
    }

    fn combine(op: Binary, a: &mut [Self], b: &[Self]) -> Result<(), Fault> {
        match op {
            Binary::Div | Binary::Mod | Binary::Rem if b.contains(&0) => {
                return Err(Fault::Value("integer division by zero".to_owned()));
            }
            Binary::Sub => each(a, b, Self::wrapping_sub),
            Binary::Div => each(a, b, Self::wrapping_div),
            Binary::Rem => each(a, b, Self::wrapping_rem),
            Binary::Mod => each(a, b, |a, b| match a.wrapping_rem(b) {
                rest if rest != 0 && (rest < 0) != (b < 0) => rest + b,
                rest => rest,
            }),
            Binary::And => each(a, b, |a, b| a & b),
            Binary::Or => each(a, b, |a, b| a | b),
            Binary::Xor => each(a, b, |a, b| a ^ b),
            Binary::ShiftLeft => each(a, b, |a, b| if (0..64).contains(&b) { a << b } else { 0 }),
            Binary::ShiftRight => each(a, b, |a, b| a >> (b as u64).min(63)),
            _ => each(a, b, |a, b| {
                op.apply(Scalar::Integer(a.into()), Scalar::Integer(b.into())).integer() as Self
            }),
        }
        Ok(())
    }
}

impl Lane for f64 {
    fn of_integer(value: i64) -> Self {
        value as Self
    }

    fn of_float(value: f64) -> Self {
        value
    }

    fn integer(self) -> i64 {
        Scalar::Float(self).integer() as i64
    }

    fn float(self) -> f64 {
        self
    }

    fn single(self) -> f32 {
        self as f32
    }

    fn plus(self, other: Self) -> Self {
        self + other
    }

    fn times(self, other: Self) -> Self {
        self * other
    }

    fn activate(self, activation: Activation) -> Self {
        activation.apply(self)
    }

    fn combine(op: Binary, a: &mut [Self], b: &[Self]) -> Result<(), Fault> {
        match op {
            Binary::Sub => each(a, b, |a, b| a - b),
            Binary::Div => each(a, b, |a, b| a / b),
            _ => each(a, b, |a, b| op.apply(Scalar::Float(a), Scalar::Float(b)).float()),
        }
        Ok(())
    }
}

/// Some rows and columns of one matrix of a view.
struct Block<'a> {
    of: (&'a View, Address<u8>, usize),
    rows: &'a Range<usize>,
    columns: &'a Range<usize>,
}

impl Block<'_> {
    /// Calls `visit` with each of the block's elements and its partner in `values`.
    ///
    /// # Safety
    /// The view must have the block, and hold elements of type `E`.
    #[inline]
    unsafe fn zip<E: Copy, T>(&self, values: &mut [T], visit: impl Fn(*mut E, &mut T)) {
        let matrix = Matrix::<E>::new(self.of);
        for (row, values) in self.rows.clone().zip(values.chunks_mut(self.columns.len())) {
            let (start, values) = (matrix.at(row, self.columns.start), values.iter_mut());
            // The common strides have loops of their own, which the compiler vectorises.
            match matrix.stride {
                0 => values.for_each(|value| visit(start, value)),
                1 => values.enumerate().for_each(|(i, value)| visit(start.wrapping_add(i), value)),
                stride => values
                    .zip(0..)
                    .for_each(|(value, i)| visit(start.wrapping_offset(i * stride), value)),
            }
        }
    }

    /// # Safety
    /// The view must have the block, and hold the storage type of `dtype`.
    unsafe fn load<T: Lane>(&self, dtype: DType, values: &mut [T]) {
        macro_rules! widen {
            ($stored:ty, $convert:ident) => {
                // SAFETY: each arm names the storage type, and `zip` keeps to the block.
                unsafe { self.zip(values, |from: *mut $stored, to| *to = T::$convert(*from as _)) }
            };
        }
        match storage_type(dtype) {
            DType::U8 => widen!(u8, of_integer),
            DType::I32 => widen!(i32, of_integer),
            DType::U32 => widen!(u32, of_integer),
            DType::I64 | DType::U64 => widen!(i64, of_integer),
            DType::F64 => widen!(f64, of_float),
            _ => widen!(f32, of_float),
        }
    }

    /// # Safety
    /// As for [`Self::load`], and nothing else may use the block meanwhile.
    unsafe fn store<T: Lane>(&self, dtype: DType, values: &mut [T]) {
        macro_rules! narrow {
            ($stored:ty, |$x:ident| $value:expr) => {{
                let convert = |$x: T| $value;
                // SAFETY: each arm names the storage type, and `zip` keeps to the block.
                unsafe { self.zip(values, |to: *mut $stored, from| *to = convert(*from)) }
            }};
        }
        match dtype {
            DType::U8 => narrow!(u8, |x| x.integer() as u8),
            DType::I32 | DType::U32 => narrow!(i32, |x| x.integer() as i32),
            DType::I64 | DType::U64 => narrow!(i64, |x| x.integer()),
            DType::F64 => narrow!(f64, |x| x.float()),
            DType::Bool => narrow!(f32, |x| f32::from(x != T::default())),
            DType::I8 => narrow!(f32, |x| f32::from(x.integer() as i8)),
            DType::I16 => narrow!(f32, |x| f32::from(x.integer() as i16)),
            DType::U16 => narrow!(f32, |x| f32::from(x.integer() as u16)),
            DType::F16 => narrow!(f32, |x| f16::from_f64(x.float()).to_f32()),
            _ => narrow!(f32, |x| x.single()),
        }
    }
}
