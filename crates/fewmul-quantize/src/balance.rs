//! Evens out the channels of a tensor, which all have to share one scale.
//!
//! A channel with small values and large weights after it would be lost in the rounding. Multiplying
//! its filter by a factor, and dividing the weights that read it, leaves the model as it was: ReLU,
//! pooling and addition all let a positive factor through. With the factor √(weight / value), the
//! values and the weights that read them end up equally even.

use std::collections::{HashMap, HashSet};

use fewmul_ir::{Graph, NodeId, Op, WeightAxes, ops::Activation};

use crate::{
    layers::{Kind, Layer},
    sets::Sets,
    statistics::Statistics,
};

/// Calibration may have seen too little of a channel, so its factor is bounded.
const FACTORS: [f64; 2] = [1.0 / 16.0, 64.0];

/// What each channel of each tensor is multiplied by, in the quantised model.
pub struct Factors(HashMap<NodeId, Vec<f32>>);

impl Factors {
    pub fn choose(graph: &Graph, layers: &[&Layer], statistics: &Statistics) -> Self {
        let passes = |layer: &&Layer| !layer.is_weighted() && statistics.keeps_channels(layer);
        let mut sets = Sets::joined_by(layers.iter().copied().filter(passes));
        let mut members: HashMap<_, Vec<_>> = HashMap::new();
        for id in HashSet::<_>::from_iter(layers.iter().flat_map(|layer| layer.tensors())) {
            members.entry(sets.root(id)).or_default().push(id);
        }
        let mut readers: HashMap<_, Vec<_>> = HashMap::new();
        for &layer in layers.iter().filter(|layer| layer.is_weighted()) {
            readers.entry(sets.root(layer.operands[0])).or_default().push(layer);
        }

        let free = free_tensors(graph, layers, statistics);
        let mut factors = HashMap::new();
        for (root, tensors) in members {
            if tensors.iter().all(|id| free.contains(id))
                && let Some(values) = value_sizes(&tensors, statistics)
                && let Some(readers) = readers.get(&root)
            {
                let own =
                    even_out(&values, &weight_sizes(graph, readers, values.len(), statistics));
                factors.extend(tensors.into_iter().map(|id| (id, own.clone())));
            }
        }
        Self(factors)
    }

    /// The factors of a tensor's channels, if it has any.
    pub fn all_of(&self, id: NodeId) -> Option<&[f32]> {
        self.0.get(&id).map(Vec::as_slice)
    }

    /// The factor of each channel of a tensor.
    pub fn of(&self, id: NodeId) -> impl Fn(usize) -> f32 {
        let factors = self.all_of(id);
        move |channel| factors.map_or(1.0, |factors| factors[channel])
    }
}

/// The tensors whose producer can put a factor in, and whose readers can all deal with it.
fn free_tensors(graph: &Graph, layers: &[&Layer], statistics: &Statistics) -> HashSet<NodeId> {
    let mut other_reads = vec![0usize; graph.nodes().len()];
    let reads = graph.operations().flat_map(|(_, node)| node.read_operands());
    for id in reads.chain(graph.outputs().iter().map(|output| output.node)) {
        other_reads[id.index()] += 1;
    }
    let able = || layers.iter().filter(|layer| statistics.keeps_channels(layer));
    able().flat_map(|layer| &layer.operands).for_each(|id| other_reads[id.index()] -= 1);
    let lets_through = |id: &NodeId| match graph[*id].op {
        Op::Activation(activation) => activation == Activation::RELU,
        _ => true,
    };
    let results = able().map(|layer| layer.result()).filter(lets_through);
    results.filter(|id| other_reads[id.index()] == 0).collect()
}

/// How much of the range each channel takes up, in the tensor where that is most.
fn value_sizes(tensors: &[NodeId], statistics: &Statistics) -> Option<Vec<f64>> {
    /// The largest of fewer values says too little about a channel.
    const FEWEST_VALUES: usize = 256;
    let mut sizes: Vec<f64> = Vec::new();
    let histograms = || tensors.iter().map(|id| &statistics.histograms[id]);
    for histogram in histograms() {
        let (own, all) = (histogram.magnitudes()?, histogram.magnitude().max(f32::MIN_POSITIVE));
        sizes.resize(own.len(), 0.0);
        sizes.iter_mut().zip(own).for_each(|(size, own)| *size = size.max((own / all).into()));
    }
    histograms().any(|histogram| histogram.values >= FEWEST_VALUES * sizes.len()).then_some(sizes)
}

/// The norm of the weights that read each channel, relative to the results of their layers.
fn weight_sizes(
    graph: &Graph,
    readers: &[&Layer],
    count: usize,
    statistics: &Statistics,
) -> Vec<f64> {
    let mut squares = vec![0.0; count];
    for layer in readers {
        let Kind::Weighted { weights, .. } = layer.kind else { continue };
        let Some(weights) = graph.constant(weights) else { continue };
        let result = f64::from(statistics.histograms[&layer.result()].magnitude());
        let axes = WeightAxes::of(&graph[layer.nodes[0]].op, weights.shape()).expect("it has run");
        for (taps, _, channel) in axes.runs(weights.values().unwrap_or_default()) {
            let sum: f64 = taps.iter().map(|&weight| f64::from(weight).powi(2)).sum();
            squares[channel] += if result > 0.0 { sum / (result * result) } else { 0.0 };
        }
    }
    squares.into_iter().map(f64::sqrt).collect()
}

/// The factor of each channel, from the sizes of its values and of the weights that read it.
fn even_out(values: &[f64], weights: &[f64]) -> Vec<f32> {
    let pairs = || values.iter().zip(weights);
    // The channel that matters most gets the whole range.
    let most = pairs().map(|(value, weight)| value * weight).fold(0.0, f64::max);
    let factor = |(&value, &weight): (&f64, &f64)| match value * most {
        0.0 => 1.0,
        divisor => (weight / divisor).sqrt().clamp(FACTORS[0], FACTORS[1]) as f32,
    };
    pairs().map(factor).collect()
}
