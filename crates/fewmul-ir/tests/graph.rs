//! Names, replaced weights, limits and errors, on graphs that are built by hand.

use fewmul_ir::{
    Budget, DType, Fault, Graph, If, Op, Outcome, Rewriter, Tensor, TypedGraph, WeightAxes,
    ops::{Activation, Binary, Conv, ConvTranspose, Operand, Shape},
    reference::{self, relative_error},
};

#[test]
fn a_made_up_name_is_never_one_of_the_models() {
    let mut graph = Graph::default();
    let mut last = graph.add_input("x");
    for name in ["a", "a", "a#2", "x", "a#2"] {
        last = graph.add(name, Activation::Neg, &[last]);
    }
    let graph = graph.with_distinct_results();
    let names = Vec::from_iter(graph.nodes().map(|(id, _)| graph.result_name(id)));
    assert_eq!(names, ["x", "a", "a#3", "a#2", "x#2", "a#2#2"]);
}

#[test]
fn a_weight_is_replaced_in_the_branches_of_an_if_too() {
    let mut graph = Graph::default();
    let weight = graph.add("w", Op::Constant(Tensor::scalar(1f32)), &[]);
    let [condition, x] = ["condition", "x"].map(|name| graph.add_input(name));
    let first = graph.nodes().len();
    let difference = graph.add("difference", Binary::Sub, &[x, weight]);
    let (op, captured) = If::enclose(&graph, first, [&[difference], &[x]]);
    let node = graph.add("if", op, &[&[condition], &captured[..]].concat());
    let y = graph.add("if", Outcome(0), &[node]);
    graph.add_output("y", y);

    let graph = graph.prune().with_inputs(&["w", "unused"]);
    graph.verify().unwrap();
    assert_eq!(Vec::from_iter(graph.inputs().map(|id| graph[id].label())), ["condition", "x", "w"]);
    let (_, node) = graph.operations().next().unwrap();
    let Op::If(If { branches }) = &node.op else { panic!("{graph}") };
    let value = |&id| Tensor::scalar(if graph[id].label() == "w" { 2f32 } else { 7.0 });
    let operands = Vec::from_iter(node.inputs[1..].iter().map(value));
    let run = |branch| reference::run(branch, &Vec::from_iter(operands.iter().map(Tensor::view)));
    assert_eq!(branches.each_ref().map(run), [5f32, 7.0].map(|y| Ok(vec![Tensor::scalar(y)])));
}

#[test]
fn a_rewriter_rewires_users_and_outputs_and_keeps_results_apart() {
    let mut graph = Graph::default();
    let x = graph.add_input("x");
    let skipped = graph.add("a", Activation::Abs, &[x]);
    let split = graph.add("a", Activation::Neg, &[skipped]);
    graph.add_output("y", split);
    let graph = graph.with_distinct_results();

    let mut new = Rewriter::new(&graph);
    let input = new.copy(x);
    new.redirect(skipped, input);
    let mut node = new.remap(&graph[split]);
    node.inputs = vec![new.push_intermediate("a", node.clone())];
    new.replace(split, node);
    let new = new.finish();
    assert_eq!(Vec::from_iter(new.nodes().map(|(id, _)| new.result_name(id))), ["x", "a#3", "a#2"]);
    assert_eq!(
        new.to_string(),
        "%0 = Input [\"x\"]\n%1 = Neg %0 [\"a\"]\n%2 = Neg %1 [\"a\"]\ny = %2\n"
    );
}

#[test]
fn a_filters_offsets_are_those_of_its_runs() {
    let weights = Vec::from_iter((0..36u8).map(f32::from));
    for groups in [1, 2, 6] {
        let (window, output_padding, output_sizes) = Default::default();
        let transposed = ConvTranspose { window, groups, output_padding, output_sizes };
        for op in [Conv { window: Default::default(), groups }.into(), transposed.into()] {
            let axes = WeightAxes::of(&op, &[6, 3, 2]).unwrap();
            for filter in 0..axes.filters() {
                let runs = axes.runs(&weights).filter(|&(_, own, _)| own == filter);
                assert!(
                    runs.flat_map(|(taps, ..)| taps)
                        .eq(axes.offsets(filter).map(|at| &weights[at]))
                );
            }
        }
    }
}

/// The zeros are never touched, and so take no memory.
#[cfg(all(unix, target_pointer_width = "64"))]
#[test]
fn a_vector_over_the_limit_is_refused_where_it_is_used() {
    let x = Tensor::vector(vec![0u8; Tensor::MAX_ELEMENTS + 1]);
    let mut graph = Graph::default();
    let input = graph.add_input("x");
    let y = graph.add("y", Shape { start: 0, end: 1 }, &[input]);
    graph.add_output("y", y);
    let operand = Operand { ty: &x.view().into(), value: None };
    let error = TypedGraph::infer(&graph, &[operand], Budget::UNLIMITED).unwrap_err();
    assert!(matches!(error.fault, Fault::Shape(why) if why.contains("over the limit")));
}

fn error(found: &[f64], expected: &[f64], dtype: DType) -> f64 {
    let [found, expected] = [found, expected].map(|all| Tensor::vector(all.to_vec()).cast(dtype));
    relative_error(found.view(), expected.view())
}

#[test]
fn a_value_that_is_not_finite_agrees_only_with_itself() {
    let values = [0.0, 1.0, f64::NAN, f64::INFINITY, f64::NEG_INFINITY];
    for dtype in [DType::F16, DType::F32, DType::F64] {
        for (i, &odd) in values.iter().enumerate().skip(2) {
            for (j, &other) in values.iter().enumerate() {
                let wanted = if i == j { 0.0 } else { f64::INFINITY };
                assert_eq!(error(&[1.0, odd], &[1.0, other], dtype), wanted);
                assert_eq!(error(&[other], &[odd], dtype), wanted);
            }
        }
    }
}

/// A NaN would vanish from the maximum of several errors.
#[test]
fn an_error_is_right_where_the_squares_overflow_or_vanish() {
    for size in [1e-320, 1e-200, 1.0, 1e200, f64::MAX] {
        assert_eq!(error(&[-size, size], &[size, -size], DType::F64), 2.0, "{size:e}");
        assert_eq!(error(&[size], &[0.0], DType::F64), f64::INFINITY, "{size:e}");
        assert_eq!(error(&[0.0], &[size], DType::F64), 1.0, "{size:e}");
    }
}
