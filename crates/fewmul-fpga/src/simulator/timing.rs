//! When each instruction starts and ends: one core's queues, tokens, bursts and shared port, cycle by cycle.

use std::collections::VecDeque;

use crate::{
    architecture::Memory,
    isa::{
        BURST, BYTES, Buffer, Core, ENGINES, Engine, Instruction, MOST_BURSTS, Operation, QUEUE,
    },
    work::{Work, bursts},
};

/// The words of instructions that may be on their way or waiting.
const FETCH_WORDS: usize = 2 * BURST;
/// The lines that SAVE reads ahead of the bus, and the cycles that each takes to get there.
const SAVE_LINES: usize = 8;
const SAVE_LATENCY: u64 = 6;

const LOAD: usize = Engine::Load as usize;
const SAVE: usize = Engine::Save as usize;

/// What a cycle brings about, with the instruction's position.
#[derive(Clone, Copy, Debug)]
pub enum Event {
    Start(usize),
    Finish(usize),
    /// The dispatcher has reached an instruction that no engine takes.
    Reach(usize),
}

/// A burst that has been asked for.
struct Read {
    ready: u64,
    words: usize,
    /// The buffer that it fills, or `None` if it fetches instructions.
    buffer: Option<Buffer>,
    /// The instruction that it completes.
    finishes: Option<usize>,
}

/// Some words that SAVE has read.
struct Line {
    ready: u64,
    words: usize,
    ends_burst: bool,
    finishes: Option<usize>,
}

/// The instruction that an engine is issuing.
#[derive(Default)]
struct Job {
    index: usize,
    bursts: VecDeque<usize>,
    work: Work,
    /// The cycles of the current line that are over.
    phase: usize,
}

/// What the registers count.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub dispatched: usize,
    pub cycles: u64,
    pub words_read: u64,
    pub words_written: u64,
    pub busy: [u64; ENGINES],
}

/// One run of one core.
#[derive(Default)]
pub struct Timing {
    core: Core,
    memory: Memory,
    /// The instructions, with `None` for each that is illegal.
    pub program: Vec<Option<Instruction>>,
    pub counts: Counts,
    /// With it, engines idle at random before they start an instruction.
    jitter: Option<fastrand::Rng>,
    delays: [u32; ENGINES],
    /// The program's words that have been asked for, that have come, and that the dispatcher has taken.
    requested: usize,
    fetched: usize,
    taken: usize,
    queues: [VecDeque<usize>; ENGINES],
    /// The tokens that wait to be taken, by the engine that gave them and the one that they are for.
    tokens: [[u32; ENGINES]; ENGINES],
    jobs: [Option<Job>; ENGINES],
    unfinished: [usize; ENGINES],
    reads: VecDeque<Read>,
    /// The words that LOAD has gathered for its next write.
    gathered: usize,
    /// The words of SAVE's latest burst that are still to be read.
    unread: usize,
    lines: VecDeque<Line>,
    open_writes: usize,
    answers: VecDeque<(u64, Option<usize>)>,
}

impl Timing {
    pub fn new(
        core: Core,
        memory: Memory,
        program: Vec<Option<Instruction>>,
        jitter: Option<fastrand::Rng>,
    ) -> Self {
        Self { core, memory, program, jitter, ..Self::default() }
    }

    /// Whether it could move a word from DDR now, and one to DDR.
    pub fn wants(&self) -> [bool; 2] {
        let now = self.counts.cycles;
        let reads = self.reads.front().is_some_and(|read| read.ready <= now);
        [reads, self.lines.front().is_some_and(|line| line.ready <= now)]
    }

