//! Finds the element type of an output that is listed by its name alone, as tools do to read a tensor
//! from the middle of a graph. It has to be known before any shape is.

use fewmul_ir::{DType, Graph, NodeId, Op, Port, ops::Cast};

use crate::{error::Refusal, proto, tensor};

/// The element type of each node, where it is certain.
pub struct ElementTypes(Vec<Option<DType>>);

impl ElementTypes {
    /// `graph` is what `source` was imported as.
    pub fn new(source: &proto::Graph, graph: &Graph, inputs: &[Port]) -> Self {
        let (mut types, mut fed) = (Vec::<Option<DType>>::new(), inputs.iter());
        for (_, node) in graph.nodes() {
            let operand = |i: usize| types[node.inputs.get(i)?.index()];
            types.push(match &node.op {
                Op::Input => fed.next().filter(|port| port.is_tensor()).map(|port| port.dtype),
                Op::Constant(tensor) => Some(tensor.dtype()),
                Op::Cast(Cast::To(dtype) | Cast::Bits(dtype)) => Some(*dtype),
                Op::Cast(Cast::Like) | Op::Where(_) => operand(1),
                Op::Binary(op) if op.is_comparison() => Some(DType::Bool),
                Op::ArgMax(_) | Op::MaxPoolIndices(_) | Op::NonMaxSuppression(_) => {
                    Some(DType::I64)
                }
                Op::NonZero(_) | Op::Shape(_) | Op::TopK(_) | Op::Unique(_) => Some(DType::I64),
                Op::Quantize(op) if node.inputs.len() < 3 => Some(op.dtype),
                Op::Quantize(_) => operand(2),
                Op::Dequantize(_) => Some(DType::F32),
                Op::IntegerSums(_) => Some(DType::I32),
                Op::Random(_) => operand(0),
                op if op.runs_between_plans() => None,
                _ => operand(0),
            });
        }
        // The graph holds float16 as float32, so it no longer tells the two apart.
        if types.contains(&Some(DType::F16)) || has_half_constants(source) {
            types.iter_mut().for_each(|own| *own = own.filter(|&dtype| dtype != DType::F32));
        }
        Self(types)
    }

    pub fn port(&self, name: &str, node: NodeId) -> Result<Port, Refusal> {
        let unknown = || Refusal::Unsupported("leaving out this output's type".to_owned());
        Ok(Port::new(name.to_owned(), self.0[node.index()].ok_or_else(unknown)?, None))
    }
}

fn has_half_constants(graph: &proto::Graph) -> bool {
    let half = tensor::type_code(DType::F16);
    let mut attributes = graph.nodes.iter().flat_map(|node| &node.attributes);
    graph.initializers.iter().any(|stored| stored.data_type == half)
        || attributes.any(|own| {
            own.tensor.as_ref().is_some_and(|stored| stored.data_type == half)
                || own.name == "dtype" && own.int == Some(half.into())
        })
}
