use std::{any::Any, ops::Range};

use fewmul_compiler::Segment;
use fewmul_fpga::{Difference, Program, Usage, isa::Engine};
use serde::{Serialize, Serializer};

use crate::{Error, Session, TensorView, stages::latest_path};

/// What the accelerator has done in one run, by its own counters. The CPU's steps are not in it.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Cycles {
    /// Of cores that run together, the slowest counts.
    pub cycles: u64,
    /// The useful multiply-adds, as the model defines them.
    pub macs: u64,
    /// The model's other ones, in layers that are left to the CPU.
    pub cpu_macs: u64,
    /// Those that the arrays could do in a cycle.
    pub macs_per_cycle: usize,
    /// The part of that which is used.
    pub utilisation: f64,
    /// Read and written, instructions included.
    pub ddr_bytes: u64,
    /// The architecture's cap on them.
    pub ddr_bytes_per_cycle: usize,
    /// Each engine, and the part of the cycles in which it had an instruction under way.
    #[serde(serialize_with = "as_map")]
    pub busy: Vec<(&'static str, f64)>,
    /// The architecture's assumption.
    pub clock_hertz: f64,
    /// The cycles at that clock.
    pub seconds: f64,
}

fn as_map<S: Serializer>(pairs: &[(&str, f64)], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(pairs.iter().copied())
}

/// When an instruction is under way.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Span {
    /// The engine that executes it.
    pub engine: &'static str,
    /// The position of its step in the [explanation](Session::explain).
    pub step: usize,
    /// From the program's start.
    pub cycles: Range<u64>,
}

/// One of a plan's programs. A step on the CPU parts it from the next.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Listing {
    /// Its text, for [`assemble`](super::assemble).
    pub assembly: String,
    /// Its instructions in the simulator, for one image on a core that has the DDR to itself.
    pub timeline: Vec<Span>,
    /// The cycles that this would take if useful multiply-adds filled the array in each.
    pub full_cycles: f64,
}

fn program(segment: &Segment) -> Option<&Program> {
    (&*segment.executable as &dyn Any).downcast_ref()
}

impl Session {
    /// Runs the model on the FPGA accelerator, and reads its counters.
    pub fn count_cycles(&self, inputs: &[(&str, TensorView)]) -> Result<Cycles, Error> {
        let Some(architecture) = self.planner.fpga.as_ref().map(|fpga| fpga.architecture()) else {
            return Err(Error::Option("only fpga-sim, fpga-rtl and fpga count cycles".to_owned()));
        };
        let (mut usage, mut macs, mut cpu_macs) = (Usage::default(), 0, 0);
        self.run_segments(inputs, |segment, inputs| match program(segment) {
            Some(program) => {
                program.measure(inputs, &mut usage).inspect(|_| macs += program.macs())
            }
            None => {
                cpu_macs += segment.steps.iter().map(|(_, step)| step.macs).sum::<u64>();
                segment.executable.run(inputs, None)
            }
        })?;
        let share =
            |count: u64, most: usize| count as f64 / (usage.cycles.max(1) * most as u64) as f64;
        let busy = usage.busy.map(|cycles| share(cycles, architecture.cores()));
        Ok(Cycles {
            cycles: usage.cycles,
            macs,
            cpu_macs,
            macs_per_cycle: architecture.macs_per_cycle(),
            utilisation: share(macs, architecture.macs_per_cycle()),
            ddr_bytes: usage.bytes_read + usage.bytes_written,
            ddr_bytes_per_cycle: architecture.ddr_bytes_per_cycle(),
            busy: Engine::NAMES.iter().copied().zip(busy).collect(),
            clock_hertz: architecture.clock_hertz(),
            seconds: usage.cycles as f64 / architecture.clock_hertz(),
        })
    }

    /// Runs the model, and compares each layer on the FPGA accelerator with the integer reference, also
    /// inside fused steps.
    pub fn first_difference(
        &self,
        inputs: &[(&str, TensorView)],
    ) -> Result<Option<Difference>, Error> {
        let mut first = None;
        self.run_segments(inputs, |segment, inputs| {
            let outputs = segment.executable.run(inputs, None)?;
            if let (Some(program), None) = (program(segment), &first) {
                first = program.first_difference(inputs, &outputs)?;
            }
            Ok(outputs)
        })?;
        Ok(first)
    }

    /// The accelerator's programs in the plan that was last run or [prepared](Self::prepare).
    pub fn listings(&self) -> Vec<Listing> {
        let (mut listings, mut first) = (Vec::new(), 0);
        let stages = self.latest_stages();
        for entry in latest_path(&stages).into_iter().filter_map(|cache| cache.latest()) {
            for segment in entry.plan.segments.parts() {
                let span = |own: fewmul_fpga::Span| Span {
                    engine: own.engine.name(),
                    step: first + own.step,
                    cycles: own.cycles,
                };
                listings.extend(program(segment).map(|program| Listing {
                    assembly: program.assembly(),
                    full_cycles: program.full_cycles(),
                    timeline: program.timeline().into_iter().map(span).collect(),
                }));
                first += segment.steps.len();
            }
        }
        listings
    }
}
