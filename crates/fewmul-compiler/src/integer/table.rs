//! Turns element-wise nodes that depend on one quantised tensor into a table of 256 bytes.

use std::sync::Arc;

use fewmul_ir::{DType, Graph, Node, NodeId, Op, Rewriter, Tensor, ops::Table, reference};

use super::{lifter::Lifter, params::QuantParams};

/// The most nodes that one table takes in.
const MOST_NODES: usize = 32;

/// The node that gives the float `id`, quantised by `params`, if it is a function of one byte. `operator`
/// makes the device's own of the table.
pub fn of(
    lifter: &Lifter,
    id: NodeId,
    params: QuantParams,
    operator: impl Fn(Table) -> Op,
) -> Option<Node> {
    // A gated activation whose gate is quantised too has two operands, one of which is a table of the other.
    [false, true].into_iter().find_map(|sees_through_tables| {
        let (source, names) = Default::default();
        let mut walk = Walk { lifter, sees_through_tables, source, names, visits: 0 };
        let values = walk.values(id, lifter.old.shape(id))?;
        let (source, values) = (walk.source?, values.values::<f32>().ok()?);
        let table = std::array::from_fn(|byte| params.unsigned().quantize(values[byte]));
        Some(Node { names: walk.names, op: operator(Arc::new(table)), inputs: vec![source] })
    })
}

/// Evaluates float nodes for each value of one byte.
struct Walk<'a> {
    lifter: &'a Lifter<'a>,
    sees_through_tables: bool,
    /// The new node whose bytes the values depend on.
    source: Option<NodeId>,
    names: Vec<String>,
    visits: usize,
}

impl Walk<'_> {
    /// The 256 values of `id`, or its only one. All that is not constant has to have `shape`.
    fn values(&mut self, id: NodeId, shape: &[usize]) -> Option<Tensor> {
        let (old, node) = (self.lifter.old, &self.lifter.old[id]);
        self.visits += 1;
        if self.visits > MOST_NODES || old.ty(id).dtype != DType::F32 {
            return None;
        }
        match &node.op {
            Op::Constant(constant) => constant.reshape([]).ok(),
            _ if old.shape(id) != shape => None,
            Op::Dequantize(_) => {
                let own = QuantParams::of(old, id)
                    .filter(|own| self.lifter.dialect.dtypes.contains(&own.dtype))?
                    .unsigned();
                let bytes = self.bytes(self.lifter.new.new_id(node.inputs[0]))?;
                let floats = bytes.map(|byte| (i32::from(byte) - own.zero()) as f32 * own.scale);
                Some(Tensor::vector(floats.to_vec()))
            }
            Op::Activation(_) | Op::Binary(_) => {
                let operands = node.inputs.iter().map(|&input| self.values(input, shape));
                let operands = operands.collect::<Option<Vec<_>>>()?;
                self.take_names(node);
                reference::evaluate_tensors(node, &operands).ok()
            }
            _ => None,
        }
    }

    /// What the new node `id` is, for each value of the source.
    fn bytes(&mut self, id: NodeId) -> Option<[u8; 256]> {
        let node = &self.lifter.new[id];
        self.visits += 1;
        match (self.lifter.dialect.table)(&node.op) {
            Some(table) if self.sees_through_tables && self.visits <= MOST_NODES => {
                let inner = self.bytes(node.inputs[0])?;
                self.take_names(node);
                Some(inner.map(|byte| table[usize::from(byte)]))
            }
            _ => (*self.source.get_or_insert(id) == id)
                .then(|| std::array::from_fn(|byte| byte as u8)),
        }
    }

    fn take_names(&mut self, node: &Node) {
        let new = node.names.iter().filter(|name| !self.names.contains(name));
        self.names.extend(Vec::from_iter(new.take(MOST_NODES).cloned()));
    }
}

/// The table that gives what `second` makes of the entries of `first`.
pub fn composed(first: &Table, second: &Table) -> Table {
    Arc::new(first.map(|byte| second[usize::from(byte)]))
}

/// Moves each table into the node before it, if nothing else reads that and `merged` makes one operator of the two.
pub fn merge_into_operands(graph: &Graph, merged: fn(&Op, &Op) -> Option<Op>) -> Graph {
    let (uses, mut new) = (graph.use_counts(), Rewriter::new(graph));
    for (id, old) in graph.nodes() {
        let mut node = new.remap(old);
        if let [operand] = node.inputs[..]
            && let earlier = &new[operand]
            && uses[old.inputs[0].index()] == 1
            && earlier.names.len() < MOST_NODES
            && let Some(op) = merged(&earlier.op, &node.op)
        {
            let names = [&earlier.names[..], &node.names].concat();
            node = Node { names, op, inputs: earlier.inputs.clone() };
        }
        new.replace(id, node);
    }
    new.finish().prune()
}
