//! The cycles in which something that is booked out of order is still idle.

use std::{collections::BTreeMap, ops::Range};

/// Older gaps than so many are forgotten, which bounds the time of a search through them.
const MOST_GAPS: usize = 512;

/// The start of each gap, by its end. The last has no end.
pub struct Gaps(BTreeMap<usize, usize>);

impl Default for Gaps {
    fn default() -> Self {
        Self(BTreeMap::from([(usize::MAX, 0)]))
    }
}

impl Gaps {
    /// The idle cycles from `start` on.
    pub fn from(&self, start: usize) -> impl Iterator<Item = Range<usize>> {
        self.0.range(start + 1..).map(move |(&end, &own)| own.max(start)..end)
    }

    /// The cycle by which so many idle `cycles` have passed since `start`.
    pub fn reach(&self, start: usize, mut cycles: usize) -> usize {
        let end = self.from(start).find_map(|gap| {
            let end = gap.start + cycles;
            cycles = cycles.saturating_sub(gap.len());
            (cycles == 0).then_some(end)
        });
        end.expect("the last gap has no end")
    }

    /// Makes these cycles busy.
    pub fn fill(&mut self, cycles: Range<usize>) {
        while let Some((&end, &start)) =
            self.0.range(cycles.start + 1..).next().filter(|(_, start)| **start < cycles.end)
        {
            self.0.remove(&end);
            let rests =
                [start..cycles.start, cycles.end..end].into_iter().filter(|rest| !rest.is_empty());
            self.0.extend(rests.map(|rest| (rest.end, rest.start)));
        }
        if self.0.len() > MOST_GAPS {
            self.0.pop_first();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_goes_round_what_is_booked() {
        let mut gaps = Gaps::default();
        [10..20, 30..40, 35..50].into_iter().for_each(|cycles| gaps.fill(cycles));
        assert!(gaps.from(5).eq([5..10, 20..30, 50..usize::MAX]));
        assert_eq!([5, 6, 16].map(|cycles| gaps.reach(5, cycles)), [10, 21, 51]);
    }
}
