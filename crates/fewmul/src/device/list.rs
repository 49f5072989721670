//! Which devices this machine has.

use fewmul_gpu::{Hardware, Vendor};
use serde::Serialize;

use crate::{
    Device, Error, Options,
    environment::{emulated_target, vector_level},
    fpga,
};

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
