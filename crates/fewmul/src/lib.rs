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

mod cache;
mod error;
mod inspect;
mod options;
mod session;

pub use error::Error;
pub use fewmul_compiler::{Alternative, StepReport};
pub use fewmul_ir::{
    DType, Dim, Element, Fault, GraphError, Port, Tensor, TensorView, reference::relative_error,
};
pub use fewmul_onnx::{ImportError, Unsupported};
pub use inspect::{Explanation, LAYER_TOLERANCE, NETWORK_TOLERANCE};
pub use options::{Algorithm, Device, Options, Precision};
pub use session::Session;
