//! The 1-D transforms of F(m, r) with N points, on vectors of channels.
//!
//! They rely on the order of points that [`Transform`] promises. The rows for `p` and `-p` share an
//! even and an odd partial sum, and the entries that are always zero or one are skipped.

use std::sync::OnceLock;

use fewmul_winograd::{Matrix, Transform};

use crate::isa::{Floats, Simd, Vector};

/// The most points on one axis.
pub const MOST_POINTS: usize = 8;

type Table = [[f32; MOST_POINTS]; MOST_POINTS];

/// A [`Transform`]'s matrices, rounded and padded with zeros.
#[derive(Clone, Copy, Debug)]
pub struct Coefficients {
    input: Table,
    output: Table,
    pub filter: Table,
    /// See [`Transform::growth`].
    pub growth: f64,
}

impl Coefficients {
    /// For 4, 6 or 8 points and fewer taps, or for the identity: one point and one tap.
    pub fn of(points: usize, taps: usize) -> &'static Self {
        static ALL: [[OnceLock<Coefficients>; MOST_POINTS]; MOST_POINTS + 1] =
            [const { [const { OnceLock::new() }; MOST_POINTS] }; MOST_POINTS + 1];
        ALL[points][taps].get_or_init(|| {
            let outputs = points + 1 - taps;
            let Some(transform) = Transform::new(outputs, taps) else {
                assert_eq!((points, taps), (1, 1));
                let one = [[1.0; MOST_POINTS]; MOST_POINTS];
                return Self { input: one, output: one, filter: one, growth: 1.0 };
            };
            let table = |matrix: &Matrix, rows: usize, columns: usize| {
                let entry =
                    |r, c| if r < rows && c < columns { matrix.at(r, c) as f32 } else { 0.0 };
                std::array::from_fn(|row| std::array::from_fn(|column| entry(row, column)))
            };
            Self {
                input: table(&transform.input, points, points),
                output: table(&transform.output, outputs, points),
                filter: table(&transform.filter, points, taps),
                growth: transform.growth(),
            }
        })
    }

    /// From `N` inputs to `N` points.
    #[inline(always)]
    pub fn input<S: Simd, const N: usize>(&self, x: [Vector<S>; N]) -> [Vector<S>; N] {
        if N == 1 {
            return x;
        }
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

    /// The transpose of [`Self::output`]: from the gradients of `L` outputs to `N` points.
    #[inline(always)]
    pub fn spread<S: Simd, const N: usize, const L: usize>(
        &self,
        y: [Vector<S>; N],
    ) -> [Vector<S>; N] {
        if N == 1 {
            return y;
        }
        let (a, mut m) = (&self.output, y);
        m[N - 1] = y[L - 1];
        for point in (1..N - 1).step_by(2) {
            // The odd powers are the point times the even ones.
            let mut sums = [y[0], y[1]];
            for row in 2..L {
                sums[row % 2] = y[row].mul_add(a[row / 2 * 2][point], sums[row % 2]);
            }
            m[point] = sums[1].mul_add(a[1][point], sums[0]);
            m[point + 1] = sums[1].mul_add(a[1][point + 1], sums[0]);
        }
        m
    }

    /// The transpose of the filter's transform: hands the gradient of each of `taps` to `emit`.
    #[inline(always)]
    pub fn collect<S: Simd, const N: usize>(
        &self,
        mut m: [Vector<S>; N],
        taps: usize,
        mut emit: impl FnMut(usize, Vector<S>),
    ) {
        if N == 1 {
            return emit(0, m[0]);
        }
        for point in (1..N - 1).step_by(2) {
            (m[point], m[point + 1]) = (m[point] + m[point + 1], m[point] - m[point + 1]);
        }
        let g = &self.filter;
        for tap in 0..N - 1 {
            if tap < taps {
                let mut sum = if tap == 0 { m[0] * g[0][0] } else { m[N - 1] * g[N - 1][tap] };
                for point in (1..N - 1).step_by(2) {
                    sum = m[point + tap % 2].mul_add(g[point][tap], sum);
                }
                emit(tap, sum);
            }
        }
    }

    /// From `N` points to the outputs, after which the result's elements mean nothing. `THREE`
    /// promises that there are three taps, which spares the work that is known to give zero.
    #[inline(always)]
    pub fn output<S: Simd, const N: usize, const THREE: bool>(
        &self,
        m: [Vector<S>; N],
    ) -> [Vector<S>; N] {
        if N == 1 {
            return m;
        }
        let (a, rows) = (&self.output, if THREE { N - 2 } else { N - 1 });
        let mut y = m;
        for row in 1..rows {
            y[row] = if THREE { m[N - 1] } else { m[N - 1] * a[row][N - 1] };
        }
        for pair in 0..N / 2 - 1 {
            let point = 2 * pair + 1;
            let (sum, difference) = (m[point] + m[point + 1], m[point] - m[point + 1]);
            y[0] += sum;
            for row in 1..rows {
                let term = if row % 2 == 0 { sum } else { difference };
                let starts = THREE && pair == 0 && row + 1 < rows;
                y[row] =
                    if starts { term * a[row][point] } else { term.mul_add(a[row][point], y[row]) };
            }
        }
        y
    }
}
