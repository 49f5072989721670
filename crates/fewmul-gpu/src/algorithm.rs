//! The algorithms that run a step, and how each divides its work. Costs and lowering both go by these.

use fewmul_compiler::{AlgorithmId, Family, Schedule, geometry::Geometry};
use fewmul_ir::ops::{Axis, Span};
use fewmul_winograd::Tiling;

use crate::{Format, Target, Vendor};

/// A patch is the tile of accumulators that a wave's MMA instructions update together: this many pixels
/// (M) by [`PATCH_FILTERS`] (N). A CUTLASS warp tile is a few of them. See `kernels/matrix/patch.h`.
pub const PATCH_PIXELS: usize = 16;
pub const PATCH_FILTERS: usize = 32;
/// What one step of a GEMM's main loop takes of each pixel and each filter, along K.
pub const ROW_BYTES: usize = 64;

/// How a step runs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Algorithm {
    Direct(BlockShape),
    /// With this many outputs on a side of a tile.
    Winograd(usize, WinogradVariant),
    Binary(BitBlockShape),
    /// A threshold, or windows on signs.
    BitWindow,
    Window,
    Resample,
    Reduce,
    Arithmetic,
    Movement,
}

/// Which kernels a Winograd layer takes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WinogradVariant {
    /// An input transform, a batched GEMM and an output transform.
    Unfused(Chunked),
    /// One kernel, on the matrix units.
    Fused,
    /// One kernel, in fp32. A quad, which is four neighbouring lanes, shares each tile.
    Quads(Exchange),
}

/// How the lanes of a quad trade values, in the order of the enum in `winograd_lanes.cu`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Exchange {
    Lanes,
    Shared,
    Private,
}

impl WinogradVariant {
    pub fn id(self, tile: usize) -> AlgorithmId {
        let variant = match self {
            Self::Unfused(_) => "unfused",
            Self::Fused => "fused",
            Self::Quads(Exchange::Lanes) => "lanes",
            Self::Quads(Exchange::Shared) => "shared",
            Self::Quads(Exchange::Private) => "private",
        };
        AlgorithmId::variant(Family::Winograd, variant).with_tile([tile; 2])
    }
}

/// The thread block tile of a GEMM. The pairs are for the pixels (M) and the filters (N).
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BlockShape {
    pub waves: [usize; 2],
    /// The patches of each wave.
    pub patches: [usize; 2],
    /// The parts of split-K, which gives a small layer enough blocks.
    pub splits: usize,
}

impl BlockShape {
    /// From 128×128 down to 16×128, which is for dense layers. Then 256×128 and 256×64, unless the fragments
    /// would take too many registers.
    pub fn shapes(target: &Target, format: Format) -> Vec<Self> {
        let has_small_fragments = target.has_small_fragments(format);
        let shape = |waves, patches| Self { waves, patches, splits: 1 };
        let mut shapes = vec![
            if has_small_fragments { shape([2, 2], [4, 2]) } else { shape([2, 4], [4, 1]) },
            shape([2, 2], [4, 1]),
            shape([4, 1], [2, 1]),
            shape([2, 2], [2, 1]),
            shape([2, 2], [1, 1]),
            shape([1, 4], [1, 1]),
        ];
        if has_small_fragments {
            shapes.extend([shape([4, 2], [4, 2]), shape([8, 1], [2, 2])]);
        }
        shapes
    }

    /// The shape of fused Winograd, for each row of points. Its accumulators fill half the registers.
    pub fn fused(tile: usize) -> Self {
        Self { waves: [1, 2], patches: [4 / tile, 1], splits: 1 }
    }

    /// The stages of a GEMM's pipeline: the steps held in shared memory. A copy through registers has
    /// only the time of one step to arrive.
    pub fn stages(target: &Target) -> usize {
        if target.copies_async { 4 } else { 2 }
    }

    /// The pixels and the filters of one block.
    pub fn size(self) -> [usize; 2] {
        let [down, across] = [0, 1].map(|i| self.waves[i] * self.patches[i]);
        [down * PATCH_PIXELS, across * PATCH_FILTERS]
    }

