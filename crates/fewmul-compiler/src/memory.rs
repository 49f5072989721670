//! Places buffers in one arena, so that those that are never live together share memory.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap},
    ops::RangeInclusive,
};

/// A buffer to place.
#[derive(Clone, Debug)]
pub struct Request {
    /// Its size, in any unit. Every offset is a sum of sizes, so aligned sizes give aligned offsets.
    pub size: usize,
    /// The first and the last moment at which it is used.
    pub live: RangeInclusive<usize>,
}

/// Where the buffers went.
#[derive(Clone, Debug, PartialEq)]
pub struct Placement {
    /// One for each request.
    pub offsets: Vec<usize>,
    /// The size of the arena.
    pub size: usize,
}

/// Goes through time and gives each buffer the lowest gap that holds it. Low addresses are the
/// likeliest to be in cache still.
pub fn place(requests: &[Request]) -> Placement {
    let mut order: Vec<_> = (0..requests.len()).filter(|&i| requests[i].size > 0).collect();
    order.sort_by_key(|&i| *requests[i].live.start());
    let mut placement = Placement { offsets: vec![0; requests.len()], size: 0 };
    // Each gap's start and end. The last has no end.
    let mut gaps = BTreeMap::from([(0, usize::MAX)]);
    let mut live = BinaryHeap::new();
    for i in order {
        let request = &requests[i];
        while let Some(&Reverse((last, start, end))) = live.peek()
            && last < *request.live.start()
        {
            live.pop();
            let before = gaps.range(..start).next_back().filter(|&(_, &end)| end == start);
            let start = before.map_or(start, |(&start, _)| start);
            let end = gaps.remove(&end).unwrap_or(end);
            gaps.insert(start, end);
        }
        let fit = gaps.iter().find(|&(start, end)| end - start >= request.size);
        let (&start, &gap_end) = fit.expect("the last gap has no end");
        let end = start + request.size;
        gaps.remove(&start);
        gaps.extend((end < gap_end).then_some((end, gap_end)));
        live.push(Reverse((*request.live.end(), start, end)));
        placement.offsets[i] = start;
        placement.size = placement.size.max(end);
    }
    placement
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn a_chain_alternates_between_two_buffers() {
        let chain: Vec<_> = (0..10).map(|i| Request { size: 100, live: i..=i + 1 }).collect();
        assert_eq!(place(&chain).size, 200);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn buffers_that_live_together_never_overlap(
            drawn in prop::collection::vec((1..50usize, 0..20usize, 0..8usize), 0..40),
        ) {
            let request = |&(size, first, span)| Request { size, live: first..=first + span };
            let requests: Vec<_> = drawn.iter().map(request).collect();
            let Placement { offsets, size } = place(&requests);
            for (i, a) in requests.iter().enumerate() {
                prop_assert!(offsets[i] + a.size <= size);
                for (j, b) in requests[..i].iter().enumerate() {
                    let together = a.live.start() <= b.live.end() && b.live.start() <= a.live.end();
                    let apart = offsets[i] + a.size <= offsets[j] || offsets[j] + b.size <= offsets[i];
                    prop_assert!(!together || apart);
                }
            }
        }
    }
}
