//! The ways to run a step, and how each divides its work. Costs and lowering both go by these.

use fewmul_compiler::{AlgorithmId, Family, Schedule, geometry::Geometry};
use fewmul_ir::ops::{Axis, Span};
use fewmul_winograd::Tiling;

use crate::{Format, Matrix, Target, Vendor};

/// See `kernels/matrix/patch.h`.
pub const PATCH_PIXELS: usize = 16;
pub const PATCH_FILTERS: usize = 32;
pub const ROW_BYTES: usize = 64;

/// How a step runs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Algorithm {
    Direct(Blocks),
    /// With this many outputs on a side of a tile.
    Winograd(usize, WinogradVariant),
    Binary(BitBlocks),
    /// A threshold, or windows on signs.
    BitGlue,
    Window,
    Resample,
    Reduce,
    Arithmetic,
    Movement,
}

/// Which kernels a Winograd layer takes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WinogradVariant {
    Unfused(Blocks),
    Fused,
    Quads(Exchange),
}

/// In the order of the enum in `winograd_lanes.cu`.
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

/// The blocks of a matrix product. The pairs are for the pixels and the filters.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Blocks {
    pub waves: [usize; 2],
    /// Those of each wave.
    pub patches: [usize; 2],
    /// The parts that the depth is cut into, to give a small layer enough blocks.
    pub splits: usize,
}

impl Blocks {
    /// From 128×128 down to 16×128, which is for dense layers.
    pub fn shapes(target: &Target, format: Format) -> [Self; 6] {
        let has_small_operands = format == Format::Fp16 && target.matrix != Some(Matrix::Wmma);
        let largest = if has_small_operands { ([2, 2], [4, 2]) } else { ([2, 4], [4, 1]) };
        [
            largest,
            ([2, 2], [4, 1]),
            ([4, 1], [2, 1]),
            ([2, 2], [2, 1]),
            ([2, 2], [1, 1]),
            ([1, 4], [1, 1]),
        ]
        .map(|(waves, patches)| Self { waves, patches, splits: 1 })
    }

    /// The blocks of fused Winograd, for each row of points. Their sums fill up to half the registers.
    pub fn fused(tile: usize, target: &Target) -> Self {
        // Twelve warps would have 168 registers each, which NVIDIA's compiler overruns.
        let across = if tile == 4 && target.vendor == Vendor::Nvidia { 1 } else { 2 };
        Self { waves: [1, across], patches: [4 / tile, 1], splits: 1 }
    }

    /// The steps that a product's block holds in shared memory. A copy through registers has only the
    /// time of one step to arrive.
    pub fn stages(target: &Target) -> usize {
        if target.copies_async { 4 } else { 2 }
    }

    /// The pixels and the filters of one.
    pub fn size(self) -> [usize; 2] {
        [
            self.waves[0] * self.patches[0] * PATCH_PIXELS,
            self.waves[1] * self.patches[1] * PATCH_FILTERS,
        ]
    }

    pub fn count(self, product: &Sizes) -> usize {
        let [pixels, filters] = self.size();
        self.splits
            * product.groups
            * product.pixels.div_ceil(pixels)
            * product.filters.div_ceil(filters)
    }

    /// With as many of its splits as get a step of `product`.
    pub fn fitted(self, product: &Sizes, format: Format) -> Self {
        let steps = product.depth.div_ceil(format.step_depth()).max(1);
        Self { splits: steps.div_ceil(steps.div_ceil(self.splits)), ..self }
    }

    pub fn schedule(self) -> Schedule {
        Schedule::Blocks { size: self.size(), k_splits: self.splits }
    }
}

/// In the order of the enum in `bits/count.h`.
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

/// The work of a binary layer's waves.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BitBlocks {
    pub path: BitPath,
    /// Those of pixels that a wave has, for one of filters.
    pub patches: usize,
}

impl BitBlocks {
    pub const WAVES: usize = 4;

    pub fn count(self, layer: &Geometry, pools: bool) -> usize {
        let [deep, down, across] = layer.output_sizes();
        let pixels = if pools {
            layer.batch * deep * (down / 2) * (across / 2) * 4
        } else {
            layer.output_pixels()
        };
        (pixels.div_ceil(self.patches * PATCH_PIXELS) * layer.filters.div_ceil(PATCH_FILTERS))
            .div_ceil(Self::WAVES)
    }
}

/// The sizes of a batch of matrix products.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    pub groups: usize,
    pub pixels: usize,
    pub depth: usize,
    pub filters: usize,
}

