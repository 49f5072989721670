//! Turns int8 activations into uint8 ones, by adding 128 to them and to their zero points. One set of
//! kernels then serves both.

use std::collections::HashMap;

use fewmul_ir::{
    DType, Graph, Node, NodeId, Op, Rewriter, Tensor, TypedGraph,
    ops::{Dequantize, Granularity, Quantize},
};

use super::keeps_values;
use crate::integer::params::QuantParams;

/// The graph with every Dequantize and every integer sum reading uint8, unless it has no int8 activations.
/// Whatever else reads such a tensor gets it converted back.
pub fn rewrite(graph: &TypedGraph) -> Option<Graph> {
    let is_signed = |id: NodeId| graph.ty(id).dtype == DType::I8 && graph.constant(id).is_none();
    graph.nodes().find(|&(id, _)| is_signed(id))?;
    let mut pass = Pass { old: graph, new: Rewriter::new(graph), twins: HashMap::new() };
    for (id, old) in graph.nodes() {
        let mut node = pass.new.remap(old);
        let has_twin = |input: &NodeId| pass.twins.contains_key(input);
        match (&old.op, QuantParams::of(graph, id).filter(|own| own.dtype == DType::I8)) {
            (Op::Quantize(_), Some(params)) => {
                node.inputs.splice(2.., [pass.unsigned_zero(params)]);
                let twin = pass.add_twin(id, node);
                node = pass.converted(id, twin, 128, Tensor::scalar(0i8));
            }
            (Op::Dequantize(_), Some(params)) if is_signed(old.inputs[0]) => {
                node.inputs[0] = pass.twin(old.inputs[0]);
                node.inputs.splice(2.., [pass.unsigned_zero(params)]);
            }
            (Op::IntegerSums(_), _) => {
                for i in (0..2).filter(|&i| is_signed(old.inputs[i])).flat_map(|i| [i, i + 2]) {
                    node.inputs[i] = pass.twin(old.inputs[i]);
                }
            }
            (Op::Concat(_), _) if old.inputs.iter().all(has_twin) => {
                let inputs = old.inputs.iter().map(|input| pass.twins[input]).collect();
                pass.add_twin(id, Node { inputs, ..node.clone() });
            }
            // Resize and Pad may fill in a constant, which would have to be converted too.
            (op, _)
                if keeps_values(op)
                    && !matches!(op, Op::Resize(_) | Op::Pad(_))
                    && has_twin(&old.inputs[0]) =>
            {
                let mut twin = node.clone();
                twin.inputs[0] = pass.twins[&old.inputs[0]];
                pass.add_twin(id, twin);
            }
            _ => {}
        }
        pass.new.replace(id, node);
    }
    Some(pass.new.finish().prune())
}

struct Pass<'a> {
    old: &'a TypedGraph,
    new: Rewriter<'a>,
    /// For an int8 node, the new node that holds its values plus 128.
    twins: HashMap<NodeId, NodeId>,
}

impl Pass<'_> {
    fn unsigned_zero(&mut self, params: QuantParams) -> NodeId {
        self.new.add_constant(Tensor::scalar((params.zero() + 128) as u8))
    }

    fn add_twin(&mut self, id: NodeId, node: Node) -> NodeId {
        let twin = self.new.push_intermediate(&format!("{}:uint8", self.old.result_name(id)), node);
        self.twins.insert(id, twin);
        twin
    }

    /// The twin of `id`, which is converted if nothing has made one.
    fn twin(&mut self, id: NodeId) -> NodeId {
        self.twins.get(&id).copied().unwrap_or_else(|| {
            let node = self.converted(id, self.new.new_id(id), 0, Tensor::scalar(128u8));
            self.add_twin(id, node)
        })
    }

    /// A node with the names of `id` that takes the new node `x` from one zero point to another.
    fn converted(&mut self, id: NodeId, x: NodeId, from: u8, to: Tensor) -> Node {
        let (names, dtype) = (self.old[id].names.clone(), to.dtype());
        let [one, to] = [Tensor::scalar(1f32), to].map(|tensor| self.new.add_constant(tensor));
        let mut inputs = vec![x, one];
        inputs.extend((from != 0).then(|| self.new.add_constant(Tensor::scalar(from))));
        let floats =
            Node { names: names.clone(), op: Dequantize(Granularity::PER_TENSOR).into(), inputs };
        let floats =
            self.new.push_intermediate(&format!("{}:float", self.old.result_name(id)), floats);
        Node {
            names,
            op: Quantize { granularity: Granularity::PER_TENSOR, dtype }.into(),
            inputs: vec![floats, one, to],
        }
    }
}
