use std::{env, fmt, num::NonZero, path::PathBuf, str::FromStr, sync::Arc, thread};

use fewmul_compiler::Progress;
use fewmul_cpu::Level;
use fewmul_gpu::{Format, Libraries};
use fewmul_ir::Budget;

use crate::{Device, Error, fpga::Architecture};

/// More threads than any machine has cores. A larger request is a mistake.
const MAX_THREADS: usize = 1024;

/// Declares an enum that is parsed from and written as a name.
macro_rules! named_choices {
    ($(#[$doc:meta])* $name:ident $what:literal { $($(#[$meta:meta])* $variant:ident = $text:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$meta])* $variant,)*
        }

        impl $name {
            /// Every name that [`FromStr`] accepts.
            pub const NAMES: &[&str] = &[$($text),*];

            /// The name that the command and the Python package use.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $text,)* }
            }
        }

        impl FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self, Error> {
                match text {
                    $($text => Ok(Self::$variant),)*
                    _ => Err(Error::Option(format!(
                        "unknown {} '{text}'; choose from {}", $what, Self::NAMES.join(", ")
                    ))),
                }
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str(self.name())
            }
        }
    };
}

named_choices! {
    /// The number format that kernels compute in.
    Precision "precision" {
        /// Single precision.
        #[default]
        Fp32 = "fp32",
        /// A GPU's matrix units multiply half precision. Transforms and sums stay in single precision.
        Fp16 = "fp16",
    }
}

named_choices! {
    /// The convolution algorithm. A layer that the choice does not apply to picks its own.
    Algorithm "algorithm" {
        /// Whatever the cost model finds fastest, layer by layer.
        #[default]
        Auto = "auto",
        /// Never Winograd.
        Direct = "direct",
        /// Winograd, with the tile that the cost model finds fastest.
        Winograd = "winograd",
        /// Winograd with two outputs on a side of a tile, as in F(2×2, 3×3).
        WinogradF2 = "winograd-f2",
        /// Winograd with four.
        WinogradF4 = "winograd-f4",
        /// Winograd with six.
        WinogradF6 = "winograd-f6",
        /// On a GPU in fp16: one kernel, which stores no transformed activations.
        WinogradFused = "winograd-fused",
        /// That, with two outputs on a side.
        WinogradF2Fused = "winograd-f2-fused",
        /// With four.
        WinogradF4Fused = "winograd-f4-fused",
        /// On a GPU: a kernel for each transform, and a batched product between them.
        WinogradUnfused = "winograd-unfused",
        /// That, with two outputs on a side.
        WinogradF2Unfused = "winograd-f2-unfused",
        /// With four.
        WinogradF4Unfused = "winograd-f4-unfused",
        /// On a GPU in fp32: one kernel, whose transforms trade values across lanes.
        WinogradF2Lanes = "winograd-f2-lanes",
        /// The same kernel, trading through shared memory.
        WinogradF2Shared = "winograd-f2-shared",
        /// The same kernel, without trading.
        WinogradF2Private = "winograd-f2-private",
        /// On a GPU: binary layers count with the ordinary units, although there are bit MMAs.
        BinaryPopcount = "binary-popcount",
    }
}

impl Precision {
    /// The relative L2 error that one step may have against the reference.
    pub fn layer_tolerance(self) -> f64 {
        self.format().tolerance()
    }

    /// The same for a network's output.
    pub fn network_tolerance(self) -> f64 {
        match self {
            Self::Fp32 => crate::NETWORK_TOLERANCE,
            Self::Fp16 => 1e-2,
        }
    }

    pub(crate) fn format(self) -> Format {
        match self {
            Self::Fp32 => Format::Fp32,
            Self::Fp16 => Format::Fp16,
        }
    }
}

named_choices! {
    /// How nodes are grouped into steps. The other ways are there to show what the search gains.
    Fusion "fusion" {
        /// Fusions and algorithms are chosen together, for the least time of the whole graph.
        #[default]
        Search = "search",
        /// The first node that is left takes its largest match, whatever that costs.
        Greedy = "greedy",
        /// Each node is a step.
        None = "none",
    }
}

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
    pub(crate) fn gpu_algorithm(&self) -> Result<(), Error> {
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

    pub(crate) fn cpu_precision(&self) -> Result<(), Error> {
        match self.precision {
            Precision::Fp32 => Ok(()),
            other => Err(Error::Option(format!("{other} needs a GPU; the cpu computes in fp32"))),
        }
    }

    pub(crate) fn budget(&self) -> Budget {
        Budget::new(self.memory_limit.unwrap_or_else(crate::memory::available))
    }

    pub(crate) fn thread_count(&self) -> Result<usize, Error> {
        match self.threads {
            0 => Ok(thread::available_parallelism().map_or(1, NonZero::get)),
            count @ ..=MAX_THREADS => Ok(count),
            count => Err(Error::Option(format!("{count} threads; the most is {MAX_THREADS}"))),
        }
    }
}

/// The fastest vector level of this machine, unless the environment names another.
pub(crate) fn vector_level() -> Result<Level, Error> {
    const VARIABLE: &str = "FEWMUL_VECTOR_LEVEL";
    let levels = Level::available();
    let Some(name) = env::var_os(VARIABLE).filter(|name| !name.is_empty()) else {
        return Ok(levels[0]);
    };
    levels.iter().copied().find(|level| name == level.name()).ok_or_else(|| {
        let names: Vec<_> = levels.iter().map(|level| level.name()).collect();
        let (name, names) = (name.display(), names.join(", "));
        Error::Option(format!("{VARIABLE} is '{name}', but this machine runs only {names}"))
    })
}
