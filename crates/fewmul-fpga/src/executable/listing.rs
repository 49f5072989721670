//! A program's text, and when its instructions run.

use std::{ops::Range, time::Duration};

use super::Program;
use crate::{compiler::link::Linked, isa, simulator::timeline};

/// When an instruction is under way.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Span {
    /// The engine that executes it.
    pub engine: &'static str,
    /// The position of its step in the session's explanation.
    pub step: usize,
    /// From the program's start.
    pub cycles: Range<u64>,
}

/// One of a plan's programs. A step on the CPU parts it from the next.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Listing {
    /// Its text, which `assemble` reads.
    pub assembly: String,
    /// Its instructions in the simulator, for one run on a core that has the DDR to itself.
    pub timeline: Vec<Span>,
    /// The cycles that this would take if useful multiply-adds filled the array in each.
    pub full_cycles: f64,
}

impl Program {
    /// The program's text and timeline. Its steps are counted from `first_step`.
    pub fn listing(&self, first_step: usize) -> Listing {
        let macs: u64 = self.steps.iter().map(|step| step.candidate.multiplications).sum();
        let isa::Core { pixels, channels, .. } = self.network.core;
        let full_cycles = macs as f64 * self.linked.images as f64
            / (self.images() * pixels * channels.pow(2)) as f64;
        Listing { assembly: self.assembly(), timeline: self.timeline(first_step), full_cycles }
    }

    /// When each instruction runs in the simulator, for one run on a core that has the DDR to itself.
    fn timeline(&self, first_step: usize) -> Vec<Span> {
        let Linked { instructions, origins, .. } = &self.linked;
        let span = |(instruction, cycles): (usize, Range<u64>)| {
            let engine = instructions[instruction].operation.engine()?.into();
            Some(Span { engine, step: first_step + origins[instruction - 1].step, cycles })
        };
        let all = timeline(&self.network.architecture, instructions);
        all.into_iter().enumerate().filter_map(span).collect()
    }

    /// The program's text. Each instruction has its position and the tensor that it works on as a comment.
    fn assembly(&self) -> String {
        let line = |(index, instruction): (usize, &isa::Instruction)| {
            let origin = index.checked_sub(1).and_then(|at| self.linked.origins.get(at));
            let name = origin.map_or("", |origin| self.graph[origin.node].label());
            format!("{}\n", format!("{instruction} ; {index} {}", name.escape_debug()).trim_end())
        };
        self.linked.instructions.iter().enumerate().map(line).collect()
    }

    /// Each step's part of a run's `cycles`. Steps overlap, so each has the time from the end of the last.
    pub(super) fn step_times(&self, cycles: u64) -> Vec<Duration> {
        let mut ends = vec![0; self.steps.len()];
        for span in self.timeline(0) {
            ends[span.step] = span.cycles.end.max(ends[span.step]);
        }
        let all = ends.iter().copied().fold(1, u64::max);
        let seconds = cycles as f64 / self.network.architecture.clock_hertz();
        let time = |last: &mut u64, end: u64| {
            let own = end.saturating_sub(std::mem::replace(last, end.max(*last)));
            Some(Duration::from_secs_f64(seconds * own as f64 / all as f64))
        };
        ends.into_iter().scan(0, time).collect()
    }
}
