//! How a layer that multiplies rows by panels is shared among threads.
//!
//! A task is one group of rows and one panel. A worker first loads a group into its scratch memory,
//! and keeps it for as long as its tasks stay with that group. It does so even if another worker has
//! loaded the same group: that costs a few percent, and far less than passing the result between
//! cores that share no cache.

use std::{fmt, ops::Range};

use super::{Address, Frame, Kernel, frame::Scratch, multiply::ROWS, share};
use crate::buffer::LINE;

/// The floats at the start of a worker's scratch memory that say what it holds.
pub const HEADER: usize = LINE;

/// Scratch memory whose headers say what each worker has last put there.
#[derive(Clone, Copy)]
pub(super) struct Tagged(Scratch);

impl Tagged {
    /// Marks every worker's memory as holding nothing.
    pub fn new(frame: &Frame, kernel: &impl Kernel) -> Self {
        assert!(kernel.scratch() >= HEADER);
        let tagged = Self(frame.scratch(kernel));
        // SAFETY: each worker's memory starts with the header, and no task is running yet.
        (0..frame.threads).for_each(|worker| unsafe { tagged.tag(worker).write(None) });
        tagged
    }

    /// A worker's memory, from the header on.
    #[inline]
    pub fn of(self, worker: usize) -> Address {
        self.0.of(worker)
    }

    #[inline]
    fn tag(self, worker: usize) -> *mut Option<usize> {
        self.of(worker).at(0).cast()
    }

    /// Gives a worker's memory a new tag, and returns the old one.
    ///
    /// # Safety
    /// The caller must be that worker, in a task of the frame's team.
    #[inline]
    pub unsafe fn replace(self, worker: usize, tag: usize) -> Option<usize> {
        // SAFETY: the caller's promise, and `new` has written the header.
        unsafe { self.tag(worker).replace(Some(tag)) }
    }
}

/// How the rows and the panels are cut.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Split {
    /// The groups of rows. Each reads all the weights.
    pub groups: usize,
    /// The parts of the panels. Threads that start on different parts read different weights, and
    /// the same inputs.
    pub parts: usize,
}

impl Split {
    /// One group of `rows`. It is cut at multiples of [`ROWS`], so only the last has short blocks.
    pub fn group(&self, rows: usize, index: usize) -> Range<usize> {
        let blocks = share(rows.div_ceil(ROWS), self.groups, index);
        blocks.start * ROWS..rows.min(blocks.end * ROWS)
    }

    /// Room for any one group of `rows`.
    pub fn most_rows(&self, rows: usize) -> usize {
        rows.div_ceil(ROWS).div_ceil(self.groups) * ROWS
    }

    /// Calls `task(group, panel, scratch, is_loaded)` for every group and panel: part by part, and
    /// within a part group by group. `scratch` is the worker's, after the header.
    pub(super) fn run(
        self,
        frame: &Frame,
        kernel: &impl Kernel,
        panels: usize,
        task: impl Fn(usize, usize, Address, bool) + Sync,
    ) {
        let scratch = Tagged::new(frame, kernel);
        frame.team.run(self.groups * panels, |index, worker| {
            let part = ((index / self.groups + 1) * self.parts - 1) / panels;
            let part = share(panels, self.parts, part);
            let index = index - part.start * self.groups;
            let (group, panel) = (index / part.len(), part.start + index % part.len());
            // SAFETY: this task runs on that worker.
            let is_loaded = unsafe { scratch.replace(worker, group) } == Some(group);
            task(group, panel, Address(scratch.of(worker).at(HEADER)), is_loaded);
        });
    }
}

impl fmt::Display for Split {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "rows in {}, filters in {}", self.groups, self.parts)
    }
}
