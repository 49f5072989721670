//! Collects nodes and weights, and gives each a name of its own.

use fewmul_ir::{BoolBytes, DType, Dim, Model, Names, Tensor, with_element};

use super::attribute::int;
use crate::{
    proto::{self, Attribute},
    tensor::type_code,
};

/// A tensor of the file.
#[derive(Clone)]
pub struct Value {
    pub name: String,
    pub dtype: DType,
    /// Known only for weights, and for inputs of a fixed size.
    pub shape: Option<Vec<usize>>,
    pub constant: Option<Tensor>,
}

impl Value {
    pub fn of_type(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    /// In the IR, an empty tensor stands for an optional operand that is left out.
    pub fn is_left_out(&self) -> bool {
        self.constant.as_ref().is_some_and(|tensor| tensor.bytes() == 0)
    }

    /// ONNX leaves an operand out by giving it no name.
    pub fn or_left_out(&self) -> Self {
        let name = if self.is_left_out() { String::new() } else { self.name.clone() };
        Self { name, ..self.clone() }
    }
}

/// A node's result, or why it cannot be written.
pub type Written = Result<Value, &'static str>;

pub struct Writer {
    /// The nodes of the graph or the branch that is being written.
    pub nodes: Vec<proto::Node>,
    /// The weights. Those of an If's branches are kept in the outermost graph too.
    pub initializers: Vec<proto::Tensor>,
    /// What the next nodes and weights are named after.
    pub label: String,
    /// The latest opset that a node has asked for.
    pub least_opset: i64,
    node_names: Names,
    tensor_names: Names,
}

impl Writer {
    pub fn new(model: &Model) -> Self {
        let nodes = model.graph.all_nodes();
        let names = || Names::new('_', nodes.iter().map(|node| node.label()));
        let ports = model.inputs.iter().chain(&model.outputs).map(|port| port.name.as_str());
        Self {
            nodes: Vec::new(),
            initializers: Vec::new(),
            label: String::new(),
            least_opset: 0,
            node_names: names(),
            tensor_names: names().without(ports),
        }
    }

    /// Adds a node with one output, which has the type of the first input.
    pub fn op(
        &mut self,
        kind: &str,
        inputs: &[&Value],
        attributes: impl IntoIterator<Item = Attribute>,
    ) -> Value {
        self.op_with_outputs(kind, inputs, attributes, 1).remove(0)
    }

    pub fn op_with_outputs(
        &mut self,
        kind: &str,
        inputs: &[&Value],
        attributes: impl IntoIterator<Item = Attribute>,
        count: usize,
    ) -> Vec<Value> {
        let label = if self.label.is_empty() { "unnamed" } else { &self.label };
        let outputs: Vec<_> = (0..count).map(|_| self.tensor_names.claim(label)).collect();
        let given = inputs.iter().rposition(|input| !input.name.is_empty()).map_or(0, |at| at + 1);
        self.nodes.push(proto::Node {
            inputs: inputs[..given].iter().map(|input| input.name.clone()).collect(),
            outputs: outputs.clone(),
            name: self.node_names.claim(label),
            op_type: kind.to_owned(),
            attributes: attributes.into_iter().collect(),
            ..proto::Node::default()
        });
        let value = |name| Value { name, dtype: inputs[0].dtype, shape: None, constant: None };
        outputs.into_iter().map(value).collect()
    }

    /// Adds a weight, named after the node that is being written unless it has a name.
    pub fn constant(&mut self, name: &str, tensor: Tensor) -> Value {
        let name = match name {
            "" => self.tensor_names.claim(&format!("{}/constant", self.label)),
            name => self.tensor_names.claim(name),
        };
        self.initializers.push(proto::Tensor {
            dims: tensor.shape().iter().map(|&size| size as i64).collect(),
            data_type: type_code(tensor.dtype()),
            name: name.clone(),
            raw: raw_bytes(&tensor).into(),
            ..proto::Tensor::default()
        });
        let shape = Some(tensor.shape().to_vec());
        Value { name, dtype: tensor.dtype(), shape, constant: Some(tensor) }
    }

    /// A new name, for an input of a loop's body.
    pub fn parameter(&mut self, dtype: DType) -> Value {
        let name = self.tensor_names.claim(&format!("{}/parameter", self.label));
        Value { name, dtype, shape: None, constant: None }
    }

    /// A scalar of the type of `like`.
    pub fn number(&mut self, value: f32, like: &Value) -> Value {
        self.constant("", Tensor::scalar(value).cast(like.dtype))
    }

    pub fn integers(&mut self, values: &[i64]) -> Value {
        self.constant("", Tensor::vector(values.to_vec()))
    }

    /// Adds an operator on `x` and a scalar.
    pub fn with_number(&mut self, kind: &str, x: &Value, value: f32) -> Value {
        let value = self.number(value, x);
        self.op(kind, &[x, &value], [])
    }

    pub fn cast(&mut self, x: &Value, dtype: DType) -> Value {
        match x.dtype == dtype {
            true => x.clone(),
            false => self.op("Cast", &[x], [int("to", type_code(dtype))]).of_type(dtype),
        }
    }

    /// A size of 0 keeps the one that `x` has.
    pub fn reshape(&mut self, x: &Value, sizes: &[i64]) -> Value {
        let sizes = self.integers(sizes);
        self.op("Reshape", &[x, &sizes], [])
    }

    pub fn reshape_like(&mut self, x: &Value, like: &Value) -> Value {
        let sizes = self.op("Shape", &[like], []);
        self.op("Reshape", &[x, &sizes], [int("allowzero", 1)])
    }
}

/// The declaration of a tensor's type.
pub fn tensor_type(dtype: DType, dims: Option<&[Dim]>) -> proto::Type {
    let dimension = |dim: &Dim| match dim {
        Dim::Fixed(size) => proto::Dimension { size: Some(*size as i64), ..Default::default() },
        Dim::Free(name) => proto::Dimension { name: name.clone(), ..Default::default() },
    };
    let shape = dims.map(|dims| proto::Shape { dims: dims.iter().map(dimension).collect() });
    let tensor = Some(proto::TensorType { data_type: type_code(dtype), shape });
    proto::Type { tensor, ..Default::default() }
}

fn raw_bytes(tensor: &Tensor) -> Vec<u8> {
    with_element!(tensor.dtype(), T => {
        let values = tensor.values::<T>().unwrap_or_default();
        values.iter().flat_map(|&value| T::to_le_bytes(value)).collect()
    })
}
