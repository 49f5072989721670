//! From pixels to a tensor's values.

use fewmul::{DType, Tensor};
use image::{DynamicImage, Rgb};

use super::{Alpha, LEVEL_STEP, Layout, Pixels, Preparation, resize};
use crate::{console, error::Cause};

/// How a picture went in, and what the model does not see of it but its result keeps.
pub struct Original {
    pub layout: Layout,
    pub(super) has_16_bits: bool,
    /// Cropped and resized as the colours were.
    pub(super) alpha: Option<Alpha>,
}

/// The weights of ITU-R BT.601, which Pillow and OpenCV use. Integers keep a grey pixel exact.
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

/// The model gets the colours as they are stored, as it would from Pillow's `convert("RGB")`.
pub fn to_tensor(
    picture: DynamicImage,
    layout: Layout,
    preparation: &Preparation,
) -> Result<(Tensor, Original), Cause> {
    let has_16_bits = picture.color().bytes_per_pixel() > picture.color().channel_count();
    let mut alpha = alpha_of(&picture);
    if alpha.iter().any(|alpha| alpha.iter().any(|&level| level < u16::MAX)) {
        console::note_once(
            "the model gets no alpha, and sees the colours under transparent pixels",
        );
    }
    let mut pixels = picture.into_rgb16();
    if layout.is_resized {
        let (size, filter) = (layout.size(), preparation.filter);
        pixels = resize::colours(&pixels, size, filter, preparation.crop_fraction)?;
        let fit = |own| resize::alpha(&own, size, preparation.crop_fraction);
        alpha = alpha.map(fit).transpose()?;
    }
    let tensor = normalised(&pixels, &layout, preparation)?;
    Ok((tensor, Original { layout, has_16_bits, alpha }))
}

fn normalised(
    pixels: &Pixels,
    layout: &Layout,
    preparation: &Preparation,
) -> Result<Tensor, Cause> {
    let mut values = vec![0f32; layout.pixels() * layout.channels];
    for (at, &Rgb(rgb)) in pixels.pixels().enumerate() {
        for channel in 0..layout.channels {
            let level = match layout.channels {
                1 => grey(rgb),
                _ => rgb[preparation.channels.swap(channel)],
            };
            values[layout.offset(at, channel)] =
                preparation.normalise(f32::from(level) / LEVEL_STEP, channel, layout);
        }
    }
    if layout.dtype == DType::U8 {
        // ONNX's Cast would round towards zero, and need not clamp.
        let levels = values.iter().map(|value: &f32| value.round() as u8).collect();
        return Ok(Tensor::new::<u8>(layout.shape(), levels)?);
    }
    Ok(Tensor::new(layout.shape(), values)?.cast(layout.dtype))
}
