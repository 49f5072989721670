//! Convolution and its adjoint.

use super::{Axis, Operands, Operator, Padding, Signature, Window, window};
use crate::{
    DType, Fault, Tensor, Type,
    error::require,
    interrupt::{self, Throttle},
};

// Limits on a model. A phase is one position within the strides of a transposed convolution. Whatever
// runs a layer may keep a table entry for each tap, and for each phase even if it has no tap.
const MAX_TAPS: usize = 1 << 22;
const MAX_PHASES: usize = 1 << 14;

/// Cross-correlation of `[N, C, ...]` with weights `[K, C / groups, ...]`, plus an optional bias.
#[derive(Clone, Debug, PartialEq)]
pub struct Conv {
    /// How the kernel slides.
    pub window: Window,
    /// How many independent parts the channels form.
    pub groups: usize,
}

impl Conv {
    /// The geometry of each spatial axis.
    pub fn axes(&self, inputs: Operands) -> Result<Vec<Axis>, Fault> {
        let (x, w) = image_and_weights(inputs, self.groups)?;
        self.window.slide(&x[2..], &w[2..], window::Overhang::None)
    }
}

impl Operator for Conv {
    fn signature(&self) -> Signature {
        Signature::new("Conv", 2..=3)
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        inputs.expect_all(DType::F32)?;
        let axes = self.axes(inputs)?;
        let w = inputs.shape(1);
        let sizes = axes.iter().map(|axis| axis.windows);
        result_type(inputs, w[1].saturating_mul(self.groups), w[0], sizes)
    }

    fn evaluate(&self, inputs: Operands, Type { shape, .. }: &Type) -> Result<Tensor, Fault> {
        let axes = self.axes(inputs)?;
        let (x, w) = (inputs.values::<f32>(0)?, inputs.values::<f32>(1)?);
        let (channels, filters) = (inputs.shape(1)[1], shape[1] / self.groups);
        let (x_plane, y_plane) = (plane(inputs.shape(0)), plane(shape));
        let mut y = biased_output(inputs, shape)?;
        let kernel = plane(inputs.shape(1));
        let mut throttle = Throttle::default();
        for at in 0..y_plane {
            let taps = window::taps_of(&axes, at);
            let mut patch = vec![0.0; channels * kernel];
            // A part is one group of one image.
            for (part, x) in x.chunks(channels * x_plane).enumerate() {
                for (patch, x) in patch.chunks_mut(kernel).zip(x.chunks(x_plane)) {
                    taps.iter().for_each(|&(tap, from)| patch[tap] = f64::from(x[from]));
                }
                let w = w.chunks(patch.len()).skip(part % self.groups * filters).take(filters);
                for (k, w) in w.enumerate() {
                    throttle.count(w.len())?;
                    let sum: f64 = patch.iter().zip(w).map(|(x, &w)| x * f64::from(w)).sum();
                    y[(part * filters + k) * y_plane + at] += sum;
                }
            }
        }
        rounded(shape, y)
    }
}

/// The adjoint of [`Conv`], with weights `[C, K / groups, ...]` and an optional bias.
#[derive(Clone, Debug, PartialEq)]
pub struct ConvTranspose {
    /// How the kernel slides over the output.
    pub window: Window,
    /// How many independent parts the channels form.
    pub groups: usize,
    /// Extra positions after each axis. Empty means none.
    pub output_padding: Vec<usize>,
    /// The output's spatial sizes, from which the pads follow. Empty leaves them to `window`.
    pub output_sizes: Vec<usize>,
}

impl ConvTranspose {
    /// The geometry of each spatial axis.
    pub fn axes(&self, inputs: Operands) -> Result<Vec<Axis>, Fault> {
        let (x, w) = image_and_weights(inputs, self.groups)?;
        window::check_rank(w.len() - 2)?;
        let mut axes = self.window.attributes(&w[2..])?;
        let lists =
            [("output padding", &self.output_padding), ("output shape", &self.output_sizes)];
        for (name, list) in lists {
            let fits = list.is_empty() || list.len() == axes.len();
            require!(fits, Shape, "the {name} {list:?} does not suit an input of {x:?}");
            Type::new(DType::F32, list.clone())?;
        }

        let phases = axes.iter().fold(1usize, |phases, axis| phases.saturating_mul(axis.stride));
        let fits = phases <= MAX_PHASES;
        require!(fits, Value, "the product of the strides is over the limit of {MAX_PHASES}");
        let same = !matches!(self.window.padding, Padding::Explicit(_));
        for (i, axis) in axes.iter_mut().enumerate() {
            axis.windows = x[2 + i];
            require!(axis.windows > 0, Shape, "the map {:?} is empty", &x[2..]);
            let extra = self.output_padding.get(i).unwrap_or(&0);
            let full = ((axis.windows - 1) * axis.stride + axis.span() + extra) as isize;
            let wanted = self.output_sizes.get(i).copied();
            if let Some(size) = wanted.or(same.then_some(axis.windows * axis.stride)) {
                // An output that is larger than the taps reach grows at its end.
                let excess = full - size as isize;
                axis.pads = if excess < 0 { [0, excess] } else { self.window.split(excess) };
            }
            let size = full - axis.pads[0] - axis.pads[1];
            require!(size > 0, Shape, "the padding leaves nothing of the output");
            axis.size = size as usize;
        }
        Ok(axes)
    }
}

