//! Resizes the planes of a feature map into NCHW: first along the rows, and then down.

use std::ops::Range;

use fewmul_compiler::view::{Layout, View};
use fewmul_ir::ops::Sampling;
use fewmul_macros::simd;

use crate::{
    isa::{Floats, Simd, with_simd},
    runtime::{Address, Frame, Kernel, TASK_ELEMENTS},
};

/// The most columns of a task.
const COLUMNS: usize = 1024;

/// A task stretches a strip of rows into its scratch memory, and blends those.
pub struct ResizePlanes {
    input: View,
    output: View,
    down: Sampling,
    /// The taps of each column in turn.
    across: Vec<(u32, f32)>,
    /// The output rows of each task in a plane, and the input rows that they draw on.
    strips: Vec<[Range<usize>; 2]>,
}

impl ResizePlanes {
    /// Whether there is a kernel for this sampling of the columns: one with 1, 2 or 4 taps for each.
    pub fn suits(across: &Sampling) -> bool {
        let taps = |column| across.taps(column).len();
        matches!(taps(0), 1 | 2 | 4) && (0..across.outputs()).all(|column| taps(column) == taps(0))
    }

    /// Both views are `[N, C, H, W]`, and the output has [`Layout::Nchw`].
    pub fn new(input: View, [down, across]: [Sampling; 2], output: View) -> Self {
        assert!(output.has(Layout::Nchw) && input.shape.len() == 4 && Self::suits(&across));
        let shape = [input.shape[0], input.shape[1], down.outputs(), across.outputs()];
        assert_eq!(output.shape, shape);
        let taps = (0..across.outputs()).flat_map(|column| across.taps(column));
        let tap = |&(at, weight): &(usize, f64)| {
            assert!(at < input.shape[3]);
            (u32::try_from(at).expect("no tensor has as many elements"), weight as f32)
        };
        let height = (TASK_ELEMENTS / across.outputs().min(COLUMNS)).min(64);
        let strip = |first: usize| {
            let rows = first..down.outputs().min(first + height);
            let sources = || rows.clone().flat_map(|row| down.taps(row)).map(|&(at, _)| at);
            let sources = sources().min().unwrap_or(0)..sources().max().map_or(0, |last| last + 1);
            assert!(sources.end <= input.shape[2]);
            [rows, sources]
        };
        let strips = (0..down.outputs()).step_by(height).map(strip).collect();
        Self { across: taps.map(tap).collect(), strips, input, output, down }
    }
}

impl Kernel for ResizePlanes {
    fn views(&self) -> Vec<&View> {
        vec![&self.input, &self.output]
    }

    fn scratch_bytes(&self) -> usize {
        let rows = self.strips.iter().map(|[_, sources]| sources.len()).max().unwrap_or(0);
        rows * self.output.shape[3].min(COLUMNS) * size_of::<f32>()
    }

    fn run(&self, frame: &Frame) {
        let (input, output) = (frame.read(&self.input), frame.write(&self.output));
        let (scratch, isa, strides) = (frame.scratch(self), frame.isa, &self.input.strides);
        let &[batch, channels, height, width] = &self.output.shape[..] else { unreachable!() };
        let (taps, parts) = (self.across.len() / width, width.div_ceil(COLUMNS));
        frame.team.run(batch * channels * self.strips.len() * parts, |index, worker| {
            let (first, index) = (index % parts * COLUMNS, index / parts);
            let (plane, [rows, sources]) =
                (index / self.strips.len(), &self.strips[index % self.strips.len()]);
            let (columns, stretched) = (first..width.min(first + COLUMNS), scratch.of(worker));
            let start = self.input.distance(&[plane / channels, plane % channels]);
            let own = &self.across[columns.start * taps..columns.end * taps];
            // SAFETY: `new` has checked every tap, the scratch memory holds any strip's rows, and
            // these outputs are this task's.
            unsafe {
                for (i, row) in sources.clone().enumerate() {
                    let from = input.at_signed(start + row as isize * strides[2]);
                    let to = stretched.at(i * columns.len());
                    match taps {
                        1 => stretch::<1>(own, from, strides[3], to),
                        2 => stretch::<2>(own, from, strides[3], to),
                        _ => stretch::<4>(own, from, strides[3], to),
                    }
                }
                let first_row =
                    Address(stretched.at(0).wrapping_sub(sources.start * columns.len()));
                for row in rows.clone() {
                    let to = output.at((plane * height + row) * width + columns.start);
                    let taps = self.down.taps(row);
                    with_simd!(isa, simd => blend(simd, taps, first_row, to, columns.len()));
                }
            }
        });
    }
}

/// # Safety
/// Each tap must be within `from`, and `to` must have room for an output for each `N` of them.
unsafe fn stretch<const N: usize>(
    taps: &[(u32, f32)],
    from: *const f32,
    stride: isize,
    to: *mut f32,
) {
    for (column, taps) in taps.as_chunks::<N>().0.iter().enumerate() {
        // SAFETY: every tap lies within `from`, and `to` has room for this column.
        unsafe {
            *to.add(column) =
                taps.iter().map(|&(at, weight)| *from.offset(at as isize * stride) * weight).sum()
        };
    }
}

/// Stores a weighted sum of `rows`, which have `length` floats.
///
/// # Safety
/// The rows that `taps` name must be readable, and `to` writable for one.
#[simd]
unsafe fn blend<S: Simd>(
    simd: S,
    taps: &[(usize, f64)],
    rows: Address,
    to: *mut f32,
    length: usize,
) {
    for at in (0..length).step_by(S::LANES) {
        // Minus zero is what leaves every sum unchanged, even its sign.
        let mut sum = simd.splat(-0.0);
        // SAFETY: `rows` has each row that a tap names, and no access passes `length`.
        unsafe {
            for &(row, weight) in taps {
                let x = simd.load_up_to(rows.at(row * length + at), length - at);
                sum = x.mul_add(weight as f32, sum);
            }
            simd.store_up_to(to.add(at), length - at, sum);
        }
    }
}
