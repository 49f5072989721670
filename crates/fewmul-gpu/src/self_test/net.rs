//! The small graphs of the self-test.

use fewmul_ir::{
    DType, Graph, NodeId, Op, Tensor,
    ops::{Activation, Conv, Padding, Pool, Statistic, Window},
};

/// A graph with one input, whose last node is its output.
pub struct Net {
    pub graph: Graph,
    pub input: Tensor,
    pub last: NodeId,
}

impl Net {
    pub fn new(shape: &[usize]) -> Self {
        let mut graph = Graph::default();
        Self { last: graph.add_input("x"), graph, input: sample(shape, 0) }
    }

    pub fn then(mut self, op: impl Into<Op>, constants: Vec<Tensor>) -> Self {
        let others = constants.into_iter().map(|tensor| self.graph.add_constant(tensor));
        let operands = Vec::from_iter([self.last].into_iter().chain(others));
        Self { last: self.graph.add("node", op, &operands), ..self }
    }

    pub fn unary(self, op: impl Into<Op>) -> Self {
        self.then(op, Vec::new())
    }

    /// Two images through a layer whose sizes fill no block, with a bias and an activation.
    pub fn layer(channels: usize, weights: [usize; 4], op: impl Into<Op>) -> Self {
        let op = op.into();
        let filters = weights[usize::from(matches!(op, Op::ConvTranspose(_)))];
        let constants = vec![sample(&weights, 1), sample(&[filters], 2)];
        Self::new(&[2, channels, 9, 11]).then(op, constants).unary(Activation::LeakyRelu(0.5))
    }

    /// A [`Self::layer`] that convolves. The filters and the channels are those of each group.
    pub fn conv(
        groups: usize,
        [filters, channels, kernel]: [usize; 3],
        stride: usize,
        dilation: usize,
    ) -> Self {
        let conv = Conv { window: window(stride, dilation), groups };
        Self::layer(groups * channels, [groups * filters, channels, kernel, kernel], conv)
    }

    /// Makes the last rows of the input so quiet that Winograd's results there have to be recomputed.
    pub fn with_quiet_rows(self) -> Self {
        let (shape, values) = (self.input.shape(), self.input.view().floats().enumerate());
        let gain = |i: usize| if i / shape[3] % shape[2] < 4 { 1.0 } else { 1.0 / 128.0 };
        let values = values.map(|(i, x)| x as f32 * gain(i)).collect();
        Self { input: Tensor::new(shape, values).expect("the shape is the same"), ..self }
    }

    /// A layer on signs, a third of which are zeros. Its sums are small integers, so some are zeros too.
    pub fn binary() -> Self {
        let rounded = |tensor: Tensor, round: fn(f64) -> f64| {
            Tensor::new(tensor.shape(), tensor.view().floats().map(|x| round(x) as f32).collect())
                .expect("the shape is the same")
        };
        let net = Self::new(&[2, 136, 7, 9]);
        let net = Self { input: rounded(net.input, f64::round), ..net }.unary(Activation::Sign);
        let conv = Conv { window: window(1, 1), groups: 1 };
        let weights = |shape| vec![rounded(sample(shape, 1), f64::signum)];
        let net = net.then(conv.clone(), weights(&[40, 136, 3, 3])).unary(Activation::Sign);
        net.halved().pool(Statistic::Max, 2, window(1, 1)).then(conv, weights(&[35, 40, 3, 3]))
    }

    /// Adds the 2×2 max pooling that Winograd and binary layers fuse.
    pub fn halved(self) -> Self {
        self.pool(Statistic::Max, 2, Window { strides: vec![2; 2], ..Window::default() })
    }

    pub fn pool(self, statistic: Statistic, kernel: usize, window: Window) -> Self {
        let kernel = vec![kernel; 2];
        self.unary(Pool { statistic, kernel, window, ceil: false, count_padding: false })
    }
}

pub fn sample(shape: &[usize], seed: u64) -> Tensor {
    Tensor::sample(DType::F32, shape, seed).expect("the shape is small")
}

pub fn window(stride: usize, dilation: usize) -> Window {
    Window {
        strides: vec![stride; 2],
        dilations: vec![dilation; 2],
        padding: Padding::Explicit(vec![[dilation, 1]; 2]),
    }
}
