//! Aligned memory for the arena and for packed weights, and the pointers that kernels get into it.

use fewmul_compiler::Failure;
use memmap2::{MmapMut, MmapRaw};

/// The bytes of a huge page.
pub const HUGE_PAGE: usize = 2 << 20;

/// Bytes that start on a page boundary, and that kernels read and write through pointers.
pub struct AlignedBuffer {
    map: MmapRaw,
    start: usize,
    bytes: usize,
}

impl AlignedBuffer {
    /// Maps so many zeros, which take no memory until they are touched.
    pub fn zeroed(bytes: usize) -> Result<Self, Failure> {
        // Huge pages spare a streaming kernel most of its TLB misses, but need alignment. The slack
        // is never touched, so it takes no memory.
        let huge_bytes = bytes / HUGE_PAGE * HUGE_PAGE;
        let slack = if huge_bytes > 0 { HUGE_PAGE } else { 0 };
        let map = MmapMut::map_anon(bytes.saturating_add(slack));
        let map = MmapRaw::from(map.map_err(|_| Failure::OutOfMemory(bytes))?);
        let start = if huge_bytes > 0 { map.as_ptr().align_offset(HUGE_PAGE) } else { 0 };
        #[cfg(target_os = "linux")]
        if huge_bytes > 0 {
            // It is only advice: without huge pages we are slower and still right.
            let _ = map.advise_range(memmap2::Advice::HugePage, start, huge_bytes);
        }
        Ok(Self { map, start, bytes })
    }

    /// Zeros that should stay in a core's cache. Unless they are few, they take whole huge pages:
    /// scattered small ones fall unevenly on the cache's sets, and evict each other.
    pub fn for_reuse(bytes: usize) -> Result<Self, Failure> {
        let whole = bytes.checked_next_multiple_of(HUGE_PAGE).filter(|_| bytes >= HUGE_PAGE / 4);
        Ok(Self { bytes, ..Self::zeroed(whole.unwrap_or(bytes))? })
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The whole pages that it lies in.
    #[cfg(address_sanitizer)]
    pub fn mapping(&self) -> (Address<u8>, usize) {
        (Address(self.map.as_mut_ptr()), self.map.len().next_multiple_of(4096))
    }

    pub fn start(&self) -> Address<u8> {
        Address(self.map.as_mut_ptr().wrapping_add(self.start))
    }
}

/// A pointer that tasks may share.
#[derive(Clone, Copy, Debug)]
pub struct Address<T = f32>(pub *mut T);

// SAFETY: nothing here dereferences the pointer; each kernel justifies its own accesses.
unsafe impl<T> Send for Address<T> {}
// SAFETY: a shared `Address` only lets its number be copied.
unsafe impl<T> Sync for Address<T> {}

impl<T> Address<T> {
    /// The pointer `offset` elements further on, which need not be in bounds.
    #[inline(always)]
    pub fn at(self, offset: usize) -> *mut T {
        self.0.wrapping_add(offset)
    }

    #[inline(always)]
    pub fn at_signed(self, offset: isize) -> *mut T {
        self.0.wrapping_offset(offset)
    }

    #[inline(always)]
    pub fn cast<U>(self) -> Address<U> {
        Address(self.0.cast())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_for_reuse_keeps_its_length_and_takes_whole_huge_pages_unless_small() {
        for (bytes, pages) in [(4096, 0), (HUGE_PAGE / 4, 1), (HUGE_PAGE + 4, 2)] {
            let buffer = AlignedBuffer::for_reuse(bytes).unwrap();
            assert_eq!(buffer.bytes(), bytes);
            assert_eq!(buffer.map.len() / HUGE_PAGE, pages + usize::from(pages > 0));
            assert!(pages == 0 || buffer.start().0.addr().is_multiple_of(HUGE_PAGE));
        }
    }
}
