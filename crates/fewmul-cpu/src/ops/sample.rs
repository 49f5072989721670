//! GridSample and RoiAlign. A point's taps are found once for all its channels, and results are NHWC.

use fewmul_ir::{
    Fault,
    ops::{Edge, GridSample, Interpolation, Neighbours, RoiAlign},
};
use fewmul_macros::simd;

use super::{
    dense::{DenseOp, Inputs, Output},
    wide::larger,
};
use crate::isa::{Floats, LINE, Mask, Simd, with_simd};

/// A pixel's number within its image, and its weight.
type Tap = (usize, f32);

/// The operands are the feature map and the grid.
pub struct SampleGrid {
    pub op: GridSample,
    /// The feature map's spatial sizes.
    pub sizes: Vec<usize>,
    /// Whether the feature map is NHWC. If it is not, it is NCHW.
    pub is_nhwc: bool,
}

impl DenseOp for SampleGrid {
    fn run(&self, inputs: Inputs, output: Output) -> Result<(), Fault> {
        let (x, grid, isa) = (inputs.get::<f32>(0), inputs.get::<f32>(1), inputs.isa);
        let (axes, shape) = (self.sizes.len(), output.shape());
        let (images, channels) = (shape[0], shape[shape.len() - 1]);
        let (points, image) = (grid.len() / axes / images, x.len() / images);
        output.fill_rows([channels, 2 * channels + 16], |range, mut y: &mut [f32]| {
            for number in range.start / points..range.end.div_ceil(points) {
                let own = range.start.max(number * points)..range.end.min((number + 1) * points);
                let (x, grid) =
                    (&x[number * image..][..image], &grid[own.start * axes..own.end * axes]);
                let y = y.split_off_mut(..own.len() * channels).expect("each point has a row");
                with_simd!(isa, simd => sample_image(simd, self, x, grid, y));
            }
            Ok(())
        })
    }
}

impl SampleGrid {
    /// Puts the taps of any point into `taps`. Those whose weight is 0 are left out, lest they meet an infinity.
    fn list_taps(&self, point: &[f32], taps: &mut Vec<Tap>) {
        taps.clear();
        taps.push((0, 1.0));
        for (axis, &size) in self.sizes.iter().enumerate() {
            let outer = taps.len();
            for (at, weight) in self.op.taps(self.op.coordinate(point, axis), size) {
                for i in 0..outer {
                    taps.push((taps[i].0 * size + at, taps[i].1 * weight as f32));
                }
            }
            taps.drain(..outer);
        }
    }
}

#[simd]
fn sample_image<S: Simd>(simd: S, kernel: &SampleGrid, x: &[f32], grid: &[f32], y: &mut [f32]) {
    /// Positions up to this are exact in fp32.
    const LONGEST: usize = 1 << 24;
    let (axes, pixels) = (kernel.sizes.len(), kernel.sizes.iter().product());
    let (channels, mut listed) = (x.len() / pixels, Vec::new());
    let is_bilinear = axes == 2
        && kernel.op.interpolation == Interpolation::Linear
        && kernel.sizes.iter().all(|&size| size <= LONGEST);
    for (points, y) in grid.chunks(axes * S::LANES).zip(y.chunks_mut(channels * S::LANES)) {
        if is_bilinear {
            bilinear(simd, kernel, x, points, y);
            let mut has_nan = false;
            for value in &*y {
                has_nan |= value.is_nan();
            }
            if !has_nan {
                continue;
            }
        }
        for (point, y) in points.chunks_exact(axes).zip(y.chunks_exact_mut(channels)) {
            kernel.list_taps(point, &mut listed);
            if kernel.is_nhwc {
                y.fill(0.0);
                for &tap in &listed {
                    weigh_pixels(simd, x, [tap], true, y);
                }
            } else {
                sum_planes(x, pixels, &listed, y);
            }
        }
    }
}

/// Samples up to a vector of points with four taps each. A result is right unless it is NaN, as it is
/// where a tap would have to be mirrored, or where one of weight 0 meets an infinity.
#[inline(always)]
fn bilinear<S: Simd>(simd: S, kernel: &SampleGrid, x: &[f32], points: &[f32], y: &mut [f32]) {
    let (op, points) = (&kernel.op, points.as_chunks::<2>().0);
    let outside = match op.edge {
        Edge::Constant => 0.0,
        Edge::Repeat => 1.0,
        Edge::Reflect | Edge::Wrap => f32::NAN,
    };
    let zero = simd.splat(0.0);
    let (mut places, mut weights) = ([[[0; LINE]; 2]; 2], [[zero; 2]; 2]);
    for axis in 0..2 {
        let (size, mut position) = (kernel.sizes[axis], zero);
        for (lane, point) in position.as_mut_slice().iter_mut().zip(points) {
            *lane = op.coordinate(point, axis);
        }
        for lane in position.as_mut_slice() {
            *lane = op.unnormalized(*lane, size);
        }
        let first = position.floor();
        let fraction = position - first;
        for (side, (at, weight)) in
            [(first, -fraction + 1.0), (first + 1.0, fraction)].into_iter().enumerate()
        {
            let inside = simd.clamp(at, zero, simd.splat(size as f32 - 1.0));
            weights[axis][side] = inside.simd_eq(at).select(weight, weight * outside);
            for (place, &at) in places[axis][side].iter_mut().zip(inside.as_slice()) {
                *place = at as u32;
            }
        }
    }
    let ([[upper, lower], [left, right]], width) = (weights, kernel.sizes[1]);
    let (weights, pixels) =
        ([upper * left, upper * right, lower * left, lower * right], kernel.sizes[0] * width);
    let channels = y.len() / points.len();
    for (lane, y) in (0..S::LANES).zip(y.chunks_exact_mut(channels)) {
        let mut taps = [(0, 0.0); 4];
        for (i, tap) in taps.iter_mut().enumerate() {
            let (row, column) = (places[0][i / 2][lane] as usize, places[1][i % 2][lane] as usize);
            *tap = (row * width + column, weights[i].as_slice()[lane]);
        }
        match kernel.is_nhwc {
            true => weigh_pixels(simd, x, taps, false, y),
            false => sum_planes(x, pixels, &taps, y),
        }
    }
}

