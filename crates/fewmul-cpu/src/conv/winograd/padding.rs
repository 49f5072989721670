//! Finds a tile's pixels without a branch for the padding: a pixel's offset is its row's plus its
//! column's, and is negative if either does not exist.

use std::hint::select_unpredictable;

/// Stands for the offset of a row or a column in the padding. Any sum with it is negative.
pub const OUTSIDE: isize = isize::MIN / 2;

/// The pixel at `offset` from `start`, or `zeros` if that is in the padding.
#[inline(always)]
pub fn pixel_or_zeros(start: *const f32, offset: isize, zeros: *const f32) -> *const f32 {
    select_unpredictable(offset >= 0, start.wrapping_offset(offset), zeros)
}
