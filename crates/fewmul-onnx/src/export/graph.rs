//! Walks a graph and its inner graphs, and joins the nodes that ONNX has one operator for.

use std::{collections::HashMap, mem};

use fewmul_ir::{
    DType, Dim, Graph, If, Loop, Node, NodeId, Op, Type,
    ops::{Binary, MatMul, Split},
};

use super::{
    ExportError,
    attribute::{self, int, size},
    layers, operators, recurrent,
    writer::{Value, Writer, Written, tensor_type},
};
use crate::{operators::after, proto};

/// Adds the nodes of `graph`, and returns its outputs.
pub fn write(w: &mut Writer, graph: &Graph, inputs: &[Value]) -> Result<Vec<Value>, ExportError> {
    let values = graph.inputs().zip(inputs.iter().cloned()).collect();
    let mut walk = Walk { graph, values, outcomes: Vec::new(), splits: HashMap::new() };
    for (id, node) in graph.operations() {
        w.label = node.label().to_owned();
        if let Op::If(If { branches }) = &node.op {
            let operands = walk.operands(w, &node.inputs);
            walk.outcomes = write_if(w, branches, &operands)?;
        } else if let Op::Loop(op) = &node.op {
            let operands = walk.operands(w, &node.inputs);
            walk.outcomes = write_loop(w, op, &operands)?;
        } else if !is_transposed_product(node) {
            let (label, op) = (node.label(), node.op.name());
            let refuse = |reason| ExportError::Node { node: label.to_owned(), op, reason };
            let value = walk.write_node(w, node).map_err(refuse)?;
            walk.values.insert(id, value);
        }
    }
    Ok(graph.outputs().iter().map(|output| walk.value(w, output.node)).collect())
}

/// Only a Gemm or a recurrent layer imports as a MatMul with a transposed operand. Its user tells
/// which it was, so it is written on first use.
fn is_transposed_product(node: &Node) -> bool {
    matches!(node.op, Op::MatMul(MatMul { transposed }) if transposed != [false; 2])
}

struct Walk<'a> {
    graph: &'a Graph,
    values: HashMap<NodeId, Value>,
    /// The outputs of the last If or Loop.
    outcomes: Vec<Value>,
    /// The outputs of each Split, by its operands, its axis and their number.
    splits: HashMap<(&'a [NodeId], i64, usize), Vec<Value>>,
}

impl<'a> Walk<'a> {
    /// What stands for `id`. Constants and transposed products are written here.
    fn value(&mut self, w: &mut Writer, id: NodeId) -> Value {
        // A chain of products may be too long for recursion.
        let mut pending = vec![id];
        while let Some(&next) = pending.last() {
            let node = &self.graph[next];
            if self.values.contains_key(&next) {
                pending.pop();
            } else if let Some(tensor) = self.graph.constant(next) {
                self.values.insert(next, w.constant(node.label(), tensor.clone()));
            } else if let Some(&first) = node.inputs.iter().find(|i| !self.values.contains_key(i)) {
                pending.push(first);
            } else {
                let product = self.product(w, node);
                self.values.insert(next, product);
            }
        }
        self.values[&id].clone()
    }

    fn operands(&mut self, w: &mut Writer, ids: &[NodeId]) -> Vec<Value> {
        ids.iter().map(|&id| self.value(w, id)).collect()
    }

    fn write_node(&mut self, w: &mut Writer, node: &'a Node) -> Written {
        let graph = self.graph;
        match &node.op {
            Op::Outcome(outcome) => return Ok(self.outcomes[outcome.0].clone()),
            Op::Split(split) => return self.split(w, split, &node.inputs),
            Op::Recurrent(layer) => {
                let product = &graph[node.inputs[0]];
                if product.op != Op::MatMul(MatMul { transposed: [false, true] }) {
                    return Err("its input is constant");
                }
                let operands = self.operands(w, &[&product.inputs, &node.inputs[1..]].concat());
                return recurrent::write(w, layer, &operands);
            }
            Op::Binary(Binary::Add) => {
                if let Some(dense) = self.dense(w, node.inputs[0], node.inputs[1]) {
                    return Ok(dense);
                }
            }
            _ => {}
        }
        let operands = self.operands(w, &node.inputs);
        operators::write(w, &node.op, &operands)
    }

    /// One Gemm for a quantised dense layer and its bias. Only those are known to read a matrix, as a
    /// Gemm must at this opset.
    fn dense(&mut self, w: &mut Writer, product: NodeId, bias: NodeId) -> Option<Value> {
        let node = &self.graph[product];
        let Op::MatMul(MatMul { transposed: [a, true] }) = node.op else { return None };
        let ids = [node.inputs[0], node.inputs[1], bias];
        if !ids.iter().all(|&id| matches!(self.graph[id].op, Op::Dequantize(_))) {
            return None;
        }
        let operands = self.operands(w, &ids);
        w.label = node.label().to_owned();
        Some(w.op("Gemm", &Vec::from_iter(&operands), [int("transA", a), int("transB", true)]))
    }

    fn product(&mut self, w: &mut Writer, node: &Node) -> Value {
        let mut operands = self.operands(w, &node.inputs);
        let user = mem::replace(&mut w.label, node.label().to_owned());
        let Op::MatMul(MatMul { transposed }) = node.op else {
            unreachable!("others are not put off")
        };
        for (operand, _) in operands.iter_mut().zip(transposed).filter(|(_, is)| *is) {
            *operand = layers::transposed(w, operand);
        }
        let result = w.op("MatMul", &Vec::from_iter(&operands), []);
        w.label = user;
        result
    }

