//! Finds the pixels of a K block's tiles. Padding, stride and dilation are all addressing.

use std::{iter::repeat_n, ops::Range};

use fewmul_compiler::geometry::windows_with;

use super::{KBlock, Task};
use crate::conv::winograd::{MOST_POINTS, OUTSIDE, pixel_or_zeros};

/// Tiles that lie side by side.
pub struct Run {
    image: usize,
    /// The plane and the row of their first outputs.
    z: usize,
    y: usize,
    /// Their numbers along the region's row.
    tiles: Range<usize>,
}

/// Replaces `runs` with the K block's.
pub fn find_runs(task: &Task, k_block: &KBlock, runs: &mut Vec<Run>) {
    let (depth, [down, across]) = (task.layer.plan.geometry.axes[0].windows, &k_block.region.sides);
    let (rows, columns, Range { start, end }) =
        (down.tiling.count(), across.tiling.count(), &k_block.tiles);
    runs.clear();
    runs.extend((start / columns..end.div_ceil(columns)).map(|row| Run {
        image: row / rows / depth,
        z: row / rows % depth,
        y: down.origin(row % rows),
        tiles: start.saturating_sub(row * columns)..columns.min(end - row * columns),
    }));
}

/// A row of merged taps that reaches into the padding.
pub struct Edge {
    pub tile: usize,
    /// Where its first tap would lie.
    pub start: *const f32,
    /// The floats from there on that exist.
    pub inside: Range<usize>,
}

/// The pixels of one operand, tile by tile and row by row. Those that do not exist are a row of zeros.
#[derive(Default)]
pub struct Sources {
    pub pixels: Vec<*const f32>,
    /// The rows and the columns of a tile.
    pub sides: [usize; 2],
    /// If tiles overlap, the pixels that the tile before does not have too.
    unshared: Vec<*const f32>,
    /// These are listed as zeros in `pixels`.
    pub edges: Vec<Edge>,
}

impl Sources {
    /// The pixels, with few repetitions.
    pub fn distinct(&self) -> &[*const f32] {
        if self.unshared.is_empty() { &self.pixels } else { &self.unshared }
    }

    fn start(&mut self, sides: [usize; 2]) {
        self.sides = sides;
        self.pixels.clear();
        self.unshared.clear();
        self.edges.clear();
    }

    /// The inputs that one piece of the filter meets.
    pub fn find_inputs(&mut self, task: &Task, k_block: &KBlock, runs: &[Run], piece: [usize; 3]) {
        let (layer, [tall, wide]) =
            (task.layer, k_block.region.sides.each_ref().map(|side| side.unit));
        let ([deep, down, across], stride) = (layer.plan.geometry.axes, layer.input.stride);
        let (top, left) = (piece[1] * tall.taps, piece[2] * wide.taps);
        let row = |run: &Run, i: usize| {
            let (z, y) = (deep.inside(run.z, piece[0])?, down.inside(run.y, top + i)?);
            Some(((run.image * deep.size + z) * down.size + y) * across.size * stride)
        };
        self.start([tall.points, wide.points]);
        if k_block.region.points() == 1 {
            return self.find_windows(task, k_block, runs, left, |run| row(run, 0));
        }
        let column = |x: usize, j: usize| Some(across.inside(x, left + j)? * stride);
        self.fill(task, k_block, task.input.at(0), runs, row, column);
        if wide.taps > 1 {
            let rows = self.pixels.chunks(wide.points);
            rows.for_each(|row| self.unshared.extend(&row[wide.taps - 1..]));
        }
    }

