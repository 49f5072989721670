//! The stored form of a float attribute: a string, since JSON's numbers have no infinity or NaN.
//!
//! It is the shortest decimal that reads back the same, or for a NaN its bits, as `0x7fc00000`.

use serde::{Deserialize, Deserializer, Serializer, de::Error};

pub fn serialize<S: Serializer>(value: &f32, serializer: S) -> Result<S::Ok, S::Error> {
    match value.is_nan() {
        true => serializer.collect_str(&format_args!("{:#x}", value.to_bits())),
        false => serializer.collect_str(&format_args!("{value:e}")),
    }
}

pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f32, D::Error> {
    let text = String::deserialize(deserializer)?;
    match text.strip_prefix("0x") {
        Some(bits) => u32::from_str_radix(bits, 16).map(f32::from_bits).map_err(Error::custom),
        None => text.parse().map_err(Error::custom),
    }
}
