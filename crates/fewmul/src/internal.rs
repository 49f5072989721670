//! What the command and the Python package share. It may change in any release.

pub use fewmul_ir::{size, with_element};
pub use fewmul_onnx::{OPERATORS, OPSETS, Outline};

#[cfg(feature = "gpu")]
pub use crate::gpu::{
    in_place::{DeviceArray, DevicePass},
    measure,
};
pub use crate::{
    device::{devices_like, self_test_where},
    meaning::{Meaning, Quantity},
    outline::outline,
    save::save_onnx,
    whole_file::{Content, Writer, folder_of},
};
