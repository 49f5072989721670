//! Operators that combine or convert elements one by one, with NumPy's broadcasting.

use strum::IntoStaticStr;

use super::{Operands, Operator, Signature};
use crate::{BoolBytes, DType, Fault, Scalar, Tensor, Type, error::require, index, with_element};

/// A function of two elements of one type.
#[derive(Clone, Copy, Debug, PartialEq, IntoStaticStr)]
pub enum Binary {
    /// `a + b`. Integers wrap, here and below.
    Add,
    /// `a - b`.
    Sub,
    /// `a * b`.
    Mul,
    /// `a / b`. Integers round towards zero.
    Div,
    /// The remainder with the divisor's sign.
    Mod,
    /// The remainder with the dividend's sign.
    #[strum(serialize = "Mod")]
    Rem,
    /// `a` to the power `b`. The exponent may have another type.
    Pow,
    /// The larger, or NaN if either is.
    Max,
    /// The smaller, or NaN if either is.
    Min,
    /// `a * b` where `a` is negative, and `a` elsewhere.
    PRelu,
    /// `a == b`. Like the other comparisons it gives a bool, which is false for a NaN.
    Equal,
    /// `a < b`.
    Less,
    /// `a <= b`.
    LessOrEqual,
    /// `a > b`.
    Greater,
    /// `a >= b`.
    GreaterOrEqual,
    /// The bits that both have. A bool is one bit.
    And,
    /// The bits that either has.
    Or,
    /// The bits in which they differ.
    Xor,
    /// `a` with `b` zeros after its bits. A negative `b` shifts everything out.
    #[strum(serialize = "BitShift")]
    ShiftLeft,
    /// `a` without its last `b` bits, and with its sign. A negative `b` shifts everything out.
    #[strum(serialize = "BitShift")]
    ShiftRight,
}

impl Binary {
    /// The function's value. The caller refuses integer division by zero.
    pub fn apply(self, a: Scalar, b: Scalar) -> Scalar {
        let zero = Scalar::Integer(0);
        match self {
            Self::Add => a.combine(b, i128::wrapping_add, |a, b| a + b),
            Self::Sub => a.combine(b, i128::wrapping_sub, |a, b| a - b),
            Self::Mul => a.combine(b, i128::wrapping_mul, |a, b| a * b),
            Self::Div => a.combine(b, |a, b| a.checked_div(b).unwrap_or(0), |a, b| a / b),
            Self::Rem => a.combine(b, |a, b| a.checked_rem(b).unwrap_or(0), |a, b| a % b),
            Self::Mod => match Self::Rem.apply(a, b) {
                Scalar::Float(0.0) => Scalar::Float(0f64.copysign(b.float())),
                rest if !rest.is_zero() && (rest < zero) != (b < zero) => Self::Add.apply(rest, b),
                rest => rest,
            },
            Self::Pow => match (a, b) {
                (Scalar::Integer(a), _) if b == Scalar::Integer((b.integer() as u32).into()) => {
                    Scalar::Integer(a.wrapping_pow(b.integer() as u32))
                }
                _ => Scalar::Float(a.float().powf(b.float())),
            },
            Self::Max if a >= b || a.is_nan() => a,
            Self::Min if a <= b || a.is_nan() => a,
            Self::Max | Self::Min => b,
            Self::PRelu if a < zero => Self::Mul.apply(a, b),
            Self::PRelu => a,
            Self::Equal => (a == b).into(),
            Self::Less => (a < b).into(),
            Self::LessOrEqual => (a <= b).into(),
            Self::Greater => (a > b).into(),
            Self::GreaterOrEqual => (a >= b).into(),
            Self::And => Scalar::Integer(a.integer() & b.integer()),
            Self::Or => Scalar::Integer(a.integer() | b.integer()),
            Self::Xor => Scalar::Integer(a.integer() ^ b.integer()),
            Self::ShiftLeft => Scalar::Integer(a.integer() << (b.integer() as u128).min(64)),
            Self::ShiftRight => Scalar::Integer(a.integer() >> (b.integer() as u128).min(64)),
        }
    }

    /// Whether it compares its operands, and so gives a bool.
    pub fn is_comparison(self) -> bool {
        use Binary::{Equal, Greater, GreaterOrEqual, Less, LessOrEqual};
        matches!(self, Equal | Less | LessOrEqual | Greater | GreaterOrEqual)
    }
}

