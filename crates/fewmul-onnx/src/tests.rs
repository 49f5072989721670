//! Models that are built from protobuf messages.

use fewmul_ir::{Budget, DType, Fault, Model, Op, Port, Tensor};
use prost::Message;

use crate::{
    ImportError, export, import,
    proto::{self, Attribute, Graph, Node, ValueInfo},
    tensor::type_code,
};

fn node(op_type: &str, inputs: &[&str], output: &str) -> Node {
    let inputs = inputs.iter().map(|&name| name.to_owned()).collect();
    Node { op_type: op_type.into(), inputs, outputs: vec![output.into()], ..Node::default() }
}

fn attribute(name: &str) -> Attribute {
    Attribute { name: name.into(), ..Attribute::default() }
}

fn port(name: &str) -> ValueInfo {
    let tensor = proto::TensorType { data_type: type_code(DType::F32), shape: None };
    ValueInfo {
        name: name.into(),
        ty: Some(proto::Type { tensor: Some(tensor), ..Default::default() }),
    }
}

fn graph(nodes: Vec<Node>, output: &str) -> Graph {
    Graph { nodes, outputs: vec![port(output)], ..Graph::default() }
}

fn zeros(name: &str, count: usize) -> proto::Tensor {
    let (dims, data_type) = (vec![count as i64], type_code(DType::F32));
    let floats = vec![0.0; count];
    proto::Tensor { name: name.into(), dims, data_type, floats, ..proto::Tensor::default() }
}

/// An If on `x` whose branches are alike.
fn if_node(branch: Graph, output: &str) -> Node {
    let branch = |name| Attribute { graph: Some(branch.clone()), ..attribute(name) };
    let attributes = vec![branch("then_branch"), branch("else_branch")];
    Node { attributes, ..node("If", &["x"], output) }
}

/// A model from `x` to `y`.
fn model(nodes: Vec<Node>) -> proto::Model {
    let graph = Graph { inputs: vec![port("x")], ..graph(nodes, "y") };
    let opsets = vec![proto::Opset { domain: String::new(), version: 20 }];
    proto::Model { version: 9, graph: Some(graph), opsets, ..proto::Model::default() }
}

fn load(model: &proto::Model, limit: usize) -> Result<Model, ImportError> {
    import(model.encode_to_vec(), None, &mut Budget::new(limit)).map(|imported| imported.model)
}

#[track_caller]
fn assert_needs(model: &proto::Model, bytes: usize) {
    load(model, bytes).unwrap();
    match load(model, bytes - 1) {
        Err(ImportError::Memory(Fault::Memory { needed, .. })) => assert_eq!(needed, bytes),
        other => panic!("{other:?}"),
    }
}

#[test]
fn each_form_of_constant_counts_against_the_memory_limit() {
    let (data_type, int32s) = (type_code(DType::F16), vec![0; 1000]);
    let half = proto::Tensor { data_type, int32s, ..zeros("", 1000) };
    for value in [
        Attribute { tensor: Some(zeros("", 1000)), ..attribute("value") },
        Attribute { tensor: Some(half), ..attribute("value") },
        Attribute { floats: vec![0.0; 1000], ..attribute("value_floats") },
        Attribute { ints: vec![0; 500], ..attribute("value_ints") },
    ] {
        let constant = Node { attributes: vec![value], ..node("Constant", &[], "y") };
        assert_needs(&model(vec![constant.clone()]), 4000);
        assert_needs(&model(vec![if_node(graph(vec![constant.clone()], "y"), "y")]), 8000);

        let function = proto::Function {
            name: "Make".into(),
            outputs: vec!["y".into()],
            nodes: vec![constant],
            ..proto::Function::default()
        };
        let calls = model(["a", "b", "y"].map(|output| node("Make", &[], output)).to_vec());
        assert_needs(&proto::Model { functions: vec![function], ..calls }, 12_000);
    }
}

