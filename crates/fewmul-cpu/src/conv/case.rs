//! The small problems on which an ISA's kernels are compared with the reference.

use fewmul_compiler::AlgorithmId;
use fewmul_ir::{
    DType, Graph, NodeId, Tensor,
    ops::{Activation, Binary, Conv, Padding, Pool, Statistic, Window},
};

/// A graph with one input.
pub struct Case {
    /// It runs once with each of these preferred, which it has to get. With none, the search chooses.
    pub algorithms: Vec<AlgorithmId>,
    pub graph: Graph,
    pub input: Tensor,
}

impl Case {
    /// A padded convolution with a bias and a ReLU, and 2×2 max pooling if it `pools`. The shapes are
    /// `[N, C, H, W]` and `[K, C / groups, R, S]`.
    pub fn conv(ids: &[AlgorithmId], input: [usize; 4], weights: [usize; 4], pools: bool) -> Self {
        let mut graph = Graph::default();
        let x = graph.add_input("x");
        // The lower rows are so quiet that Winograd's guard has to have them computed directly.
        let gains = (0..input[2]).map(|row| if row < input[2] / 2 { 1f32 } else { 1.0 / 128.0 });
        let gains = Tensor::new([input[2], 1], gains.collect()).expect("one for each row");
        let gains = graph.add_constant(gains);
        let mut y = graph.add("fade", Binary::Mul, &[x, gains]);
        y = Self::add_conv(&mut graph, y, weights, input[1] / weights[1]);
        y = graph.add("relu", Activation::RELU, &[y]);
        if pools {
            let halving = Window { strides: vec![2; 2], ..Window::default() };
            y = graph.add("halve", Self::pool(Statistic::Max, 2, halving), &[y]);
        }
        graph.add_output("y", y);
        Self { algorithms: ids.to_vec(), graph, input: Self::sample(&input, 0) }
    }

    pub fn sample(shape: &[usize], seed: u64) -> Tensor {
        Tensor::sample(DType::F32, shape, seed).expect("the shape is small")
    }

    /// A window that keeps the size of its input.
    pub fn padded() -> Window {
        Window { padding: Padding::SameUpper, ..Window::default() }
    }

    pub fn pool(statistic: Statistic, size: usize, window: Window) -> Pool {
        Pool { statistic, kernel: vec![size; 2], window, ceil: false, count_padding: false }
    }

    /// Adds a padded convolution of `x`, with seeded weights of this shape and a bias.
    pub fn add_conv(graph: &mut Graph, x: NodeId, weights: [usize; 4], groups: usize) -> NodeId {
        let [weights, bias] = [&weights[..], &weights[..1]]
            .map(|shape| graph.add_constant(Self::sample(shape, shape.len() as u64)));
        graph.add("conv", Conv { window: Self::padded(), groups }, &[x, weights, bias])
    }
}
