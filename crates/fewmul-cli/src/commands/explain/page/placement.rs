//! Places a graph's vertices in rows, as in Sugiyama's layered drawing.
//!
//! A vertex goes in the row below the last that it reads. A result that is needed further down takes
//! a narrow lane, or dummy vertex, in each row between. So lines only cross between rows, and never
//! pass behind a box. All readers of a result share its lane, which keeps networks with many skip
//! connections narrow; layout libraries give each edge its own.

use std::collections::BTreeMap;

use super::graph::Vertex;

pub const BOX_WIDTH: f64 = 184.0;
const LANE_WIDTH: f64 = 2.0;
const GAP: f64 = 10.0;
/// How hard a lane holds its place, where a box has 1. Lanes bend so that boxes stay in line.
const LANE_WEIGHT: f64 = 1e-6;

pub struct Placement {
    pub width: f64,
    /// For each row, the centres of its boxes and lanes, by vertex.
    pub rows: Vec<BTreeMap<usize, f64>>,
    /// For each vertex, the row of its box.
    pub row_of: Vec<usize>,
}

/// A box or a lane that is waiting for its place.
struct Slot {
    vertex: usize,
    is_lane: bool,
    /// The mean position of the lines that come in. Sorting by this barycentre keeps crossings few.
    order: f64,
    /// The centre that would keep its lines straightest.
    wanted: f64,
}

impl Placement {
    pub fn of(graph: &[Vertex]) -> Self {
        let row_of = assign_rows(graph);
        let mut last_row = row_of.clone();
        for (vertex, row) in graph.iter().zip(&row_of) {
            for &from in &vertex.reads {
                last_row[from] = last_row[from].max(row - 1);
            }
        }
        let mut members = vec![Vec::new(); row_of.iter().max().map_or(0, |last| last + 1)];
        for (vertex, (&first, &last)) in row_of.iter().zip(&last_row).enumerate() {
            (first..=last).for_each(|row| members[row].push(vertex));
        }
        let row_width = |(row, members): (usize, &Vec<usize>)| {
            members.iter().map(|&vertex| room(row_of[vertex] != row)).sum()
        };
        let width = members.iter().enumerate().map(row_width).fold(0.0, f64::max);

        let mut placed = Self { width, rows: Vec::new(), row_of };
        for members in members {
            let mut slots: Vec<_> = members.iter().map(|&at| placed.slot(graph, at)).collect();
            slots.sort_by(|a, b| a.order.total_cmp(&b.order).then(a.is_lane.cmp(&b.is_lane)));
            let centres = spread(&slots, width);
            placed.rows.push(slots.iter().map(|slot| slot.vertex).zip(centres).collect());
        }
        placed
    }

    /// The centre of a vertex's box.
    pub fn x(&self, vertex: usize) -> f64 {
        self.rows[self.row_of[vertex]][&vertex]
    }

    /// Where a vertex would like to be in the next row.
    fn slot(&self, graph: &[Vertex], vertex: usize) -> Slot {
        let row = self.rows.len();
        let above = |vertex: usize| self.rows[row - 1][&vertex];
        if self.row_of[vertex] < row {
            return Slot { vertex, is_lane: true, order: above(vertex), wanted: above(vertex) };
        }
        let reads = &graph[vertex].reads;
        if reads.is_empty() {
            // A vertex that reads nothing goes at the right side, where it crosses no line.
            return Slot { vertex, is_lane: false, order: self.width, wanted: self.width / 2.0 };
        }
        let mean = |place: &dyn Fn(usize) -> f64| {
            reads.iter().map(|&from| place(from)).sum::<f64>() / reads.len() as f64
        };
        Slot { vertex, is_lane: false, order: mean(&above), wanted: mean(&|from| self.x(from)) }
    }
}

/// The row of each vertex, by the longest path that leads to it.
fn assign_rows(graph: &[Vertex]) -> Vec<usize> {
    let mut rows: Vec<usize> = Vec::new();
    let mut first_read = vec![usize::MAX; graph.len()];
    for vertex in graph {
        let row = vertex.reads.iter().map(|&from| rows[from] + 1).max().unwrap_or(0);
        for &from in &vertex.reads {
            first_read[from] = first_read[from].min(row);
        }
        rows.push(row);
    }
    // An input that is first needed far down goes there, and takes no lane from the top.
    for (row, first_read) in rows.iter_mut().zip(first_read) {
        if *row == 0 && first_read != usize::MAX {
            *row = first_read - 1;
        }
    }
    rows
}

fn room(is_lane: bool) -> f64 {
    GAP + if is_lane { LANE_WIDTH } else { BOX_WIDTH }
}

/// The centres nearest to those wanted, in order, without overlap and within `width`.
///
/// Each slot is shifted from where it would be if all were packed to the left. Shifts must not
/// decrease, which is an isotonic regression: adjacent violators share their weighted mean.
fn spread(slots: &[Slot], width: f64) -> Vec<f64> {
    struct Pool {
        shift: f64,
        weight: f64,
        slots: usize,
    }
    let (mut packed, mut used, mut pools) = (Vec::new(), 0.0, Vec::<Pool>::new());
    for slot in slots {
        let centre = used + room(slot.is_lane) / 2.0;
        packed.push(centre);
        used += room(slot.is_lane);
        let weight = if slot.is_lane { LANE_WEIGHT } else { 1.0 };
        let mut pool = Pool { shift: slot.wanted - centre, weight, slots: 1 };
        while let Some(left) = pools.pop_if(|left| left.shift > pool.shift) {
            let weight = left.weight + pool.weight;
            let shift = (left.shift * left.weight + pool.shift * pool.weight) / weight;
            pool = Pool { shift, weight, slots: left.slots + pool.slots };
        }
        pools.push(pool);
    }
    let shifts = pools.iter().flat_map(|pool| std::iter::repeat_n(pool.shift, pool.slots));
    let place = |(centre, shift): (f64, f64)| (centre + shift.min(width - used).max(0.0)).round();
    packed.into_iter().zip(shifts).map(place).collect()
}
