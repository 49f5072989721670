//! The first values of a binary layer's accumulators: the part of each sum that is not in the input's bits.
//!
//! That part is −Σ W over the taps that are not padding, and twice the filter's ones besides where xor
//! counts. It has the sign, the bias and the rotation that `kernels/bit_layer.cu` takes out again.
//!
//! Along an axis, the taps before the start only get fewer and those past the end only more. So their
//! difference tells which taps are left, and a table has a row for each such case of the three axes.

use std::ops::Range;

use fewmul_compiler::geometry::Geometry;
use fewmul_ir::{Tensor, index::map_indices, ops::Axis};

use crate::algorithm::BitPath;

/// The bits of the float 1.5 · 2²³.
const BIAS: u32 = 0x4b40_0000;

/// The table, and how a kernel finds its rows.
pub struct Totals {
    /// `[row, filter]`, with the filters padded to 8. The last row has the number of ones in each.
    pub table: Tensor,
    /// The row in which the difference is 0 on each axis. The table need not have it.
    pub inside_row: isize,
    /// The rows from one case of an axis to the next.
    pub strides: [usize; 3],
}

/// The least difference on an axis, and from there on the taps that each leaves.
fn cases(axis: Axis) -> (isize, Vec<Range<usize>>) {
    let case = |output: usize| {
        let position = |tap| (output * axis.stride + tap * axis.dilation) as isize - axis.pads[0];
        let below = |limit| (0..axis.kernel).take_while(|&tap| position(tap) < limit).count();
        let taps = below(0)..below(axis.size as isize);
        ((axis.kernel - taps.end) as isize - taps.start as isize, taps)
    };
    let (least, mut all) = (case(0).0, Vec::new());
    for (difference, taps) in (0..axis.windows).map(case) {
        // A stride may skip some, whose rows are never read.
        all.resize((difference - least) as usize + 1, taps);
    }
    (least, all)
}

impl Totals {
    /// `by_tap` has the sums of the weights' signs, as `[tap, filter]`.
    pub fn new(layer: &Geometry, by_tap: &[f32], path: BitPath) -> Self {
        let (filters, cases) = (layer.filters, layer.axes.map(cases));
        let by_tap = |tap: usize, filter: usize| by_tap[tap * filters + filter] as i32;
        let ones = Vec::from_iter((0..filters).map(|filter| {
            let total: i32 = (0..layer.taps()).map(|tap| by_tap(tap, filter)).sum();
            ((layer.taps() * layer.channels) as i32 + total) / 2
        }));
        let (counts, [_, down, across]) = (cases.each_ref().map(|own| own.1.len()), layer.axes);
        let row = |case: &[usize]| {
            let taps = |axis: usize| cases[axis].1[case[axis]].clone();
            let lines = taps(0).flat_map(|z| taps(1).map(move |y| z * down.kernel + y));
            let inside = lines.flat_map(|line| taps(2).map(move |x| line * across.kernel + x));
            Vec::from_iter((0..filters).map(|filter| {
                let total: i32 = inside.clone().map(|tap| by_tap(tap, filter)).sum();
                match path {
                    BitPath::And => BIAS.wrapping_add_signed(-total).rotate_right(2),
                    _ => BIAS.wrapping_add_signed(total - 2 * ones[filter]).rotate_right(1),
                }
            }))
        };
        let mut rows = map_indices(&counts, row);
        rows.push(ones.iter().map(|&ones| ones as u32).collect());
        rows.iter_mut().for_each(|row| row.resize(filters.next_multiple_of(8), 0));
        let strides = [counts[1] * counts[2], counts[2], 1];
        Self {
            table: Tensor::new([rows.len(), rows[0].len()], rows.concat())
                .expect("it has that size"),
            inside_row: (0..3).map(|i| -cases[i].0 * strides[i] as isize).sum(),
            strides,
        }
    }
}
