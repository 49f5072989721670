//! Between pixels and a tensor's values.

use fewmul::{DType, Tensor};
use image::{DynamicImage, GrayImage, Luma, Rgb, RgbImage};

use super::{Layout, Pixels, Preparation, preparation::ChannelOrder, resize::resize};
use crate::{arrays, error::Cause, memory::MemoryLimit};

/// From 16-bit levels to 8-bit ones: 65535 / 255.
const LEVEL_STEP: f32 = 257.0;

/// Which of red, green and blue the model's `channel` is, and the other way round.
fn swap(order: ChannelOrder, channel: usize) -> usize {
    if order == ChannelOrder::Bgr { 2 - channel } else { channel }
}

/// The weights of ITU-R BT.601, which Pillow and OpenCV use. Integers keep a grey pixel exact.
fn grey([red, green, blue]: [u16; 3]) -> u16 {
    ((299 * u32::from(red) + 587 * u32::from(green) + 114 * u32::from(blue) + 500) / 1000) as u16
}

pub fn to_tensor(
    mut pixels: Pixels,
    layout: &Layout,
    preparation: &Preparation,
    memory: MemoryLimit,
) -> Result<Tensor, Cause> {
    memory.admit(layout.pixels() * (size_of::<[u16; 3]>() + layout.channels * size_of::<f32>()))?;
    if layout.is_resized {
        pixels = resize(pixels, [layout.width as u32, layout.height as u32], preparation)?;
    }
    let mut values = vec![0f32; layout.pixels() * layout.channels];
    for (at, &Rgb(rgb)) in pixels.pixels().enumerate() {
        for channel in 0..layout.channels {
            let level = match layout.channels {
                1 => grey(rgb),
                _ => rgb[swap(preparation.channels, channel)],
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

/// Shows a result that lies as `layout` says. `input` is the picture that went in, if one did.
///
/// Bytes are levels already. Floats with the channels of a float input are taken to have its
/// normalisation too. Any other result is a map, such as a mask or a depth: it runs from black at
/// 0 to white at 1, or over its own range if it does not stay within those.
pub fn to_picture(
    tensor: &Tensor,
    layout: &Layout,
    input: Option<&Layout>,
    preparation: &Preparation,
) -> DynamicImage {
    let values = arrays::widen(tensor);
    let is_like_input = arrays::is_float(layout.dtype)
        && input
            .is_none_or(|input| arrays::is_float(input.dtype) && input.channels == layout.channels)
        && preparation.suits(layout);
    let (black, white) = match arrays::range(values.iter().copied().filter(|v| v.is_finite())) {
        _ if layout.dtype == DType::U8 => (0.0, 255.0),
        (min, max) if min < 0.0 || max > 1.0 => (min, max),
        _ => (0.0, 1.0),
    };
    let level = |x: u32, y: u32, channel: usize| {
        let value = values[layout.offset(y as usize * layout.width + x as usize, channel)];
        // The cast clamps to 0..=255, and makes NaN black.
        match is_like_input {
            true => preparation.denormalise(value as f32, channel, layout).round() as u8,
            false => (255.0 * (value - black) / (white - black)).round() as u8,
        }
    };
    let (width, height) = (layout.width as u32, layout.height as u32);
    if layout.channels == 1 {
        return GrayImage::from_fn(width, height, |x, y| Luma([level(x, y, 0)])).into();
    }
    let channels = [0, 1, 2].map(|colour| swap(preparation.channels, colour));
    RgbImage::from_fn(width, height, |x, y| Rgb(channels.map(|c| level(x, y, c)))).into()
}
