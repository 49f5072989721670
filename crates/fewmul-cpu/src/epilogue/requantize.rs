//! The output stage of an int8 layer: from a block of exact sums to the stored bytes.
//!
//! Each step is a flat pass over the block, which is in the first-level cache. So vectors are full whatever the
//! number of filters, and one copy of this code serves every algorithm.

use std::sync::Arc;

use fewmul_compiler::view::View;
use fewmul_ir::ops::{OutputStage, QLinearLayer};
use fewmul_macros::simd;

use super::bytes::{ByteOp, Narrowing, RUN_BYTES, Run, apply, copy_bytes};
use crate::{
    isa::{Floats, LINE, LINE_BYTES, Simd, prefetch},
    runtime::{Address, Frame, NhwcView},
};

/// The most filters in a [`SumBlock`].
pub const BLOCK_FILTERS: usize = 64;
/// In a list of pixels, a row that is not stored.
pub const NO_PIXEL: usize = usize::MAX;

/// A layer's requantisation for each channel of its result, with a vector of slack after the last.
#[derive(Debug)]
pub struct Requantization {
    biases: Vec<i32>,
    scales: Vec<f32>,
    offsets: Vec<f32>,
    /// Whether there are no offsets, and no value can exceed 32 bits.
    is_plain: bool,
    output_stage: Option<OutputStage>,
}

impl Requantization {
    /// The products of a batch repeat the layer's filters, up to `channels`.
    pub fn new(layer: &QLinearLayer, channels: usize) -> Self {
        fn repeated<T: Copy>(values: &[T], channels: usize) -> Vec<T> {
            values.iter().copied().cycle().take(channels + LINE).collect()
        }
        let is_plain = layer.offsets.iter().all(|&offset| offset == 0.0)
            && layer.scales.iter().all(|scale| scale.abs() < 1.0);
        Self {
            biases: repeated(&layer.biases, channels),
            scales: repeated(&layer.scales, channels),
            offsets: repeated(&layer.offsets, channels),
            is_plain,
            output_stage: layer.output_stage,
        }
    }
}

/// What an int8 layer does after its sums.
#[derive(Clone, Debug)]
pub struct Int8Epilogue {
    pub requantization: Arc<Requantization>,
    /// One byte, which dynamic quantisation finds on each run.
    pub input_zero_point: View,
    /// At most one is binary, and takes the residual.
    pub ops: Vec<ByteOp>,
    pub residual: Option<View>,
}

/// An [`Int8Epilogue`], and the result that it stores.
#[derive(Clone, Debug)]
pub struct Int8Output {
    epilogue: Int8Epilogue,
    residual: Option<NhwcView>,
    output: NhwcView,
}

impl Int8Output {
    /// # Panics
    /// Unless the residual and `output` are NHWC.
    pub fn new(mut epilogue: Int8Epilogue, output: View) -> Self {
        let residual = epilogue.residual.take().map(NhwcView::new);
        assert!(epilogue.ops.is_empty() || epilogue.requantization.output_stage.is_some());
        Self { epilogue, residual, output: NhwcView::new(output) }
    }

    pub fn views(&self) -> impl Iterator<Item = &View> {
        let residual = self.residual.as_ref().map(|residual| &residual.view);
        [Some(&self.epilogue.input_zero_point), residual, Some(&self.output.view)]
            .into_iter()
            .flatten()
    }

    /// For [`Kernel::in_place`](crate::runtime::Kernel::in_place).
    pub fn in_place(&self) -> Option<[&View; 2]> {
        Some([&self.residual.as_ref()?.view, &self.output.view])
    }

    /// The kernel stores so many pixels and channels. If it `pools`, there can be no residual.
    pub fn assert_size(&self, pixels: usize, channels: usize, pools: bool) {
        let requantization = &self.epilogue.requantization;
        assert_eq!(requantization.scales.len(), channels + LINE);
        assert!(!pools || self.residual.is_none() && requantization.output_stage.is_some());
        self.residual
            .iter()
            .chain([&self.output])
            .for_each(|map| map.assert_size(pixels, channels));
    }

