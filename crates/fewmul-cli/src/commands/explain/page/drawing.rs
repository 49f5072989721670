//! Turns the placement of a graph's vertices into the positions of its boxes and SVG paths.

use itertools::Itertools;

use super::{
    graph::{Role, Vertex},
    placement::{BOX_WIDTH, Placement},
};

pub const BOX_HEIGHT: usize = 68;
pub const ARROW_LENGTH: usize = 6;
const ROW_HEIGHT: usize = 100;
/// Arrows that enter one box do so up to this far apart.
const ARROW_SPACING: f64 = 22.0;

/// All lengths are in CSS pixels.
pub struct Drawing {
    pub width: f64,
    pub height: usize,
    /// For each vertex, the CSS that positions its box.
    pub places: Vec<String>,
    /// The paths of the results that skip rows.
    pub lanes: Vec<String>,
    /// For each edge, the labels of its two vertices and the path of its arrow.
    pub arrows: Vec<(String, String, String)>,
}

impl Drawing {
    pub fn of(graph: &[Vertex]) -> Self {
        let placement = Placement::of(graph);
        let place = |at: usize| {
            let left = placement.x(at) - BOX_WIDTH / 2.0;
            format!("left:{left}px;top:{}px", placement.row_of[at] * ROW_HEIGHT)
        };
        Self {
            width: placement.width,
            height: placement.rows.len() * ROW_HEIGHT,
            places: (0..graph.len()).map(place).collect(),
            lanes: (0..graph.len()).filter_map(|vertex| lane(&placement, vertex)).collect(),
            arrows: arrows(graph, &placement),
        }
    }
}

/// If a vertex's result skips rows, a line down to the row above its last reader.
fn lane(placement: &Placement, vertex: usize) -> Option<String> {
    let (mut x, mut row) = (placement.x(vertex), placement.row_of[vertex]);
    let mut path = format!("M{x} {}", bottom(row));
    while let Some(&next) = placement.rows.get(row + 1).and_then(|below| below.get(&vertex)) {
        if next != x {
            let bend = curve((x, bottom(row)), (next, (row + 1) * ROW_HEIGHT));
            path += &format!("V{}{bend}", bottom(row));
        }
        (x, row) = (next, row + 1);
    }
    (row > placement.row_of[vertex]).then(|| format!("{path}V{}", bottom(row)))
}

/// An arrow into a box for each vertex that it reads, from the box or lane in the row above.
fn arrows(graph: &[Vertex], placement: &Placement) -> Vec<(String, String, String)> {
    let label = |vertex: usize| match graph[vertex].role {
        Role::Input(_) => "input".to_owned(),
        Role::Value(_) => "value".to_owned(),
        Role::Step(index) => (index + 1).to_string(),
    };
    let mut arrows = Vec::new();
    for (at, vertex) in graph.iter().enumerate() {
        let (row, count) = (placement.row_of[at], vertex.reads.len() as f64);
        let sources = vertex.reads.iter().map(|from| (placement.rows[row - 1][from], *from));
        let spacing = ARROW_SPACING.min(BOX_WIDTH / (count + 1.0));
        for (rank, (x, from)) in sources.sorted_by(|a, b| a.0.total_cmp(&b.0)).enumerate() {
            let end = (placement.x(at) + (rank as f64 - (count - 1.0) / 2.0) * spacing).round();
            let start = bottom(row - 1);
            let path = curve((x, start), (end, row * ROW_HEIGHT - ARROW_LENGTH));
            arrows.push((label(from), label(at), format!("M{x} {start}{path}")));
        }
    }
    arrows
}

/// The lower edge of the boxes in a row.
fn bottom(row: usize) -> usize {
    row * ROW_HEIGHT + BOX_HEIGHT
}

/// A path command for a Bézier curve that leaves and arrives vertically.
fn curve((x0, y0): (f64, usize), (x1, y1): (f64, usize)) -> String {
    let middle = y0.midpoint(y1);
    format!("C{x0} {middle} {x1} {middle} {x1} {y1}")
}
