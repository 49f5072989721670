//! The devices: their names, which of them this machine has, and whether their kernels are right.

use std::{env, fmt, str::FromStr, sync::Arc};

use fewmul_gpu::{Emulator, Hardware, Target, Vendor, toolchain::Cache};
use serde::Serialize;

use crate::{Error, Options, Precision, fpga, options::vector_level};

/// Where a model runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// Vector kernels on this machine's cores.
    #[default]
    Cpu,
    /// The slow interpreter with float64 sums, on the graph as the file has it.
    Reference,
    /// NVIDIA's GPU with this number.
    Cuda(usize),
    /// AMD's.
    Rocm(usize),
    /// The GPU's kernels on the host, with every access checked. It is for verifying them, and is slow.
    GpuEmulator,
    /// The FPGA accelerator's bit-exact, cycle-level simulator.
    FpgaSim,
    /// Its hardware description, under Verilator.
    FpgaRtl,
    /// The accelerator itself, on a board.
    Fpga,
}

impl Device {
    const KINDS: [Self; 8] = [
        Self::Cpu,
        Self::Reference,
        Self::Cuda(0),
        Self::Rocm(0),
        Self::GpuEmulator,
        Self::FpgaSim,
        Self::FpgaRtl,
        Self::Fpga,
    ];

    /// The names that [`FromStr`] accepts. `cuda` and `rocm` may have `:N` after them.
    pub const NAMES: &[&str] =
        &["cpu", "reference", "cuda", "rocm", Emulator::NAME, "fpga-sim", "fpga-rtl", "fpga"];

    /// The name that the command and the Python package use, without a GPU's number.
    pub fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Reference => "reference",
            Self::Cuda(_) => Vendor::Nvidia.device(),
            Self::Rocm(_) => Vendor::Amd.device(),
            Self::GpuEmulator => Emulator::NAME,
            Self::FpgaSim => "fpga-sim",
            Self::FpgaRtl => "fpga-rtl",
            Self::Fpga => "fpga",
        }
    }

    /// Whether it is the FPGA accelerator, in any of its forms.
    pub fn is_fpga(self) -> bool {
        matches!(self, Self::FpgaSim | Self::FpgaRtl | Self::Fpga)
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let device = match text.split_once(':') {
            None => Self::KINDS.into_iter().find(|kind| kind.name() == text),
            Some(("cuda", number)) => number.parse().ok().map(Self::Cuda),
            Some(("rocm", number)) => number.parse().ok().map(Self::Rocm),
            Some(_) => None,
        };
        let choices = "cpu, reference, cuda[:N], rocm[:N], gpu-emulator, fpga-sim, fpga-rtl, fpga";
        device
            .ok_or_else(|| Error::Option(format!("unknown device '{text}'; choose from {choices}")))
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Cuda(number @ 1..) | Self::Rocm(number @ 1..) => {
                write!(f, "{}:{number}", self.name())
            }
            _ => f.write_str(self.name()),
        }
    }
}

/// A GPU that is open, and the emulator if it is that.
pub(crate) type Opened = (Arc<fewmul_gpu::Device>, Option<Arc<Emulator>>);

/// `None` unless the options' device is a GPU.
pub(crate) fn open_gpu(options: &Options) -> Result<Option<Opened>, Error> {
    let real = |vendor, number| fewmul_gpu::Device::open(vendor, number, &options.libraries);
    Ok(Some(match options.device {
        Device::Cuda(number) => (real(Vendor::Nvidia, number)?, None),
        Device::Rocm(number) => (real(Vendor::Amd, number)?, None),
        Device::GpuEmulator => {
            let (device, emulator) =
                fewmul_gpu::Device::emulated(emulated_target()?, Cache::of_user())?;
            (device, Some(emulator))
        }
        _ => return Ok(None),
    }))
}

fn emulated_target() -> Result<Target, Error> {
    const VARIABLE: &str = "FEWMUL_EMULATED_GPU";
    let name = env::var_os(VARIABLE).filter(|name| !name.is_empty()).unwrap_or("sm_90".into());
    name.to_str().and_then(Target::named).ok_or_else(|| {
        Error::Option(format!(
            "{VARIABLE} is '{}'; name a target such as sm_75, sm_90, gfx942 or gfx1100",
            name.display()
        ))
    })
}

/// A device, or a kind of GPU that this machine cannot use.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DeviceReport {
    /// What to ask for it by.
    pub name: String,
    /// Whether models can run on it.
    pub available: bool,
    /// What it is, or else what is missing.
    pub description: String,
}

