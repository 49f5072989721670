//! The devices and their names.

use std::{fmt, str::FromStr};

use strum::{EnumIter, IntoEnumIterator, IntoStaticStr};

use crate::Error;

/// Where a model runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, EnumIter, IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum Device {
    /// Vector kernels on this machine's cores.
    #[default]
    Cpu,
    /// The slow interpreter with float64 sums, on the graph as the file has it.
    Reference,
    /// NVIDIA's GPU with this number.
    Cuda(usize),
    /// AMD's GPU with this number.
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
    /// The name that the command and the Python package use, without a GPU's number.
    pub fn name(self) -> &'static str {
        self.into()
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
            None => Self::iter().find(|kind| kind.name() == text),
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
