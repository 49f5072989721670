//! LSTM, GRU and RNN, which take back the product with their input.

use fewmul_ir::ops::{Activation, Cell, Operator, Recurrent};

use super::{
    attribute::{float, floats, int, size, text, texts},
    writer::{Value, Writer, Written},
};
use crate::proto::Attribute;

/// The operands are the product's two, and then the layer's own from its second on.
pub fn write(w: &mut Writer, layer: &Recurrent, operands: &[Value]) -> Written {
    let Some(&[directions, width, hidden]) = operands[2].shape.as_deref() else {
        return Err("the size of its weights is not known before it runs");
    };
    if layer.rounds_state {
        return Err("ONNX lacks a layer that quantises its state");
    }
    let (kind, functions) = match layer.cell {
        Cell::Lstm { coupled } => (Some(int("input_forget", coupled)), 3),
        Cell::Gru { reset_last } => (Some(int("linear_before_reset", reset_last)), 2),
        Cell::Plain => (None, 1),
    };
    let direction = match layer.directions[..] {
        [(false, _)] => "forward",
        [(true, _)] => "reverse",
        [(false, _), (true, _)] => "bidirectional",
        _ => return Err("ONNX lacks its directions"),
    };
    let mut attributes = Vec::from_iter(kind);
    attributes.extend([size("hidden_size", hidden), text("direction", direction)]);
    attributes.extend(layer.clip.is_finite().then(|| float("clip", layer.clip)));
    attributes.extend(activations(layer.directions.iter().flat_map(|(_, all)| &all[..functions]))?);

    let mut inputs: Vec<_> = operands.iter().map(Value::or_left_out).collect();
    inputs[1] = w.reshape(&operands[1], &[directions as i64, width as i64, -1]);
    let count = functions.max(2);
    let results = w.op_with_outputs(layer.name(), &Vec::from_iter(&inputs), attributes, count);
    // Only an LSTM has a cell state, and nothing reads that row of another.
    let first = w.integers(&[0]);
    let [state, cell] = [1, count - 1].map(|i| w.op("Unsqueeze", &[&results[i], &first], []));
    Ok(w.op("Concat", &[&results[0], &state, &cell], [int("axis", 0)]))
}

fn activations<'a>(
    functions: impl Iterator<Item = &'a Activation>,
) -> Result<Vec<Attribute>, &'static str> {
    use Activation::*;
    let (mut names, mut alphas, mut betas) = (Vec::new(), Vec::new(), Vec::new());
    for function in functions {
        match *function {
            Activation::RELU | Tanh | Sigmoid | Softsign | Softplus => {}
            LeakyRelu(alpha) | ThresholdedRelu(alpha) | Elu { alpha, gain: 1.0, width: 1.0 } => {
                alphas.push(alpha);
            }
            Affine { alpha, beta } | ScaledTanh { alpha, beta } | HardSigmoid { alpha, beta } => {
                alphas.push(alpha);
                betas.push(beta);
            }
            _ => return Err("ONNX lacks one of its activations"),
        }
        names.push(function.name());
    }
    let lists = [floats("activation_alpha", alphas), floats("activation_beta", betas)];
    Ok(lists.into_iter().flatten().chain([texts("activations", &names)]).collect())
}
