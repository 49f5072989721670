//! Declares a type of the file together with its conversions to and from a type of the IR.

use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};

/// The stored form of the IR's type `T`.
pub trait Mirror<T>: Sized {
    /// Converts for writing.
    fn from_ir(value: &T) -> Self;

    /// Converts after reading.
    fn into_ir(self) -> T;
}

macro_rules! stored_as_they_are {
    ($($ty:ty),*) => {
        $(impl Mirror<$ty> for $ty {
            fn from_ir(value: &Self) -> Self {
                value.clone()
            }

            fn into_ir(self) -> Self {
                self
            }
        })*
    };
}
stored_as_they_are!(bool, i64, usize, String);

impl<T, M: Mirror<T>> Mirror<Option<T>> for Option<M> {
    fn from_ir(value: &Option<T>) -> Self {
        value.as_ref().map(M::from_ir)
    }

    fn into_ir(self) -> Option<T> {
        self.map(M::into_ir)
    }
}

impl<T, M: Mirror<T>> Mirror<Vec<T>> for Vec<M> {
    fn from_ir(values: &Vec<T>) -> Self {
        values.iter().map(M::from_ir).collect()
    }

    fn into_ir(self) -> Vec<T> {
        self.into_iter().map(M::into_ir).collect()
    }
}

impl<T, M: Mirror<T>, const N: usize> Mirror<[T; N]> for [M; N] {
    fn from_ir(values: &[T; N]) -> Self {
        values.each_ref().map(M::from_ir)
    }

    fn into_ir(self) -> [T; N] {
        self.map(M::into_ir)
    }
}

impl<T, U, M: Mirror<T>, N: Mirror<U>> Mirror<(T, U)> for (M, N) {
    fn from_ir((first, second): &(T, U)) -> Self {
        (M::from_ir(first), N::from_ir(second))
    }

    fn into_ir(self) -> (T, U) {
        (self.0.into_ir(), self.1.into_ir())
    }
}

/// A float, stored as a string because JSON's numbers have no infinity or NaN. The string is the
/// shortest decimal that reads back the same, or for a NaN its bits, as `0x7fc00000`.
pub struct Float(pub f32);

impl Mirror<f32> for Float {
    fn from_ir(value: &f32) -> Self {
        Self(*value)
    }

    fn into_ir(self) -> f32 {
        self.0
    }
}

impl Serialize for Float {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0.is_nan() {
            true => serializer.collect_str(&format_args!("{:#x}", self.0.to_bits())),
            false => serializer.collect_str(&format_args!("{:e}", self.0)),
        }
    }
}

impl<'de> Deserialize<'de> for Float {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        let value = match text.strip_prefix("0x") {
            Some(bits) => u32::from_str_radix(bits, 16).map(f32::from_bits).map_err(Error::custom),
            None => text.parse().map_err(Error::custom),
        };
        value.map(Self)
    }
}

/// Declares structs and enums, each as the [`Mirror`] of the type with its name in the module `ir`.
/// The conversions name every field and variant, so they stop compiling when the IR's type changes.
///
/// `except (PATTERN)` after an enum names the IR's variants that callers never convert.
macro_rules! mirrors {
    () => {};
    (struct $name:ident { $($(#[$meta:meta])* $field:ident: $ty:ty),* $(,)? } $($rest:tt)*) => {
        #[derive(Serialize, Deserialize)]
        #[serde(deny_unknown_fields)]
        pub struct $name { $($(#[$meta])* $field: $ty),* }

        mirrors!(@convert $name, value,
            Self { $($field: Mirror::from_ir(&value.$field)),* },
            ir::$name { $($field: value.$field.into_ir()),* });
        mirrors!($($rest)*);
    };
    (struct $name:ident $(($ty:ty))?; $($rest:tt)*) => {
        #[derive(Serialize, Deserialize)]
        pub struct $name $(($ty))?;

        mirrors!(@convert $name, _value,
            Self $((<$ty>::from_ir(&_value.0)))?,
            ir::$name $((<$ty>::into_ir(_value.0)))?);
        mirrors!($($rest)*);
    };
    (enum $name:ident { $($variants:tt)* } except ($never:pat) $($rest:tt)*) => {
        mirrors!(@enum $name, [$never], $($variants)*);
        mirrors!($($rest)*);
    };
    (enum $name:ident { $($variants:tt)* } $($rest:tt)*) => {
        mirrors!(@enum $name, [], $($variants)*);
        mirrors!($($rest)*);
    };
    (@enum $name:ident, [$($never:pat)?], $(
        $(#[$meta:meta])* $variant:ident $(($ty:ty))?
        $({ $($(#[$field_meta:meta])* $field:ident: $field_ty:ty),* })?
    ),* $(,)?) => {
        #[derive(Serialize, Deserialize)]
        #[serde(deny_unknown_fields)]
        pub enum $name {
            $($(#[$meta])* $variant $(($ty))? $({ $($(#[$field_meta])* $field: $field_ty),* })?),*
        }

        mirrors!(@convert $name, value,
            match value {
                $(ir::$name::$variant $((mirrors!(@bind inner, $ty)))? $({ $($field),* })? =>
                    Self::$variant $((<$ty>::from_ir(inner)))? $({ $($field: Mirror::from_ir($field)),* })?,)*
                $($never => unreachable!("{value:?} has no stored form"),)?
            },
            match value {
                $(Self::$variant $((mirrors!(@bind inner, $ty)))? $({ $($field),* })? =>
                    ir::$name::$variant $((<$ty>::into_ir(inner)))? $({ $($field: $field.into_ir()),* })?,)*
            });
    };
    // An optional part of a pattern has to mention the fragment that makes it optional.
    (@bind $binding:ident, $ty:ty) => { $binding };
    (@convert $name:ident, $value:ident, $from_ir:expr, $into_ir:expr) => {
        impl Mirror<ir::$name> for $name {
            fn from_ir($value: &ir::$name) -> Self {
                $from_ir
            }

            fn into_ir(self) -> ir::$name {
                let $value = self;
                $into_ir
            }
        }
    };
}
pub(crate) use mirrors;
