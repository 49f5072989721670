//! Convolution, pooling, matrix products and normalisation.

use fewmul_ir::{
    NodeId,
    ops::{
        Activation, BatchNorm, Binary, Concat, Conv, ConvTranspose, Expand, LocalResponse, MatMul,
        MaxPoolIndices, MaxUnpool, Padding, Pool, Reduce, ReduceAxes, Reshape, Shape, Standardize,
        Statistic, Where, Window,
    },
};

use super::{Added, Translation, build::node, reductions::norm};
use crate::{
    attributes::{Attributes, required},
    error::Refusal,
};

/// The window, and whether its pads are explicit.
fn window(a: &mut Attributes) -> Result<(Window, bool), Refusal> {
    let pads = a.sizes("pads")?;
    if !pads.len().is_multiple_of(2) {
        return Err(Refusal::Invalid(format!("pads {pads:?} are not in pairs")));
    }
    let (before, after) = pads.split_at(pads.len() / 2);
    let explicit = Padding::Explicit(before.iter().zip(after).map(|(&b, &a)| [b, a]).collect());
    let modes = [
        ("NOTSET", None),
        ("", None),
        ("VALID", Some(Padding::default())),
        ("SAME_UPPER", Some(Padding::SameUpper)),
        ("SAME_LOWER", Some(Padding::SameLower)),
    ];
    let automatic = a.choice("auto_pad", &modes)?;
    let is_explicit = automatic.is_none();
    let (strides, dilations) = (a.sizes("strides")?, a.sizes("dilations")?);
    Ok((Window { strides, dilations, padding: automatic.unwrap_or(explicit) }, is_explicit))
}

pub fn conv(a: &mut Attributes) -> Result<Conv, Refusal> {
    // The weights' shape gives the kernel's.
    a.ignore("kernel_shape");
    Ok(Conv { window: window(a)?.0, groups: a.size("group")?.unwrap_or(1) })
}

pub fn conv_transpose(a: &mut Attributes) -> Result<ConvTranspose, Refusal> {
    let Conv { window, groups } = conv(a)?;
    let (output_padding, output_sizes) = (a.sizes("output_padding")?, a.sizes("output_shape")?);
    Ok(ConvTranspose { window, groups, output_padding, output_sizes })
}

fn pool(a: &mut Attributes, statistic: Statistic) -> Result<Pool, Refusal> {
    let (window, explicit) = window(a)?;
    // Automatic padding fixes the output size by itself.
    let ceil = a.flag("ceil_mode")? && explicit;
    let (kernel, count_padding) = (a.sizes("kernel_shape")?, a.flag("count_include_pad")?);
    Ok(Pool { statistic, kernel, window, ceil, count_padding })
}

pub fn average_pool(t: &mut Translation) -> Added {
    t.with(|a| pool(a, Statistic::Mean))
}

pub fn max_pool(t: &mut Translation) -> Added {
    let pool = pool(&mut t.attributes, Statistic::Max)?;
    let column_major = t.attributes.flag("storage_order")?;
    if t.output_count > 1 {
        let indices = t.plain(MaxPoolIndices { pool: pool.clone(), column_major })?;
        t.further_outputs.push(indices);
    }
    t.plain(pool)
}

pub fn max_unpool(t: &mut Translation) -> Added {
    t.with(|a| Ok(MaxUnpool(pool(a, Statistic::Max)?)))
}

pub fn lp_pool(t: &mut Translation) -> Added {
    let sum = pool(&mut t.attributes, Statistic::Sum)?;
    norm(t, sum.into())
}

/// `alpha * A * B + beta * C` becomes several nodes; back ends fuse the addition again.
pub fn gemm(t: &mut Translation) -> Added {
    let transposed = [t.attributes.flag("transA")?, t.attributes.flag("transB")?];
    let (alpha, beta) = (t.attributes.float("alpha")?, t.attributes.float("beta")?);
    let scaled = |t: &mut Translation, x, factor: Option<f32>| match factor {
        None | Some(1.0) => x,
        Some(factor) => t.with_number(Binary::Mul, x, factor),
    };
    let product = t.add(MatMul { transposed }, &[t.input(0)?, t.input(1)?]);
    let product = scaled(t, product, alpha);
    let Some(c) = t.optional(2).filter(|_| beta != Some(0.0)) else { return Ok(product) };
    let c = scaled(t, c, beta);
    Ok(t.add(Binary::Add, &[product, c]))
}

