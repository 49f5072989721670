//! The 1-D transforms of F(N - 2, 3), on vectors of channels.
//!
//! They rely on the order of points that [`Transform`] promises. The rows for `p` and `-p` share an
//! even and an odd partial sum, and the entries that are always zero or one are skipped.

use std::sync::LazyLock;

use fearless_simd::prelude::*;
use fewmul_winograd::Transform;

use crate::kernels::simd::{Isa, Vector};

/// The outputs on each side of a tile.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Tile {
    F2 = 2,
    F4 = 4,
    F6 = 6,
}

impl Tile {
    pub const ALL: [Self; 3] = [Self::F2, Self::F4, Self::F6];

    pub fn side(self) -> usize {
        self as usize
    }

    /// The products for one tile, channel and filter.
    pub fn points(self) -> usize {
        (self.side() + 2).pow(2)
    }

    pub fn transform(self) -> &'static Transform {
        static TRANSFORMS: LazyLock<[Transform; 3]> = LazyLock::new(|| {
            Tile::ALL.map(|tile| Transform::new(tile.side(), 3).expect("4, 6 and 8 points exist"))
        });
        &TRANSFORMS[self.side() / 2 - 1]
    }
}

/// The most points on one axis.
const MOST_POINTS: usize = 8;

/// A [`Transform`]'s input and output matrices, rounded.
#[derive(Clone, Debug)]
pub struct Coefficients {
    input: [[f32; MOST_POINTS]; MOST_POINTS],
    output: [[f32; MOST_POINTS]; MOST_POINTS],
}

impl Coefficients {
    pub fn new(transform: &Transform) -> Self {
        let points = transform.points();
        let table = |matrix: &fewmul_winograd::Matrix, rows: usize| {
            let entry = |r, c| if r < rows && c < points { matrix.at(r, c) as f32 } else { 0.0 };
            std::array::from_fn(|row| std::array::from_fn(|column| entry(row, column)))
        };
        Self {
            input: table(&transform.input, points),
            output: table(&transform.output, points - 2),
        }
    }

    /// From `N` inputs to `N` points.
    #[inline(always)]
    pub fn input<S: Isa, const N: usize>(&self, x: [Vector<S>; N]) -> [Vector<S>; N] {
        let d = &self.input;
        let mut y = x;
        (y[0], y[N - 1]) = (x[N - 2], x[N - 1]);
        for i in 0..N / 2 - 1 {
            y[0] = x[2 * i].mul_add(d[0][2 * i], y[0]);
            y[N - 1] = x[2 * i + 1].mul_add(d[N - 1][2 * i + 1], y[N - 1]);
        }
        for pair in 0..N / 2 - 1 {
            let row = 2 * pair + 1;
            // The odd entries are the point times the even ones after them.
            let (mut even, mut odd) = (x[N - 2], x[N - 3]);
            for i in 1..N / 2 - 1 {
                even = x[2 * i].mul_add(d[row][2 * i], even);
                odd = x[2 * i - 1].mul_add(d[row][2 * i], odd);
            }
            y[row] = odd.mul_add(d[row][N - 3], even);
            y[row + 1] = odd.mul_add(d[row + 1][N - 3], even);
        }
        y
    }

    /// From `N` points to `N - 2` outputs. The last two elements of the result mean nothing.
    #[inline(always)]
    pub fn output<S: Isa, const N: usize>(&self, m: [Vector<S>; N]) -> [Vector<S>; N] {
        let a = &self.output;
        let mut y = m;
        y[N - 3] = m[N - 1];
        for pair in 0..N / 2 - 1 {
            let point = 2 * pair + 1;
            let (sum, difference) = (m[point] + m[point + 1], m[point] - m[point + 1]);
            y[0] += sum;
            for row in 1..N - 2 {
                let term = if row % 2 == 0 { sum } else { difference };
                let starts = pair == 0 && row < N - 3;
                y[row] =
                    if starts { term * a[row][point] } else { term.mul_add(a[row][point], y[row]) };
            }
        }
        y
    }
}
