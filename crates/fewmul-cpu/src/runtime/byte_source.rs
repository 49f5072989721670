//! Lets kernels load whole vectors from pixels whose channels end within one.

use super::{Address, Frame, NhwcView};
use crate::isa::LINE_BYTES;

/// An NHWC feature map of bytes, during one run.
#[derive(Clone, Copy)]
pub struct ByteSource {
    start: Address<u8>,
    /// The distance between pixels.
    pub stride: usize,
    /// The address that a load may reach although it passes its pixel's end. It is 0 if there are gaps between
    /// the pixels, which another task may be writing.
    limit: usize,
}

impl ByteSource {
    pub fn new(frame: &Frame, map: &NhwcView) -> Self {
        let start = frame.read::<u8>(&map.view);
        let is_dense = map.stride == map.view.shape[1];
        let limit = if is_dense { start.0.addr() + map.view.elements() } else { 0 };
        Self { start, stride: map.stride, limit }
    }

    #[inline(always)]
    pub fn pixel(self, index: usize) -> *const u8 {
        self.start.at(index * self.stride)
    }

    /// Whether `bytes` can be loaded from an address within the map, wherever its pixel ends.
    #[inline(always)]
    pub fn can_load(self, from: *const u8, bytes: usize) -> bool {
        from.addr() + bytes <= self.limit
    }

    /// An address that is readable for `wanted` bytes, of which the first `count` are those at `from`. It is
    /// `from` itself, or else a copy in `spare`.
    ///
    /// # Safety
    /// `from` must be readable for `count` bytes. `wanted` must be at most a cache line.
    #[inline(always)]
    pub unsafe fn readable(
        self,
        from: *const u8,
        count: usize,
        wanted: usize,
        spare: &mut [u8; LINE_BYTES],
    ) -> *const u8 {
        if count >= wanted || self.can_load(from, wanted) {
            return from;
        }
        // SAFETY: `from` is readable for `count` bytes, which is less than `spare` holds.
        unsafe { spare.as_mut_ptr().copy_from_nonoverlapping(from, count) };
        spare.as_ptr()
    }
}