    /// With one output to a tile, addressing each by itself would cost as much as its products.
    fn find_windows(
        &mut self,
        task: &Task,
        k_block: &KBlock,
        runs: &[Run],
        tap: usize,
        row: impl Fn(&Run) -> Option<usize>,
    ) {
        let (layer, first) = (task.layer, k_block.region.sides[1].outputs.start);
        let (across, stride, zeros) =
            (layer.plan.geometry.axes[2], layer.input.stride, layer.zeros.as_ptr());
        let last_tap = if layer.plan.merges_taps(k_block.region) { across.kernel - 1 } else { tap };
        let whole = windows_with(&across, tap).start..windows_with(&across, last_tap).end;
        for run in runs {
            let Some(row) = row(run) else {
                self.pixels.extend(repeat_n(zeros, run.tiles.len()));
                continue;
            };
            let (start, end) = (first + run.tiles.start, first + run.tiles.end);
            let inner = whole.start.clamp(start, end)..whole.end.max(whole.start).clamp(start, end);
            let offset = |x: usize| row as isize + across.position(x, tap) * stride as isize;
            let pixel = |x: usize| task.input.at_signed(offset(x)).cast_const();
            if last_tap > tap {
                self.edges.extend((start..inner.start).chain(inner.end..end).map(|x| {
                    let taps =
                        |to: isize| (to - across.position(x, 0)).clamp(0, across.kernel as isize);
                    let inside =
                        taps(0) as usize * stride..taps(across.size as isize) as usize * stride;
                    Edge { tile: self.pixels.len() + x - start, start: pixel(x), inside }
                }));
            }
            self.pixels.extend(repeat_n(zeros, inner.start - start));
            self.extend_evenly(pixel(inner.start), across.stride * stride, inner.len());
            self.pixels.extend(repeat_n(zeros, end - inner.end));
        }
    }

    /// The gradients of the tiles' outputs.
    pub fn find_gradients(&mut self, task: &Task, k_block: &KBlock, runs: &[Run]) {
        let ([deep, down, across], stride) =
            (task.layer.plan.geometry.axes, task.layer.gradient.stride);
        let sides = &k_block.region.sides;
        let output = |side: usize, first: usize, i: usize| {
            Some(first + i * sides[side].tiling.dilation).filter(|&at| at < sides[side].outputs.end)
        };
        let row_at = |run: &Run, y: usize| {
            ((run.image * deep.windows + run.z) * down.windows + y) * across.windows * stride
        };
        self.start(sides.each_ref().map(|side| side.tiling.tile));
        if k_block.region.points() == 1 {
            for run in runs {
                let first = row_at(run, run.y) + sides[1].origin(run.tiles.start) * stride;
                self.extend_evenly(task.gradient.at(first), stride, run.tiles.len());
            }
            return;
        }
        let row = |run: &Run, i: usize| Some(row_at(run, output(0, run.y, i)?));
        let column = |x: usize, j: usize| Some(output(1, x, j)? * stride);
        self.fill(task, k_block, task.gradient.at(0), runs, row, column);
    }

    fn extend_evenly(&mut self, first: *const f32, step: usize, count: usize) {
        self.pixels.extend((0..count).map(|i| first.wrapping_add(i * step)));
    }

    /// `row` and `column` give the offsets of those that exist, for a run and for a tile's first output.
    fn fill(
        &mut self,
        task: &Task,
        k_block: &KBlock,
        start: *const f32,
        runs: &[Run],
        row: impl Fn(&Run, usize) -> Option<usize>,
        column: impl Fn(usize, usize) -> Option<usize>,
    ) {
        fn offsets(count: usize, offset: impl Fn(usize) -> Option<usize>) -> [isize; MOST_POINTS] {
            std::array::from_fn(|i| {
                (i < count).then(|| offset(i)).flatten().map_or(OUTSIDE, |at| at as isize)
            })
        }
        let (zeros, [height, width]) = (task.layer.zeros.as_ptr(), self.sides);
        let pixel = |offset: isize| pixel_or_zeros(start, offset, zeros);
        for run in runs {
            let rows = offsets(height, |i| row(run, i));
            for x in run.tiles.clone().map(|tile| k_block.region.sides[1].origin(tile)) {
                let columns = offsets(width, |j| column(x, j));
                for row in &rows[..height] {
                    self.pixels.extend(columns[..width].iter().map(|column| pixel(row + column)));
                }
            }
        }
    }
}
