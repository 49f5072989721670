//! Cuts a filter's gradient into WinRS's kernels and segments. It touches no device.

use fewmul_compiler::view::View;
use fewmul_ir::{DType, ops::Axis};
use fewmul_winograd::{
    expected_error,
    winrs::{self, Extent, Nesting, Region},
};

use super::{
    Operand, Report, Request,
    part::{HEIGHTS, Part},
    waves,
};
use crate::{
    Footprint, Format, Gpu,
    lower::{Builder, Lowered, in_groups},
    source::body,
};

/// The most columns in a unit on the matrix units. fp16 rounds each term of a transform, so a longer one would
/// pass its error limit on gradients of 1e-4. It would gain little, since shared memory bounds these kernels.
const LONGEST_UNIT: usize = 4;
/// The error that fp32's accumulators may reach before they are added to a bucket.
const ERROR_BUDGET: f64 = 4e-6;
/// The steps after which they are added in any case. The operands of the other formats have more error than that.
const MOST_STEPS: usize = 512;

/// The buffers that the caller lends are the input, the output's gradient, the result and the buckets.
pub fn plan(gpu: &Gpu, request: &Request) -> (Lowered, Report) {
    let Request { layer, .. } = request;
    let extents = [1, 2].map(|i| {
        let Axis { windows: outputs, kernel, stride, dilation, .. } = layer.axes[i];
        let longest_unit = if gpu.format.uses_matrix_units() { LONGEST_UNIT } else { usize::MAX };
        Extent { outputs, kernel, stride, dilation, longest_unit }
    });
    let part = |region: &Region, height| Part::new(gpu, request, &region.sides[1], height);
    // Most taps of a filter that is wider than its input see only padding. Their gradient is 0, and
    // they would still get a share of the transforms' rounding.
    let is_drowned = gpu.format.uses_matrix_units() && layer.axes[2].span() > layer.axes[2].size;
    let nesting =
        if request.may_transform && !is_drowned { Nesting::Rows } else { Nesting::Direct };
    let regions = winrs::regions(extents, nesting, |region| part(region, HEIGHTS[0]).cost());
    let parts_with = |height| regions.iter().map(move |region| part(region, height));
    // Both kernels add into the same buckets, so the one with more work decides how many there are.
    let partitions = HEIGHTS.map(|height| {
        let main = parts_with(height).max_by(|a, b| a.cost().total_cmp(&b.cost()));
        main.expect("there is an output").partition(gpu)
    });
    let (choice, usual) = waves::fill(&partitions, gpu.device.hardware.multiprocessors);
    let parts = Vec::from_iter(parts_with(HEIGHTS[choice]));
    let segments = gpu.overrides.segments.unwrap_or(usual);

    let mut builder = Builder::new(gpu);
    let mut lend = |index, Operand { view, format }: &Operand| {
        let buffer = builder.lent(index, format.dtype(), view.extent().end as usize);
        View { buffer, ..view.clone() }
    };
    let [input, gradient] = [0, 1].map(|i| in_groups(&lend(i, &request.operands[i]), layer.groups));
    let whole = lend(2, &Operand { view: request.result.clone(), format: Format::Fp32 });
    let size = whole.elements();
    let sizes =
        [&[layer.groups, layer.filters, layer.channels], &layer.axes.map(|axis| axis.kernel)[..]]
            .concat();
    let result = whole.reshape(&sizes).expect("any axis can be split").permute(&[1, 0, 3, 4, 5, 2]);
    let bucket_elements = (segments - 1) * size;
    let buckets =
        if segments > 1 { builder.lent(3, DType::F32, bucket_elements) } else { result.buffer };

    for (i, part) in parts.iter().enumerate() {
        let Part { stretch, points, shape, stages, .. } = part;
        let is_accurate = |steps: &usize| {
            gpu.format.uses_matrix_units()
                || expected_error(stretch.unit.growth(), steps * gpu.format.step_k())
                    <= ERROR_BUDGET
        };
        let accurate_steps = [MOST_STEPS, 128, 32].into_iter().find(is_accurate).unwrap_or(8);
        let most_steps = if gpu.overrides.segments.is_some() { 2 } else { accurate_steps };
        let Footprint { threads, shared_bytes, .. } = part.footprint(gpu);
        let kernel = (builder.writer().matrix(gpu.format).layer(layer))
            .unit(stretch.unit, *points)
            .size("FIRST_COLUMN", stretch.outputs.start)
            .size("END_COLUMN", stretch.outputs.end)
            .size("SPACING", stretch.tiling.dilation)
            .size("ROW_UNITS", part.units)
            .size("SEGMENTS", segments)
            .size("BUCKET_SIZE", size)
            .size("MOST_STEPS", most_steps)
            .number("ADDS", i > 0)
            .block_shape(*shape)
            .number("SLIDES", part.lead > 0)
            .number("STAGES", *stages)
            .number("HAS_SPARE_REGISTERS", part.has_spare_registers(gpu))
            .reads("input", &input)
            .reads("gradient", &gradient)
            .flat("buckets", buckets, true)
            .result(&result)
            .finish(body!("winrs"), segments * part.blocks, threads, shared_bytes);
        builder.emit(kernel);
    }
    if segments > 1 {
        let writer = builder.writer().size("SEGMENTS", segments).size("BUCKET_SIZE", size);
        let writer = writer.flat("buckets", buckets, false).flat("result", result.buffer, true);
        builder.emit(writer.streaming(body!("buckets"), size));
    }

    let names = Vec::from_iter(parts.iter().map(Part::name)).join("+");
    let report = Report {
        algorithm: if names == "direct" { names } else { format!("winograd-{names}") },
        blocks: segments * partitions[choice].blocks,
        resident: partitions[choice].resident,
        segments,
        slides: parts.iter().any(|part| part.lead > 0),
        workspace_bytes: bucket_elements * size_of::<f32>(),
    };
    (builder.into(), report)
}
