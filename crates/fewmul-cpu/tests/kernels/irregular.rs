//! Searches, gathers, samplings, recurrences and wide types.

use fewmul_compiler::{Goal, Grouping, Plan};
use fewmul_cpu::{Cpu, Isa};
use fewmul_ir::{
    Budget, DType, NodeId, Tensor,
    ops::{
        Activation, Addressing, ArgMax, Binary, Cast, Cell, Concat, CumSum, Edge, Fourier, Gather,
        GridSample, Interpolation, LocalResponse, Pick, Recurrent, Reduce, ReduceAxes, RoiAlign,
        Rounding, Scatter, Statistic, TopK, Transpose, Where,
    },
    reference,
};
use proptest::{prelude::*, sample::select};

use crate::harness::*;

const NUMBERS: [DType; 8] =
    [DType::F32, DType::F64, DType::I8, DType::U8, DType::U16, DType::I32, DType::U32, DType::I64];

fn shape_with_axes() -> impl Strategy<Value = Vec<usize>> {
    any_shape().prop_filter("a scalar has no axis", |shape| !shape.is_empty())
}

/// Whole numbers from `range`, times `factor`, as int64.
fn drawn(shape: &[usize], range: std::ops::Range<i64>, factor: i64, seed: u64) -> Tensor {
    let noise = Tensor::sample(DType::F64, shape, seed).unwrap();
    let count = (range.end - range.start) as f64;
    let pick = |x: &f64| {
        (range.start + ((x / 12f64.sqrt() + 0.5) * count).min(count - 1.0) as i64) * factor
    };
    Tensor::new(shape, noise.values::<f64>().unwrap().iter().map(pick).collect()).unwrap()
}

/// An input whose axes lie in memory in reverse order, if `is_turned`.
fn fed(net: &mut Net, tensor: Tensor, is_turned: bool) -> NodeId {
    if !is_turned {
        return net.feed(tensor);
    }
    let node =
        fewmul_ir::Node { names: Vec::new(), op: Transpose(None).into(), inputs: Vec::new() };
    let turned = net.feed(reference::evaluate_tensors(&node, [&tensor]).unwrap());
    net.op(Transpose(None), &[turned])
}

fn floats(shape: &[usize], seed: u64, change: impl Fn(usize, f32) -> f32) -> Tensor {
    let values = Tensor::sample(DType::F32, shape, seed).unwrap().into_values().unwrap();
    Tensor::new(shape, values.into_iter().enumerate().map(|(i, x)| change(i, x)).collect()).unwrap()
}

/// As `check_on_cpu`, but a result that is no float has to be equal.
fn check(net: &Net, threads: usize) {
    let expected =
        reference::run(&net.graph, &Vec::from_iter(net.inputs.iter().map(Tensor::view))).unwrap();
    let is_near = within(net, TOLERANCE);
    let plans = net.run_each(&[None], threads, Grouping::Cheapest, |found, context| {
        is_near(found, context);
        for (found, expected) in
            found.iter().zip(&expected).filter(|(own, _)| !own.dtype().is_float())
        {
            assert_eq!(found, expected, "{context}\n{}", net.graph);
        }
    });
    assert!(plans.iter().flatten().all(|step| step.device == "cpu"), "{plans:?}");
}

