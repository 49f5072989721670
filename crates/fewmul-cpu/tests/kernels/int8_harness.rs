//! Builds quantised graphs, and holds the CPU's bytes to those of the reference's 64-bit sums.

use fewmul_compiler::{Goal, Grouping, Plan, StepReport, integer::recognise_qlinear, rewrite};
use fewmul_cpu::{Cpu, Isa};
use fewmul_ir::{
    Budget, DType, NodeId, Tensor, TypedGraph,
    ops::{Dequantize, Granularity, Quantize},
    reference,
};

use crate::harness::*;

/// How a test's tensors are quantised.
#[derive(Clone, Copy, Debug)]
pub struct Format {
    pub is_signed: bool,
    /// That of the first activations, as if they were unsigned.
    pub zero_point: u8,
    pub has_signed_weights: bool,
    /// Whether the weights' zero points differ from the middle of their type, and from each other.
    pub has_uneven_weights: bool,
}

impl Format {
    pub const USUAL: Self = Self {
        is_signed: false,
        zero_point: 0,
        has_signed_weights: true,
        has_uneven_weights: false,
    };
}

/// A tensor of unsigned `values`, or of those less 128.
pub fn bytes(shape: &[usize], values: impl IntoIterator<Item = u8>, is_signed: bool) -> Tensor {
    match is_signed {
        true => Tensor::new(shape, values.into_iter().map(|value| (value ^ 128) as i8).collect()),
        false => Tensor::new(shape, Vec::from_iter(values)),
    }
    .unwrap()
}

/// The graph as a session plans it, before its integer layers are found and after.
fn recognised(net: &Net) -> (TypedGraph, TypedGraph) {
    let typed =
        infer(&rewrite(&net.graph, &mut { Budget::UNLIMITED }).unwrap(), &net.inputs).unwrap();
    let in_integers = recognise_qlinear(&typed, Budget::UNLIMITED).unwrap().graph;
    (typed, in_integers)
}

pub trait InInt8 {
    fn random_bytes(&self, shape: &[usize], is_signed: bool) -> Tensor;
    fn dequantized(&mut self, x: NodeId, scale: f32, zero_point: Tensor) -> NodeId;
    /// A dequantised input. If `is_strided`, it lies in NHWC inside a wider tensor.
    fn int8_input(&mut self, shape: &[usize], format: Format, is_strided: bool) -> NodeId;
    /// Dequantised weights, with scales along `axis`.
    fn int8_weights(&mut self, shape: &[usize], axis: usize, format: Format) -> NodeId;
    /// Quantises `y` over most of its own range, and dequantises it.
    fn rounded(&mut self, y: NodeId, format: Format) -> NodeId;
    /// Asserts that every form of every ISA gives the reference's very values under each of `algorithms`, and
    /// returns the steps of those plans.
    fn check_exactly(
        &self,
        algorithms: &[Option<&str>],
        threads: usize,
        grouping: Grouping,
    ) -> Vec<Vec<StepReport>>;
    /// Asserts that the integer operators are within one step of the float ones, where the output is the
    /// result of [`Self::rounded`].
    fn check_against_floats(&self);
}

impl InInt8 for Net {
    fn random_bytes(&self, shape: &[usize], is_signed: bool) -> Tensor {
        let mut random = fastrand::Rng::with_seed(self.graph.nodes().len() as u64);
        bytes(shape, (0..shape.iter().product::<usize>()).map(|_| random.u8(..)), is_signed)
    }

    fn dequantized(&mut self, x: NodeId, scale: f32, zero_point: Tensor) -> NodeId {
        let [scale, zero_point] =
            [Tensor::scalar(scale), zero_point].map(|own| self.graph.add_constant(own));
        self.op(Dequantize(Granularity::PER_TENSOR), &[x, scale, zero_point])
    }

    fn int8_input(&mut self, shape: &[usize], format: Format, is_strided: bool) -> NodeId {
        let mut wider = shape.to_vec();
        let is_strided = is_strided && (3..=5).contains(&shape.len());
        if is_strided {
            wider[1] += 6;
        }
        let mut x = self.feed(self.random_bytes(&wider, format.is_signed));
        let scale = 0.01 + 0.003 * self.inputs.len() as f32;
        x = self.dequantized(x, scale, bytes(&[], [format.zero_point], format.is_signed));
        if is_strided {
            let [scale, zero_point] = [1, 2].map(|i| self.graph[x].inputs[i]);
            x = self.op(max_pooling(vec![1; shape.len() - 2], Default::default()), &[x]);
            let bounds = [3, -3, 1].map(|value| self.integers(&[value]));
            x = self.op(fewmul_ir::ops::Slice, &[x, bounds[0], bounds[1], bounds[2]]);
            x = self.op(
                Quantize { granularity: Granularity::PER_TENSOR, dtype: DType::U8 },
                &[x, scale, zero_point],
            );
            x = self.op(Dequantize(Granularity::PER_TENSOR), &[x, scale, zero_point]);
        }
        x
    }