    /// The blocks in a launch.
    pub fn count(self, gemm: &GemmSize) -> usize {
        let [m, n] = self.size();
        self.splits * gemm.groups * gemm.pixels.div_ceil(m) * gemm.filters.div_ceil(n)
    }

    /// Without the parts of split-K that would get no step.
    pub fn fitted(self, gemm: &GemmSize, format: Format) -> Self {
        let steps = gemm.k.div_ceil(format.step_k()).max(1);
        Self { splits: steps.div_ceil(steps.div_ceil(self.splits)), ..self }
    }

    pub fn schedule(self) -> Schedule {
        Schedule::Blocks { size: self.size(), k_splits: self.splits }
    }
}

/// How unfused Winograd cuts its tiles into chunks, which take turns in one workspace.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Chunked {
    pub blocks: BlockShape,
    /// The tiles of each chunk. The last may have fewer.
    pub tiles: usize,
}

impl Chunked {
    /// At most `count` chunks of whole blocks.
    pub fn evenly(blocks: BlockShape, all: &GemmSize, count: usize) -> Self {
        let tiles = all.pixels.div_ceil(count).next_multiple_of(blocks.size()[0]);
        Self { blocks, tiles: tiles.min(all.pixels) }
    }

    /// The channels and the filters in the workspace, padded so that every access has 16 bytes.
    pub fn widths(all: &GemmSize, format: Format) -> [usize; 2] {
        [all.k.next_multiple_of(format.vector_width()), all.filters.next_multiple_of(4)]
    }

    /// The workspace for one tile's transformed inputs, and for its sums.
    pub fn tile_bytes(all: &GemmSize, format: Format) -> [usize; 2] {
        let [channels, filters] = Self::widths(all, format);
        [channels * format.bytes(), filters * size_of::<f32>()].map(|point| all.groups * point)
    }

    pub fn count(self, all: &GemmSize) -> usize {
        all.pixels.div_ceil(self.tiles)
    }

    /// The GEMM of one chunk.
    pub fn gemm(self, all: &GemmSize) -> GemmSize {
        GemmSize { pixels: self.tiles, ..*all }
    }

    pub fn schedule(self, all: &GemmSize) -> Schedule {
        match self.count(all) {
            1 => self.blocks.schedule(),
            count => Schedule::Chunks { size: self.blocks.size(), count },
        }
    }
}

/// The instruction that counts a binary layer's bits, in the order of the enum in `bits/count.h`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BitPath {
    Xor,
    And,
    Popcount,
}

impl BitPath {
    /// The bit MMA that the target has in hardware, if any, and then the baseline.
    pub fn all(target: &Target) -> Vec<Self> {
        let native = match target.capability() {
            Some(75) => Some(Self::Xor),
            Some(80..=90) => Some(Self::And),
            _ => None,
        };
        native.into_iter().chain([Self::Popcount]).collect()
    }

    pub fn id(self) -> AlgorithmId {
        AlgorithmId::variant(Family::Binary, ["xor", "and", "popcount"][self as usize])
    }
}

/// The thread block tile of a binary layer, and the instruction that counts its bits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BitBlockShape {
    pub path: BitPath,
    pub tile: BlockShape,
}

impl BitBlockShape {
    /// How many shapes each path has.
    pub const COUNT: usize = 5;

    /// From the largest down. A bit MMA needs large tiles to keep its loads few. The ordinary units
    /// need registers for their operands instead, so there a lane has at most 32 accumulators.
    pub fn shapes(path: BitPath, target: &Target) -> [Self; Self::COUNT] {
        let [square, tall] = [[2, 2], [4, 1]];
        let [first, second, third, last] = match (path, target.wave) {
            (BitPath::Popcount, 32) => {
                [([4, 2], [2, 1]), ([8, 1], [2, 1]), (tall, [2, 1]), ([1, 4], [1, 1])]
            }
            (BitPath::Popcount, _) => {
                [(square, [4, 1]), (tall, [4, 1]), (tall, [2, 1]), ([1, 4], [1, 1])]
            }
            _ => [(square, [4, 2]), (tall, [4, 2]), (tall, [2, 2]), ([1, 4], [2, 1])],
        };
        [first, second, third, (square, [2, 1]), last]
            .map(|(waves, patches)| Self { path, tile: BlockShape { waves, patches, splits: 1 } })
    }

