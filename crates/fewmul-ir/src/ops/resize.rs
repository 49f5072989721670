//! Resampling on a regular grid. It is separable, so each axis gets a table of taps.

use super::{Operands, Operator, Signature};
use crate::{Fault, Scalar, Tensor, Type, error::require, index};

/// How a value between samples is found.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Interpolation {
    /// From one sample.
    Nearest(Rounding),
    /// From the two nearest samples.
    Linear,
    /// From four samples, by Keys's kernel with this coefficient.
    Cubic(f32),
}

impl Interpolation {
    /// The samples around `position`, and their weights, for a kernel that is `stretch` times as wide.
    pub(super) fn taps(self, position: f64, stretch: f64) -> impl Iterator<Item = (i64, f64)> {
        let (position, radius) = match self {
            Self::Nearest(rounding) => (rounding.round(position), 0.0),
            Self::Linear => (position, stretch),
            Self::Cubic(_) => (position, 2.0 * stretch),
        };
        let weight = move |d: f64| match self {
            Self::Cubic(a) if d <= 1.0 => {
                ((f64::from(a) + 2.0) * d - f64::from(a) - 3.0) * d * d + 1.0
            }
            Self::Cubic(a) => f64::from(a) * (((d - 5.0) * d + 8.0) * d - 4.0),
            Self::Linear => 1.0 - d,
            Self::Nearest(_) => 1.0,
        };
        let near = match self {
            Self::Nearest(_) => position as i64..=position as i64,
            _ => {
                ((position - radius).floor() as i64).saturating_add(1)
                    ..=((position + radius).ceil() as i64).saturating_sub(1)
            }
        };
        let taps = near.map(move |at| (at, weight((at as f64 - position).abs() / stretch)));
        taps.filter(|tap| tap.1 != 0.0)
    }
}

/// Which sample is the nearest.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rounding {
    /// A tie goes to the earlier one.
    HalfDown,
    /// A tie goes to the later one.
    HalfUp,
    /// A tie goes to the even one.
    HalfEven,
    /// The sample at or before the position.
    Floor,
    /// The sample at or after the position.
    Ceil,
    /// The floor when enlarging and the ceiling when shrinking, as before opset 11.
    ByScale,
}

impl Rounding {
    fn round(self, x: f64) -> f64 {
        match self {
            Self::HalfDown => (x - 0.5).ceil(),
            Self::HalfUp => (x + 0.5).floor(),
            Self::HalfEven => x.round_ties_even(),
            Self::Floor | Self::ByScale => x.floor(),
            Self::Ceil => x.ceil(),
        }
    }
}

/// Where an output lies in the input: ONNX's `coordinate_transformation_mode`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Coordinates {
    /// `(i + 0.5) / scale - 0.5`.
    HalfPixel,
    /// As `HalfPixel`, but centred when the size has been rounded down.
    HalfPixelSymmetric,
    /// As `HalfPixel`, but a single output lies at 0.
    PytorchHalfPixel,
    /// `(i + 0.5) / scale`.
    TfHalfPixelForNearest,
    /// The first and the last output lie on the first and the last input.
    AlignCorners,
    /// `i / scale`.
    Asymmetric,
    /// The first and the last output lie on the ends of the region, which is in fractions of the input's size.
    CropAndResize,
}

/// How given sizes are met: ONNX's `keep_aspect_ratio_policy`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Aspect {
    /// Each axis gets its size.
    Stretch,
    /// All axes take the smallest of their scales.
    NotLarger,
    /// All axes take the largest of their scales.
    NotSmaller,
}

/// ONNX's Resize. The operands are the data, the region, the scales and the sizes.
#[derive(Clone, Debug, PartialEq)]
pub struct Resize {
    /// How a value between samples is found.
    pub interpolation: Interpolation,
    /// Where an output lies in the input.
    pub coordinates: Coordinates,
    /// How given sizes are met.
    pub aspect: Aspect,
    /// The axes that the other operands speak of. Empty means all.
    pub axes: Vec<i64>,
    /// Whether the kernel widens when shrinking.
    pub antialias: bool,
    /// Whether samples past the edge are left out, rather than taken from the edge.
    pub exclude_outside: bool,
    /// The result where a region leaves the input.
    pub extrapolation: f32,
}

/// For each output position of an axis, its inputs and their weights. A position outside the input has none.
#[derive(Clone, Debug, Default)]
pub struct Sampling {
    ends: Vec<usize>,
    taps: Vec<(usize, f64)>,
}

impl Sampling {
    /// The number of output positions.
    pub fn outputs(&self) -> usize {
        self.ends.len()
    }

