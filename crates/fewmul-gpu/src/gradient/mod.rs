//! The gradient of a convolution's filter, by WinRS.

mod part;
mod plan;
mod waves;

use std::{
    mem,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use fewmul_compiler::{AlgorithmId, DeviceError, Failure, Family, geometry::Geometry, view::View};
use fewmul_ir::{Budget, f16};

use crate::{
    Device, Format, Gpu, Outcome,
    driver::{Address, Stream},
    program::Program,
};

/// A feature map `[N, C, ...]`. Its view's buffer does not matter.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Operand {
    /// Where its elements lie, from the start of its memory.
    pub view: View,
    /// The type of its elements.
    pub format: Format,
}

impl Operand {
    /// Memory for [`Gradient::run`] that holds `values` in its format. Two halves share a float's place.
    pub fn stored(&self, values: &[f32]) -> Vec<f32> {
        if self.format != Format::Fp16 {
            return values.to_vec();
        }
        let pair = |pair: &[f32]| {
            let halves = pair.iter().rev().map(|&value| u32::from(f16::from_f32(value).to_bits()));
            f32::from_bits(halves.fold(0, |bits, half| bits << 16 | half))
        };
        values.chunks(2).map(pair).collect()
    }
}

/// A gradient of tensors that suit each other, none of which is empty.
#[derive(Clone, Debug)]
pub struct Request {
    /// The convolution.
    pub layer: Geometry,
    /// Its input, and its output's gradient.
    pub operands: [Operand; 2],
    /// `[K, C / groups, ...]` in fp32, in any order but without gaps.
    pub result: View,
    /// Whether it may use Winograd.
    pub may_transform: bool,
}

/// What a gradient does, and the memory that it takes.
#[derive(Clone, Debug)]
pub struct Report {
    /// Such as `winograd-f(3,6)+f(3,2)`: the taps and the outputs of each kernel's units.
    pub algorithm: String,
    /// The thread blocks of the kernel with the most work.
    pub blocks: usize,
    /// How many of those a multiprocessor runs at once.
    pub resident: usize,
    /// The parts that the sum is cut into.
    pub segments: usize,
    /// Whether a kernel slides down the image, so that the vertical taps share the input's transform.
    pub slides: bool,
    /// A bucket for each segment but the first.
    pub workspace_bytes: usize,
}

impl Gpu {
    /// A use of `device` for gradients. Theirs are often small enough to be subnormal in fp16, so a
    /// device that would take those for zeros multiplies in fp32.
    pub fn for_gradients(device: Arc<Device>, format: Format) -> Outcome<Self> {
        let flushes = format == Format::Fp16 && device.hardware.target.flushes_subnormals();
        Self::new(device, if flushes { Format::Fp32 } else { format }, false)
    }
}

impl Request {
    /// What the gradient would do on `gpu`. This compiles nothing.
    pub fn report(&self, gpu: &Gpu) -> Report {
        plan::plan(gpu, self).1
    }
}

/// A gradient that is ready to run.
pub struct Gradient {
    device: Arc<Device>,
    program: Arc<Program>,
    is_kept: AtomicBool,
    /// What it does.
    pub report: Report,
}

impl Gradient {
    /// Compiles its kernels.
    pub fn new(gpu: &Gpu, request: &Request) -> Result<Self, Failure> {
        let (lowered, report) = plan::plan(gpu, request);
        let algorithms = [Family::Winrs.into(), AlgorithmId::variant(Family::Winrs, "direct")];
        (gpu.check_first_use)(&gpu.device, gpu.format, &algorithms)?;
        let program = Arc::new(Program::new(gpu, lowered, &mut { Budget::UNLIMITED })?);
        Ok(Self { device: Arc::clone(&gpu.device), program, is_kept: false.into(), report })
    }

    /// Runs it on the host's memory: that of each operand from its start, and the result's.
    pub fn run(&self, operands: [&[f32]; 2], result: &mut [f32]) -> Outcome<()> {
        let operands = operands.map(bytemuck::cast_slice::<f32, u8>);
        let (device, result) = (&self.device, bytemuck::cast_slice_mut::<f32, u8>(result));
        device.take_late_failure()?;
        let sizes =
            [operands[0].len(), operands[1].len(), result.len(), self.report.workspace_bytes];
        if !self.program.fits_in(&sizes) {
            let problem = "an operand or the result is smaller than the gradient was compiled for";
            return Err(DeviceError::Failed(problem.to_owned()));
        }
        let memory =
            sizes.into_iter().map(|bytes| device.allocate(bytes)).collect::<Outcome<Vec<_>>>()?;
        for (own, bytes) in memory.iter().zip(operands) {
            device.driver()?.upload(own.address, bytes)?;
        }
        self.program.launch_on(&Vec::from_iter(memory.iter().map(|own| own.address)), None)?;
        device.driver()?.download(memory[2].address, result)
    }

    /// Starts it on the caller's stream and memory: the two operands, the result and the workspace.
    ///
    /// # Safety
    /// The addresses are the device's, or the host's for the emulator. They have the sizes that the request
    /// and the report give, and the stream orders this with all their other uses.
    #[allow(unsafe_code)]
    pub unsafe fn launch(&self, memory: [Address; 4], stream: Stream) -> Outcome<()> {
        // Nothing here learns when that stream is done with the kernels, so they stay loaded.
        if !self.is_kept.swap(true, Relaxed) {
            mem::forget(Arc::clone(&self.program));
        }
        self.device.take_late_failure()?;
        self.program.launch_on(&memory, Some(stream))
    }
}