proptest! {
    #![proptest_config(config(48))]

    #[test]
    fn arithmetic_and_casts(shape in shape_with_axes(), dtype in select(&NUMBERS[1..]), turned: bool, seed: u64, threads in threads()) {
        use Binary::*;
        let mut net = Net::default();
        // The factor takes int64 past what float64 holds exactly, and makes the narrow types wrap.
        let a = drawn(&shape, -90..90, if dtype.is_float() { 3 } else { (1 << 55) + 1_000_003 }, seed);
        let a = fed(&mut net, a.cast(dtype), turned);
        let b = net.feed(drawn(&shape[shape.len() / 2..], 1..70, if seed % 2 == 0 { 1 } else { -1 }, !seed).cast(dtype));
        let bits = [And, Or, Xor, ShiftLeft, ShiftRight].into_iter().filter(|_| !dtype.is_float());
        let mut results = Vec::from_iter([Add, Sub, Mul, Div, Mod, Rem, Max, Min, Equal, Less, GreaterOrEqual].into_iter().chain(bits).map(|op| net.op(op, &[a, b])));
        results.push(net.op(Where, &[results[9], a, b]));
        results.push(net.op(Concat(0), &[a, results[0]]));
        results.extend([Activation::Abs, Activation::Neg, Activation::Sign, Activation::RELU].map(|op| net.op(op, &[a])));
        results.extend(NUMBERS.into_iter().chain([DType::Bool, DType::I16]).map(|to| net.op(Cast::To(to), &[a])));
        results.into_iter().for_each(|y| net.output(y));
        check(&net, threads);
    }

    #[test]
    fn searches(shape in shape_with_axes(), dtype in select(&[DType::F32, DType::F64, DType::U8, DType::I32, DType::I64][..]), flags: [bool; 4], seed: u64, threads in threads()) {
        let [turned, largest, last, has_nan] = flags;
        let (mut net, axis) = (Net::default(), seed as usize % shape.len());
        // Few distinct values make ties.
        let mut x = drawn(&shape, -6..6, 1, seed).cast(dtype);
        if dtype.is_float() {
            let values = x.cast(DType::F32).into_values::<f32>().unwrap();
            let blemish = |(i, &x): (usize, &f32)| if has_nan && i % 23 == 5 { f32::NAN } else if i % 2 == 0 { -x } else { x };
            x = Tensor::new(&*shape, values.iter().enumerate().map(blemish).collect()).unwrap().cast(dtype);
        }
        let (x, count) = (fed(&mut net, x, turned), net.integers(&[1 + (seed >> 8) as i64 % shape[axis] as i64]));
        let winner = net.op(ArgMax { axis: axis as i64, keep_axis: seed % 3 == 0, largest, last }, &[x]);
        let leaders = net.op(TopK { axis: axis as i64, largest }, &[x, count]);
        [winner, leaders].into_iter().for_each(|y| net.output(y));
        check(&net, threads);
    }

    #[test]
    fn gathers_and_scatters(shape in shape_with_axes(), dtype in select(&[DType::F32, DType::F64, DType::I32, DType::I64][..]), turned: bool, seed: u64, threads in threads()) {
        let (mut net, axis) = (Net::default(), seed as usize % shape.len());
        let x = fed(&mut net, drawn(&shape, -50..50, 1, seed).cast(dtype), turned);
        let within = |size: usize| -(size as i64)..size as i64;
        let listed = net.feed(drawn(&[3, 2], within(shape[axis]), 1, seed).cast(DType::I32));
        let mut own_shape = Vec::from_iter(shape.iter().map(|size| size.div_ceil(2)));
        own_shape[axis] = 3;
        let each = net.feed(drawn(&own_shape, within(shape[axis]), 1, !seed));
        let least = *shape[..=axis].iter().min().unwrap();
        let tuples = net.feed(drawn(&[2, 3, axis + 1], within(least), 1, seed));
        let y = net.op(Gather(axis as i64), &[x, listed]);
        net.output(y);
        for (addressing, indices) in [(Addressing::Elements(axis as i64), each), (Addressing::Tuples(0), tuples)] {
            let picked = net.op(Pick(addressing), &[x, indices]);
            let updates = net.op(Activation::Neg, &[picked]);
            for reduction in [None, Some(Statistic::Sum), Some(Statistic::Max), Some(Statistic::Min), Some(Statistic::Product)] {
                let y = net.op(Scatter { addressing, reduction }, &[x, indices, updates]);
                net.output(y);
            }
        }
        check(&net, threads);
    }

    #[test]
    fn running_sums_and_totals(shape in shape_with_axes(), dtype in select(&NUMBERS[..]), flags: [bool; 3], seed: u64, threads in threads()) {
        let ([turned, exclusive, reverse], mut net) = (flags, Net::default());
        let x = fed(&mut net, drawn(&shape, 0..3, 1, seed).cast(dtype), turned);
        let axis = net.integers(&[(seed as usize % shape.len()) as i64]);
        for product in [false, true] {
            let y = net.op(CumSum { exclusive, reverse, product }, &[x, axis]);
            net.output(y);
        }
        let logs = dtype.is_float().then_some(Statistic::LogSumExp);
        for statistic in [Statistic::Sum, Statistic::Mean, Statistic::Max, Statistic::Min, Statistic::Product].into_iter().chain(logs) {
            let y = net.op(Reduce { statistic, keep_axes: reverse, default_axes: ReduceAxes::None }, &[x, axis]);
            net.output(y);
        }
        check(&net, threads);
    }

    #[test]
    fn grid_samples(
        channels in channels(), sizes in prop::collection::vec(1..9usize, 1..4), flags: [bool; 4], seed: u64, threads in threads(),
        interpolation in select(&[Interpolation::Linear, Interpolation::Linear, Interpolation::Nearest(Rounding::HalfEven), Interpolation::Cubic(-0.75)][..]),
        edge in select(&[Edge::Constant, Edge::Repeat, Edge::Reflect][..]),
    ) {
        let ([turned, align_corners, in_pixels, is_blemished], mut net) = (flags, Net::default());
        let is_blemished = is_blemished && !matches!(interpolation, Interpolation::Cubic(_));
        let x = floats(&[&[2, channels], &sizes[..]].concat(), seed, |i, x| if is_blemished && i % 37 == 3 { f32::INFINITY } else { x });
        // Some points lie on whole pixels, and some far outside.
        let grid = floats(&[&[2], &[5, 3, 2][..sizes.len()], &[sizes.len()]].concat(), !seed, |i, x| match i % 11 {
            0..3 => x.round(),
            3 => x * 100.0,
            4 if is_blemished => f32::NAN,
            _ => x,
        });
        let operands = [fed(&mut net, x, turned), net.feed(grid)];
        let y = net.op(GridSample { interpolation, edge, align_corners, in_pixels }, &operands);
        net.output(y);
        check(&net, threads);
    }

    #[test]
    fn regions_and_local_responses(channels in channels(), samples in 0..3usize, size in 1..9usize, flags: [bool; 3], seed: u64, threads in threads()) {
        let ([is_nhwc, half_pixel, max], mut net) = (flags, Net::default());
        let x = operand(&mut net, &[2, channels, 7, 9], is_nhwc);
        let regions = net.feed(floats(&[5, 4], seed, |i, x| x * 5.0 + if i % 4 < 2 { 4.0 } else { 13.0 }));
        let images = net.feed(drawn(&[5], 0..2, 1, seed));
        let pooled = net.op(RoiAlign { bins: [2, 3], samples, scale: 0.5, half_pixel, max }, &[x, regions, images]);
        let normal = net.op(LocalResponse { size, alpha: 0.3, beta: 0.75, bias: if max { 2.0 } else { 0.0 } }, &[x]);
        [pooled, normal].into_iter().for_each(|y| net.output(y));
        check(&net, threads);
    }

    #[test]
    fn fourier_transforms(length in 2..40usize, points in prop::option::of(1..48i64), axis in 0..3usize, flags: [bool; 4], threads in threads()) {
        let ([turned, inverse, onesided, is_complex], mut net, mut shape) = (flags, Net::default(), [2, 3, 2, 1]);
        (shape[axis], shape[3]) = (length, if is_complex && (inverse || !onesided) { 2 } else { 1 });
        let x = fed(&mut net, floats(&shape, 1, |_, x| x).cast(if length % 3 == 0 { DType::F64 } else { DType::F32 }), turned);
        let operands = [x, net.integers(points.as_slice()), net.integers(&[axis as i64])];
        let y = net.op(Fourier { inverse, onesided }, &operands);
        net.output(y);
        check(&net, threads);
    }

    #[test]
    fn recurrent_layers(hidden in channels(), batch in 1..5usize, directions in 1..3usize, kind in 0..5usize, given in 2..8usize, seed: u64, threads in threads()) {
        let cells = [Cell::Plain, Cell::Gru { reset_last: false }, Cell::Gru { reset_last: true }, Cell::Lstm { coupled: false }, Cell::Lstm { coupled: true }];
        let (cell, mut net) = (cells[kind], Net::default());
        let (width, state) = (cell.gates() * hidden, [directions, batch, hidden]);
        let weights = floats(&[directions, width, hidden], seed, |_, x| x / (hidden as f32).sqrt());
        let mut operands = vec![
            net.input(&[4, batch, directions * width]),
            if seed % 2 == 0 { net.feed(weights) } else { net.graph.add_constant(weights) },
            net.constant(&[directions, 2 * width]),
            net.feed(drawn(&[batch], 0..5, 1, seed).cast(DType::I32)),
            net.input(&state),
            net.input(&state),
            net.constant(&[directions, 3 * hidden]),
        ];
        operands.truncate(if kind < 3 { given.min(5) } else { given });
        let functions = [Activation::Sigmoid, Activation::Tanh, Activation::Softsign];
        let directions = Vec::from_iter((0..directions).map(|i| (i == 1 || seed % 3 == 0, functions)));
        let clip = if seed % 5 == 0 { 0.8 } else { f32::INFINITY };
        let y = net.op(Recurrent { cell, directions, clip, rounds_state: false }, &operands);
        net.output(y);
        check(&net, threads);
    }
}