/// The elements of operand `i`, repeated to fill `shape`.
pub(super) fn repeated<'a>(
    inputs: Operands<'a>,
    i: usize,
    shape: &[usize],
) -> Result<impl Iterator<Item = Scalar> + use<'a>, Fault> {
    let tensor = inputs.value(i)?;
    Ok(index::broadcast_offsets(tensor.shape(), shape).map(move |at| tensor.get(at)))
}

impl Operator for Binary {
    fn signature(&self) -> Signature {
        Signature::new(self.into(), 2..=2)
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        match self {
            Self::And | Self::Or | Self::Xor | Self::ShiftLeft | Self::ShiftRight
                if inputs.dtype(0).is_float() =>
            {
                inputs.expect(0, DType::Bool)?;
            }
            Self::Pow => {}
            _ => inputs.expect_all(inputs.dtype(0))?,
        }
        let dtype = if self.is_comparison() { DType::Bool } else { inputs.dtype(0) };
        Type::new(dtype, index::broadcast(inputs.shape(0), inputs.shape(1))?)
    }

    fn evaluate(&self, inputs: Operands, ty: &Type) -> Result<Tensor, Fault> {
        if matches!(self, Self::Div | Self::Mod | Self::Rem) && !ty.dtype.is_float() {
            let has_zero = inputs.value(1)?.scalars().any(Scalar::is_zero);
            require!(!has_zero, Value, "integer division by zero");
        }
        let pairs = repeated(inputs, 0, &ty.shape)?.zip(repeated(inputs, 1, &ty.shape)?);
        ty.collect(pairs.map(|(a, b)| self.apply(a, b)))
    }
}

/// The second operand where the first is true, and the third elsewhere.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Where;

impl Operator for Where {
    fn signature(&self) -> Signature {
        Signature::new("Where", 3..=3)
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        inputs.expect(0, DType::Bool)?;
        inputs.expect(2, inputs.dtype(1))?;
        let shape = index::broadcast(inputs.shape(1), inputs.shape(2))?;
        Type::new(inputs.dtype(1), index::broadcast(inputs.shape(0), &shape)?)
    }

    fn evaluate(&self, inputs: Operands, ty: &Type) -> Result<Tensor, Fault> {
        let each = |i| repeated(inputs, i, &ty.shape);
        let choose = |(test, (a, b)): (Scalar, _)| if test.is_zero() { b } else { a };
        ty.collect(each(0)?.zip(each(1)?.zip(each(2)?)).map(choose))
    }
}

/// Conversion to another element type, as in [`Tensor::cast`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cast {
    /// To this type.
    To(DType),
    /// To the type of a second operand.
    Like,
    /// To the values of this type that have the same bits. A float32 may stand for a float16.
    Bits(DType),
}

impl Operator for Cast {
    fn signature(&self) -> Signature {
        let arity = if *self == Self::Like { 2..=2 } else { 1..=1 };
        Signature::new(if matches!(self, Self::Bits(_)) { "BitCast" } else { "Cast" }, arity)
            .type_only(1)
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        let dtype = match *self {
            Self::To(dtype) => dtype,
            Self::Like => inputs.dtype(1),
            Self::Bits(dtype) => {
                let own = stored_type(inputs.dtype(0), dtype);
                require!(own.bytes() == dtype.bytes(), Value, "{own} and {dtype} differ in width");
                dtype
            }
        };
        Type::new(dtype, inputs.shape(0))
    }

    fn evaluate(&self, inputs: Operands, ty: &Type) -> Result<Tensor, Fault> {
        if !matches!(self, Self::Bits(_)) {
            return Ok(inputs.value(0)?.cast(ty.dtype));
        }
        let x = inputs.value(0)?.to_tensor().cast(stored_type(inputs.dtype(0), ty.dtype));
        let bytes = with_element!(x.dtype(), T => {
            Vec::from_iter(x.values::<T>()?.iter().flat_map(|&value| T::to_le_bytes(value)))
        });
        with_element!(ty.dtype, T => {
            let values = bytes.as_chunks().0.iter().map(|&bytes| T::from_le_bytes(bytes));
            Tensor::new(&*ty.shape, values.collect())
        })
    }
}

/// The type whose bits a cast from `own` to `target` reads. The importer has widened float16.
fn stored_type(own: DType, target: DType) -> DType {
    if own == DType::F32 && target.bytes() == 2 { DType::F16 } else { own }
}
