//! Parts of binary networks. The data lie on coarse grids, so that ties are common and every sum is exact.

use fewmul_ir::{
    DType, NodeId, Tensor,
    ops::{Activation, BatchNorm, Binary, Cast, Conv, MatMul, Padding, Reshape, Where, Window},
};
use proptest::prelude::*;

use crate::{Net, max_pooling};

/// A pattern of nodes by which exporters write the sign of a tensor.
#[derive(Clone, Copy, Debug)]
pub enum SignPattern {
    Sign,
    AtLeast,
    Above,
    Arithmetic,
    SignOfSign,
    StraightThrough,
    Halved,
}

pub fn sign_pattern() -> impl Strategy<Value = SignPattern> {
    use SignPattern::*;
    let others = [AtLeast, Above, Arithmetic, SignOfSign, StraightThrough, Halved];
    prop::sample::select([&[Sign; 3][..], &others].concat())
}

impl Net {
    /// Each element is one of `choices`.
    pub fn picked(&self, shape: &[usize], choices: &[f32]) -> Tensor {
        let sample = Tensor::sample(DType::F32, shape, self.graph.nodes().len() as u64).unwrap();
        let pick = |x: &f32| choices[(x.abs() * 4096.0) as usize % choices.len()];
        Tensor::new(shape, sample.values::<f32>().unwrap().iter().map(pick).collect()).unwrap()
    }

    pub fn pick(&mut self, shape: &[usize], choices: &[f32]) -> NodeId {
        self.graph.add_constant(self.picked(shape, choices))
    }

    pub fn coarse_input(&mut self, shape: &[usize]) -> NodeId {
        self.feed(
            self.picked(shape, &[-2.0, -1.0, -0.5, -0.25, -0.0, 0.0, 0.25, 0.5, 1.0, 1.5, 3.0]),
        )
    }

    pub fn with(&mut self, op: Binary, x: NodeId, value: f32) -> NodeId {
        let value = self.pick(&[], &[value]);
        self.op(op, &[x, value])
    }

    pub fn sign(&mut self, x: NodeId, pattern: SignPattern) -> NodeId {
        let mut choose = |test, magnitude: f32| {
            let operands = [
                self.with(test, x, 0.0),
                self.pick(&[], &[magnitude]),
                self.pick(&[1], &[-magnitude]),
            ];
            self.op(Where, &operands)
        };
        match pattern {
            SignPattern::AtLeast => choose(Binary::GreaterOrEqual, 1.0),
            SignPattern::Above => choose(Binary::LessOrEqual, -1.0),
            SignPattern::Halved => choose(Binary::Greater, 0.5),
            SignPattern::Sign => self.op(Activation::Sign, &[x]),
            SignPattern::Arithmetic => {
                let test = self.with(Binary::GreaterOrEqual, x, 0.0);
                let ones = self.op(Cast::To(DType::F32), &[test]);
                let twos = self.with(Binary::Mul, ones, 2.0);
                self.with(Binary::Sub, twos, 1.0)
            }
            SignPattern::SignOfSign => {
                let sign = self.op(Activation::Sign, &[x]);
                let shifted = self.with(Binary::Add, sign, 0.5);
                self.op(Activation::Sign, &[shifted])
            }
            SignPattern::StraightThrough => {
                let [first, second] =
                    [(); 2].map(|()| self.op(Activation::Clamp { low: -1.0, high: 1.0 }, &[x]));
                let sign = self.op(Activation::Sign, &[x]);
                let difference = self.op(Binary::Sub, &[sign, first]);
                self.op(Binary::Add, &[difference, second])
            }
        }
    }

    /// Signs times a scale for each index of `axis`, which may be 0.
    pub fn binary_weights(&mut self, shape: &[usize], axis: usize) -> NodeId {
        let mut sizes = vec![1; shape.len()];
        sizes[axis] = shape[axis];
        let operands =
            [self.pick(shape, &[-1.0, 1.0]), self.pick(&sizes, &[1.0, 1.0, 0.5, -2.0, 0.75, 0.0])];
        self.op(Binary::Mul, &operands)
    }

    pub fn binary_conv(&mut self, x: NodeId, weights: &[usize], window: Window) -> NodeId {
        let operands =
            [x, self.binary_weights(weights, 0), self.pick(&weights[..1], &[0.0, 1.0, -3.0, 0.5])];
        self.op(Conv { window, groups: 1 }, &operands)
    }

    pub fn normalise(&mut self, x: NodeId, channels: usize) -> NodeId {
        let lists: [&[f32]; 4] =
            [&[1.0, -1.0, 0.5, -2.0, 0.0], &[0.0, 0.0, 1.0, -0.5], &[0.0, 1.0, -2.0], &[1.0, 4.0]];
        let [scale, bias, mean, variance] = lists.map(|choices| self.pick(&[channels], choices));
        self.op(BatchNorm { epsilon: 0.0 }, &[x, scale, bias, mean, variance])
    }

    pub fn max_pool(&mut self, x: NodeId, kernel: usize) -> NodeId {
        let window =
            Window { strides: vec![2; 2], padding: Padding::SameUpper, ..Window::default() };
        self.op(max_pooling(vec![kernel; 2], window), &[x])
    }

    pub fn dense(&mut self, x: NodeId, [depth, columns]: [usize; 2], transposed: bool) -> NodeId {
        let (shape, axis) = if transposed { ([columns, depth], 0) } else { ([depth, columns], 1) };
        let weights = self.binary_weights(&shape, axis);
        self.op(MatMul { transposed: [false, transposed] }, &[x, weights])
    }

    pub fn flatten(&mut self, x: NodeId) -> NodeId {
        let shape = self.integers(&[0, -1]);
        self.op(Reshape::To { zero_copies: true }, &[x, shape])
    }
}
