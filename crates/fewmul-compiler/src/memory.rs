//! Places buffers in one arena, so that those that are never live together share memory.

use std::{collections::BTreeMap, ops::RangeInclusive};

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
    let mut live: BTreeMap<usize, &Request> = BTreeMap::new();
    for i in order {
        let request = &requests[i];
        live.retain(|_, other| other.live.end() >= request.live.start());
        let mut offset = 0;
        for (&start, other) in &live {
            if start - offset >= request.size {
                break;
            }
            offset = start + other.size;
        }
        live.insert(offset, request);
        placement.offsets[i] = offset;
        placement.size = placement.size.max(offset + request.size);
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
