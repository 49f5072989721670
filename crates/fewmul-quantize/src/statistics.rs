//! What calibration keeps of the samples. Its size does not depend on their number.

use std::collections::{HashMap, HashSet};

use fewmul_ir::{Graph, NodeId, Op, Tensor, index};

use crate::{
    QuantizeError, histogram::Histogram, layers::Layer, probe::Values, residual::Residuals,
};

pub struct Statistics {
    /// The histogram of each float tensor that a layer reads or gives.
    pub histograms: HashMap<NodeId, Histogram>,
    /// For each layer, whether every sample has suited it.
    suited: Vec<bool>,
    /// For each layer, whether it has always [kept its channels apart](Layer::keeps_channels).
    kept_channels: Vec<bool>,
    /// For each layer, whether its first operand has always been a matrix.
    matrices: Vec<bool>,
    /// For each layer with weights, the sum of each input channel, and the terms in each sum.
    sums: Vec<(Vec<f64>, usize)>,
}

impl Statistics {
    pub fn new(layers: usize) -> Self {
        let (suited, sums) = (vec![true; layers], vec![Default::default(); layers]);
        Self {
            histograms: HashMap::new(),
            kept_channels: suited.clone(),
            matrices: suited.clone(),
            suited,
            sums,
        }
    }

    pub fn suits(&self, layer: &Layer) -> bool {
        self.suited[layer.number]
    }

    /// Stops minding a layer that stays in float, so that it may meet any values.
    pub fn ignore(&mut self, layer: &Layer) {
        self.suited[layer.number] = false;
    }

    pub fn keeps_channels(&self, layer: &Layer) -> bool {
        self.kept_channels[layer.number]
    }

    pub fn reads_matrices(&self, layer: &Layer) -> bool {
        self.matrices[layer.number]
    }

    /// The mean of an input channel of a layer with weights.
    pub fn mean(&self, layer: &Layer, channel: usize) -> f64 {
        let (sums, count) = &self.sums[layer.number];
        sums.get(channel).map_or(0.0, |sum| sum / *count as f64)
    }

    pub fn add(
        &mut self,
        graph: &Graph,
        layers: &[Layer],
        residuals: &Residuals,
        values: &Values,
    ) -> Result<(), QuantizeError> {
        let is_finite = |id: &NodeId| {
            // Without an early end, the loop is vectorised.
            let all = |values: &[f32]| values.iter().fold(true, |all, x| all & x.is_finite());
            values.inner[id].values().is_ok_and(all)
        };
        let finite: HashSet<_> = values.inner.keys().copied().filter(is_finite).collect();
        let mut suited = Vec::new();
        for layer in layers {
            let suits = self.suits(layer) && layer.suits(graph, values);
            let bad = layer.tensors().find(|id| !finite.contains(id));
            // The other kinds may meet infinities by design, as in padding or a mask, and stay in float.
            if let Some(bad) = bad.filter(|_| suits && layer.is_weighted()) {
                let part = if bad == layer.result() { "results" } else { "inputs" };
                return Err(layer.non_finite(graph, part));
            }
            suited.push(suits && bad.is_none());
        }

        for id in finite {
            let (tensor, histogram) = (&values.inner[&id], self.histograms.entry(id).or_default());
            let own = tensor.values::<f32>().unwrap_or_default();
            let raise = |(x, floor): (&f32, f32)| x.max(floor);
            let floors = residuals.floors(id, values);
            let raised = floors.map(|floors| Vec::from_iter(own.iter().zip(floors).map(raise)));
            histogram.add(tensor.shape(), raised.as_deref().unwrap_or(own));
        }
        for (layer, suits) in layers.iter().zip(suited) {
            self.suited[layer.number] &= suits;
            self.kept_channels[layer.number] &= layer.keeps_channels(graph, values);
            if suits && layer.is_weighted() {
                let x = &values.inner[&layer.operands[0]];
                let axis = match graph[layer.nodes[0]].op {
                    Op::MatMul(op) => x.shape().len() - 1 - usize::from(op.transposed[0]),
                    _ => 1,
                };
                self.matrices[layer.number] &= x.shape().len() == 2;
                add_channels(&mut self.sums[layer.number], x, axis);
            }
        }
        Ok(())
    }
}

fn add_channels((sums, count): &mut (Vec<f64>, usize), x: &Tensor, axis: usize) {
    let [outer, channels, inner] = index::around(x.shape(), axis..axis + 1);
    if x.bytes() == 0 {
        return;
    }
    sums.resize(channels, 0.0);
    *count += outer * inner;
    for (at, run) in x.values::<f32>().unwrap_or_default().chunks(inner).enumerate() {
        sums[at % channels] += run.iter().map(|&value| f64::from(value)).sum::<f64>();
    }
}
