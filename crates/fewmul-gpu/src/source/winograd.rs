//! Winograd's matrices, as functions that a compiler folds away.

use fewmul_compiler::geometry::Geometry;
use fewmul_winograd::{Transform, winrs::Unit};

use super::KernelWriter;
use crate::{
    Format,
    algorithm::{ConvAxis, tiles},
};

/// The matrices of a transform as the kernels use them.
pub struct Scaled {
    input: Vec<Vec<f64>>,
    filter: Vec<Vec<f64>>,
    output: Vec<Vec<f64>>,
}

fn magnitude(row: &[f64]) -> f64 {
    row.iter().map(|entry| entry.abs()).sum()
}

/// Divides a row by the power of two that leaves it a magnitude of at most 1, and gives that.
fn normalise(row: &mut [f64]) -> f64 {
    let factor = magnitude(row).log2().ceil().exp2();
    row.iter_mut().for_each(|entry| *entry /= factor);
    factor
}

impl Scaled {
    /// F(`tile`, 3). In fp16, each row of the input's matrix gives a power of two to the filter's, so that no
    /// transformed input is larger than the largest input. Then whatever fits the format stays in it.
    pub fn new(tile: usize, format: Format) -> Self {
        let mut own = Self::exact(tile, 3);
        if format == Format::Fp16 {
            for (input, filter) in own.input.iter_mut().zip(&mut own.filter) {
                let factor = normalise(input);
                filter.iter_mut().for_each(|entry| *entry *= factor);
            }
        }
        own
    }

    fn exact(outputs: usize, taps: usize) -> Self {
        let Transform { input, filter, output } =
            Transform::new(outputs, taps).expect("it has 4, 6 or 8 points");
        Self { input: input.rounded(), filter: filter.rounded(), output: output.rounded() }
    }

    /// For WinRS, where both operands are data. Each is normalised, and the output transform makes up for it.
    fn of_unit(unit: Unit, points: usize) -> Self {
        if unit == Unit::DIRECT {
            let row = |row| Vec::from_iter((0..points).map(|column| f64::from(row == column)));
            let (identity, output) =
                (Vec::from_iter((0..points).map(row)), vec![vec![1.0; points]]);
            return Self { input: identity.clone(), filter: identity, output };
        }
        let mut own = Self::exact(unit.taps, unit.length());
        for point in 0..points {
            // Without their common divisor, the entries are powers of the point, which fp16 holds exactly.
            let first = own.filter[point].iter().copied().find(|&entry| entry != 0.0);
            let divisor = first.expect("no row is zeros").abs();
            own.filter[point].iter_mut().for_each(|entry| *entry /= divisor);
            let factor =
                divisor * normalise(&mut own.input[point]) * normalise(&mut own.filter[point]);
            own.output.iter_mut().for_each(|row| row[point] *= factor);
        }
        own
    }

    /// How many times as large as the largest weight a transformed one can be.
    pub fn growth_of_weights(&self) -> f64 {
        self.filter.iter().map(|row| magnitude(row).powi(2)).fold(0.0, f64::max)
    }
}

/// A C++ function for a matrix's entries. It selects, since an array with a variable index goes to memory.
fn function(kind: &str, name: &str, matrix: &[Vec<f64>]) -> String {
    let choose = |index: &str, values: Vec<String>| {
        let (last, others) = values.split_last().expect("no matrix is empty");
        let tests =
            others.iter().enumerate().map(|(i, value)| format!("{index} == {i} ? {value} : "));
        format!("({}{last})", String::from_iter(tests))
    };
    let row = |row: &Vec<f64>| {
        choose("column", row.iter().map(|entry| format!("{kind}({entry:?})")).collect())
    };
    let entry = choose("row", matrix.iter().map(row).collect());
    format!("constexpr {kind} {name}(int row, int column) {{ return {entry}; }}")
}

/// The columns and the values of the entries of each row that are not 0. There are at most `count`,
/// and a row that has fewer repeats one with a value of 0.
fn terms(matrix: &[Vec<f64>], count: usize) -> (Vec<Vec<f64>>, Vec<Vec<f64>>) {
    let of_row = |row: &Vec<f64>| {
        let mut terms =
            Vec::from_iter((0..).map(f64::from).zip(row.clone()).filter(|term| term.1 != 0.0));
        terms.resize(count, (terms[0].0, 0.0));
        terms.into_iter().unzip()
    };
    matrix.iter().map(of_row).unzip()
}

