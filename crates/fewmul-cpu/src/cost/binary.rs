//! Prices the layers that read or write bits.

use fewmul_compiler::Candidate;
use fewmul_ir::ops::Threshold;

use super::{CYCLE, direct};
use crate::{
    Cpu,
    backend::Choice,
    binary::{BitChoice, BitMatch},
    geometry::Geometry,
    kernels::{
        binary::{BitPlan, WORD, counting_lanes, spread},
        planar::PlanarPlan,
    },
    weights::Form,
};

/// The plan for a geometry, and the cycles that one thread would take.
pub fn plan(cpu: &Cpu, geometry: Geometry) -> (BitPlan, f64) {
    // One word, for a vector of filters.
    const STEP_CYCLES: f64 = 1.3;
    let steps = (geometry.taps() * geometry.channels.div_ceil(WORD)) as f64;
    let vectors = geometry.filters.div_ceil(counting_lanes(cpu.level())) as f64;
    let gathering = 2.0 * (geometry.taps() / geometry.axes[2].kernel) as f64 + steps / 8.0;
    let cycles =
        geometry.output_pixels() as f64 * (vectors * (steps * STEP_CYCLES + 2.0) + gathering);
    (BitPlan::new(geometry, spread(cpu.level()), cpu.machine.threads, cycles), cycles)
}

/// The candidate for a layer on bits.
pub fn layer(cpu: &Cpu, found: BitMatch) -> Candidate<Choice> {
    let (machine, geometry) = (&cpu.machine, found.geometry);
    let (plan, cycles) = plan(cpu, geometry);
    let (tasks, outputs) =
        (plan.split.groups * plan.split.parts, geometry.output_pixels() * geometry.filters);
    let stages = (found.followers.len() * outputs / machine.registers.lanes) as f64;
    Candidate {
        algorithm: "binary".to_owned(),
        schedule: String::new(),
        tasks,
        multiplications: 0,
        seconds: machine.join() + (cycles + 0.5 * stages) * CYCLE * machine.busiest_share(tasks),
        workspace_bytes: plan.scratch() * machine.threads * size_of::<f32>(),
        weight_bytes: Form::Signs { spread: plan.spread }
            .size(&geometry, machine.panels(&geometry))
            * size_of::<f32>(),
        choice: Choice::Bits(BitChoice::Layer(Box::new(found))),
    }
}

/// The candidate for a float layer on a picture, with the threshold after it.
pub fn picture(cpu: &Cpu, found: (Geometry, Threshold)) -> Candidate<Choice> {
    let (machine, geometry) = (&cpu.machine, found.0);
    let panels = machine.panels(&geometry);
    // Comparing the sums takes about as long as storing them would.
    let (split, seconds) = direct::planar(machine, &geometry, panels, None);
    let products =
        geometry.output_pixels() * geometry.filters * geometry.channels * geometry.taps();
    Candidate {
        algorithm: "direct-threshold".to_owned(),
        schedule: String::new(),
        tasks: split.groups,
        multiplications: products as u64,
        seconds,
        workspace_bytes: PlanarPlan::new(geometry, None).scratch_for_bits()
            * machine.threads
            * size_of::<f32>(),
        weight_bytes: Form::Direct.size(&geometry, panels) * size_of::<f32>(),
        choice: Choice::Bits(BitChoice::Picture(Box::new(found))),
    }
}
