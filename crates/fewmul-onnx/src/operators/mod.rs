//! Translates one ONNX node into IR nodes.

mod attention;
mod build;
mod collections;
mod detection;
mod einsum;
mod elementwise;
mod fused;
mod indexing;
mod layers;
mod losses;
mod movement;
mod qonnx;
mod quantized;
mod random;
mod recurrent;
mod reductions;
mod resampling;
mod signal;
mod spatial;
mod table;

use std::{collections::HashMap, ops::RangeInclusive};

use fewmul_ir::{DType, Element, Graph, Keys, NodeId, Op, Tensor};

pub use self::{
    build::after,
    qonnx::DOMAINS as QONNX_DOMAINS,
    table::{OPERATORS, Operator},
};
use crate::{
    attributes::Attributes,
    error::Refusal,
    external::External,
    tensor::{self, Packed},
};

/// The versions of ONNX's operators that are read. Before 7, arithmetic broadcast by other rules.
pub const OPSETS: RangeInclusive<i64> = 7..=29;

/// What translations know of nodes, and the graph does not say.
#[derive(Default)]
pub struct Notes {
    /// The constants whose values have decided a translation, so that no run may replace them.
    pub built_in: Vec<NodeId>,
    /// The tensors of bytes that stand for narrower integers.
    pub packed: HashMap<NodeId, Packed>,
    /// The matrices that stand for maps.
    pub keys: HashMap<NodeId, Keys>,
    /// Whether any float32 so far may stand for a bfloat16.
    pub has_bfloat16: bool,
}

impl Notes {
    /// Records that the file gives a node the element type of this `code`.
    pub fn declare(&mut self, id: NodeId, code: i32) {
        self.packed.extend(Packed::of(code.into()).map(|own| (id, own)));
        self.has_bfloat16 |= tensor::is_bfloat16(code.into());
    }
}

/// One node on its way into the graph.
pub struct Translation<'a> {
    pub graph: &'a mut Graph,
    pub name: &'a str,
    pub opset: i64,
    /// `None` where an optional input is left out.
    pub inputs: Vec<Option<NodeId>>,
    pub attributes: Attributes<'a>,
    pub external: External<'a>,
    /// How many outputs the node lists.
    pub output_count: usize,
    /// What stands for the outputs after the first.
    pub further_outputs: Vec<NodeId>,
    pub notes: &'a mut Notes,
}

/// The node that stands for the first output, or why the ONNX node is refused.
type Added = Result<NodeId, Refusal>;

impl Translation<'_> {
    /// Adds what the operator computes, and returns the nodes that stand for its outputs.
    pub fn translate(mut self, operator: &Operator) -> Result<Vec<NodeId>, Refusal> {
        let packed = self.packed(0);
        let first = (operator.translate)(&mut self)?;
        let moves = ["Flatten", "Pad", "Reshape", "Squeeze", "Transpose", "Unsqueeze"];
        self.notes
            .packed
            .extend(packed.filter(|_| moves.contains(&operator.name)).map(|own| (first, own)));
        self.attributes.finish()?;
        self.further_outputs.insert(0, first);
        Ok(self.further_outputs)
    }

    /// A constant's value, for a translation that depends on it.
    fn build_in(&mut self, id: NodeId) -> Option<&Tensor> {
        self.notes.built_in.push(id);
        self.graph.constant(id)
    }

    /// The narrower type that input `i` stands for, if it does.
    fn packed(&self, i: usize) -> Option<Packed> {
        self.notes.packed.get(&self.optional(i)?).copied()
    }

    /// The type that a result has in the graph, if this attribute names one.
    fn element_type(&mut self, name: &str) -> Result<Option<DType>, Refusal> {
        self.attributes.int(name)?.map(tensor::held_type).transpose()
    }

    fn optional(&self, i: usize) -> Option<NodeId> {
        self.inputs.get(i).copied().flatten()
    }

    fn input(&self, i: usize) -> Added {
        self.optional(i).ok_or_else(|| Refusal::Invalid(format!("input {i} is missing")))
    }

    fn add(&mut self, op: impl Into<Op>, inputs: &[NodeId]) -> NodeId {
        self.graph.add(self.name, op, inputs)
    }

    fn scalar(&mut self, value: impl Element) -> NodeId {
        self.graph.add_constant(Tensor::scalar(value))
    }

    fn integers(&mut self, values: &[i64]) -> NodeId {
        self.graph.add_constant(Tensor::vector(values.to_vec()))
    }

    /// Adds `op` on `x` and a constant.
    fn with_scalar(&mut self, op: impl Into<Op>, x: NodeId, value: impl Element) -> NodeId {
        let value = self.scalar(value);
        self.add(op, &[x, value])
    }

    /// Adds `op` on `x` and a constant of the same type, whatever that is.
    fn with_number(&mut self, op: impl Into<Op>, x: NodeId, value: f32) -> NodeId {
        let value = self.number(value.into(), x);
        self.add(op, &[x, value])
    }

    /// Accepts an attribute that has no effect on the results that we compute.
    fn ignoring(&mut self, name: &str) -> &mut Self {
        self.attributes.ignore(name);
        self
    }

    /// Adds `op` on the inputs as they are. Only trailing ones may be left out.
    fn plain(&mut self, op: impl Into<Op>) -> Added {
        let count = self.inputs.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
        let inputs = (0..count).map(|i| self.input(i)).collect::<Result<Vec<_>, _>>()?;
        Ok(self.add(op, &inputs))
    }

    fn with<T: Into<Op>>(&mut self, read: impl Fn(&mut Attributes) -> Result<T, Refusal>) -> Added {
        let op = read(&mut self.attributes)?;
        self.plain(op)
    }

    /// Puts an empty tensor in place of each input from `first` on that is left out.
    fn fill_gaps(&mut self, first: usize) {
        for i in first..self.inputs.len() {
            self.inputs[i] = self.inputs[i].or_else(|| Some(self.integers(&[])));
        }
    }

    /// Later opsets turned many attributes into inputs. This does the same for an earlier node.
    fn set_input(&mut self, i: usize, value: Option<Tensor>) {
        if let Some(value) = value {
            self.inputs.resize(self.inputs.len().max(i + 1), None);
            self.inputs[i] = Some(self.graph.add_constant(value));
        }
    }

    fn ints_as_input(&mut self, i: usize, name: &str) -> Result<(), Refusal> {
        self.attributes.ints(name).map(|list| self.set_input(i, list.map(Tensor::vector)))
    }

    fn with_axes(&mut self, op: impl Into<Op>) -> Added {
        self.ints_as_input(1, "axes")?;
        self.plain(op)
    }
}
