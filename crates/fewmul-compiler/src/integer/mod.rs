//! Finds the integer layers of a quantised model.
//!
//! A QDQ file writes each as a float operator between dequantisation and quantisation. [`recognise`] starts
//! at each quantisation and moves it up the graph: a clamp becomes its bounds, and it passes through
//! operators that only select or move values, until it meets the arithmetic that it belongs to.

mod params;
mod weights;

use std::{collections::HashMap, sync::Arc};

use fewmul_ir::{
    Budget, DType, Graph, GraphError, Node, NodeId, Op, Rewriter, Type, TypedGraph,
    ops::{Activation, Arithmetic, Axis, Binary, Integer, IntegerAvgPool, OutputStage, Statistic},
};

use self::params::QuantParams;
use crate::inference::infer_changed;

/// The most taps of a pooling window, beyond which its accumulator could overflow.
pub const MOST_POOL_TAPS: usize = 1 << 17;

/// The most nodes that a quantisation moves up through.
const MOST_DEPTH: usize = 64;

/// Why nodes stay in float, by their [results' names](Graph::result_name).
pub type Reasons = HashMap<String, String>;

/// A graph in which quantised operators are [`Integer`] ones.
pub struct Recognised {
    /// It has the inputs and the outputs of the original.
    pub graph: TypedGraph,
    /// Why the other operators stay in float.
    pub reasons: Reasons,
    /// For the name of each new node's result, that of the operator that it stands for.
    pub origins: HashMap<String, String>,
}

/// Whether a graph converts between floats and integers at all, in its branches or outside them.
pub fn is_quantised(graph: &Graph) -> bool {
    let converts = |node: &Node| matches!(node.op, Op::Quantize(_) | Op::Dequantize(_));
    graph.nodes_with_branches().into_iter().any(converts)
}

/// Replaces every quantised operator that has an integer form, except the nodes in `reasons`.
pub fn recognise(
    graph: &TypedGraph,
    reasons: Reasons,
    budget: Budget,
) -> Result<Recognised, GraphError> {
    let (new, lifted, origins) = (Rewriter::new(graph), HashMap::new(), HashMap::new());
    let mut lifter = Lifter { old: graph, new, lifted, reasons, origins };
    for (id, node) in graph.nodes() {
        let lifted = match (&node.op, QuantParams::of(graph, id)) {
            (Op::Quantize(_), Some(params)) => lifter.lift(node.inputs[0], params, &[id], 0),
            _ => None,
        };
        match lifted {
            Some(integers) => lifter.new.redirect(id, integers),
            None => _ = lifter.new.copy(id),
        }
    }
    let Lifter { new, reasons, origins, .. } = lifter;
    Ok(Recognised { graph: infer_changed(graph, &new.finish().prune(), budget)?, reasons, origins })
}

/// A node's new operator and operands, or why it has none.
type Translation = Result<(Op, Vec<NodeId>), String>;

/// Moves quantisations up the graph `old`, and builds `new` as it goes.
struct Lifter<'a> {
    old: &'a TypedGraph,
    new: Rewriter<'a>,
    /// What [`Self::lift`] has found, by the node, the scale's bits, the output stage and unsignedness.
    lifted: HashMap<(NodeId, u32, OutputStage, bool), Option<NodeId>>,
    reasons: Reasons,
    origins: HashMap<String, String>,
}

