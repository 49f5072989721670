//! Aligned memory for activations and packed weights.

use fewmul_compiler::Failure;
use memmap2::{MmapMut, MmapRaw};

/// The floats in a cache line, which is also the widest vector.
pub const LINE: usize = 16;

/// The bytes of a huge page.
pub const HUGE_PAGE: usize = 2 << 20;

/// Floats that start on a page boundary, and that kernels read and write through pointers.
pub struct Buffer {
    map: MmapRaw,
    start: usize,
    len: usize,
}

impl Buffer {
    /// Maps `len` zeros, which take no memory until they are touched.
    pub fn zeroed(len: usize) -> Result<Self, Failure> {
        let bytes = len.saturating_mul(size_of::<f32>());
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
        Ok(Self { map, start, len })
    }

    /// The same for memory that should stay in a core's cache. Unless it is small, it takes whole huge
    /// pages: scattered small ones fall unevenly on the cache's sets, and evict each other.
    pub fn for_reuse(len: usize) -> Result<Self, Failure> {
        let page = HUGE_PAGE / size_of::<f32>();
        let whole = len.checked_next_multiple_of(page).filter(|_| len >= page / 4);
        Ok(Self { len, ..Self::zeroed(whole.unwrap_or(len))? })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn as_ptr(&self) -> *mut f32 {
        self.map.as_mut_ptr().wrapping_add(self.start).cast()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_for_reuse_keeps_its_length_and_takes_whole_huge_pages_unless_small() {
        for (bytes, pages) in [(4096, 0), (HUGE_PAGE / 4, 1), (HUGE_PAGE + 4, 2)] {
            let buffer = Buffer::for_reuse(bytes / size_of::<f32>()).unwrap();
            assert_eq!(buffer.len(), bytes / size_of::<f32>());
            assert_eq!(buffer.map.len() / HUGE_PAGE, pages + usize::from(pages > 0));
            assert!(pages == 0 || buffer.as_ptr().addr().is_multiple_of(HUGE_PAGE));
        }
    }
}
