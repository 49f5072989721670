//! Statistics over windows.

use super::{Axis, Operands, Operator, Signature, Statistic, Window, window};
use crate::{DType, Fault, Scalar, Tensor, Type, error::require, index};

/// A statistic of each window of each channel of `[N, C, ...]`.
#[derive(Clone, Debug, PartialEq)]
pub struct Pool {
    /// The maximum, the mean or the sum.
    pub statistic: Statistic,
    /// The taps on each spatial axis.
    pub kernel: Vec<usize>,
    /// How the kernel slides.
    pub window: Window,
    /// Whether a last window may hang over the padded edge.
    pub ceil: bool,
    /// Whether a mean counts the declared padding as zeros. An overhang never counts.
    pub count_padding: bool,
}

impl Pool {
    /// The geometry of each spatial axis.
    pub fn axes(&self, inputs: Operands) -> Result<Vec<Axis>, Fault> {
        let x = inputs.shape(0);
        require!(x.len() > 2, Shape, "an input of shape {x:?} has no spatial axes");
        Type::new(DType::F32, self.kernel.clone())?;
        // ONNX Runtime gives a map that is a little too small one window, and text recognisers rely on that for narrow
        // crops. Its kernels disagree on the divisor of a mean that counts padding, so that stays an error.
        let overhang = match (self.ceil, self.count_padding) {
            (true, _) => window::Overhang::LastWindow,
            (false, false) => window::Overhang::OnlyWindow,
            (false, true) => window::Overhang::None,
        };
        self.window.slide(&x[2..], &self.kernel, overhang)
    }
}

impl Operator for Pool {
    fn signature(&self) -> Signature {
        let name = if self.statistic == Statistic::Max { "MaxPool" } else { "AveragePool" };
        Signature::new(name, 1..=1)
    }

    fn check_attributes(&self) -> Result<(), Fault> {
        let is_known = matches!(self.statistic, Statistic::Max | Statistic::Mean | Statistic::Sum);
        require!(is_known, Value, "there is no pooling by {:?}", self.statistic);
        Ok(())
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        let sizes: Vec<_> = self.axes(inputs)?.iter().map(|axis| axis.windows).collect();
        Type::new(inputs.dtype(0), [&inputs.shape(0)[..2], &sizes].concat())
    }

    fn evaluate(&self, inputs: Operands, ty: &Type) -> Result<Tensor, Fault> {
        let (axes, x) = (self.axes(inputs)?, inputs.value(0)?);
        let results = windows(&axes, ty).map(|(window, offsets)| {
            let count = window::counted_taps_of(&axes, window, self.count_padding);
            self.statistic.of(ty.dtype, offsets.into_iter().map(|at| x.get(at)), count)
        });
        ty.collect(results)
    }
}

/// For each result, its window's index in the feature map, and the offsets of its inputs.
fn windows<'a>(
    axes: &'a [Axis],
    result: &Type,
) -> impl Iterator<Item = (usize, Vec<usize>)> + use<'a> {
    let per_plane: usize = axes.iter().map(|axis| axis.windows).product();
    let plane: usize = axes.iter().map(|axis| axis.size).product();
    (0..result.elements()).map(move |i| {
        let taps = window::taps_of(axes, i % per_plane).into_iter();
        (i % per_plane, taps.map(|(_, at)| i / per_plane * plane + at).collect())
    })
}

/// Where in the flattened input a [`Pool`] first finds each maximum.
#[derive(Clone, Debug, PartialEq)]
pub struct MaxPoolIndices {
    /// The max pooling whose winners are wanted.
    pub pool: Pool,
    /// Whether positions within a feature map count with the first spatial axis fastest.
    pub column_major: bool,
}

impl Operator for MaxPoolIndices {
    fn signature(&self) -> Signature {
        Signature::new("MaxPool", 1..=1)
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        Ok(Type { dtype: DType::I64, ..self.pool.infer(inputs)? })
    }

    fn evaluate(&self, inputs: Operands, ty: &Type) -> Result<Tensor, Fault> {
        let (axes, x) = (self.pool.axes(inputs)?, inputs.value(0)?);
        let reorder = |at: usize| {
            let (mut rest, mut position, mut plane) = (at, 0, 1);
            for axis in axes.iter().rev() {
                (rest, position, plane) =
                    (rest / axis.size, position * axis.size + rest % axis.size, plane * axis.size);
            }
            if self.column_major { rest * plane + position } else { at }
        };
        let indices = windows(&axes, ty).map(|(_, offsets)| {
            let best = offsets.into_iter().min_by(|&a, &b| x.get(b).rank(x.get(a)));
            Scalar::Integer(best.map_or(-1, |at| reorder(at) as i128))
        });
        ty.collect(indices)
    }
}

/// Puts values back where [`MaxPoolIndices`], the second operand, found them, with zeros elsewhere.
/// A third operand may give the shape.
#[derive(Clone, Debug, PartialEq)]
pub struct MaxUnpool(pub Pool);

impl MaxUnpool {
    /// The smallest shape that holds every window.
    fn unpooled(&self, inputs: Operands) -> Result<Type, Fault> {
        let (x, axes) = (inputs.shape(0), self.0.window.attributes(&self.0.kernel)?);
        let fits = x.len() == axes.len() + 2;
        require!(fits, Shape, "a kernel of {:?} does not suit {x:?}", self.0.kernel);
        let size = |(axis, &windows): (&Axis, &usize)| {
            let padded = (windows as isize - 1) * axis.stride as isize + axis.kernel as isize;
            (padded - axis.pads[0] - axis.pads[1]).max(0) as usize
        };
        let sizes = Vec::from_iter(axes.iter().zip(&x[2..]).map(size));
        Type::new(inputs.dtype(0), [&x[..2], &sizes].concat())
    }
}

impl Operator for MaxUnpool {
    fn signature(&self) -> Signature {
        Signature::new("MaxUnpool", 2..=3).shaped_by(&[2])
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        inputs.expect_shape(1, inputs.shape(0))?;
        let unpooled = self.unpooled(inputs)?;
        if !inputs.given(2) {
            return Ok(unpooled);
        }
        Type::new(unpooled.dtype, super::generate::sizes(inputs, 2)?)
    }

    fn evaluate(&self, inputs: Operands, ty: &Type) -> Result<Tensor, Fault> {
        let mut y = vec![0.0; ty.elements()];
        for (value, at) in inputs.value(0)?.floats().zip(inputs.integers(1)?) {
            y[index::position(at, ty.elements())?] = value;
        }
        ty.collect(y.into_iter().map(Scalar::Float))
    }
}
