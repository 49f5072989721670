//! Integers in plain arithmetic, which the Rust compiler vectorises as it can.

use std::array::from_fn;

use bytemuck::{Pod, cast};
use fearless_simd::Fallback;

use super::{ByteTable, Integers};
use crate::isa::simd::{BaseIsa, Floats, Vector};

type Ints = [i32; 4];

/// Applies `operation` to two vectors, as `N` numbers of type `T` each.
#[inline(always)]
fn zip<T: Pod, const N: usize>(a: Ints, b: Ints, operation: impl Fn(T, T) -> T) -> Ints
where
    [T; N]: Pod,
{
    let (a, b): ([T; N], [T; N]) = (cast(a), cast(b));
    cast::<[T; N], _>(from_fn(|i| operation(a[i], b[i])))
}

macro_rules! lane_by_lane {
    ($($name:ident: [$lane:ty; $count:literal] $operation:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, a: Ints, b: Ints) -> Ints {
            zip::<$lane, $count>(a, b, $operation)
        }
    )*};
}

impl Integers for Fallback {
    type Ints = Ints;

    lane_by_lane! {
        or: [i32; 4] |a, b| a | b;
        xor: [i32; 4] |a, b| a ^ b;
        max_u8: [u8; 16] u8::max;
        min_u8: [u8; 16] u8::min;
        add16: [i16; 8] i16::wrapping_add;
        sub16: [i16; 8] i16::wrapping_sub;
        mul16: [i16; 8] i16::wrapping_mul;
        add32: [i32; 4] i32::wrapping_add;
        sub32: [i32; 4] i32::wrapping_sub;
        mul32: [i32; 4] i32::wrapping_mul;
    }

    #[inline(always)]
    fn splat32(self, value: i32) -> Ints {
        [value; 4]
    }

    #[inline(always)]
    fn shift_left32(self, a: Ints, bits: i32) -> Ints {
        a.map(|a| a << bits)
    }

    #[inline(always)]
    fn shift_right32(self, a: Ints, bits: i32) -> Ints {
        a.map(|a| a >> bits)
    }

    #[inline(always)]
    fn to_floats(self, a: Ints) -> Vector<Self> {
        self.each_lane(|i| a[i] as f32)
    }

    #[inline(always)]
    fn round(self, a: Vector<Self>) -> Ints {
        from_fn(|i| a.as_slice()[i].round_ties_even() as i32)
    }

    #[inline(always)]
    fn fused_mul_add(self, a: Vector<Self>, b: Vector<Self>, c: Vector<Self>) -> Vector<Self> {
        self.each_lane(|i| a.as_slice()[i].mul_add(b.as_slice()[i], c.as_slice()[i]))
    }

    #[inline(always)]
    fn narrow(self, parts: [Ints; 4], zero_point: Ints) -> Ints {
        let zero_point = i32::from(zero_point[0] as i16);
        let byte = |i: usize| parts[i / 4][i % 4].saturating_add(zero_point).clamp(0, 255) as u8;
        cast::<[u8; 16], _>(from_fn(byte))
    }

    #[inline(always)]
    fn narrow16(self, first: Ints, second: Ints) -> Ints {
        let number =
            |i: usize| [first, second][i / 4][i % 4].clamp(i16::MIN.into(), i16::MAX.into());
        cast::<[i16; 8], _>(from_fn(|i| number(i) as i16))
    }

    #[inline(always)]
    fn look_up(self, table: &ByteTable, bytes: Ints) -> Ints {
        cast(cast::<_, [u8; 16]>(bytes).map(|byte| table.values[usize::from(byte)]))
    }

    #[inline(always)]
    fn dot_pairs(self, sums: Ints, x: Ints, w: Ints) -> Ints {
        let (x, w): ([i16; 8], [i16; 8]) = (cast(x), cast(w));
        let product = |i: usize| i32::from(x[i]) * i32::from(w[i]);
        from_fn(|i| sums[i].wrapping_add(product(2 * i).wrapping_add(product(2 * i + 1))))
    }

    #[inline(always)]
    unsafe fn dot_quads(self, sums: Ints, x: Ints, w: Ints) -> Ints {
        let (x, w): ([u8; 16], [i8; 16]) = (cast(x), cast(w));
        let product = |i: usize| i32::from(x[i]) * i32::from(w[i]);
        from_fn(|i| sums[i].wrapping_add((4 * i..4 * i + 4).map(product).sum()))
    }

    #[inline(always)]
    unsafe fn load_u8_as_16(self, from: *const u8) -> Ints {
        // SAFETY: `from` is readable for 8 bytes.
        cast(unsafe { from.cast::<[u8; 8]>().read() }.map(i16::from))
    }

    #[inline(always)]
    unsafe fn load_i8_as_16(self, from: *const u8) -> Ints {
        // SAFETY: `from` is readable for 8 bytes.
        cast(unsafe { from.cast::<[i8; 8]>().read() }.map(i16::from))
    }

    #[inline(always)]
    unsafe fn load_u8_as_32(self, from: *const u8) -> Ints {
        // SAFETY: `from` is readable for 4 bytes.
        unsafe { from.cast::<[u8; 4]>().read() }.map(i32::from)
    }
}
