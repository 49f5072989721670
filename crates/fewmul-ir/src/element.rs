//! The types that a tensor can hold.

use std::fmt;

use half::f16;
use serde::{Deserialize, Serialize};

use crate::Scalar;

/// A Rust type that a tensor can hold.
pub trait Element: storage::Stored + Copy + Default + Send + Sync + 'static {
    /// The tag of this type.
    const DTYPE: DType;
}

macro_rules! element_types {
    ($($variant:ident($rust:ty) = $name:literal,)*) => {
        /// The type of a tensor's elements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("`", stringify!($rust), "`")] #[serde(rename = $name)] $variant),*
        }

        impl DType {
            /// Every type.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// NumPy's name for the type.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),* }
            }
        }

        // Public in name only, which seals `Element`.
        pub(crate) mod storage {
            use std::sync::{Arc, OnceLock};

            use super::{Number, Scalar, f16};

            /// Floats that are computed when they are first read.
            #[derive(Clone)]
            pub struct Deferred {
                pub compute: Arc<dyn Fn() -> Vec<f32> + Send + Sync + std::panic::RefUnwindSafe>,
                pub floats: OnceLock<Vec<f32>>,
            }

            impl Deferred {
                fn get(&self) -> &[f32] {
                    self.floats.get_or_init(&*self.compute)
                }
            }

            #[derive(Clone)]
            pub enum Owned { $($variant(Vec<$rust>),)* Deferred(Deferred) }

            #[derive(Clone, Copy)]
            pub enum Borrowed<'a> { $($variant(&'a [$rust]),)* Deferred(&'a Deferred) }

            pub enum BorrowedMut<'a> { $($variant(&'a mut [$rust]),)* }

            impl Owned {
                pub fn borrow(&self) -> Borrowed<'_> {
                    match self {
                        $(Self::$variant(values) => Borrowed::$variant(values),)*
                        Self::Deferred(floats) => Borrowed::Deferred(floats),
                    }
                }
            }

            impl PartialEq for Owned {
                fn eq(&self, other: &Self) -> bool {
                    match (self.borrow().computed(), other.borrow().computed()) {
                        $((Borrowed::$variant(a), Borrowed::$variant(b)) => a == b,)*
                        _ => false,
                    }
                }
            }

            impl Borrowed<'_> {
                fn computed(self) -> Self {
                    if let Self::Deferred(floats) = self { Self::F32(floats.get()) } else { self }
                }

                pub fn dtype(self) -> super::DType {
                    match self {
                        $(Self::$variant(_) => super::DType::$variant,)*
                        Self::Deferred(_) => super::DType::F32,
                    }
                }

                pub fn to_owned(self) -> Owned {
                    match self {
                        $(Self::$variant(values) => Owned::$variant(values.to_vec()),)*
                        Self::Deferred(floats) => Owned::F32(floats.get().to_vec()),
                    }
                }

                #[inline]
                pub fn get(self, at: usize) -> Scalar {
                    match self {
                        $(Self::$variant(values) => values[at].widen(),)*
                        Self::Deferred(floats) => floats.get()[at].widen(),
                    }
                }
            }

            pub trait Stored: Number {
                fn own(values: Vec<Self>) -> Owned;
                fn disown(data: Owned) -> Option<Vec<Self>>;
                fn lend(values: &[Self]) -> Borrowed<'_>;
                fn read(data: Borrowed<'_>) -> Option<&[Self]>;
                fn lend_mut(values: &mut [Self]) -> BorrowedMut<'_>;
                fn write<'a>(data: &'a mut BorrowedMut<'_>) -> Option<&'a mut [Self]>;
            }

            $(impl Stored for $rust {
                fn own(values: Vec<Self>) -> Owned {
                    Owned::$variant(values)
                }
                fn disown(data: Owned) -> Option<Vec<Self>> {
                    match data {
                        Owned::$variant(values) => Some(values),
                        Owned::Deferred(_) => Self::disown(data.borrow().to_owned()),
                        _ => None,
                    }
                }
                fn lend(values: &[Self]) -> Borrowed<'_> {
                    Borrowed::$variant(values)
                }
                fn read(data: Borrowed<'_>) -> Option<&[Self]> {
                    if let Borrowed::$variant(values) = data.computed() { Some(values) } else { None }
                }
                fn lend_mut(values: &mut [Self]) -> BorrowedMut<'_> {
                    BorrowedMut::$variant(values)
                }
                fn write<'a>(data: &'a mut BorrowedMut<'_>) -> Option<&'a mut [Self]> {
                    if let BorrowedMut::$variant(values) = data { Some(values) } else { None }
                }
            })*
        }

        $(impl Element for $rust { const DTYPE: DType = DType::$variant; })*
    };
}
element_types! {
    F32(f32) = "float32", F16(f16) = "float16", F64(f64) = "float64",
    I8(i8) = "int8", I16(i16) = "int16", I32(i32) = "int32", I64(i64) = "int64",
    U8(u8) = "uint8", U16(u16) = "uint16", U32(u32) = "uint32", U64(u64) = "uint64",
    Bool(bool) = "bool",
}