#[test]
fn a_constant_is_paid_for_before_it_is_read() {
    let external = proto::Tensor { dims: vec![1 << 30], is_external: true, ..zeros("", 0) };
    let attributes = vec![Attribute { tensor: Some(external), ..attribute("value") }];
    for node in [node("Constant", &[], "y"), node("ConstantOfShape", &["x"], "y")] {
        let model = model(vec![Node { attributes: attributes.clone(), ..node }]);
        assert!(matches!(load(&model, 1 << 20), Err(ImportError::Memory(_))));
    }
}

#[test]
fn a_name_of_a_branchs_own_is_no_cycle() {
    let computed = graph(vec![node("Neg", &["x"], "y")], "y");
    let stored = Graph { initializers: vec![zeros("y", 1)], ..graph(Vec::new(), "y") };
    let nested = graph(vec![if_node(computed.clone(), "inner")], "inner");
    for branch in [computed, stored, nested] {
        load(&model(vec![if_node(branch.clone(), "y")]), usize::MAX).unwrap();
        load(&model(vec![if_node(branch, "t"), node("Abs", &["t"], "y")]), usize::MAX).unwrap();
    }
}

#[test]
fn a_loops_own_input_is_no_cycle() {
    let inputs = vec![port("i"), port("go"), port("y")];
    let mut body = Graph { inputs, ..graph(vec![node("Neg", &["y"], "t")], "t") };
    body.outputs.insert(0, port("go"));
    let attributes = vec![Attribute { graph: Some(body), ..attribute("body") }];
    let model = model(vec![Node { attributes, ..node("Loop", &["", "", "x"], "y") }]);
    load(&model, usize::MAX).unwrap();
}

#[test]
fn a_branch_waits_for_what_it_takes_from_outside() {
    let reading = |name| if_node(graph(vec![node("Neg", &[name], "own")], "own"), "y");
    load(&model(vec![reading("t"), node("Abs", &["x"], "t")]), usize::MAX).unwrap();
    let error = load(&model(vec![reading("t"), node("Abs", &["y"], "t")]), usize::MAX).unwrap_err();
    assert!(error.to_string().contains("cycle"), "{error}");
}

#[test]
fn a_branch_cannot_return_a_weight_that_is_unsupported() {
    const COMPLEX64: i32 = 14;
    let initializers = vec![proto::Tensor { data_type: COMPLEX64, ..zeros("w", 1) }];
    let model = model(vec![if_node(Graph { initializers, ..graph(Vec::new(), "w") }, "y")]);
    let error = load(&model, usize::MAX).unwrap_err();
    assert!(error.to_string().contains("complex64"), "{error}");
}

#[test]
fn export_leaves_the_models_own_names_to_their_nodes() {
    let named =
        |name: &str, input, output| Node { name: name.into(), ..node("Neg", &[input], output) };
    let nodes = vec![named("a", "x", "s"), named("a", "s", "t"), named("a_2", "t", "y")];
    let bytes = export(&load(&model(nodes), usize::MAX).unwrap()).unwrap();
    let nodes = proto::Model::decode(&bytes[..]).unwrap().graph.unwrap().nodes;
    assert_eq!(Vec::from_iter(nodes.iter().map(|node| &node.name)), ["a", "a_3", "a_2"]);
    assert_eq!(Vec::from_iter(nodes.iter().map(|node| &node.outputs[0])), ["a", "a_3", "y"]);
}

#[test]
fn weights_of_every_type_come_back_from_export() {
    for &dtype in DType::ALL.iter().filter(|&&dtype| dtype != DType::F16) {
        let weights = Tensor::vector(vec![0i64, 1, -2, 70_000]).cast(dtype);
        let mut graph = fewmul_ir::Graph::default();
        let y = graph.add_constant(weights.clone());
        graph.add_output("y", y);
        let (inputs, overridable, metadata) = Default::default();
        let outputs = vec![Port::new("y".into(), dtype, None)];
        let bytes = export(&Model {
            graph,
            inputs,
            overridable,
            outputs,
            metadata,
            description: Default::default(),
        })
        .unwrap();
        let graph = import(bytes, None, &mut { Budget::UNLIMITED }).unwrap().model.graph;
        assert_eq!(graph[graph.outputs()[0].node].op, Op::Constant(weights));
    }
}
