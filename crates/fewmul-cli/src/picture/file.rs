//! Picture files.

use std::io::Cursor;

use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits, metadata::Orientation};

use super::{MAX_PIXELS, Pixels};
use crate::{error::Cause, memory::MemoryLimit};

/// Decodes a picture and turns it upright. Alpha is dropped, as Pillow's `convert("RGB")` does.
pub fn decode(bytes: &[u8], memory: MemoryLimit) -> Result<Pixels, Cause> {
    let format = image::guess_format(bytes).ok().filter(ImageFormat::reading_enabled);
    let format = format.ok_or("it is not a PNG, JPEG, WebP, BMP, TIFF, .npy, .npz or .pb file")?;
    if format == ImageFormat::Jpeg && !jpeg_is_whole(bytes) {
        return Err("the JPEG is cut short".into());
    }
    let mut limits = Limits::default();
    limits.max_alloc = Some(MAX_PIXELS * size_of::<[u16; 4]>() as u64);
    let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
    reader.limits(limits);
    let mut decoder = reader.into_decoder()?;

    let (width, height) = decoder.dimensions();
    if !(1..=MAX_PIXELS).contains(&(u64::from(width) * u64::from(height))) {
        return Err(
            format!("it has {width}x{height} pixels; the range is 1 to {MAX_PIXELS}").into()
        );
    }
    // The pixels exist twice for a moment: as the file has them, and with 16 bits.
    let widened = width as usize * height as usize * size_of::<[u16; 3]>();
    memory.admit(widened.saturating_add(decoder.total_bytes() as usize))?;
    // Damaged EXIF data is common, and no reason to refuse the pixels.
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    let mut picture = DynamicImage::from_decoder(decoder)?;
    picture.apply_orientation(orientation);
    Ok(picture.into_rgb16())
}

/// Whether the end marker follows the scan. The decoder would fill missing rows in silence.
fn jpeg_is_whole(bytes: &[u8]) -> bool {
    const START_OF_SCAN: u8 = 0xda;
    const END_OF_IMAGE: [u8; 2] = [0xff, 0xd9];
    // Step over the headers, because a thumbnail in them has an end marker of its own.
    let mut rest = bytes.get(2..).unwrap_or_default();
    while let &[0xff, marker, high, low, ..] = rest
        && marker != START_OF_SCAN
    {
        let is_padding = marker == 0xff;
        let length = if is_padding { 1 } else { 2 + usize::from(u16::from_be_bytes([high, low])) };
        rest = rest.get(length..).unwrap_or_default();
    }
    rest.windows(2).any(|pair| pair == END_OF_IMAGE)
}

pub fn encode(picture: &DynamicImage, format: ImageFormat) -> Result<Vec<u8>, Cause> {
    /// The default of 75 would undo much of what a denoiser or an upscaler has done.
    const JPEG_QUALITY: u8 = 95;
    let mut bytes = Cursor::new(Vec::new());
    match format {
        ImageFormat::Jpeg => picture.write_with_encoder(
            image::codecs::jpeg::JpegEncoder::new_with_quality(&mut bytes, JPEG_QUALITY),
        )?,
        _ => picture.write_to(&mut bytes, format)?,
    }
    Ok(bytes.into_inner())
}
