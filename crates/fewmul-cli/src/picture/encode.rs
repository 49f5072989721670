//! Writes picture files, and says what a format cannot hold.

use std::{
    fs::File,
    io::{BufReader, Cursor},
    path::Path,
};

use image::{ColorType, DynamicImage, GenericImageView, ImageFormat, codecs::jpeg::JpegEncoder};
use png::BitDepth;

use crate::Cause;

/// The text chunk by which a PNG is known for one of our results.
const SOFTWARE: (&str, &str) = ("Software", "fewmul");

/// The encoder's default of 75 would undo much of what a denoiser or an upscaler has done.
const JPEG_QUALITY: u8 = 95;

/// Whether `format` can have 16 bits for each level.
pub fn holds_16_bits(format: ImageFormat) -> bool {
    matches!(format, ImageFormat::Png | ImageFormat::Tiff)
}

pub fn encode(picture: DynamicImage, format: ImageFormat) -> Result<Vec<u8>, Cause> {
    let picture = match (picture.color(), format) {
        (_, ImageFormat::Png) => return encode_png(&picture),
        (_, ImageFormat::Jpeg) if picture.pixels().any(|(.., rgba)| rgba[3] < u8::MAX) => {
            return Err("the input has transparent pixels, which a JPEG would show; \
                 write .png, .webp, .bmp or .tiff"
                .into());
        }
        // These encoders take alpha only with RGB, and not with grey.
        (ColorType::La16, ImageFormat::Tiff) => picture.into_rgba16().into(),
        (ColorType::La8, ImageFormat::Tiff | ImageFormat::Bmp) => picture.into_rgba8().into(),
        _ => picture,
    };
    let mut bytes = Cursor::new(Vec::new());
    if format == ImageFormat::Jpeg {
        picture.write_with_encoder(JpegEncoder::new_with_quality(&mut bytes, JPEG_QUALITY))?;
    } else {
        picture.write_to(&mut bytes, format)?;
    }
    Ok(bytes.into_inner())
}

/// Encodes a PNG with the [`SOFTWARE`] chunk, which `image` has no way to write.
fn encode_png(picture: &DynamicImage) -> Result<Vec<u8>, Cause> {
    let mut bytes = Vec::new();
    let mut encoder = png::Encoder::new(&mut bytes, picture.width(), picture.height());
    encoder.set_compression(png::Compression::Fast);
    encoder.set_filter(png::Filter::Adaptive);
    encoder.add_text_chunk(SOFTWARE.0.to_owned(), SOFTWARE.1.to_owned())?;
    encoder.set_color(match (picture.color().has_color(), picture.color().has_alpha()) {
        (false, false) => png::ColorType::Grayscale,
        (false, true) => png::ColorType::GrayscaleAlpha,
        (true, false) => png::ColorType::Rgb,
        (true, true) => png::ColorType::Rgba,
    });
    let big_endian = picture
        .as_flat_samples_u16()
        .map(|levels| Vec::from_iter(levels.samples.iter().flat_map(|level| level.to_be_bytes())));
    encoder.set_depth(if big_endian.is_some() { BitDepth::Sixteen } else { BitDepth::Eight });
    let mut writer = encoder.write_header()?;
    writer.write_image_data(big_endian.as_deref().unwrap_or(picture.as_bytes()))?;
    writer.finish()?;
    Ok(bytes)
}

/// Whether `path` is a PNG that [`encode`] has made.
pub fn is_result(path: &Path) -> bool {
    // Opening a pipe would block.
    let file = path.is_file().then(|| File::open(path).ok()).flatten();
    let reader = file.and_then(|file| png::Decoder::new(BufReader::new(file)).read_info().ok());
    reader.is_some_and(|reader| {
        let mut chunks = reader.info().uncompressed_latin1_text.iter();
        chunks.any(|chunk| (&*chunk.keyword, &*chunk.text) == SOFTWARE)
    })
}
