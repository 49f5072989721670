//! Tells what an output's values stand for, from the operators that make them.
//!
//! The values themselves cannot tell: a quantised softmax does not sum to 1, nor do sigmoids, and
//! logits may happen to.

use fewmul_compiler::Failure;
use fewmul_ir::{
    DType, Graph, If, Node, NodeId, Op, Outcome,
    ops::{Activation, Binary, Cast, Pool, Reduce, Statistic},
};

use crate::{Error, Session};

/// What a tensor measures.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Quantity {
    /// The graph does not say, as where an input passes through.
    Unknown,
    /// A layer's result, which nothing has normalised.
    Logit,
    /// From 0 to 1: a softmax, a sigmoid, a truth value, or what is clipped to a picture's range.
    Probability,
    /// The logarithm of a probability.
    LogProbability,
    /// An exponential, as within a sigmoid that is spelled out.
    Exponential,
    /// The index of a class.
    Class,
}

/// Each of a tensor's values is `gain * quantity + offset`, as after quantisation or in percent.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Meaning {
    /// What is measured.
    pub quantity: Quantity,
    gain: f64,
    offset: f64,
}

impl Meaning {
    const UNKNOWN: Self = Self::of(Quantity::Unknown);

    const fn of(quantity: Quantity) -> Self {
        Self { quantity, gain: 1.0, offset: 0.0 }
    }

    /// The quantity that `value` stands for.
    pub fn decode(self, value: f64) -> f64 {
        if self.is_probability() { value } else { (value - self.offset) / self.gain }
    }

    /// Whether the values are in a unit other than the quantity's own.
    pub fn is_recoded(self) -> bool {
        self != Self::of(self.quantity)
    }

    /// Whether the values are probabilities as they stand. Those of `p / 2` are too.
    pub fn is_probability(self) -> bool {
        // Scales are stored in fp32, so a round trip through integers is not exact.
        let is_within = |end: f64| (-1e-4..=1.0 + 1e-4).contains(&end);
        self.quantity == Quantity::Probability
            && is_within(self.offset)
            && is_within(self.offset + self.gain)
    }

    /// The meaning of `gain * self + offset`, where that only changes the unit.
    fn recoded(self, gain: f64, offset: f64) -> Self {
        let (gain, offset) = (gain * self.gain, gain * self.offset + offset);
        match self.quantity {
            _ if !gain.is_normal() => Self::UNKNOWN,
            // 1 - p is a probability too, and the higher value stays the likelier.
            Quantity::Probability if gain < 0.0 => {
                Self { gain: -gain, offset: offset + gain, ..self }
            }
            _ => Self { gain, offset, ..self },
        }
    }

    /// The meaning of `gain * self + offset` as the model's own arithmetic. A temperature or a bias
    /// makes new logits, where a factor on a probability is a unit.
    fn scaled(self, gain: f64, offset: f64) -> Self {
        match self.quantity {
            Quantity::Probability | Quantity::Exponential => self.recoded(gain, offset),
            Quantity::LogProbability => Self::of(Quantity::Logit),
            other => Self::of(other),
        }
    }

    /// The meaning of a tensor that has values of both.
    fn or(self, other: Self) -> Self {
        match self.is_probability() && other.is_probability() {
            true => Self::of(Quantity::Probability),
            false if self == other => self,
            false => Self::UNKNOWN,
        }
    }
}

impl Session {
    /// What each of [`Self::outputs`] stands for.
    #[doc(hidden)]
    pub fn output_meanings(&self) -> Result<Vec<Meaning>, Error> {
        // The rewrites fold constants, and recognise a Clip or a softmax that is spelled out.
        let rewritten = (!self.is_rewritten)
            .then(|| fewmul_compiler::rewrite(&self.model.graph, &mut { self.planner.budget }));
        let rewritten = rewritten.transpose().map_err(Failure::from)?;
        Ok(of_outputs(rewritten.as_ref().unwrap_or(&self.model.graph), &[]))
    }
}