    /// Looks up the addresses for one run.
    pub fn bind(&self, frame: &Frame) -> Int8Writer<'_> {
        let output = match self.epilogue.requantization.output_stage {
            Some(_) => frame.write::<u8>(&self.output.view),
            None => frame.write::<f32>(&self.output.view).cast(),
        };
        Int8Writer {
            epilogue: &self.epilogue,
            // SAFETY: `read` has checked the view, which has an element.
            input_zero_point: unsafe { *frame.read::<u8>(&self.epilogue.input_zero_point).0 },
            residual: self.residual.as_ref().map(|map| (frame.read(&map.view), map.stride)),
            output: (output, self.output.stride),
        }
    }
}

/// The pixel that each row of a [`SumBlock`] belongs to.
#[derive(Clone, Copy)]
pub enum Pixels<'a> {
    /// Consecutive ones.
    From(usize),
    /// One for each row, or [`NO_PIXEL`].
    Listed(&'a [usize]),
    /// One for each four rows, which it is the maximum of, or [`NO_PIXEL`].
    Pooled(&'a [usize]),
}

impl Pixels<'_> {
    /// Those of `count` rows from `first` on, and how many they are.
    #[inline(always)]
    fn part(self, first: usize, count: usize) -> (Self, usize) {
        match self {
            Self::From(pixel) => (Self::From(pixel + first), count),
            Self::Listed(pixels) => (Self::Listed(&pixels[first..][..count]), count),
            Self::Pooled(pixels) => (Self::Pooled(&pixels[first / 4..][..count / 4]), count / 4),
        }
    }

    #[inline(always)]
    fn of(self, row: usize) -> Option<usize> {
        match self {
            Self::From(first) => Some(first + row),
            Self::Listed(pixels) | Self::Pooled(pixels) => {
                Some(pixels[row]).filter(|&own| own != NO_PIXEL)
            }
        }
    }
}

/// Sums of products of weights with the input's raw bytes.
#[derive(Clone, Copy)]
pub struct SumBlock<'a> {
    /// `rows` of whole vectors, without gaps. There is room for a multiple of four rows.
    pub sums: *const i32,
    pub rows: usize,
    pub pixels: Pixels<'a>,
    /// The first of the result's channels.
    pub channel: usize,
    /// At most [`BLOCK_FILTERS`].
    pub filters: usize,
    /// The sum of each filter's weights, in whole vectors.
    pub weight_sums: *const i32,
    /// What was taken off each input before it was multiplied.
    pub input_shift: i32,
}

/// An [`Int8Output`] during one run.
pub struct Int8Writer<'a> {
    epilogue: &'a Int8Epilogue,
    /// What kernels pad with.
    pub input_zero_point: u8,
    residual: Option<(Address<u8>, usize)>,
    output: (Address<u8>, usize),
}

/// The scratch memory of the output stage.
pub type ByteRuns = [Run; 2];

impl Int8Writer<'_> {
    /// Asks for the cache lines that storing `rows` will touch, from `channel` on.
    #[inline(always)]
    pub fn prefetch(&self, pixels: Pixels, rows: usize, channel: usize) {
        let (start, stride) = self.residual.unwrap_or(self.output);
        // The hardware follows pixels that lie close together.
        if stride <= 2 * LINE_BYTES {
            return;
        }
        for pixel in (0..rows).filter_map(|row| pixels.of(row)) {
            prefetch(start.at(pixel * stride + channel));
        }
    }
}

