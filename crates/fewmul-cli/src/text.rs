//! Numbers, tensors and tables as people read them.

use fewmul::{DType, StepReport, Tensor};

use crate::arrays;

pub fn duration(seconds: f64) -> String {
    match seconds {
        ..1e-3 => format!("{:.1} us", seconds * 1e6),
        ..1.0 => format!("{:.2} ms", seconds * 1e3),
        _ => format!("{seconds:.2} s"),
    }
}

pub fn bytes(count: usize) -> String {
    match count {
        ..1_000 => format!("{count} B"),
        1_000..1_000_000 => format!("{:.1} kB", count as f64 / 1e3),
        _ => format!("{:.1} MB", count as f64 / 1e6),
    }
}

pub fn shape(sizes: &[usize]) -> String {
    match sizes {
        [] => "scalar".to_owned(),
        _ => sizes.iter().map(usize::to_string).collect::<Vec<_>>().join("x"),
    }
}

/// The titles of [`step_cells`], for a [`Table`].
pub const STEP_COLUMNS: [&str; 4] = [">#", "operators", "algorithm", "shape"];

/// The cells that say which step a row is about. Steps count from 1.
pub fn step_cells(index: usize, step: &StepReport) -> [String; 4] {
    [(index + 1).to_string(), step.operators.join("+"), step.algorithm.clone(), shape(&step.shape)]
}

pub fn estimate(step: &StepReport) -> String {
    step.estimated_seconds.map_or_else(|| "-".to_owned(), duration)
}

/// One line on a tensor: its values if they are few, and otherwise their range.
pub fn summary(name: &str, tensor: &Tensor) -> String {
    const FEW: usize = 8;
    let head = format!("{name}: {}{:?}", tensor.dtype(), tensor.shape());
    let values = arrays::widen(tensor);
    let number = |value: f64| match tensor.dtype() {
        DType::F16 | DType::F32 => format!("{:?}", value as f32),
        _ => value.to_string(),
    };
    if values.len() <= FEW {
        return format!(
            "{head} = [{}]",
            values.into_iter().map(number).collect::<Vec<_>>().join(", ")
        );
    }
    let (min, max) = arrays::range(values.iter().copied());
    let mean = (values.iter().sum::<f64>() / values.len() as f64) as f32;
    format!("{head}  min {}  max {}  mean {mean:?}", number(min), number(max))
}

/// Aligned columns. A title that starts with `>` aligns its column to the right.
pub struct Table {
    right_aligned: Vec<bool>,
    /// Each row's cells, and the lines to show under it.
    rows: Vec<(Vec<String>, Vec<String>)>,
}

impl Table {
    pub fn new<'a>(titles: impl IntoIterator<Item = &'a str>) -> Self {
        let column = |title: &str| (title.starts_with('>'), title.replace('>', ""));
        let (right_aligned, titles) = titles.into_iter().map(column).unzip();
        Self { right_aligned, rows: vec![(titles, Vec::new())] }
    }

    pub fn add_row(&mut self, cells: impl IntoIterator<Item = String>) {
        self.rows.push((cells.into_iter().collect(), Vec::new()));
    }

    /// Adds a line under the last row, which leaves the columns' widths alone.
    pub fn add_remark(&mut self, line: String) {
        if let Some((_, remarks)) = self.rows.last_mut() {
            remarks.push(line);
        }
    }

    pub fn render(&self) -> String {
        let width = |at: usize| self.rows.iter().map(|(row, _)| row[at].chars().count()).max();
        let widths: Vec<_> = (0..self.right_aligned.len()).filter_map(width).collect();
        let pad = |(at, cell): (usize, &String)| match self.right_aligned[at] {
            true => format!("{cell:>0$}", widths[at]),
            false => format!("{cell:<0$}", widths[at]),
        };
        let indent = " ".repeat(widths[0] + 4);
        let mut lines = Vec::new();
        for (cells, remarks) in &self.rows {
            let padded: Vec<_> = cells.iter().enumerate().map(pad).collect();
            lines.push(padded.join("  ").trim_end().to_owned());
            lines.extend(remarks.iter().map(|remark| format!("{indent}{remark}")));
        }
        lines.join("\n")
    }
}
