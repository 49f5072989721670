//! What kernels and costs need to know about a GPU.

use crate::Format;

/// Whose GPU it is, and so which driver and compiler it takes. The drivers' tables of function names
/// have their columns in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Vendor {
    /// CUDA and NVRTC.
    Nvidia,
    /// HIP and hipRTC.
    Amd,
}

impl Vendor {
    /// The name that users ask for its devices by.
    pub fn device(self) -> &'static str {
        match self {
            Self::Nvidia => "cuda",
            Self::Amd => "rocm",
        }
    }
}

/// An instruction that multiplies fp16 matrices into fp32 accumulators.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Matrix {
    /// `mma.sync` of 16×8 accumulators.
    Mma {
        /// Its K: 8 on Turing, and 16 from Ampere on.
        k: usize,
    },
    /// CDNA's MFMA, of 16×16×16.
    Mfma,
    /// RDNA 3's WMMA, of 16×16×16.
    Wmma,
}

/// An instruction set.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    /// Such as `sm_90` or `gfx942`.
    pub name: String,
    /// Its vendor.
    pub vendor: Vendor,
    /// The lanes of a wave, which NVIDIA calls a warp.
    pub wave: usize,
    /// Its matrix instruction, if there are kernels for that.
    pub matrix: Option<Matrix>,
    /// Whether it has `cp.async`. All those that do give a block at least 99 KiB of shared memory, and the
    /// others 64.
    pub copies_async: bool,
}

impl Target {
    /// The target of this name, unless it is unknown or older than Volta and Vega.
    pub fn named(name: &str) -> Option<Self> {
        if let Some(version) = name.strip_prefix("sm_") {
            let version: u32 = version.parse().ok().filter(|&version| version >= 70)?;
            let k = if version >= 80 { 16 } else { 8 };
            let (name, matrix) = (name.to_owned(), (version >= 75).then_some(Matrix::Mma { k }));
            let copies_async = version >= 80;
            return Some(Self { name, vendor: Vendor::Nvidia, wave: 32, matrix, copies_async });
        }
        // HIP adds features, as in `gfx90a:sramecc+:xnack-`. Code that names none runs under all.
        let name = name.split(':').next()?;
        let model = u32::from_str_radix(name.strip_prefix("gfx")?, 16).ok()?;
        let (wave, matrix) = match model {
            ..0x900 => return None,
            0x908 | 0x90a | 0x940..0xa00 => (64, Some(Matrix::Mfma)),
            0x900..0x1000 => (64, None),
            0x1100..0x1170 => (32, Some(Matrix::Wmma)),
            _ => (32, None),
        };
        Some(Self { name: name.to_owned(), vendor: Vendor::Amd, wave, matrix, copies_async: false })
    }

    /// The formats that its layers can multiply in.
    pub fn formats(&self) -> Vec<Format> {
        match self.matrix {
            None => vec![Format::Fp32],
            Some(Matrix::Mma { k: 16 }) => vec![Format::Fp32, Format::Tf32, Format::Fp16],
            Some(_) => vec![Format::Fp32, Format::Fp16],
        }
    }

    /// The matrix instruction that multiplies `format`, unless the ordinary units do.
    pub(crate) fn matrix_for(&self, format: Format) -> Option<Matrix> {
        self.matrix.filter(|_| format.uses_matrix_units())
    }

    /// Whether each operand of a product in `format` lies in only one lane's registers. WMMA holds it in
    /// two, and the ordinary units in more.
    pub(crate) fn has_small_fragments(&self, format: Format) -> bool {
        self.matrix_for(format).is_some_and(|matrix| matrix != Matrix::Wmma)
    }

    /// NVIDIA's compute capability, such as 90 for `sm_90`.
    pub(crate) fn capability(&self) -> Option<u32> {
        self.name.strip_prefix("sm_")?.parse().ok()
    }

    /// The most blocks of this many threads in one launch. HIP counts a grid's threads in 32 bits.
    pub(crate) fn most_blocks(&self, threads: usize) -> usize {
        match self.vendor {
            Vendor::Nvidia => i32::MAX as usize,
            Vendor::Amd => u32::MAX as usize / threads,
        }
    }

    /// Whether its matrix instruction takes fp16 values under 6e-5 for zeros, as the MI200's does.
    pub(crate) fn flushes_subnormals(&self) -> bool {
        self.name == "gfx90a"
    }
}

