//! From a result's values to pixels. Unless stretching is asked for, a value has the same level in
//! every picture.

use fewmul::{
    DType, Tensor,
    internal::{Meaning, Quantity},
};
use image::{DynamicImage, ImageBuffer, ImageFormat, Pixel};

use super::{LEVEL_STEP, Layout, Original, Preparation, encode::holds_16_bits, resize};
use crate::{arrays, console, error::Cause};

/// How values become levels.
#[derive(Clone, Copy, PartialEq)]
enum Mapping {
    /// Each value is its own level: a byte, or the index of a class.
    Levels,
    /// The input's normalisation is undone.
    Denormalised,
    /// What the value stands for runs from black at 0 to white at 1, as in a mask.
    Unit,
    Stretched {
        black: f64,
        white: f64,
    },
}

impl Mapping {
    fn fixed(
        layout: &Layout,
        meaning: Meaning,
        input: Option<&Layout>,
        preparation: &Preparation,
    ) -> Self {
        let is_float = arrays::is_float(layout.dtype);
        let is_like_input = preparation.suits(layout)
            && input
                .is_none_or(|own| arrays::is_float(own.dtype) && own.channels == layout.channels);
        match meaning.quantity {
            _ if layout.dtype == DType::U8 => Self::Levels,
            _ if layout.dtype == DType::Bool => Self::Unit,
            Quantity::Class => Self::Levels,
            // A range that starts at 0 has its own black, whatever the input's is.
            Quantity::Probability if is_float && is_like_input && meaning.decode(0.0) > 1e-3 => {
                Self::Denormalised
            }
            Quantity::Probability | Quantity::LogProbability => Self::Unit,
            _ if !is_float && !meaning.is_recoded() => Self::Levels,
            _ if is_like_input => Self::Denormalised,
            _ => Self::Unit,
        }
    }
}

/// An output that is to be written as a picture.
pub struct Shown<'a> {
    /// Its place among the outputs.
    pub index: usize,
    pub tensor: &'a Tensor,
    pub layout: Layout,
    pub meaning: Meaning,
}

/// The pixels for a file in `format`, with the depth and the alpha of the `original` if there is one.
pub fn to_picture(
    &Shown { tensor, ref layout, meaning, .. }: &Shown,
    original: Option<&Original>,
    preparation: &Preparation,
    stretch: bool,
    format: ImageFormat,
) -> Result<DynamicImage, Cause> {
    let mut values = arrays::widen(tensor);
    let (least, greatest) = arrays::range(values.iter().copied().filter(|v| v.is_finite()));
    let mapping = match stretch {
        true => Mapping::Stretched { black: least, white: greatest },
        false => Mapping::fixed(layout, meaning, original.map(|own| &own.layout), preparation),
    };
    if mapping == Mapping::Unit
        || mapping == Mapping::Denormalised && !arrays::is_float(layout.dtype)
    {
        values.iter_mut().for_each(|value| *value = share(meaning, *value));
    }
    let has_16_bits = match mapping {
        Mapping::Levels => levels_need_16_bits((least, greatest), layout.dtype, format)?,
        _ => original.is_some_and(|own| own.has_16_bits) && keeps_16_bits(format),
    };

    let white = if has_16_bits { f64::from(u16::MAX) } else { f64::from(u8::MAX) };
    let level = |pixel: usize, colour: usize| {
        let channel = if layout.channels == 1 { 0 } else { preparation.channels.swap(colour) };
        let value = values[layout.offset(pixel, channel)];
        match mapping {
            Mapping::Levels => value,
            Mapping::Denormalised => {
                f64::from(preparation.denormalise(value as f32, channel, layout)) * (white / 255.0)
            }
            Mapping::Unit => value * white,
            Mapping::Stretched { black, white: top } => white * (value - black) / (top - black),
        }
    };
    // Quantisation overshoots a little anywhere, and sharpening overshoots far at a few edges.
    let is_clipped = |&pixel: &usize| !(-0.05..=1.05).contains(&(level(pixel, 0) / white));
    let tolerated = if mapping == Mapping::Denormalised { layout.pixels() / 4 } else { 0 };
    if !stretch && (0..layout.pixels()).filter(is_clipped).count() > tolerated {
        console::note_once(
            "values beyond black and white are clipped; --stretch shows each result's whole range, \
             and .npy keeps its values",
        );
    }
    let alpha = original.and_then(|own| own.alpha.as_ref());
    let alpha = alpha.map(|own| resize::alpha(own, layout.size(), None)).transpose()?;
    let opacity_step = if has_16_bits { 1.0 } else { f64::from(LEVEL_STEP) };
    let levels = (0..layout.pixels()).flat_map(|pixel| {
        let opacity = alpha.as_ref().map(|own| f64::from(own.as_raw()[pixel]) / opacity_step);
        (0..layout.channels).map(move |colour| level(pixel, colour)).chain(opacity)
    });
    // The casts clamp, and make NaN black.
    let (deep, shallow) = (|level: f64| level.round() as u16, |level: f64| level.round() as u8);
    use DynamicImage::*;
    Ok(match (layout.channels, alpha.is_some(), has_16_bits) {
        (1, false, false) => ImageLuma8(filled(layout, levels.map(shallow))?),
        (1, true, false) => ImageLumaA8(filled(layout, levels.map(shallow))?),
        (_, false, false) => ImageRgb8(filled(layout, levels.map(shallow))?),
        (_, true, false) => ImageRgba8(filled(layout, levels.map(shallow))?),
        (1, false, true) => ImageLuma16(filled(layout, levels.map(deep))?),
        (1, true, true) => ImageLumaA16(filled(layout, levels.map(deep))?),
        (_, false, true) => ImageRgb16(filled(layout, levels.map(deep))?),
        (_, true, true) => ImageRgba16(filled(layout, levels.map(deep))?),
    })
}

/// Values that are their own levels cannot be scaled, so the file has to hold each as it is.
fn levels_need_16_bits(
    (least, greatest): (f64, f64),
    dtype: DType,
    format: ImageFormat,
) -> Result<bool, Cause> {
    let white = if holds_16_bits(format) { u16::MAX } else { u8::MAX.into() };
    if least < 0.0 || greatest > white.into() {
        return Err(format!(
            "the result runs from {least} to {greatest}, but this format's levels from 0 to \
             {white}; write it to .npy or .npz, or add --stretch"
        )
        .into());
    }
    Ok(greatest > u8::MAX.into() || dtype == DType::U16 && holds_16_bits(format))
}

fn keeps_16_bits(format: ImageFormat) -> bool {
    if !holds_16_bits(format) {
        console::note_once("the input has 16 bits and this format 8; .png and .tiff keep all");
    }
    holds_16_bits(format)
}

/// What `value` stands for, with a logarithm undone.
fn share(meaning: Meaning, value: f64) -> f64 {
    let decoded = meaning.decode(value);
    if meaning.quantity == Quantity::LogProbability { decoded.exp() } else { decoded }
}

fn filled<P: Pixel>(
    layout: &Layout,
    levels: impl Iterator<Item = P::Subpixel>,
) -> Result<ImageBuffer<P, Vec<P::Subpixel>>, Cause> {
    let [width, height] = layout.size();
    Ok(ImageBuffer::from_raw(width, height, levels.collect()).ok_or("the picture is incomplete")?)
}
