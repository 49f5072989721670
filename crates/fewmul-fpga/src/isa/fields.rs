//! Declares the parts of instructions once, for the encoding, the assembly and the hardware.

use std::ops::RangeInclusive;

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
    /// Its width.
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
    /// That of its type.
    pub name: &'static str,
    /// Its fields.
    pub fields: &'static [Field],
}

/// The type of a field.
pub(super) trait Value: Copy {
    const KIND: Kind;
    fn to_number(self) -> i64;
    /// `number` is in the field's range.
    fn from_number(number: i64) -> Self;
}

impl Value for usize {
    const KIND: Kind = Kind::Unsigned;

    fn to_number(self) -> i64 {
        self as i64
    }

    fn from_number(number: i64) -> Self {
        number as Self
    }
}

impl Value for i64 {
    const KIND: Kind = Kind::Signed;

    fn to_number(self) -> i64 {
        self
    }

    fn from_number(number: i64) -> Self {
        number
    }
}

impl Value for bool {
    const KIND: Kind = Kind::Unsigned;

    fn to_number(self) -> i64 {
        self.into()
    }

    fn from_number(number: i64) -> Self {
        number != 0
    }
}

/// Declares an enum whose variants are numbered from 0 and have names in the assembly.
macro_rules! names {
    ($(#[$doc:meta])* $name:ident { $($(#[$meta:meta])* $variant:ident = $text:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum $name {
            $($(#[$meta])* $variant,)*
        }

        impl $name {
            /// In the order of their numbers.
            pub const ALL: &[Self] = &[$(Self::$variant),*];
            /// Likewise.
            pub const NAMES: &[&str] = &[$($text),*];

            /// What the assembly calls it.
            pub fn name(self) -> &'static str {
                Self::NAMES[self as usize]
            }
        }

        impl Value for $name {
            const KIND: Kind = Kind::Named(Self::NAMES);

            fn to_number(self) -> i64 {
                self as i64
            }

            fn from_number(number: i64) -> Self {
                Self::ALL[number as usize]
            }
        }
    };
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
            /// Its fields.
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
                vec![$(self.$field.to_number()),*]
            }

            pub(crate) fn take(numbers: &mut impl Iterator<Item = i64>) -> Self {
                Self { $($field: Value::from_number(numbers.next().unwrap_or(0)),)* }
            }
        }
    };
}

pub(super) use {format_of, names};
