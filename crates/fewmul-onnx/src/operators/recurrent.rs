//! LSTM, GRU and RNN: one large product with the input, the steps, and slices of their result.

use fewmul_ir::{
    DType, NodeId,
    ops::{
        Activation, Binary, Cell, Dequantize, Gather, Granularity, MatMul, Recurrent, Reshape,
        Slice, Transpose,
    },
};

use super::{Added, Translation, build::node, quantized};
use crate::{attributes::Attributes, error::Refusal};

pub fn lstm(t: &mut Translation) -> Added {
    let coupled = t.attributes.flag("input_forget")?;
    recurrent(t, Cell::Lstm { coupled }, 3, false)
}

/// DynamicQuantizeLSTM. Its rounded input and weights are multiplied as floats.
pub fn quantized_lstm(t: &mut Translation) -> Added {
    let mut operands = vec![quantized::quantize_dynamically(t)?];
    operands.append(&mut t.further_outputs);
    t.inputs[0] = Some(t.add(Dequantize(Granularity::PER_TENSOR), &operands));
    for (at, scale) in [(1, 8), (2, 10)] {
        // A scale or a zero point is for a whole direction, or for one of its columns.
        let [scale, zero] = [t.input(scale)?, t.input(scale + 1)?].map(|own| {
            let floats = t.cast(own, DType::F32);
            node!(t, Reshape::To { zero_copies: true }, floats, [0, 1, -1])
        });
        let steps = node!(t, Binary::Sub, t.cast(t.input(at)?, DType::F32), zero);
        let weights = node!(t, Binary::Mul, steps, scale);
        t.inputs[at] = Some(t.transpose(weights, &[0, 2, 1]));
    }
    t.inputs.truncate(8);
    let coupled = t.attributes.flag("input_forget")?;
    recurrent(t, Cell::Lstm { coupled }, 3, true)
}

pub fn gru(t: &mut Translation) -> Added {
    let reset_last = t.attributes.flag("linear_before_reset")?;
    recurrent(t, Cell::Gru { reset_last }, 2, false)
}

pub fn rnn(t: &mut Translation) -> Added {
    recurrent(t, Cell::Plain, 1, false)
}

/// The functions that the node names. Each takes its parameters from the front of the two lists.
fn activations(a: &mut Attributes) -> Result<Vec<Activation>, Refusal> {
    let mut alphas = a.floats("activation_alpha")?.unwrap_or_default().into_iter();
    let mut betas = a.floats("activation_beta")?.unwrap_or_default().into_iter();
    let mut alpha = |default| alphas.next().unwrap_or(default);
    let mut beta = |default| betas.next().unwrap_or(default);
    let function = |name: String| {
        Ok(match name.to_lowercase().as_str() {
            "relu" => Activation::RELU,
            "tanh" => Activation::Tanh,
            "sigmoid" => Activation::Sigmoid,
            "softsign" => Activation::Softsign,
            "softplus" => Activation::Softplus,
            "leakyrelu" => Activation::LeakyRelu(alpha(0.01)),
            "thresholdedrelu" => Activation::ThresholdedRelu(alpha(1.0)),
            "elu" => Activation::Elu { alpha: alpha(1.0), gain: 1.0, width: 1.0 },
            "affine" => Activation::Affine { alpha: alpha(1.0), beta: beta(0.0) },
            "scaledtanh" => Activation::ScaledTanh { alpha: alpha(1.0), beta: beta(1.0) },
            "hardsigmoid" => Activation::HardSigmoid { alpha: alpha(0.2), beta: beta(0.5) },
            _ => return Err(Refusal::Unsupported(format!("attribute 'activations' = {name}"))),
        })
    };
    a.texts("activations")?.into_iter().map(function).collect()
}

/// `functions` is how many each direction has.
fn recurrent(t: &mut Translation, cell: Cell, functions: usize, rounds_state: bool) -> Added {
    let ways: [(&str, &[bool]); 3] =
        [("forward", &[false]), ("reverse", &[true]), ("bidirectional", &[false, true])];
    let backwards = t.ignoring("hidden_size").attributes.choice("direction", &ways)?;
    let named = activations(&mut t.attributes)?;
    if !named.is_empty() && named.len() < functions * backwards.len() {
        return Err(Refusal::Invalid(format!("each direction needs {functions} activations")));
    }
    let direction = |(i, &backwards): (usize, &bool)| {
        let first = if cell == Cell::Plain { Activation::Tanh } else { Activation::Sigmoid };
        let mut own = [first, Activation::Tanh, Activation::Tanh];
        let given = named.iter().skip(i * functions).take(functions);
        own.iter_mut().zip(given).for_each(|(own, given)| *own = *given);
        (backwards, own)
    };
    let directions = backwards.iter().enumerate().map(direction).collect();
    let clip = t.attributes.float("clip")?.unwrap_or(f32::INFINITY);

    let batch_first = t.attributes.flag("layout")?;
    let reordered = |t: &mut Translation, x: NodeId, order: &[i64]| {
        if batch_first { t.add(Transpose(Some(order.to_vec())), &[x]) } else { x }
    };
    let x = reordered(t, t.input(0)?, &[1, 0, 2]);
    let weights = t.add(Reshape::Flatten(2), &[t.input(1)?]);
    for i in 5..t.inputs.len().min(7) {
        t.inputs[i] = t.inputs[i].map(|state| reordered(t, state, &[1, 0, 2]));
    }
    let projected = t.add(MatMul { transposed: [false, true] }, &[x, weights]);
    t.inputs.splice(..2, [Some(projected)]);
    t.fill_gaps(2);
    let all = t.plain(Recurrent { cell, directions, clip, rounds_state })?;

    for last in [-2i64, -1].into_iter().take((functions - 1).max(1)) {
        let state = t.with_scalar(Gather(0), all, last);
        let state = reordered(t, state, &[1, 0, 2]);
        t.further_outputs.push(state);
    }
    let operands = [all, t.integers(&[0]), t.integers(&[-2])];
    let steps = t.add(Slice, &operands);
    Ok(reordered(t, steps, &[2, 0, 1, 3]))
}