fn describe(gpu: &Hardware) -> String {
    let (name, target, gibibytes) =
        (&gpu.name, &gpu.target.name, gpu.memory_bytes as f64 / f64::from(1 << 30));
    let precisions = if gpu.target.matrix.is_some() { "fp32 and fp16" } else { "fp32" };
    format!(
        "{name}: {target}, {} multiprocessors, {gibibytes:.0} GiB, {precisions}",
        gpu.multiprocessors
    )
}

/// Lists the devices of one kind, whatever number it has. That takes no memory on a GPU.
pub fn devices_like(kind: Device, options: &Options) -> Vec<DeviceReport> {
    let report = |name, outcome: Result<String, Error>| DeviceReport {
        name,
        available: outcome.is_ok(),
        description: outcome.unwrap_or_else(|problem| problem.to_string()),
    };
    let only = |outcome| vec![report(kind.name().to_owned(), outcome)];
    let gpus = |vendor| match fewmul_gpu::Device::list(vendor, &options.libraries) {
        Err(problem) => only(Err(problem.into())),
        Ok(all) => {
            let numbered = |(number, gpu): (usize, Result<Hardware, _>)| {
                report(
                    format!("{}:{number}", kind.name()),
                    gpu.map(|gpu| describe(&gpu)).map_err(Error::Device),
                )
            };
            all.into_iter().enumerate().map(numbered).collect()
        }
    };
    match kind {
        Device::Cpu => only(vector_level().and_then(|level| {
            Ok(format!("{}, {} threads", level.name(), options.thread_count()?))
        })),
        Device::Reference => only(Ok("the interpreter with float64 sums".to_owned())),
        Device::Cuda(_) => gpus(Vendor::Nvidia),
        Device::Rocm(_) => gpus(Vendor::Amd),
        Device::GpuEmulator => only(emulated_target().and_then(|target| {
            fewmul_gpu::toolchain::Host::find()?;
            Ok(format!("the kernels for {} on the host, to verify them", target.name))
        })),
        Device::FpgaSim | Device::FpgaRtl | Device::Fpga => only(fpga::describe(kind, options)),
    }
}

/// Lists every device.
pub fn devices(options: &Options) -> Vec<DeviceReport> {
    Device::KINDS.into_iter().flat_map(|kind| devices_like(kind, options)).collect()
}

/// How one case of a [`self_test`] went.
#[derive(Debug)]
#[non_exhaustive]
pub struct Trial {
    /// The kernels that it tries.
    pub algorithm: &'static str,
    /// What sets it apart from their other cases.
    pub case: String,
    /// What it computes in. The accelerator has only integers, and leaves this at its default.
    pub precision: Precision,
    /// The relative L2 error against the reference, or why there is none.
    pub error: Result<f64, Error>,
    /// The most that the error may be.
    pub tolerance: f64,
}

impl Trial {
    /// Whether the error is within the tolerance.
    pub fn passed(&self) -> bool {
        self.error.as_ref().is_ok_and(|&error| error <= self.tolerance)
    }
}

/// Runs all the kernels of the options' device on small cases, in each precision that it has, and
/// tells `on_trial` how each compares with the reference.
pub fn self_test(options: &Options, mut on_trial: impl FnMut(Trial)) -> Result<(), Error> {
    if options.device == Device::Reference {
        return Err(Error::Option(
            "the reference is what the others are tested against".to_owned(),
        ));
    }
    if let Some(accelerator) = fpga::open(options)? {
        return fpga::self_test(&accelerator, on_trial);
    }
    let Some((gpu, _)) = open_gpu(options)? else {
        for level in fewmul_cpu::Level::available() {
            for (algorithm, error) in level.errors() {
                let (case, error) = (level.name().to_owned(), error.map_err(Error::from));
                on_trial(Trial {
                    algorithm,
                    case,
                    precision: Precision::Fp32,
                    error,
                    tolerance: crate::LAYER_TOLERANCE,
                });
            }
        }
        return Ok(());
    };
    let half = gpu.hardware.target.matrix.map(|_| Precision::Fp16);
    for precision in [Precision::Fp32].into_iter().chain(half) {
        for case in fewmul_gpu::self_test::cases(&gpu.hardware.target, precision.format()) {
            match case.error(&gpu).map_err(Error::from) {
                Err(Error::Interrupted) => return Err(Error::Interrupted),
                error => on_trial(Trial {
                    tolerance: case.tolerance(),
                    algorithm: case.algorithm,
                    case: case.description,
                    precision,
                    error,
                }),
            }
        }
    }
    Ok(())
}
