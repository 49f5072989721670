//! Measures a model before any of it is imported. A few functions that call each other can stand
//! for more nodes than any machine holds.

use std::collections::HashMap;

use fewmul_ir::Graph;

use crate::{ImportError, proto};

/// The most nodes of a model, counting those of a function once for each call.
const MAX_NODES: usize = Graph::MAX_OPERATIONS;
/// How deep branches, loops and function calls may nest.
const MAX_NESTING: usize = Graph::MAX_NESTING;

/// A model's functions, by domain, name and overload.
pub type Functions<'a> = HashMap<[&'a str; 3], &'a proto::Function>;

pub fn check_nodes(count: usize) -> Result<usize, ImportError> {
    let problem = || format!("the number of nodes is over the limit of {MAX_NODES}");
    if count <= MAX_NODES { Ok(count) } else { Err(ImportError::Limit(problem())) }
}

pub fn check_nesting(depth: usize) -> Result<usize, ImportError> {
    let problem = || {
        format!("the nesting of branches, loops and functions is over the limit of {MAX_NESTING}")
    };
    if depth <= MAX_NESTING { Ok(depth) } else { Err(ImportError::Limit(problem())) }
}

/// How many nodes these stand for. `known` keeps the counts of functions.
pub fn count<'a>(
    nodes: &'a [proto::Node],
    functions: &Functions<'a>,
    depth: usize,
    known: &mut HashMap<[&'a str; 3], usize>,
) -> Result<usize, ImportError> {
    check_nesting(depth)?;
    let mut total = check_nodes(nodes.len())?;
    for node in nodes {
        for graph in node.attributes.iter().filter_map(|attribute| attribute.graph.as_ref()) {
            total += count(&graph.nodes, functions, depth + 1, known)?;
        }
        if let Some(function) = functions.get(&node.callee()) {
            if !known.contains_key(&node.callee()) {
                let inner = count(&function.nodes, functions, depth + 1, known)?;
                known.insert(node.callee(), inner);
            }
            total += known[&node.callee()];
        }
        check_nodes(total)?;
    }
    Ok(total)
}
