//! The small problems on which an ISA's int8 kernels are compared with the reference.

use fewmul_ir::{
    DType, Graph, NodeId, Op, Quantized, Tensor,
    ops::{Activation, Binary, Conv, Dequantize, Granularity, Quantize, Statistic},
};

use super::{depthwise, direct, winograd};
use crate::conv::Case;

/// Together they use every integer instruction of an ISA.
pub fn self_check_cases() -> Vec<Case> {
    let case = |algorithms: &[_], weights: [usize; 4], groups: usize, zero_point: i32| {
        let mut graph = Graph::default();
        let x = graph.add_input("x");
        let x = rounded(&mut graph, x, 0.014);
        let integers =
            Case::sample(&weights, 1).view().floats().map(|w| (w * 73.0) as i8).collect();
        let integers = Tensor::new(weights, integers).expect("there is one for each");
        let form =
            Quantized::new(integers, 0, &Tensor::scalar(0.002f32), &Tensor::scalar(zero_point));
        let weights = graph.add_constant(Tensor::dequantized(form.expect("they have 8 bits")));
        let mut add = |op: Op, operands: &[NodeId]| {
            let y = graph.add(op.name(), op, operands);
            rounded(&mut graph, y, 0.03)
        };
        let y = add(Conv { window: Case::padded(), groups }.into(), &[x, weights]);
        let y = add(Activation::HardSwish.into(), &[y]);
        let y = add(Binary::Add.into(), &[y, x]);
        let results = [Statistic::Max, Statistic::Mean]
            .map(|own| add(Case::pool(own, 2, Case::padded()).into(), &[y]));
        let y = add(Binary::Mul.into(), &results);
        graph.add_output("y", y);
        Case { algorithms: algorithms.to_vec(), graph, input: Case::sample(&[1, 52, 3, 5], 0) }
    };
    vec![
        case(&[direct::ID, winograd::ID], [52, 52, 3, 3], 1, 0),
        case(&[depthwise::ID], [52, 1, 3, 3], 52, 0),
        case(&[depthwise::ID], [52, 1, 1, 5], 52, 3),
    ]
}

/// Adds a quantisation of `x` and its dequantisation.
fn rounded(graph: &mut Graph, x: NodeId, scale: f32) -> NodeId {
    let [scale, zero] =
        [Tensor::scalar(scale), Tensor::scalar(121u8)].map(|own| graph.add_constant(own));
    let bytes = graph.add(
        "quantize",
        Quantize { granularity: Granularity::PER_TENSOR, dtype: DType::U8 },
        &[x, scale, zero],
    );
    graph.add("dequantize", Dequantize(Granularity::PER_TENSOR), &[bytes, scale, zero])
}
