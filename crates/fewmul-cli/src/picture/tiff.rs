//! Finds what a TIFF holds beyond one picture of 8 or 16 bits. The decoder would drop or clamp that
//! in silence.

use std::io::Cursor;

use image::{ImageBuffer, Pixel, Primitive};
use tiff::{
    decoder::Decoder,
    tags::{SampleFormat, Tag},
};

use crate::Cause;

/// The number of slices of a volume that is stored as one page.
const IMAGE_DEPTH: Tag = Tag::Unknown(32997);

/// The bit of `NewSubfileType` that marks a thumbnail or a level of a pyramid.
const REDUCED_RESOLUTION: u32 = 1;

/// The values of `ExtraSamples` for alpha.
const PREMULTIPLIED: u16 = 1;
const STRAIGHT: u16 = 2;

type File<'a> = Decoder<Cursor<&'a [u8]>>;

/// Whether these are the bytes of a BigTIFF, which `image` decodes but does not recognise.
pub fn is_big(bytes: &[u8]) -> bool {
    bytes.starts_with(b"II+\0") || bytes.starts_with(b"MM\0+")
}

/// Fails unless the decoder would give all that the file holds. Returns whether the colours are
/// premultiplied by alpha, which the decoder does not undo.
pub fn check(bytes: &[u8]) -> Result<bool, Cause> {
    let mut file = Decoder::new(Cursor::new(bytes))?;
    let mut list = |tag| file.find_tag_unsigned_vec::<u16>(tag).map(Option::unwrap_or_default);
    let (formats, bits) = (list(Tag::SampleFormat)?, list(Tag::BitsPerSample)?);
    let extra = list(Tag::ExtraSamples)?;
    let kind = match formats.first().and_then(|&format| SampleFormat::from_u16(format)) {
        Some(SampleFormat::IEEEFP) => Some("floats"),
        Some(SampleFormat::Int) => Some("signed integers"),
        _ => bits.iter().any(|&bits| bits > 16).then_some("integers of over 16 bits"),
    };
    if let Some(kind) = kind {
        let problem = format!("the TIFF holds {kind}, which have no fixed black and white");
        return Err(format!("{problem}; save the values that the model is to get as .npy").into());
    }
    if !matches!(extra[..], [] | [PREMULTIPLIED | STRAIGHT]) {
        return Err("the TIFF has channels beside its colours and alpha; save it as .npy".into());
    }
    let advice = "save each as a file of its own, or all as .npy";
    match count_pages(&mut file)? {
        1 => Ok(extra == [PREMULTIPLIED]),
        pages => Err(format!("the TIFF has {pages} pages; {advice}").into()),
    }
}

/// Counts the first page, and the later ones that are not just smaller copies of it.
fn count_pages(file: &mut File) -> Result<u64, Cause> {
    let slices = file.find_tag_unsigned(IMAGE_DEPTH)?.unwrap_or(1);
    let description = file.get_tag_ascii_string(Tag::ImageDescription).unwrap_or_default();
    let (width, height) = file.dimensions()?;
    let samples = file.find_tag_unsigned(Tag::SamplesPerPixel)?.unwrap_or(1);
    let page_values = (u64::from(width) * u64::from(height)).saturating_mul(samples);
    let stated = described_pages(&description, page_values).unwrap_or(1);
    let mut listed = 1;
    while file.more_images() {
        file.next_image()?;
        let kind: u32 = file.find_tag_unsigned(Tag::NewSubfileType)?.unwrap_or(0);
        listed += u64::from(kind & REDUCED_RESOLUTION == 0);
    }
    Ok(listed.max(slices).max(stated))
}

/// The number of pages by the first one's description. ImageJ and tifffile may list only that page
/// of a stack: ImageJ then states the number of images there, and tifffile the whole array's shape.
fn described_pages(description: &str, page_values: u64) -> Option<u64> {
    if description.starts_with("ImageJ=") {
        return description.lines().find_map(|line| line.strip_prefix("images=")?.parse().ok());
    }
    let fields: serde_json::Value = serde_json::from_str(description).ok()?;
    let mut sizes = fields["shape"].as_array().filter(|_| fields["truncated"] == true)?.iter();
    sizes.try_fold(1u64, |count, size| count.checked_mul(size.as_u64()?))?.checked_div(page_values)
}

/// Divides premultiplied colours by their alpha.
pub fn unpremultiply<P: Pixel>(picture: &mut ImageBuffer<P, Vec<P::Subpixel>>)
where
    P::Subpixel: Into<u32> + TryFrom<u32>,
{
    let white = P::Subpixel::DEFAULT_MAX_VALUE;
    for pixel in picture.pixels_mut() {
        let alpha: u32 = pixel.channels()[3].into().max(1);
        pixel.apply_without_alpha(|level| {
            ((level.into() * white.into() + alpha / 2) / alpha).try_into().unwrap_or(white)
        });
    }
}
