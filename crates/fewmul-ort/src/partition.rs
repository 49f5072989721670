//! Groups the nodes that we take from a graph that has others too.

/// The fewest convolutions in a group that is worth taking. Each group costs a change of layout on the way in and
/// out, which up to three light layers did not repay.
pub const FEWEST_CONVOLUTIONS: usize = 4;

/// What a node does in a quantised layer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Dequantize,
    /// A Relu or a Clip, which may stand between a layer and its Quantize.
    Clamp,
    Quantize,
    Other,
}

/// A node, as far as grouping needs to know it.
#[derive(Clone, Debug)]
pub struct Vertex {
    /// The earlier nodes that it reads from.
    pub producers: Vec<usize>,
    /// Whether it reads one of the graph's inputs.
    pub is_fed: bool,
    /// Whether it gives one of the graph's outputs.
    pub is_output: bool,
    pub role: Role,
    pub is_supported: bool,
    /// How many convolutions it counts for.
    pub convolutions: usize,
}

/// The groups to take, from nodes in topological order. No path leaves a group and comes back to it, not even
/// through another group, and a quantised layer is either in one group or in none.
pub fn groups(vertices: &[Vertex]) -> Vec<Vec<usize>> {
    let mut consumers = vec![Vec::new(); vertices.len()];
    // Whether a node prepares operands, and so belongs with its consumers: a Dequantize, or a function of constants.
    let (mut is_constant, mut prepares) = (Vec::new(), Vec::new());
    for (at, vertex) in vertices.iter().enumerate() {
        vertex.producers.iter().for_each(|&producer| consumers[producer].push(at));
        is_constant
            .push(!vertex.is_fed && vertex.producers.iter().all(|&producer| is_constant[producer]));
        prepares.push(is_constant[at] || vertex.role == Role::Dequantize);
    }
    let is_taken = taken(vertices, &consumers, &prepares);

    // A node's level is the most times that a path to it leaves our nodes. Those of one level can be fused.
    let mut levels = Vec::<usize>::new();
    for (at, vertex) in vertices.iter().enumerate() {
        let after =
            |&producer: &usize| levels[producer] + usize::from(is_taken[producer] && !is_taken[at]);
        levels.push(vertex.producers.iter().map(after).max().unwrap_or(0));
    }
    for at in (0..vertices.len()).rev().filter(|&at| is_taken[at] && prepares[at]) {
        levels[at] =
            consumers[at].iter().map(|&consumer| levels[consumer]).min().unwrap_or(levels[at]);
    }

    let mut groups = vec![Vec::new(); levels.iter().max().map_or(0, |last| last + 1)];
    (0..vertices.len()).filter(|&at| is_taken[at]).for_each(|at| groups[levels[at]].push(at));
    // ONNX Runtime keeps nodes that nothing needs. A group of only those would have no outputs.
    let mut is_needed = vec![false; vertices.len()];
    for at in (0..vertices.len()).rev() {
        is_needed[at] =
            vertices[at].is_output || consumers[at].iter().any(|&consumer| is_needed[consumer]);
    }
    let convolutions = |group: &[usize]| {
        group
            .iter()
            .filter(|&&at| is_needed[at])
            .map(|&at| vertices[at].convolutions)
            .sum::<usize>()
    };
    groups.retain(|group| convolutions(group) >= FEWEST_CONVOLUTIONS);
    groups
}

/// The supported nodes, less those that belong to a quantised layer with an unsupported one.
fn taken(vertices: &[Vertex], consumers: &[Vec<usize>], prepares: &[bool]) -> Vec<bool> {
    let mut ties = vec![Vec::new(); vertices.len()];
    for (at, vertex) in vertices.iter().enumerate() {
        let is_quantized =
            consumers[at].iter().any(|&consumer| vertices[consumer].role == Role::Quantize);
        let ends_layer =
            vertex.role == Role::Quantize || vertex.role == Role::Clamp && is_quantized;
        for (operand, &producer) in vertex.producers.iter().enumerate() {
            let is_dequantized = vertices[producer].role == Role::Dequantize;
            if prepares[producer] {
                ties[at].push(producer);
            }
            if is_dequantized {
                ties[producer].push(at);
            } else if ends_layer && operand == 0 {
                ties[at].push(producer);
                ties[producer].push(at);
            }
        }
    }
    // Leaving a node leaves those that it is tied to.
    let mut is_taken = Vec::from_iter(vertices.iter().map(|vertex| vertex.is_supported));
    let mut left = Vec::from_iter((0..vertices.len()).filter(|&at| !is_taken[at]));
    while let Some(at) = left.pop() {
        left.extend(ties[at].iter().filter(|&&other| std::mem::take(&mut is_taken[other])));
    }
    is_taken
}

