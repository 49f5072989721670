//! Writes each of the IR's operators as ONNX nodes.

use fewmul_ir::{
    DType, Op,
    ops::{
        Addressing, Binary, Cast, Collection, Distribution, Edge, Granularity, GridSample, Product,
        Random, Reshape, Scatter, Shuffle,
    },
};

use super::{
    attribute::{float, int, ints, size, text},
    elementwise, layers, reductions, resampling,
    writer::{Value, Writer, Written},
};
use crate::{modes, proto::Attribute, tensor::type_code};

/// Writes one node, whose operands the verifier has counted.
pub fn write(w: &mut Writer, op: &Op, operands: &[Value]) -> Written {
    let x = &operands[0];
    let first_optional = match op {
        Op::Resize(_) | Op::Reduce(_) | Op::Fourier(_) => 1,
        Op::Pad(_) | Op::NonMaxSuppression(_) | Op::MaxUnpool(_) => 2,
        Op::Slice(_) => 3,
        _ => usize::MAX,
    };
    let named = |(at, operand): (usize, &Value)| match at < first_optional {
        true => operand.clone(),
        false => operand.or_left_out(),
    };
    let operands: Vec<_> = operands.iter().enumerate().map(named).collect();
    let all: Vec<_> = operands.iter().collect();
    w.least_opset = w.least_opset.max(least_opset(op, &all));
    let mut plain = |attributes: Vec<Attribute>| w.op(op.name(), &all, attributes);
    Ok(match op {
        Op::Activation(activation) => elementwise::activation(w, *activation, x),
        Op::ArgMax(search) => {
            let (axis, keeps) = (int("axis", search.axis), int("keepdims", search.keep_axis));
            plain(vec![axis, keeps, int("select_last_index", search.last)]).of_type(DType::I64)
        }
        Op::BatchNorm(norm) => plain(vec![float("epsilon", norm.epsilon)]),
        Op::Binary(binary) => elementwise::binary(w, *binary, x, all[1]),
        Op::Cast(Cast::To(dtype)) => w.cast(x, *dtype),
        Op::Cast(Cast::Like) => w.cast(x, all[1].dtype),
        Op::Cast(Cast::Bits(dtype)) => {
            let x = if x.dtype == DType::F32 && dtype.bytes() == 2 {
                &w.cast(x, DType::F16)
            } else {
                x
            };
            w.op("BitCast", &[x], [int("to", type_code(*dtype))]).of_type(*dtype)
        }
        Op::Collection(own) => collection(w, op.name(), *own, &all)?,
        Op::Concat(concat) => plain(vec![int("axis", concat.0)]),
        Op::Conv(conv) => plain(layers::conv(&conv.window, conv.groups, all[1])),
        Op::ConvTranspose(conv) => plain(layers::conv_transpose(conv, all[1])),
        Op::CumSum(sum) => {
            plain(vec![int("exclusive", sum.exclusive), int("reverse", sum.reverse)])
        }
        Op::Check(_) => x.clone(),
        Op::Dequantize(dequantize) => {
            let y = plain(granularity(dequantize.0, all[1]));
            Value { dtype: DType::F32, shape: x.shape.clone(), ..y }
        }
        Op::Dropout(_) | Op::Expand(_) | Op::MatMul(_) | Op::Range(_) | Op::Slice(_) => {
            plain(vec![])
        }
        Op::Fourier(own) => plain(vec![int("inverse", own.inverse), int("onesided", own.onesided)]),
        Op::Gather(gather) => plain(vec![int("axis", gather.0)]),
        Op::GridSample(sample) if sample.in_pixels => {
            let (grid, sample) = (
                resampling::normalized(w, x, all[1]),
                GridSample { align_corners: false, ..*sample },
            );
            w.op(op.name(), &[x, &grid], resampling::grid_sample(&sample)?)
        }
        Op::GridSample(sample) => plain(resampling::grid_sample(sample)?),
        Op::LocalResponse(norm) => plain(vec![
            size("size", norm.size),
            float("alpha", norm.alpha),
            float("beta", norm.beta),
            float("bias", norm.bias),
        ]),
        Op::MaxPoolIndices(indices) => layers::max_pool_indices(w, indices, x),
        Op::MaxUnpool(unpool) => plain(layers::window(&unpool.0.window, &unpool.0.kernel)),
        Op::NonMaxSuppression(boxes) => {
            plain(vec![int("center_point_box", boxes.centred)]).of_type(DType::I64)
        }
        Op::NonZero(_) => plain(vec![]).of_type(DType::I64),
        Op::Pad(pad) => write_pad(w, pad.0, &all)?,
        Op::Pick(pick) => indexed(w, op, pick.0, &all, None),
        Op::Pool(pool) => layers::pool(w, pool, x),
        Op::Quantize(quantize) => {
            let mut attributes = granularity(quantize.granularity, all[1]);
            attributes
                .extend((all.len() < 3).then(|| int("output_dtype", type_code(quantize.dtype))));
            plain(attributes).of_type(all.get(2).map_or(quantize.dtype, |zero| zero.dtype))
        }
        Op::Random(own) => random(w, op.name(), own, &all),
        Op::Reduce(reduce) => reductions::reduce(w, reduce, &all),
        Op::Reshape(Reshape::To { zero_copies }) => plain(vec![int("allowzero", !zero_copies)]),
        Op::Reshape(Reshape::Flatten(axis)) => plain(vec![int("axis", *axis)]),
        Op::Reshape(Reshape::Squeeze | Reshape::Unsqueeze) => plain(vec![]),
        Op::Resize(resize) => resampling::resize(w, resize, &all)?,
        Op::RoiAlign(align) => plain(resampling::roi_align(align)),
        Op::Scatter(scatter) => indexed(w, op, scatter.addressing, &all, Some(reduction(scatter)?)),
        Op::Shape(shape) => {
            let end = (shape.end != i64::MAX).then(|| int("end", shape.end));
            plain([int("start", shape.start)].into_iter().chain(end).collect()).of_type(DType::I64)
        }
        Op::Shuffle(Shuffle::Tile) => plain(vec![]),
        &Op::Shuffle(Shuffle::Blocks { side, to_space: true, adjacent }) => {
            plain(vec![size("blocksize", side), text("mode", if adjacent { "CRD" } else { "DCR" })])
        }
        &Op::Shuffle(Shuffle::Blocks { side, adjacent, .. }) => {
            let y = plain(vec![size("blocksize", side)]);
            if adjacent { gather_blocks(w, &y, side) } else { y }
        }
        Op::Softmax(softmax) => reductions::softmax(w, softmax, x),
        Op::Standardize(standardize) => reductions::standardize(w, standardize, x),
        Op::TopK(top) => reductions::top_k(w, top, x, all[1]),
        Op::Transpose(order) => {
            plain(Vec::from_iter(order.0.clone().and_then(|o| ints("perm", o))))
        }
        Op::Unique(unique) => {
            let attributes = [int("axis", unique.axis), int("sorted", unique.sorted)];
            w.op_with_outputs("Unique", &all, attributes, 3).remove(2).of_type(DType::I64)
        }
        Op::Where(_) => plain(vec![]).of_type(all[1].dtype),
        Op::IntegerSums(sums) => match &sums.0 {
            Product::Conv(conv) => plain(layers::conv(&conv.window, conv.groups, all[1])),
            _ => plain(vec![]),
        }
        .of_type(DType::I32),
        Op::Integer(_) | Op::QLinear(_) | Op::Threshold(_) => {
            return Err("the operator is fewmul's own");
        }
        Op::Input
        | Op::Constant(_)
        | Op::If(_)
        | Op::Loop(_)
        | Op::Outcome(_)
        | Op::Recurrent(_)
        | Op::Split(_) => {
            unreachable!("the walk of the graph writes these")
        }
    })
}

