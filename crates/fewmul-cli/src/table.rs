//! Tables for a terminal.

use crate::text::printable;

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
        self.rows.push((cells.into_iter().map(|cell| printable(&cell)).collect(), Vec::new()));
    }

    pub fn repeat_titles(&mut self) {
        self.rows.push((self.rows[0].0.clone(), Vec::new()));
    }

    /// Adds a line under the last row, which leaves the columns' widths alone.
    pub fn add_remark(&mut self, line: &str) {
        if let Some((_, remarks)) = self.rows.last_mut() {
            remarks.push(printable(line));
        }
    }

    pub fn render(&self) -> String {
        let width = |at: usize| self.rows.iter().map(|(row, _)| row[at].chars().count()).max();
        let widths: Vec<_> = (0..self.right_aligned.len()).filter_map(width).collect();
        // `format!` panics on a width over 65535, which a name can have.
        let pad = |(at, cell): (usize, &String)| {
            let spaces = " ".repeat(widths[at] - cell.chars().count());
            if self.right_aligned[at] { spaces + cell } else { format!("{cell}{spaces}") }
        };
        let indent = " ".repeat(widths[0] + 4);
        let mut lines = Vec::new();
        for (cells, remarks) in &self.rows {
            let padded: Vec<_> = cells.iter().enumerate().map(pad).collect();
            lines.push(padded.join("  ").trim_end().to_owned());
            lines.extend(remarks.iter().map(|remark| format!("{indent}{remark}")));
            if !remarks.is_empty() {
                lines.push(String::new());
            }
        }
        lines.join("\n").trim_end().to_owned()
    }
}