    /// The inputs of one output position, and their weights.
    #[inline]
    pub fn taps(&self, output: usize) -> &[(usize, f64)] {
        &self.taps[output.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[output]]
    }
}

impl<T: IntoIterator<Item = (usize, f64)>> FromIterator<T> for Sampling {
    fn from_iter<I: IntoIterator<Item = T>>(outputs: I) -> Self {
        let mut sampling = Self::default();
        for taps in outputs {
            sampling.taps.extend(taps);
            sampling.ends.push(sampling.taps.len());
        }
        sampling
    }
}

/// The change to one axis.
#[derive(Clone, Copy)]
struct Stretch {
    input: usize,
    output: usize,
    /// As a fraction, which is exact when the sizes were given.
    scale: [f64; 2],
    region: [f64; 2],
}

impl Resize {
    fn stretches(&self, inputs: Operands) -> Result<Vec<Stretch>, Fault> {
        let x = inputs.shape(0);
        let mut axes = index::axes(&self.axes, x.len())?;
        if axes.is_empty() {
            axes.extend(0..x.len());
        }
        let list = |i: usize, count: usize| {
            let ty = inputs.0[i].ty;
            require!(
                ty.elements() == count,
                Shape,
                "input {i} must have {count} values, but is {ty}"
            );
            Ok(inputs.value(i)?.floats().collect::<Vec<_>>())
        };
        let same =
            |&n: &usize| Stretch { input: n, output: n, scale: [1.0; 2], region: [0.0, 1.0] };
        let mut all = Vec::from_iter(x.iter().map(same));
        if self.coordinates == Coordinates::CropAndResize && inputs.given(1) {
            let region = list(1, 2 * axes.len())?;
            let is_finite = region.iter().all(|end| end.is_finite());
            require!(is_finite, Value, "the region {region:?} is not finite");
            for (i, &axis) in axes.iter().enumerate() {
                all[axis].region = [region[i], region[axes.len() + i]];
            }
        }
        let has_scales = inputs.given(2);
        require!(
            has_scales != inputs.given(3),
            Value,
            "either the scales or the sizes must be given"
        );
        if has_scales {
            for (&axis, scale) in axes.iter().zip(list(2, axes.len())?) {
                let is_positive = scale > 0.0 && scale.is_finite();
                require!(is_positive, Value, "the scale {scale} is not positive");
                all[axis].scale = [scale, 1.0];
                if scale != 1.0 {
                    // The product is in fp32, as in the exporters: 10 times 0.7 has to give 7.
                    all[axis].output = (x[axis] as f32 * scale as f32) as usize;
                }
            }
        } else {
            let sizes = list(3, axes.len())?;
            let are_sizes = sizes.iter().all(|&size| size >= 0.0);
            require!(are_sizes, Value, "the sizes {sizes:?} are negative");
            let scales = axes.iter().zip(&sizes).map(|(&axis, &size)| [size, x[axis] as f64]);
            let order = |a: &[f64; 2], b: &[f64; 2]| (a[0] / a[1]).total_cmp(&(b[0] / b[1]));
            let common = match self.aspect {
                Aspect::Stretch => None,
                Aspect::NotLarger => scales.clone().min_by(order),
                Aspect::NotSmaller => scales.clone().max_by(order),
            };
            for (&axis, own) in axes.iter().zip(scales) {
                let scaled = |[to, from]: [f64; 2]| (x[axis] as f64 * to / from).round();
                all[axis].output = common.map_or(own[0], scaled) as usize;
                all[axis].scale = common.unwrap_or(own);
            }
        }
        let has_sources = all.iter().all(|s| s.input > 0 || s.output == 0);
        require!(has_sources, Shape, "the input {x:?} is empty");
        Ok(all)
    }

    /// Where output `i` lies in the input.
    fn position(&self, stretch: Stretch, i: usize) -> f64 {
        let Stretch { scale: [to, from], region: [start, end], .. } = stretch;
        let (i, size) = (i as f64, stretch.input as f64);
        let (length, unscale) = (size * to / from, |x: f64| x * from / to);
        match self.coordinates {
            Coordinates::Asymmetric => unscale(i),
            Coordinates::PytorchHalfPixel if stretch.output == 1 => 0.0,
            Coordinates::HalfPixel | Coordinates::PytorchHalfPixel => unscale(i + 0.5) - 0.5,
            Coordinates::HalfPixelSymmetric => {
                size / 2.0 * (1.0 - stretch.output as f64 / length) + unscale(i + 0.5) - 0.5
            }
            Coordinates::TfHalfPixelForNearest => unscale(i + 0.5),
            Coordinates::AlignCorners if stretch.output == 1 => 0.0,
            Coordinates::AlignCorners => i * (size - 1.0) / (stretch.output - 1) as f64,
            Coordinates::CropAndResize if stretch.output == 1 => (start + end) / 2.0 * (size - 1.0),
            Coordinates::CropAndResize => {
                start * (size - 1.0)
                    + i * (end - start) * (size - 1.0) / (stretch.output - 1) as f64
            }
        }
    }