#[cfg(test)]
mod tests {
    use super::{Role::*, *};

    const CONV: usize = FEWEST_CONVOLUTIONS;

    /// Each node is its producers, its role, and its convolutions or `None` if it is unsupported. The first is fed,
    /// and the last is the output.
    fn graph(nodes: &[(&[usize], Role, Option<usize>)]) -> Vec<Vertex> {
        let vertex =
            |(at, &(producers, role, count)): (usize, &(&[usize], Role, Option<usize>))| Vertex {
                producers: producers.to_vec(),
                is_fed: at == 0,
                is_output: at + 1 == nodes.len(),
                role,
                is_supported: count.is_some(),
                convolutions: count.unwrap_or(0),
            };
        nodes.iter().enumerate().map(vertex).collect()
    }

    #[test]
    fn a_residual_around_an_unsupported_node_ends_in_the_later_group() {
        let vertices = graph(&[
            (&[], Other, Some(CONV)),
            (&[0], Other, None),
            (&[1], Other, Some(CONV)),
            (&[0, 2], Other, Some(0)),
            (&[3], Other, None),
            (&[4], Other, Some(CONV - 1)),
        ]);
        assert_eq!(groups(&vertices), [vec![0], vec![2, 3]]);
    }

    #[test]
    fn quantised_layers_stay_whole_on_both_sides() {
        let vertices = graph(&[
            (&[], Other, Some(CONV)),
            (&[0], Quantize, Some(0)),
            // A layer that we lack.
            (&[1], Dequantize, Some(0)),
            (&[2], Other, None),
            (&[3], Clamp, Some(0)),
            (&[4], Quantize, Some(0)),
            // One of ours, whose weights are quantised in the graph, and whose residual is from the first group.
            (&[], Quantize, Some(0)),
            (&[6], Dequantize, Some(0)),
            (&[5], Dequantize, Some(0)),
            (&[1], Dequantize, Some(0)),
            (&[8, 7, 9], Other, Some(CONV)),
            (&[10], Quantize, Some(0)),
        ]);
        assert_eq!(groups(&vertices), [vec![0, 1], vec![6, 7, 8, 9, 10, 11]]);
    }

    #[test]
    fn fusing_the_groups_of_a_random_graph_makes_no_cycle() {
        let (mut random, mut split) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..2000 {
            let vertex = |at: usize| Vertex {
                producers: (0..random.usize(0..3).min(at))
                    .map(|_| random.usize(at.saturating_sub(5)..at))
                    .collect(),
                is_fed: random.usize(0..3) == 0,
                is_output: random.bool(),
                role: [Dequantize, Clamp, Quantize, Other, Other, Other][random.usize(0..6)],
                is_supported: random.usize(0..8) > 0,
                convolutions: CONV,
            };
            let vertices = Vec::from_iter((0..30).map(vertex));
            let groups = groups(&vertices);
            split += usize::from(groups.len() > 1);
            let mut fused = Vec::from_iter(0..vertices.len());
            for group in &groups {
                assert!(group.iter().all(|&at| vertices[at].is_supported));
                group.iter().for_each(|&at| fused[at] = group[0]);
            }
            let edges = vertices
                .iter()
                .enumerate()
                .flat_map(|(at, own)| own.producers.iter().map(move |&from| (from, at)));
            let mut edges = Vec::from_iter(
                edges.map(|(from, to)| (fused[from], fused[to])).filter(|(from, to)| from != to),
            );
            while let Some(&(source, _)) =
                edges.iter().find(|edge| edges.iter().all(|other| other.1 != edge.0))
            {
                edges.retain(|edge| edge.0 != source);
            }
            assert_eq!(edges, [], "{vertices:?}");
        }
        assert!(split > 500, "only {split} graphs were split");
    }
}
