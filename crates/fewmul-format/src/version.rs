//! Finds the earliest version of the format that can hold a model, which is the one that is written.

use fewmul_ir::{
    Description, Kind, Model, Op,
    ops::{Activation, Binary, Cast, Cell},
};

/// It does not look at the weights.
pub fn of_model(model: &Model) -> u32 {
    let mut ports = model.inputs.iter().chain(&model.outputs);
    let declares_more = model.description != Description::default()
        || ports.any(|port| port.kind != Kind::Tensor || port.is_optional);
    let operators = model.graph.all_nodes().into_iter().map(|node| of_operator(&node.op));
    operators.fold(if declares_more { 3 } else { 1 }, u32::max)
}

fn of_operator(op: &Op) -> u32 {
    use Activation::{Acos, Acosh, Asin, Asinh, Atanh, Cosh, Sinh};
    match op {
        Op::Check(_) => 3,
        Op::Collection(_) | Op::Fourier(_) | Op::Loop(_) | Op::Random(_) | Op::Unique(_) => 3,
        Op::Activation(Acos | Acosh | Asin | Asinh | Atanh | Cosh | Sinh) => 3,
        Op::Binary(Binary::ShiftLeft | Binary::ShiftRight) | Op::Cast(Cast::Bits(_)) => 3,
        Op::CumSum(running) if running.product => 3,
        Op::GridSample(sample) if sample.in_pixels => 3,
        Op::Recurrent(layer) if layer.cell == Cell::Plain || layer.rounds_state => 3,
        Op::IntegerSums(_) => 2,
        _ => 1,
    }
}
