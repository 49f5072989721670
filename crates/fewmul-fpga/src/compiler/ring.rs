//! Hands out a buffer's words in turn, so that what is overwritten is what was used longest ago.

use std::ops::Range;

#[derive(Default)]
pub struct Ring {
    cursor: usize,
    /// The constants that are still there: their words in DDR, and their first word here.
    kept: Vec<(Range<usize>, usize)>,
}

impl Ring {
    /// Takes the next `size` words within `room`, and returns the first.
    pub fn take(&mut self, size: usize, room: &Range<usize>) -> usize {
        debug_assert!(size <= room.len());
        let fits = self.cursor >= room.start && self.cursor + size <= room.end;
        let start = if fits { self.cursor } else { room.start };
        self.cursor = start + size;
        self.kept.retain(|(words, at)| *at >= start + size || at + words.len() <= start);
        start
    }

    /// The place of some constants in a buffer of this `capacity`, and whether they have to be loaded.
    pub fn keep(&mut self, words: Range<usize>, capacity: usize) -> (usize, bool) {
        if let Some(&(_, at)) = self.kept.iter().find(|(own, _)| *own == words) {
            return (at, false);
        }
        let at = self.take(words.len(), &(0..capacity));
        self.kept.push((words, at));
        (at, true)
    }
}