/// `inputs` has the meanings of a branch's inputs. Those of the model's own are unknown.
fn of_outputs(graph: &Graph, inputs: &[Meaning]) -> Vec<Meaning> {
    let mut walk = Walk { graph, meanings: Vec::new(), outcomes: Vec::new() };
    let mut inputs = inputs.iter().copied();
    for (_, node) in graph.nodes() {
        let meaning = match &node.op {
            Op::Input => inputs.next(),
            Op::If(If { branches }) => {
                let operands = Vec::from_iter(node.inputs[1..].iter().map(|&id| walk.of(id)));
                let [first, second] = branches.each_ref().map(|own| of_outputs(own, &operands));
                walk.outcomes = first.into_iter().zip(second).map(|(a, b)| a.or(b)).collect();
                None
            }
            _ => walk.of_node(node),
        };
        walk.meanings.push(meaning.unwrap_or(Meaning::UNKNOWN));
    }
    graph.outputs().iter().map(|output| walk.of(output.node)).collect()
}

/// One pass over a verified graph, in order.
struct Walk<'a> {
    graph: &'a Graph,
    /// The meanings of the nodes so far.
    meanings: Vec<Meaning>,
    /// The meanings of the outputs of the last If, whose Outcome nodes follow it directly.
    outcomes: Vec<Meaning>,
}

impl Walk<'_> {
    fn of(&self, id: NodeId) -> Meaning {
        self.meanings[id.index()]
    }

    /// The value of a constant whose elements are all the same.
    fn uniform(&self, id: NodeId) -> Option<f64> {
        let mut values = self.graph.constant(id)?.view().floats();
        values.next().filter(|&first| values.all(|value| value == first))
    }

    /// Whether it is a constant whose elements all lie from 0 to 1.
    fn has_shares(&self, id: NodeId) -> bool {
        let constant = self.graph.constant(id);
        constant.is_some_and(|own| own.view().floats().all(|x| (0.0..=1.0).contains(&x)))
    }

    fn of_node(&self, node: &Node) -> Option<Meaning> {
        use Quantity::*;
        use Statistic::{Max, Mean, Min};
        let x = self.of(*node.inputs.first()?);
        let mixes_shares = || x.is_probability() && self.has_shares(node.inputs[1]);
        Some(match node.op {
            // As where classes are merged into coarser ones.
            Op::Conv(_) | Op::MatMul(_) if mixes_shares() => Meaning::UNKNOWN,
            Op::Conv(_) | Op::ConvTranspose(_) | Op::MatMul(_) => Meaning::of(Logit),
            Op::BatchNorm(_) | Op::Standardize(_) => Meaning::of(Logit),
            Op::Softmax(softmax) if softmax.log => Meaning::of(LogProbability),
            Op::Softmax(_) => Meaning::of(Probability),
            Op::ArgMax(_) | Op::TopK(_) => Meaning::of(Class),
            Op::Cast(Cast::To(DType::Bool)) => Meaning::of(Probability),
            Op::Activation(function) => after_activation(function, x),
            Op::Binary(operator) => self.of_binary(operator, node.inputs[0], node.inputs[1])?,
            Op::Quantize(_) | Op::Dequantize(_) => self.of_conversion(node)?,
            Op::Concat(_) => node.inputs.iter().map(|&id| self.of(id)).reduce(Meaning::or)?,
            // A constant that masks some of the values leaves the meaning of the others.
            Op::Where(_) => {
                let choices = node.inputs[1..].iter().filter(|&&id| self.uniform(id).is_none());
                choices.map(|&id| self.of(id)).reduce(Meaning::or)?
            }
            Op::Outcome(Outcome(output)) => *self.outcomes.get(output)?,
            // These move, select, round or average the values.
            Op::Cast(_) | Op::Dropout(_) | Op::Expand(_) | Op::Gather(_) | Op::Pick(_) => x,
            Op::Reshape(_) | Op::Shuffle(_) | Op::Slice(_) | Op::Split(_) | Op::Transpose(_) => x,
            Op::GridSample(_) | Op::Pad(_) | Op::Resize(_) => x,
            Op::Pool(Pool { statistic: Max | Min | Mean, .. })
            | Op::Reduce(Reduce { statistic: Max | Min | Mean, .. }) => match x.quantity {
                // A mean of logarithms is no longer normalised.
                LogProbability => Meaning { quantity: Logit, ..x },
                _ => x,
            },
            _ => return (x.quantity == Logit).then_some(Meaning::of(Logit)),
        })
    }

    fn of_conversion(&self, node: &Node) -> Option<Meaning> {
        let (x, source) = (self.of(node.inputs[0]), &self.graph[node.inputs[0]]);
        let is_quantize = matches!(node.op, Op::Quantize(_));
        let zero = node.inputs.get(2).map_or(Some(0.0), |&id| self.uniform(id));
        match self.uniform(node.inputs[1]).zip(zero) {
            Some((scale, zero)) if is_quantize => Some(x.recoded(1.0 / scale, zero)),
            Some((scale, zero)) if x.quantity == Quantity::Probability => {
                Some(x.recoded(scale, -zero * scale))
            }
            Some(_) => Some(Meaning::of(x.quantity)),
            // With a scale for each channel, or one that is computed, only a round trip is known.
            None => (!is_quantize && matches!(source.op, Op::Quantize(_)))
                .then(|| self.of(source.inputs[0])),
        }
    }

    fn of_binary(&self, operator: Binary, left: NodeId, right: NodeId) -> Option<Meaning> {
        use Binary::*;
        use Quantity::*;
        let (a, b) = (self.of(left), self.of(right));
        let are_both = |quantity| a.quantity == quantity && b.quantity == quantity;
        Some(match (operator, self.uniform(left), self.uniform(right)) {
            (And | Or | Xor, ..) => Meaning::of(Probability),
            _ if operator.is_comparison() => Meaning::of(Probability),
            (Add, Some(term), _) => b.scaled(1.0, term),
            (Add, _, Some(term)) => a.scaled(1.0, term),
            (Sub, Some(term), _) => b.scaled(-1.0, term),
            (Sub, _, Some(term)) => a.scaled(1.0, -term),
            (Mul, Some(factor), _) => b.scaled(factor, 0.0),
            (Mul, _, Some(factor)) => a.scaled(factor, 0.0),
            (Div, _, Some(divisor)) => a.scaled(1.0 / divisor, 0.0),
            (Div, Some(factor), _) => {
                after_activation(Activation::Reciprocal, b).scaled(factor, 0.0)
            }
            (Div, ..) if self.is_sum_of(right, left) => Meaning::of(Probability),
            // An ensemble, or the mean of a picture's result and its mirror image's.
            (Add, ..) if are_both(Probability) => {
                Meaning::of(Probability).recoded(a.gain + b.gain, a.offset + b.offset)
            }
            (Mul, ..) if a.is_probability() && b.is_probability() => Meaning::of(Probability),
            (Max | Min, ..) => a.or(b),
            _ if a.quantity == Logit || b.quantity == Logit => Meaning::of(Logit),
            _ => return None,
        })
    }

    /// Whether `sum` adds up `terms`, so that their quotient is a distribution.
    fn is_sum_of(&self, sum: NodeId, terms: NodeId) -> bool {
        let node = &self.graph[sum];
        matches!(node.op, Op::Reduce(Reduce { statistic: Statistic::Sum, .. }))
            && node.inputs[0] == terms
    }
}