    /// Goes one cycle on, in which it moves the words that it is granted.
    pub fn tick(&mut self, [reads, writes]: [bool; 2], events: &mut Vec<Event>) {
        // The order is that of their priority at the features' shared port.
        let mut port_is_free = true;
        self.compute(Engine::Conv, &mut port_is_free, events);
        if reads {
            self.receive(&mut port_is_free, events);
        }
        self.request();
        self.send(writes, events);
        self.read_for_save(&mut port_is_free);
        self.compute(Engine::Pool, &mut port_is_free, events);
        self.compute(Engine::Eltwise, &mut port_is_free, events);
        for engine in 0..ENGINES {
            self.start(engine, events);
            self.counts.busy[engine] += u64::from(self.unfinished[engine] > 0);
        }
        self.dispatch(events);
        self.counts.cycles += 1;
    }

    fn dispatch(&mut self, events: &mut Vec<Event>) {
        let index = self.counts.dispatched;
        if index == self.program.len() {
            return events.push(Event::Reach(index));
        } else if self.taken < (index + 1) * BYTES / self.core.channels {
            self.taken += usize::from(self.taken < self.fetched);
            return;
        }
        let operation = self.program[index].as_ref().map(|own| &own.operation);
        match operation.and_then(Operation::engine) {
            Some(engine) if self.queues[engine as usize].len() == QUEUE => return,
            Some(engine) => self.queues[engine as usize].push_back(index),
            None if matches!(operation, Some(Operation::End)) && !self.is_idle() => return,
            None => events.push(Event::Reach(index)),
        }
        self.counts.dispatched += 1;
    }

    fn is_idle(&self) -> bool {
        self.unfinished == [0; ENGINES] && self.queues.iter().all(VecDeque::is_empty)
    }

    fn instruction(&self, index: usize) -> &Instruction {
        self.program[index].as_ref().expect("an illegal instruction enters no queue")
    }

    fn start(&mut self, engine: usize, events: &mut Vec<Event>) {
        let Some(&index) = self.queues[engine].front() else { return };
        let lacks_token = |from: usize| self.tokens[from][engine] == 0;
        if self.jobs[engine].is_some() || self.instruction(index).wait.iter().any(lacks_token) {
            return;
        }
        if self.delays[engine] > 0 {
            self.delays[engine] -= 1;
            return;
        }
        if let Some(random) = &mut self.jitter {
            let scale = random.u32(0..12);
            self.delays[engine] = random.u32(0..1 << scale);
        }
        let Instruction { operation, wait, .. } = *self.instruction(index);
        wait.iter().for_each(|from| self.tokens[from][engine] -= 1);
        let mut job =
            Job { index, work: Work::of(&operation).unwrap_or_default(), ..Job::default() };
        if let Operation::Load(transfer) | Operation::Save(transfer) = &operation {
            job.bursts.extend(bursts(transfer, self.core.channels));
        }
        self.queues[engine].pop_front();
        self.jobs[engine] = Some(job);
        self.unfinished[engine] += 1;
        events.push(Event::Start(index));
    }

    fn finish(&mut self, engine: usize, index: usize, events: &mut Vec<Event>) {
        self.instruction(index).signal.iter().for_each(|to| self.tokens[engine][to] += 1);
        self.unfinished[engine] -= 1;
        events.push(Event::Finish(index));
    }

    fn compute(&mut self, engine: Engine, port_is_free: &mut bool, events: &mut Vec<Event>) {
        let Some(Job { index, work, phase, .. }) = &mut self.jobs[engine as usize] else { return };
        if work.lines == 0 {
            work.drain -= 1;
            if work.drain == 0 {
                let index = *index;
                self.jobs[engine as usize] = None;
                self.finish(engine as usize, index, events);
            }
            return;
        }
        if *phase < work.on_port && !std::mem::take(port_is_free) {
            return;
        }
        *phase += 1;
        if *phase == work.period {
            (*phase, work.lines) = (0, work.lines - 1);
        }
    }

