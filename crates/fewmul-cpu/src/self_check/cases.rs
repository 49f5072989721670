//! Runs each algorithm's cases, and has those for the other kernels.

use fewmul_compiler::{Failure, Goal, Grouping, Plan, integer::recognise_qlinear};
use fewmul_ir::{
    Budget, Graph, Tensor, TypedGraph, index,
    ops::{
        Activation, Axis, Binary, Edge, MatMul, Operand, Pad, Reduce, ReduceAxes, Reshape, Softmax,
        Standardize, Statistic,
    },
    reference,
};

use crate::{
    Cpu, IntegerIsa, Isa,
    conv::{self, Case},
    training::{Nesting, Pass, Placement, Request, Task},
};

/// The largest error of any case, under any of its algorithms.
pub fn worst_error(isa: Isa) -> Result<f64, Failure> {
    worst_error_of(
        Cpu::new(isa, 1),
        conv::self_check_cases().into_iter().chain([between_layers(), transformer_block()]),
    )
}

/// As [`worst_error`], for the int8 kernels. They have to give 0.
pub fn worst_int8_error(isa: IntegerIsa) -> Result<f64, Failure> {
    let cpu = Cpu::new(isa.isa(), 1).with_int8(isa, std::convert::identity);
    let in_integers = |case: Case| {
        let ty = case.input.view().into();
        let typed =
            TypedGraph::infer(&case.graph, &[Operand { ty: &ty, value: None }], Budget::UNLIMITED)?;
        Ok(Case {
            graph: Graph::clone(&recognise_qlinear(&typed, Budget::UNLIMITED)?.graph),
            ..case
        })
    };
    let cases = conv::int8::self_check_cases().into_iter().map(in_integers);
    worst_error_of(cpu, cases.collect::<Result<Vec<_>, Failure>>()?.into_iter())
}

/// As [`worst_error`], for the kernels in 16-bit fixed point.
pub fn worst_int16_error(isa: IntegerIsa) -> Result<f64, Failure> {
    worst_error_of(
        Cpu::new(isa.isa(), 1).with_int16(isa),
        conv::int16_self_check_cases().into_iter(),
    )
}

fn worst_error_of(mut cpu: Cpu, cases: impl Iterator<Item = Case>) -> Result<f64, Failure> {
    cpu.is_preference_exact = true;
    let mut worst = 0f64;
    for Case { algorithms, graph, input } in cases {
        let (inputs, ty) = ([input.view()], input.view().into());
        let expected = reference::run(&graph, &inputs)?;
        let typed =
            TypedGraph::infer(&graph, &[Operand { ty: &ty, value: None }], Budget::UNLIMITED)?;
        let unguided = algorithms.is_empty().then_some(None);
        for preferred in algorithms.iter().copied().map(Some).chain(unguided) {
            let goal = Goal { preferred, grouping: Grouping::Greedy, ..Goal::default() };
            let plan = Plan::build(&cpu, &typed, &goal, Budget::UNLIMITED)?;
            let takes =
                |id| plan.decisions().concat().iter().any(|own| own.algorithm.0.contains(&id));
            debug_assert!(
                preferred.is_none_or(takes),
                "{preferred:?} is no candidate for its own case"
            );
            for (found, expected) in plan.run(&inputs)?.iter().zip(&expected) {
                worst = worst.max(reference::relative_error(found.view(), expected.view()));
            }
        }
    }
    Ok(worst)
}

/// The reference has no gradients, so the portable ISA stands in for it.
pub fn worst_gradient_error(isa: Isa) -> Result<f64, Failure> {
    let portable = Isa::portable();
    let mut worst = 0f64;
    for (weights, groups, stride) in
        [([61, 18, 3, 3], 1, 1), ([20, 18, 2, 2], 1, 2), ([18, 1, 3, 3], 18, 2)]
    {
        let (size, kernel) = (12, weights[2]);
        let windows = (size - kernel) / stride + 1;
        let axis = Axis { size, windows, kernel, stride, ..Axis::UNIT };
        let (input, output) = ([2, 18, size, size], [2, weights[0], windows, windows]);
        for (task, [first, second, shape]) in [
            (Task::BackwardFilter, [input, output, weights]),
            (Task::BackwardData, [output, weights, input]),
        ] {
            let tensors = [Case::sample(&first, 1), Case::sample(&second, 2)];
            let values =
                tensors.each_ref().map(|tensor| tensor.view().values().expect("they are fp32"));
            let operands = &[first, second].map(|shape| Placement {
                strides: index::strides(&shape).into_iter().map(|stride| stride as isize).collect(),
                shape: shape.to_vec(),
                offset: 0,
            });
            let request = Request {
                task,
                groups,
                axes: &[axis; 2],
                operands,
                shape: &shape,
                channels_last: false,
                nesting: Nesting::Planes,
            };
            let run = |isa| {
                let mut result = vec![0f32; shape.iter().product()];
                Pass::new(&Cpu::new(isa, 1), &request).run(&values, &mut result)?;
                Ok::<_, Failure>(Tensor::vector(result))
            };
            worst = worst.max(reference::relative_error(run(isa)?.view(), run(portable)?.view()));
        }
    }
    Ok(worst)
}

