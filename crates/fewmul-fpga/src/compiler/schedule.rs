//! Orders tasks by playing them through on a coarse model of the engines and the bus. That also gives the
//! search its costs.
//!
//! Only loads overtake each other: one that has to wait for its place in a buffer, or for the layer
//! before, should not hold up the weights behind it.

use std::collections::VecDeque;

use super::emit::Task;
use crate::{
    architecture::{Architecture, Memory},
    hazards::Hazards,
    isa::{BYTES, ENGINES, Engine, Operation, Space},
    work::{Work, bursts},
};

/// How far down its queue the next load may be taken from.
const LOOKAHEAD: usize = 32;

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
        let mut later = vec![Vec::new(); tasks.len()];
        let mut queues: [VecDeque<usize>; ENGINES] = Default::default();
        for (index, task) in tasks.iter().enumerate() {
            earlier[index].iter().for_each(|&other| later[other].push(index));
            queues[task.engine()].push_back(index);
        }

        let (mut clock, mut order) = (Clock::new(architecture), Vec::new());
        let mut missing = Vec::from_iter(earlier.iter().map(Vec::len));
        let mut ready = vec![0; tasks.len()];
        loop {
            let choices = queues.iter().enumerate().flat_map(|(engine, queue)| {
                let count = if engine == Engine::Load as usize { LOOKAHEAD } else { 1 };
                queue.iter().take(count).enumerate().map(move |(at, &index)| (index, engine, at))
            });
            let possible = choices.filter(|&(index, ..)| missing[index] == 0);
            let start =
                |&(index, engine, _): &(usize, usize, usize)| ready[index].max(clock.free[engine]);
            let earliest = possible.min_by_key(|own| (start(own), own.0));
            let Some(first @ (index, engine, at)) = earliest else { break };
            let end = clock.run(&tasks[index].operation, engine, start(&first));
            for &other in &later[index] {
                (missing[other], ready[other]) = (missing[other] - 1, ready[other].max(end));
            }
            queues[engine].remove(at);
            order.push(index);
        }
        let busiest = clock.busy.into_iter().fold(clock.bus_busy, usize::max);
        Self { order, earlier, cycles: clock.end, busiest }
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
    bus_free: usize,
    bus_busy: usize,
    end: usize,
}

impl Clock {
    fn new(architecture: &Architecture) -> Self {
        let mut memory = architecture.memory();
        memory.bytes_per_cycle = memory.bytes_per_cycle.div_ceil(architecture.cores());
        Self { word: architecture.core().channels, memory, ..Self::default() }
    }

    /// Books an operation, and returns the cycle in which it is complete.
    fn run(&mut self, operation: &Operation, engine: usize, start: usize) -> usize {
        let (own, end);
        if let Operation::Load(transfer) | Operation::Save(transfer) = operation {
            let (words, count) = (transfer.block().words(), bursts(transfer, self.word).count());
            // Each transfer is charged for fetching itself and the instruction that uses it.
            let on_bus = (words * self.word + 2 * BYTES).div_ceil(self.memory.bytes_per_cycle);
            own = words.max((count * self.memory.latency + words) / self.memory.bursts);
            let is_shared = self.memory.bytes_per_cycle < 2 * self.word;
            self.bus_free = if is_shared { start.max(self.bus_free) + on_bus } else { 0 };
            self.bus_busy += on_bus;
            self.free[engine] = self.bus_free.max(start + own);
            end = self.free[engine] + self.memory.latency;
        } else {
            own = Work::of(operation).map_or(0, |work| work.cycles());
            end = start + own;
            self.free[engine] = end;
        }
        self.busy[engine] += own;
        self.end = self.end.max(end);
        end
    }
}
