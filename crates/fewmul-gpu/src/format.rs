//! The number formats that a GPU's layers multiply in.

use fewmul_ir::DType;

/// The format of a GEMM's operands. Its accumulators are always in fp32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    /// On the ordinary units.
    Fp32,
    /// On NVIDIA's tensor cores, with fp32's range and fp16's digits. Tensors are stored in fp32.
    Tf32,
    /// On the matrix units. Tensors that layers read are stored so too.
    Fp16,
}

impl Format {
    /// Its name, as users write it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Fp32 => "fp32",
            Self::Tf32 => "tf32",
            Self::Fp16 => "fp16",
        }
    }

    /// The relative L2 error that one step may have.
    pub fn tolerance(self) -> f64 {
        match self {
            Self::Fp32 => 2e-5,
            Self::Tf32 | Self::Fp16 => 5e-3,
        }
    }

    pub(crate) fn uses_matrix_units(self) -> bool {
        self != Self::Fp32
    }

    pub(crate) fn dtype(self) -> DType {
        match self {
            Self::Fp32 | Self::Tf32 => DType::F32,
            Self::Fp16 => DType::F16,
        }
    }

    pub(crate) fn bytes(self) -> usize {
        self.dtype().bytes()
    }

    /// The values in the widest access, of 16 bytes, which the kernels call a chunk.
    pub(crate) fn vector_width(self) -> usize {
        16 / self.bytes()
    }

    /// The extent of K in one step of a GEMM's main loop.
    pub(crate) fn step_k(self) -> usize {
        64 / self.bytes()
    }
}
