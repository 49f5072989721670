//! The graph: lines in SVG, under boxes of ordinary HTML, whose text a browser can clip and find.

use super::{
    flow::{Flow, Role},
    layout::{BOX_WIDTH, Layout},
    markup::{self, escape},
    sheet::Sheet,
};
use crate::text;

const BOX_HEIGHT: usize = 68;
const ROW_HEIGHT: usize = 100;
const ARROW_LENGTH: usize = 6;
/// Lines that enter one box do so up to this far apart.
const PORT_SPACING: f64 = 22.0;

pub fn render(sheet: &Sheet, flow: &Flow) -> String {
    let layout = Layout::of(flow);
    let place = |at: usize| {
        let (left, top) = (layout.x(at) - BOX_WIDTH / 2.0, layout.row_of[at] * ROW_HEIGHT);
        format!("left:{left}px;top:{top}px")
    };
    let mut boxes = String::new();
    for (at, vertex) in flow.vertices.iter().enumerate() {
        boxes += &match vertex.role {
            Role::Input(name) => source_box("input", name, &place(at)),
            Role::Value(name) => source_box("value that no step makes", name, &place(at)),
            Role::Step(index) => step_box(sheet, index, &place(at)),
        };
    }
    let (width, height) = (layout.width, layout.rows.len() * ROW_HEIGHT);
    format!(
        r#"<aside>
<header><h2>The fused graph</h2>
<p>Each box is a step. Its bar shows its time, and its title leads to the details.</p>
</header>
<div class="scroller"><div class="graph" style="width:{width}px;height:{height}px;--box-width:{BOX_WIDTH}px;--box-height:{BOX_HEIGHT}px">
<svg width="{width}" height="{height}" aria-hidden="true">
<marker id="arrow" markerUnits="userSpaceOnUse" markerWidth="8" markerHeight="{ARROW_LENGTH}" refX="4"><path d="M0 0H8L4 {ARROW_LENGTH}Z"/></marker>
{lanes}{edges}</svg>
{boxes}</div></div>
</aside>"#,
        lanes = lanes(&layout),
        edges = edges(flow, &layout),
    )
}

fn source_box(kind: &str, name: &str, place: &str) -> String {
    let (title, name) = (escape(name), markup::name(name));
    format!(
        r#"<div class="box origin" style="{place}" title="{title}"><p>{kind}</p><p>{name}</p></div>"#
    ) + "\n"
}

fn step_box(sheet: &Sheet, index: usize, place: &str) -> String {
    let step = &sheet.steps()[index];
    let [number, operators, algorithm, shape] = text::step_cells(index, step).map(|s| escape(&s));
    let [time, _] = sheet.time_cells(index);
    let names: Vec<_> = step.nodes.iter().map(|name| markup::name(name)).collect();
    format!(
        r#"<div class="box {colour}" id="box-{number}" style="{place}" title="{operators}&#10;{algorithm}&#10;{title}">
<p>{link}</p><p>{algorithm}</p><p class="ends"><span>{shape}</span><span>{time}</span></p>
<p>{names}</p><div class="bar" style="width:{length:.1}%"></div></div>
"#,
        colour = sheet.step_colour(index),
        title = escape(&step.nodes.join(", ")),
        link = markup::step_link(index, &format!("<b>{number}</b> {operators}")),
        names = names.join(", "),
        length = sheet.bar_length(index),
    )
}

/// For each result that skips rows, a line down to the row above its last reader.
fn lanes(layout: &Layout) -> String {
    let mut lanes = String::new();
    for (vertex, &first) in layout.row_of.iter().enumerate() {
        let (mut x, mut last, mut bends) = (layout.x(vertex), first, String::new());
        while let Some(&next) = layout.rows.get(last + 1).and_then(|row| row.get(&vertex)) {
            if next != x {
                let bend = curve((x, bottom(last)), (next, (last + 1) * ROW_HEIGHT));
                bends += &format!("V{}{bend}", bottom(last));
            }
            (x, last) = (next, last + 1);
        }
        if last > first {
            let (start, end) = (format!("M{} {}", layout.x(vertex), bottom(first)), bottom(last));
            lanes += &format!("<path class=\"lane\" d=\"{start}{bends}V{end}\"/>\n");
        }
    }
    lanes
}

/// An arrow into a box for each vertex that it reads, from the box or lane in the row above.
fn edges(flow: &Flow, layout: &Layout) -> String {
    let label = |vertex: usize| match flow.vertices[vertex].role {
        Role::Input(_) => "input".to_owned(),
        Role::Value(_) => "value".to_owned(),
        Role::Step(index) => (index + 1).to_string(),
    };
    let mut paths = String::new();
    for (at, vertex) in flow.vertices.iter().enumerate() {
        let row = layout.row_of[at];
        let mut sources: Vec<_> =
            vertex.reads.iter().map(|from| (layout.rows[row - 1][from], *from)).collect();
        sources.sort_by(|a, b| a.0.total_cmp(&b.0));
        let count = sources.len() as f64;
        let spacing = PORT_SPACING.min(BOX_WIDTH / (count + 1.0));
        for (port, (x, from)) in sources.into_iter().enumerate() {
            let end = (layout.x(at) + (port as f64 - (count - 1.0) / 2.0) * spacing).round();
            let start = bottom(row - 1);
            paths += &format!(
                "<path class=\"edge\" data-from=\"{}\" data-to=\"{}\" d=\"M{x} {start}{}\"/>\n",
                label(from),
                label(at),
                curve((x, start), (end, row * ROW_HEIGHT - ARROW_LENGTH)),
            );
        }
    }
    paths
}

fn bottom(row: usize) -> usize {
    row * ROW_HEIGHT + BOX_HEIGHT
}

/// A path command that leaves and arrives vertically.
fn curve((x0, y0): (f64, usize), (x1, y1): (f64, usize)) -> String {
    let middle = y0.midpoint(y1);
    format!("C{x0} {middle} {x1} {middle} {x1} {y1}")
}
