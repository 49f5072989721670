//! Cuts a filter's gradient into WinRS's kernels and segments. It touches no device.

use fewmul_compiler::{geometry::Geometry, view::View};
use fewmul_ir::{DType, ops::Axis};
use fewmul_winograd::{
    expected_error,
    winrs::{self, Extent, Nesting, Region, Stretch, Unit},
};

use super::{
    Operand, Report, Request,
    waves::{self, Partition},
};
use crate::{
    Footprint, Format, Gpu,
    algorithm::{PATCH_FILTERS, PATCH_PIXELS},
    lower::{Builder, Lowered, in_groups},
    source::body,
};

/// The neighbouring outputs that the waves of a block take without Winograd.
const DIRECT_POINTS: usize = 4;
/// The error that the accumulators may reach before they are added to a bucket.
const ERROR_BUDGET: f64 = 4e-6;

/// The most patches of the inputs' rows in a block. Where the first leaves a wave part empty, the second
/// may fill it without a bucket.
const HEIGHTS: [usize; 2] = [4, 3];

/// The launch for one stretch of columns.
struct Part {
    stretch: Stretch,
    points: usize,
    /// The units in a row of the stretch.
    units: usize,
    /// The patches of a block, for the inputs' rows and the filters.
    patches: [usize; 2],
    /// The thread blocks of one segment.
    blocks: usize,
    steps: usize,
}

impl Part {
    fn new(gpu: &Gpu, layer: &Geometry, stretch: &Stretch, height: usize) -> Self {
        let [deep, down, _] = layer.axes;
        let (points, units) = match stretch.unit {
            Unit::DIRECT => (DIRECT_POINTS, stretch.outputs.len().div_ceil(DIRECT_POINTS)),
            unit => (unit.points, stretch.tiling.count()),
        };
        let rows = deep.kernel * down.kernel * stretch.pieces * layer.channels;
        let counts = [rows.div_ceil(PATCH_PIXELS), layer.filters.div_ceil(PATCH_FILTERS)];
        let patches = [counts[0].min(height), counts[1].min(2)];
        let blocks = layer.groups * counts[0].div_ceil(patches[0]) * counts[1].div_ceil(patches[1]);
        let steps =
            (layer.batch * deep.windows * down.windows * units).div_ceil(gpu.format.step_k());
        Self { stretch: stretch.clone(), points, units, patches, blocks, steps }
    }

    /// For each point of each unit, a block transforms its rows and multiplies them.
    fn cost(&self) -> f64 {
        let [rows, filters] = [self.patches[0] * PATCH_PIXELS, self.patches[1] * PATCH_FILTERS];
        (self.blocks * self.units * self.points * (rows + filters + rows * filters / 32)) as f64
    }

    fn footprint(&self, gpu: &Gpu) -> Footprint {
        Footprint::winrs(self.points, self.patches, gpu.target())
    }

    fn partition(&self, gpu: &Gpu) -> Partition {
        let resident = gpu.device.hardware.resident_blocks(self.footprint(gpu));
        let cost = self.cost() / self.blocks as f64;
        Partition { blocks: self.blocks, resident, steps: self.steps, cost }
    }

    fn name(&self) -> String {
        match self.stretch.unit {
            Unit::DIRECT => "direct".to_owned(),
            unit => format!("f({},{})", unit.taps, unit.length()),
        }
    }
}

/// The buffers that the caller lends are the input, the output's gradient, the result and the buckets.
pub fn plan(gpu: &Gpu, request: &Request) -> (Lowered, Report) {
    let Request { layer, .. } = request;
    let extents = [1, 2].map(|i| {
        let Axis { windows: outputs, kernel, stride, dilation, .. } = layer.axes[i];
        Extent { outputs, kernel, stride, dilation }
    });
    let part = |region: &Region, height| Part::new(gpu, layer, &region.sides[1], height);
    // Most taps of a filter that is wider than its input see only padding. Their gradient is 0, and
    // they would still get a share of the transforms' rounding.
    let is_drowned = gpu.format == Format::Fp16 && layer.axes[2].span() > layer.axes[2].size;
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
        let Part { stretch, points, patches, .. } = part;
        let is_accurate = |steps: &usize| {
            expected_error(stretch.unit.growth(), steps * gpu.format.step_k()) <= ERROR_BUDGET
        };
        let accurate_steps = [512, 128, 32].into_iter().find(is_accurate).unwrap_or(8);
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
            .number("PATCHES_DOWN", patches[0])
            .number("PATCHES_ACROSS", patches[1])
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
        workspace_bytes: bucket_elements * size_of::<f32>(),
    };
    (builder.into(), report)
}