    fn taps(&self, stretch: Stretch, i: usize) -> Vec<(usize, f64)> {
        let (mut position, last) = (self.position(stretch, i), stretch.input as i64 - 1);
        let is_inside = (0.0..=last as f32).contains(&(position as f32));
        if self.coordinates == Coordinates::CropAndResize && !is_inside {
            return Vec::new();
        }
        let shrinkage = stretch.scale[1] / stretch.scale[0];
        let interpolation = match self.interpolation {
            Interpolation::Nearest(Rounding::ByScale) if shrinkage > 1.0 => {
                Interpolation::Nearest(Rounding::Ceil)
            }
            other => other,
        };
        if let Interpolation::Nearest(_) = interpolation {
            // A scale such as 0.6 is not exact, and must not push a whole position just below itself.
            position = if position.abs() < 1e6 { (position as f32).into() } else { position };
            let nearest = interpolation.taps(position, 1.0);
            return nearest.map(|(at, _)| (at.clamp(0, last) as usize, 1.0)).collect();
        }
        let mut taps = Vec::from_iter(
            interpolation.taps(position, if self.antialias { shrinkage.max(1.0) } else { 1.0 }),
        );
        taps.retain(|(at, _)| !self.exclude_outside || (0..=last).contains(at));
        let total: f64 = taps.iter().map(|(_, weight)| weight).sum();
        taps.into_iter().map(|(at, weight)| (at.clamp(0, last) as usize, weight / total)).collect()
    }

    /// The table of each axis, unless the axis stays as it is.
    pub fn samplings(&self, inputs: Operands) -> Result<Vec<Option<Sampling>>, Fault> {
        let changes = |s: &Stretch| s.scale[0] != s.scale[1] || s.region != [0.0, 1.0];
        let sampling =
            |s: Stretch| changes(&s).then(|| (0..s.output).map(|i| self.taps(s, i)).collect());
        Ok(self.stretches(inputs)?.into_iter().map(sampling).collect())
    }
}

/// For each element of a `result`, the offsets of the elements of an `input` that it draws on, and their weights.
pub(super) fn taps_of_results(
    samplings: Vec<Option<Sampling>>,
    input: &[usize],
    result: &[usize],
) -> impl Iterator<Item = Vec<(usize, f64)>> + use<> {
    let axes =
        Vec::from_iter(samplings.into_iter().zip(result.to_vec()).zip(index::strides(input)));
    (0..result.iter().product()).map(move |mut i: usize| {
        let mut taps = vec![(0, 1.0)];
        for ((sampling, size), stride) in axes.iter().rev() {
            let same = [(i % size, 1.0)];
            let own = sampling.as_ref().map_or(&same[..], |sampling| sampling.taps(i % size));
            let inner = &taps;
            taps = own
                .iter()
                .flat_map(|&(a, v)| inner.iter().map(move |(at, w)| (at + a * stride, w * v)))
                .collect();
            i /= size;
        }
        taps
    })
}

impl Operator for Resize {
    fn signature(&self) -> Signature {
        Signature::new("Resize", 3..=4).shaped_by(&[1, 2, 3])
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        let shape = Vec::from_iter(self.stretches(inputs)?.iter().map(|s| s.output));
        Type::new(inputs.dtype(0), shape)
    }

    fn evaluate(&self, inputs: Operands, ty: &Type) -> Result<Tensor, Fault> {
        let x = inputs.value(0)?;
        let [low, high] = ty.dtype.range();
        let element = |taps: Vec<(usize, f64)>| {
            let sum = match taps[..] {
                [] => self.extrapolation.into(),
                [(at, 1.0)] => return x.get(at),
                _ => taps.iter().map(|&(at, weight)| x.get(at).float() * weight).sum(),
            };
            let is_float = ty.dtype.is_float();
            Scalar::Float(if is_float { sum } else { f64::round_ties_even(sum).clamp(low, high) })
        };
        ty.collect(taps_of_results(self.samplings(inputs)?, x.shape(), &ty.shape).map(element))
    }
}
