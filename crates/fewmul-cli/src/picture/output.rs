//! From a result's values to pixels. Unless stretching is asked for, a value has the same level in
//! every picture.

use fewmul::{
    DType, Tensor,
    internal::{Meaning, Quantity},
};
use image::{DynamicImage, ImageBuffer, ImageFormat, Pixel};

use super::{Descriptor, LEVEL_STEP, Original, Preprocessing, encode::holds_16_bits, resize};
use crate::{Cause, arrays, console};

/// How values become levels.
#[derive(Clone, Copy, PartialEq)]
enum Mapping {
    /// Each value is its own level: a byte, or the index of a class.
    Levels,
    /// The input's normalisation is undone.
    Denormalised,
    /// What the value stands for runs from black at 0 to white at 1, as in a mask.
    Unit,
    /// These two values become black and white, for `--stretch`.
    Stretched { black: f64, white: f64 },
}

impl Mapping {
    /// The mapping that suits what a result means, whatever its values are.
    fn fixed(
        descriptor: &Descriptor,
        meaning: Meaning,
        input: Option<&Descriptor>,
        preprocessing: &Preprocessing,
    ) -> Self {
        let is_float = descriptor.dtype.is_float();
        let is_alike =
            |own: &Descriptor| own.dtype.is_float() && own.channels == descriptor.channels;
        let is_like_input = preprocessing.suits(descriptor) && input.is_none_or(is_alike);
        match meaning.quantity {
            _ if descriptor.dtype == DType::U8 => Self::Levels,
            _ if descriptor.dtype == DType::Bool => Self::Unit,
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
pub struct PictureOutput<'a> {
    /// Its place among the outputs.
    pub index: usize,
    pub tensor: &'a Tensor,
    pub descriptor: Descriptor,
    pub meaning: Meaning,
}

/// The pixels for a file in `format`, with the depth and the alpha of the `original` if there is one.
pub fn to_picture(
    &PictureOutput { tensor, ref descriptor, meaning, .. }: &PictureOutput,
    original: Option<&Original>,
    preprocessing: &Preprocessing,
    stretch: bool,
    format: ImageFormat,
) -> Result<DynamicImage, Cause> {
    let mut values = arrays::widen(tensor);
    let (least, greatest) = arrays::range(values.iter().copied().filter(|v| v.is_finite()));
    let input = original.map(|own| &own.descriptor);
    let mapping = match stretch {
        true => Mapping::Stretched { black: least, white: greatest },
        false => Mapping::fixed(descriptor, meaning, input, preprocessing),
    };
    if mapping == Mapping::Unit || mapping == Mapping::Denormalised && !descriptor.dtype.is_float()
    {
        values.iter_mut().for_each(|value| *value = decoded(meaning, *value));
    }
    let has_16_bits = match mapping {
        Mapping::Levels => levels_need_16_bits((least, greatest), descriptor.dtype, format)?,
        _ => original.is_some_and(|own| own.has_16_bits) && keeps_16_bits(format),
    };

    let white = if has_16_bits { f64::from(u16::MAX) } else { f64::from(u8::MAX) };
    let level = |pixel: usize, colour: usize| {
        let channel =
            if descriptor.channels == 1 { 0 } else { preprocessing.channels.swap(colour) };
        let value = values[descriptor.offset(pixel, channel)];
        match mapping {
            Mapping::Levels => value,
            Mapping::Denormalised => {
                f64::from(preprocessing.denormalise(value as f32, channel, descriptor))
                    * (white / 255.0)
            }
            Mapping::Unit => value * white,
            Mapping::Stretched { black, white: top } => white * (value - black) / (top - black),
        }
    };
    // Quantisation overshoots a little anywhere, and sharpening overshoots far at a few edges.
    let is_clipped = |&pixel: &usize| !(-0.05..=1.05).contains(&(level(pixel, 0) / white));
    let tolerated = if mapping == Mapping::Denormalised { descriptor.pixels() / 4 } else { 0 };
    if !stretch && (0..descriptor.pixels()).filter(is_clipped).count() > tolerated {
        console::note_once(
            "values beyond black and white are clipped; --stretch shows each result's whole range, \
             and .npy keeps its values",
        );
    }
    let alpha = original.and_then(|own| own.alpha.as_ref());
    let alpha = alpha.map(|own| resize::alpha(own, descriptor.size(), None)).transpose()?;
    let opacity_step = if has_16_bits { 1.0 } else { f64::from(LEVEL_STEP) };
    let levels = (0..descriptor.pixels()).flat_map(|pixel| {
        let opacity = alpha.as_ref().map(|own| f64::from(own.as_raw()[pixel]) / opacity_step);
        (0..descriptor.channels).map(move |colour| level(pixel, colour)).chain(opacity)
    });
    // The casts clamp, and make NaN black.
    let (deep, shallow) = (|level: f64| level.round() as u16, |level: f64| level.round() as u8);
    use DynamicImage::*;
    Ok(match (descriptor.channels, alpha.is_some(), has_16_bits) {
        (1, false, false) => ImageLuma8(filled(descriptor, levels.map(shallow))?),
        (1, true, false) => ImageLumaA8(filled(descriptor, levels.map(shallow))?),
        (_, false, false) => ImageRgb8(filled(descriptor, levels.map(shallow))?),
        (_, true, false) => ImageRgba8(filled(descriptor, levels.map(shallow))?),
        (1, false, true) => ImageLuma16(filled(descriptor, levels.map(deep))?),
        (1, true, true) => ImageLumaA16(filled(descriptor, levels.map(deep))?),
        (_, false, true) => ImageRgb16(filled(descriptor, levels.map(deep))?),
        (_, true, true) => ImageRgba16(filled(descriptor, levels.map(deep))?),
    })
}

/// Whether values that are their own levels need 16 bits. They cannot be scaled, so it fails if
/// `format` cannot hold them.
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

/// Whether `format` keeps a 16-bit input's depth. If not, a note says so.
fn keeps_16_bits(format: ImageFormat) -> bool {
    if !holds_16_bits(format) {
        console::note_once("the input has 16 bits and this format 8; .png and .tiff keep all");
    }
    holds_16_bits(format)
}

/// What `value` stands for once it is dequantised, and any logarithm is undone.
fn decoded(meaning: Meaning, value: f64) -> f64 {
    let decoded = meaning.decode(value);
    if meaning.quantity == Quantity::LogProbability { decoded.exp() } else { decoded }
}

fn filled<P: Pixel>(
    descriptor: &Descriptor,
    levels: impl Iterator<Item = P::Subpixel>,
) -> Result<ImageBuffer<P, Vec<P::Subpixel>>, Cause> {
    let [width, height] = descriptor.size();
    Ok(ImageBuffer::from_raw(width, height, levels.collect()).ok_or("the picture is incomplete")?)
}
