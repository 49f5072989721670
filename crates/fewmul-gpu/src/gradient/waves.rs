//! Chooses a gradient's segments so that its blocks fill whole waves, against wave quantisation.
//!
//! A wave is here the blocks that a device runs at once. They all take equally long, so a last wave
//! that is nearly empty costs as much as a full one. More segments even that out, but each has a bucket.
//! So the choice is the fewest waves that can be filled.

/// Below this share of its multiprocessors' time, a launch tries one more wave.
const FULL: f64 = 0.9;
/// Two segments of six waves each. A longer launch loses at most a seventh as it is.
const MOST_WAVES: usize = 12;
/// A segment with fewer steps would spend its time on its bucket.
const FEWEST_STEPS: usize = 4;

/// A partition of the weights among thread blocks.
#[derive(Clone, Copy, Debug)]
pub struct Partition {
    /// The blocks of one segment.
    pub blocks: usize,
    /// How many fit on a multiprocessor together.
    pub resident: usize,
    /// The main loop's steps in the whole sum.
    pub steps: usize,
    /// The time of one block on the whole sum, in any unit.
    pub cost: f64,
}

impl Partition {
    /// How long the busiest multiprocessor is taken, in blocks.
    fn rounds(self, segments: usize, multiprocessors: usize) -> usize {
        match (segments * self.blocks).div_ceil(multiprocessors) {
            within_a_wave if within_a_wave <= self.resident => within_a_wave,
            rounds => rounds.next_multiple_of(self.resident),
        }
    }

    fn time(self, segments: usize, multiprocessors: usize) -> f64 {
        self.rounds(segments, multiprocessors) as f64 / segments as f64 * self.cost
    }

    fn is_full(self, segments: usize, multiprocessors: usize) -> bool {
        let room = self.rounds(segments, multiprocessors) * multiprocessors;
        (segments * self.blocks) as f64 >= FULL * room as f64
    }

    /// The best number of segments within so many waves. Of two that tie, the larger keeps more blocks
    /// resident, which hides their latencies.
    fn segments(self, waves: usize, multiprocessors: usize) -> usize {
        let most =
            (waves * multiprocessors * self.resident / self.blocks).min(self.steps / FEWEST_STEPS);
        let time = |segments: &usize| self.time(*segments, multiprocessors);
        (1..=most).rev().min_by(|a, b| time(a).total_cmp(&time(b))).unwrap_or(1)
    }
}

/// The index of one of `partitions`, and its number of segments.
pub fn fill(partitions: &[Partition], multiprocessors: usize) -> (usize, usize) {
    let within =
        |waves| partitions.iter().map(move |own| own.segments(waves, multiprocessors)).enumerate();
    let time = |&(i, segments): &(usize, usize)| partitions[i].time(segments, multiprocessors);
    let by_time = |a: &_, b: &_| time(a).total_cmp(&time(b));
    let is_full =
        |&(i, segments): &(usize, usize)| partitions[i].is_full(segments, multiprocessors);
    (1..=MOST_WAVES)
        .find_map(|waves| within(waves).filter(is_full).min_by(by_time))
        .or_else(|| (1..=MOST_WAVES).flat_map(within).min_by(by_time))
        .expect("there is a grid")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn segments(blocks: usize, resident: usize, steps: usize, multiprocessors: usize) -> usize {
        fill(&[Partition { blocks, resident, steps, cost: 1.0 }], multiprocessors).1
    }

    #[test]
    fn no_wave_is_left_nearly_empty() {
        assert_eq!(
            [3, 12, 24, 48, 192].map(|blocks| segments(blocks, 1, 9999, 132)),
            [44, 11, 5, 5, 2]
        );
        assert_eq!(segments(12, 2, 9999, 132), 22);
        for (multiprocessors, resident) in
            [(40, 1), (82, 1), (108, 2), (132, 1), (132, 3), (304, 1)]
        {
            for blocks in 1..2000 {
                let all = blocks * segments(blocks, resident, 1 << 20, multiprocessors);
                let share = all as f64 / all.next_multiple_of(multiprocessors) as f64;
                assert!(share >= 0.85, "{all} blocks on {multiprocessors}");
            }
        }
    }

    #[test]
    fn a_short_sum_is_not_cut_into_crumbs() {
        assert_eq!([3, 40].map(|steps| segments(2, 1, steps, 132)), [1, 10]);
        assert_eq!(segments(48, 1, 12, 132), 2, "a third segment would start a second wave");
    }
}
