//! The matrices of F(m, r), by the Toom-Cook construction.
//!
//! F(m, r) gives `m` outputs of an `r`-tap correlation from `m + r - 1` inputs, with that many
//! multiplications: `y = A · ((G · g) ⊙ (D · x))`. Each product belongs to one interpolation point.

type Rational = num_rational::Ratio<i64>;

/// A matrix of exact fractions.
#[derive(Clone, Debug, PartialEq)]
pub struct Matrix(Vec<Vec<Rational>>);

impl Matrix {
    /// An entry, rounded.
    pub fn at(&self, row: usize, column: usize) -> f64 {
        let entry = self.0[row][column];
        *entry.numer() as f64 / *entry.denom() as f64
    }

    /// Every entry, rounded, by rows.
    pub fn rounded(&self) -> Vec<Vec<f64>> {
        let row = |row: usize| (0..self.0[row].len()).map(|column| self.at(row, column)).collect();
        (0..self.0.len()).map(row).collect()
    }

    fn row_energy(&self, row: usize) -> f64 {
        (0..self.0[row].len()).map(|column| self.at(row, column).powi(2)).sum()
    }
}

/// F(m, r) on the points `0, p, -p, q, -q, ..., ∞`, in that order.
///
/// The rows for `p` and `-p` differ only in the signs of every other entry, which lets a kernel
/// share their even and odd partial sums.
#[derive(Clone, Debug, PartialEq)]
pub struct Transform {
    /// `D`, points by inputs.
    pub input: Matrix,
    /// `G`, points by taps.
    pub filter: Matrix,
    /// `A`, outputs by points.
    pub output: Matrix,
}

impl Transform {
    /// F(`outputs`, `taps`), if it has 4, 6 or 8 points. More points lose too many digits.
    pub fn new(outputs: usize, taps: usize) -> Option<Self> {
        let magnitudes: &[(i64, i64)] = match (outputs + taps).checked_sub(1)? {
            4 => &[(1, 1)],
            // These have half the error of the usual 1 and 2.
            6 => &[(3, 4), (3, 2)],
            8 => &[(1, 1), (2, 1), (1, 2)],
            _ => return None,
        };
        let pairs =
            magnitudes.iter().flat_map(|&(n, d)| [Rational::new(n, d), Rational::new(-n, d)]);
        let finite: Vec<_> = std::iter::once(Rational::ZERO).chain(pairs).collect();
        (outputs > 0 && taps > 0).then(|| Self::on_points(&finite, outputs, taps))
    }

    fn on_points(finite: &[Rational], outputs: usize, taps: usize) -> Self {
        let points = finite.len() + 1;
        let is = |condition: bool| Rational::from(i64::from(condition));
        let (mut input, mut filter) = (Vec::new(), Vec::new());
        for &point in finite {
            let others = || finite.iter().copied().filter(move |&other| other != point);
            input.push(polynomial(others(), points));
            let scale: Rational = others().map(|other| point - other).product();
            filter.push((0..taps).map(|tap| point.pow(tap as i32) / scale).collect());
        }
        input.push(polynomial(finite.iter().copied(), points));
        filter.push((0..taps).map(|tap| is(tap == taps - 1)).collect());
        let output_row = |row: usize| {
            let powers = finite.iter().map(|point| point.pow(row as i32));
            powers.chain([is(row == outputs - 1)]).collect()
        };
        let output = (0..outputs).map(output_row).collect();
        Self { input: Matrix(input), filter: Matrix(filter), output: Matrix(output) }
    }

    /// The number of products, which is also the number of inputs.
    pub fn points(&self) -> usize {
        self.input.0.len()
    }

    /// How much larger the products' variance is than that of the outputs that they cancel to. Their
    /// rounding errors are larger in the same measure.
    pub fn growth(&self) -> f64 {
        let (outputs, taps) = (self.output.0.len(), self.filter.0[0].len());
        let energy = |point| {
            let spread: f64 = (0..outputs).map(|row| self.output.at(row, point).powi(2)).sum();
            spread * self.filter.row_energy(point) * self.input.row_energy(point)
        };
        (0..self.points()).map(energy).sum::<f64>() / (outputs * taps) as f64
    }
}

/// The expected relative L2 error in fp32, on uncorrelated zero-mean data, when `depth` products are
/// summed one after another. `growth` is the product of each axis's [`Transform::growth`].
pub fn expected_error(growth: f64, depth: usize) -> f64 {
    // A running sum averages half its final variance; the transforms add a few more roundings.
    const ONE_ROUNDING: f64 = 2.5e-8;
    ONE_ROUNDING * (growth * (depth as f64 / 2.0 + 12.0)).sqrt()
}

/// The first `length` coefficients, lowest first, of the monic polynomial with these roots.
fn polynomial(roots: impl Iterator<Item = Rational>, length: usize) -> Vec<Rational> {
    let mut coefficients = vec![Rational::ZERO; length];
    coefficients[0] = Rational::ONE;
    for root in roots {
        for i in (0..length).rev() {
            let shifted = if i > 0 { coefficients[i - 1] } else { Rational::ZERO };
            coefficients[i] = shifted - root * coefficients[i];
        }
    }
    coefficients
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The algorithm is bilinear, so it is right if it is right on every pair of unit vectors.
    #[test]
    fn every_transform_is_exactly_a_correlation() {
        for (points, taps) in [4, 6, 8].into_iter().flat_map(|n| (1..=n).map(move |r| (n, r))) {
            let Transform { input, filter, output } =
                Transform::new(points + 1 - taps, taps).unwrap();
            for (y, row) in output.0.iter().enumerate() {
                for (tap, x) in (0..taps).flat_map(|tap| (0..points).map(move |x| (tap, x))) {
                    let term = |p: usize| row[p] * filter.0[p][tap] * input.0[p][x];
                    let sum: Rational = (0..points).map(term).sum();
                    assert_eq!(sum, i64::from(x == y + tap).into(), "{points} points, {taps} taps");
                }
            }
        }
    }

    #[test]
    fn other_sizes_are_refused() {
        for (outputs, taps) in [(3, 3), (14, 3), (0, 5), (0, 0)] {
            assert_eq!(Transform::new(outputs, taps), None);
        }
    }
}
