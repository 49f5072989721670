//! The extensions that multiply and add narrow integers in one instruction.

use super::Isa;

/// An ISA, with or without its dot products: VNNI on x86, and `sdot` on Arm. A value with them exists only on
/// a machine that has them.
#[derive(Clone, Copy, Debug)]
pub struct IntegerIsa {
    isa: Isa,
    has_dot_products: bool,
}

impl Isa {
    /// Its forms for the integer kernels on this machine, the fastest first.
    pub fn integer_forms(self) -> Vec<IntegerIsa> {
        let [with, without] =
            [true, false].map(|has_dot_products| IntegerIsa { isa: self, has_dot_products });
        let is_extended = match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => is_x86_feature_detected!("avx512vnni"),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => is_x86_feature_detected!("avxvnni"),
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => std::arch::is_aarch64_feature_detected!("dotprod"),
            // Plain arithmetic gains nothing from them, but lets any machine test the kernels around them.
            Self::Portable(_) => return vec![without, with],
        };
        if is_extended { vec![with, without] } else { vec![without] }
    }
}

impl IntegerIsa {
    /// The ISA that it extends.
    pub fn isa(self) -> Isa {
        self.isa
    }

    /// Whether kernels may use the dot products.
    pub fn has_dot_products(self) -> bool {
        self.has_dot_products
    }

    /// The same ISA without the dot products.
    pub fn without_dot_products(self) -> Self {
        Self { has_dot_products: false, ..self }
    }

    /// The name for reports.
    pub fn name(self) -> String {
        let extension = if self.has_dot_products { " with dot products" } else { "" };
        format!("{}{extension}", self.isa.name())
    }
}
