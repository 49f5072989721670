//! Small seeded graphs and the strategies that draw them, for the tests of every back end.

#![allow(missing_docs)]

mod binary;
mod blemish;
#[cfg(unix)]
mod fork;

use fewmul_ir::{
    Budget, DType, Graph, GraphError, NodeId, Op, Tensor, Type, TypedGraph,
    ops::{Activation, Binary, Concat, Conv, Operand, Padding, Pool, Slice, Statistic, Window},
};
use proptest::{prelude::*, test_runner::RngSeed};

#[cfg(unix)]
pub use self::fork::holds_in_child;
pub use self::{
    binary::{SignPattern, sign_pattern},
    blemish::{BlemishedLayer, OwnWindows, blemished_layer, halving},
};

pub fn config(cases: u32) -> ProptestConfig {
    let fixed = ProptestConfig { cases, rng_seed: RngSeed::Fixed(7), ..Default::default() };
    proptest::test_runner::contextualize_config(ProptestConfig {
        failure_persistence: None,
        ..fixed
    })
}

/// Channel counts around the widths of vectors and panels.
pub fn channels() -> impl Strategy<Value = usize> {
    prop_oneof![3 => 1..20usize, 2 => 20..70usize, 1 => prop::sample::select(vec![16, 32, 48, 64, 80, 129])]
}

pub fn threads() -> impl Strategy<Value = usize> {
    prop::sample::select(vec![1, 2, 3, 7])
}

pub fn activation() -> impl Strategy<Value = Option<Activation>> {
    let clip = Activation::Clamp { low: -0.5, high: 1.5 };
    let all = [Activation::RELU, clip, Activation::LeakyRelu(-0.2), Activation::Sigmoid];
    prop::option::of(prop::sample::select(all.to_vec()))
}

/// Every kind of activation.
pub fn every_activation() -> Vec<Activation> {
    use Activation::*;
    let gates = [LeakyRelu(0.1), Swish(1.702), HardSigmoid { alpha: 0.2, beta: 0.5 }];
    let rectifiers = [Activation::RELU, ThresholdedRelu(0.5), ThresholdedRelu(1.0)];
    let elus =
        [(1.5, 1.1, 0.7), (1.6, 1.05, 2.0)].map(|(alpha, gain, width)| Elu { alpha, gain, width });
    let scaled = [Affine { alpha: 2.0, beta: 1.0 }, ScaledTanh { alpha: 2.0, beta: 0.5 }];
    let smooth = [Erf, Gelu, GeluTanh, HardSwish, Mish, Sigmoid, Softplus, Softsign, Tanh];
    let exact = [Abs, Ceil, Floor, Neg, Round, Sign, Square];
    let elementary = [Atan, Cos, Exp, Log, Reciprocal, Sin, Sqrt, Tan];
    [&gates[..], &rectifiers, &elus, &scaled, &smooth, &exact, &elementary].concat()
}

pub fn max_pooling(kernel: Vec<usize>, window: Window) -> Pool {
    Pool { statistic: Statistic::Max, kernel, window, ceil: false, count_padding: false }
}

/// What surrounds a layer.
#[derive(Clone, Debug)]
pub struct Setting {
    pub residual: bool,
    pub activation: Option<Activation>,
    /// Whether it reads a slice of a wider tensor and writes into a concatenation.
    pub strided: bool,
    pub threads: usize,
}

pub fn setting() -> impl Strategy<Value = Setting> {
    (any::<bool>(), activation(), any::<bool>(), threads()).prop_map(
        |(residual, activation, strided, threads)| Setting {
            residual,
            activation,
            strided,
            threads,
        },
    )
}

#[derive(Default)]
pub struct Net {
    pub graph: Graph,
    pub inputs: Vec<Tensor>,
}

impl Net {
    fn sample(&self, shape: &[usize], scale: f32) -> Tensor {
        let sample = Tensor::sample(DType::F32, shape, self.graph.nodes().len() as u64).unwrap();
        Tensor::new(shape, sample.values::<f32>().unwrap().iter().map(|x| x * scale).collect())
            .unwrap()
    }

    pub fn feed(&mut self, tensor: Tensor) -> NodeId {
        self.inputs.push(tensor);
        self.graph.add_input("x")
    }

    pub fn input(&mut self, shape: &[usize]) -> NodeId {
        self.feed(self.sample(shape, 1.0))
    }

    pub fn constant(&mut self, shape: &[usize]) -> NodeId {
        self.graph.add_constant(self.sample(shape, 1.0))
    }

    /// Weights that keep the variance near 1, so that an activation does not hide the sums. Each filter
    /// has both signs, however short it is, since Winograd is declined otherwise.
    pub fn weights(&mut self, shape: &[usize], constant: bool) -> NodeId {
        let depth = shape[1..].iter().product::<usize>();
        let sample = self.sample(shape, (depth as f32).powf(-0.5));
        let mut values = sample.values::<f32>().unwrap().to_vec();
        for filter in values.chunks_mut(depth).filter(|filter| filter.len() > 1) {
            filter[1] = filter[1].copysign(-filter[0]);
        }
        let tensor = Tensor::new(shape, values).unwrap();
        if constant { self.graph.add_constant(tensor) } else { self.feed(tensor) }
    }

    pub fn integers(&mut self, values: &[i64]) -> NodeId {
        self.graph.add_constant(Tensor::vector(values.to_vec()))
    }

