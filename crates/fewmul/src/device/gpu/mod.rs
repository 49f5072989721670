//! GPUs as devices: NVIDIA's, AMD's, and the emulator.

pub mod gradients;

use std::sync::Arc;

use fewmul_compiler::Compiler;
use fewmul_cpu::OpenMp;
use fewmul_gpu::{
    Emulator, Format, Gpu, Hardware, Target, Vendor, self_test,
    toolchain::{Cache, Host},
};

use self::gradients::Gradients;
use super::{DeviceKind, DeviceReport, Devices, OpenDevice, SelfTest, Trial, cpu};
use crate::{
    Algorithm, Device, Error, Explanation, Options, Precision, environment, passes::Passes,
};

pub struct Kind;

impl DeviceKind for Kind {
    fn list(&self, options: &Options) -> Result<Vec<DeviceReport>, Error> {
        let kind = options.device.name();
        let Some((vendor, _)) = real_gpu(options.device) else {
            let target = emulated_target()?;
            Host::find()?;
            let description =
                format!("the kernels for {} on the host, to verify them", target.name);
            return Ok(vec![report(kind.to_owned(), description, &target)]);
        };
        let numbered = |(number, gpu): (usize, Result<Hardware, _>)| match gpu {
            Ok(gpu) => report(format!("{kind}:{number}"), describe(&gpu), &gpu.target),
            Err(error) => DeviceReport::new(format!("{kind}:{number}"), Err(Error::Device(error))),
        };
        let all = fewmul_gpu::Device::list(vendor, &options.libraries)?;
        Ok(all.into_iter().enumerate().map(numbered).collect())
    }

    fn open(&self, options: &Options) -> Result<Devices, Error> {
        let (format, (device, emulator)) = (format_of(options.precision)?, open(options)?);
        let gpu = Gpu::new(device, format, options.memory_limit.is_some())?;
        check_options(options)?;
        Ok(vec![Box::new(OpenGpu { gpu, emulator }), cpu::open(options)?])
    }

    fn train(&self, options: &Options, _: Option<OpenMp>) -> Result<Box<dyn Passes>, Error> {
        let format = format_of(options.precision)?;
        let gpu = Gpu::for_gradients(open(options)?.0, format)?;
        // An impossible number of threads is a mistake on any device.
        options.thread_count()?;
        Ok(Box::new(Gradients::new(gpu, options.memory_limit)))
    }

    fn self_test(&self, options: &Options, test: SelfTest) -> Result<(), Error> {
        let (gpu, _) = open(options)?;
        for precision in precisions(&gpu.hardware.target) {
            let cases = self_test::cases(&gpu.hardware.target, format_of(precision)?);
            for case in cases.into_iter().filter(|case| (test.is_wanted)(case.algorithm)) {
                let (error, tolerance) = (case.error(&gpu).map_err(Error::from), case.tolerance());
                if let Err(Error::Interrupted) = error {
                    return Err(Error::Interrupted);
                }
                let (algorithm, case) = (case.algorithm, case.description);
                (test.on_trial)(Trial { algorithm, case, precision, error, tolerance });
            }
        }
        Ok(())
    }
}

/// The vendor and the number of `device`, if it is a real GPU.
fn real_gpu(device: Device) -> Option<(Vendor, usize)> {
    match device {
        Device::Cuda(number) => Some((Vendor::Nvidia, number)),
        Device::Rocm(number) => Some((Vendor::Amd, number)),
        _ => None,
    }
}

/// The GPU that the emulator stands in for.
fn emulated_target() -> Result<Target, Error> {
    let problem = "there is no such GPU; name a target such as sm_75, sm_90, gfx942 or gfx1100";
    let named = environment::variable("FEWMUL_EMULATED_GPU", Target::named, problem)?;
    Ok(named.unwrap_or_else(|| Target::named("sm_90").expect("it is a target")))
}

/// Opens the options' GPU. If that is the emulator, it also gives the handle on its counters.
pub fn open(options: &Options) -> Result<(Arc<fewmul_gpu::Device>, Option<Arc<Emulator>>), Error> {
    if let Some((vendor, number)) = real_gpu(options.device) {
        return Ok((fewmul_gpu::Device::open(vendor, number, &options.libraries)?, None));
    } else if options.device != Device::GpuEmulator {
        return Err(Error::Option(format!("{} is no GPU", options.device)));
    }
    let (device, emulator) = fewmul_gpu::Device::emulated(emulated_target()?, Cache::of_user())?;
    Ok((device, Some(emulator)))
}

/// A forced algorithm that no layer could take would leave the user timing another.
fn check_options(options: &Options) -> Result<(), Error> {
    use Algorithm::*;
    let algorithm = options.algorithm.unwrap_or_default();
    let problem = match (algorithm, options.precision) {
        (WinogradF6, _) => "runs only on the cpu",
        (WinogradFused | WinogradF2Fused | WinogradF4Fused, Precision::Fp32) => {
            "needs the precision fp16 or tf32"
        }
        (
            WinogradF2Lanes | WinogradF2Shared | WinogradF2Private,
            Precision::Fp16 | Precision::Tf32,
        ) => "needs the precision fp32",
        _ => return Ok(()),
    };
    Err(Error::Option(format!("{algorithm} {problem}")))
}

pub fn format_of(precision: Precision) -> Result<Format, Error> {
    match precision {
        Precision::Fp32 => Ok(Format::Fp32),
        Precision::Tf32 => Ok(Format::Tf32),
        Precision::Fp16 => Ok(Format::Fp16),
        Precision::Int16 => Err(Error::Option(
            "int16 needs the cpu; a GPU computes in fp32, tf32 or fp16".to_owned(),
        )),
    }
}

/// The precisions that a GPU has.
fn precisions(target: &Target) -> impl Iterator<Item = Precision> {
    target.formats().into_iter().map(|format| match format {
        Format::Fp32 => Precision::Fp32,
        Format::Tf32 => Precision::Tf32,
        Format::Fp16 => Precision::Fp16,
    })
}

fn report(name: String, description: String, target: &Target) -> DeviceReport {
    DeviceReport {
        target: Some(target.name.clone()),
        precisions: precisions(target).map(Precision::name).collect(),
        ..DeviceReport::new(name, Ok(description))
    }
}

fn describe(gpu: &Hardware) -> String {
    let (name, target, count) = (&gpu.name, &gpu.target.name, gpu.multiprocessors);
    let gibibytes = gpu.memory_bytes as f64 / f64::from(1 << 30);
    let names = Vec::from_iter(precisions(&gpu.target).map(Precision::name));
    let precisions = match &names[..] {
        [others @ .., last] if !others.is_empty() => format!("{} and {last}", others.join(", ")),
        _ => names.concat(),
    };
    let code = if gpu.takes_ptx { ", through PTX since it is newer than the NVRTC" } else { "" };
    format!("{name}: {target}, {count} multiprocessors, {gibibytes:.0} GiB, {precisions}{code}")
}

pub struct OpenGpu {
    gpu: Gpu,
    /// What stands in for the GPU, if anything does.
    pub emulator: Option<Arc<Emulator>>,
}

impl OpenDevice for OpenGpu {
    fn compiler(&self) -> Option<&dyn Compiler> {
        Some(&self.gpu)
    }

    fn hardware(&self) -> Option<String> {
        Some(self.gpu.hardware())
    }

    fn describe(&self, explanation: &mut Explanation) {
        explanation.gpu = self.hardware();
    }

    /// The emulator's times say nothing about a GPU.
    fn can_tune(&self) -> bool {
        self.emulator.is_none()
    }
}
