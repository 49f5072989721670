//! Pictures into tensors, and tensors into pictures.

mod decode;
mod descriptor;
mod encode;
mod input;
mod output;
mod preprocessing;
mod resize;
pub mod sizes;
mod tiff;

pub use decode::PictureFile;
pub use descriptor::Descriptor;
pub use encode::{encode, is_result};
pub use input::{Original, to_tensor};
pub use output::{PictureOutput, to_picture};
pub use preprocessing::{Preprocessing, PreprocessingFlags, parse_choice, setting};

/// A picture's colours, always as 16-bit RGB, which loses nothing of a file with 8 or 16 bits.
type Pixels = image::ImageBuffer<image::Rgb<u16>, Vec<u16>>;

/// A picture's opacity, from 0 to 65535.
type Alpha = image::ImageBuffer<image::Luma<u16>, Vec<u16>>;

/// The ratio of a 16-bit level to its 8-bit one: 65535 / 255.
const LEVEL_STEP: f32 = 257.0;

/// The most pixels in a picture, before or after resizing: 16,384 by 16,384.
const MAX_PIXELS: u64 = 1 << 28;
