//! From pixels to a tensor's values.

use fewmul::{DType, Tensor};
use image::{DynamicImage, Rgb};

use super::{Alpha, Descriptor, LEVEL_STEP, Pixels, Preprocessing, resize};
use crate::{Cause, console};

/// How a picture went in, and what the model does not see of it but its result keeps.
pub struct Original {
    pub descriptor: Descriptor,
    pub(super) has_16_bits: bool,
    /// The alpha channel, cropped and resized as the colours were.
    pub(super) alpha: Option<Alpha>,
}

/// Luma by the weights of ITU-R BT.601, as in Pillow and OpenCV. Integers keep a grey pixel exact.
fn grey([red, green, blue]: [u16; 3]) -> u16 {
    ((299 * u32::from(red) + 587 * u32::from(green) + 114 * u32::from(blue) + 500) / 1000) as u16
}

fn alpha_of(picture: &DynamicImage) -> Option<Alpha> {
    let widen = |level: u8| u16::from_be_bytes([level; 2]);
    let levels = match picture {
        DynamicImage::ImageLumaA8(own) => own.pixels().map(|pixel| widen(pixel[1])).collect(),
        DynamicImage::ImageRgba8(own) => own.pixels().map(|pixel| widen(pixel[3])).collect(),
        DynamicImage::ImageLumaA16(own) => own.pixels().map(|pixel| pixel[1]).collect(),
        DynamicImage::ImageRgba16(own) => own.pixels().map(|pixel| pixel[3]).collect(),
        _ => return None,
    };
    Alpha::from_raw(picture.width(), picture.height(), levels)
}

/// Resizes and normalises a picture. The model gets the colours as they are stored, without
/// blending by alpha, as it would from Pillow's `convert("RGB")`.
pub fn to_tensor(
    picture: DynamicImage,
    descriptor: Descriptor,
    preprocessing: &Preprocessing,
) -> Result<(Tensor, Original), Cause> {
    let has_16_bits = picture.color().bytes_per_pixel() > picture.color().channel_count();
    let mut alpha = alpha_of(&picture);
    if alpha.iter().any(|alpha| alpha.iter().any(|&level| level < u16::MAX)) {
        let note = "the model gets no alpha, and sees the colours under transparent pixels";
        console::note_once(note);
    }
    let mut pixels = picture.into_rgb16();
    if descriptor.is_resized {
        let (size, filter) = (descriptor.size(), preprocessing.filter);
        pixels = resize::colours(&pixels, size, filter, preprocessing.crop_fraction)?;
        let fit = |own| resize::alpha(&own, size, preprocessing.crop_fraction);
        alpha = alpha.map(fit).transpose()?;
    }
    let tensor = normalised(&pixels, &descriptor, preprocessing)?;
    Ok((tensor, Original { descriptor, has_16_bits, alpha }))
}

fn normalised(
    pixels: &Pixels,
    descriptor: &Descriptor,
    preprocessing: &Preprocessing,
) -> Result<Tensor, Cause> {
    let mut values = vec![0f32; descriptor.pixels() * descriptor.channels];
    for (at, &Rgb(rgb)) in pixels.pixels().enumerate() {
        for channel in 0..descriptor.channels {
            let level = match descriptor.channels {
                1 => grey(rgb),
                _ => rgb[preprocessing.channels.swap(channel)],
            };
            values[descriptor.offset(at, channel)] =
                preprocessing.normalise(f32::from(level) / LEVEL_STEP, channel, descriptor);
        }
    }
    if descriptor.dtype == DType::U8 {
        // `Tensor::cast` follows ONNX's Cast, which would round towards zero and need not clamp.
        let levels = values.iter().map(|value: &f32| value.round() as u8).collect();
        return Ok(Tensor::new::<u8>(descriptor.shape(), levels)?);
    }
    Ok(Tensor::new(descriptor.shape(), values)?.cast(descriptor.dtype))
}
