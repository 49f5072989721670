//! Pictures into tensors, and tensors into pictures.

mod decode;
mod encode;
mod input;
mod layout;
mod output;
mod preparation;
mod resize;
mod tiff;

pub use decode::PictureFile;
pub use encode::{encode, is_result};
pub use input::{Original, to_tensor};
pub use layout::Layout;
pub use output::{Shown, to_picture};
pub use preparation::{Preparation, PreparationFlags, parse_choice, setting};

/// Every picture's colours are held in this one form, which loses nothing of a file with 8 or 16 bits.
type Pixels = image::ImageBuffer<image::Rgb<u16>, Vec<u16>>;

/// A picture's opacity, from 0 to 65535.
type Alpha = image::ImageBuffer<image::Luma<u16>, Vec<u16>>;

/// From 16-bit levels to 8-bit ones: 65535 / 255.
const LEVEL_STEP: f32 = 257.0;

/// The most pixels in a picture, before or after resizing: 16,384 by 16,384.
const MAX_PIXELS: u64 = 1 << 28;