    fn int8_weights(&mut self, shape: &[usize], axis: usize, format: Format) -> NodeId {
        let (count, is_signed) = (shape[axis], format.has_signed_weights);
        let scales = Tensor::vector((0..count).map(|i| 0.002 + 0.0003 * (i % 7) as f32).collect());
        let zero =
            |i: usize| if format.has_uneven_weights { 120 + (i * 5 % 17) as u8 } else { 128 };
        let operands = [
            self.random_bytes(shape, is_signed),
            scales,
            bytes(&[count], (0..count).map(zero), is_signed),
        ];
        let operands = operands.map(|own| self.graph.add_constant(own));
        self.op(Dequantize(Granularity { axis: axis as i64, block: 0 }), &operands)
    }

    fn rounded(&mut self, y: NodeId, format: Format) -> NodeId {
        let mut probe = self.graph.clone();
        probe.add_output("probe", y);
        let values = reference::run(&probe, &Vec::from_iter(self.inputs.iter().map(Tensor::view)))
            .unwrap()
            .pop()
            .unwrap();
        let [low, high] = [f64::min, f64::max].map(|end| values.view().floats().fold(0.0, end));
        let scale = ((high - low) / 270.0).max(1e-3) as f32;
        let zero_point = bytes(&[], [(-low as f32 / scale) as u8], format.is_signed);
        let operands =
            [Tensor::scalar(scale), zero_point.clone()].map(|own| self.graph.add_constant(own));
        let y = self.op(
            Quantize { granularity: Granularity::PER_TENSOR, dtype: DType::U8 },
            &[y, operands[0], operands[1]],
        );
        self.dequantized(y, scale, zero_point)
    }

    fn check_exactly(
        &self,
        algorithms: &[Option<&str>],
        threads: usize,
        grouping: Grouping,
    ) -> Vec<Vec<StepReport>> {
        let inputs: Vec<_> = self.inputs.iter().map(Tensor::view).collect();
        let (typed, in_integers) = recognised(self);
        let (expected, mut plans) = (reference::run(&in_integers, &inputs).unwrap(), Vec::new());
        for form in Isa::available().into_iter().flat_map(Isa::integer_forms) {
            for &algorithm in algorithms {
                let cpu = Cpu::new(form.isa(), threads).with_int8(form, std::convert::identity);
                dirty_the_arena(&cpu);
                let goal = Goal {
                    preferred: algorithm.map(|name| name.parse().unwrap()),
                    grouping,
                    ..Goal::default()
                };
                let plan = Plan::build(&cpu, &typed, &goal, Budget::UNLIMITED).unwrap();
                let steps: Vec<_> = plan.steps().cloned().collect();
                let names =
                    Vec::from_iter(steps.iter().map(|step| (&step.algorithm, &step.schedule)));
                for (found, expected) in plan.run(&inputs).unwrap().iter().zip(&expected) {
                    let wrong = found
                        .view()
                        .floats()
                        .zip(expected.view().floats())
                        .filter(|(a, b)| a != b)
                        .count();
                    assert!(
                        found == expected,
                        "{}: {wrong} of {found:?} are not {expected:?} in {names:?}",
                        form.name()
                    );
                }
                let is_in_floats =
                    |step: &&StepReport| step.device != "cpu" || step.macs > 0 && !step.is_int8();
                assert!(!steps.iter().any(|step| is_in_floats(&step)), "{steps:#?}");
                plans.push(steps);
            }
        }
        plans
    }

    fn check_against_floats(&self) {
        let inputs: Vec<_> = self.inputs.iter().map(Tensor::view).collect();
        let (_, in_integers) = recognised(self);
        let [found, expected] = [&*in_integers, &self.graph]
            .map(|graph| reference::run(graph, &inputs).unwrap().remove(0));
        let scale =
            self.graph.constant(self.graph[self.graph.outputs()[0].node].inputs[1]).unwrap();
        let step = scale.view().floats().next().unwrap();
        let distances = Vec::from_iter(
            found.view().floats().zip(expected.view().floats()).map(|(a, b)| (a - b).abs() / step),
        );
        assert!(distances.iter().all(|&steps| steps < 1.01), "{found:?} is not {expected:?}");
        // Only a value that is within a rounding of a half may differ at all.
        assert!(distances.iter().filter(|&&steps| steps > 0.0).count() <= 1 + distances.len() / 50);
    }
}
