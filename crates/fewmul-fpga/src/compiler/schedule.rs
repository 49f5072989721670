//! Orders tasks by playing them through on a coarse model of the engines and the bus. That also gives the
//! search its costs.
//!
//! Tasks are booked in the order in which they were written. Only loads overtake each other: one moves up into
//! a gap between earlier ones if it fits there, so weights come ahead of time and hold nothing up.

use std::ops::Range;

use super::{emit::Task, gaps::Gaps};
use crate::{
    architecture::{Architecture, Memory},
    hazards::Hazards,
    isa::{BYTES, ENGINES, Engine, Operation, Space, Transfer},
    work::{Work, bursts},
};

pub struct Schedule {
    /// The tasks' positions, in the order in which they start.
    pub order: Vec<usize>,
    /// For each task, those that it must follow.
    pub earlier: Vec<Vec<usize>>,
    /// The cycles from the first task's start to the last one's end.
    pub cycles: usize,
    /// The cycles of the engine with the most work, or of the bus if that has more.
    pub busiest: usize,
}

impl Schedule {
    /// Unless the tasks are `placed`, their addresses in DDR mean nothing.
    pub fn new(tasks: &[Task], architecture: &Architecture, placed: bool) -> Self {
        let (word, mut hazards) = (architecture.core().channels, Hazards::default());
        let record = |(index, task): (usize, &Task)| {
            let mut accesses = task.operation.accesses(word);
            accesses.retain(|access| placed || matches!(access.space, Space::Buffer(_)));
            hazards.record(index, &accesses)
        };
        let earlier = Vec::from_iter(tasks.iter().enumerate().map(record));
        let (mut clock, mut spans) = (Clock::new(architecture), Vec::<Range<usize>>::new());
        for (task, earlier) in tasks.iter().zip(&earlier) {
            let ready = earlier.iter().map(|&other| spans[other].end).max().unwrap_or(0);
            spans.push(clock.book(&task.operation, task.engine(), ready));
        }
        let mut order = Vec::from_iter(0..tasks.len());
        order.sort_by_key(|&index| spans[index].start);
        let cycles = spans.iter().map(|span| span.end).max().unwrap_or(0);
        let busiest = clock.busy.into_iter().fold(clock.bus_busy, usize::max);
        Self { order, earlier, cycles, busiest }
    }
}

/// When each engine and the bus can take more work, and how much they have had.
#[derive(Default)]
struct Clock {
    word: usize,
    /// The DDR, with one core's share of its bandwidth.
    memory: Memory,
    free: [usize; ENGINES],
    busy: [usize; ENGINES],
    /// When LOAD and the bus are idle.
    loads: Gaps,
    bus: Gaps,
    bus_busy: usize,
}

impl Clock {
    fn new(architecture: &Architecture) -> Self {
        let mut memory = architecture.memory();
        memory.bytes_per_cycle = memory.bytes_per_cycle.div_ceil(architecture.cores());
        Self { word: architecture.core().channels, memory, ..Self::default() }
    }

    /// Books an operation that can start at `ready`, and returns the cycles in which it is under way.
    fn book(&mut self, operation: &Operation, engine: usize, ready: usize) -> Range<usize> {
        if let Operation::Load(transfer) | Operation::Save(transfer) = operation {
            return self.transfer(transfer, engine, ready);
        }
        let (start, cycles) =
            (ready.max(self.free[engine]), Work::of(operation).map_or(0, |work| work.cycles()));
        self.free[engine] = start + cycles;
        self.busy[engine] += cycles;
        start..start + cycles
    }

    fn transfer(&mut self, transfer: &Transfer, engine: usize, ready: usize) -> Range<usize> {
        let (words, count) = (transfer.block().words(), bursts(transfer, self.word).count());
        // Each transfer is charged for fetching itself and the instruction that uses it.
        let on_bus = (words * self.word + 2 * BYTES).div_ceil(self.memory.bytes_per_cycle);
        let own = words.max((count * self.memory.latency + words) / self.memory.bursts);
        let is_shared = self.memory.bytes_per_cycle < 2 * self.word;
        // Reads and writes interleave on the bus, so a transfer takes whatever cycles are left there.
        let end = |start: usize| {
            (start + own).max(if is_shared { self.bus.reach(start, on_bus) } else { 0 })
        };
        let span = if engine == Engine::Load as usize {
            let fits = |gap: Range<usize>| {
                (gap.len() >= own)
                    .then(|| gap.start..end(gap.start))
                    .filter(|span| span.end <= gap.end)
            };
            let span = self.loads.from(ready).find_map(fits).expect("the last gap has no end");
            self.loads.fill(span.clone());
            span
        } else {
            let start = ready.max(self.free[engine]);
            self.free[engine] = end(start);
            start..self.free[engine]
        };
        if is_shared {
            self.bus.fill(span.start..self.bus.reach(span.start, on_bus));
        }
        self.busy[engine] += own;
        self.bus_busy += on_bus;
        span.start..span.end + self.memory.latency
    }
}
