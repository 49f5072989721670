//! Exact sums of products of 8-bit integers.

use super::{Axis, Conv, ConvTranspose, MatMul, Operand, Operands, Operator, Signature, window};
use crate::{DType, Fault, Scalar, Tensor, Type, error::require, index, interrupt};

/// An operator that sums products of its first two operands.
#[derive(Clone, Debug, PartialEq)]
pub enum Product {
    /// A convolution.
    Conv(Conv),
    /// A transposed convolution.
    ConvTranspose(ConvTranspose),
    /// A matrix product.
    MatMul(MatMul),
}

impl Product {
    /// The result's shape. The operands are the input, the weights, and the zero point of each.
    pub(super) fn integer_shape(&self, inputs: Operands) -> Result<Vec<usize>, Fault> {
        for i in 0..2 {
            let dtype = inputs.dtype(i);
            require!(
                matches!(dtype, DType::I8 | DType::U8),
                Value,
                "input {i} is {dtype}, not 8-bit"
            );
            inputs.expect(i + 2, dtype)?;
        }
        let types = [0, 1].map(|i| Type { dtype: DType::F32, shape: inputs.shape(i).to_vec() });
        let floats = types.each_ref().map(|ty| Operand { ty, value: None });
        let ty = match self {
            Self::Conv(conv) => conv.infer(Operands(&floats)),
            Self::ConvTranspose(conv) => conv.infer(Operands(&floats)),
            Self::MatMul(product) => product.infer(Operands(&floats)),
        }?;
        (0..2).try_for_each(|i| self.zero_point_shape(inputs, i).map(drop))?;
        Ok(ty.shape)
    }

    /// The shape under which the zero points of operand `i` broadcast to it. A list has one for each filter,
    /// or for each row of a matrix product.
    fn zero_point_shape(&self, inputs: Operands, i: usize) -> Result<Vec<usize>, Fault> {
        let (data, own) = (inputs.shape(i), inputs.shape(i + 2));
        if inputs.0[i + 2].ty.elements() == 1 {
            return Ok(Vec::new());
        }
        let axes_from_list = match self {
            Self::MatMul(product) => 1 + usize::from(product.transposed[i] == (i == 1)),
            Self::Conv(_) => data.len(),
            Self::ConvTranspose(_) => data.len() - 1,
        };
        let mut shape = own.to_vec();
        if own.len() == 1 {
            shape.resize(axes_from_list, 1);
        }
        let may_vary = matches!(self, Self::MatMul(_)) || i == 1 && own.len() == 1;
        let fits = may_vary && index::broadcast(data, &shape).is_ok_and(|both| both == data);
        require!(fits, Shape, "zero points of shape {own:?} do not suit {data:?}");
        Ok(shape)
    }

    /// Operand `i` less its zero points.
    fn centred(&self, inputs: Operands, i: usize) -> Result<Vec<i16>, Fault> {
        let (shape, zeros) = (self.zero_point_shape(inputs, i)?, inputs.integers(i + 2)?);
        let pairs =
            inputs.value(i)?.scalars().zip(index::broadcast_offsets(&shape, inputs.shape(i)));
        Ok(pairs.map(|(value, at)| value.integer() as i16 - zeros[at] as i16).collect())
    }

    /// The sums for operands that [`Self::integer_shape`] has found `shape` for.
    pub(super) fn integer_sums(
        &self,
        inputs: Operands,
        shape: &[usize],
    ) -> Result<Vec<i64>, Fault> {
        let (x, w) = (self.centred(inputs, 0)?, self.centred(inputs, 1)?);
        match self {
            Self::Conv(conv) => convolve(&conv.axes(inputs)?, false, conv.groups, [&x, &w], shape),
            Self::ConvTranspose(conv) => {
                let sizes = inputs.shape(1);
                let per_group = [sizes[0] / conv.groups, sizes[1], sizes[2..].iter().product()];
                let w = swap_axes(&w, per_group);
                convolve(&conv.axes(inputs)?, true, conv.groups, [&x, &w], shape)
            }
            Self::MatMul(product) => {
                let (batch, [rows, depth, columns]) = product.sizes(inputs)?;
                let x = if product.transposed[0] { swap_axes(&x, [depth, rows, 1]) } else { x };
                let w = if product.transposed[1] { w } else { swap_axes(&w, [depth, columns, 1]) };
                let numbers = |i: usize| {
                    let leading = inputs.shape(i).len().saturating_sub(2);
                    index::broadcast_offsets(&inputs.shape(i)[..leading], &batch)
                };
                let mut sums = Vec::new();
                for (first, second) in numbers(0).zip(numbers(1)) {
                    for row in first * rows..(first + 1) * rows {
                        interrupt::check()?;
                        let filters = second * columns..(second + 1) * columns;
                        let x = &x[row * depth..][..depth];
                        sums.extend(filters.map(|filter| dot(x, &w[filter * depth..])));
                    }
                }
                Ok(sums)
            }
        }
    }
}

