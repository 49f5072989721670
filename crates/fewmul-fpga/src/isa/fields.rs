//! Declares the parts of instructions once, for the encoding, the assembly and the hardware.

use std::ops::RangeInclusive;

use strum::VariantNames;

use super::{Buffer, Region};

/// How a field's bits are read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// A number from 0.
    Unsigned,
    /// In two's complement.
    Signed,
    /// A position in this list.
    Named(&'static [&'static str]),
}

/// Some bits of an instruction.
#[derive(Clone, Copy, Debug)]
pub struct Field {
    /// What the assembly calls it.
    pub name: &'static str,
    /// How many bits it has.
    pub bits: u32,
    /// How it is read.
    pub kind: Kind,
    /// What it means.
    pub meaning: &'static str,
}

impl Field {
    /// The values that it can hold.
    pub fn range(&self) -> RangeInclusive<i64> {
        match self.kind {
            Kind::Unsigned => 0..=(1 << self.bits) - 1,
            Kind::Signed => -(1 << (self.bits - 1))..=(1 << (self.bits - 1)) - 1,
            Kind::Named(names) => 0..=names.len() as i64 - 1,
        }
    }
}

/// Fields that belong together, from the lowest bits on.
#[derive(Clone, Copy, Debug)]
pub struct Format {
    /// The name of the struct that has these fields.
    pub name: &'static str,
    /// The fields, in the order of their bits.
    pub fields: &'static [Field],
}

/// The type of a field.
pub(super) trait Value: Copy {
    const KIND: Kind;
    /// `number` is in the field's range.
    fn from_number(number: i64) -> Self;
}

/// Implements [`Value`] from each type's kind, and its conversion from a number.
macro_rules! values {
    ($($ty:ty: $kind:expr, $from_number:expr;)*) => {$(
        impl Value for $ty {
            const KIND: Kind = $kind;

            fn from_number(number: i64) -> Self {
                $from_number(number)
            }
        }
    )*};
}

const IN_RANGE: &str = "the number is in its field's range";

values! {
    usize: Kind::Unsigned, |number| number as usize;
    i64: Kind::Signed, |number| number;
    bool: Kind::Unsigned, |number| number != 0;
    Buffer: Kind::Named(Buffer::VARIANTS), |number| Buffer::from_repr(number as _).expect(IN_RANGE);
    Region: Kind::Named(Region::VARIANTS), |number| Region::from_repr(number as _).expect(IN_RANGE);
}

/// Declares a struct and its [`Format`]. Each field has its width after its type.
macro_rules! format_of {
    ($(#[$doc:meta])* $name:ident { $($(#[doc = $text:literal])+ $field:ident: $ty:ty = $bits:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub struct $name {
            $($(#[doc = $text])+ pub $field: $ty,)*
        }

        impl $name {
            /// The names, widths and meanings of the fields.
            pub const FORMAT: Format = Format {
                name: stringify!($name),
                fields: &[$(Field {
                    name: stringify!($field),
                    bits: $bits,
                    kind: <$ty as Value>::KIND,
                    meaning: concat!($($text),+).trim_ascii(),
                }),*],
            };

            /// A number for each field.
            pub(crate) fn numbers(&self) -> Vec<i64> {
                vec![$(self.$field as i64),*]
            }

            pub(crate) fn take(numbers: &mut impl Iterator<Item = i64>) -> Self {
                Self { $($field: Value::from_number(numbers.next().unwrap_or(0)),)* }
            }
        }
    };
}

pub(super) use format_of;