fn epsilon(t: &mut Translation) -> Result<f32, Refusal> {
    Ok(t.ignoring("stash_type").attributes.float("epsilon")?.unwrap_or(1e-5))
}

/// The mean and the variance over `axes`.
fn moments(t: &mut Translation, x: NodeId, axes: ReduceAxes) -> [NodeId; 2] {
    let average = Reduce { statistic: Statistic::Mean, keep_axes: true, default_axes: axes };
    let mean = t.add(average.clone(), &[x]);
    let deviation = t.add(Binary::Sub, &[x, mean]);
    let square = t.add(Activation::Square, &[deviation]);
    [mean, t.add(average, &[square])]
}

fn inverse_deviation(t: &mut Translation, variance: NodeId, epsilon: f32) -> NodeId {
    let variance = t.with_number(Binary::Add, variance, epsilon);
    let deviation = t.add(Activation::Sqrt, &[variance]);
    t.add(Activation::Reciprocal, &[deviation])
}

fn flat(t: &mut Translation, x: NodeId) -> NodeId {
    let all = t.integers(&[-1]);
    t.add(Reshape::To { zero_copies: false }, &[x, all])
}

pub fn batch_norm(t: &mut Translation) -> Added {
    let (epsilon, momentum) = (epsilon(t)?, t.attributes.float("momentum")?.unwrap_or(0.9));
    let [x, scale, bias, mean, variance] =
        [t.input(0)?, t.input(1)?, t.input(2)?, t.input(3)?, t.input(4)?];
    let training = t.attributes.flag("training_mode")? || t.opset < 14 && t.output_count > 1;
    if t.attributes.int("spatial")? == Some(0) {
        if training {
            return Err(Refusal::Unsupported("training with attribute 'spatial' = 0".to_owned()));
        }
        // Each element of an image has statistics of its own.
        let factor = inverse_deviation(t, variance, epsilon);
        let steps =
            [(Binary::Sub, mean), (Binary::Mul, factor), (Binary::Mul, scale), (Binary::Add, bias)];
        return Ok(steps.into_iter().fold(x, |y, (op, operand)| t.add(op, &[y, operand])));
    }
    if !training {
        return t.plain(BatchNorm { epsilon });
    }
    let measured = moments(t, x, ReduceAxes::AllButChannels).map(|moment| flat(t, moment));
    for (old, new) in [mean, variance].into_iter().zip(measured) {
        let old = t.with_number(Binary::Mul, old, momentum);
        let new = t.with_number(Binary::Mul, new, 1.0 - momentum);
        let running = t.add(Binary::Add, &[old, new]);
        t.further_outputs.push(running);
    }
    t.further_outputs.extend(measured);
    Ok(t.add(BatchNorm { epsilon }, &[x, scale, bias, measured[0], measured[1]]))
}

/// Standardises, and then scales and shifts each channel, as a batch norm with neutral statistics does.
fn per_channel_norm(t: &mut Translation, norm: Standardize, [scale, bias]: [NodeId; 2]) -> Added {
    let standard = t.add(norm, &[t.input(0)?]);
    let channels = t.add(Shape { start: 0, end: 1 }, &[scale]);
    let [mean, variance] = [0f32, 1.0].map(|value| {
        let value = t.scalar(value);
        t.add(Expand, &[value, channels])
    });
    Ok(t.add(BatchNorm { epsilon: 0.0 }, &[standard, scale, bias, mean, variance]))
}

pub fn instance_norm(t: &mut Translation) -> Added {
    let standardize = Standardize { axis: 2, groups: 1, epsilon: epsilon(t)? };
    per_channel_norm(t, standardize, [t.input(1)?, t.input(2)?])
}

