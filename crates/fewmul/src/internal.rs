//! What the command, the Python package and the plugin for ONNX Runtime need besides the public API. It
//! may change in any release.

pub use fewmul_cpu::{with_borrowed_threads, without_threads};
pub use fewmul_ir::{size, with_element};
pub use fewmul_onnx::{OPERATORS, OPSETS, Outline};

#[cfg(feature = "gpu")]
pub use crate::gpu::{
    in_place::{DeviceArray, DevicePass},
    located::{Located, Placement},
    measure,
    tensor::{DeviceTensor, Foreign, GpuMemory},
};
pub use crate::{
    device::{devices_like, self_test_where},
    error::panic_text,
    meaning::{Meaning, Quantity},
    outline::outline,
    parts::PartLoader,
    save::save_onnx,
    whole_file::{Content, Writer, folder_of},
};