impl Operator for ConvTranspose {
    fn signature(&self) -> Signature {
        Signature::new("ConvTranspose", 2..=3)
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        inputs.expect_all(DType::F32)?;
        let axes = self.axes(inputs)?;
        let w = inputs.shape(1);
        let sizes = axes.iter().map(|axis| axis.size);
        result_type(inputs, w[0], w[1].saturating_mul(self.groups), sizes)
    }

    fn evaluate(&self, inputs: Operands, Type { shape, .. }: &Type) -> Result<Tensor, Fault> {
        let axes = self.axes(inputs)?;
        let (x, w) = (inputs.values::<f32>(0)?, inputs.values::<f32>(1)?);
        let (channels, filters) = (inputs.shape(0)[1], inputs.shape(1)[1]);
        let (x_plane, y_plane) = (plane(inputs.shape(0)), plane(shape));
        let mut y = biased_output(inputs, shape)?;
        let kernel = plane(inputs.shape(1));
        let mut throttle = Throttle::default();
        for at in 0..x_plane {
            let taps = window::taps_of(&axes, at);
            for (image_channel, x) in x.chunks(x_plane).enumerate() {
                let part = image_channel / (channels / self.groups);
                let w = w.chunks(kernel).skip(image_channel % channels * filters).take(filters);
                for (w, y) in w.zip(y[part * filters * y_plane..].chunks_mut(y_plane)) {
                    throttle.count(kernel)?;
                    for &(tap, to) in &taps {
                        y[to] += f64::from(x[at]) * f64::from(w[tap]);
                    }
                }
            }
        }
        rounded(shape, y)
    }
}

fn rounded(shape: &[usize], sums: Vec<f64>) -> Result<Tensor, Fault> {
    Tensor::new(shape, interrupt::until_stopped(sums.into_iter()).map(|sum| sum as f32).collect())
}

fn plane(shape: &[usize]) -> usize {
    shape[2..].iter().product()
}

fn image_and_weights(inputs: Operands<'_>, groups: usize) -> Result<(&[usize], &[usize]), Fault> {
    let (x, w) = (inputs.shape(0), inputs.shape(1));
    let fits = x.len() == w.len() && x.len() > 2 && !w.contains(&0);
    require!(fits, Shape, "weights of shape {w:?} do not suit an input of {x:?}");
    let fits = plane(w) <= MAX_TAPS;
    require!(fits, Shape, "a kernel of {:?} is over the limit of {MAX_TAPS} taps", &w[2..]);
    let even = groups > 0 && w[0].is_multiple_of(groups);
    require!(even, Shape, "{} channels cannot be split into {groups} groups", w[0]);
    Ok((x, w))
}

fn result_type(
    inputs: Operands,
    channels: usize,
    filters: usize,
    sizes: impl Iterator<Item = usize>,
) -> Result<Type, Fault> {
    let x = inputs.shape(0);
    let found = x[1];
    require!(
        found == channels,
        Shape,
        "the input has {found} channels, the weights need {channels}"
    );
    let fits = !inputs.has(2) || inputs.shape(2) == [filters];
    require!(fits, Shape, "a bias of shape {:?} does not suit {filters} channels", inputs.shape(2));
    Type::new(DType::F32, [x[0], filters].into_iter().chain(sizes).collect::<Vec<_>>())
}

/// The output's sums, holding only the bias so far.
fn biased_output(inputs: Operands, shape: &[usize]) -> Result<Vec<f64>, Fault> {
    let bias = inputs.has(2).then(|| inputs.values::<f32>(2)).transpose()?;
    let (count, plane) = (shape.iter().product(), plane(shape));
    let own = |at: usize| bias.map_or(0.0, |bias| bias[at / plane % shape[1]].into());
    let mut sums = Vec::with_capacity(count);
    sums.extend(interrupt::until_stopped((0..count).map(own)));
    interrupt::check().map(|()| sums)
}
