//! Finds the earlier instructions that a new one must follow, from the words that they touch.

use std::collections::BTreeMap;

use crate::isa::{Access, Region, Space};

/// What has happened to a stretch of words, which ends where the next starts.
#[derive(Clone, Default)]
struct Stretch {
    writer: Option<usize>,
    /// The instructions that have read it since it was written.
    readers: Vec<usize>,
}

/// The last uses of every word.
pub struct Hazards([BTreeMap<usize, Stretch>; Space::COUNT]);

impl Default for Hazards {
    fn default() -> Self {
        Self(std::array::from_fn(|_| BTreeMap::from([(0, Stretch::default())])))
    }
}

impl Hazards {
    /// Notes the accesses of instruction `index`, and returns the others that conflict with them.
    pub fn record(&mut self, index: usize, accesses: &[Access]) -> Vec<usize> {
        let mut earlier = Vec::new();
        for access in accesses.iter().filter(|own| own.space != Space::Region(Region::Constants)) {
            let stretches = &mut self.0[access.space.index()];
            for row in access.block.merged().rows() {
                for at in [row.start, row.end] {
                    let (&start, stretch) = stretches.range(..=at).next_back().expect("0 is there");
                    if start != at {
                        stretches.insert(at, stretch.clone());
                    }
                }
                if access.writes {
                    for (_, stretch) in stretches.extract_if(row.clone(), |_, _| true) {
                        earlier.extend(stretch.readers.into_iter().chain(stretch.writer));
                    }
                    stretches
                        .insert(row.start, Stretch { writer: Some(index), readers: Vec::new() });
                } else {
                    for (_, stretch) in stretches.range_mut(row) {
                        earlier.extend(stretch.writer);
                        stretch.readers.push(index);
                    }
                }
            }
        }
        earlier.sort_unstable();
        earlier.dedup();
        earlier.retain(|&other| other != index);
        earlier
    }
}
