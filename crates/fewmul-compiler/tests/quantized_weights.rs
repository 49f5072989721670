//! Dequantised weights keep their integers through the rewrites, and integer layers are made of those.

use std::sync::Arc;

use fewmul_compiler::{infer, integer, rewrite};
use fewmul_ir::{
    Budget, DType, Graph, Op, Rewriter, Tensor, Type,
    ops::{
        Arithmetic, Binary, Conv, ConvTranspose, Dequantize, Granularity, Integer, IntegerConv,
        MatMul, Operand, Quantize, Window,
    },
};

const PER_TENSOR: Granularity = Granularity { axis: 1, block: 0 };
const FACTORS: [f32; 4] = [1.5, -0.3, 0.0, 7.0];

/// A layer from 4 channels to 4 filters, the shape of its weights, and the axis of their scales.
type Layer = (Op, Vec<usize>, i64);

fn conv() -> Layer {
    (Conv { window: Window::default(), groups: 1 }.into(), vec![4, 4, 3], 0)
}

fn transposed(groups: usize) -> Layer {
    let (window, output_padding, output_sizes) = Default::default();
    let op = ConvTranspose { window, groups, output_padding, output_sizes };
    (op.into(), vec![4, 4 / groups, 3], (groups < 4).into())
}

fn dense(is_transposed: bool) -> Layer {
    (MatMul { transposed: [false, is_transposed] }.into(), vec![4, 4], (!is_transposed).into())
}

fn stored_integers(shape: &[usize], zero: i32) -> Tensor {
    let values = (0..shape.iter().product::<usize>() as i32).map(|i| i * 37 % 101 - 50 + zero);
    Tensor::new(shape, values.collect()).unwrap().cast(if zero == 0 {
        DType::I8
    } else {
        DType::U8
    })
}

/// The rewritten graph of a quantised layer, whose result may be multiplied by [`FACTORS`].
fn rewritten((op, shape, axis): &Layer, zero: i32, is_scaled: bool) -> Graph {
    let mut graph = Graph::default();
    let (x, scale) = (graph.add_input("x"), graph.add_constant(Tensor::scalar(0.05f32)));
    let x = graph.add("x", Dequantize(PER_TENSOR), &[x, scale]);
    let integers = stored_integers(shape, zero);
    let scales =
        Tensor::vector((0..shape[*axis as usize]).map(|i| 0.013 * (i + 1) as f32).collect());
    let zero = Tensor::scalar(zero).cast(integers.dtype());
    let operands = [integers, scales, zero].map(|tensor| graph.add_constant(tensor));
    let weights = graph.add("w", Dequantize(Granularity { axis: *axis, block: 0 }), &operands);
    let mut y = graph.add("layer", op.clone(), &[x, weights]);
    if is_scaled {
        let factors = graph.add_constant(Tensor::new([4, 1], FACTORS.to_vec()).unwrap());
        y = graph.add("scaled", Binary::Mul, &[y, factors]);
    }
    let y = graph.add("y", Quantize { granularity: PER_TENSOR, dtype: DType::I8 }, &[y, scale]);
    graph.add_output("y", y);
    rewrite(&graph, &mut { Budget::UNLIMITED }).unwrap()
}

fn weights(graph: &Graph) -> &Tensor {
    let (_, layer) = graph.operations().find(|(_, node)| node.op.is_layer()).unwrap();
    graph.constant(layer.inputs[1]).unwrap()
}

/// The graph with `change` applied to each of its constants.
fn with_constants(graph: &Graph, change: impl Fn(&Tensor) -> Tensor) -> Graph {
    let mut new = Rewriter::new(graph);
    for (id, node) in graph.nodes() {
        match graph.constant(id) {
            Some(tensor) => new.replace(id, node.as_leaf(Op::Constant(change(tensor)))),
            None => new.copy(id),
        };
    }
    new.finish()
}

fn integer_layer(graph: &Graph) -> Arc<IntegerConv> {
    let ty = Type::new(DType::I8, &[1, 4, 5][..weights(graph).shape().len()]).unwrap();
    let typed = infer(graph, &[Operand { ty: &ty, value: None }], Budget::UNLIMITED).unwrap();
    let found = integer::recognise(&typed, Default::default(), Budget::UNLIMITED).unwrap();
    match &found.graph[found.graph.outputs()[0].node].op {
        Op::Integer(Integer { arithmetic: Arithmetic::Filter(layer), .. }) => Arc::clone(layer),
        _ => panic!("{:?}", found.reasons),
    }
}

#[test]
fn a_folded_dequantisation_leaves_its_integers_with_the_floats() {
    for zero in [0, 120] {
        let graph = rewritten(&conv(), zero, false);
        let form = weights(&graph).quantized().unwrap();
        assert_eq!(form.integers, stored_integers(&[4, 4, 3], zero));
        assert_eq!(form.parameters(1), (0.026, zero));
        assert_eq!(Vec::from_iter(form.dequantize()), weights(&graph).values::<f32>().unwrap());
    }
}

#[test]
fn a_factor_that_is_folded_goes_into_the_scales() {
    for layer in [conv(), transposed(1), transposed(4)] {
        let graph = rewritten(&layer, 0, true);
        let form = weights(&graph).quantized().unwrap();
        assert_eq!(form.integers, stored_integers(&layer.1, 0));
        assert_eq!(form.scales[1], 0.026 * FACTORS[1]);
        let mut pairs = form.dequantize().zip(weights(&graph).values::<f32>().unwrap());
        assert!(pairs.all(|(found, float)| (found - float).abs() <= 3e-7 * float.abs()));
    }
    // No axis of these weights has one index for each filter.
    assert!(weights(&rewritten(&transposed(2), 0, true)).quantized().is_none());
}

#[test]
fn floats_alone_give_the_same_integer_layer() {
    for layer in [conv(), transposed(1), transposed(2), transposed(4), dense(false), dense(true)] {
        for (zero, is_scaled) in [(0, false), (120, false), (0, layer.1.len() > 2)] {
            let graph = rewritten(&layer, zero, is_scaled);
            let floats = with_constants(&graph, |tensor| tensor.view().to_tensor());
            assert!(weights(&floats).quantized().is_none());
            assert_eq!(integer_layer(&graph), integer_layer(&floats), "{layer:?}");
        }
    }
}

#[test]
fn known_integers_are_not_searched_for() {
    let graph = rewritten(&conv(), 0, false);
    let blurred = with_constants(&graph, |tensor| match tensor.quantized() {
        Some(form) => {
            let floats = form.dequantize().map(|weight| weight + 1e-3).collect();
            Tensor::new(tensor.shape(), floats).unwrap().with_quantized(form.clone()).unwrap()
        }
        None => tensor.clone(),
    });
    assert_eq!(integer_layer(&blurred).weights, integer_layer(&graph).weights);
}
