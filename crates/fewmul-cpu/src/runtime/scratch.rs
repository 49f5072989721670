//! Scratch memory that remembers what it holds from one task to the next.

use super::{Address, Frame, Kernel, frame::Scratch};
use crate::isa::LINE_BYTES;

/// The bytes at the start of a worker's scratch memory that hold its tag. A kernel that uses
/// [`TaggedScratch`] asks for these on top of its own.
pub const TAG_BYTES: usize = LINE_BYTES;

/// Scratch memory in which a tag says what each worker has last put there.
#[derive(Clone, Copy)]
pub struct TaggedScratch(Scratch);

impl TaggedScratch {
    /// Marks every worker's memory as holding nothing.
    pub fn new(frame: &Frame, kernel: &impl Kernel) -> Self {
        assert!(kernel.scratch_bytes() >= TAG_BYTES);
        let tagged = Self(frame.scratch(kernel));
        // SAFETY: each worker's memory starts with room for the tag, and no task is running yet.
        (0..frame.threads).for_each(|worker| unsafe { tagged.tag(worker).write(None) });
        tagged
    }

    /// A worker's memory after the tag.
    #[inline]
    pub fn of<T>(self, worker: usize) -> Address<T> {
        Address(self.0.of::<u8>(worker).at(TAG_BYTES)).cast()
    }

    #[inline]
    fn tag(self, worker: usize) -> *mut Option<usize> {
        self.0.of(worker).at(0)
    }

    /// Gives a worker's memory a new tag, and returns the old one.
    ///
    /// # Safety
    /// The caller must be that worker, in a task of the frame's team.
    #[inline]
    pub unsafe fn replace(self, worker: usize, tag: usize) -> Option<usize> {
        // SAFETY: `new` has written the tag, and only its own worker touches it during the job.
        unsafe { self.tag(worker).replace(Some(tag)) }
    }
}

/// Cuts a worker's scratch memory into parts that each start on a cache line.
#[derive(Clone, Copy, Debug)]
pub struct ScratchParts<const N: usize> {
    starts: [usize; N],
    bytes: usize,
}

impl<const N: usize> ScratchParts<N> {
    /// Takes the bytes of each part.
    pub fn new(sizes: [usize; N]) -> Self {
        let mut bytes = 0;
        let starts = sizes.map(|size| {
            let start = bytes;
            bytes += size.next_multiple_of(LINE_BYTES);
            start
        });
        Self { starts, bytes }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The parts of the memory at `start`.
    #[inline(always)]
    pub fn at(&self, start: Address<u8>) -> [*mut u8; N] {
        self.starts.map(|offset| start.at(offset))
    }
}
