//! Describes a tensor that holds one picture: its size, its element type, and NCHW or NHWC.

use fewmul::{DType, Dim, Port, Tensor};

use super::MAX_PIXELS;
use crate::{Error, Result};

/// A narrower result is more likely a table: rows of boxes or key points have up to seven numbers.
const LEAST_SIDE: usize = 8;

#[derive(Clone, Copy)]
pub struct Descriptor {
    pub width: usize,
    pub height: usize,
    /// 1 or 3.
    pub channels: usize,
    pub(super) dtype: DType,
    /// Whether the model or the user sets a size. If not, the picture goes in whole.
    pub(super) is_resized: bool,
    is_nhwc: bool,
    has_batch_axis: bool,
}

impl Descriptor {
    /// How `port` takes a picture whose own width and height are `size`. `given` is its `--shape`.
    pub fn for_input(port: &Port, given: Option<&[usize]>, size: (u32, u32)) -> Result<Self> {
        let fixed = |dim: &Dim| if let Dim::Fixed(size) = dim { Some(*size) } else { None };
        let axes = match (given, &port.shape) {
            (Some(shape), _) => shape.iter().copied().map(Some).collect(),
            (None, Some(dims)) => dims.iter().map(fixed).collect(),
            (None, None) => vec![None; 4],
        };
        let descriptor = Self::of_axes(port.dtype, &axes, (size.0 as usize, size.1 as usize));
        descriptor.filter(|_| port.dtype.is_float() || port.dtype == DType::U8).ok_or_else(|| {
            let shape = given.map(|shape| format!(" with --shape {shape:?}")).unwrap_or_default();
            Error::Usage(format!(
                "input '{}' is {port}{shape}, but a picture needs floats or uint8, a batch of 1, \
                 1 or 3 channels, and 1 to {MAX_PIXELS} pixels",
                port.name
            ))
        })
    }

    /// Describes a result, if it can be shown as one picture.
    pub fn for_output(tensor: &Tensor) -> Option<Self> {
        let shape = tensor.shape();
        let channel_axis = (shape.len() == 2).then_some(1);
        let axes: Vec<_> =
            channel_axis.into_iter().chain(shape.iter().copied()).map(Some).collect();
        // One row or column of numbers is a vector, such as a classifier's scores.
        let is_vector = |descriptor: &Self| {
            descriptor.channels == 1 && descriptor.width.min(descriptor.height) == 1
        };
        Self::of_axes(tensor.dtype(), &axes, (1, 1)).filter(|descriptor| !is_vector(descriptor))
    }

    /// Finds the channels, the height and the width among `axes`. A free axis is `None`, and follows
    /// the picture's own size.
    fn of_axes(dtype: DType, axes: &[Option<usize>], own_size: (usize, usize)) -> Option<Self> {
        let (own_width, own_height) = own_size;
        let (has_batch_axis, axes) = match *axes {
            [None | Some(1), a, b, c] => (true, [a, b, c]),
            [a, b, c] => (false, [a, b, c]),
            _ => return None,
        };
        let (channels, is_nhwc, height, width) = match axes {
            [Some(channels @ (1 | 3)), height, width] => (channels, false, height, width),
            [height, width, Some(channels @ (1 | 3))] => (channels, true, height, width),
            // Among three axes, a free first one is the batch of a model for grey pictures.
            [None, height, width] => (if has_batch_axis { 3 } else { 1 }, false, height, width),
            _ => return None,
        };
        let scaled = |size: usize, times: usize, over: usize| {
            ((size as f64 * times as f64 / over as f64).round() as usize).max(1)
        };
        let is_resized = width.is_some() || height.is_some();
        let (width, height) = match (width, height) {
            (Some(width), Some(height)) => (width, height),
            (Some(width), None) => (width, scaled(own_height, width, own_width)),
            (None, Some(height)) => (scaled(own_width, height, own_height), height),
            (None, None) => (own_width, own_height),
        };
        let fits = (1..=MAX_PIXELS).contains(&(width.saturating_mul(height) as u64));
        fits.then_some(Self { width, height, channels, dtype, is_resized, is_nhwc, has_batch_axis })
    }

    /// Whether this result looks like a feature map of an input with this width and height, rather
    /// than like a table of boxes or scores.
    pub fn is_feature_map_of(&self, input: [u32; 2]) -> bool {
        let (own, input) = (self.size().map(f64::from), input.map(f64::from));
        let both = |holds: &dyn Fn(f64, f64) -> bool| (0..2).all(|at| holds(own[at], input[at]));
        // Strides round either way, and upscalers take whole factors.
        let stride = (input[0] / own[0]).round().max(1.0);
        let factor = (own[0] / input[0]).round();
        let is_scaled = both(&|own, input| (own - input / stride).abs() < 1.0)
            || both(&|own, input| own == input * factor);
        // Layers without padding take the same margin from both axes.
        let margin = input[0] - own[0];
        let is_trimmed = both(&|own, input| input - own == margin && (0.0..own).contains(&margin));
        let is_alike = (0.5..=2.0).contains(&(own[0] / own[1] * input[1] / input[0]));
        let is_wide = self.width.min(self.height) >= LEAST_SIDE;
        own == input
            || match self.has_batch_axis {
                true => self.width.min(self.height) > 1 && is_scaled || is_wide && is_alike,
                // Three axes are what detectors give, so only the sizes that layers lead to will do.
                false => is_wide && (is_scaled || is_trimmed),
            }
    }

    /// Whether this result looks like a picture, where no input has a size to compare it with.
    pub fn is_picture_alone(&self) -> bool {
        let (short, long) = (self.width.min(self.height), self.width.max(self.height));
        short >= LEAST_SIDE && (long <= 2 * short || self.channels == 3)
    }

    /// The width and the height. Neither is over [`MAX_PIXELS`].
    pub fn size(&self) -> [u32; 2] {
        [self.width as u32, self.height as u32]
    }

    /// The bytes that such a picture takes, as pixels and as a tensor.
    pub fn conversion_bytes(&self) -> usize {
        self.pixels() * (size_of::<[u16; 3]>() + self.channels * size_of::<f32>())
    }

    pub fn shape(&self) -> Vec<usize> {
        let axes = match self.is_nhwc {
            true => [self.height, self.width, self.channels],
            false => [self.channels, self.height, self.width],
        };
        self.has_batch_axis.then_some(1).into_iter().chain(axes).collect()
    }

    pub fn pixels(&self) -> usize {
        self.width * self.height
    }

    /// Where a channel of a pixel is among the tensor's values. Pixels count row by row.
    pub fn offset(&self, pixel: usize, channel: usize) -> usize {
        match self.is_nhwc {
            true => pixel * self.channels + channel,
            false => channel * self.pixels() + pixel,
        }
    }
}
