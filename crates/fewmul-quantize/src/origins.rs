//! Finds the channel and the joined part that each element of a tensor comes from.
//!
//! After a Transpose or a Reshape, no axis of an output need be the channels. So each layer's result
//! gets a tensor of labels, and the operators that only move values are run on the labels.

use std::{
    collections::HashMap,
    hash::{DefaultHasher, Hash, Hasher},
};

use fewmul_ir::{
    Graph, Node, NodeId, Op, Tensor, index,
    ops::{Activation, Binary, Expand, Pool, Shape, Softmax, Statistic},
    reference,
};

use crate::{Runner, probe};

/// The elements that one node has computed, and that have been joined and scaled alike since.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Part {
    pub source: NodeId,
    /// A hash of the places that it took in joins, and of the sizes of its constant factors.
    route: u64,
    /// Whether it has just been through a Sigmoid or a Softmax.
    pub is_probability: bool,
}

/// One channel of a part.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Origin {
    pub part: Part,
    channel: usize,
}

impl Origin {
    fn via(self, turn: impl Hash) -> Self {
        let mut hasher = DefaultHasher::new();
        (self.part.route, turn).hash(&mut hasher);
        Self { part: Part { route: hasher.finish(), ..self.part }, ..self }
    }

    fn with_probability(self, is_probability: bool) -> Self {
        Self { part: Part { is_probability, ..self.part }, ..self }
    }
}

/// Runs a graph, and labels the elements of some of its tensors.
pub struct Tracer<'a, R: Runner> {
    graph: &'a Graph,
    probe: probe::Probe<R>,
    /// The nodes that get labels, in order, each with the probed node that gives its shape.
    traced: Vec<(NodeId, NodeId)>,
    /// The origin that each label stands for. Labels are floats, since pooling takes no integers.
    origins: Vec<Origin>,
    labels: HashMap<Origin, f32>,
}

/// The operands whose labels pass to a node's result.
fn carriers<'a>(graph: &Graph, node: &'a Node) -> &'a [NodeId] {
    match node.op {
        Op::Concat(_) => &node.inputs,
        Op::Where(_) => &node.inputs[1..],
        Op::Binary(_) if graph.constant(node.inputs[0]).is_some() => &node.inputs[1..],
        Op::Binary(_) if graph.constant(node.inputs[1]).is_none() => &node.inputs,
        Op::Binary(_) | Op::Activation(_) | Op::Softmax(_) | Op::Cast(_) | Op::Dropout(_) => {
            &node.inputs[..1]
        }
        _ if is_movement(&node.op) => &node.inputs[..1],
        _ => &[],
    }
}

/// Whether each element of the result is one of the first operand, or comes from a few neighbours.
fn is_movement(op: &Op) -> bool {
    use Op::{Expand, Gather, Pad, Pick, Pool, Reshape, Shuffle, Slice, Split, Transpose};
    matches!(op, Expand(_) | Gather(_) | Pad(_) | Pick(_) | Pool(_) | Reshape(_))
        || matches!(op, Shuffle(_) | Slice(_) | Split(_) | Transpose(_))
}

fn gives_probabilities(op: &Op) -> bool {
    matches!(op, Op::Activation(Activation::Sigmoid) | Op::Softmax(Softmax { log: false, .. }))
}

fn broadcast(tensor: &Tensor, shape: &[usize]) -> Option<Tensor> {
    if tensor.shape() == shape {
        return Some(tensor.clone());
    }
    let sizes = Tensor::vector(shape.iter().map(|&size| size as i64).collect());
    let node = Node { names: Vec::new(), op: Expand.into(), inputs: Vec::new() };
    reference::evaluate(&node, &[tensor.view(), sizes.view()]).ok()
}

impl<'a, R: Runner> Tracer<'a, R> {
    pub fn new(runner: &R, graph: &'a Graph, targets: &[NodeId]) -> Result<Self, R::Error> {
        let is_traced =
            graph.upstream(targets.iter().copied(), |node| carriers(graph, node).to_vec());
        let (mut probed, mut watched, mut traced) = (graph.clone(), targets.to_vec(), Vec::new());
        for (id, node) in graph.nodes().rev().filter(|(id, _)| is_traced[id.index()]) {
            let shape = probed.add(node.label(), Shape { start: 0, end: i64::MAX }, &[id]);
            watched.push(shape);
            if is_movement(&node.op) {
                watched.extend(&node.inputs[1..]);
            }
            traced.push((id, shape));
        }
        traced.reverse();
        let probe = probe::Probe::new(runner, &probed, watched)?;
        Ok(Self { graph, probe, traced, origins: Vec::new(), labels: HashMap::new() })
    }

    /// The values and the labels of one run. Both include the targets.
    pub fn run(
        &mut self,
        runner: &R,
        inputs: &[Tensor],
    ) -> Result<(probe::Values, HashMap<NodeId, Tensor>), R::Error> {
        let values = self.probe.run(runner, &Vec::from_iter(inputs.iter().map(Tensor::view)))?;
        let mut labels = HashMap::new();
        for (id, shape) in self.traced.clone() {
            let shape: Vec<_> = values.inner[&shape].view().floats().map(|n| n as usize).collect();
            let carried = self.carried(id, &shape, &values, &labels);
            let own = carried.filter(|own| own.shape() == shape);
            labels.insert(id, own.unwrap_or_else(|| self.fresh(id, &shape)));
        }
        Ok((values, labels))
    }