impl Lifter<'_> {
    /// A new node that gives the float `id`, quantised by `params`. It stands for the nodes in `after` too.
    fn lift(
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
                match self.translate(id, params, depth) {
                    Ok((op, inputs)) => Some(self.add(id, op, inputs, &covered)),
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
    fn add(&mut self, origin: NodeId, op: Op, inputs: Vec<NodeId>, covered: &[NodeId]) -> NodeId {
        let names = self.old.names_of(covered.iter().copied());
        // The float node may stay beside it, and may be quantised in several ways.
        let own = self.old.result_name(origin);
        let place = self.new.push_intermediate(&format!("{own}:int"), Node { names, op, inputs });
        self.origins.insert(self.new.result_name(place).to_owned(), own.to_owned());
        place
    }

    /// The matrix product that `id` adds a constant to, if it does.
    fn biased_product(&self, id: NodeId) -> Option<NodeId> {
        let (old, inputs) = (self.old, &self.old[id].inputs);
        let is_product = |&side: &usize| {
            matches!(old[inputs[side]].op, Op::MatMul(_))
                && old.constant(inputs[1 - side]).is_some()
                && old.shape(inputs[side]) == old.shape(id)
        };
        (old[id].op == Op::Binary(Binary::Add)).then(|| (0..2).find(is_product))?.map(|i| inputs[i])
    }

    /// The integers that the float `id` is made from, and their quantisation parameters.
    fn source(&mut self, id: NodeId, depth: usize) -> Result<(NodeId, QuantParams), String> {
        let old = self.old;
        let passes = |&id: &NodeId| match &old[id].op {
            Op::Reshape(_) => Some(old[id].inputs[0]),
            Op::Pool(pool) if pool.statistic == Statistic::Max => Some(old[id].inputs[0]),
            _ => None,
        };
        let first = std::iter::successors(Some(id), passes).take(MOST_DEPTH).last();
        let params = first.and_then(|first| QuantParams::of(old, first));
        params
            .and_then(|params| Some((self.lift(id, params, &[], depth + 1)?, params)))
            .ok_or_else(|| "an operand is not quantised to 8 bits with one scale".to_owned())
    }

    /// The integer operator that gives the float `id`, quantised by `params`.
    fn translate(&mut self, id: NodeId, params: QuantParams, depth: usize) -> Translation {
        let (old, node) = (self.old, &self.old[id]);
        let ty = Type { dtype: params.dtype, shape: old.shape(id).to_vec() };
        let integer =
            |arithmetic| Op::from(Integer { arithmetic, output_stage: params.output_stage, ty });
        let product = self.biased_product(id);
        match &node.op {
            Op::Concat(_) | Op::Reshape(_) => self.commute(id, params, depth),
            Op::Pool(pool) if pool.statistic == Statistic::Max => {
                self.full_windows(id)?;
                self.commute(id, params, depth)
            }
            Op::Pool(_) | Op::Reduce(_) => {
                let (axes, count_padding) = self.averaged_windows(id)?;
                let (x, own) = self.source(node.inputs[0], depth)?;
                let zero = own.output_stage.zero;
                let ratio = f64::from(own.scale) / f64::from(params.scale);
                let mean = IntegerAvgPool { axes, count_padding, zero, ratio };
                Ok((integer(Arithmetic::Mean(mean)), vec![x]))
            }
            Op::Dequantize(_) => {
                let own =
                    QuantParams::of(old, id).ok_or("it has no single scale, or not 8 bits")?;
                let x = self.new.new_id(node.inputs[0]);
                Ok((integer(Arithmetic::Sum(vec![own.addend(params)?])), vec![x]))
            }
            Op::Binary(Binary::Add) if product.is_none() => {
                if node.inputs.iter().any(|&input| old.shape(input) != old.shape(id)) {
                    return Err("its operands have different shapes".to_owned());
                }
                let (a, of_a) = self.source(node.inputs[0], depth)?;
                let (b, of_b) = self.source(node.inputs[1], depth)?;
                let addends = vec![of_a.addend(params)?, of_b.addend(params)?];
                Ok((integer(Arithmetic::Sum(addends)), vec![a, b]))
            }
            Op::Conv(_) | Op::ConvTranspose(_) | Op::MatMul(_) | Op::Binary(Binary::Add) => {
                let layer = product.unwrap_or(id);
                let bias = match product {
                    Some(_) => node.inputs.iter().find(|&&input| input != layer),
                    None => node.inputs.get(2),
                };
                let (x, own) = self.source(old[layer].inputs[0], depth)?;
                let layer = weights::integer_conv(old, layer, bias.copied(), own, params.scale)?;
                Ok((integer(Arithmetic::Filter(Arc::new(layer))), vec![x]))
            }
            op => Err(format!("there is no integer form of {}", op.name())),
        }
    }

    /// The same operator, with its data quantised by `params`: each operand of a Concat, or else the first.
    fn commute(&mut self, id: NodeId, params: QuantParams, depth: usize) -> Translation {
        let node = &self.old[id];
        let count = if let Op::Concat(_) = node.op { node.inputs.len() } else { 1 };
        let operand = |(i, &input): (usize, &NodeId)| match i < count {
            true => self.lift(input, params, &[], depth + 1),
            false => Some(self.new.new_id(input)),
        };
        let inputs: Option<_> = node.inputs.iter().enumerate().map(operand).collect();
        Ok((node.op.clone(), inputs.ok_or("an operand is computed in float")?))
    }

    /// The axes of a pooling, unless some window has no value.
    fn full_windows(&self, id: NodeId) -> Result<Vec<Axis>, String> {
        let Op::Pool(pool) = &self.old[id].op else { unreachable!("it is a pooling") };
        let axes = self.old.with_operands(&self.old[id], |inputs| pool.axes(inputs));
        let full = axes.ok().filter(|axes| !axes.iter().any(Axis::has_empty_window));
        full.ok_or_else(|| "a window lies wholly in the padding".to_owned())
    }

    /// The windows of a mean, and whether their padding counts.
    fn averaged_windows(&self, id: NodeId) -> Result<(Vec<Axis>, bool), String> {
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
            ..=MOST_POOL_TAPS => Ok((axes, count_padding)),
            taps => Err(format!("a window of {taps} values is too large")),
        }
    }
}
