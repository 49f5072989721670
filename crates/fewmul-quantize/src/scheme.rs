//! Says which layers are quantised and with what parameters, given those that have to stay in float.

use std::collections::{HashMap, HashSet};

use fewmul_ir::{DType, Graph, NodeId};

use crate::{
    balance::Factors, layers::Layer, params::QuantParams, report::FloatReason, sharing,
    statistics::Statistics,
};

/// What has to stay in float.
#[derive(Clone, Default)]
pub struct Exclusions {
    /// The layers that must not be quantised, by their numbers, each with the reason.
    pub layers: HashMap<usize, FloatReason>,
    /// The tensors that must not be rounded, each with the node where the trouble starts.
    pub tensors: HashMap<NodeId, NodeId>,
}

impl Exclusions {
    /// A layer with weights can still read integers if its result is not rounded, which keeps the
    /// file small.
    fn allow(&self, layer: &Layer) -> bool {
        let is_spared = |id: NodeId| layer.is_weighted() && id == layer.result();
        !self.layers.contains_key(&layer.number)
            && layer.tensors().all(|id| is_spared(id) || !self.tensors.contains_key(&id))
    }
}

/// All that a scheme follows from, besides the exclusions.
#[derive(Clone, Copy)]
pub struct Basis<'a> {
    pub graph: &'a Graph,
    /// All the layers that were found.
    pub layers: &'a [Layer],
    pub statistics: &'a Statistics,
    /// The type of the activations.
    pub dtype: DType,
}

/// One way to quantise a graph.
pub struct Scheme<'a> {
    pub layers: Vec<&'a Layer>,
    /// The results of those layers that are not rounded.
    pub unrounded: HashSet<NodeId>,
    pub factors: Factors,
    /// The scale and the zero point of each tensor that the layers read or give.
    pub quant_params: HashMap<NodeId, QuantParams>,
}

impl<'a> Basis<'a> {
    /// Quantises all the layers that `exclusions` allow.
    pub fn scheme(&self, exclusions: &Exclusions) -> Scheme<'a> {
        let is_allowed = |layer: &&Layer| self.statistics.suits(layer) && exclusions.allow(layer);
        let allowed: Vec<_> = self.layers.iter().filter(is_allowed).collect();
        self.scheme_of(sharing::choose(self.graph, &allowed), exclusions)
    }

    /// Quantises just these layers, which the exclusions allow.
    pub fn scheme_of(&self, layers: Vec<&'a Layer>, exclusions: &Exclusions) -> Scheme<'a> {
        let factors = Factors::choose(self.graph, &layers, self.statistics);
        let quant_params =
            sharing::quant_params(self.graph, &layers, self.statistics, &factors, self.dtype);
        let results = layers.iter().map(|layer| layer.result());
        let unrounded = results.filter(|id| exclusions.tensors.contains_key(id)).collect();
        Scheme { layers, unrounded, factors, quant_params }
    }
}