/// Evaluates an expression with a name standing for the Rust type of a [`DType`], as in
/// `with_element!(dtype, T => size_of::<T>())`.
#[macro_export]
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::with_element!(@match $dtype, $T, $body, F32 f32, F16 $crate::f16, F64 f64, I8 i8, I16 i16,
            I32 i32, I64 i64, U8 u8, U16 u16, U32 u32, U64 u64, Bool bool)
    };
    (@match $dtype:expr, $T:ident, $body:expr, $($variant:ident $rust:ty),*) => {
        match $dtype {
            $($crate::DType::$variant => {
                type $T = $rust;
                $body
            })*
            #[allow(unreachable_patterns)]
            _ => unreachable!("every type is listed"),
        }
    };
}

impl DType {
    /// Whether it is a floating-point type.
    pub fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::F64)
    }

    /// The size of one element.
    #[doc(hidden)]
    pub fn bytes(self) -> usize {
        with_element!(self, T => size_of::<T>())
    }

    /// The least and the greatest value: infinite for a float.
    #[doc(hidden)]
    pub fn range(self) -> [f64; 2] {
        with_element!(self, T => T::RANGE)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Gives `bool` the conversions that the other element types have, for use in [`with_element`].
pub trait BoolBytes {
    /// Any byte but 0 is true.
    fn from_le_bytes(bytes: [u8; 1]) -> Self;
    /// 0 or 1.
    fn to_le_bytes(self) -> [u8; 1];
}

impl BoolBytes for bool {
    fn from_le_bytes([byte]: [u8; 1]) -> Self {
        byte != 0
    }

    fn to_le_bytes(self) -> [u8; 1] {
        [self.into()]
    }
}

/// Converts as ONNX's Cast does: floats round towards zero, and integers wrap.
pub trait Number: Sized {
    const RANGE: [f64; 2];
    fn widen(self) -> Scalar;
    fn narrow(value: Scalar) -> Self;
}

macro_rules! numbers {
    ($($rust:ty),*: $range:expr, |$x:ident| $widen:expr, |$value:ident| $narrow:expr) => {
        $(impl Number for $rust {
            const RANGE: [f64; 2] = $range;

            #[inline]
            fn widen(self) -> Scalar {
                let $x = self;
                $widen
            }

            #[inline]
            fn narrow($value: Scalar) -> Self {
                $narrow
            }
        })*
    };
}
const ALL_FLOATS: [f64; 2] = [f64::NEG_INFINITY, f64::INFINITY];
numbers!(f32, f64: ALL_FLOATS, |x| Scalar::Float(x as _), |value| value.float() as _);
numbers!(f16: ALL_FLOATS, |x| Scalar::Float(x.to_f64()), |value| f16::from_f64(value.float()));
numbers!(bool: [0.0, 1.0], |x| Scalar::Integer(x.into()), |value| value.float() != 0.0);
numbers!(
    i8, i16, i32, i64, u8, u16, u32, u64: [Self::MIN as f64, Self::MAX as f64],
    |x| Scalar::Integer(x.into()), |value| value.integer() as _
);
