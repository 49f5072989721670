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
    Capacity, Footprint, Format, Gpu,
    algorithm::{BlockShape, GemmSize, PATCH_FILTERS, PATCH_PIXELS},
    lower::{Builder, Lowered, in_groups},
    source::body,
};

/// The waves that a block should have. With 64×64 accumulators each, they fill a multiprocessor's registers.
const WAVES: usize = 8;
/// The most neighbouring outputs that the waves of a block take without Winograd.
const MOST_DIRECT_POINTS: usize = 4;
/// The most columns in a unit on the matrix units. fp16 rounds each term of a transform, so a longer one would
/// pass its error limit on gradients of 1e-4. It would gain little, since shared memory bounds these kernels.
const LONGEST_UNIT: usize = 4;
/// The error that fp32's accumulators may reach before they are added to a bucket.
const ERROR_BUDGET: f64 = 4e-6;
/// The steps after which they are added in any case. The operands of the other formats have more error than that.
const MOST_STEPS: usize = 512;

/// The most patches of the inputs' rows for each wave of a block. Where the first leaves the device part
/// empty, the second may fill it without a bucket.
const HEIGHTS: [usize; 2] = [4, 3];

/// The launch for one stretch of columns.
struct Part {
    stretch: Stretch,
    points: usize,
    /// The units in a row of the stretch.
    units: usize,
    /// What a block has of each point. Its pixels are the inputs' rows.
    shape: BlockShape,
    /// The thread blocks of one segment.
    blocks: usize,
    steps: usize,
}

impl Part {
    fn new(gpu: &Gpu, layer: &Geometry, stretch: &Stretch, height: usize) -> Self {
        let [deep, down, _] = layer.axes;
        let channels = layer.channels.next_multiple_of(gpu.format.vector_width());
        let rows = deep.kernel * down.kernel * stretch.pieces * channels;
        let counts = [rows.div_ceil(PATCH_PIXELS), layer.filters.div_ceil(PATCH_FILTERS)];
        // Fewer points leave more waves for each, so that a transformed row is used for more products. Twelve
        // waves have the registers for only three patches down, and eight transforms feed no fewer than four.
        let (most_waves, height) = match stretch.unit.points {
            1 => ([4, 2], height),
            4 => ([2, 1], height),
            6 => ([2, 1], height.min(3)),
            _ if gpu.format.uses_matrix_units() => ([1, 1], HEIGHTS[0]),
            _ => ([1, 1], height),
        };
        let most_patches = [height, 2];
        let waves = [0, 1].map(|i| counts[i].div_ceil(most_patches[i]).min(most_waves[i]));
        let patches = [0, 1].map(|i| counts[i].div_ceil(waves[i]).min(most_patches[i]));
        let shape = BlockShape { waves, patches, splits: 1 };

        let (points, units) = match stretch.unit {
            Unit::DIRECT => {
                let points = (WAVES / waves[0] / waves[1]).min(MOST_DIRECT_POINTS);
                (points, stretch.outputs.len().div_ceil(points))
            }
            unit => (unit.points, stretch.tiling.count()),
        };
        let k = layer.batch * deep.windows * down.windows * units;
        let blocks = shape.count(&GemmSize {
            groups: layer.groups,
            pixels: rows,
            k,
            filters: layer.filters,
        });
        let steps = k.div_ceil(gpu.format.step_k());
        Self { stretch: stretch.clone(), points, units, shape, blocks, steps }
    }

    /// For each point of each unit, a block transforms its rows and multiplies them.
    fn cost(&self) -> f64 {
        let [rows, filters] = self.shape.size();
        (self.blocks * self.units * self.points * (rows + filters + rows * filters / 32)) as f64
    }

    /// Two if the next step can be copied asynchronously, and shared memory has room for it.
    fn stages(&self, gpu: &Gpu) -> usize {
        let Capacity { shared_bytes, reserved_bytes, .. } = gpu.device.hardware.capacity;
        let needed = Footprint::winrs(self.points, self.shape, 2, gpu.target()).shared_bytes;
        if gpu.target().copies_async && needed + reserved_bytes <= shared_bytes { 2 } else { 1 }
    }

    fn footprint(&self, gpu: &Gpu) -> Footprint {
        Footprint::winrs(self.points, self.shape, self.stages(gpu), gpu.target())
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
        let longest_unit = if gpu.format.uses_matrix_units() { LONGEST_UNIT } else { usize::MAX };
        Extent { outputs, kernel, stride, dilation, longest_unit }
    });
    let part = |region: &Region, height| Part::new(gpu, layer, &region.sides[1], height);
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
        let Part { stretch, points, shape, .. } = part;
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
            .number("STAGES", part.stages(gpu))
            .number("HAS_SPARE_REGISTERS", gpu.target().has_small_fragments(gpu.format))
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