impl KernelWriter<'_> {
    /// What `pack.cu` needs.
    pub fn filter_transform(mut self, tile: usize, format: Format) -> Self {
        self.functions.push(function("double", "filter_matrix", &Scaled::new(tile, format).filter));
        self.number("POINTS", tile + 2)
    }

    /// What `winrs.cu` needs.
    pub fn unit(mut self, unit: Unit, points: usize) -> Self {
        let Scaled { input, filter, output } = Scaled::of_unit(unit, points);
        let matrices =
            [("input_matrix", &input), ("gradient_matrix", &filter), ("output_matrix", &output)];
        self.functions.extend(matrices.map(|(name, matrix)| function("float", name, matrix)));
        self.packed_transform()
            .including(include_str!("../../kernels/winrs/units.h"))
            .including(include_str!("../../kernels/winrs/share.h"))
            .number("POINTS", points)
            .number("TAPS", unit.taps)
            .number("LENGTH", filter[0].len())
            .number("IS_WINOGRAD", unit != Unit::DIRECT)
    }

    /// `packed_transform.h`, which follows the micro-kernel and the number of points.
    pub fn packed_transform(self) -> Self {
        self.including(include_str!("../../kernels/packed_transform.h"))
    }

    /// `winograd.h`, which follows the epilogue.
    pub fn tiles(mut self, layer: &Geometry, tile: usize, format: Format, pools: bool) -> Self {
        let (Scaled { input, output, .. }, [down, across]) =
            (Scaled::new(tile, format), tiles(layer, tile));
        let (rows, factors) = terms(&input, tile);
        self.functions.extend([
            function("int", "term_row", &rows),
            function("float", "term_factor", &factors),
            function("float", "input_matrix", &input),
            function("float", "output_matrix", &output),
            include_str!("../../kernels/winograd.h").to_owned(),
        ]);
        self.layer(layer)
            .number("TILE", tile)
            .number("POOLS", pools)
            .size("TILES_DOWN", down)
            .size("TILES_ACROSS", across)
    }

    /// The sizes that all the kernels of a convolution name alike.
    pub fn layer(self, layer: &Geometry) -> Self {
        self.phase(layer, &ConvAxis::all(layer))
    }

    /// As [`Self::layer`], for one phase of a layer that may be transposed.
    pub fn phase(self, layer: &Geometry, axes: &[ConvAxis; 3]) -> Self {
        self.size("BATCH", layer.batch)
            .size("GROUPS", layer.groups)
            .size("CHANNELS", layer.channels)
            .size("FILTERS", layer.filters)
            .conv_axes(axes)
    }
}

#[cfg(test)]
mod tests {
    use fewmul_ir::f16;

    use super::*;

    #[test]
    fn the_matrices_of_packed_transforms_are_exact_in_fp16_and_enlarge_nothing() {
        let units = [4, 6, 8].into_iter().flat_map(|points| {
            (2..points).map(move |taps| Scaled::of_unit(Unit { points, taps }, points))
        });
        let tiles = [2, 4].map(|tile| Scaled::new(tile, Format::Fp16).input);
        for row in units.flat_map(|unit| [unit.input, unit.filter]).chain(tiles).flatten() {
            assert!(magnitude(&row) <= 1.0 + 1e-12, "{row:?}");
            // A pair's terms of opposite signs are every other one, and are summed over a factor of 3/4 or 1.
            let is_pair = row.windows(2).any(|both| both[0] * both[1] != 0.0);
            let half =
                |first| magnitude(&Vec::from_iter(row.iter().copied().skip(first).step_by(2)));
            assert!(!is_pair || half(0).max(half(1)) <= 0.75, "{row:?}");
            for entry in row.iter().map(|&entry| entry as f32).filter(|&entry| entry != 0.0) {
                let half = f16::from_f32(entry);
                assert!(half.is_normal() && half.to_f32() == entry, "{row:?}");
            }
        }
    }
}
