//! Shows branches and loops the constants that they are fed, so that their weights are packed once.
//! TensorFlow's exporter carries every weight of a loop from one iteration to the next.

use fewmul_ir::{Graph, Loop, Node, Op, Rewriter, Tensor};

/// Has the inner graphs of `node` read a constant in place of each input that always gets one.
pub fn pass_constants(outer: &Graph, node: &mut Node) {
    let mut known = Vec::from_iter(node.inputs.iter().map(|&id| outer.constant(id)));
    match &node.op {
        Op::If(_) => _ = known.remove(0),
        Op::Loop(Loop { body, carried, .. }) => {
            known[0] = None;
            let passed_on = body.inputs().skip(1).zip(body.outputs()).take(1 + carried);
            for (known, (input, output)) in known[1..].iter_mut().zip(passed_on) {
                *known = known.filter(|_| output.node == input);
            }
        }
        _ => return,
    }
    node.op
        .inner_graphs_mut()
        .iter_mut()
        .for_each(|inner| *inner = with_known_inputs(inner, &known));
}

/// The inputs stay, so that the graph takes the same operands.
fn with_known_inputs(graph: &Graph, known: &[Option<&Tensor>]) -> Graph {
    let (mut new, mut known) = (Rewriter::new(graph), known.iter());
    for (id, node) in graph.nodes() {
        new.copy(id);
        if node.op == Op::Input
            && let Some(&Some(tensor)) = known.next()
        {
            let constant = new.add_constant(tensor.clone());
            new.redirect(id, constant);
        }
    }
    new.finish()
}