/// How the windows of one axis lie on its input. See `Walk` in `kernels/maps.h`.
#[derive(Clone, Copy, Debug)]
pub struct Walk {
    pub size: usize,
    /// Which of the layer's outputs these are, and which of the filter's taps they take.
    pub outputs: Span,
    pub taps: Span,
    pub stride: usize,
    pub dilation: isize,
    pub start: isize,
}

impl Walk {
    pub fn of(axis: Axis) -> Self {
        let all = |count| Span { start: 0, step: 1, count };
        let Axis { size, windows, kernel, stride, dilation, pads } = axis;
        Self {
            size,
            outputs: all(windows),
            taps: all(kernel),
            stride,
            dilation: dilation as isize,
            start: -pads[0],
        }
    }

    /// The outputs of a transposed layer that are a stride apart take the same taps, from neighbouring
    /// inputs. So they are an ordinary convolution that reads backwards.
    fn phase(axis: Axis, phase: usize) -> Self {
        let stride = axis.stride as isize;
        let taps = Vec::from_iter(axis.readers(phase));
        let (first, start) = taps.first().copied().unwrap_or_default();
        let step = taps.get(1).map_or(0, |(second, _)| second - first) as isize;
        Self {
            size: axis.windows,
            outputs: Span {
                start: phase,
                step: stride,
                count: (axis.size - phase).div_ceil(axis.stride),
            },
            taps: Span { start: first, step, count: taps.len() },
            stride: 1,
            dilation: -step * axis.dilation as isize / stride,
            start,
        }
    }
}

/// A layer as ordinary convolutions. Only a transposed one has several.
pub fn phases(layer: &Geometry) -> Vec<[Walk; 3]> {
    if !layer.transposed {
        return vec![layer.axes.map(Walk::of)];
    }
    let counts = layer.axes.map(|axis| axis.stride.min(axis.size));
    fewmul_ir::index::map_indices(&counts, |at| {
        std::array::from_fn(|i| Walk::phase(layer.axes[i], at[i]))
    })
}

impl Sizes {
    pub fn direct(layer: &Geometry, walks: &[Walk; 3]) -> Self {
        Self {
            groups: layer.groups,
            pixels: layer.batch * walks.iter().map(|walk| walk.outputs.count).product::<usize>(),
            depth: layer.channels * walks.iter().map(|walk| walk.taps.count).product::<usize>(),
            filters: layer.filters,
        }
    }

    /// Each point is a group, and each tile a pixel.
    pub fn winograd(layer: &Geometry, tile: usize) -> Self {
        let pixels = layer.batch * tiles(layer, tile).iter().product::<usize>();
        Self { groups: (tile + 2).pow(2), pixels, depth: layer.channels, filters: layer.filters }
    }

    pub fn multiplications(&self) -> u64 {
        [self.groups, self.pixels, self.depth, self.filters]
            .iter()
            .fold(1, |all, &n| all.saturating_mul(n as u64))
    }
}

/// The tiles down and across a picture.
pub fn tiles(layer: &Geometry, tile: usize) -> [usize; 2] {
    [1, 2].map(|i| {
        Tiling { outputs: layer.axes[i].windows, dilation: layer.axes[i].dilation, tile }.count()
    })
}

/// An order that a kernel reads weights in. The first four are the enum in `pack.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum WeightLayout {
    Direct,
    Winograd(usize),
    Quads,
    Depthwise,
}

impl WeightLayout {
    pub fn of(tile: usize, variant: WinogradVariant) -> Self {
        if matches!(variant, WinogradVariant::Quads(_)) {
            Self::Quads
        } else {
            Self::Winograd(tile)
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

    /// The filters and the depth, as they are padded.
    pub fn padded(self, product: &Sizes, format: Format) -> [usize; 2] {
        let [filters, depth] = match self {
            Self::Direct | Self::Winograd(_) => [PATCH_FILTERS, format.step_depth()],
            Self::Quads => [QUAD_BLOCK[1], QUAD_STEP],
            Self::Depthwise => [1, 1],
        };
        [product.filters.next_multiple_of(filters), product.depth.next_multiple_of(depth)]
    }

    pub fn elements(self, product: &Sizes, format: Format) -> usize {
        product.groups * self.padded(product, format).iter().product::<usize>()
    }
}

/// How a constant was packed: the layout, the format, and the table that `pack.cu` was given.
pub type Recipe = (WeightLayout, Format, Vec<i64>);

/// The tiles and the filters in a block of `winograd_lanes.cu`, and the channels in a step.
pub const QUAD_BLOCK: [usize; 2] = [32, 64];
pub const QUAD_STEP: usize = 8;
