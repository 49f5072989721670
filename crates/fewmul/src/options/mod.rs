mod named;

use std::{fmt, num::NonZero, path::PathBuf, sync::Arc, thread};

use fewmul_compiler::Progress;
use fewmul_gpu::Libraries;
use fewmul_ir::Budget;

pub use self::named::{Algorithm, Fusion, Precision};
use crate::{Device, Error, environment, fpga::Architecture};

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

/// How a [`Session`](crate::Session) compiles and runs its model.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub(crate) device: Device,
    pub(crate) precision: Precision,
    pub(crate) libraries: Libraries,
    pub(crate) architecture: Option<Architecture>,
    pub(crate) algorithm: Option<Algorithm>,
    pub(crate) fusion: Option<Fusion>,
    pub(crate) tunes: bool,
    pub(crate) listener: Option<Listener>,
    threads: usize,
    pub(crate) memory_limit: Option<usize>,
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

    /// Sets the precision. The default is fp32, and only GPUs have another.
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// Sets the FPGA accelerator that is compiled for and simulated. The default is the K26's.
    pub fn architecture(self, architecture: Architecture) -> Self {
        Self { architecture: Some(architecture), ..self }
    }

    /// Sets folders of installed Python packages, where wheels may have put NVRTC or HIP.
    #[doc(hidden)]
    pub fn site_packages(self, site_packages: Vec<PathBuf>) -> Self {
        Self { libraries: Libraries { site_packages }, ..self }
    }

    /// Sets the most bytes for a model's weights, in all their forms, and the tensors of one run. The
    /// search gives up speed to stay within it, and a job that cannot is refused before it takes the
    /// memory. The default is the memory of the machine, or of the container. On a GPU it bounds the
    /// device's memory too, where the default is what is free.
    pub fn memory_limit(self, bytes: usize) -> Self {
        Self { memory_limit: Some(bytes), ..self }
    }

    /// A forced algorithm that no layer could take would leave the user timing another.
    pub(crate) fn check_for_gpu(&self) -> Result<(), Error> {
        use Algorithm::*;
        let problem = match (self.algorithm, self.precision) {
            (Some(WinogradF6), _) => "runs only on the cpu",
            (Some(WinogradFused | WinogradF2Fused | WinogradF4Fused), Precision::Fp32) => {
                "needs the precision fp16"
            }
            (Some(WinogradF2Lanes | WinogradF2Shared | WinogradF2Private), Precision::Fp16) => {
                "needs the precision fp32"
            }
            _ => return Ok(()),
        };
        Err(Error::Option(format!("{} {problem}", self.algorithm.unwrap_or_default())))
    }

    pub(crate) fn check_for_cpu(&self) -> Result<(), Error> {
        use Algorithm::*;
        let problem = match (self.precision, self.algorithm.unwrap_or_default()) {
            (Precision::Fp32, Auto | Direct | Winograd | WinogradF2 | WinogradF4 | WinogradF6) => {
                return Ok(());
            }
            (Precision::Fp32, algorithm) => format!("{algorithm} runs only on a GPU"),
            (precision, _) => format!("{precision} needs a GPU; the cpu computes in fp32"),
        };
        Err(Error::Option(problem))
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
