//! The shape of WinRS's thread blocks for one stretch of columns, and their cost.

use fewmul_winograd::winrs::{Stretch, Unit};

use super::{Operand, Request, waves::Partition};
use crate::{
    Capacity, Footprint, Gpu, Vendor,
    algorithm::{BlockShape, GemmSize, PATCH_FILTERS, PATCH_PIXELS},
    lower::in_groups,
    occupancy::SCHEDULERS,
    source::aligned_run,
};

/// The most patches of the inputs' rows for each wave of a block. Where the first leaves the device part
/// empty, the second may fill it without a bucket.
pub const HEIGHTS: [usize; 2] = [4, 3];
/// The waves that a block should have. With 64×64 accumulators each, they fill a multiprocessor's registers.
const WAVES: usize = 8;
/// The most neighbouring outputs that the waves of a block take without Winograd.
const MOST_DIRECT_POINTS: usize = 4;

/// The launch for one stretch of columns.
pub struct Part {
    pub stretch: Stretch,
    pub points: usize,
    /// The units in a row of the stretch.
    pub units: usize,
    /// What a block has of each point. Its pixels are the inputs' rows.
    pub shape: BlockShape,
    /// The steps that shared memory holds.
    pub stages: usize,
    /// The thread blocks of one segment.
    pub blocks: usize,
    steps: usize,
}

/// Two if the next step can be copied asynchronously, and shared memory has room for it.
fn stages(gpu: &Gpu, points: usize, shape: BlockShape) -> usize {
    let Capacity { shared_bytes, reserved_bytes, .. } = gpu.device.hardware.capacity;
    let needed = Footprint::winrs(points, shape, 2, gpu.target()).shared_bytes;
    if gpu.target().copies_async && needed + reserved_bytes <= shared_bytes { 2 } else { 1 }
}

/// The largest block for units of so many points. Fewer points leave more waves for each, so that a
/// transformed row is used for more products.
fn largest_shape(gpu: &Gpu, request: &Request, points: usize, height: usize) -> BlockShape {
    let (format, target) = (gpu.format, gpu.target());
    // On Turing and RDNA the operands pass through the registers, which leaves no room for a fourth patch.
    let is_cramped = format.uses_matrix_units() && !target.copies_async && target.wave == 32;
    let tallest = HEIGHTS[usize::from(is_cramped)];
    let shape =
        |waves, height: usize| BlockShape { waves, patches: [height.min(tallest), 2], splits: 1 };
    let twelve_waves = shape([2, 1], 3);
    let has_vectors = |Operand { view, format: own }: &Operand| {
        let run = aligned_run(&in_groups(view, request.layer.groups), own.dtype());
        own.dtype() == format.dtype() && run == format.vector_width()
    };
    // NVIDIA gives twelve waves 168 registers each, which suffice only if no operand has to wait in them.
    let is_copied = request.operands.iter().all(has_vectors) && stages(gpu, 6, twelve_waves) == 2;
    match points {
        1 => shape([4, 2], height),
        4 => shape([2, 1], height),
        6 if is_copied || target.vendor == Vendor::Amd => twelve_waves,
        // Fewer rows would leave the matrix units waiting for the transform of the filters' side.
        _ if format.uses_matrix_units() => shape([1, 1], tallest),
        _ => shape([1, 1], height),
    }
}

impl Part {
    pub fn new(gpu: &Gpu, request: &Request, stretch: &Stretch, height: usize) -> Self {
        let (layer, [deep, down, _]) = (&request.layer, request.layer.axes);
        let channels = layer.channels.next_multiple_of(gpu.format.vector_width());
        let (rows, filters) =
            (deep.kernel * down.kernel * stretch.pieces * channels, layer.filters);
        let counts = [rows.div_ceil(PATCH_PIXELS), filters.div_ceil(PATCH_FILTERS)];
        let most = largest_shape(gpu, request, stretch.unit.points, height);
        let waves = [0, 1].map(|i| counts[i].div_ceil(most.patches[i]).min(most.waves[i]));
        let patches = [0, 1].map(|i| counts[i].div_ceil(waves[i]).min(most.patches[i]));
        let shape = BlockShape { waves, patches, ..most };

        let (points, units) = match stretch.unit {
            Unit::DIRECT => {
                let points = (WAVES / waves[0] / waves[1]).min(MOST_DIRECT_POINTS);
                (points, stretch.outputs.len().div_ceil(points))
            }
            unit => (unit.points, stretch.tiling.count()),
        };
        let k = layer.batch * deep.windows * down.windows * units;
        Self {
            stretch: stretch.clone(),
            points,
            units,
            shape,
            stages: stages(gpu, points, shape),
            blocks: shape.count(&GemmSize { groups: layer.groups, pixels: rows, k, filters }),
            steps: k.div_ceil(gpu.format.step_k()),
        }
    }

    /// For each point of each unit, a block transforms its rows and multiplies them. Six waves take as
    /// long as eight, since two of the schedulers have two.
    pub fn cost(&self) -> f64 {
        let [rows, filters] = self.shape.size();
        let waves = self.points * self.shape.waves[0] * self.shape.waves[1];
        let work = self.blocks * self.units * self.points * (rows + filters + rows * filters / 32);
        work as f64 * waves.next_multiple_of(SCHEDULERS) as f64 / waves as f64
    }

    pub fn footprint(&self, gpu: &Gpu) -> Footprint {
        Footprint::winrs(self.points, self.shape, self.stages, gpu.target())
    }

    pub fn partition(&self, gpu: &Gpu) -> Partition {
        let resident = gpu.device.hardware.resident_blocks(self.footprint(gpu));
        let cost = self.cost() / self.blocks as f64;
        Partition { blocks: self.blocks, resident, steps: self.steps, cost }
    }

    pub fn name(&self) -> String {
        match self.stretch.unit {
            Unit::DIRECT => "direct".to_owned(),
            unit => format!("f({},{})", unit.taps, unit.length()),
        }
    }
}
