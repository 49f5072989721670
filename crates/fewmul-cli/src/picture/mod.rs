//! Pictures into tensors, and tensors into pictures.

mod convert;
mod file;
mod layout;
mod preparation;
mod resize;

pub use convert::{to_picture, to_tensor};
pub use file::{decode, encode};
pub use layout::Layout;
pub use preparation::{Preparation, PreparationFlags, parse_choice, setting};

/// Every picture is held in this one form, which loses nothing of a file with 8 or 16 bits.
type Pixels = image::ImageBuffer<image::Rgb<u16>, Vec<u16>>;

/// The most pixels in a picture, before or after resizing: 16,384 by 16,384.
const MAX_PIXELS: u64 = 1 << 28;
