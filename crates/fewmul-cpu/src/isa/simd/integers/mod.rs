//! The arithmetic on a vector of integers that every ISA offers.

/// Defines methods whose bodies are intrinsics that touch no memory.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> $result {
            // SAFETY: the ISA value proves the features.
            unsafe { $body }
        }
    )*};
}

#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

use super::{BaseIsa, Floats, Vector};

/// An ISA's widest vector of integers, which is as wide as its vector of floats.
pub type Ints<S> = <S as Integers>::Ints;

/// A function of a byte, in the forms that the ISAs look it up in.
#[derive(Clone, Debug)]
pub struct ByteTable {
    values: [u8; 256],
    /// Each run of 16 values, XORed with the run before it in the same half of the table.
    #[cfg(target_arch = "x86_64")]
    differences: [u8; 256],
}

impl ByteTable {
    pub fn new(values: &[u8; 256]) -> Self {
        Self {
            values: *values,
            #[cfg(target_arch = "x86_64")]
            differences: std::array::from_fn(|i| {
                values[i] ^ if i % 128 < 16 { 0 } else { values[i - 16] }
            }),
        }
    }
}

/// A method's name says how wide the numbers are that it sees in a vector. Additions and multiplications wrap.
pub trait Integers: BaseIsa {
    type Ints: Copy;

    /// The bytes of a vector.
    const BYTES: usize = 4 * <Vector<Self>>::LEN;
    /// Whether [`Self::dot_quads`] takes its inputs as signed, so that they have to be less 128.
    const HAS_SIGNED_QUADS: bool = false;
    /// Whether the ISA's dot products have an instruction for [`Self::dot_pairs_fused`].
    const HAS_FUSED_PAIRS: bool = false;

    fn splat32(self, value: i32) -> Self::Ints;
    fn or(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn xor(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn max_u8(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn min_u8(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn add16(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn sub16(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn mul16(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn add32(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn sub32(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn mul32(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn shift_left32(self, a: Self::Ints, bits: i32) -> Self::Ints;
    /// It keeps the sign.
    fn shift_right32(self, a: Self::Ints, bits: i32) -> Self::Ints;

    fn to_floats(self, a: Self::Ints) -> Vector<Self>;
    /// Rounds halves to even. A value below the range of 32 bits gives the least, and one above it anything.
    fn round(self, a: Vector<Self>) -> Self::Ints;
    /// `a * b + c`, rounded once on every ISA.
    fn fused_mul_add(self, a: Vector<Self>, b: Vector<Self>, c: Vector<Self>) -> Vector<Self>;

    /// Adds the 16-bit `zero_point` to four vectors of 32-bit numbers, and saturates them to bytes, in order.
    fn narrow(self, parts: [Self::Ints; 4], zero_point: Self::Ints) -> Self::Ints;
    /// Saturates two vectors of 32-bit numbers to 16 bits, in order.
    fn narrow16(self, first: Self::Ints, second: Self::Ints) -> Self::Ints;
    fn look_up(self, table: &ByteTable, bytes: Self::Ints) -> Self::Ints;

    /// Makes a pair in each lane, of two 32-bit numbers that fit 16 bits.
    #[inline(always)]
    fn join_pairs(self, even: Self::Ints, odd: Self::Ints) -> Self::Ints {
        // An offset that makes the low half positive keeps its sign out of the high half.
        let offset = self.splat32(1 << 15);
        self.or(self.xor(self.add32(even, offset), offset), self.shift_left32(odd, 16))
    }

    /// Brings pairs of 16-bit numbers from their lanes into the order that [`Self::dot_pairs`] takes.
    #[inline(always)]
    fn arrange_pairs(self, pairs: Self::Ints) -> Self::Ints {
        pairs
    }

    /// Adds to each 32-bit lane the dot product of two [arranged](Self::arrange_pairs) pairs.
    fn dot_pairs(self, sums: Self::Ints, x: Self::Ints, w: Self::Ints) -> Self::Ints;

    /// [`Self::dot_pairs`] of the same inputs with two vectors of weights.
    #[inline(always)]
    fn dot_pairs_twice(
        self,
        [a, b]: [Self::Ints; 2],
        x: Self::Ints,
        w: [Self::Ints; 2],
    ) -> [Self::Ints; 2] {
        [self.dot_pairs(a, x, w[0]), self.dot_pairs(b, x, w[1])]
    }

    /// [`Self::dot_pairs`], in one instruction where the ISA's dot products have one.
    ///
    /// # Safety
    /// The machine must have the ISA's dot products.
    #[inline(always)]
    unsafe fn dot_pairs_fused(self, sums: Self::Ints, x: Self::Ints, w: Self::Ints) -> Self::Ints {
        self.dot_pairs(sums, x, w)
    }

    /// Adds to each 32-bit lane the dot product of four bytes of `x` and four signed bytes of `w`.
    ///
    /// # Safety
    /// The machine must have the ISA's dot products.
    unsafe fn dot_quads(self, sums: Self::Ints, x: Self::Ints, w: Self::Ints) -> Self::Ints;

    /// # Safety
    /// `from` must be readable for half a vector.
    unsafe fn load_u8_as_16(self, from: *const u8) -> Self::Ints;

    /// # Safety
    /// `from` must be readable for half a vector.
    unsafe fn load_i8_as_16(self, from: *const u8) -> Self::Ints;

    /// # Safety
    /// `from` must be readable for a quarter of a vector.
    unsafe fn load_u8_as_32(self, from: *const u8) -> Self::Ints;

    #[inline(always)]
    fn splat16(self, value: i16) -> Self::Ints {
        self.splat32(i32::from_ne_bytes(bytemuck::cast([value; 2])))
    }

    #[inline(always)]
    fn splat8(self, value: u8) -> Self::Ints {
        self.splat32(i32::from_ne_bytes([value; 4]))
    }

    /// # Safety
    /// `from` must be readable for a vector.
    #[inline(always)]
    unsafe fn load_ints<T>(self, from: *const T) -> Self::Ints {
        const { assert!(size_of::<Self::Ints>() == Self::BYTES) };
        // SAFETY: `from` is readable for a vector, and any bytes make one.
        unsafe { from.cast::<Self::Ints>().read_unaligned() }
    }

    /// # Safety
    /// `to` must be writable for a vector.
    #[inline(always)]
    unsafe fn store_ints<T>(self, to: *mut T, vector: Self::Ints) {
        // SAFETY: `to` is writable for a vector.
        unsafe { to.cast::<Self::Ints>().write_unaligned(vector) }
    }
}
