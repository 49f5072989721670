//! Moves each quantisation up the graph, until it meets the arithmetic that it belongs to.

use std::collections::HashMap;

use fewmul_ir::{
    DType, Graph, Node, NodeId, Op, Rewriter, TypedGraph,
    ops::{Activation, Axis, Binary, OutputStage, Statistic, Table},
};

use super::{Reasons, params::QuantParams};

/// The most nodes that a quantisation moves up through.
const MOST_DEPTH: usize = 64;

/// The node that computes a quantised result, or why there is none. Its names are those of the earlier nodes
/// that it takes in.
pub(super) type Translation = Result<Node, String>;

/// A translation that takes in no earlier nodes.
pub(super) fn translated(op: impl Into<Op>, inputs: Vec<NodeId>) -> Translation {
    Ok(Node { names: Vec::new(), op: op.into(), inputs })
}

/// The integer operators of a device.
#[derive(Clone, Copy)]
pub(super) struct Dialect {
    /// Gives the operator for a float node whose result is quantised so. The number is the depth so far.
    pub translate: fn(&mut Lifter, NodeId, QuantParams, usize) -> Translation,
    /// Whether all of an operator's results are values of its first operand, and it runs on integers too.
    pub keeps_values: fn(&Op) -> bool,
    /// The entries of an operator that is only a table.
    pub table: fn(&Op) -> Option<&Table>,
    /// The types that its operators read.
    pub dtypes: &'static [DType],
}

/// Moves quantisations up the graph `old`, and builds `new` as it goes.
pub(super) struct Lifter<'a> {
    pub old: &'a TypedGraph,
    pub new: Rewriter<'a>,
    pub dialect: Dialect,
    /// What [`Self::lift`] has found, by the node, the scale's bits, the output stage and unsignedness.
    lifted: HashMap<(NodeId, u32, OutputStage, bool), Option<NodeId>>,
    /// Why nodes stay in float. A node that has a reason is not tried again, at any scale.
    pub reasons: Reasons,
    origins: HashMap<String, String>,
}

impl<'a> Lifter<'a> {
    /// The nodes in `reasons` stay as they are.
    pub fn new(old: &'a TypedGraph, dialect: Dialect, reasons: Reasons) -> Self {
        let (lifted, origins) = Default::default();
        Self { old, new: Rewriter::new(old), dialect, lifted, reasons, origins }
    }

    /// Visits the node `id`. A Quantize gives way to the integer node that computes it, if there is one.
    pub fn visit(&mut self, id: NodeId) {
        let node = &self.old[id];
        let lifted = match (&node.op, QuantParams::of(self.old, id)) {
            (Op::Quantize(_), Some(params)) => self.lift(node.inputs[0], params, &[id], 0),
            _ => None,
        };
        match lifted {
            Some(integers) => self.new.redirect(id, integers),
            None => _ = self.new.copy(id),
        }
    }

    /// The pruned new graph, the reasons, and the [origins](super::Recognised::origins).
    pub fn finish(self) -> (Graph, Reasons, HashMap<String, String>) {
        (self.new.finish().prune(), self.reasons, self.origins)
    }

    /// A new node that gives the float `id`, quantised by `params`. It stands for the nodes in `after` too.
    pub fn lift(
        &mut self,
        id: NodeId,
        params: QuantParams,
        after: &[NodeId],
        depth: usize,
    ) -> Option<NodeId> {
        let (old, node, name) = (self.old, &self.old[id], self.old.result_name(id));
        let key = (id, params.scale.to_bits(), params.output_stage, params.dtype == DType::U8);
        if depth > MOST_DEPTH || self.reasons.contains_key(name) {
            return None;
        }
        if let Some(&known) = self.lifted.get(&key) {
            return known;
        }
        let covered = [&[id], after].concat();
        let place = match node.op {
            Op::Activation(Activation::Clamp { low, high }) => {
                self.lift(node.inputs[0], params.clamped([low, high]), &covered, depth + 1)
            }
            Op::Dequantize(_) if QuantParams::of(old, id) == Some(params) => {
                Some(self.new.new_id(node.inputs[0]))
            }
            _ => {
                let covered = Vec::from_iter(self.biased_product(id).into_iter().chain(covered));
                match (self.dialect.translate)(self, id, params, depth) {
                    Ok(node) => Some(self.add(id, node, &covered)),
                    Err(reason) => {
                        for &id in covered.iter().filter(|id| !after.contains(id)) {
                            self.reasons.insert(old.result_name(id).to_owned(), reason.clone());
                        }
                        None
                    }
                }
            }
        };
        *self.lifted.entry(key).or_insert(place)
    }

