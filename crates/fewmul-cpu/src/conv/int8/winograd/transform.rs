//! The three transforms of exact F(4, 3), at the points 0, ±1, ±2 and infinity.
//!
//! ```text
//! Bᵀ = 4  0 -5  0  1  0     G = 6  0  0     Aᵀ = 1 -4 -4  1  1  0    (24 y₀)
//!      0 -4 -4  1  1  0         1  1  1          0 -2  2  1 -1  0    (12 y₁)
//!      0  4 -4 -1  1  0         1 -1  1          0 -1 -1  1  1  0    ( 6 y₂)
//!      0 -2 -1  2  1  0         1  2  4          0 -1  1  2 -2  1    ( 6 y₃)
//!      0  2 -1 -2  1  0         1 -2  4
//!      0  4  0 -5  0  1         0  0  6
//! ```
//!
//! The usual fractions are scaled away, so each output comes as the multiple on the right. On two axes, a
//! transformed input is at most 100 × 255 and a transformed weight 49 × 255, which both fit 16 bits.
//!
//! The sums and the output transform may wrap, since they only add and multiply. They leave an output times
//! 9 × 2ˢ, modulo 2³², with s up to 6. The inverse of 9 and a shift then give it back, if it fits 26 bits.

use fewmul_macros::simd;

use crate::{
    conv::int8::weights::load_pairs,
    gemm::Lane,
    isa::{Ints, Simd},
};

/// The outputs on a side of a tile.
pub const TILE: usize = 4;
/// The inputs on a side of a tile.
pub const SIDE: usize = 6;
/// The products for one tile.
pub const POINTS: usize = SIDE * SIDE;
/// An output is exact if its magnitude is below this.
pub const EXACT_BELOW: i64 = 1 << 25;

/// 9 times this is 1, modulo 2³².
const INVERSE_OF_NINE: i32 = 0x38E3_8E39;
/// Output `i` of one axis comes times 3 × 2 to this power.
const SHIFTS: [i32; TILE] = [3, 2, 1, 1];

/// Bᵀ times six inputs.
#[inline(always)]
fn input_line<S: Simd>(simd: S, d: [Ints<S>; SIDE]) -> [Ints<S>; SIDE] {
    let four = simd.splat16(4);
    let (even, odd) =
        (simd.sub16(d[4], simd.mul16(d[2], four)), simd.sub16(d[3], simd.mul16(d[1], four)));
    let (near, far) = (simd.sub16(d[4], d[2]), simd.sub16(d[3], d[1]));
    let far = simd.add16(far, far);
    [
        simd.add16(simd.mul16(simd.sub16(d[0], d[2]), four), near),
        simd.add16(even, odd),
        simd.sub16(even, odd),
        simd.add16(near, far),
        simd.sub16(near, far),
        simd.sub16(simd.sub16(d[5], d[3]), simd.add16(far, far)),
    ]
}

/// Transforms half a vector of bytes from `at` in each of a tile's pixels. Point `i` goes `i * stride` lanes
/// after `to`.
///
/// # Safety
/// Those bytes must be readable, and each point's vector writable.
#[simd]
#[inline(never)]
pub unsafe fn input_tile<S: Simd>(
    simd: S,
    pixels: &[*const u8; POINTS],
    at: usize,
    to: *mut Lane,
    stride: usize,
) {
    let mut columns = [[simd.splat32(0); SIDE]; SIDE];
    for (x, column) in columns.iter_mut().enumerate() {
        for (y, input) in column.iter_mut().enumerate() {
            // SAFETY: the pixel has half a vector from `at`.
            *input = unsafe { simd.load_u8_as_16(pixels[y * SIDE + x].add(at)) };
        }
        *column = input_line(simd, *column);
    }
    for y in 0..SIDE {
        let row = columns.each_ref().map(|column| column[y]);
        for (x, point) in input_line(simd, row).into_iter().enumerate() {
            // SAFETY: each point's vector is writable.
            unsafe { simd.store_ints(to.add((y * SIDE + x) * stride), point) };
        }
    }
}

/// G times three weights. The compiler drops the results that a caller does not use.
#[inline(always)]
fn weight_line<S: Simd>(simd: S, [a, b, c]: [Ints<S>; 3]) -> [Ints<S>; SIDE] {
    let (near, far) = (simd.add16(a, c), simd.add16(a, simd.mul16(c, simd.splat16(4))));
    let (twice, six) = (simd.add16(b, b), simd.splat16(6));
    [
        simd.mul16(a, six),
        simd.add16(near, b),
        simd.sub16(near, b),
        simd.add16(far, twice),
        simd.sub16(far, twice),
        simd.mul16(c, six),
    ]
}

/// A slice of one panel, whose rows of points are made one at a time.
pub struct WeightSlice {
    /// For each of `kc` lanes and each of nine taps, `vectors` of packed pairs.
    pub packed: *const u8,
    pub lane_bytes: usize,
    pub kc: usize,
    pub vectors: usize,
    /// Gets a matrix of `kc` by `vectors` for each of the row's points, `stride` lanes apart.
    pub target: *mut Lane,
    pub stride: usize,
}

