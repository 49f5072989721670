//! Resampling at positions that a tensor gives.

use super::{Edge, Interpolation, Operands, Operator, Signature};
use crate::{DType, Fault, Tensor, Type, error::require, index, interrupt};

/// Samples `[N, C, ...]` at the points `[N, ..., axes]`, whose coordinates run from -1 to 1 and list
/// the last axis first.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GridSample {
    /// How a value between samples is found.
    pub interpolation: Interpolation,
    /// What lies outside. The constant is zero.
    pub edge: Edge,
    /// Whether -1 and 1 are the centres of the outermost pixels rather than their outer edges.
    pub align_corners: bool,
    /// Whether coordinates count pixels from the first one's centre instead, which keeps whole ones
    /// exact, and list the first axis first.
    pub in_pixels: bool,
}

impl GridSample {
    /// The position of -1 on an axis, and the distance from there to 1.
    #[inline]
    fn span(&self, size: usize) -> (f32, f32) {
        let margin = if self.align_corners { 0.0 } else { 0.5 };
        (-margin, size as f32 - 1.0 + 2.0 * margin)
    }

    /// A coordinate in pixels. It is in fp32 as elsewhere, so that a point halfway between two pixels
    /// picks the same one.
    #[inline]
    pub fn unnormalized(&self, coordinate: f32, size: usize) -> f32 {
        let (low, length) = self.span(size);
        if self.in_pixels { coordinate } else { (coordinate + 1.0) * length / 2.0 + low }
    }

    /// A point's coordinate on the spatial `axis`.
    #[inline]
    pub fn coordinate(&self, point: &[f32], axis: usize) -> f32 {
        point[if self.in_pixels { axis } else { point.len() - 1 - axis }]
    }

    /// The positions and weights for one coordinate.
    #[inline]
    pub fn taps(self, coordinate: f32, size: usize) -> impl Iterator<Item = (usize, f64)> {
        let (low, length) = self.span(size);
        let position = f64::from(self.unnormalized(coordinate, size)).clamp(-1e15, 1e15);
        let source = move |at: i64| match self.edge {
            // The mirror stands at the outer edge, so the outermost pixel appears twice.
            Edge::Reflect if !self.align_corners => {
                let at = at.rem_euclid(2 * size as i64) as usize;
                Some(at.min(2 * size - 1 - at))
            }
            edge => edge.source(at, size),
        };
        let (low, length) = (f64::from(low), f64::from(length));
        let position = match (self.interpolation, self.edge) {
            // Mirroring a half changes the way that it rounds.
            (Interpolation::Nearest(_), Edge::Reflect) if length > 0.0 => {
                low + length - ((position - low).rem_euclid(2.0 * length) - length).abs()
            }
            _ => position,
        };
        let taps = self.interpolation.taps(position, 1.0).filter(move |_| !position.is_nan());
        let taps = taps.filter_map(move |(at, weight)| Some((source(at)?, weight)));
        taps.chain(position.is_nan().then_some((0, f64::NAN)))
    }
}

impl Operator for GridSample {
    fn signature(&self) -> Signature {
        Signature::new("GridSample", 2..=2)
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        inputs.expect_all(DType::F32)?;
        let (x, grid) = (inputs.shape(0), inputs.shape(1));
        let fits = (3..=6).contains(&x.len()) && grid.len() == x.len() && !x[2..].contains(&0);
        let fits = fits && grid[0] == x[0] && grid[x.len() - 1] == x.len() - 2;
        require!(fits, Shape, "a grid of shape {grid:?} does not suit an input of {x:?}");
        Type::new(DType::F32, [&x[..2], &grid[1..x.len() - 1]].concat())
    }

    fn evaluate(&self, inputs: Operands, ty: &Type) -> Result<Tensor, Fault> {
        let (x, sizes) = (inputs.values::<f32>(0)?, &inputs.shape(0)[2..]);
        let [_, channels, points] = index::around(&ty.shape, 1..2);
        let plane: usize = sizes.iter().product();
        let mut y = vec![0.0; ty.elements()];
        for (i, point) in inputs.values::<f32>(1)?.chunks(sizes.len()).enumerate() {
            interrupt::check()?;
            let mut taps = vec![(0, 1.0)];
            for (axis, &size) in sizes.iter().enumerate() {
                let coordinate = self.coordinate(point, axis);
                taps = cross(&taps, &Vec::from_iter(self.taps(coordinate, size)), size);
            }
            for channel in i / points * channels..(i / points + 1) * channels {
                let terms =
                    taps.iter().map(|&(at, weight)| f64::from(x[channel * plane + at]) * weight);
                y[channel * points + i % points] = terms.fold(0.0, |sum, term| sum + term) as f32;
            }
        }
        Tensor::new(&*ty.shape, y)
    }
}

/// Combines the taps of the outer axes with those of one more axis of `size`.
fn cross(outer: &[(usize, f64)], inner: &[(usize, f64)], size: usize) -> Vec<(usize, f64)> {
    let with = |&(a, v): &(usize, f64)| inner.iter().map(move |&(b, w)| (a * size + b, v * w));
    outer.iter().flat_map(with).collect()
}