/// Sums weighted pixels of an NHWC image, and adds that to `y` or else stores it there.
#[inline(always)]
fn weigh_pixels<S: Simd, const N: usize>(
    simd: S,
    x: &[f32],
    taps: [Tap; N],
    adds: bool,
    y: &mut [f32],
) {
    let (channels, mut at) = (y.len(), 0);
    let mut pixels = [x; N];
    for (pixel, (at, _)) in pixels.iter_mut().zip(taps) {
        *pixel = &x[at * channels..][..channels];
    }
    while at < channels {
        // SAFETY: `y` and each pixel have `channels` floats, and no access passes that.
        unsafe {
            let mut sum = if adds {
                simd.load_up_to(y.as_ptr().add(at), channels - at)
            } else {
                simd.splat(0.0)
            };
            for (pixel, (_, weight)) in pixels.into_iter().zip(taps) {
                sum = simd.load_up_to(pixel.as_ptr().add(at), channels - at).mul_add(weight, sum);
            }
            simd.store_up_to(y.as_mut_ptr().add(at), channels - at, sum);
        }
        at += S::LANES;
    }
}

/// Sets each of `y` to the weighted sum of its plane's pixels.
#[inline(always)]
fn sum_planes(x: &[f32], pixels: usize, taps: &[Tap], y: &mut [f32]) {
    for (channel, y) in y.iter_mut().enumerate() {
        *y = taps.iter().fold(0.0, |sum, &(at, weight)| sum + x[channel * pixels + at] * weight);
    }
}

/// The operands are the NHWC feature map, the regions and their images.
pub struct AlignRegions(pub RoiAlign);

impl DenseOp for AlignRegions {
    fn run(&self, inputs: Inputs, output: Output) -> Result<(), Fault> {
        let (Self(op), isa) = (self, inputs.isa);
        let &[images, height, width, channels] = inputs.shape(0) else {
            unreachable!("it has four axes")
        };
        let (x, image_size) = (inputs.get::<f32>(0), height * width * channels);
        let (regions, numbers) = (inputs.get::<f32>(1).as_chunks().0, inputs.get::<i64>(2));
        let length = op.bins[0] * op.bins[1] * channels;
        output.fill_rows([length, 16 * length], |range, y: &mut [f32]| {
            for (region, y) in range.zip(y.chunks_exact_mut(length)) {
                let [left, top, right, bottom] = regions[region];
                let x = &x[RoiAlign::image(numbers[region], images)? * image_size..][..image_size];
                let rows = op.taps([top, bottom], op.bins[0], height)?;
                let columns = op.taps([left, right], op.bins[1], width)?;
                let bins = rows
                    .iter()
                    .flat_map(|down| columns.iter().map(move |across| [&down[..], across]));
                for (samples, y) in bins.zip(y.chunks_exact_mut(channels)) {
                    with_simd!(isa, simd => pool_bin(simd, op.max, (x, width), samples, y));
                }
            }
            Ok(())
        })
    }
}

#[simd]
fn pool_bin<S: Simd>(
    simd: S,
    is_max: bool,
    (x, width): (&[f32], usize),
    [down, across]: [&[Neighbours]; 2],
    y: &mut [f32],
) {
    // A sample outside the feature map counts as zero.
    let (count, channels) = (down.len() * across.len(), y.len());
    let has_zero = count == 0 || down.iter().chain(across).any(Option::is_none);
    y.fill(if is_max && !has_zero { f32::NEG_INFINITY } else { 0.0 });
    let share = if is_max { 1.0 } else { 1.0 / count as f64 };
    for rows in down.iter().flatten() {
        for columns in across.iter().flatten() {
            let taps = [(0, 0), (0, 1), (1, 0), (1, 1)].map(|(i, j): (usize, usize)| {
                (rows[i].0 * width + columns[j].0, (rows[i].1 * columns[j].1 * share) as f32)
            });
            if !is_max {
                weigh_pixels(simd, x, taps, true, y);
                continue;
            }
            for (at, weight) in taps {
                for (y, &value) in y.iter_mut().zip(&x[at * channels..]) {
                    *y = larger(*y, value * weight);
                }
            }
        }
    }
}
