//! Tables for a terminal.

use itertools::{Itertools, chain};
use tabled::{
    builder::Builder,
    settings::{Alignment, Padding, Style, object::Columns},
};

use crate::text::printable;

/// Aligns `rows` under `titles`, on a line each. A title that starts with `>` aligns its column to
/// the right.
pub fn render(titles: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let head = titles.iter().map(|title| title.replace('>', "")).collect();
    let rows = chain([head], rows).map(|row| row.into_iter().map(|cell| printable(&cell)));
    let mut table = Builder::from_iter(rows).build();
    table.with(Style::empty()).with(Padding::new(0, 2, 0, 0));
    for column in titles.iter().positions(|title| title.starts_with('>')) {
        table.modify(Columns::one(column), Alignment::right());
    }
    table.to_string().lines().map(str::trim_end).join("\n")
}

/// As [`render`], for rows that start with [`crate::text::step_cells`]. `titles` are the others'.
pub fn render_steps(titles: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    render(&[&[">#", "operators", "algorithm", "shape"], titles].concat(), rows)
}

/// What a row of totals has in place of [`crate::text::step_cells`].
pub fn all_steps() -> [String; 4] {
    ["", "all steps", "", ""].map(String::from)
}
