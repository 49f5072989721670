//! Every device behind one interface.
//!
//! Each kind of device has a module here, with all that this crate knows of it. To add a kind, write its
//! module, and give it a variant of [`Device`] and a line in [`kind_of`].

mod cpu;
#[cfg(feature = "fpga")]
mod fpga;
#[cfg(feature = "gpu")]
pub mod gpu;
mod reference;
mod report;

use std::{any::Any, path::Path};

use fewmul_compiler::{Compiler, DeviceError, Failure, Goal, Peak, Plan};
use fewmul_cpu::OpenMp;
use fewmul_ir::{Budget, Graph, TypedGraph};
use strum::IntoEnumIterator;

pub use self::report::{DeviceReport, Trial};
use crate::{Device, Error, Explanation, Options, passes::Passes};

/// The module for `device`, or an error if this build has left it out.
pub fn kind_of(device: Device) -> Result<&'static dyn DeviceKind, Error> {
    Ok(match device {
        Device::Cpu => &cpu::Kind,
        Device::Reference => &reference::Kind,
        #[cfg(feature = "gpu")]
        Device::Cuda(_) | Device::Rocm(_) | Device::GpuEmulator => &gpu::Kind,
        #[cfg(feature = "fpga")]
        Device::FpgaSim | Device::FpgaRtl | Device::Fpga => &fpga::Kind,
        #[allow(unreachable_patterns, reason = "only a build that lacks a feature gets here")]
        _ => {
            let (name, feature) = (device.name(), if device.is_fpga() { "fpga" } else { "gpu" });
            let problem = format!("{name} needs fewmul's Cargo feature `{feature}`, which is off");
            return Err(DeviceError::Unavailable(problem).into());
        }
    })
}

/// The devices of a session, in the order in which they are asked to take a node. The first is the one
/// that the user chose. What they all decline runs on the reference interpreter.
pub type Devices = Vec<Box<dyn OpenDevice>>;

/// A kind of device, before any is opened. `options.device` is always one of this kind.
pub trait DeviceKind {
    /// Describes each device like the options' own, whatever its number, or says why there is none.
    fn list(&self, options: &Options) -> Result<Vec<DeviceReport>, Error>;

    /// Checks that the options suit the device, and opens it and those that run what it declines.
    fn open(&self, options: &Options) -> Result<Devices, Error>;

    /// Opens the device for the passes of training. The CPU takes OpenMP's threads, if they are given.
    fn train(&self, options: &Options, _: Option<OpenMp>) -> Result<Box<dyn Passes>, Error> {
        Err(Error::Option(format!("the {} device does not train", options.device)))
    }

    /// Compares the device's kernels with the reference.
    fn self_test(&self, options: &Options, test: SelfTest) -> Result<(), Error>;
}

/// A device that a session has opened.
pub trait OpenDevice: Any + Send + Sync {
    /// Its back end, if that decides on each node by itself. Only such a device can be a fallback.
    fn compiler(&self) -> Option<&dyn Compiler> {
        None
    }

    /// Plans a graph for a session whose first device this is.
    fn plan(&self, request: PlanRequest) -> Result<Plan, Failure> {
        Plan::build_on(request.compilers, request.graph, request.goal, request.budget)
    }

    /// All that its costs assume, so that saved choices apply where this is the same. It is `None` if
    /// the device makes no choices.
    fn hardware(&self) -> Option<String>;

    /// Fills in the fields that are about this device.
    fn describe(&self, explanation: &mut Explanation);

    /// Whether timing its candidates would tell more than their estimates do. The reference has no costs,
    /// and the accelerator's are counted in cycles.
    fn can_tune(&self) -> bool {
        false
    }

    /// Whether it runs the rewritten graph, rather than the graph as the file has it.
    fn wants_rewrites(&self) -> bool {
        true
    }

    /// Fails if a model as a whole does not suit the device. `_file` is for the message.
    fn check_model(&self, _graph: &Graph, _file: Option<&Path>) -> Result<(), Error> {
        Ok(())
    }

    /// Measures the most that it can do, if it has such figures.
    fn measure_peak(&self) -> Result<Option<Peak>, Failure> {
        Ok(None)
    }
}

/// What to plan, and within which limits.
pub struct PlanRequest<'a> {
    pub graph: &'a TypedGraph,
    /// The [compiler](OpenDevice::compiler) of each of the session's devices that has one, in order.
    pub compilers: &'a [&'a dyn Compiler],
    pub goal: &'a Goal<'a>,
    pub budget: Budget,
}

/// Which algorithms a self-test tries, and who hears the results.
pub struct SelfTest<'a> {
    is_wanted: &'a mut dyn FnMut(&'static str) -> bool,
    on_trial: &'a mut dyn FnMut(Trial),
}

/// Fails on an option that is meant for another kind of device, which would ignore it in silence.
fn check_unused(_options: &Options) -> Result<(), Error> {
    #[cfg(feature = "fpga")]
    fpga::check_architecture_is_used(_options)?;
    Ok(())
}

/// Opens the devices of a session.
pub fn open(options: &Options) -> Result<Devices, Error> {
    let devices = kind_of(options.device)?.open(options)?;
    check_unused(options).map(|()| devices)
}

/// Lists the devices of one kind, whatever number it has. That takes no memory on a GPU.
pub fn devices_like(kind: Device, options: &Options) -> Vec<DeviceReport> {
    let reports = kind_of(kind).and_then(|own| own.list(&options.clone().device(kind)));
    reports.unwrap_or_else(|problem| vec![DeviceReport::new(kind.name(), Err(problem))])
}

/// Lists every device.
pub fn devices(options: &Options) -> Vec<DeviceReport> {
    Device::iter().flat_map(|kind| devices_like(kind, options)).collect()
}

/// Runs all the kernels of the options' device on small cases, in each precision that it has, and
/// tells `on_trial` how each compares with the reference.
pub fn self_test(options: &Options, on_trial: impl FnMut(Trial)) -> Result<(), Error> {
    self_test_where(options, |_| true, on_trial)
}

/// Runs a [`self_test`] of only the cases whose algorithm `is_wanted`.
pub fn self_test_where(
    options: &Options,
    mut is_wanted: impl FnMut(&'static str) -> bool,
    mut on_trial: impl FnMut(Trial),
) -> Result<(), Error> {
    check_unused(options)?;
    let test = SelfTest { is_wanted: &mut is_wanted, on_trial: &mut on_trial };
    kind_of(options.device)?.self_test(options, test)
}
