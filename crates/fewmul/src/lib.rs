//! Runs convolutional networks with fewer multiplications.
//!
//! A [`Session`] compiles an ONNX model and runs it:
//!
//! ```
//! use fewmul::{Options, Session, Tensor};
//!
//! # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/denoise/denoiser.onnx");
//! let session = Session::open(path, &Options::default().threads(2))?;
//! let grey = Tensor::new([1, 3, 48, 64], vec![0.5f32; 3 * 48 * 64])?;
//! let outputs = session.run(&[("image", grey.view())])?;
//! assert_eq!(outputs[0].shape(), [1, 3, 48, 64]);
//! let pixels: &[f32] = outputs[0].values()?;
//! # Ok::<(), fewmul::Error>(())
//! ```
//!
//! # Cargo features
//!
//! `gpu` and `fpga` are on by default, and each builds that back end and the items that only it has.
//! Without one, its [`Device`]s give [`DeviceError::Unavailable`].

mod cache;
mod choices;
mod device;
mod environment;
mod error;
mod explanation;
#[cfg(feature = "fpga")]
pub mod fpga;
#[cfg(feature = "gpu")]
mod gpu;
mod inspect;
#[doc(hidden)]
pub mod internal;
mod load;
mod meaning;
mod options;
mod outline;
mod parts;
mod passes;
mod planner;
mod ports;
pub mod quantize;
mod recent;
mod run;
mod runner;
mod save;
mod session;
mod stages;
pub mod training;
mod whole_file;

pub use choices::SavedChoices;
pub use device::{DeviceReport, Trial, devices, self_test};
pub use error::Error;
pub use explanation::Explanation;
pub use fewmul_compiler::{Alternative, DeviceError, Peak, Progress, StepReport};
pub use fewmul_format::FormatError;
#[cfg(feature = "gpu")]
pub use fewmul_gpu::Counts as KernelCounts;
pub use fewmul_ir::{
    DType, Description, Dim, Element, Fault, GraphError, Keys, Kind, Port, Tensor, TensorList,
    TensorView, TensorViewMut, Value, f16, interrupt::interruptible, reference::relative_error,
};
pub use fewmul_onnx::{ImportError, Unsupported};
pub use options::{Algorithm, Device, Fusion, Options, Precision};
pub use run::RunOptions;
pub use session::Session;

/// Decodes an ONNX `TensorProto`, as in a `.pb` file, and gives its name too.
pub fn read_onnx_tensor(bytes: Vec<u8>) -> Result<(String, Tensor), Error> {
    fewmul_onnx::read_tensor(bytes).map_err(|cause| Error::Model { path: None, cause })
}