/// The opset that first has what a node does, if it is a late one.
fn least_opset(op: &Op, operands: &[&Value]) -> i64 {
    let is_wide = |x: &&Value| matches!(x.dtype, DType::I16 | DType::U16);
    let is_late = |own: Granularity| own.block > 0 || operands.iter().any(is_wide);
    match op {
        Op::Quantize(quantize) if is_late(quantize.granularity) || operands.len() < 3 => 21,
        Op::Dequantize(dequantize) if is_late(dequantize.0) => 21,
        Op::Pool(pool) if layers::may_drop_a_window(pool) => 22,
        Op::MaxPoolIndices(indices) if layers::may_drop_a_window(&indices.pool) => 22,
        Op::Cast(Cast::Bits(_)) => 26,
        Op::CumSum(running) if running.product => 26,
        Op::Binary(Binary::ShiftLeft | Binary::ShiftRight)
            if operands[0].dtype.range()[0] < 0.0 =>
        {
            28
        }
        _ => 0,
    }
}

fn collection(w: &mut Writer, name: &str, op: Collection, operands: &[&Value]) -> Written {
    let x = operands[0];
    Ok(match op {
        Collection::Empty => {
            let unnamed = Value { name: String::new(), ..x.clone() };
            w.op(name, &[&unnamed], [int("dtype", type_code(x.dtype))])
        }
        Collection::Split { axis, keep_axis } => {
            w.op(name, operands, [int("axis", axis), int("keepdims", keep_axis)])
        }
        Collection::Concat { axis, is_new } => {
            w.op(name, operands, [int("axis", axis), int("new_axis", is_new)])
        }
        Collection::Length => w.op(name, operands, []).of_type(DType::I64),
        Collection::Construct | Collection::Insert | Collection::Erase | Collection::At => {
            w.op(name, operands, [])
        }
        Collection::Each | Collection::Absent | Collection::IsPresent | Collection::Content => {
            return Err("the kind of its value is not known before it runs");
        }
    })
}

