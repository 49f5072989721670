//! Runs a depthwise int8 layer. A task is a band of rows and a block of channels.

use std::{ops::Range, slice};

use fewmul_compiler::geometry::Geometry;
use fewmul_macros::simd;

use crate::{
    conv::int8::{
        kernel::{Int8Kernel, Int8Plan},
        weights::{FilterBlock, PackedMatrix, operand},
    },
    epilogue::{ByteRuns, Int8Writer, Pixels, SumBlock, store_sums},
    gemm::{IntegerFormat, IntegerKernel, Lane, with_integer_kernel},
    isa::{LINE_BYTES, Simd, with_simd},
    runtime::{Address, ByteSource, Frame, ScratchParts, share},
};

/// The vectors of channels in a block. Its bytes fill one vector.
pub const BLOCK_VECTORS: usize = 4;
/// The most columns that are done together, so that their spread rows stay in the first-level cache.
const MOST_COLUMNS: usize = 56;
/// The pixels that are collected for the output stage.
const STORED_PIXELS: usize = 64;
/// The most neighbouring outputs whose sums are in registers.
const MOST_OUTPUTS: usize = 8;

/// A depthwise layer, apart from its operands.
///
/// A *spread row* has a lane for each channel and each position that a window's lane starts at. Those
/// positions are sorted by their remainder under the stride, so that neighbouring outputs read neighbours.
pub struct Plan {
    format: IntegerFormat,
    geometry: Geometry,
    matrix: PackedMatrix,
    lane_bytes: usize,
    weight_bytes: usize,
    /// The parts of a plane's rows.
    pub bands: usize,
    /// The parts of a row, and the columns of the widest.
    strips: [usize; 2],
    /// Each remainder that occurs, and how many more positions than outputs it has.
    remainders: Vec<[usize; 2]>,
    /// For each lane of a row of taps, its position in a spread row for the first output.
    lane_positions: Vec<usize>,
    /// The positions that a spread row has for each remainder.
    run: usize,
    /// The output stage's runs, the pixels, the sums, the widened weights, which input row each spread row
    /// holds, the address of each lane of taps, and the spread rows.
    scratch: ScratchParts<7>,
}

impl Plan {
    pub fn new(
        format: IntegerFormat,
        geometry: Geometry,
        matrix: PackedMatrix,
        [lane_bytes, weight_bytes]: [usize; 2],
        bands: usize,
    ) -> Self {
        let [deep, down, across] = geometry.axes;
        let count = across.windows.div_ceil(MOST_COLUMNS);
        let strips = [count, across.windows.div_ceil(count)];
        let run = strips[1] + across.span() / across.stride;
        let (mut remainders, mut lane_positions) = (Vec::<[usize; 2]>::new(), Vec::new());
        for start in (0..across.kernel).step_by(format.per_lane()).map(|tap| tap * across.dilation)
        {
            let (remainder, ahead) = (start % across.stride, start / across.stride);
            let index =
                remainders.iter().position(|own| own[0] == remainder).unwrap_or(remainders.len());
            remainders.resize(remainders.len().max(index + 1), [0; 2]);
            remainders[index] = [remainder, ahead];
            lane_positions.push(index * run + ahead);
        }
        let block_bytes = BLOCK_VECTORS * format.isa().isa().registers().lanes * size_of::<Lane>();
        let pixels = STORED_PIXELS + MOST_COLUMNS;
        let scratch = ScratchParts::new([
            size_of::<ByteRuns>(),
            pixels * size_of::<usize>(),
            pixels.next_multiple_of(4) * block_bytes,
            matrix.depth * block_bytes,
            deep.kernel * down.kernel * size_of::<usize>(),
            matrix.depth * size_of::<usize>(),
            deep.kernel * down.kernel * remainders.len() * run * block_bytes,
        ]);
        Self {
            format,
            geometry,
            matrix,
            lane_bytes,
            weight_bytes,
            bands,
            strips,
            remainders,
            lane_positions,
            run,
            scratch,
        }
    }

    /// The lanes of taps in a window.
    pub fn depth(&self) -> usize {
        self.matrix.depth
    }