    pub fn op(&mut self, op: impl Into<Op>, inputs: &[NodeId]) -> NodeId {
        let op = op.into();
        self.graph.add(&format!("{}{}", op.name(), self.graph.nodes().len()), op, inputs)
    }

    /// A square convolution that keeps the feature map's size.
    pub fn conv(&mut self, x: NodeId, channels: usize, filters: usize, kernel: usize) -> NodeId {
        let weights = self.weights(&[filters, channels, kernel, kernel], true);
        let window = Window { padding: Padding::SameUpper, ..Window::default() };
        self.op(Conv { window, groups: 1 }, &[x, weights])
    }

    /// An input of `shape` that lies in NHWC inside a wider tensor.
    pub fn strided_input(&mut self, shape: &[usize]) -> NodeId {
        let mut edge = shape.to_vec();
        edge[1] = 3;
        let mut parts = [self.input(&edge), self.input(shape), self.input(&edge)];
        if (3..=5).contains(&shape.len()) {
            // A layer among the operands makes the whole NHWC.
            let pool = max_pooling(vec![1; shape.len() - 2], Window::default());
            parts[0] = self.op(pool, &parts[..1]);
        }
        let whole = self.op(Concat(1), &parts);
        let bounds = [3, -3, 1].map(|value| self.integers(&[value]));
        self.op(Slice, &[whole, bounds[0], bounds[1], bounds[2]])
    }

    pub fn layer_input(&mut self, shape: &[usize], setting: &Setting) -> NodeId {
        if setting.strided { self.strided_input(shape) } else { self.input(shape) }
    }

    /// The shape of `id`, unless its operands do not suit it.
    pub fn shape(&self, id: NodeId) -> Option<Vec<usize>> {
        let mut graph = self.graph.clone();
        graph.add_output("probe", id);
        let typed = infer(&graph, &self.inputs).ok()?;
        Some(typed.shape(typed.outputs().last()?.node).to_vec())
    }

    /// Adds the residual and the activation.
    pub fn epilogue(&mut self, mut y: NodeId, setting: &Setting) -> NodeId {
        if setting.residual {
            let skip = self.layer_input(&self.shape(y).unwrap(), setting);
            y = self.op(Binary::Add, &[skip, y]);
        }
        setting.activation.map_or(y, |activation| self.op(activation, &[y]))
    }

    /// Makes `y` an output. If `strided`, it first lands between neighbours that it must not touch.
    pub fn layer_output(&mut self, mut y: NodeId, setting: &Setting) {
        if setting.strided {
            let mut edge = self.shape(y).unwrap();
            edge[1] = 1;
            let edge = self.input(&edge);
            let [before, after] =
                [0.5, 2.0].map(|slope| self.op(Activation::LeakyRelu(slope), &[edge]));
            y = self.op(Concat(1), &[before, y, after]);
        }
        self.output(y);
    }

    pub fn output(&mut self, y: NodeId) {
        self.graph.add_output("y", y);
    }
}

pub fn infer(graph: &Graph, inputs: &[Tensor]) -> Result<TypedGraph, GraphError> {
    let types: Vec<Type> = inputs.iter().map(|input| input.view().into()).collect();
    let operands = Vec::from_iter(types.iter().map(|ty| Operand { ty, value: None }));
    TypedGraph::infer(graph, &operands, Budget::UNLIMITED)
}

/// One spatial axis of a random window.
#[derive(Clone, Debug)]
pub struct Side {
    pub size: usize,
    pub kernel: usize,
    pub stride: usize,
    pub dilation: usize,
    pub pads: [usize; 2],
}

/// One to three spatial axes, mostly two.
pub fn sides() -> impl Strategy<Value = Vec<Side>> {
    let of = |rank: usize, largest: usize| {
        let dilation = prop_oneof![2 => Just(1), 1 => 2..4usize];
        let side = (1..largest, 1..6 - rank / 3 * 2, 1..4usize, dilation, [0..4usize, 0..4usize])
            .prop_map(|(size, kernel, stride, dilation, pads)| Side {
                size,
                kernel,
                stride,
                dilation,
                pads,
            });
        prop::collection::vec(side, rank)
    };
    prop_oneof![1 => of(1, 90), 5 => of(2, 16), 1 => of(3, 6)]
}

pub fn window(sides: &[Side]) -> Window {
    Window {
        strides: sides.iter().map(|side| side.stride).collect(),
        dilations: sides.iter().map(|side| side.dilation).collect(),
        padding: Padding::Explicit(sides.iter().map(|side| side.pads).collect()),
    }
}

/// `leading`, and then one size for each side.
pub fn shape(leading: &[usize], sides: &[Side], size: fn(&Side) -> usize) -> Vec<usize> {
    leading.iter().copied().chain(sides.iter().map(size)).collect()
}

pub fn any_shape() -> impl Strategy<Value = Vec<usize>> {
    let image =
        (1..3usize, channels(), 1..12usize, 1..80usize).prop_map(|(n, c, h, w)| vec![n, c, h, w]);
    prop_oneof![3 => image, 2 => prop::collection::vec(1..7usize, 0..6), 1 => (2000..9000usize).prop_map(|n| vec![n])]
}

pub fn operand(net: &mut Net, shape: &[usize], is_nhwc: bool) -> NodeId {
    if is_nhwc && shape.len() > 1 { net.strided_input(shape) } else { net.input(shape) }
}