    fn split(&mut self, w: &mut Writer, split: &Split, ids: &'a [NodeId]) -> Written {
        let &Split { axis, index, parts } = split;
        if parts > Graph::MAX_OPERATIONS {
            return Err("it has too many parts");
        }
        let operands = self.operands(w, ids);
        let all = self.splits.entry((ids, axis, parts)).or_insert_with(|| {
            let given: Vec<_> = operands[1..].iter().filter(|sizes| !sizes.is_left_out()).collect();
            let count = given.is_empty().then(|| size("num_outputs", parts));
            let attributes = [int("axis", axis)].into_iter().chain(count);
            w.op_with_outputs("Split", &[&[&operands[0]], &given[..]].concat(), attributes, parts)
        });
        Ok(all[index].clone())
    }
}

fn write_if(
    w: &mut Writer,
    branches: &[Graph; 2],
    operands: &[Value],
) -> Result<Vec<Value>, ExportError> {
    let (label, outer) = (w.label.clone(), mem::take(&mut w.nodes));
    let count = branches.iter().map(|branch| branch.outputs().len()).min().unwrap_or(0);
    let (mut attributes, mut results) = (Vec::new(), Vec::new());
    for (name, branch) in ["then_branch", "else_branch"].into_iter().zip(branches) {
        results = write(w, branch, &operands[1..])?;
        w.label.clone_from(&label);
        attributes.push(attribute::graph(name, inner_graph(w, name, &results[..count])));
    }
    w.nodes = outer;
    let outcomes = w.op_with_outputs("If", &[&operands[0]], attributes, count);
    Ok(outcomes.into_iter().zip(results).map(|(own, result)| own.of_type(result.dtype)).collect())
}

/// Makes a graph of the nodes so far. It has to compute each of its outputs itself.
fn inner_graph(w: &mut Writer, name: &str, results: &[Value]) -> proto::Graph {
    let copies = results.iter().map(|result| w.op("Identity", &[result], []));
    let outputs = copies.map(|copy| proto::ValueInfo { name: copy.name, ty: None }).collect();
    let nodes = mem::take(&mut w.nodes);
    proto::Graph { nodes, name: name.into(), outputs, ..proto::Graph::default() }
}

fn write_loop(w: &mut Writer, op: &Loop, operands: &[Value]) -> Result<Vec<Value>, ExportError> {
    let (label, outer) = (w.label.clone(), mem::take(&mut w.nodes));
    let (fed, captured) = operands.split_at(2 + op.carried);
    let parameters = Vec::from_iter(fed.iter().map(|first| w.parameter(first.dtype)));
    let results = write(w, &op.body, &[&parameters, captured].concat())?;
    w.label = label;
    let mut body = inner_graph(w, "body", &results);
    body.inputs
        .extend(parameters.into_iter().map(|own| proto::ValueInfo { name: own.name, ty: None }));
    // Other engines want to know that the counter and the condition have no axes.
    for (input, dtype) in body.inputs.iter_mut().zip([DType::I64, DType::Bool]) {
        input.ty = Some(tensor_type(dtype, Some(&[])));
    }
    // A loop that never runs has only these types to go by.
    for (output, stack) in body.outputs[1 + op.carried..].iter_mut().zip(&op.stacks) {
        output.ty = stack.declared.as_ref().map(|Type { dtype, shape }| {
            let is_known = !shape.is_empty() && !shape.contains(&0);
            let dims = Vec::from_iter(shape.iter().copied().map(Dim::Fixed));
            tensor_type(*dtype, is_known.then_some(&dims))
        });
    }
    w.nodes = outer;
    let attributes = [attribute::graph("body", body)];
    let outcomes = w.op_with_outputs("Loop", &Vec::from_iter(fed), attributes, results.len() - 1);
    let typed =
        outcomes.into_iter().zip(&results[1..]).map(|(own, result)| own.of_type(result.dtype));
    let mut outcomes = Vec::from_iter(typed);
    for (own, stack) in outcomes[op.carried..].iter_mut().zip(&op.stacks) {
        if stack.reverse {
            let [start, end, axis] = [-1, i64::MIN, 0].map(|bound| w.integers(&[bound]));
            *own = w.op("Slice", &[own, &start, &end, &axis, &start], []);
        }
        if stack.axis != 0 {
            *own = move_first_axis(w, own, stack.axis);
        }
    }
    Ok(outcomes)
}

/// Makes the first axis of `x` the one numbered `axis`, without knowing how many there are.
fn move_first_axis(w: &mut Writer, x: &Value, axis: i64) -> Value {
    let cut = after(axis);
    let [first, passed, rest] = [[0, 1], [1, cut], [cut, i64::MAX]].map(|[start, end]| {
        w.op("Shape", &[x], [int("start", start), int("end", end)]).of_type(DType::I64)
    });
    let [outer, inner] = [&passed, &rest].map(|sizes| w.op("ReduceProd", &[sizes], []));
    let [merged, wanted] = [[&first, &outer, &inner], [&passed, &first, &rest]]
        .map(|sizes| w.op("Concat", &sizes, [int("axis", 0)]));
    let rows = w.op("Reshape", &[x, &merged], [int("allowzero", true)]);
    let moved = w.op("Transpose", &[&rows], attribute::ints("perm", vec![1, 0, 2]));
    w.op("Reshape", &[&moved, &wanted], [int("allowzero", true)])
}
