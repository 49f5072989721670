//! Which step feeds which, found from the names of their operands and results.

use std::collections::HashMap;

use fewmul::{Port, StepReport};

/// Vertices in an order where each comes after all that it reads.
pub struct Flow<'a> {
    pub vertices: Vec<Vertex<'a>>,
}

pub struct Vertex<'a> {
    pub role: Role<'a>,
    pub reads: Vec<Edge>,
}

#[derive(Clone, Copy)]
pub enum Role<'a> {
    Input(&'a str),
    /// No input, and no step's result: planning has computed it, or it comes out of an If.
    Value(&'a str),
    Step(usize),
}

#[derive(Clone, Copy)]
pub struct Edge {
    pub from: usize,
    /// Several vertices make a tensor of the name, so this one may be the wrong one.
    pub guessed: bool,
}

/// The vertices that have made a tensor of one name.
struct Makers {
    latest: usize,
    several: bool,
    unread: Vec<usize>,
}

impl Makers {
    fn new(vertex: usize) -> Self {
        Self { latest: vertex, several: false, unread: Vec::new() }
    }

    fn add(&mut self, vertex: usize) {
        self.several |= vertex != self.latest;
        self.latest = vertex;
        self.unread.push(vertex);
    }

    /// Nothing is made in vain, so a tensor that has no reader yet is the likeliest.
    fn read(&mut self) -> Edge {
        Edge { from: self.unread.pop().unwrap_or(self.latest), guessed: self.several }
    }
}

impl<'a> Flow<'a> {
    pub fn of(steps: &'a [StepReport], inputs: &[Port]) -> Self {
        let mut vertices = Vec::new();
        let mut makers: HashMap<&str, Makers> = HashMap::new();
        for (index, step) in steps.iter().enumerate() {
            let mut reads = Vec::new();
            for name in &step.operands {
                let source = || {
                    let is_input = inputs.iter().any(|port| port.name == *name);
                    let role = if is_input { Role::Input(name) } else { Role::Value(name) };
                    vertices.push(Vertex { role, reads: Vec::new() });
                    Makers::new(vertices.len() - 1)
                };
                reads.push(makers.entry(name).or_insert_with(source).read());
            }
            reads.sort_by_key(|edge| (edge.from, edge.guessed));
            reads.dedup_by_key(|edge| edge.from);
            let vertex = vertices.len();
            for name in &step.results {
                makers.entry(name).or_insert_with(|| Makers::new(vertex)).add(vertex);
            }
            vertices.push(Vertex { role: Role::Step(index), reads });
        }
        Self { vertices }
    }
}
