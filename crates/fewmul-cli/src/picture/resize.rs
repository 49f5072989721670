//! Resizes as Pillow does, and crops as torchvision and timm do, since models are trained on those.

use fast_image_resize::{
    FilterType, IntoImageViewMut, PixelTrait, ResizeAlg, ResizeOptions, Resizer,
    pixels::{U16, U16x3},
};

use super::{Alpha, Pixels, preprocessing::Filter};
use crate::Cause;

/// Resizes the colours to a width and a height. Without a `crop_fraction`, they are stretched.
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
    resize::<U16x3, _>(source, Pixels::new(size[0], size[1]), filter, crop_fraction)
}

/// Resizes alpha, always bilinearly: a cubic filter's ringing would make transparent pixels show.
pub fn alpha(source: &Alpha, size: [u32; 2], crop_fraction: Option<f64>) -> Result<Alpha, Cause> {
    resize::<U16, _>(source, Alpha::new(size[0], size[1]), FilterType::Bilinear, crop_fraction)
}

/// Fills `target`. Naming the pixel type `P` spares the build the library's code for all others.
fn resize<P: PixelTrait, I: IntoImageViewMut>(
    source: &I,
    mut target: I,
    filter: FilterType,
    crop_fraction: Option<f64>,
) -> Result<I, Cause> {
    let mut options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(filter));
    if let Some(fraction) = crop_fraction {
        let [own, size] = [source, &target].map(|image| [image.width(), image.height()]);
        let [(left, width), (top, height)] = centre_crop(own, size, fraction);
        options = options.crop(left, top, width, height);
    }
    let views = source.image_view::<P>().zip(target.image_view_mut());
    let (from, mut to) = views.ok_or("the picture has another pixel type")?;
    Resizer::new().resize_typed(&from, &mut to, &options)?;
    drop(to);
    Ok(target)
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
