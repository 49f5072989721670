//! Small random networks of integer layers, for the self-test and the tests.

mod builder;

use fastrand::Rng;
use fewmul_compiler::{Failure, Goal, Plan};
use fewmul_ir::{Budget, DType, Graph, Tensor, Type, TypedGraph, ops::Operand, reference};

use self::builder::{Builder, middle};
use crate::Fpga;

/// The kinds of layer that a sample can have.
pub const KINDS: [&str; 13] = [
    "conv",
    "pointwise",
    "depthwise",
    "grouped",
    "transposed",
    "max",
    "mean",
    "add",
    "concat",
    "table",
    "gate",
    "resize",
    "split",
];

/// A network and an input.
pub struct Sample {
    /// The network, which has one input.
    pub graph: TypedGraph,
    /// That input, whose values fill their type's range.
    pub input: Tensor,
}

impl Sample {
    /// Up to `layers` of these `kinds`, on feature maps with at most `side` pixels on a side and about that many
    /// channels. Some end in a dense layer.
    pub fn new(seed: u64, kinds: &[&str], layers: usize, side: usize) -> Self {
        let mut seeds = Rng::with_seed(seed);
        let mut all = std::iter::repeat_with(|| Self::draw(seeds.fork(), kinds, layers, side));
        all.find(Self::depends_on_its_input).expect("the draws have no end")
    }

    /// Clamps and means can leave outputs that no fault before them would change.
    fn depends_on_its_input(&self) -> bool {
        let run = |x: &Tensor| reference::run(&self.graph, &[x.view()]).expect("the shapes agree");
        let (own, mut random) = (run(&self.input), Rng::with_seed(0));
        // An output of a few values can differ once by luck.
        (0..3).all(|_| {
            let mut values = self.input.view().integers().expect("they are integers");
            random.shuffle(&mut values);
            let other = Tensor::new(self.input.shape(), values).expect("they are as many");
            let differs =
                |(a, b): (&Tensor, Tensor)| reference::relative_error(a.view(), b.view()) > 0.05;
            own.iter().zip(run(&other.cast(self.input.dtype()))).all(differs)
        })
    }

    fn draw(mut random: Rng, kinds: &[&str], layers: usize, side: usize) -> Self {
        let channels = if random.bool() { random.usize(1..=4) } else { random.usize(1..=2 * side) };
        let mut shape =
            vec![random.usize(1..=3), channels, random.usize(1..=side), random.usize(2..=side)];
        if random.u8(..8) == 0 {
            shape.remove(2);
        }
        let ty = Type { dtype: if random.bool() { DType::I8 } else { DType::U8 }, shape };
        let values = (0..ty.elements()).map(|_| middle(ty.dtype) + i32::from(random.i8(..)));
        let input = Tensor::new(&*ty.shape, values.collect()).map(|own| own.cast(ty.dtype));

        let mut graph = Graph::default();
        let tensors = vec![(graph.add_input("x"), ty.clone())];
        let mut builder = Builder { random, graph, tensors, most_channels: 2 * side };
        for _ in 0..layers {
            let kind = kinds[builder.random.usize(..kinds.len())];
            builder.layer(kind);
        }
        if builder.tensors.len() == 1 || builder.random.u8(..3) == 0 {
            builder.dense();
        }
        let Builder { mut graph, tensors, .. } = builder;
        let use_counts = graph.use_counts();
        for (id, _) in tensors.into_iter().filter(|(id, _)| use_counts[id.index()] == 0) {
            graph.add_output(&format!("y{}", id.index()), id);
        }
        let inputs = [Operand { ty: &ty, value: None }];
        let graph =
            TypedGraph::infer(&graph, &inputs, Budget::UNLIMITED).expect("the shapes agree");
        Self { graph, input: input.expect("there are enough values") }
    }

    /// Plans the network for `fpga`, and leaves what that declines to the reference.
    pub fn plan(&self, fpga: &Fpga, goal: &Goal) -> Result<Plan, Failure> {
        fpga.plan(&self.graph, &[], goal, Budget::UNLIMITED)
    }

    /// The greatest relative error of a plan's outputs against the integer reference.
    pub fn error(&self, plan: &Plan) -> Result<f64, Failure> {
        let inputs = [self.input.view()];
        let pairs = plan.run(&inputs)?.into_iter().zip(reference::run(&self.graph, &inputs)?);
        Ok(pairs.map(|(a, b)| reference::relative_error(a.view(), b.view())).fold(0.0, f64::max))
    }
}
