//! A program's text, and when its instructions run.

use std::{ops::Range, time::Duration};

use super::Program;
use crate::{
    compiler::Linked,
    isa::{Engine, Instruction},
    simulator::timeline,
};

/// When an instruction is under way, by the simulator.
#[derive(Clone, Debug)]
pub struct Span {
    /// The engine that executes it.
    pub engine: Engine,
    /// The step that it is for.
    pub step: usize,
    /// From the program's start.
    pub cycles: Range<u64>,
}

impl Program {
    /// Its instructions in the simulator, for one image on a core that has the DDR to itself.
    pub fn timeline(&self) -> Vec<Span> {
        let Linked { instructions, origins, .. } = &self.linked;
        let span = |(instruction, cycles): (usize, Range<u64>)| {
            let engine = instructions[instruction].operation.engine()?;
            Some(Span { engine, step: origins[instruction - 1].step, cycles })
        };
        timeline(&self.network.architecture, instructions)
            .into_iter()
            .enumerate()
            .filter_map(span)
            .collect()
    }

    /// Its text. Each instruction has its position and the tensor that it works on as a comment.
    pub fn assembly(&self) -> String {
        let line = |(index, instruction): (usize, &Instruction)| {
            let origin = index.checked_sub(1).and_then(|at| self.linked.origins.get(at));
            let name = origin.map_or("", |origin| self.graph[origin.node].label());
            format!("{}\n", format!("{instruction} ; {index} {}", name.escape_debug()).trim_end())
        };
        self.linked.instructions.iter().enumerate().map(line).collect()
    }

    /// Each step's part of a run's `cycles`. Steps overlap, so each has the time from the end of the last.
    pub(super) fn step_times(&self, cycles: u64) -> Vec<Duration> {
        let mut ends = vec![0; self.steps.len()];
        self.timeline()
            .iter()
            .for_each(|span| ends[span.step] = span.cycles.end.max(ends[span.step]));
        let all = ends.iter().copied().fold(1, u64::max);
        let seconds = cycles as f64 / self.network.architecture.clock_hertz();
        let time = |last: &mut u64, end: u64| {
            let own = end.saturating_sub(std::mem::replace(last, end.max(*last)));
            Some(Duration::from_secs_f64(seconds * own as f64 / all as f64))
        };
        ends.into_iter().scan(0, time).collect()
    }
}
