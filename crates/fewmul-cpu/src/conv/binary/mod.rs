//! Layers on bits, after BTC-BNN, and the steps between them that read or write bits.
//!
//! A dot product of `n` signs is `n` minus twice the bits that differ. A zero is the mean of +1 and −1,
//! so a tensor that may hold one has two planes, and a window that does is computed once on each.

mod glue;
mod im2col;
mod kernel;
mod output;
mod stem;
mod step;
mod weights;

use fewmul_compiler::{Request, binary::BinaryLayer};
use fewmul_ir::{
    Graph, Op, Tensor,
    ops::{Activation, Conv},
};

use super::case::Case;
use crate::{Cpu, step::Candidates};

/// The candidates for a match that [is on bits](fewmul_compiler::binary::is_on_bits).
pub fn candidates(cpu: &Cpu, request: Request) -> Candidates {
    let head = request.nodes[0];
    if !matches!(request.graph[head].op, Op::Conv(_) | Op::MatMul(_)) {
        return glue::candidate(&cpu.machine, request).into_iter().collect();
    }
    let candidate =
        step::candidate(cpu, request).or_else(|| stem::candidate(&cpu.machine, request));
    let declined = BinaryLayer::declined(request, head, &cpu.facts);
    Candidates { viable: Vec::from_iter(candidate), declined: Vec::from_iter(declined) }
}

/// Three layers with signs between them. Their sums are integers, and some are zero.
pub fn self_check_cases() -> Vec<Case> {
    let signs = |shape: &[usize], seed| {
        let signs = Case::sample(shape, seed).view().floats().map(|x| x.signum() as f32).collect();
        Tensor::new(shape, signs).expect("the shape is the same")
    };
    let mut graph = Graph::default();
    let mut x = graph.add_input("x");
    for (i, shape) in [[40, 3, 2, 2], [35, 40, 1, 3], [3, 35, 1, 1]].into_iter().enumerate() {
        let input = if i == 0 { x } else { graph.add("sign", Activation::Sign, &[x]) };
        let weights = graph.add_constant(signs(&shape, 1));
        x = graph.add("conv", Conv { window: Case::padded(), groups: 1 }, &[input, weights]);
    }
    graph.add_output("y", x);
    vec![Case { algorithms: Vec::new(), graph, input: signs(&[1, 3, 2, 17], 0) }]
}