    /// The planes of the output, over the whole batch.
    pub fn planes(&self) -> usize {
        self.geometry.batch * self.geometry.axes[0].windows
    }

    pub fn tasks(&self) -> usize {
        self.planes() * self.bands * self.matrix.blocks.count
    }

    /// The same layer, in the bands that give so many [tasks](Self::tasks).
    pub fn with_tasks(self, tasks: usize) -> Self {
        Self { bands: (tasks / (self.planes() * self.matrix.blocks.count)).max(1), ..self }
    }
}

impl Int8Plan for Plan {
    fn geometry(&self) -> &Geometry {
        &self.geometry
    }

    fn weight_bytes(&self) -> usize {
        self.weight_bytes
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch.bytes()
    }

    fn run(kernel: &Int8Kernel<Self>, frame: &Frame) {
        let plan @ Plan { format, geometry, matrix, bands, .. } = kernel.plan();
        let (source, weights, writer) = kernel.bind(frame);
        let (scratch, blocks) = (frame.scratch(kernel), matrix.blocks.count);
        frame.team.run(plan.tasks(), |index, worker| {
            let (plane, planes) = (index / blocks / bands, geometry.axes[0].windows);
            let task = Task {
                plan,
                source,
                place: [plane / planes, plane % planes],
                rows: share(geometry.axes[1].windows, *bands, index / blocks % bands),
                block: matrix.block(weights.start, 0, index % blocks),
                padding: [writer.input_zero_point; LINE_BYTES],
            };
            // SAFETY: the operands have the plan's sizes, and each task has rows and channels of its own.
            with_simd!(format.isa().isa(), simd => unsafe { run_task(simd, &task, &writer, scratch.of(worker)) });
        });
    }
}

struct Task<'a> {
    plan: &'a Plan,
    source: ByteSource,
    /// The output's image, and its plane in that.
    place: [usize; 2],
    rows: Range<usize>,
    block: FilterBlock,
    /// A pixel of the zero point.
    padding: [u8; LINE_BYTES],
}

/// # Safety
/// The task must be one of its plan's, on operands of the plan's sizes, and `scratch` this worker's.
#[simd]
unsafe fn run_task<S: Simd>(simd: S, task: &Task, writer: &Int8Writer, scratch: Address<u8>) {
    let &Task { plan, place: [image, z], block, .. } = task;
    let (format, [deep, down, across], vectors) =
        (plan.format, plan.geometry.axes, block.width / S::LANES);
    let [runs, pixels, sums, widened, held, taps, spread] = plan.scratch.at(scratch);
    let sums = sums.cast::<i32>();
    // SAFETY: the scratch memory has each part, and the block has `depth` rows.
    unsafe {
        let pixels =
            slice::from_raw_parts_mut(pixels.cast::<usize>(), STORED_PIXELS + MOST_COLUMNS);
        let mut window = SpreadWindow {
            rows: spread.cast(),
            held: slice::from_raw_parts_mut(held.cast(), deep.kernel * down.kernel),
            first_slot: 0,
            taps: slice::from_raw_parts_mut(taps.cast(), plan.depth()),
        };
        let packed = (block.panels, plan.depth() * vectors);
        let weights = operand(simd, format, plan.lane_bytes, packed, widened.cast());
        let FilterBlock { channel, filters, weight_sums, .. } = block;
        let input_shift = format.input_shift::<S>();
        let store = |listed: &[usize]| {
            let is_run = plan.strips[0] == 1 && down.dilation == 1;
            let pixels = if is_run { Pixels::From(listed[0]) } else { Pixels::Listed(listed) };
            let block = SumBlock {
                sums,
                rows: listed.len(),
                pixels,
                channel,
                filters,
                weight_sums,
                input_shift,
            };
            store_sums(simd, writer, &block, &mut *runs.cast());
        };

        let mut count = 0;
        for columns in (0..plan.strips[0]).map(|strip| share(across.windows, plan.strips[0], strip))
        {
            window.held.fill(usize::MAX);
            // Outputs that are a dilation apart share their input rows.
            for first in task.rows.clone().take(down.dilation) {
                for y in (first..task.rows.end).step_by(down.dilation) {
                    window.move_to(simd, task, y, &columns);
                    let row = Row {
                        taps: window.taps,
                        weights,
                        vectors,
                        sums: sums.add(count * block.width),
                    };
                    with_integer_kernel!(format, M => multiply_row::<M, S>(simd, &row, columns.len()));
                    let first_pixel =
                        ((image * deep.windows + z) * down.windows + y) * across.windows;
                    for (pixel, x) in pixels[count..].iter_mut().zip(columns.clone()) {
                        *pixel = first_pixel + x;
                    }
                    count += columns.len();
                    if count + plan.strips[1] > STORED_PIXELS {
                        store(&pixels[..std::mem::take(&mut count)]);
                    }
                }
            }
        }
        if count > 0 {
            store(&pixels[..count]);
        }
    }
}

