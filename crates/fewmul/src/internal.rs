//! What the command and the Python package share. It may change in any release.

pub use fewmul_ir::with_element;
pub use fewmul_onnx::{OPERATORS, OPSETS};

#[cfg(feature = "gpu")]
pub use crate::gpu::{
    in_place::{DeviceArray, DevicePass},
    measure,
};
pub use crate::{
    device::{devices_like, self_test_where},
    meaning::{Meaning, Quantity},
    save::save_onnx,
    whole_file::{Content, Writer, folder_of},
};

/// Reads a size such as `4096`, `512M`, `1.5G` or `2GiB`. Each unit is 1024 times the last.
pub fn parse_size(text: &str) -> Result<usize, &'static str> {
    const EXPECTED: &str = "expected a size such as 512M or 2G";
    let is_numeral = |letter: char| letter.is_ascii_digit() || letter == '.';
    let (number, unit) = text.split_at(text.find(|l| !is_numeral(l)).unwrap_or(text.len()));
    let power = match unit.trim().to_ascii_uppercase().as_str() {
        "" | "B" => 0,
        "K" | "KB" | "KIB" => 1,
        "M" | "MB" | "MIB" => 2,
        "G" | "GB" | "GIB" => 3,
        "T" | "TB" | "TIB" => 4,
        _ => return Err(EXPECTED),
    };
    let bytes = (number.parse::<f64>().map_err(|_| EXPECTED)? * 1024f64.powi(power)) as usize;
    if bytes > 0 { Ok(bytes) } else { Err(EXPECTED) }
}