pub fn group_norm(t: &mut Translation) -> Added {
    let groups = required("num_groups", t.attributes.size("num_groups")?)?;
    let standardize = Standardize { axis: 1, groups, epsilon: epsilon(t)? };
    let mut parameters = [t.input(1)?, t.input(2)?];
    if t.opset < 21 {
        // There is one for each group, which all its channels share.
        let channels = t.add(Shape { start: 1, end: 2 }, &[t.input(0)?]);
        let sizes = [t.integers(&[1]), t.with_scalar(Binary::Div, channels, groups as i64)];
        let sizes = t.add(Concat(0), &sizes);
        parameters = parameters.map(|parameter| {
            let column = t.add(Reshape::Flatten(1), &[parameter]);
            let repeated = t.add(Expand, &[column, sizes]);
            flat(t, repeated)
        });
    }
    per_channel_norm(t, standardize, parameters)
}

pub fn layer_norm(t: &mut Translation) -> Added {
    let (x, axis, epsilon) = (t.input(0)?, t.attributes.int("axis")?.unwrap_or(-1), epsilon(t)?);
    if t.output_count > 1 {
        let [mean, variance] = moments(t, x, ReduceAxes::From(axis));
        t.further_outputs = vec![mean, inverse_deviation(t, variance, epsilon)];
    }
    let standard = t.add(Standardize { axis, groups: 1, epsilon }, &[x]);
    let scaled = t.add(Binary::Mul, &[standard, t.input(1)?]);
    Ok(t.optional(2).map_or(scaled, |bias| t.add(Binary::Add, &[scaled, bias])))
}

pub fn local_response(a: &mut Attributes) -> Result<LocalResponse, Refusal> {
    Ok(LocalResponse {
        size: required("size", a.size("size")?)?,
        alpha: a.float("alpha")?.unwrap_or(1e-4),
        beta: a.float("beta")?.unwrap_or(0.75),
        bias: a.float("bias")?.unwrap_or(1.0),
    })
}

pub fn rms_norm(t: &mut Translation) -> Added {
    let (x, axis, epsilon) = (t.input(0)?, t.attributes.int("axis")?.unwrap_or(-1), epsilon(t)?);
    let average = Reduce {
        statistic: Statistic::Mean,
        keep_axes: true,
        default_axes: ReduceAxes::From(axis),
    };
    let energy = node!(t, average, node!(t, Activation::Square, x));
    let factor = inverse_deviation(t, energy, epsilon);
    t.further_outputs.push(factor);
    Ok(node!(t, Binary::Mul, node!(t, Binary::Mul, x, factor), t.input(1)?))
}

pub fn lp_norm(t: &mut Translation) -> Added {
    let (x, axis) = (t.input(0)?, t.attributes.int("axis")?.unwrap_or(-1));
    let (power, root) = match t.attributes.int("p")?.unwrap_or(2) {
        1 => (Activation::Abs, Activation::Abs),
        2 => (Activation::Square, Activation::Sqrt),
        p => return Err(Refusal::Unsupported(format!("attribute 'p' = {p}"))),
    };
    let powers = node!(t, power, x);
    let norm = node!(t, root, t.along(Statistic::Sum, powers, axis));
    // Dividing by infinity gives the zeros that a norm of 0 calls for.
    let divisor = node!(t, Where, node!(t, Binary::Equal, norm, 0.0), f64::INFINITY, norm);
    Ok(node!(t, Binary::Div, x, divisor))
}

pub fn mean_variance_norm(t: &mut Translation) -> Added {
    let (x, axes) = (t.input(0)?, t.attributes.ints("axes")?.unwrap_or(vec![0, 2, 3]));
    let (axes, epsilon) = (t.integers(&axes), t.attributes.float("epsilon")?.unwrap_or(1e-9));
    let average =
        Reduce { statistic: Statistic::Mean, keep_axes: true, default_axes: ReduceAxes::From(0) };
    let centred = node!(t, Binary::Sub, x, node!(t, average.clone(), x, axes));
    let deviation =
        node!(t, Activation::Sqrt, node!(t, average, node!(t, Activation::Square, centred), axes));
    Ok(node!(t, Binary::Div, centred, t.with_number(Binary::Add, deviation, epsilon)))
}