/// The spread rows under one row of outputs. Each plane of the filter has a ring of them.
struct SpreadWindow<'a> {
    rows: *mut Lane,
    /// The input row in each slot, counted from the start of the padding.
    held: &'a mut [usize],
    /// The slot of each ring that the top row of taps is expected in.
    first_slot: usize,
    /// For each lane of taps, where the first output reads it.
    taps: &'a mut [*const Lane],
}

impl SpreadWindow<'_> {
    /// Spreads the input rows for output row `y` that are not there already.
    ///
    /// # Safety
    /// The window must be in the scratch memory of the task's plan, and the output must have that row.
    #[inline(always)]
    unsafe fn move_to<S: Simd>(&mut self, simd: S, task: &Task, y: usize, columns: &Range<usize>) {
        let (plan, position) = (task.plan, BLOCK_VECTORS * S::LANES);
        let ([deep, down, across], row_lanes) =
            (plan.geometry.axes, plan.remainders.len() * plan.run * position);
        let (mut lanes, [image, z]) = (self.taps.iter_mut(), task.place);
        for z_tap in 0..deep.kernel {
            let input_plane = deep.inside(z, z_tap).map(|z| image * deep.size + z);
            for (y_tap, slot) in
                (self.first_slot..down.kernel).chain(0..self.first_slot).enumerate()
            {
                let (slot, padded_y) =
                    (z_tap * down.kernel + slot, y * down.stride + y_tap * down.dilation);
                let row = self.rows.wrapping_add(slot * row_lanes);
                if std::mem::replace(&mut self.held[slot], padded_y) != padded_y {
                    let line = input_plane
                        .zip(down.inside(y, y_tap))
                        .map(|(plane, y)| plane * down.size + y);
                    // SAFETY: the line is inside the input, and the slot has room for a spread row.
                    unsafe {
                        match (plan.format.is_quads(), across.kernel) {
                            (false, _) => spread_row::<S, 2, 16>(simd, task, line, columns, row),
                            (true, ..=3) => spread_row::<S, 3, 8>(simd, task, line, columns, row),
                            (true, _) => spread_row::<S, 4, 8>(simd, task, line, columns, row),
                        }
                    }
                }
                for (at, lane) in plan.lane_positions.iter().zip(&mut lanes) {
                    *lane = row.wrapping_add(at * position);
                }
            }
        }
        self.first_slot += down.stride;
        while self.first_slot >= down.kernel {
            self.first_slot -= down.kernel;
        }
    }
}

