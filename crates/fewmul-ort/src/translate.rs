//! Turns nodes of ONNX Runtime's graph into the ONNX messages that the importer reads. The C interface cannot
//! serialise a graph.

use std::collections::HashSet;

use fewmul_onnx::{
    InMemory, LentWeights,
    proto::{self, kind},
};

use crate::{
    error::Result,
    ort::{Attribute, AttributeValue, Graph, Node, TensorType, Value, ValueType},
};

/// What some nodes read and do not compute, each once.
pub struct Operands<'g> {
    /// Those that become the model's inputs.
    pub fed: Vec<Value<'g>>,
    /// Those that become its weights.
    pub constant: Vec<Value<'g>>,
}

impl<'g> Operands<'g> {
    /// `nodes` are in topological order.
    pub fn of(nodes: &[Node<'g>]) -> Result<Self> {
        let (mut known, mut fed, mut constant) = (HashSet::new(), Vec::new(), Vec::new());
        for node in nodes {
            for value in node.operands()? {
                if known.insert(value.name()?) {
                    if value.is_constant()? { &mut constant } else { &mut fed }.push(value);
                }
            }
            for value in node.outputs()?.into_iter().flatten() {
                known.insert(value.name()?);
            }
        }
        Ok(Self { fed, constant })
    }
}

/// Makes models of some of one graph's nodes.
pub struct Translator {
    opsets: Vec<proto::Opset>,
}

impl Translator {
    pub fn new(graph: Graph) -> Result<Self> {
        let opset = |(domain, version)| proto::Opset { domain, version };
        Ok(Self { opsets: graph.opsets()?.into_iter().map(opset).collect() })
    }

    /// A model whose inputs and outputs may have any shape. ONNX Runtime's shapes can come from a file's stale
    /// annotations, and it holds only the main graph's inputs to them.
    pub fn model<'g>(
        &self,
        nodes: &[Node<'g>],
        operands: &Operands<'g>,
        outputs: &[Value<'g>],
    ) -> Result<InMemory<'g>> {
        let mut weights = LentWeights::default();
        let mut graph = graph(nodes, operands, outputs, &mut weights)?;
        for port in graph.inputs.iter_mut().chain(&mut graph.outputs) {
            if let Some(proto::Type { tensor: Some(tensor), .. }) = &mut port.ty {
                tensor.shape = None;
            }
        }
        let model =
            proto::Model { graph: Some(graph), opsets: self.opsets.clone(), ..Default::default() };
        Ok(InMemory { model, weights })
    }
}

fn graph<'g>(
    nodes: &[Node<'g>],
    operands: &Operands<'g>,
    outputs: &[Value<'g>],
    weights: &mut LentWeights<'g>,
) -> Result<proto::Graph> {
    let initializer = |value: &Value<'g>| {
        let (ty, bytes) = value.contents()?;
        Ok(weights.lend(proto::Tensor { name: value.name()?, ..tensor(ty) }, bytes))
    };
    Ok(proto::Graph {
        initializers: operands.constant.iter().map(initializer).collect::<Result<_>>()?,
        nodes: nodes.iter().map(|&own| node(own, weights)).collect::<Result<_>>()?,
        inputs: operands.fed.iter().map(value_info).collect::<Result<_>>()?,
        outputs: outputs.iter().map(value_info).collect::<Result<_>>()?,
        ..Default::default()
    })
}

fn node<'g>(node: Node<'g>, weights: &mut LentWeights<'g>) -> Result<proto::Node> {
    let names = |values: Vec<Option<Value>>| {
        values
            .into_iter()
            .map(|value| value.map_or(Ok(String::new()), Value::name))
            .collect::<Result<_>>()
    };
    let plain = node.attributes()?.into_iter().filter_map(|own| attribute(own).transpose());
    let mut attributes = plain.collect::<Result<Vec<_>>>()?;
    for (name, inner) in node.subgraphs()? {
        let operands = Operands { fed: inner.inputs()?, constant: inner.initializers()? };
        let graph = Some(graph(&inner.nodes()?, &operands, &inner.outputs()?, weights)?);
        attributes.push(proto::Attribute { name, kind: kind::GRAPH, graph, ..Default::default() });
    }
    Ok(proto::Node {
        name: node.name()?,
        domain: node.domain()?,
        op_type: node.op_type()?,
        inputs: names(node.inputs()?)?,
        outputs: names(node.outputs()?)?,
        attributes,
        ..Default::default()
    })
}

/// Any attribute but a graph.
fn attribute(attribute: Attribute) -> Result<Option<proto::Attribute>> {
    let mut own = proto::Attribute { name: attribute.name()?, ..Default::default() };
    match attribute.value()? {
        AttributeValue::Int(value) => (own.kind, own.int) = (kind::INT, Some(value)),
        AttributeValue::Ints(values) => (own.kind, own.ints) = (kind::INTS, values),
        AttributeValue::Float(value) => (own.kind, own.float) = (kind::FLOAT, Some(value)),
        AttributeValue::Floats(values) => (own.kind, own.floats) = (kind::FLOATS, values),
        AttributeValue::Text(value) => (own.kind, own.text) = (kind::TEXT, value),
        AttributeValue::Texts(values) => (own.kind, own.texts) = (kind::TEXTS, values),
        AttributeValue::Tensor(ty, bytes) => {
            (own.kind, own.tensor) =
                (kind::TENSOR, Some(proto::Tensor { raw: bytes.into(), ..tensor(ty) }));
        }
        AttributeValue::Graph => return Ok(None),
    }
    Ok(Some(own))
}

/// A tensor that has no elements yet.
fn tensor(TensorType { code, dims }: TensorType) -> proto::Tensor {
    proto::Tensor { data_type: code, dims, ..Default::default() }
}

fn value_info(value: &Value) -> Result<proto::ValueInfo> {
    Ok(proto::ValueInfo { name: value.name()?, ty: Some(declared(value.ty()?)) })
}

fn declared(ty: ValueType) -> proto::Type {
    let container =
        |item: Box<ValueType>| Some(proto::Container { item: Some(Box::new(declared(*item))) });
    let mut own = proto::Type::default();
    match ty {
        ValueType::Tensor(TensorType { code, dims }) => {
            let dim = |&size: &i64| proto::Dimension { size: Some(size), ..Default::default() };
            let shape =
                (!dims.is_empty()).then(|| proto::Shape { dims: dims.iter().map(dim).collect() });
            own.tensor = Some(proto::TensorType { data_type: code, shape });
        }
        ValueType::Sequence(item) => own.sequence = container(item),
        ValueType::Optional(item) => own.optional = container(item),
        // The importer refuses a map that is in no sequence, whereas it would guess a type that is missing.
        ValueType::Other => own.map = Some(proto::MapType::default()),
    }
    own
}
