//! Each pass of planning keeps the names that tell results apart.

use std::collections::HashSet;

use fewmul_compiler::{Goal, Plan, integer};
use fewmul_ir::{
    Budget, DType, Graph, NodeId, Tensor, Type, TypedGraph,
    ops::{
        Activation, Binary, Conv, Dequantize, Edge, Granularity, Operand, Pad, Pool, Quantize,
        Statistic, Window,
    },
};

/// The stage after a first node, which has the name `a` too.
fn later_stage(build: impl FnOnce(&mut Graph, NodeId) -> Vec<NodeId>) -> TypedGraph {
    let mut graph = Graph::default();
    let x = graph.add_input("a");
    let first = graph.add("a", Activation::Exp, &[x]);
    build(&mut graph, first).into_iter().for_each(|id| graph.add_output("y", id));
    let graph = graph.with_distinct_results();
    let members = Vec::from_iter(graph.operations().map(|(id, _)| id).skip(1));
    let stage = graph.extract(&members, &graph.use_counts()).graph;
    let ty = Type::new(DType::F32, [1, 1, 4, 4]).unwrap();
    TypedGraph::infer(&stage, &[Operand { ty: &ty, value: None }], Budget::UNLIMITED).unwrap()
}

fn conv(graph: &mut Graph, x: NodeId) -> NodeId {
    let weights = graph.add_constant(Tensor::new([1, 1, 1, 1], vec![1f32]).unwrap());
    graph.add("a", Conv { window: Window::default(), groups: 1 }, &[x, weights])
}

/// Each step, as `operands > results`.
fn flow(graph: &TypedGraph) -> Vec<String> {
    let plan = Plan::build_on(&[], graph, &Goal::default(), Budget::UNLIMITED).unwrap();
    plan.steps().map(|s| format!("{} > {}", s.operands.join(" "), s.results.join(" "))).collect()
}

#[test]
fn folding_padding_keeps_them() {
    let graph = later_stage(|graph, x| {
        let amounts = graph.add_constant(Tensor::vector(vec![0i64, 0, 1, 1, 0, 0, 1, 1]));
        let padded = graph.add("a", Pad(Edge::Constant), &[x, amounts]);
        vec![conv(graph, padded)]
    });
    assert_eq!(flow(&graph), ["a#2 > a#4"]);
}

#[test]
fn recognising_signs_keeps_them() {
    let graph = later_stage(|graph, x| {
        let signs = graph.add("a", Activation::Sign, &[x]);
        vec![conv(graph, signs)]
    });
    assert_eq!(flow(&graph), ["a#2 > a#3", "a#3 > a#4"]);
}

#[test]
fn a_sign_that_moves_before_a_pooling_leaves_its_name_to_the_same_values() {
    let graph = later_stage(|graph, x| {
        let (statistic, kernel, window) = (Statistic::Max, vec![2, 2], Window::default());
        let pool = Pool { statistic, kernel, window, ceil: false, count_padding: false };
        let pooled = graph.add("pool", pool, &[x]);
        let negated = graph.add("negate", Activation::Neg, &[pooled]);
        let signs = graph.add("sign", Activation::Sign, &[negated]);
        vec![signs, conv(graph, signs)]
    });
    let steps = ["a#2 > sign:part", "sign:part > sign:part#2", "sign:part#2 > sign", "sign > a#3"];
    assert_eq!(flow(&graph), steps);
}

#[test]
fn an_integer_layer_takes_no_name_of_the_models() {
    let graph = later_stage(|graph, x| {
        let granularity = Granularity { axis: 1, block: 0 };
        let quantize = Quantize { granularity, dtype: DType::U8 };
        let scale = graph.add_constant(Tensor::scalar(0.5f32));
        let steps = graph.add("sum:int", quantize, &[x, scale]);
        let real = graph.add("real", Dequantize(granularity), &[steps, scale]);
        let sum = graph.add("sum", Binary::Add, &[real, real]);
        vec![graph.add("y", quantize, &[sum, scale])]
    });
    let found = integer::recognise(&graph, Default::default(), Budget::UNLIMITED).unwrap();
    let names = Vec::from_iter(found.graph.operations().map(|(id, _)| found.graph.result_name(id)));
    assert_eq!(HashSet::<_>::from_iter(&names).len(), 2, "{names:?}");
    assert_eq!(found.origins[names[1]], "sum");
}
