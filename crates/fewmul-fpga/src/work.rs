//! How much work an instruction is. The simulator counts it off, and the compiler's estimates add it up.

use crate::isa::{BURST, Operation, PAGE, PASSES, Transfer};

/// What an instruction on CONV, POOL or ELTWISE has to get through.
#[derive(Clone, Copy, Debug, Default)]
pub struct Work {
    pub lines: usize,
    /// The cycles of a line. On POOL and ELTWISE, each needs the features' shared port.
    pub period: usize,
    /// The further cycles until its last result is written and the engine can go on.
    pub drain: usize,
}

impl Work {
    pub fn of(operation: &Operation) -> Option<Self> {
        let (target, period, drain) = match operation {
            Operation::Conv(target, window, filters) => {
                (target, (filters.depth * window.taps()).max(PASSES), 22)
            }
            Operation::Pool(target, window, _) => (target, window.taps() + 1, 14),
            Operation::Eltwise(target, _) => (target, 3, 10),
            _ => return None,
        };
        Some(Self { lines: target.lines(), period, drain })
    }

    /// The cycles that the work takes if nothing holds it up.
    pub fn cycles(&self) -> usize {
        self.lines * self.period + self.drain
    }
}

/// The length of each burst of a transfer, on a core whose words have this many `channels`.
pub fn bursts(transfer: &Transfer, channels: usize) -> impl Iterator<Item = usize> + use<> {
    let page = PAGE / channels;
    transfer.block().rows().flat_map(move |mut row| {
        std::iter::from_fn(move || {
            let length = row.len().min(BURST).min(page - row.start % page);
            row.start += length;
            (length > 0).then_some(length)
        })
    })
}
