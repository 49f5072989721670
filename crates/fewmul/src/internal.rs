//! What the command and the Python package share. It may change in any release.

pub use fewmul_ir::{size, with_element};
pub use fewmul_onnx::{OPERATORS, OPSETS};

pub use crate::{
    device::{list::devices_like, measure, self_test::self_test_where},
    export::save_onnx,
    meaning::{Meaning, Quantity},
    training::gpu::{DeviceArray, DevicePass},
    whole_file::{Content, Writer, folder_of},
};
