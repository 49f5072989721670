//! The shape of WinRS's thread blocks for one stretch of columns, and their cost.

use fewmul_winograd::winrs::{Stretch, Unit};

use super::{Operand, Request, waves::Partition};
use crate::{
    Capacity, Footprint, Format, Gpu, Matrix, Vendor,
    algorithm::{BlockShape, PATCH_FILTERS, PATCH_PIXELS},
    lower::in_groups,
    occupancy::SCHEDULERS,
    source::is_vectorisable,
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
    /// If the steps slide down the image, the vertical taps after the first, which need no transform of their
    /// own. See `kernels/winrs/units.h`.
    pub lead: usize,
    /// The steps that shared memory holds.
    pub stages: usize,
    /// The thread blocks of one segment.
    pub blocks: usize,
    steps: usize,
}

/// Whether both operands can be fetched by whole vectors.
fn has_vectors(request: &Request, format: Format) -> bool {
    request.operands.iter().all(|Operand { view, format: own }| {
        is_vectorisable(&in_groups(view, request.layer.groups), own.dtype(), format)
    })
}

impl Part {
    /// The cheapest launch whose waves are at most `height` patches high.
    pub fn new(gpu: &Gpu, request: &Request, stretch: &Stretch, height: usize) -> Self {
        let (format, target, down) = (gpu.format, gpu.target(), request.layer.axes[1]);
        // On Turing and RDNA the operands pass through the registers, which leaves no room for a fourth patch.
        let is_cramped = format.uses_matrix_units() && !target.copies_async && target.wave == 32;
        let tallest = HEIGHTS[usize::from(is_cramped)];
        // Fewer points leave more waves for each, so that a transformed row is used for more products.
        let (waves, height) = match stretch.unit.points {
            1 => ([4, 2], height.min(tallest)),
            4 => ([2, 1], height.min(tallest)),
            6 => ([2, 1], 3),
            // Fewer rows would leave the matrix units waiting for the transform of the filters' side.
            _ if target.matrix_for(format) == Some(Matrix::Wmma) => ([1, 1], HEIGHTS[0]),
            _ => ([1, 1], if format.uses_matrix_units() { tallest } else { height }),
        };
        let within = |waves, height, lead| Self::within(gpu, request, stretch, waves, height, lead);
        let can_slide = format.uses_matrix_units()
            && stretch.unit.points < 8
            && (2..=3).contains(&down.kernel)
            && down.stride == 1
            && down.windows.is_multiple_of(down.dilation);
        let sliding = can_slide.then(|| within(waves, down.kernel, down.kernel - 1));
        let narrow = (stretch.unit.points == 6).then(|| within([1, 1], tallest, 0));
        let all = [within(waves, height, 0)].into_iter().chain(sliding).chain(narrow);
        // NVIDIA gives twelve waves 168 registers each. Those suffice if a thread has only one operand, as when
        // they slide, or if both are halves that do not wait in registers.
        let fits = |part: &Self| {
            let is_light = part.stages == 2
                && (part.lead > 0 || format == Format::Fp16 && has_vectors(request, format));
            part.waves() <= WAVES || target.vendor == Vendor::Amd || is_light
        };
        let cheapest = all.filter(fits).min_by(|a, b| a.cost().total_cmp(&b.cost()));
        cheapest.expect("only six points can have twelve waves, and those can be narrow")
    }

    /// With as many of `most_waves` for each point, and of `height` patches for each wave, as the layer fills.
    fn within(
        gpu: &Gpu,
        Request { layer, .. }: &Request,
        stretch: &Stretch,
        most_waves: [usize; 2],
        height: usize,
        lead: usize,
    ) -> Self {
        let [deep, down, _] = layer.axes;
        let channels = layer.channels.next_multiple_of(gpu.format.vector_width());
        let rows = deep.kernel * (down.kernel - lead) * stretch.pieces * channels;
        let counts = [rows.div_ceil(PATCH_PIXELS), layer.filters.div_ceil(PATCH_FILTERS)];
        let most_patches = [height - lead, 2];
        let waves = [0, 1].map(|i| counts[i].div_ceil(most_patches[i]).min(most_waves[i]));
        let patches = [0, 1].map(|i| counts[i].div_ceil(waves[i]).min(most_patches[i]));
        let [blocks_down, blocks_across] =
            [0, 1].map(|i| counts[i].div_ceil(waves[i] * patches[i]));

        let (points, units) = match stretch.unit {
            Unit::DIRECT => {
                let points = (WAVES / waves[0] / waves[1]).min(MOST_DIRECT_POINTS);
                (points, stretch.outputs.len().div_ceil(points))
            }
            unit => (unit.points, stretch.tiling.count()),
        };
        let phases = if lead > 0 { down.dilation } else { down.windows };
        let strips = (layer.batch * deep.windows * phases * units).div_ceil(gpu.format.step_k());
        let staged = Self {
            stretch: stretch.clone(),
            points,
            units,
            shape: BlockShape { waves, patches: [patches[0] + lead, patches[1]], splits: 1 },
            lead,
            stages: 2,
            blocks: layer.groups * blocks_down * blocks_across,
            steps: strips * (down.windows / phases + lead),
        };
        let Capacity { shared_bytes, reserved_bytes, .. } = gpu.device.hardware.capacity;
        let has_room = staged.footprint(gpu).shared_bytes + reserved_bytes <= shared_bytes;
        Self { stages: if gpu.target().copies_async && has_room { 2 } else { 1 }, ..staged }
    }

    fn waves(&self) -> usize {
        self.points * self.shape.waves[0] * self.shape.waves[1]
    }

    /// The rows of the input that a block fetches and transforms in a step.
    fn new_rows(&self) -> usize {
        self.shape.waves[0] * (self.shape.patches[0] - self.lead) * PATCH_PIXELS
    }

    /// For each point of each step, a block transforms its new rows and multiplies all. Six waves take as
    /// long as eight, since two of the schedulers have two.
    pub fn cost(&self) -> f64 {
        let ([rows, filters], waves) = (self.shape.size(), self.waves());
        let each = self.points * (self.new_rows() + filters + rows * filters / 32);
        let idling = waves.next_multiple_of(SCHEDULERS) as f64 / waves as f64;
        self.blocks as f64 * self.steps as f64 * each as f64 * idling
    }

    pub fn footprint(&self, gpu: &Gpu) -> Footprint {
        let rows = (self.stages + self.lead) * self.new_rows() + self.stages * self.shape.size()[1];
        Footprint::winrs(self.points, self.shape, rows, gpu.target())
    }

    /// Whether a thread can keep its fragments' addresses, and a step's operands if there is one stage. TF32 has
    /// more addresses than fp16.
    pub fn has_spare_registers(&self, gpu: &Gpu) -> bool {
        let is_full = gpu.format == Format::Tf32 && self.stages == 1 && self.shape.patches[0] == 4;
        gpu.target().has_small_fragments(gpu.format) && !is_full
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
