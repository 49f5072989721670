//! Resizes as Pillow does, and crops as torchvision and timm do, since models are trained on those.

use fast_image_resize::{
    FilterType, PixelTrait, ResizeAlg, ResizeOptions, Resizer,
    images::{TypedImage, TypedImageRef},
    pixels::{U16, U16x3},
};

use super::{Alpha, Pixels, preparation::Filter};
use crate::error::Cause;

const INCOMPLETE: &str = "the resized picture is incomplete";

/// Without a `crop_fraction`, the picture is stretched.
pub fn colours(
    source: &Pixels,
    size: [u32; 2],
    filter: Filter,
    crop_fraction: Option<f64>,
) -> Result<Pixels, Cause> {
    let filter = match filter {
        Filter::Bilinear => FilterType::Bilinear,
        Filter::Bicubic => FilterType::CatmullRom,
    };
    let pixels = Vec::from_iter(source.as_chunks().0.iter().map(|&rgb| U16x3::new(rgb)));
    let resized = resize(&pixels, source.dimensions().into(), size, filter, crop_fraction)?;
    let levels = resized.pixels().iter().flat_map(|pixel| pixel.0).collect();
    Ok(Pixels::from_raw(size[0], size[1], levels).ok_or(INCOMPLETE)?)
}

/// Always bilinear, since a cubic filter's ringing would make transparent pixels show.
pub fn alpha(source: &Alpha, size: [u32; 2], crop_fraction: Option<f64>) -> Result<Alpha, Cause> {
    let pixels = Vec::from_iter(source.iter().map(|&level| U16::new(level)));
    let own = source.dimensions().into();
    let resized = resize(&pixels, own, size, FilterType::Bilinear, crop_fraction)?;
    let levels = resized.pixels().iter().map(|pixel| pixel.0).collect();
    Ok(Alpha::from_raw(size[0], size[1], levels).ok_or(INCOMPLETE)?)
}

fn resize<P: PixelTrait>(
    pixels: &[P],
    own: [u32; 2],
    size: [u32; 2],
    filter: FilterType,
    crop_fraction: Option<f64>,
) -> Result<TypedImage<'static, P>, Cause> {
    let mut options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(filter));
    if let Some(fraction) = crop_fraction {
        let [(left, width), (top, height)] = centre_crop(own, size, fraction);
        options = options.crop(left, top, width, height);
    }
    let mut resized = TypedImage::new(size[0], size[1]);
    let source = TypedImageRef::new(own[0], own[1], pixels)?;
    Resizer::new().resize_typed(&source, &mut resized, &options)?;
    Ok(resized)
}

/// The start and length, on each axis of the source, of what is left by "resize until the picture
/// covers `size / fraction`, then crop `size` from the centre".
///
/// Resizing only that part gives the same pixels, and makes no huge copy of a long thin picture.
fn centre_crop(own: [u32; 2], size: [u32; 2], fraction: f64) -> [(f64, f64); 2] {
    let (own, size) = (own.map(f64::from), size.map(f64::from));
    let cover = size.map(|size| (size / fraction).floor());
    let tight = if cover[0] * own[1] >= cover[1] * own[0] { 0 } else { 1 };
    [0, 1].map(|axis| {
        let resized = (cover[tight] * own[axis] / own[tight]).floor();
        let scale = own[axis] / resized;
        let start = ((resized - size[axis]) / 2.0).round_ties_even() * scale;
        (start, (size[axis] * scale).min(own[axis] - start))
    })
}