/// Pools regions of `[N, C, H, W]` to one size. The other operands are the regions `[R, 4]`, as
/// left, top, right and bottom, and the image of each.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RoiAlign {
    /// The rows and columns of bins.
    pub bins: [usize; 2],
    /// The samples along each side of a bin. With 0, about one for each pixel.
    pub samples: usize,
    /// From the regions' units to pixels.
    pub scale: f32,
    /// Whether a pixel's centre lies at a half. If not, a region is at least one pixel wide.
    pub half_pixel: bool,
    /// Whether a bin takes its largest weighted neighbour, as ONNX defines it, rather than the mean.
    pub max: bool,
}

/// The positions on either side of a sample and their weights, unless it is outside the feature map.
pub type Neighbours = Option<[(usize, f64); 2]>;

/// The most samples along one side of a region.
const MAX_SAMPLES: usize = 1 << 14;

impl RoiAlign {
    /// The image that a region names. Unlike an index, it cannot count from the end.
    pub fn image(number: i64, images: usize) -> Result<usize, Fault> {
        require!(number >= 0, Value, "a region's image is {number}");
        index::position(number, images)
    }

    /// For each bin of one axis, the taps of each of its samples.
    pub fn taps(
        &self,
        ends: [f32; 2],
        bins: usize,
        size: usize,
    ) -> Result<Vec<Vec<Neighbours>>, Fault> {
        let offset = if self.half_pixel { 0.5 } else { 0.0 };
        let [start, end] = ends.map(|end| end * self.scale - offset);
        let length = if self.half_pixel { end - start } else { (end - start).max(1.0) };
        let step = length / bins as f32;
        let samples = if self.samples > 0 { self.samples } else { step.ceil() as usize };
        let fits = samples.saturating_mul(bins) <= MAX_SAMPLES;
        require!(fits, Value, "a region needs over {MAX_SAMPLES} samples on a side");
        let sample = |bin: usize, i: usize| {
            let at = start + bin as f32 * step + (i as f32 + 0.5) * step / samples as f32;
            let at = Some(f64::from(at)).filter(|at| (-1.0..=size as f64).contains(at))?;
            let at = at.clamp(0.0, size as f64 - 1.0);
            Some([(at as usize, 1.0 - at.fract()), ((at as usize + 1).min(size - 1), at.fract())])
        };
        Ok((0..bins).map(|bin| (0..samples).map(|i| sample(bin, i)).collect()).collect())
    }
}

impl Operator for RoiAlign {
    fn signature(&self) -> Signature {
        Signature::new("RoiAlign", 3..=3)
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        let ([_, channels, height, width], [regions]) = (inputs.sizes(0)?, inputs.sizes(2)?);
        inputs.expect(0, DType::F32)?;
        inputs.expect_shape(1, &[regions, 4])?;
        require!(height * width > 0, Shape, "the map is empty");
        Type::new(DType::F32, [regions, channels, self.bins[0], self.bins[1]])
    }

    fn evaluate(&self, inputs: Operands, ty: &Type) -> Result<Tensor, Fault> {
        let ([images, channels, height, width], x) = (inputs.sizes(0)?, inputs.values::<f32>(0)?);
        let (plane, bins) = (height * width, self.bins[0] * self.bins[1]);
        let mut y = vec![0.0; ty.elements()];
        let regions = inputs.values::<f32>(1)?.as_chunks().0.iter().zip(inputs.integers(2)?);
        for ((region, image), y) in regions.zip(y.chunks_mut(channels * bins)) {
            let [left, top, right, bottom] = *region;
            let x = &x[Self::image(image, images)? * channels * plane..][..channels * plane];
            let rows = self.taps([top, bottom], self.bins[0], height)?;
            let columns = self.taps([left, right], self.bins[1], width)?;
            for bin in 0..bins {
                interrupt::check()?;
                let (down, across) = (&rows[bin / self.bins[1]], &columns[bin % self.bins[1]]);
                // A sample outside the feature map counts as zero.
                let outside = down.iter().chain(across).any(Option::is_none).then_some(0.0);
                for (x, y) in x.chunks(plane).zip(y.chunks_mut(bins)) {
                    let terms = down.iter().flatten().flatten().flat_map(|&(row, v)| {
                        let taps = across.iter().flatten().flatten();
                        taps.map(move |&(column, w)| f64::from(x[row * width + column]) * v * w)
                    });
                    let larger = |a: f64, b: f64| if a >= b || a.is_nan() { a } else { b };
                    y[bin] = match self.max {
                        true => terms.chain(outside).reduce(larger).unwrap_or(0.0),
                        false => terms.sum::<f64>() / (down.len() * across.len()).max(1) as f64,
                    } as f32;
                }
            }
        }
        Tensor::new(&*ty.shape, y)
    }
}
