//! The data-flow graph of a plan's steps, found from the names of their operands and results.

use std::collections::HashMap;

use fewmul::{Port, StepReport};
use itertools::Itertools;

pub struct Vertex<'a> {
    pub role: Role<'a>,
    /// The indices of its predecessors.
    pub reads: Vec<usize>,
}

#[derive(Clone, Copy)]
pub enum Role<'a> {
    Input(&'a str),
    /// A tensor that is no input and no step's result: planning has computed it, or an If gives it.
    Value(&'a str),
    Step(usize),
}

/// Returns the vertices in topological order.
pub fn of_steps<'a>(steps: &'a [StepReport], inputs: &[Port]) -> Vec<Vertex<'a>> {
    let mut vertices = Vec::new();
    let mut producers: HashMap<&str, usize> = HashMap::new();
    for (index, step) in steps.iter().enumerate() {
        let producer = |name: &'a String| {
            *producers.entry(name).or_insert_with(|| {
                let is_input = inputs.iter().any(|port| port.name == *name);
                let role = if is_input { Role::Input(name) } else { Role::Value(name) };
                vertices.push(Vertex { role, reads: Vec::new() });
                vertices.len() - 1
            })
        };
        let reads = step.operands.iter().map(producer).sorted().dedup().collect();
        producers.extend(step.results.iter().map(|name| (name.as_str(), vertices.len())));
        vertices.push(Vertex { role: Role::Step(index), reads });
    }
    vertices
}