    /// Whether a lane has the rows for all four corners of a 2×2 block.
    pub fn can_pool(self, target: &Target) -> bool {
        self.tile.patches[0] * PATCH_PIXELS >= target.wave
    }

    /// The steps of the main loop, and the blocks of 128 bits in each. Small tiles take longer steps
    /// where that pads K little, since a step's addresses and barrier cost the same for any length.
    pub fn steps(self, layer: &Geometry, target: &Target) -> [usize; 2] {
        let blocks = layer.taps() * layer.channels.div_ceil(128);
        let patches = self.tile.patches[0] * self.tile.patches[1];
        let each = match self.path {
            // The slow population count hides all else there, and a longer step would spill.
            BitPath::Popcount if target.vendor == Vendor::Nvidia => 1,
            BitPath::Popcount => 2 - blocks % 2,
            _ if patches < 8 && blocks.is_multiple_of(4) || patches < 4 && blocks > 12 => 4,
            BitPath::Xor if blocks % 2 == 1 => 1,
            _ => 2,
        };
        [blocks.div_ceil(each), each]
    }

    /// The blocks in a launch.
    pub fn count(self, layer: &Geometry, pools: bool) -> usize {
        let ([deep, down, across], [m, n]) = (layer.output_sizes(), self.tile.size());
        let pooled_pixels = layer.batch * deep * (down / 2) * (across / 2) * 4;
        let pixels = if pools { pooled_pixels } else { layer.output_pixels() };
        pixels.div_ceil(m) * layer.filters.div_ceil(n)
    }
}

/// The problem size of a batched GEMM. The pixels are M, and the filters N.
#[derive(Clone, Copy, Debug)]
pub struct GemmSize {
    pub groups: usize,
    pub pixels: usize,
    pub k: usize,
    pub filters: usize,
}

/// How the windows of one axis lie on its input. It is `Walk` in `kernels/maps.h`.
#[derive(Clone, Copy, Debug)]
pub struct ConvAxis {
    pub size: usize,
    /// Which of the layer's outputs these are, and which of the filter's taps they take.
    pub outputs: Span,
    pub taps: Span,
    pub stride: usize,
    pub dilation: isize,
    pub start: isize,
}

impl ConvAxis {
    fn of(Axis { size, windows, kernel, stride, dilation, pads }: Axis) -> Self {
        let [outputs, taps] = [windows, kernel].map(|count| Span { start: 0, step: 1, count });
        Self { size, outputs, taps, stride, dilation: dilation as isize, start: -pads[0] }
    }

    /// The axes of a layer that is not transposed.
    pub fn all(layer: &Geometry) -> [Self; 3] {
        layer.axes.map(Self::of)
    }

    /// The outputs of a transposed layer that are a stride apart take the same taps, from neighbouring
    /// inputs. So they are an ordinary convolution that reads backwards.
    fn phase(axis: Axis, phase: usize) -> Self {
        let stride = axis.stride as isize;
        let taps = Vec::from_iter(axis.readers(phase));
        let (first, start) = taps.first().copied().unwrap_or_default();
        let step = taps.get(1).map_or(0, |(second, _)| second - first) as isize;
        let count = (axis.size - phase).div_ceil(axis.stride);
        Self {
            size: axis.windows,
            outputs: Span { start: phase, step: stride, count },
            taps: Span { start: first, step, count: taps.len() },
            stride: 1,
            dilation: -step * axis.dilation as isize / stride,
            start,
        }
    }
}

