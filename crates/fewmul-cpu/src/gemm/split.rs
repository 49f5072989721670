//! How a GEMM is shared among threads.
//!
//! A task is one group of rows and one panel. A worker first loads a group into its scratch memory,
//! and keeps it for as long as its tasks stay with that group. It does so even if another worker has
//! loaded the same group: that costs a few percent, and far less than passing the result between
//! cores that share no cache.

use std::ops::Range;

use fewmul_compiler::Schedule;

use super::micro_kernel::MAX_MR;
use crate::runtime::{Address, Frame, Kernel, TaggedScratch, share};

/// Groups of fewer blocks of rows than this are cut at any row.
const FEW_BLOCKS: usize = 4;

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
    /// The most groups and parts that a GEMM of so many rows and panels can have: a group for each block of rows,
    /// rounded up so that every thread gets as many.
    pub fn finest(rows: usize, panels: usize, threads: usize) -> Self {
        let groups = rows.div_ceil(MAX_MR).next_multiple_of(threads).min(rows);
        Self { groups: groups.max(1), parts: threads.min(panels) }
    }

    /// The split that `schedule` describes, unless it is empty or finer than `finest`.
    pub fn within(schedule: Schedule, finest: Self) -> Option<Self> {
        let Schedule::Split { row_groups: groups, filter_parts: parts } = schedule else {
            return None;
        };
        ((1..=finest.groups).contains(&groups) && (1..=finest.parts).contains(&parts))
            .then_some(Self { groups, parts })
    }

    /// One group of `rows`. It is cut at multiples of [`MAX_MR`], so only the last has short blocks, unless groups
    /// are so small that one block more would leave the threads' shares uneven. It may be empty if there are fewer
    /// rows than groups, as in a short phase of a transposed layer.
    pub fn group(&self, rows: usize, index: usize) -> Range<usize> {
        if rows < self.groups * FEW_BLOCKS * MAX_MR {
            return share(rows, self.groups, index);
        }
        let blocks = share(rows.div_ceil(MAX_MR), self.groups, index);
        blocks.start * MAX_MR..rows.min(blocks.end * MAX_MR)
    }

    /// Room for any one group of `rows`.
    pub fn most_rows(&self, rows: usize) -> usize {
        rows.div_ceil(MAX_MR).div_ceil(self.groups) * MAX_MR
    }

    /// Calls `task(group, panel, scratch, is_loaded)` for every group and panel: part by part, and
    /// within a part group by group. `scratch` is the worker's, after its tag.
    pub fn run(
        self,
        frame: &Frame,
        kernel: &impl Kernel,
        panels: usize,
        task: impl Fn(usize, usize, Address, bool) + Sync,
    ) {
        let scratch = TaggedScratch::new(frame, kernel);
        frame.team.run(self.groups * panels, |index, worker| {
            let part = ((index / self.groups + 1) * self.parts - 1) / panels;
            let part = share(panels, self.parts, part);
            let index = index - part.start * self.groups;
            let (group, panel) = (index / part.len(), part.start + index % part.len());
            // SAFETY: this task runs on that worker.
            let is_loaded = unsafe { scratch.replace(worker, group) } == Some(group);
            task(group, panel, scratch.of(worker), is_loaded);
        });
    }
}

impl From<Split> for Schedule {
    fn from(Split { groups, parts }: Split) -> Self {
        Self::Split { row_groups: groups, filter_parts: parts }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn groups_cover_the_rows_and_fit_their_room() {
        for (rows, threads) in
            (1..200).flat_map(|rows| [1, 2, 3, 64].map(|threads| (rows, threads)))
        {
            for groups in 1..=Split::finest(rows, 1, threads).groups {
                let (split, mut next) = (Split { groups, parts: 1 }, 0);
                for group in (0..groups).map(|index| split.group(rows, index)) {
                    assert_eq!(group.start, next, "{rows} rows in {groups} groups");
                    assert!((1..=split.most_rows(rows)).contains(&group.len()));
                    next = group.end;
                }
                assert_eq!(next, rows);
            }
        }
    }

    #[test]
    fn two_threads_get_even_shares_of_few_rows() {
        let split = Split { groups: 2, parts: 1 };
        assert_eq!([0, 1].map(|index| split.group(16, index).len()), [8, 8]);
        assert_eq!(Split::finest(16, 1, 2).groups % 2, 0);
    }
}
