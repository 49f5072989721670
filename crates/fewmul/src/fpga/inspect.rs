//! What a session can say about its programs on the accelerator.

use std::any::Any;

use fewmul_compiler::Segment;
use fewmul_fpga::{Difference, Fpga, Listing, Program, Usage, isa::Engine};
use serde::{Serialize, Serializer};
use strum::VariantNames;

use crate::{Error, Session, TensorView, stages::latest_path};

/// What the accelerator has done in one run, by its own counters. The CPU's steps are not in it.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Cycles {
    /// The length of the run. Of cores that run together, the slowest counts.
    pub cycles: u64,
    /// The useful multiply-adds, as the model defines them.
    pub macs: u64,
    /// The model's other multiply-adds, in layers that are left to the CPU.
    pub cpu_macs: u64,
    /// The multiply-adds that the arrays could do in a cycle.
    pub macs_per_cycle: usize,
    /// The fraction of the arrays' capacity that useful multiply-adds fill.
    pub utilisation: f64,
    /// The bytes that are read from DDR and written to it, instructions included.
    pub ddr_bytes: u64,
    /// The architecture's cap on that traffic.
    pub ddr_bytes_per_cycle: usize,
    /// Each engine, and the part of the cycles in which it had an instruction under way.
    #[serde(serialize_with = "as_map")]
    pub busy: Vec<(&'static str, f64)>,
    /// The clock that the architecture assumes.
    pub clock_hertz: f64,
    /// The cycles at that clock.
    pub seconds: f64,
}

fn as_map<S: Serializer>(pairs: &[(&str, f64)], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(pairs.iter().copied())
}

fn program(segment: &Segment) -> Option<&Program> {
    (&*segment.executable as &dyn Any).downcast_ref()
}

impl Session {
    /// Runs the model on the FPGA accelerator, and reads its counters.
    pub fn count_cycles(&self, inputs: &[(&str, TensorView)]) -> Result<Cycles, Error> {
        let fpga = (self.planner.device() as &dyn Any).downcast_ref();
        let Some(architecture) = fpga.map(Fpga::architecture) else {
            return Err(Error::Option("only fpga-sim, fpga-rtl and fpga count cycles".to_owned()));
        };
        let (mut usage, mut macs, mut cpu_macs) = (Usage::default(), 0, 0);
        self.run_segments(inputs, |segment, inputs| {
            let own: u64 = segment.steps.iter().map(|(_, step)| step.macs).sum();
            let Some(program) = program(segment) else {
                cpu_macs += own;
                return segment.executable.run(inputs, None);
            };
            macs += own;
            program.measure(inputs, &mut usage)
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
            busy: Engine::VARIANTS.iter().copied().zip(busy).collect(),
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
                listings.extend(program(segment).map(|program| program.listing(first)));
                first += segment.steps.len();
            }
        }
        listings
    }
}
