//! Which step feeds which, found from the names of their operands and results.

use std::collections::HashMap;

use fewmul::{Port, StepReport};

/// Vertices in an order where each comes after all that it reads.
pub struct Flow<'a> {
    pub vertices: Vec<Vertex<'a>>,
}

pub struct Vertex<'a> {
    pub role: Role<'a>,
    /// The vertices that it reads.
    pub reads: Vec<usize>,
}

#[derive(Clone, Copy)]
pub enum Role<'a> {
    Input(&'a str),
    /// No input, and no step's result: planning has computed it, or it comes out of an If.
    Value(&'a str),
    Step(usize),
}

impl<'a> Flow<'a> {
    pub fn of(steps: &'a [StepReport], inputs: &[Port]) -> Self {
        let mut vertices = Vec::new();
        let mut makers: HashMap<&str, usize> = HashMap::new();
        for (index, step) in steps.iter().enumerate() {
            let mut reads = Vec::new();
            for name in &step.operands {
                let source = || {
                    let is_input = inputs.iter().any(|port| port.name == *name);
                    let role = if is_input { Role::Input(name) } else { Role::Value(name) };
                    vertices.push(Vertex { role, reads: Vec::new() });
                    vertices.len() - 1
                };
                reads.push(*makers.entry(name).or_insert_with(source));
            }
            reads.sort_unstable();
            reads.dedup();
            makers.extend(step.results.iter().map(|name| (name.as_str(), vertices.len())));
            vertices.push(Vertex { role: Role::Step(index), reads });
        }
        Self { vertices }
    }
}
