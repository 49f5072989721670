//! Resizes as Pillow does, and crops as torchvision and timm do, since models are trained on those.

use fast_image_resize::{
    FilterType, ResizeAlg, ResizeOptions, Resizer,
    images::{TypedImage, TypedImageRef},
    pixels::U16x3,
};

use super::{
    Pixels,
    preparation::{Filter, Preparation},
};
use crate::error::Cause;

pub fn resize(source: Pixels, size: [u32; 2], preparation: &Preparation) -> Result<Pixels, Cause> {
    let own = [source.width(), source.height()];
    let filter = match preparation.filter {
        Filter::Bilinear => FilterType::Bilinear,
        Filter::Bicubic => FilterType::CatmullRom,
    };
    let mut options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(filter));
    if let Some(fraction) = preparation.crop_fraction {
        let [(left, width), (top, height)] = centre_crop(own, size, fraction);
        options = options.crop(left, top, width, height);
    }
    let pixels = source.into_raw();
    let pixels: Vec<_> = pixels.as_chunks().0.iter().map(|&rgb| U16x3::new(rgb)).collect();
    let mut resized = TypedImage::<U16x3>::new(size[0], size[1]);
    Resizer::new().resize_typed(
        &TypedImageRef::new(own[0], own[1], &pixels)?,
        &mut resized,
        &options,
    )?;
    let levels = resized.pixels().iter().flat_map(|pixel| pixel.0).collect();
    Ok(Pixels::from_raw(size[0], size[1], levels).ok_or("the resized picture is incomplete")?)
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