fn after_activation(function: Activation, x: Meaning) -> Meaning {
    use Quantity::*;
    match (function, x.quantity) {
        (Activation::Sigmoid | Activation::HardSigmoid { .. }, _) => Meaning::of(Probability),
        // 1 / (1 + exp(-x))
        (Activation::Reciprocal, Exponential) if x.offset == 1.0 && x.gain > 0.0 => {
            Meaning::of(Probability)
        }
        (Activation::Exp, LogProbability) => Meaning::of(Probability),
        (Activation::Exp, _) => Meaning::of(Exponential),
        (Activation::Log, _) if x.is_probability() => Meaning::of(LogProbability),
        (Activation::Clamp { .. } | Activation::Round | Activation::Floor, Class) => x,
        (Activation::Clamp { low: 0.0, high: 255.0 }, _) => {
            Meaning::of(Probability).recoded(255.0, 0.0)
        }
        (Activation::Clamp { low: 0.0.., high: ..=1.0 }, _) => Meaning::of(Probability),
        (Activation::Clamp { .. } | Activation::Round | Activation::Floor, _) => x,
        (Activation::Neg, _) => x.scaled(-1.0, 0.0),
        (Activation::Affine { alpha, beta }, _) => x.scaled(alpha.into(), beta.into()),
        // Half of it plus a half is a sigmoid.
        (Activation::Tanh, _) => Meaning::UNKNOWN,
        (_, Logit) => Meaning::of(Logit),
        _ => Meaning::UNKNOWN,
    }
}
