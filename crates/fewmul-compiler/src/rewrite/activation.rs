//! Recognises activations that exporters write as several nodes, so that kernels can fuse them.
//!
//! All are a product of the input, a gate and constants, in whatever order the author wrote them.

use std::f64::consts::FRAC_1_SQRT_2;

use fewmul_ir::{
    Node, NodeId, Op,
    ops::{Activation, Binary},
};

use super::{Context, Edit};

/// Exporters write 1/6 and 1/√2 in single precision, and not always with the last digit right.
fn is_close(a: f64, b: f64) -> bool {
    (a - b).abs() <= 3e-7 * b.abs()
}

/// Matches nodes, and remembers those that the activation would replace.
struct Matcher<'a> {
    context: &'a Context<'a>,
    absorbed: Vec<NodeId>,
}

impl<'a> Matcher<'a> {
    fn scalar(&self, id: NodeId) -> Option<f64> {
        self.context.scalar(id).map(f64::from)
    }

    /// The node `id`, which then counts as replaced, if `accepts` its operator and nothing else needs it.
    fn absorb(&mut self, id: NodeId, accepts: impl Fn(&Op) -> bool) -> Option<&'a Node> {
        let node = self.context.private(id).filter(|node| accepts(&node.op))?;
        self.absorbed.push(id);
        Some(node)
    }

    /// The operand of `activation` at `id`.
    fn inside(&mut self, id: NodeId, activation: Activation) -> Option<NodeId> {
        Some(self.absorb(id, |op| *op == Op::Activation(activation))?.inputs[0])
    }

    /// What has `constant` added to it at `id`.
    fn plus(&mut self, id: NodeId, constant: f64) -> Option<NodeId> {
        let inputs = &self.absorb(id, |op| *op == Op::Binary(Binary::Add))?.inputs;
        let side = (0..2).find(|&side| self.scalar(inputs[side]) == Some(constant))?;
        Some(inputs[1 - side])
    }

    /// The constant and the other factors of a product or a quotient, up to `depth` nodes down.
    fn product(&mut self, node: &Node, depth: usize) -> Option<(f64, Vec<NodeId>)> {
        let (mut constant, operands) = match node.op {
            Op::Binary(Binary::Mul) => (1.0, &node.inputs[..]),
            Op::Binary(Binary::Div) => (self.scalar(node.inputs[1])?.recip(), &node.inputs[..1]),
            _ => return None,
        };
        let mut factors = Vec::new();
        for &id in operands {
            let inner = self.context.private(id).filter(|_| depth > 0);
            let inner = inner.and_then(|node| self.product(node, depth - 1));
            self.absorbed.extend(inner.is_some().then_some(id));
            let (factor, others) =
                inner.or(self.scalar(id).map(|x| (x, Vec::new()))).unwrap_or((1.0, vec![id]));
            constant *= factor;
            factors.extend(others);
        }
        Some((constant, factors))
    }

    /// The constant that `x` is multiplied by at `id`.
    fn multiple_of(&mut self, id: NodeId, x: NodeId) -> Option<f64> {
        if id == x {
            return Some(1.0);
        }
        let node = self.absorb(id, |_| true)?;
        self.product(node, 0).filter(|(_, factors)| *factors == [x]).map(|(constant, _)| constant)
    }

    /// The activation that is `x` times `gate` times a constant, and that constant.
    fn gated(&mut self, x: NodeId, gate: NodeId) -> Option<(Activation, f64)> {
        match self.context.graph[gate].op {
            Op::Activation(Activation::Sigmoid) => {
                let inner = self.inside(gate, Activation::Sigmoid)?;
                Some((Activation::Swish(self.multiple_of(inner, x)? as f32), 1.0))
            }
            Op::Activation(hard @ Activation::HardSigmoid { alpha, beta: 0.5 })
                if is_close(alpha.into(), 1.0 / 6.0) =>
            {
                (self.inside(gate, hard)? == x).then_some((Activation::HardSwish, 1.0))
            }
            Op::Activation(relu6 @ Activation::Clamp { low: 0.0, high: 6.0 }) => {
                let shifted = self.inside(gate, relu6)?;
                (self.plus(shifted, 3.0)? == x).then_some((Activation::HardSwish, 1.0 / 6.0))
            }
            Op::Activation(Activation::Tanh) => {
                let softplus = self.inside(gate, Activation::Tanh)?;
                (self.inside(softplus, Activation::Softplus)? == x)
                    .then_some((Activation::Mish, 1.0))
            }
            _ => {
                let erf = self.plus(gate, 1.0)?;
                let scaled = self.inside(erf, Activation::Erf)?;
                is_close(self.multiple_of(scaled, x)?, FRAC_1_SQRT_2)
                    .then_some((Activation::Gelu, 0.5))
            }
        }
    }
}

/// Recognises Swish, HardSwish, Mish and Gelu at their last multiplication or division.
pub(super) fn from_product(context: &Context, node: &Node) -> Option<Edit> {
    [0, 1].into_iter().find_map(|side| {
        let mut matcher = Matcher { context, absorbed: Vec::new() };
        let (constant, factors) = matcher.product(node, 2).filter(|(_, all)| all.len() == 2)?;
        let (x, gate) = (factors[side], factors[1 - side]);
        let (activation, needed) = matcher.gated(x, gate)?;
        matcher.absorbed.sort_unstable();
        is_close(constant, needed).then(|| Edit::new(activation, &[x], &matcher.absorbed))
    })
}

/// Raising to the power 2 is a multiplication.
pub(super) fn from_power(context: &Context, node: &Node) -> Option<Edit> {
    let squares = node.op == Op::Binary(Binary::Pow) && context.scalar(node.inputs[1]) == Some(2.0);
    squares.then(|| Edit::new(Activation::Square, &node.inputs[..1], &[]))
}
