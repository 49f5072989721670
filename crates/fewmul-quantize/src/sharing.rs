//! Decides which layers are quantised, and gives one scale and zero point to the tensors that
//! have to share them.

use std::collections::{HashMap, HashSet};

use fewmul_ir::{DType, Graph, NodeId, Op, ops::Activation};

use crate::{balance::Factors, layers, params::QuantParams, sets::Sets, statistics::Statistics};

/// The layers, less any movement that has only float operators around it, and less those
/// [on demand](layers::Layer::is_on_demand) that only float operators follow. Rounding there would gain nothing.
pub fn choose<'a>(graph: &Graph, allowed: &[&'a layers::Layer]) -> Vec<&'a layers::Layer> {
    // The tensors that some layer computes with, perhaps after they have been moved.
    let mut wanted = HashSet::<NodeId>::new();
    for layer in allowed.iter().rev() {
        let computes = layer.kind != layers::Kind::Movement && !layer.is_on_demand(graph);
        if computes || wanted.contains(&layer.result()) {
            wanted.extend(&layer.operands);
        }
    }
    let is_wanted =
        |layer: &&layers::Layer| !layer.is_on_demand(graph) || wanted.contains(&layer.result());
    let allowed = || allowed.iter().copied().filter(is_wanted);
    let mut sets = Sets::joined_by(allowed().filter(|layer| layer.kind == layers::Kind::Movement));
    let computing = allowed().filter(|layer| layer.kind != layers::Kind::Movement);
    let rounded: HashSet<_> =
        computing.flat_map(layers::Layer::tensors).map(|id| sets.root(id)).collect();
    allowed().filter(|layer| rounded.contains(&sets.root(layer.result()))).collect()
}

/// The quantisation parameters of each tensor that `layers` read or give.
pub fn quant_params(
    graph: &Graph,
    layers: &[&layers::Layer],
    statistics: &Statistics,
    factors: &Factors,
    dtype: DType,
) -> HashMap<NodeId, QuantParams> {
    let keeping = || layers.iter().copied().filter(|layer| layer.shares_scale());
    let mut sets = Sets::joined_by(keeping());
    let copies: HashSet<_> = keeping().map(layers::Layer::result).collect();
    let tensors: HashSet<_> = layers.iter().flat_map(|layer| layer.tensors()).collect();
    let may_clip = may_clip(graph, layers);
    let mut ranges = HashMap::new();
    for &id in &tensors {
        let (histogram, factor) = (&statistics.histograms[&id], factors.of(id));
        let [low, high] = match may_clip[id.index()] {
            false => histogram.range(factor),
            // Its operands have the headroom, and know their bounds.
            true if copies.contains(&id) => histogram.best_range(factor),
            true => widened(histogram.best_range(factor), histogram.headroom(), &graph[id].op),
        };
        let shared = ranges.entry(sets.root(id)).or_insert([0f64; 2]);
        *shared = [shared[0].min(low), shared[1].max(high)];
    }
    let params = |id| (id, QuantParams::spanning(ranges[&sets.root(id)], dtype));
    tensors.into_iter().map(params).collect()
}

/// A range with headroom, as far as `producer` can reach.
fn widened(range: [f64; 2], headroom: f64, producer: &Op) -> [f64; 2] {
    let [below, above] = range.map(|end| end * headroom);
    let Op::Activation(Activation::Clamp { low, high }) = *producer else { return [below, above] };
    [below.max(low.into()).min(range[0]), above.min(high.into()).max(range[1])]
}

/// For each node, whether a layer with weights comes after it. In what follows the last of those, the
/// rare large values are the answer: the best class, or the few boxes that hold something.
fn may_clip(graph: &Graph, layers: &[&layers::Layer]) -> Vec<bool> {
    graph.read_by(layers.iter().filter(|layer| layer.is_weighted()).map(|layer| layer.operands[0]))
}
