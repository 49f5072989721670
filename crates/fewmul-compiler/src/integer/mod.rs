//! Finds the integer layers of a quantised model.
//!
//! A QDQ file writes each as a float operator between dequantisation and quantisation. The lifter starts at
//! each quantisation and moves it up the graph: a clamp becomes its bounds, and it passes through operators
//! that only select or move values, until it meets the arithmetic that it belongs to. What that becomes
//! depends on the device: [`recognise`] is for the accelerator, and [`recognise_qlinear`] for the CPU.

mod fixed_point;
mod lifter;
mod params;
mod qlinear;
mod table;

use std::collections::HashMap;

use fewmul_ir::{Graph, Node, Op, TypedGraph};

pub use self::{fixed_point::recognise, qlinear::recognise_qlinear};

/// The most taps of a pooling window, beyond which its accumulator could overflow.
pub const MOST_POOL_TAPS: usize = 1 << 17;

/// Why nodes stay in float, by their [results' names](Graph::result_name).
pub type Reasons = HashMap<String, String>;

/// A graph in which quantised operators work on integers.
pub struct Recognised {
    /// It has the inputs and the outputs of the original.
    pub graph: TypedGraph,
    /// Why the other operators stay in float.
    pub reasons: Reasons,
    /// For the name of each new node's result, that of the operator that it stands for.
    pub origins: HashMap<String, String>,
}

/// Whether a graph converts between floats and integers at all, in its branches or outside them.
pub fn is_quantised(graph: &Graph) -> bool {
    let converts =
        |node: &Node| matches!(node.op, Op::Quantize(_) | Op::Dequantize(_) | Op::IntegerSums(_));
    graph.all_nodes().into_iter().any(converts)
}
