//! The memory that runs work in. Buffers that are never live together share it.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap},
    ops::RangeInclusive,
    sync::{Arc, Weak},
};

use crate::{CacheLock, Failure};

/// The blocks of a device's memory `M` that all the programs of a session run in.
pub struct Arena<M> {
    /// The blocks that no run is using, with their sizes. There is one for each run that has overlapped
    /// with others.
    idle: CacheLock<Vec<(M, usize)>>,
    /// The bytes that each living program needs.
    claims: CacheLock<Vec<Weak<usize>>>,
}

impl<M> Default for Arena<M> {
    fn default() -> Self {
        Self { idle: CacheLock::default(), claims: CacheLock::default() }
    }
}

impl<M> Arena<M> {
    /// Notes that a program needs `bytes`, for as long as it keeps the result.
    pub fn claim(&self, bytes: usize) -> Arc<usize> {
        let (claim, mut claims) = (Arc::new(bytes), self.claims.lock());
        claims.retain(|claim| claim.strong_count() > 0);
        claims.push(Arc::downgrade(&claim));
        claim
    }

    /// Frees the blocks that are larger than any living program needs. Returns the bytes that suit
    /// all those programs, and the bytes of the idle blocks that are left.
    pub fn trim(&self) -> [usize; 2] {
        let claims = self.claims.lock();
        let needed = claims.iter().filter_map(Weak::upgrade).map(|claim| *claim).max().unwrap_or(0);
        let mut idle = self.idle.lock();
        idle.retain(|&(_, bytes)| bytes <= needed);
        [needed, idle.iter().map(|(_, bytes)| bytes).sum()]
    }

    /// Lends `work` a block of at least `bytes`, with arbitrary contents. The block is kept even if the
    /// work fails, since freeing a large one would delay the answer to an interrupt.
    pub fn lend<T>(
        &self,
        bytes: usize,
        allocate: impl FnOnce(usize) -> Result<M, Failure>,
        work: impl FnOnce(&M) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let idle = self.idle.lock().pop().filter(|&(_, size)| size >= bytes);
        let block = match idle {
            Some(block) => block,
            None => (allocate(bytes)?, bytes),
        };
        let outcome = work(&block.0);
        self.idle.lock().push(block);
        outcome
    }
}

/// A buffer to place.
#[derive(Clone, Debug)]
pub struct Interval {
    /// Its size, in any unit. Every offset is a sum of sizes, so aligned sizes give aligned offsets.
    pub size: usize,
    /// The first and the last moment at which it is used.
    pub live: RangeInclusive<usize>,
}

/// Where the buffers went.
#[derive(Clone, Debug, PartialEq)]
pub struct Placement {
    /// The offset of each interval's buffer.
    pub offsets: Vec<usize>,
    /// The size of the arena.
    pub size: usize,
}

/// Goes through time and gives each buffer the lowest gap that holds it. Low addresses are the
/// likeliest to be in cache still.
pub fn place(requests: &[Interval]) -> Placement {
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
    fn the_claims_of_dead_programs_do_not_pile_up() {
        let arena = Arena::<()>::default();
        let _living = arena.claim(5);
        (0..100).for_each(|bytes| drop(arena.claim(bytes)));
        assert_eq!(arena.claims.lock().len(), 2);
        assert_eq!(arena.trim(), [5, 0]);
    }

    #[test]
    fn a_chain_alternates_between_two_buffers() {
        let chain: Vec<_> = (0..10).map(|i| Interval { size: 100, live: i..=i + 1 }).collect();
        assert_eq!(place(&chain).size, 200);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn buffers_that_live_together_never_overlap(
            drawn in prop::collection::vec((1..50usize, 0..20usize, 0..8usize), 0..40),
        ) {
            let request = |&(size, first, span)| Interval { size, live: first..=first + span };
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
