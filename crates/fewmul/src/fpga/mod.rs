//! The FPGA accelerator: its architectures, its assembly, its hardware's sources, and what a
//! [`Session`](crate::Session) can say about its programs.

mod assembly;
mod inspect;

use std::{fs, path::Path};

pub use fewmul_fpga::{Architecture, ArchitectureError, Difference, Listing, Span, rtl::sources};

pub use self::{
    assembly::{ProgramError, assemble, disassemble},
    inspect::Cycles,
};
use crate::{Error, Options};

impl Options {
    /// Sets the FPGA accelerator that is compiled for and simulated. The default is the K26's.
    pub fn architecture(self, architecture: Architecture) -> Self {
        Self { architecture: Some(architecture), ..self }
    }
}

/// The preset of this name, or else the architecture in the TOML file at this path.
pub fn architecture(name_or_path: impl AsRef<Path>) -> Result<Architecture, Error> {
    let path = name_or_path.as_ref();
    if let Some(preset) = path.to_str().and_then(Architecture::preset) {
        return Ok(preset);
    } else if path.extension().is_none() && !path.exists() {
        let presets = Vec::from_iter(Architecture::presets()).join(", ");
        return Err(Error::Option(format!(
            "unknown architecture '{}'; choose from {presets}, or name a TOML file",
            path.display()
        )));
    }
    let text =
        fs::read_to_string(path).map_err(|cause| Error::Read { path: path.into(), cause })?;
    Architecture::from_toml(&text)
        .map_err(|cause| Error::Option(format!("'{}': {cause}", path.display())))
}
