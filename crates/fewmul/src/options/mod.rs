//! The settings of a session. Each kind of device checks those that concern it when it is opened.

mod device;
mod named;

use std::{fmt, num::NonZero, sync::Arc, thread};

use fewmul_compiler::Progress;
use fewmul_ir::Budget;

pub use self::{
    device::Device,
    named::{Algorithm, Fusion, Precision},
};
use crate::{Error, environment};

/// More threads than any machine has cores. A larger request is a mistake.
const MAX_THREADS: usize = 1024;

/// Hears how tuning goes.
#[derive(Clone)]
pub(crate) struct Listener(pub Arc<dyn Fn(Progress) + Send + Sync>);

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Listener")
    }
}

/// How a caller names the free axes of a model's inputs.
#[derive(Clone, Debug)]
pub(crate) enum FreeAxis {
    Name(String),
    Denotation(String),
}

/// How a [`Session`](crate::Session) compiles and runs its model.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub(crate) device: Device,
    pub(crate) precision: Precision,
    #[cfg(feature = "gpu")]
    pub(crate) libraries: fewmul_gpu::Libraries,
    #[cfg(feature = "fpga")]
    pub(crate) architecture: Option<fewmul_fpga::Architecture>,
    pub(crate) algorithm: Option<Algorithm>,
    pub(crate) fusion: Option<Fusion>,
    pub(crate) tunes: bool,
    pub(crate) listener: Option<Listener>,
    pub(crate) threads: usize,
    pub(crate) memory_limit: Option<usize>,
    pub(crate) seed: Option<u64>,
    pub(crate) sizes: Vec<(FreeAxis, usize)>,
}

impl Options {
    /// Sets the device. The default is the CPU.
    pub fn device(self, device: Device) -> Self {
        Self { device, ..self }
    }

    /// Sets the number of threads, the caller's included. The default, 0, is one for each core that
    /// the process may use.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads, ..self }
    }

    /// Sets the convolution algorithm. The default is a compiled file's own, or else [`Algorithm::Auto`].
    pub fn algorithm(self, algorithm: Algorithm) -> Self {
        Self { algorithm: Some(algorithm), ..self }
    }

    /// Sets how nodes are grouped into steps. The default is a compiled file's own, or else the search.
    pub fn fusion(self, fusion: Fusion) -> Self {
        Self { fusion: Some(fusion), ..self }
    }

    /// Sets whether the promising candidates are timed, rather than left to the cost model. That
    /// takes seconds for each of the first four sets of input shapes; later ones are not tuned.
    /// A compiled file's tuned choices are followed either way, and not timed again.
    pub fn tune(self, tunes: bool) -> Self {
        Self { tunes, ..self }
    }

    /// Sets a function that is told how tuning goes, on the thread that is planning.
    pub fn on_progress(self, listener: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self { listener: Some(Listener(Arc::new(listener))), ..self }
    }

    /// Sets the precision. The default is fp32. The CPU also has int16, and GPUs may have fp16 and tf32.
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// Sets the most bytes for a model's weights, in all their forms, and the tensors of one run. The
    /// search gives up speed to stay within it, and a job that cannot is refused before it takes the
    /// memory. The default is the memory of the machine, or of the container. On a GPU it bounds the
    /// device's memory too, where the default is what is free.
    pub fn memory_limit(self, bytes: usize) -> Self {
        Self { memory_limit: Some(bytes), ..self }
    }

    /// Makes the random operators repeatable that have no seed in the model. By default they draw other
    /// numbers in each session.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Fixes the free axes of this name, in the model's inputs and outputs, to `size`.
    pub fn fix_size(mut self, name: &str, size: usize) -> Self {
        self.sizes.push((FreeAxis::Name(name.to_owned()), size));
        self
    }

    /// Fixes the inputs' axes that an ONNX file marks with this denotation, such as `DATA_BATCH`, to `size`.
    pub fn fix_size_by_denotation(mut self, denotation: &str, size: usize) -> Self {
        self.sizes.push((FreeAxis::Denotation(denotation.to_owned()), size));
        self
    }

    pub(crate) fn budget(&self) -> Budget {
        Budget::new(self.memory_limit.unwrap_or_else(environment::memory))
    }

    pub(crate) fn thread_count(&self) -> Result<usize, Error> {
        match self.threads {
            0 => Ok(thread::available_parallelism().map_or(1, NonZero::get)),
            count @ ..=MAX_THREADS => Ok(count),
            count => Err(Error::Option(format!("{count} threads; the most is {MAX_THREADS}"))),
        }
    }
}