#[test]
fn long_rows_are_searched_in_several_tasks_and_rounds() {
    let mut net = Net::default();
    let (x, count) =
        (net.feed(drawn(&[5, 9000], 0..3000, 1, 1).cast(DType::F32)), net.integers(&[100]));
    for axis in [0, 1] {
        let y = net.op(ArgMax { axis, keep_axis: false, largest: true, last: false }, &[x]);
        net.output(y);
    }
    let y = net.op(TopK { axis: 1, largest: true }, &[x, count]);
    let positions = net.feed(drawn(&[7001], -9000..9000, 1, 2));
    let picked = net.op(Gather(1), &[x, positions]);
    [y, picked].into_iter().for_each(|y| net.output(y));
    check(&net, 3);
}

#[test]
fn bad_data_ends_a_run_with_the_nodes_error_and_the_next_run_works() {
    let cases: [(fewmul_ir::Op, i64, &str); 3] = [
        (Gather(0).into(), 4, "index 4 is outside an axis of 4"),
        (Pick(Addressing::Elements(0)).into(), -5, "index -5 is outside an axis of 4"),
        (Binary::Div.into(), 0, "integer division by zero"),
    ];
    for (op, bad, message) in cases {
        let mut net = Net::default();
        let operands = [vec![1i64, 2, 3, 4], vec![1; 4]].map(|own| net.feed(Tensor::vector(own)));
        let y = net.op(op, &operands);
        net.output(y);
        let (cpu, typed) =
            (Cpu::new(Isa::available()[0], 2), infer(&net.graph, &net.inputs).unwrap());
        let plan = Plan::build(&cpu, &typed, &Goal::default(), Budget::UNLIMITED).unwrap();
        let error = plan
            .run(&[net.inputs[0].view(), Tensor::vector(vec![1, 1, bad, 1]).view()])
            .unwrap_err();
        assert!(format!("{error:?}").contains(message), "{error:?}");
        assert!(plan.run(&[net.inputs[0].view(), net.inputs[1].view()]).is_ok());
    }
}