    /// Asks for one burst, of instructions if there is room for them.
    fn request(&mut self) {
        if self.reads.len() >= self.memory.bursts.min(MOST_BURSTS) {
            return;
        }
        let ready = self.counts.cycles + self.memory.latency as u64 + 2;
        let words = (self.program.len() * BYTES / self.core.channels - self.requested).min(BURST);
        if words > 0 && self.requested + BURST <= self.taken + FETCH_WORDS {
            self.requested += words;
            self.reads.push_back(Read { ready, words, buffer: None, finishes: None });
        } else if let Some(job) = &mut self.jobs[LOAD] {
            let (index, words) = (job.index, job.bursts.pop_front().expect("a job has work left"));
            let finishes = self.jobs[LOAD].take_if(|job| job.bursts.is_empty()).map(|_| index);
            let operation = self.instruction(index).operation;
            let Operation::Load(transfer) = operation else { unreachable!() };
            self.reads.push_back(Read { ready, words, buffer: Some(transfer.buffer), finishes });
        }
    }

    fn receive(&mut self, port_is_free: &mut bool, events: &mut Vec<Event>) {
        let read = self.reads.front_mut().expect("it has wanted the word");
        read.words -= 1;
        self.counts.words_read += 1;
        match read.buffer {
            None => self.fetched += 1,
            Some(Buffer::Features) => {
                self.gathered += 1;
                if self.gathered == self.core.pixels || read.words == 0 {
                    (self.gathered, *port_is_free) = (0, false);
                }
            }
            Some(_) => {}
        }
        let complete = self.reads.pop_front_if(|read| read.words == 0);
        if let Some(index) = complete.and_then(|read| read.finishes) {
            self.finish(LOAD, index, events);
        }
    }

    fn read_for_save(&mut self, port_is_free: &mut bool) {
        let Some(job) = &mut self.jobs[SAVE] else { return };
        if self.unread == 0 {
            if self.open_writes < self.memory.bursts.min(MOST_BURSTS) {
                self.unread = job.bursts.pop_front().expect("a job has work left");
                self.open_writes += 1;
            }
        } else if self.lines.len() < SAVE_LINES && std::mem::take(port_is_free) {
            let words = self.unread.min(self.core.pixels);
            self.unread -= words;
            let ends_burst = self.unread == 0;
            let finished = self.jobs[SAVE].take_if(|job| ends_burst && job.bursts.is_empty());
            let ready = self.counts.cycles + SAVE_LATENCY;
            let finishes = finished.map(|job| job.index);
            self.lines.push_back(Line { ready, words, ends_burst, finishes });
        }
    }

    fn send(&mut self, is_granted: bool, events: &mut Vec<Event>) {
        let now = self.counts.cycles;
        if let Some(line) = self.lines.front_mut().filter(|_| is_granted) {
            line.words -= 1;
            self.counts.words_written += 1;
            let sent = self.lines.pop_front_if(|line| line.words == 0);
            if let Some(line) = sent.filter(|line| line.ends_burst) {
                self.answers.push_back((now + self.memory.latency as u64, line.finishes));
            }
        }
        if let Some((_, finishes)) = self.answers.pop_front_if(|answer| answer.0 <= now) {
            self.open_writes -= 1;
            finishes.into_iter().for_each(|index| self.finish(SAVE, index, events));
        }
    }
}

/// Shares the DDR's bandwidth among the cores' reads and writes, in turns.
pub struct Bus {
    bytes_per_cycle: usize,
    word: usize,
    credit: usize,
    /// The request that is served first in the next cycle.
    turn: usize,
}

impl Bus {
    pub fn new(core: &Core, memory: &Memory) -> Self {
        Self { bytes_per_cycle: memory.bytes_per_cycle, word: core.channels, credit: 0, turn: 0 }
    }

    /// Withdraws the requests that this cycle has no room for.
    pub fn grant(&mut self, requests: &mut [bool]) {
        // Only what is left over from a word carries over.
        self.credit = self.credit.min(self.word - 1) + self.bytes_per_cycle;
        let first = self.turn;
        for at in (first..requests.len()).chain(0..first) {
            requests[at] &= self.credit >= self.word;
            if requests[at] {
                self.credit -= self.word;
                self.turn = (at + 1) % requests.len();
            }
        }
    }
}