/// Spreads one `line` of the input, or of padding, for the outputs in `columns`. A lane gets `TAPS` neighbouring
/// taps of `BITS` each.
///
/// # Safety
/// The input must have that line, and `to` room for a spread row.
#[simd]
#[inline(never)]
unsafe fn spread_row<S: Simd, const TAPS: usize, const BITS: i32>(
    simd: S,
    task: &Task,
    line: Option<usize>,
    columns: &Range<usize>,
    to: *mut Lane,
) {
    let &Task { plan, source, block, .. } = task;
    let (across, position) = (plan.geometry.axes[2], BLOCK_VECTORS * S::LANES);
    let first = source.pixel(line.unwrap_or(0) * across.size).wrapping_add(block.channel);
    let size = if line.is_some() { across.size } else { 0 };
    // A whole vector is loaded from each pixel, even if the block is narrower.
    let is_loadable = block.filters == S::BYTES
        || source.can_load(first.wrapping_add((across.size - 1) * source.stride), S::BYTES);
    let mut spare = [[0; LINE_BYTES]; TAPS];
    for (index, &[remainder, extra]) in plan.remainders.iter().enumerate() {
        let mut to = to.wrapping_add(index * plan.run * position);
        let mut x = (across.position(columns.start, 0) + remainder as isize) as usize;
        for _ in 0..columns.len() + extra {
            let mut inputs = [task.padding.as_ptr(); TAPS];
            // SAFETY: only pixels within the line are read, and the run has room for these positions.
            unsafe {
                for (tap, (input, spare)) in inputs.iter_mut().zip(&mut spare).enumerate() {
                    // A position before the line has wrapped around.
                    let x = x.wrapping_add(tap * across.dilation);
                    if x < size {
                        *input = first.add(x * source.stride);
                        if !is_loadable {
                            *input = source.readable(*input, block.filters, S::BYTES, spare);
                        }
                    }
                }
                for at in (0..position).step_by(S::LANES) {
                    if at == position / 2 && block.width <= at {
                        break;
                    }
                    let mut lanes = simd.load_u8_as_32(inputs[0].add(at));
                    for (tap, input) in inputs.iter().enumerate().skip(1) {
                        lanes = simd.or(
                            lanes,
                            simd.shift_left32(simd.load_u8_as_32(input.add(at)), BITS * tap as i32),
                        );
                    }
                    let lanes = match BITS {
                        16 => simd.arrange_pairs(lanes),
                        _ if S::HAS_SIGNED_QUADS => simd.xor(lanes, simd.splat8(128)),
                        _ => lanes,
                    };
                    simd.store_ints(to.add(at), lanes);
                }
            }
            (x, to) = (x.wrapping_add(across.stride), to.wrapping_add(position));
        }
    }
}

/// One row of outputs.
struct Row<'a> {
    /// For each lane of taps, where the first output reads it.
    taps: &'a [*const Lane],
    /// For each lane of taps, `vectors` of weights.
    weights: *const Lane,
    vectors: usize,
    sums: *mut i32,
}

/// # Safety
/// The machine must have the instructions of `M`, and the row must have so many `outputs`.
#[simd]
#[inline(never)]
unsafe fn multiply_row<M: IntegerKernel<S>, S: Simd>(simd: S, row: &Row, outputs: usize) {
    let mut first = 0;
    while first < outputs {
        let count = MOST_OUTPUTS.min(outputs - first);
        macro_rules! counts {
            ($($count:literal)*) => {
                // SAFETY: the row has `count` outputs from `first`.
                unsafe {
                    match count {
                        $($count => multiply_outputs::<M, S, $count>(simd, row, first),)*
                        _ => multiply_outputs::<M, S, MOST_OUTPUTS>(simd, row, first),
                    }
                }
            };
        }
        counts!(1 2 3 4 5 6 7);
        first += count;
    }
}

/// # Safety
/// As for [`multiply_row`], for `COUNT` outputs from `first`.
#[inline(always)]
unsafe fn multiply_outputs<M: IntegerKernel<S>, S: Simd, const COUNT: usize>(
    simd: S,
    row: &Row,
    first: usize,
) {
    let (position, width) = (BLOCK_VECTORS * S::LANES, row.vectors * S::LANES);
    for at in (0..width).step_by(S::LANES) {
        let (mut sums, mut weights) = ([simd.splat32(0); COUNT], row.weights.wrapping_add(at));
        // SAFETY: each lane of taps has weights, and a position for each of these outputs.
        unsafe {
            for &tap in row.taps {
                let (inputs, weight) =
                    (simd.opaque_address(tap.add(first * position + at)), simd.load_ints(weights));
                for (i, sum) in sums.iter_mut().enumerate() {
                    *sum = M::multiply_add(
                        simd,
                        simd.load_ints(inputs.add(i * position)),
                        weight,
                        *sum,
                    );
                }
                weights = weights.wrapping_add(width);
            }
            for (i, sum) in sums.into_iter().enumerate() {
                simd.store_ints(row.sums.add((first + i) * width + at), sum);
            }
        }
    }
}
