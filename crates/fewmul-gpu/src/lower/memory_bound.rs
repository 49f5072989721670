//! Lowers resampling and reductions, which are bound by memory and have kernels of their own.

use fewmul_compiler::{
    CHECKED,
    lowering::{Emit, samplings},
    view::View,
};
use fewmul_ir::{
    NodeId, Op, Tensor,
    ops::{Sampling, Statistic},
};

use super::{
    builder::{Lowering, lifted},
    layers::{Operands, feature_map_operands},
};
use crate::source::{AXES, STREAMING_THREADS, body};

pub fn resample(ctx: &mut Lowering, nodes: &[NodeId]) -> View {
    let (Operands { input, epilogue, result }, tensor) =
        feature_map_operands(ctx, nodes, nodes[nodes.len() - 1], 1);
    let (input, mut given) =
        (ctx.builder.with_unit_channels(input), samplings(ctx.graph, nodes[0]));
    given.splice(..0, vec![None; 3 - given.len()]);
    let unchanged = |size| (0..size).map(|at| [(at, 1.0)]).collect::<Sampling>();
    let all = given.into_iter().zip(&input.shape[2..]);
    let all = all.map(|(own, &size)| own.unwrap_or_else(|| unchanged(size)));

    // `resample.cu` describes the table.
    let (mut table, mut taps) = (Vec::new(), Vec::new());
    let outputs: usize = result.shape[2..5].iter().sum();
    for sampling in all {
        for own in (0..sampling.outputs()).map(|output| sampling.taps(output)) {
            let first = outputs + taps.len() / 2;
            table.extend([first, first + own.len()].map(|at| at as u32));
            taps.extend(own.iter().flat_map(|&(at, by)| [at as u32, (by as f32).to_bits()]));
        }
    }
    let table = ctx.builder.constant(Tensor::vector([table, taps].concat())).buffer;
    let (channels, run) = (result.shape[AXES - 1], 16 / ctx.builder.dtype(&input).bytes());
    let kernel = (ctx.builder.writer().sizes("SIZE", &result.shape[2..5]))
        .size("BATCH", result.shape[0])
        .size("CHANNELS", channels)
        .number("RUN", run)
        .reads("input", &input)
        .flat("table", table, false)
        .epilogue(&epilogue)
        .result(&result)
        .streaming(body!("resample"), result.elements() / channels * channels.div_ceil(run));
    ctx.builder.emit(kernel);
    tensor
}

pub fn reduce(ctx: &mut Lowering, id: NodeId) -> View {
    let node = &ctx.graph[id];
    // The kinds are those of the enum in `reduce.cu`.
    let (kind, epsilon): (usize, _) = match &node.op {
        Op::Reduce(reduce) => {
            let kinds = [Statistic::Max, Statistic::Min, Statistic::Sum, Statistic::Mean];
            (kinds.iter().position(|&kind| kind == reduce.statistic).expect(CHECKED), 0.0)
        }
        Op::Softmax(softmax) => (4 + usize::from(softmax.log), 0.0),
        Op::Standardize(standardize) => (6, standardize.epsilon),
        op => unreachable!("{} takes no statistics", op.name()),
    };
    ctx.reduction(id, |builder, input, result| {
        // Axes of one element would not leave room in the kernel's coordinates for the others.
        let [input, result] = [input, result].map(|view| {
            let (&length, kept) = view.shape.split_last().expect("the reduced axis is there");
            let sizes =
                Vec::from_iter(kept.iter().copied().filter(|&size| size > 1).chain([length]));
            lifted(&view.reshape(&sizes).expect("only axes of one element go"))
        });
        let (length, is_contiguous) = (input.shape[AXES - 1], input.is_unit(AXES - 1));
        let lines = input.elements() / length;
        // Across lines, 16 threads read a whole sector and more. The others share out each line.
        let widest =
            STREAMING_THREADS / if is_contiguous { 1 } else { lines.next_power_of_two().min(16) };
        let along = length.div_ceil(4).next_power_of_two().min(widest);
        let blocks = lines.div_ceil(STREAMING_THREADS / along);
        let kernel = (builder.writer().sizes("SIZE", &input.shape))
            .number("KIND_NUMBER", kind)
            .number("ALONG", along)
            .number("IS_CONTIGUOUS", is_contiguous)
            .float("EPSILON", epsilon)
            .reads("input", &input)
            .epilogue(&[])
            .result(&result)
            .finish(body!("reduce"), blocks, STREAMING_THREADS, 16 * STREAMING_THREADS);
        builder.emit(kernel);
    })
}