fn random(w: &mut Writer, name: &str, op: &Random, operands: &[&Value]) -> Value {
    let parameters = match op.distribution {
        Distribution::Uniform { low, high } => [float("low", low), float("high", high)],
        Distribution::Normal { mean, deviation } => {
            [float("mean", mean), float("scale", deviation)]
        }
    };
    let like = w.op("Expand", operands, []);
    w.op(name, &[&like], parameters.into_iter().chain(op.seed.map(|seed| float("seed", seed))))
}

fn granularity(Granularity { axis, block }: Granularity, scale: &Value) -> Vec<Attribute> {
    let is_per_tensor = scale.shape.as_ref().is_some_and(Vec::is_empty);
    let block = (block > 0).then(|| size("block_size", block));
    (!is_per_tensor).then(|| int("axis", axis)).into_iter().chain(block).collect()
}

/// Writes a node whose second operand holds indices.
fn indexed(
    w: &mut Writer,
    op: &Op,
    addressing: Addressing,
    operands: &[&Value],
    more: Option<Attribute>,
) -> Value {
    let own = match addressing {
        Addressing::Elements(axis) => Some(int("axis", axis)),
        Addressing::Tuples(0) => None,
        Addressing::Tuples(shared) => Some(size("batch_dims", shared)),
    };
    // At this opset, tuples cannot be int32.
    let indices = w.cast(operands[1], DType::I64);
    let operands = [&[operands[0], &indices], &operands[2..]].concat();
    w.op(op.name(), &operands, own.into_iter().chain(more))
}

fn reduction(scatter: &Scatter) -> Result<Attribute, &'static str> {
    let name = modes::name_of(&modes::REDUCTIONS, scatter.reduction).filter(|&name| name != "mean");
    Ok(text("reduction", name.ok_or("only a later opset has its reduction")?))
}

fn write_pad(w: &mut Writer, edge: Edge, operands: &[&Value]) -> Written {
    let mode = modes::name_of(&modes::PAD_EDGES, edge).ok_or("ONNX lacks its padding")?;
    // Before opset 11, the constant was a float for any data.
    let fill = operands.get(2).filter(|fill| !fill.is_left_out());
    let fill = fill.map(|fill| w.cast(fill, operands[0].dtype));
    let mut operands = operands.to_vec();
    fill.iter().for_each(|fill| operands[2] = fill);
    Ok(w.op("Pad", &operands, [text("mode", mode)]))
}

/// Moves the values of each block into neighbouring channels. SpaceToDepth has no mode for that yet.
fn gather_blocks(w: &mut Writer, y: &Value, side: usize) -> Value {
    let rows = w.reshape(y, &[0, 0, -1]);
    let pixels = w.op("Shape", &[&rows], [int("start", 2)]);
    let leading = w.integers(&[0, side.saturating_mul(side) as i64, -1]);
    let sizes = w.op("Concat", &[&leading, &pixels], [int("axis", 0)]);
    let split = w.op("Reshape", &[y, &sizes], []);
    let swapped = w.op("Transpose", &[&split], ints("perm", vec![0, 2, 1, 3]));
    w.reshape_like(&swapped, y)
}
