//! Finds the first layer, and its instruction, whose result is not the integer reference's.

use std::collections::HashMap;

use fewmul_compiler::Failure;
use fewmul_ir::{NodeId, Tensor, TensorView, ops, reference};

use super::{Program, signed};
use crate::compiler::layer::excess;

/// The first value that is not the integer reference's.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Difference {
    /// The layer that makes it from the right operands.
    pub layer: String,
    /// The value's indices.
    pub index: Vec<usize>,
    /// What the accelerator has made.
    pub found: i64,
    /// What the reference has.
    pub expected: i64,
    /// The position and the text of the instruction that computes it. A view has none.
    pub instruction: Option<(usize, String)>,
}

impl Program {
    /// Compares each layer with the integer reference. `outputs` are those of a run on `inputs`.
    pub fn first_difference(
        &self,
        inputs: &[TensorView],
        outputs: &[Tensor],
    ) -> Result<Option<Difference>, Failure> {
        let (graph, mut found) = (&self.graph, self.trace(inputs)?);
        // The outputs are those of the program itself, in case the saves hide a fault.
        found.extend(graph.outputs().iter().map(|output| output.node).zip(outputs.iter().cloned()));
        let mut values: HashMap<_, _> =
            graph.inputs().zip(inputs.iter().map(|x| x.to_tensor())).collect();
        for (id, node) in graph.operations() {
            let operand = |input: &NodeId| {
                let value = graph.constant(*input).or(values.get(input));
                ops::Operand { ty: graph.ty(*input), value: value.map(Tensor::view) }
            };
            let operands = Vec::from_iter(node.inputs.iter().map(operand));
            let expected = reference::compute(node, ops::Operands(&operands), graph.ty(id))?;
            let pairs = signed(found[&id].view())?.into_iter().zip(signed(expected.view())?);
            let is_made =
                |&(at, _): &(usize, _)| self.network.is_view(id) || self.maker(id, at).is_some();
            // Inside a step, a value that no later layer reads may never be computed.
            if let Some((at, pair)) = pairs.enumerate().filter(|(_, (a, b))| a != b).find(is_made) {
                return Ok(Some(self.difference(id, at, pair.into())));
            }
            values.insert(id, expected);
        }
        Ok(None)
    }

    /// The position of the last instruction that computes a value.
    fn maker(&self, id: NodeId, at: usize) -> Option<usize> {
        let per_image = self.graph.ty(id).elements() / self.images();
        self.linked.maker(id, at / per_image, self.network.layout(id).position(at % per_image))
    }

    fn difference(&self, id: NodeId, at: usize, values: [i8; 2]) -> Difference {
        let ty = self.graph.ty(id);
        let [found, expected] = values.map(|value| i64::from(i32::from(value) + excess(ty.dtype)));
        let index = |(size, stride): (&usize, usize)| at / stride % size;
        let instruction = |at: usize| (at, self.linked.instructions[at].to_string());
        Difference {
            layer: self.graph[id].label().to_owned(),
            index: ty.shape.iter().zip(fewmul_ir::index::strides(&ty.shape)).map(index).collect(),
            found,
            expected,
            instruction: self.maker(id, at).map(instruction),
        }
    }
}
