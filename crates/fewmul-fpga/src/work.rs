//! How much work an instruction is. The simulator counts it off, and the compiler's estimates add it up.

use crate::isa::{BURST, LOOKUP_PASSES, Operation, PAGE, PASSES, POOL_PASSES, Transfer};

/// What an instruction on CONV, POOL or ELTWISE has to get through.
#[derive(Clone, Copy, Debug, Default)]
pub struct Work {
    pub lines: usize,
    /// The cycles of a line.
    pub period: usize,
    /// How many of them need the features' shared port.
    pub on_port: usize,
    /// The further cycles until its last result is written and the engine can go on.
    pub drain: usize,
}

impl Work {
    pub fn of(operation: &Operation) -> Option<Self> {
        let (target, period, on_port, drain) = match operation {
            Operation::Conv(target, window, filters) => {
                let (passes, drain) =
                    if filters.looks_up { (LOOKUP_PASSES, 27) } else { (PASSES, 21) };
                // It reads through a port of its own.
                (target, (filters.depth * window.taps()).max(passes), 1, drain)
            }
            Operation::Pool(target, window, _) => {
                (target, (window.taps() + 1).max(POOL_PASSES), window.taps() + 1, 20)
            }
            Operation::Eltwise(target, _) => (target, 3, 3, 14),
            _ => return None,
        };
        Some(Self { lines: target.lines(), period, on_port, drain })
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