/// One model of GPU.
#[derive(Clone, Debug, PartialEq)]
pub struct Hardware {
    /// What its driver calls it.
    pub name: String,
    /// Its instruction set.
    pub target: Target,
    /// NVIDIA's SMs, CDNA's compute units, or RDNA's pairs of them.
    pub multiprocessors: usize,
    /// What the blocks on one of them share.
    pub capacity: Capacity,
    /// A multiprocessor's cycles in a second.
    pub clock: f64,
    /// The peak rate of its memory.
    pub bytes_per_second: f64,
    /// The size of its memory.
    pub memory_bytes: usize,
    /// The size of the last cache before that: NVIDIA's L2, or AMD's Infinity Cache where there is one.
    pub cache_bytes: usize,
    /// Whether it is newer than the NVRTC, so that its driver has to finish compiling each kernel from PTX.
    pub takes_ptx: bool,
}

impl Hardware {
    /// A typical GPU with this target, in round figures, for planning without one.
    pub fn typical(target: Target) -> Self {
        let (multiprocessors, gigahertz, gigabytes_per_second, gibibytes) = match &*target.name {
            "sm_90" => (132, 1.75, 3350.0, 80),
            "sm_80" => (108, 1.4, 1550.0, 40),
            "sm_75" => (40, 1.6, 320.0, 16),
            "gfx942" => (304, 2.1, 5300.0, 192),
            "gfx90a" => (104, 1.7, 1640.0, 64),
            _ => (64, 2.4, 900.0, 24),
        };
        let cache_mebibytes = match &*target.name {
            "sm_90" => 50,
            "sm_80" => 40,
            "gfx942" | "gfx950" => 256,
            "gfx90a" | "gfx908" => 8,
            "gfx1100" => 96,
            _ => 4,
        };
        Self {
            name: format!("emulated {}", target.name),
            capacity: Capacity::of(&target),
            target,
            multiprocessors,
            clock: gigahertz * 1e9,
            bytes_per_second: gigabytes_per_second * 1e9,
            memory_bytes: (1usize << 30).saturating_mul(gibibytes),
            cache_bytes: cache_mebibytes << 20,
            takes_ptx: false,
        }
    }

    /// From what a driver reports. Memory moves data on both edges of its clock.
    pub(crate) fn with_clocks(self, kilohertz: i32, memory_kilohertz: i32, bus_bits: i32) -> Self {
        let reported = |value: f64, typical| if value > 0.0 { value } else { typical };
        let rate = 2e3 * f64::from(memory_kilohertz) * f64::from(bus_bits) / 8.0;
        Self {
            clock: reported(1e3 * f64::from(kilohertz), self.clock),
            bytes_per_second: reported(rate, self.bytes_per_second),
            ..self
        }
    }
}

/// What the blocks on a multiprocessor share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    /// The most threads.
    pub threads: usize,
    /// Its registers, of 32 bits each.
    pub registers: usize,
    /// Its shared memory.
    pub shared_bytes: usize,
    /// What the driver adds to the shared memory of each block.
    pub reserved_bytes: usize,
}

impl Capacity {
    /// As the vendors' manuals give it. CUDA's driver reports its own.
    pub(crate) fn of(target: &Target) -> Self {
        let (threads, kibi_registers, kibibytes) = match (target.vendor, &*target.name) {
            (_, "sm_70") => (2048, 64, 96),
            (_, "sm_75") => (1024, 64, 64),
            (_, "sm_80") => (2048, 64, 164),
            (_, "sm_90" | "sm_100" | "sm_103") => (2048, 64, 228),
            (Vendor::Nvidia, _) => (1536, 64, 100),
            (_, "gfx90a" | "gfx942") => (2048, 128, 64),
            (_, "gfx950") => (2048, 128, 160),
            _ if target.wave == 64 => (2560, 64, 64),
            (_, "gfx1100" | "gfx1101" | "gfx1151" | "gfx1200" | "gfx1201") => (2048, 192, 128),
            _ => (2048, 128, 128),
        };
        Self {
            threads,
            registers: kibi_registers << 10,
            shared_bytes: kibibytes << 10,
            reserved_bytes: if target.copies_async { 1024 } else { 0 },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_tell_the_wave_and_the_matrix_instruction() {
        let of = |name| Target::named(name).map(|target| (target.wave, target.matrix));
        assert_eq!(of("sm_70"), Some((32, None)));
        assert_eq!(of("sm_120"), Some((32, Some(Matrix::Mma { k: 16 }))));
        assert_eq!(of("gfx90a:sramecc+:xnack-"), Some((64, Some(Matrix::Mfma))));
        assert_eq!(of("gfx90c"), Some((64, None)));
        assert_eq!(of("gfx1030"), Some((32, None)));
        assert_eq!(of("gfx1151"), Some((32, Some(Matrix::Wmma))));
        assert_eq!(of("gfx1201"), Some((32, None)));
        assert_eq!(["sm_61", "gfx803", "h100", ""].map(of), [None; 4]);
    }
}
