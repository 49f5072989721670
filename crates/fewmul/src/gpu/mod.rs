//! The part of the API that only a GPU has.

pub mod in_place;
pub mod located;
pub mod measure;
pub mod tensor;

use std::{any::Any, path::PathBuf};

use fewmul_compiler::StepEvent;
use fewmul_gpu::{Counts as KernelCounts, Libraries};

use crate::{Error, Options, Session, StepReport, Tensor, TensorView, device::gpu::OpenGpu};

impl Options {
    /// Sets folders of installed Python packages, where wheels may have put NVRTC or HIP.
    #[doc(hidden)]
    pub fn site_packages(self, site_packages: Vec<PathBuf>) -> Self {
        Self { libraries: Libraries { site_packages }, ..self }
    }
}

impl Session {
    /// Runs the model on the GPU emulator, and tells `on_step` what each step's kernels did. Runs of
    /// other threads at the same time would be counted too.
    pub fn count_kernels(
        &self,
        inputs: &[(&str, TensorView)],
        mut on_step: impl FnMut(&StepReport, KernelCounts),
    ) -> Result<Vec<Tensor>, Error> {
        let gpu = (self.planner.device() as &dyn Any).downcast_ref();
        let Some(OpenGpu { emulator: Some(emulator), .. }) = gpu else {
            return Err(Error::Option("only the gpu-emulator counts what kernels do".to_owned()));
        };
        self.run_segments(inputs, |segment, inputs| {
            emulator.count(true);
            let mut observer =
                |event: StepEvent| on_step(&segment.steps[event.index].1, emulator.count(true));
            let outputs = segment.executable.run(inputs, Some(&mut observer));
            emulator.count(false);
            outputs
        })
    }
}
