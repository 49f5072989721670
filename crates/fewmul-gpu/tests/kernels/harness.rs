//! Compares a device's results with the reference's.

use std::{
    env,
    sync::{Arc, LazyLock},
};

use fewmul_compiler::{Failure, Goal, Plan, StepReport, rewrite};
use fewmul_gpu::{
    Counts, Device, Emulator, Format, Gpu, Libraries, Overrides, Target, Vendor, toolchain::Cache,
};
use fewmul_ir::{Budget, Tensor, reference};
pub use fewmul_testing::*;
use proptest::prelude::*;

/// A target for each way of multiplying and copying, at both wave widths.
pub const TARGETS: [&str; 4] = ["sm_90", "sm_75", "gfx942", "gfx1100"];

/// The one device that the tests were told to run on, if any.
pub fn chosen() -> Option<&'static str> {
    static CHOSEN: LazyLock<Option<String>> = LazyLock::new(|| env::var("FEWMUL_TEST_DEVICE").ok());
    CHOSEN.as_deref()
}

/// With a chosen device, this program may be far from the folder that it was built in.
pub fn cache() -> Cache {
    match chosen() {
        Some(_) => Cache::of_user(),
        None => Cache::new(Some(concat!(env!("CARGO_TARGET_TMPDIR"), "/kernels").into())),
    }
}

/// The target to emulate, unless a device has been chosen.
pub fn one(target: &'static str) -> &'static str {
    chosen().unwrap_or(target)
}

pub fn emulated(target: &str) -> (Arc<Device>, Arc<Emulator>) {
    Device::emulated(Target::named(target).unwrap(), cache()).unwrap()
}

/// A real GPU such as `cuda:0`, or the emulator of a target such as `sm_90`.
pub fn open(name: &str) -> (Arc<Device>, Option<Arc<Emulator>>) {
    let Some((kind, ordinal)) = name.split_once(':') else {
        let (device, emulator) = emulated(name);
        return (device, Some(emulator));
    };
    let vendor =
        [Vendor::Nvidia, Vendor::Amd].into_iter().find(|own| own.device() == kind).unwrap();
    (Device::open(vendor, ordinal.parse().unwrap(), &Libraries::default()).unwrap(), None)
}

/// These targets, unless a device has been chosen.
pub fn chosen_or(targets: &[&'static str]) -> Vec<&'static str> {
    chosen().map_or_else(|| targets.to_vec(), |name| vec![name])
}

/// The formats of the chosen device, or else all.
pub fn formats() -> Vec<Format> {
    let all = || vec![Format::Fp32, Format::Tf32, Format::Fp16];
    chosen().map_or_else(all, |name| open(name).0.hardware.target.formats())
}

/// Runs `work`, with the emulator's counts. A real GPU has none.
pub fn counted(emulator: Option<Arc<Emulator>>, work: impl FnOnce()) -> Counts {
    emulator.iter().for_each(|own| _ = own.count(true));
    work();
    emulator.map(|own| own.count(false)).unwrap_or_default()
}

/// What a case runs on, besides its target.
#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub format: Format,
    pub overrides: Overrides,
}

impl From<Format> for Setup {
    fn from(format: Format) -> Self {
        Self { format, overrides: Overrides::default() }
    }
}

impl Setup {
    /// A target that lacks TF32 takes fp16, which has the same limits.
    pub fn gpu(self, device: Arc<Device>) -> Gpu {
        let is_there = device.hardware.target.formats().contains(&self.format);
        let format = if is_there { self.format } else { Format::Fp16 };
        Gpu::new(device, format, false).unwrap().with_overrides(self.overrides)
    }
}

pub fn setup() -> impl Strategy<Value = Setup> {
    let format = prop::sample::select(formats());
    (format, prop::option::weighted(0.8, 0..8usize), prop::bool::weighted(0.2)).prop_map(
        |(format, blocks, wide_indices)| Setup {
            format,
            overrides: Overrides { blocks, wide_indices, ..Overrides::default() },
        },
    )
}

/// A target of each wave width.
pub fn targets() -> impl Strategy<Value = Vec<&'static str>> {
    prop::sample::select(vec!["sm_90", "sm_90", "sm_75", "gfx1100"])
        .prop_map(|narrow| chosen_or(&[narrow, "gfx942"]))
}

pub fn plan(net: &Net, gpu: &Gpu, goal: Goal, budget: Budget) -> Result<Plan, Failure> {
    let graph =
        infer(&rewrite(&net.graph, &mut { Budget::UNLIMITED }).unwrap(), &net.inputs).unwrap();
    Plan::build(gpu, &graph, &goal, budget)
}

pub fn run(net: &Net, plan: &Plan) -> Result<Vec<Tensor>, Failure> {
    plan.run(&Vec::from_iter(net.inputs.iter().map(Tensor::view)))
}

pub fn assert_matches(net: &Net, found: &[Tensor], tolerance: f64) {
    let expected =
        reference::run(&net.graph, &Vec::from_iter(net.inputs.iter().map(Tensor::view))).unwrap();
    for (found, expected) in found.iter().zip(&expected) {
        let error = reference::relative_error(found.view(), expected.view());
        assert!(error <= tolerance, "error {error:e}\n{}", net.graph);
    }
}

/// Asserts that the whole graph runs on the GPU and is right, and tells how it ran.
pub fn check(
    net: &Net,
    target: &str,
    setup: impl Into<Setup>,
    preferred: Option<&str>,
) -> (Vec<StepReport>, Counts) {
    let (setup, (device, emulator)): (Setup, _) = (setup.into(), open(target));
    let gpu = setup.gpu(device);
    let plan = plan(
        net,
        &gpu,
        Goal { preferred: preferred.map(|name| name.parse().unwrap()), ..Goal::default() },
        Budget::UNLIMITED,
    )
    .unwrap();
    let steps = Vec::from_iter(plan.steps().cloned());
    assert!(steps.iter().all(|step| step.device == gpu.device.name), "{steps:?}");
    let compare = || assert_matches(net, &run(net, &plan).unwrap(), setup.format.tolerance());
    (steps, counted(emulator, compare))
}

pub fn has(steps: &[StepReport], algorithm: &str) -> bool {
    steps.iter().any(|step| step.algorithm == algorithm)
}
