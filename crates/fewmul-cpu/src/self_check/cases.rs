//! Small problems that together reach every kernel.

use fewmul_compiler::{Failure, Goal, Grouping, Plan};
use fewmul_ir::{
    Budget, DType, Graph, Tensor, TypedGraph, index,
    ops::{
        Activation, Axis, Binary, Conv, Edge, Operand, Pad, Padding, Pool, Reduce, ReduceAxes,
        Reshape, Softmax, Statistic, Window,
    },
    reference,
};

use crate::{
    Cpu, Level,
    training::{Nesting, Pass, Placement, Request, Task},
};

fn sample(shape: &[usize], seed: u64) -> Tensor {
    Tensor::sample(DType::F32, shape, seed).expect("the shape is small")
}

fn signs(shape: &[usize], seed: u64) -> Tensor {
    let signs = sample(shape, seed).view().floats().map(|x| x.signum() as f32).collect();
    Tensor::new(shape, signs).expect("the shape is the same")
}

/// The largest error of any output, under any algorithm.
pub fn worst_error(level: Level) -> Result<f64, Failure> {
    let algorithms = ["direct", "winograd-f2", "winograd-f4", "winograd-f6", "winograd-planar"];
    let input = sample(&[1, 18, 5, 7], 0);
    let on_floats = graph_error(level, &every_kernel(), &input, &algorithms.map(Some))?;
    let on_bits = graph_error(level, &bit_kernels(), &signs(&[1, 3, 2, 17], 0), &[None])?;
    Ok(on_floats.max(on_bits))
}

fn graph_error(
    level: Level,
    graph: &Graph,
    input: &Tensor,
    algorithms: &[Option<&str>],
) -> Result<f64, Failure> {
    let expected = reference::run(graph, &[input.view()])?;
    let typed = TypedGraph::infer(
        graph,
        &[Operand { ty: &input.view().into(), value: None }],
        Budget::UNLIMITED,
    )?;
    let mut worst = 0f64;
    for &preferred in algorithms {
        let found = Plan::build(
            &Cpu::new(level, 1),
            &typed,
            &Goal { preferred, grouping: Grouping::Greedy, ..Goal::default() },
            Budget::UNLIMITED,
        )?
        .run(&[input.view()])?;
        let errors =
            found.iter().zip(&expected).map(|(a, b)| reference::relative_error(a.view(), b.view()));
        worst = errors.fold(worst, f64::max);
    }
    Ok(worst)
}

/// The reference has no gradients, so the portable level stands in for it.
pub fn worst_gradient_error(level: Level) -> Result<f64, Failure> {
    let portable = Level::portable();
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
            let tensors = [sample(&first, 1), sample(&second, 2)];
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
            let run = |level| {
                let mut result = vec![0f32; shape.iter().product()];
                Pass::new(&Cpu::new(level, 1), &request).run(&values, &mut result)?;
                Ok::<_, Failure>(Tensor::vector(result))
            };
            worst = worst.max(reference::relative_error(run(level)?.view(), run(portable)?.view()));
        }
    }
    Ok(worst)
}

/// A small network that has every kernel, with whole and partial vectors and the widest panel.
fn every_kernel() -> Graph {
    let mut graph = Graph::default();
    let x = graph.add_input("x");
    let padded = Window { padding: Padding::SameUpper, ..Window::default() };
    let conv = |graph: &mut Graph, x, shape: [usize; 4], groups| {
        let operands = [&shape[..], &shape[..1]]
            .map(|shape| graph.add_constant(sample(shape, shape.len() as u64)));
        graph.add("conv", Conv { window: padded.clone(), groups }, &[x, operands[0], operands[1]])
    };
    let pool = |statistic, size, window| Pool {
        statistic,
        kernel: vec![size; 2],
        window,
        ceil: false,
        count_padding: false,
    };

    // Winograd's results on the last rows have to be mended.
    let fade = |graph: &mut Graph, x, rows: usize| {
        let gains = (0..rows).map(|row| if row < rows / 2 { 1f32 } else { 1.0 / 128.0 }).collect();
        let gains = graph.add_constant(Tensor::new([rows, 1], gains).expect("one for each row"));
        graph.add("fade", Binary::Mul, &[x, gains])
    };

    let faded = fade(&mut graph, x, 5);
    let wide = conv(&mut graph, faded, [61, 18, 3, 3], 1);
    let wide = graph.add("relu", Activation::RELU, &[wide]);
    let halve = pool(Statistic::Max, 2, Window { strides: vec![2; 2], ..Window::default() });
    let halved = graph.add("halve", halve, &[wide]);
    for (shape, groups) in [([2, 18, 1, 3], 1), ([2, 18, 5, 5], 1), ([18, 1, 2, 2], 18)] {
        let other = conv(&mut graph, x, shape, groups);
        graph.add_output("other", other);
    }
    let shape = graph.add_constant(Tensor::vector(vec![1i64, 3, 10, 21]));
    let picture = graph.add("picture", Reshape::To { zero_copies: false }, &[x, shape]);
    let picture = fade(&mut graph, picture, 10);
    let stem = conv(&mut graph, picture, [20, 3, 3, 3], 1);
    graph.add_output("stem", stem);
    // Enough channels for a pair of the widest vectors, a single one and a partial one.
    let expanded = conv(&mut graph, x, [61, 18, 1, 1], 1);
    let paired = conv(&mut graph, expanded, [61, 1, 3, 3], 61);
    graph.add_output("paired", paired);
    let depthwise = conv(&mut graph, x, [18, 1, 3, 3], 18);
    let narrow = conv(&mut graph, depthwise, [18, 18, 1, 1], 1);
    let sum = graph.add("residual", Binary::Add, &[narrow, depthwise]);
    let mean = graph.add("mean", pool(Statistic::Mean, 3, padded.clone()), &[sum]);
    let global =
        Reduce { statistic: Statistic::Mean, keep_axes: true, default_axes: ReduceAxes::From(2) };
    let gate = graph.add("global", global, &[x]);
    let gate = graph.add("sigmoid", Activation::Sigmoid, &[gate]);
    let gated = graph.add("gate", Binary::Mul, &[mean, gate]);
    graph.add_output("halved", halved);
    let gated = graph.add("gelu", Activation::Gelu, &[gated]);
    let amounts = graph.add_constant(Tensor::vector(vec![0i64, 0, 1, 2, 0, 0, 2, 1]));
    let mirrored = graph.add("mirror", Pad(Edge::Reflect), &[gated, amounts]);
    let softmax =
        graph.add("softmax", Softmax { axis: 1, through_last: false, log: false }, &[mirrored]);
    graph.add_output("softmax", softmax);
    graph
}

/// Three layers with signs between them. Their sums are integers, and some are zero.
fn bit_kernels() -> Graph {
    let mut graph = Graph::default();
    let mut x = graph.add_input("x");
    let conv =
        Conv { window: Window { padding: Padding::SameUpper, ..Window::default() }, groups: 1 };
    for (i, shape) in [[40, 3, 2, 2], [35, 40, 1, 3], [3, 35, 1, 1]].into_iter().enumerate() {
        let operands = [
            if i == 0 { x } else { graph.add("sign", Activation::Sign, &[x]) },
            graph.add_constant(signs(&shape, 1)),
        ];
        x = graph.add("conv", conv.clone(), &operands);
    }
    graph.add_output("y", x);
    graph
}