    pub fn origin(&self, label: f32) -> Origin {
        self.origins[label as usize]
    }

    fn label(&mut self, origin: Origin) -> f32 {
        /// Floats count exactly up to here. Any further origins share the first label.
        const MOST: usize = 1 << f32::MANTISSA_DIGITS;
        if self.origins.len() == MOST {
            return self.labels.get(&origin).copied().unwrap_or(0.0);
        }
        *self.labels.entry(origin).or_insert_with(|| {
            self.origins.push(origin);
            (self.origins.len() - 1) as f32
        })
    }

    /// New labels for a node that computes its values: one for each channel, if it has channels.
    fn fresh(&mut self, id: NodeId, shape: &[usize]) -> Tensor {
        let (graph, node) = (self.graph, &self.graph[id]);
        let axis = match node.op {
            Op::MatMul(_) => shape.len().checked_sub(1),
            Op::Reduce(_) | Op::Constant(_) if shape.len() < 4 => None,
            _ => (shape.len() > 1).then_some(1),
        };
        let is_probability = matches!(node.op, Op::Resize(_) | Op::Reduce(_))
            && gives_probabilities(&graph[node.inputs[0]].op);
        let part = Part { source: id, route: 0, is_probability };
        let [outer, channels, inner] = index::around(shape, axis.map_or(0..0, |at| at..at + 1));
        let mut labels = Vec::new();
        for channel in 0..if outer * inner == 0 { 0 } else { channels } {
            labels.extend(std::iter::repeat_n(self.label(Origin { part, channel }), inner));
        }
        Tensor::new(shape, labels.repeat(outer)).expect("there is a label for each element")
    }

    /// Changes each label's origin, given a key that goes with its element.
    fn relabel<K: Copy + PartialEq>(
        &mut self,
        labels: &Tensor,
        keys: impl Iterator<Item = K>,
        change: impl Fn(Origin, K) -> Origin,
    ) -> Option<Tensor> {
        // Neighbours mostly agree, which saves the look-up.
        let mut last = None;
        let changed = |(&old, key): (&f32, K)| match last {
            Some((same, new)) if same == (old, key) => new,
            _ => last.insert(((old, key), self.label(change(self.origin(old), key)))).1,
        };
        let changed = labels.values::<f32>().ok()?.iter().zip(keys).map(changed).collect();
        Tensor::new(labels.shape(), changed).ok()
    }

    /// The labels that a node gets from its operands, unless it computes new values.
    fn carried(
        &mut self,
        id: NodeId,
        shape: &[usize],
        values: &probe::Values,
        labels: &HashMap<NodeId, Tensor>,
    ) -> Option<Tensor> {
        use std::iter::repeat;
        let (graph, node) = (self.graph, &self.graph[id]);
        let carried: Vec<_> = carriers(graph, node).iter().map(|id| &labels[id]).collect();
        let evaluate =
            |node: &Node, operands: &[Tensor]| reference::evaluate_tensors(node, operands).ok();
        let mut joined = || {
            let join = |(at, own)| self.relabel(own, repeat(at), |old, at| old.via((id, at)));
            carried.iter().copied().enumerate().map(join).collect::<Option<Vec<_>>>()
        };
        let constant = node.inputs.iter().find_map(|&id| graph.constant(id));
        let unbroadcast = carried.iter().copied().find(|own| own.shape() == shape);
        match &node.op {
            Op::Concat(_) => evaluate(node, &joined()?),
            Op::Where(_) if graph.constant(node.inputs[0]).is_some() => {
                evaluate(node, &[vec![constant?.clone()], joined()?].concat())
            }
            Op::Reshape(_) => carried[0].reshape(shape).ok(),
            // Any label of a window will do, but a mean of labels is none.
            Op::Pool(pool) => {
                let op = Pool { statistic: Statistic::Max, ..pool.clone() }.into();
                evaluate(&node.as_leaf(op), &[carried[0].clone()])
            }
            op if is_movement(op) => {
                let others = node.inputs[1..].iter().map(|id| values.inner[id].clone());
                let mut operands: Vec<_> = [carried[0].clone()].into_iter().chain(others).collect();
                if let Op::Pad(_) = op {
                    let fill = self.fresh(id, &[]);
                    operands.splice(2..operands.len().min(3), [fill]);
                }
                evaluate(node, &operands)
            }
            Op::Binary(Binary::Mul | Binary::Div) if constant.is_some() => {
                let factors = broadcast(constant?, shape)?;
                let sizes = factors.view().floats().map(|factor| factor.abs().log(4.0) as i32);
                let scaled = |old: Origin, size: i32| old.via(size).with_probability(false);
                self.relabel(&broadcast(carried[0], shape)?, sizes, scaled)
            }
            // A product of probabilities is one too, as of a box's confidence and its class's.
            Op::Binary(Binary::Mul) => {
                let mut all = carried.iter().flat_map(|own| own.view().floats());
                let are_probabilities = all.all(|at| self.origin(at as f32).part.is_probability);
                self.relabel(unbroadcast?, repeat(are_probabilities), Origin::with_probability)
            }
            Op::Cast(_) | Op::Dropout(_) => unbroadcast.cloned(),
            op => {
                let flags = repeat(gives_probabilities(op));
                self.relabel(unbroadcast?, flags, Origin::with_probability)
            }
        }
    }
}
