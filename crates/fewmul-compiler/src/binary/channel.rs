//! Nodes that apply a function of its own to each channel.

use fewmul_ir::{
    DType, NodeId, Op, TypedGraph,
    ops::{Activation, Binary},
};

/// A function of one value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Function {
    /// `x` times the first number, plus the second.
    Affine(f64, f64),
    /// `x` divided by this number.
    Divide(f32),
    /// `x` times this slope if `x` is negative, and otherwise `x`.
    PRelu(f32),
    /// An activation, which is the same for every channel.
    Activation(Activation),
}

impl Function {
    /// The function's value, rounded as the reference interpreter rounds it.
    pub fn apply(self, x: f32) -> f32 {
        match self {
            Self::Affine(factor, offset) => (f64::from(x) * factor + offset) as f32,
            Self::Divide(divisor) => x / divisor,
            Self::PRelu(slope) if x < 0.0 => x * slope,
            Self::PRelu(_) => x,
            Self::Activation(activation) => activation.apply(x.into()) as f32,
        }
    }

    /// Whether it never falls or, if false, never rises. `None` if it may do both.
    pub(super) fn is_rising(self) -> Option<bool> {
        use Activation::{Clamp, LeakyRelu, Neg, Softsign, Tanh};
        match self {
            Self::Affine(factor, offset) => {
                (factor.is_finite() && offset.is_finite()).then_some(factor >= 0.0)
            }
            Self::Divide(divisor) => divisor.is_normal().then_some(divisor > 0.0),
            Self::PRelu(slope) | Self::Activation(LeakyRelu(slope)) => {
                (0.0..f32::INFINITY).contains(&slope).then_some(true)
            }
            Self::Activation(Clamp { .. } | Softsign | Tanh) => Some(true),
            Self::Activation(Neg) => Some(false),
            Self::Activation(_) => None,
        }
    }
}

/// A node whose other operands are constants that vary along one axis at most.
#[derive(Clone, Debug)]
pub struct ChannelFunction {
    /// The operand that it works on, which has the result's shape.
    pub source: NodeId,
    /// One for each channel, all of one kind.
    pub functions: Vec<Function>,
}

impl ChannelFunction {
    /// `id` as a function of the channels on `axis`.
    pub fn of(graph: &TypedGraph, id: NodeId, axis: usize) -> Option<Self> {
        let (node, shape) = (&graph[id], graph.shape(id));
        let side = node.inputs.iter().position(|&input| graph.constant(input).is_none())?;
        let source = node.inputs[side];
        if graph.ty(source) != graph.ty(id) || graph.ty(id).dtype != DType::F32 {
            return None;
        }
        let functions = match (&node.op, side) {
            (&Op::Activation(activation), _) => vec![Function::Activation(activation); shape[axis]],
            (Op::BatchNorm(norm), 0) if axis == 1 => {
                let get = |i: usize| graph.constant(node.inputs[i])?.values::<f32>().ok();
                let affine = norm.affine([get(1)?, get(2)?, get(3)?, get(4)?]).into_iter();
                affine.map(|(factor, offset)| Function::Affine(factor, offset)).collect()
            }
            (Op::Binary(op), _) => {
                let function: fn(f32) -> Function = match (op, side) {
                    (Binary::Add, _) => |c| Function::Affine(1.0, c.into()),
                    (Binary::Sub, 0) => |c| Function::Affine(1.0, (-c).into()),
                    (Binary::Sub, _) => |c| Function::Affine(-1.0, c.into()),
                    (Binary::Mul, _) => |c| Function::Affine(c.into(), 0.0),
                    (Binary::Div, 0) => Function::Divide,
                    (Binary::PRelu, 0) => Function::PRelu,
                    _ => return None,
                };
                let constant = graph.constant(node.inputs[1 - side])?;
                let values = constant.per_channel(shape.len(), axis, shape[axis])?;
                values.into_iter().map(function).collect()
            }
            _ => return None,
        };
        Some(Self { source, functions })
    }
}