/// Reads `values` as `[.., a, b, run]`, and gives them as `[.., b, a, run]`.
fn swap_axes(values: &[i16], [a, b, run]: [usize; 3]) -> Vec<i16> {
    let source = |at: usize| {
        let (block, within) = (at / (a * b * run), at / run % (a * b));
        (block * a * b + within % a * b + within / a) * run + at % run
    };
    (0..values.len()).map(|at| values[source(at)]).collect()
}

/// The dot product of 9-bit numbers, over the length of `x`.
fn dot(x: &[i16], w: &[i16]) -> i64 {
    /// So many such products fit 32 bits, in which the loop is vectorised.
    const RUN: usize = 1 << 15;
    let of_run = |(x, w): (&[i16], &[i16])| {
        x.iter().zip(w).fold(0i32, |sum, (&x, &w)| sum.wrapping_add(i32::from(x) * i32::from(w)))
    };
    x.chunks(RUN).zip(w.chunks(RUN)).map(of_run).map(i64::from).sum()
}

/// A convolution of centred 8-bit operands, with a result of `shape`. The weights are in the order filter,
/// channel, tap, even if it `is_transposed`.
pub(super) fn convolve(
    axes: &[Axis],
    is_transposed: bool,
    groups: usize,
    [x, weights]: [&[i16]; 2],
    shape: &[usize],
) -> Result<Vec<i64>, Fault> {
    let (filters, taps) = (shape[1], axes.iter().map(|axis| axis.kernel).product::<usize>());
    let depth = weights.len() / filters;
    let windows: usize = axes.iter().map(|axis| axis.windows).product();
    let positions: usize = axes.iter().map(|axis| axis.size).product();
    let [x_plane, y_plane] =
        if is_transposed { [windows, positions] } else { [positions, windows] };
    // For each output, the taps that reach it and the inputs that they take.
    let mut sources = vec![Vec::new(); y_plane];
    for window in 0..windows {
        interrupt::check()?;
        for (tap, position) in window::taps_of(axes, window) {
            let [to, from] = if is_transposed { [position, window] } else { [window, position] };
            sources[to].push((tap, from));
        }
    }
    let (mut sums, per_group) = (vec![0; shape.iter().product()], filters / groups);
    for (at, sources) in sources.iter().enumerate() {
        interrupt::check()?;
        let mut patch = vec![0i16; depth];
        // A part is one group of one image.
        for (part, x) in x.chunks(depth / taps * x_plane).enumerate() {
            for (patch, x) in patch.chunks_mut(taps).zip(x.chunks(x_plane)) {
                sources.iter().for_each(|&(tap, from)| patch[tap] = x[from]);
            }
            for k in part * per_group..(part + 1) * per_group {
                sums[k * y_plane + at] = dot(&patch, &weights[k % filters * depth..]);
            }
        }
    }
    Ok(sums)
}

/// ONNX's ConvInteger and MatMulInteger: int32 sums, which wrap. The operands are the input, the weights,
/// and the zero point of each.
#[derive(Clone, Debug, PartialEq)]
pub struct IntegerSums(pub Product);

impl Operator for IntegerSums {
    fn signature(&self) -> Signature {
        let is_dense = matches!(self.0, Product::MatMul(_));
        Signature::new(if is_dense { "MatMulInteger" } else { "ConvInteger" }, 4..=4)
    }

    fn check_attributes(&self) -> Result<(), Fault> {
        let is_in_onnx = matches!(
            self.0,
            Product::Conv(_) | Product::MatMul(MatMul { transposed: [false, false] })
        );
        require!(is_in_onnx, Value, "integer sums have no transposed form");
        Ok(())
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        Type::new(DType::I32, self.0.integer_shape(inputs)?)
    }

    fn evaluate(&self, inputs: Operands, ty: &Type) -> Result<Tensor, Fault> {
        let sums = self.0.integer_sums(inputs, &ty.shape)?;
        ty.collect(sums.into_iter().map(|sum| Scalar::Integer(sum.into())))
    }
}