/// A layer as ordinary convolutions. Only a transposed one has several.
pub fn phases(layer: &Geometry) -> Vec<[ConvAxis; 3]> {
    if !layer.transposed {
        return vec![ConvAxis::all(layer)];
    }
    let counts = layer.axes.map(|axis| axis.stride.min(axis.size));
    fewmul_ir::index::map_indices(&counts, |at| {
        std::array::from_fn(|i| ConvAxis::phase(layer.axes[i], at[i]))
    })
}

/// `layer` as its implicit GEMM sees it. Zeros pad its channels to whole vectors, so that a stem is copied by
/// 16 bytes too, unless that would more than triple its products.
pub fn with_whole_vectors(layer: &Geometry, format: Format) -> Geometry {
    let padded = layer.channels.next_multiple_of(format.vector_width());
    let channels = if padded <= 3 * layer.channels { padded } else { layer.channels };
    Geometry { channels, ..*layer }
}

impl GemmSize {
    /// The implicit GEMM of a layer that is not transposed.
    pub fn direct(layer: &Geometry) -> Self {
        Self::of_phase(layer, &ConvAxis::all(layer))
    }

    pub fn of_phase(layer: &Geometry, axes: &[ConvAxis; 3]) -> Self {
        Self {
            groups: layer.groups,
            pixels: layer.batch * axes.iter().map(|axis| axis.outputs.count).product::<usize>(),
            k: layer.channels * axes.iter().map(|axis| axis.taps.count).product::<usize>(),
            filters: layer.filters,
        }
    }

    /// Each point is a group, and each tile a pixel.
    pub fn winograd(layer: &Geometry, tile: usize) -> Self {
        let pixels = layer.batch * tiles(layer, tile).iter().product::<usize>();
        Self { groups: (tile + 2).pow(2), pixels, k: layer.channels, filters: layer.filters }
    }

    pub fn multiplications(&self) -> u64 {
        let sizes = [self.groups, self.pixels, self.k, self.filters];
        sizes.iter().fold(1, |all, &n| all.saturating_mul(n as u64))
    }
}

/// The Winograd tiles down and across an image.
pub fn tiles(layer: &Geometry, tile: usize) -> [usize; 2] {
    let tiling = |axis: Axis| Tiling { outputs: axis.windows, dilation: axis.dilation, tile };
    [1, 2].map(|i| tiling(layer.axes[i]).count())
}

/// An order that a kernel reads weights in. They are in the order of the enum in `pack.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum WeightLayout {
    Direct,
    Winograd(usize),
    Quads,
    Depthwise,
}

impl WeightLayout {
    pub fn of(tile: usize, variant: WinogradVariant) -> Self {
        match variant {
            WinogradVariant::Quads(_) => Self::Quads,
            _ => Self::Winograd(tile),
        }
    }

    /// The side of its tile, if it is transformed.
    pub fn tile(self) -> Option<usize> {
        match self {
            Self::Winograd(tile) => Some(tile),
            Self::Quads => Some(2),
            Self::Direct | Self::Depthwise => None,
        }
    }

    /// The filters and K, as they are padded.
    pub fn padded(self, gemm: &GemmSize, format: Format) -> [usize; 2] {
        let [filters, k] = match self {
            Self::Direct | Self::Winograd(_) => [PATCH_FILTERS, format.step_k()],
            Self::Quads => [QUAD_BLOCK[1], QUAD_STEP],
            Self::Depthwise => [1, 1],
        };
        [gemm.filters.next_multiple_of(filters), gemm.k.next_multiple_of(k)]
    }

    pub fn elements(self, gemm: &GemmSize, format: Format) -> usize {
        let [filters, k] = self.padded(gemm, format);
        gemm.groups * filters * k
    }

    pub fn bytes(self, gemm: &GemmSize, format: Format) -> usize {
        self.elements(gemm, format) * format.bytes()
    }
}

/// How a constant was packed: the layout, the format, and the table that `pack.cu` was given.
pub type Recipe = (WeightLayout, Format, Vec<i64>);

/// The tiles and the filters in a block of `winograd_lanes.cu`, and the channels in a step.
pub const QUAD_BLOCK: [usize; 2] = [32, 64];
pub const QUAD_STEP: usize = 8;