/// Takes a block through the epilogue, and stores it.
///
/// # Safety
/// The block's memory must be readable. The output must have its pixels and channels, and no other task may
/// touch them.
#[simd]
#[inline(never)]
pub unsafe fn store_sums<S: Simd>(
    simd: S,
    writer: &Int8Writer,
    block: &SumBlock,
    runs: &mut ByteRuns,
) {
    let (requantization, [run, other]) = (&*writer.epilogue.requantization, runs);
    let &SumBlock { rows, pixels, channel, filters, .. } = block;
    let width = filters.next_multiple_of(S::LANES);
    assert!((1..=BLOCK_FILTERS).contains(&width) && channel + width <= requantization.biases.len());

    // With padding that is the zero point, one correction serves every pixel.
    let correction = simd.splat32(block.input_shift - i32::from(writer.input_zero_point));
    let mut biases = [0; BLOCK_FILTERS];
    for at in (0..width).step_by(S::LANES) {
        // SAFETY: all three have `width` numbers.
        unsafe {
            let bias = simd.load_ints(requantization.biases.as_ptr().add(channel + at));
            let correction = simd.mul32(correction, simd.load_ints(block.weight_sums.add(at)));
            simd.store_ints(biases.as_mut_ptr().add(at), simd.add32(bias, correction));
        }
    }
    let (scales, offsets) =
        (requantization.scales[channel..].as_ptr(), requantization.offsets[channel..].as_ptr());
    let columns = Columns { biases: biases.as_ptr(), scales, offsets, width };
    let Some(output_stage) = requantization.output_stage else {
        // SAFETY: the columns are `width` long, and the rest is this function's own requirement.
        return unsafe { store_floats(simd, writer, block, &columns) };
    };

    let (narrowing, height) =
        (Narrowing::new(simd, output_stage), RUN_BYTES / BLOCK_FILTERS * (BLOCK_FILTERS / width));
    for first in (0..rows).step_by(height) {
        let (sums, count) = (block.sums.wrapping_add(first * width), height.min(rows - first));
        // SAFETY: a run has room for `height` rows, which is a multiple of four. The output and the residual
        // have the block's pixels and channels.
        unsafe {
            match requantization.is_plain {
                true => requantize::<S, true>(simd, &columns, narrowing, sums, count, run),
                false => requantize::<S, false>(simd, &columns, narrowing, sums, count, run),
            }
            if let Some((start, stride)) = writer.residual {
                let to = other.0.as_mut_ptr();
                copy_rows(filters, pixels.part(first, count), |row, pixel| {
                    [to.wrapping_add(row * width), start.at(pixel * stride + channel)]
                });
            }
            for op in &writer.epilogue.ops {
                apply(simd, op, run, other, count * width);
            }
            let ((start, stride), bytes) = (writer.output, run.0.as_mut_ptr());
            let target = |pixel: usize| start.at(pixel * stride + channel);
            match pixels.part(first, count) {
                (Pixels::From(pixel), _) if stride == width && filters == width => {
                    copy_bytes(target(pixel), bytes, count * width);
                }
                part @ (Pixels::Pooled(_), quads) => {
                    let pooled = other.0.as_mut_ptr();
                    for quad in 0..quads {
                        for at in (0..width).step_by(POOLED) {
                            largest_of_four(
                                bytes.add(4 * quad * width + at),
                                width,
                                pooled.add(quad * width + at),
                            );
                        }
                    }
                    copy_rows(filters, part, |quad, pixel| {
                        [target(pixel), pooled.wrapping_add(quad * width)]
                    });
                }
                part => copy_rows(filters, part, |row, pixel| {
                    [target(pixel), bytes.wrapping_add(row * width)]
                }),
            }
        }
    }
}

/// Copies `len` bytes for each of so many pixels, to and from the addresses for its row and its pixel. Each
/// range of lengths has a loop of its own: [`copy_bytes`] would choose its pieces again for every pixel.
///
/// # Safety
/// Both addresses must be accessible for `len` bytes, which is at most [`BLOCK_FILTERS`].
#[inline(always)]
unsafe fn copy_rows(
    len: usize,
    (pixels, count): (Pixels, usize),
    ends: impl Fn(usize, usize) -> [*mut u8; 2],
) {
    macro_rules! in_pieces_of {
        ($size:literal) => {
            for row in 0..count {
                if let Some([to, from]) = pixels.of(row).map(|pixel| ends(row, pixel)) {
                    // SAFETY: `len` is from one piece to two, so both lie within it.
                    unsafe {
                        to.copy_from_nonoverlapping(from, $size);
                        to.add(len - $size).copy_from_nonoverlapping(from.add(len - $size), $size);
                    }
                }
            }
        };
    }
    match len {
        33.. => in_pieces_of!(32),
        16.. => in_pieces_of!(16),
        8.. => in_pieces_of!(8),
        4.. => in_pieces_of!(4),
        2.. => in_pieces_of!(2),
        _ => in_pieces_of!(1),
    }
}