impl WeightSlice {
    /// # Safety
    /// The weights must be readable, and the target writable.
    #[inline(always)]
    pub unsafe fn transform_row<S: Simd>(&self, simd: S, row: usize) {
        macro_rules! rows {
            ($($row:literal)*) => {
                // SAFETY: the weights are readable, and the target is writable.
                unsafe {
                    match (row, self.lane_bytes) {
                        $(($row, 2) => weight_row::<S, $row, 2>(simd, self),
                        ($row, _) => weight_row::<S, $row, 4>(simd, self),)*
                        _ => unreachable!("a tile has six rows"),
                    }
                }
            };
        }
        rows!(0 1 2 3 4 5);
    }
}

/// # Safety
/// As for [`WeightSlice::transform_row`].
#[simd]
#[inline(never)]
unsafe fn weight_row<S: Simd, const ROW: usize, const LANE_BYTES: usize>(
    simd: S,
    slice: &WeightSlice,
) {
    let &WeightSlice { packed, kc, vectors, target, stride, .. } = slice;
    for v in 0..vectors {
        let (mut from, mut to) =
            (packed.wrapping_add(v * S::LANES * LANE_BYTES), target.wrapping_add(v * S::LANES));
        for _ in 0..kc {
            let mut line = [simd.splat32(0); 3];
            // SAFETY: this lane has nine taps in the weights, and a vector in each of the six matrices.
            unsafe {
                for (x, value) in line.iter_mut().enumerate() {
                    let mut column = [simd.splat32(0); 3];
                    for (y, weight) in column.iter_mut().enumerate() {
                        *weight = load_pairs::<S, LANE_BYTES>(simd, from, (3 * y + x) * vectors);
                    }
                    *value = simd.arrange_pairs(weight_line(simd, column)[ROW]);
                }
                for (x, point) in weight_line(simd, line).into_iter().enumerate() {
                    simd.store_ints(to.add(x * stride), point);
                }
            }
            (from, to) = (
                from.wrapping_add(9 * vectors * S::LANES * LANE_BYTES),
                to.wrapping_add(vectors * S::LANES),
            );
        }
    }
}

/// Aᵀ times six sums.
#[inline(always)]
fn output_line<S: Simd>(simd: S, m: [Ints<S>; SIDE]) -> [Ints<S>; TILE] {
    let (near_sum, near_difference) = (simd.add32(m[1], m[2]), simd.sub32(m[1], m[2]));
    let (far_sum, far_difference) = (simd.add32(m[3], m[4]), simd.sub32(m[3], m[4]));
    let odd = simd.sub32(far_difference, near_difference);
    [
        simd.sub32(simd.add32(m[0], far_sum), simd.shift_left32(near_sum, 2)),
        simd.sub32(odd, near_difference),
        simd.sub32(far_sum, near_sum),
        simd.add32(simd.add32(odd, far_difference), m[5]),
    ]
}

/// Which of a tile's 16 rows holds an output. Each four in a row are a 2×2 block, for pooling.
#[inline(always)]
pub const fn output_row(y: usize, x: usize) -> usize {
    y / 2 * 8 + x / 2 * 4 + y % 2 * 2 + x % 2
}

/// Turns one vector of a tile's sums, `stride` apart, into [rows](output_row) of outputs that are `width`
/// apart. If it `ACCUMULATES`, it adds to those.
///
/// # Safety
/// All those vectors must be accessible.
#[simd]
#[inline(never)]
pub unsafe fn output_tile<S: Simd, const ACCUMULATES: bool>(
    simd: S,
    from: *const i32,
    stride: usize,
    to: *mut i32,
    width: usize,
) {
    let mut columns = [[simd.splat32(0); TILE]; SIDE];
    for (x, column) in columns.iter_mut().enumerate() {
        let mut sums = [simd.splat32(0); SIDE];
        for (y, sum) in sums.iter_mut().enumerate() {
            // SAFETY: each point's vector is readable.
            *sum = unsafe { simd.load_ints(from.add((y * SIDE + x) * stride)) };
        }
        *column = output_line(simd, sums);
    }
    for y in 0..TILE {
        let row = columns.each_ref().map(|column| column[y]);
        for (x, multiple) in output_line(simd, row).into_iter().enumerate() {
            let output = simd.shift_right32(
                simd.mul32(multiple, simd.splat32(INVERSE_OF_NINE)),
                SHIFTS[y] + SHIFTS[x],
            );
            // SAFETY: each row's vector is accessible.
            unsafe {
                let to = to.add(output_row(y, x) * width);
                simd.store_ints(
                    to,
                    if ACCUMULATES { simd.add32(output, simd.load_ints(to)) } else { output },
                );
            }
        }
    }
}
