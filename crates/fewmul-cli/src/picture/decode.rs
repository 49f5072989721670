//! Reads picture files: whole, or not at all.

use std::io::Cursor;

use image::{
    DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits, codecs::webp::WebPDecoder,
    metadata::Orientation,
};

use super::{MAX_PIXELS, tiff};
use crate::{Cause, console, memory::MemoryLimit};

/// A picture whose header is read, and whose pixels are not.
pub struct PictureFile {
    decoder: Box<dyn ImageDecoder>,
    orientation: Orientation,
    is_premultiplied: bool,
}

impl PictureFile {
    pub fn open(bytes: Vec<u8>, memory: MemoryLimit) -> Result<Self, Cause> {
        let format = image::guess_format(&bytes).ok().filter(ImageFormat::reading_enabled);
        let format = format.or(tiff::is_big(&bytes).then_some(ImageFormat::Tiff));
        let format =
            format.ok_or("it is not a PNG, JPEG, WebP, BMP, TIFF, .npy, .npz or .pb file")?;
        if format == ImageFormat::Jpeg {
            check_jpeg(&bytes)?;
        }
        if is_animated(&bytes, format)? {
            return Err("it is an animation; save each frame as a file of its own".into());
        }
        let is_premultiplied = format == ImageFormat::Tiff && tiff::check(&bytes)?;
        let mut limits = Limits::default();
        limits.max_alloc = Some(MAX_PIXELS * size_of::<[u16; 4]>() as u64);
        let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
        reader.limits(limits);
        let mut decoder = reader.into_decoder()?;

        let (width, height) = decoder.dimensions();
        if !(1..=MAX_PIXELS).contains(&(u64::from(width) * u64::from(height))) {
            let problem = format!("it has {width}x{height} pixels; the range is 1 to {MAX_PIXELS}");
            return Err(problem.into());
        }
        // The pixels exist twice for a moment: as the file has them, and with 16 bits.
        let channels = 3 + usize::from(decoder.color_type().has_alpha());
        let widened = width as usize * height as usize * channels * size_of::<u16>();
        memory.admit(widened.saturating_add(decoder.total_bytes() as usize))?;
        // Damaged EXIF data is common, and no reason to refuse the pixels.
        let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
        Ok(Self { decoder: Box::new(decoder), orientation, is_premultiplied })
    }

    /// The width and the height, once the picture is upright.
    pub fn size(&self) -> (u32, u32) {
        use Orientation::*;
        let (width, height) = self.decoder.dimensions();
        match self.orientation {
            Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH => (height, width),
            _ => (width, height),
        }
    }

    /// The picture, upright and with straight alpha.
    pub fn decode(self) -> Result<DynamicImage, Cause> {
        let mut picture = DynamicImage::from_decoder(self.decoder)?;
        picture.apply_orientation(self.orientation);
        match &mut picture {
            DynamicImage::ImageRgba8(own) if self.is_premultiplied => tiff::unpremultiply(own),
            DynamicImage::ImageRgba16(own) if self.is_premultiplied => tiff::unpremultiply(own),
            _ => {}
        }
        Ok(picture)
    }
}

/// Whether the file has more frames than the one that its decoder would give.
fn is_animated(bytes: &[u8], format: ImageFormat) -> Result<bool, Cause> {
    Ok(match format {
        ImageFormat::WebP => WebPDecoder::new(Cursor::new(bytes))?.has_animation(),
        ImageFormat::Png => {
            let reader = png::Decoder::new(Cursor::new(bytes)).read_info()?;
            let png::Info { animation_control, frame_control, .. } = reader.info();
            // Without a frame control before it, the still picture is none of the frames.
            animation_control.is_some_and(|own| own.num_frames > 1 || frame_control.is_none())
        }
        _ => false,
    })
}

/// Fails unless the end marker follows the scan. The decoder would fill missing rows in silence.
fn check_jpeg(bytes: &[u8]) -> Result<(), Cause> {
    const START_OF_SCAN: u8 = 0xda;
    const END_OF_IMAGE: [u8; 2] = [0xff, 0xd9];
    // Step over the headers, because a thumbnail in them has an end marker of its own.
    let mut rest = bytes.get(2..).unwrap_or_default();
    while let &[0xff, marker, high, low, ..] = rest
        && marker != START_OF_SCAN
    {
        // Most phones append a preview or a gain map in this way, so it is no reason to refuse.
        if let [_, 0xe2, _, _, b'M', b'P', b'F', 0, ..] = rest {
            console::note_once("of a JPEG with several pictures (MPO), only the first is read");
        }
        let is_padding = marker == 0xff;
        let length = if is_padding { 1 } else { 2 + usize::from(u16::from_be_bytes([high, low])) };
        rest = rest.get(length..).unwrap_or_default();
    }
    let is_whole = rest.windows(2).any(|pair| pair == END_OF_IMAGE);
    if is_whole { Ok(()) } else { Err("the JPEG is cut short".into()) }
}