/// A small network with a depth-first chain, a residual, and the kernels between layers.
fn between_layers() -> Case {
    let mut graph = Graph::default();
    let x = graph.add_input("x");
    let expanded = Case::add_conv(&mut graph, x, [18, 18, 1, 1], 1);
    let depthwise = Case::add_conv(&mut graph, expanded, [18, 1, 3, 3], 18);
    let narrow = Case::add_conv(&mut graph, depthwise, [18, 18, 1, 1], 1);
    let sum = graph.add("residual", Binary::Add, &[narrow, depthwise]);
    let mean = graph.add("mean", Case::pool(Statistic::Mean, 3, Case::padded()), &[sum]);
    let global =
        Reduce { statistic: Statistic::Mean, keep_axes: true, default_axes: ReduceAxes::From(2) };
    let gate = graph.add("global", global, &[x]);
    let gate = graph.add("sigmoid", Activation::Sigmoid, &[gate]);
    let gated = graph.add("gate", Binary::Mul, &[mean, gate]);
    let gated = graph.add("gelu", Activation::Gelu, &[gated]);
    let amounts = graph.add_constant(Tensor::vector(vec![0i64, 0, 1, 2, 0, 0, 2, 1]));
    let mirrored = graph.add("mirror", Pad(Edge::Reflect), &[gated, amounts]);
    let softmax =
        graph.add("softmax", Softmax { axis: 1, through_last: false, log: false }, &[mirrored]);
    graph.add_output("softmax", softmax);
    Case { algorithms: Vec::new(), graph, input: Case::sample(&[1, 18, 5, 7], 0) }
}

/// Layer normalisation in a dense layer's prologue, attention, and group normalisation.
fn transformer_block() -> Case {
    let mut graph = Graph::default();
    let x = graph.add_input("x");
    let (product, norm) =
        (MatMul { transposed: [false; 2] }, Standardize { axis: -1, groups: 1, epsilon: 1e-5 });
    let mut y = x;
    for (i, shape) in [[1, 3, 18 * 19 / 3].as_slice(), &[1, 18, 1, 19]].into_iter().enumerate() {
        let sizes =
            graph.add_constant(Tensor::vector(shape.iter().map(|&size| size as i64).collect()));
        y = graph.add("reshape", Reshape::To { zero_copies: false }, &[y, sizes]);
        y = if i == 0 { graph.add("group_norm", norm, &[y]) } else { y };
    }
    y = graph.add("layer_norm", norm, &[y]);
    let [weights, keys, values] =
        [[19, 5], [5, 37], [37, 18]].map(|shape| graph.add_constant(Case::sample(&shape, 1)));
    y = graph.add("queries", product, &[y, weights]);
    y = graph.add("scores", product, &[y, keys]);
    y = graph.add("shares", Softmax { axis: -1, through_last: false, log: false }, &[y]);
    y = graph.add("sums", product, &[y, values]);
    graph.add_output("y", y);
    Case { algorithms: Vec::new(), graph, input: Case::sample(&[1, 18, 1, 19], 0) }
}

#[cfg(test)]
mod tests {
    use fewmul_ir::{Op, Rewriter};

    use super::*;

    /// The cases have a ReLU, which a kernel applies even if it leaves out the pass over stored values.
    #[test]
    fn every_algorithm_applies_an_activation_that_is_no_clamp() {
        let with = |activation: Activation, case: Case| {
            let mut graph = Rewriter::new(&case.graph);
            for (id, node) in case.graph.nodes() {
                let mut node = graph.remap(node);
                if let Op::Activation(clamp @ Activation::Clamp { .. }) = &mut node.op {
                    *clamp = activation;
                }
                graph.replace(id, node);
            }
            Case { graph: graph.finish(), ..case }
        };
        let activations = [Activation::Gelu, Activation::HardSwish];
        for (isa, activation) in
            Isa::available().into_iter().flat_map(|isa| activations.map(|own| (isa, own)))
        {
            let error = worst_error_of(
                Cpu::new(isa, 1),
                conv::self_check_cases().into_iter().map(|case| with(activation, case)),
            );
            assert!(error.as_ref().is_ok_and(|&error| error < 2e-5), "{}: {error:?}", isa.name());
        }
    }
}