/// The bytes that [`largest_of_four`] takes at a time.
const POOLED: usize = 16;

/// Stores the maximum of four rows that lie `stride` apart.
///
/// # Safety
/// Each row, and `to`, must be accessible for [`POOLED`] bytes.
#[inline(always)]
unsafe fn largest_of_four(from: *const u8, stride: usize, to: *mut u8) {
    // SAFETY: all five are accessible for that many bytes.
    unsafe {
        let [a, b, c, d] =
            [0, 1, 2, 3].map(|row| from.add(row * stride).cast::<[u8; POOLED]>().read());
        to.cast::<[u8; POOLED]>()
            .write(std::array::from_fn(|i| a[i].max(b[i]).max(c[i].max(d[i]))));
    }
}

/// The requantisation of a block's columns, each list `width` long.
struct Columns {
    biases: *const i32,
    scales: *const f32,
    offsets: *const f32,
    width: usize,
}

/// Rounds `rows` of sums into `run`. Four rows are a whole number of byte vectors, so each of those has the
/// same columns in every four rows.
///
/// # Safety
/// `sums` and `run` must have room for `rows`, rounded up to a multiple of four.
#[inline(always)]
unsafe fn requantize<S: Simd, const IS_PLAIN: bool>(
    simd: S,
    columns: &Columns,
    narrowing: Narrowing<S>,
    sums: *const i32,
    rows: usize,
    run: &mut Run,
) {
    /// Any value above this saturates.
    const LARGE: f32 = 65536.0;
    let (period, mut column) = (4 * columns.width, 0);
    for start in (0..period).step_by(S::BYTES) {
        let mut own = [(simd.splat32(0), simd.splat(0.0), simd.splat(0.0)); 4];
        // SAFETY: `column` stays below the width, and `at` within the rounded rows.
        unsafe {
            for own in &mut own {
                let Columns { biases, scales, offsets, .. } = *columns;
                *own = (
                    simd.load_ints(biases.add(column)),
                    simd.load(scales.add(column)),
                    simd.load(offsets.add(column)),
                );
                column = if column + S::LANES < columns.width { column + S::LANES } else { 0 };
            }
            let mut at = start;
            while at < rows * columns.width {
                let mut steps = [simd.splat32(0); 4];
                for (i, (bias, scale, offset)) in own.into_iter().enumerate() {
                    let value = simd
                        .to_floats(simd.add32(simd.load_ints(sums.add(at + i * S::LANES)), bias))
                        * scale;
                    steps[i] = simd.round(if IS_PLAIN {
                        value
                    } else {
                        (value + offset).min(simd.splat(LARGE))
                    });
                }
                simd.store_ints(run.0.as_mut_ptr().add(at), narrowing.apply(simd, steps));
                at += period;
            }
        }
    }
}

/// Stores a block as floats.
///
/// # Safety
/// As for [`store_sums`].
#[inline(always)]
unsafe fn store_floats<S: Simd>(simd: S, writer: &Int8Writer, block: &SumBlock, columns: &Columns) {
    let (start, stride) = (writer.output.0.cast::<f32>(), writer.output.1);
    for row in 0..block.rows {
        let Some(pixel) = block.pixels.of(row) else { continue };
        for at in (0..columns.width).step_by(S::LANES) {
            // SAFETY: the row and the columns have a vector from `at`, and the store ends with the filters.
            unsafe {
                let sum = simd.load_ints(block.sums.add(row * columns.width + at));
                let sum = simd.to_floats(simd.add32(sum, simd.load_ints(columns.biases.add(at))));
                let value =
                    sum * simd.load(columns.scales.add(at)) + simd.load(columns.offsets.add(at));
                simd.store_up_to(
                    start.at(pixel * stride + block.channel + at),
                    block.filters - at,
                    value,
                );
            }
        }
    }
}