    /// Appends an integer node for the float `origin`. It stands for the nodes in `covered`.
    fn add(&mut self, origin: NodeId, mut node: Node, covered: &[NodeId]) -> NodeId {
        node.names.extend(self.old.names_of(covered.iter().copied()));
        node.names.dedup();
        // The float node may stay beside it, and may be quantised in several ways.
        let own = self.old.result_name(origin);
        let place = self.new.push_intermediate(&format!("{own}:int"), node);
        self.origins.insert(self.new.result_name(place).to_owned(), own.to_owned());
        place
    }

    /// The matrix product that `id` adds a constant to, if it does.
    pub fn biased_product(&self, id: NodeId) -> Option<NodeId> {
        let (old, inputs) = (self.old, &self.old[id].inputs);
        let is_product = |&side: &usize| {
            matches!(old[inputs[side]].op, Op::MatMul(_))
                && old.constant(inputs[1 - side]).is_some()
                && old.shape(inputs[side]) == old.shape(id)
        };
        (old[id].op == Op::Binary(Binary::Add)).then(|| (0..2).find(is_product))?.map(|i| inputs[i])
    }

    /// The layer that `id` is or adds a bias to, and its bias.
    pub fn layer_and_bias(&self, id: NodeId) -> (NodeId, Option<NodeId>) {
        let mut inputs = self.old[id].inputs.iter().copied();
        match self.biased_product(id) {
            Some(product) => (product, inputs.find(|&input| input != product)),
            None => (id, inputs.nth(2)),
        }
    }

    /// The integers that the float `id` is made from, and their quantisation parameters.
    pub fn source(&mut self, id: NodeId, depth: usize) -> Result<(NodeId, QuantParams), String> {
        let old = self.old;
        let passes =
            |&id: &NodeId| (self.dialect.keeps_values)(&old[id].op).then(|| old[id].inputs[0]);
        let first = std::iter::successors(Some(id), passes).take(MOST_DEPTH).last();
        let params = first.and_then(|first| QuantParams::of(old, first));
        params
            .and_then(|params| Some((self.lift(id, params, &[], depth + 1)?, params)))
            .ok_or_else(|| "an operand is not quantised to 8 bits with one scale".to_owned())
    }

    /// The same operator, with its data quantised by `params`: each operand of a Concat, or else the first.
    pub fn commute(&mut self, id: NodeId, params: QuantParams, depth: usize) -> Translation {
        let node = &self.old[id];
        let count = if let Op::Concat(_) = node.op { node.inputs.len() } else { 1 };
        let operand = |(i, &input): (usize, &NodeId)| match i < count {
            true => self.lift(input, params, &[], depth + 1),
            false => Some(self.new.new_id(input)),
        };
        let inputs: Option<_> = node.inputs.iter().enumerate().map(operand).collect();
        translated(node.op.clone(), inputs.ok_or("an operand is computed in float")?)
    }

    /// The axes of a pooling, unless some window has no value.
    pub fn full_windows(&self, id: NodeId) -> Result<Vec<Axis>, String> {
        let Op::Pool(pool) = &self.old[id].op else { unreachable!("it is a pooling") };
        let axes = self.old.with_operands(&self.old[id], |inputs| pool.axes(inputs));
        let full = axes.ok().filter(|axes| !axes.iter().any(Axis::has_empty_window));
        full.ok_or_else(|| "a window lies wholly in the padding".to_owned())
    }

    /// The windows of a mean, if they have at most `most_taps`, and whether their padding counts.
    pub fn averaged_windows(
        &self,
        id: NodeId,
        most_taps: usize,
    ) -> Result<(Vec<Axis>, bool), String> {
        let (node, sizes) = (&self.old[id], self.old.shape(self.old[id].inputs[0]));
        let (axes, count_padding) = match &node.op {
            Op::Pool(pool) if pool.statistic == Statistic::Mean => {
                (self.full_windows(id)?, pool.count_padding)
            }
            Op::Reduce(reduce) if reduce.statistic == Statistic::Mean && sizes.len() > 2 => {
                if !self.old.with_operands(node, |inputs| reduce.is_global(inputs)) {
                    return Err("it is not a mean over the whole map".to_owned());
                }
                let whole = |&size: &usize| Axis { size, kernel: size, ..Axis::UNIT };
                (sizes[2..].iter().map(whole).collect(), false)
            }
            op => return Err(format!("there is no integer form of {}", op.name())),
        };
        match axes.iter().map(|axis| axis.kernel).product::<usize>() {
            _ if axes.len() > 3 => Err("it is a mean over more than three axes".to_owned()),
            taps if taps > most_taps => Err(format!("a window of {taps} values is too large")),
            _ => Ok((axes, count_padding)),
        }
    }
}
