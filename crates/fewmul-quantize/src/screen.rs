//! Finds the values that share a scale with much larger ones.

use std::collections::HashMap;

use fewmul_ir::{NodeId, Tensor};

use crate::{Runner, moments, probe::Probe, scheme::Scheme, statistics::Statistics};

/// The least and the greatest length of range in a set of tensors. Zeros are exact under any scale,
/// and do not count.
#[derive(Clone, Copy)]
pub struct Spans([f64; 2]);

impl Spans {
    pub const NONE: Self = Self([f64::INFINITY, 0.0]);

    pub fn join(self, other: Self) -> Self {
        Self([self.0[0].min(other.0[0]), self.0[1].max(other.0[1])])
    }

    /// Whether the shortest of these is dwarfed by the longest of `others`.
    pub fn are_dwarfed_by(self, others: Self) -> bool {
        self.0[0] * moments::DWARFING < others.0[1]
    }

    pub fn are_uneven(self) -> bool {
        self.are_dwarfed_by(self)
    }
}

/// The sizes of the values in each tensor that a layer reads or gives.
pub struct Screen<'a> {
    statistics: &'a Statistics,
    pub slices: HashMap<NodeId, moments::Slices>,
}

impl<'a> Screen<'a> {
    /// `float` watches the tensors of all layers.
    pub fn new<R: Runner>(
        statistics: &'a Statistics,
        runner: &R,
        float: &Probe<R>,
        samples: &[Vec<Tensor>],
    ) -> Result<Self, R::Error> {
        let mut slices: HashMap<_, moments::Slices> = HashMap::new();
        for sample in samples {
            let values = float.run(runner, &Vec::from_iter(sample.iter().map(Tensor::view)))?;
            values.inner.iter().for_each(|(&id, tensor)| slices.entry(id).or_default().add(tensor));
        }
        Ok(Self { statistics, slices })
    }

    pub fn spans(&self, scheme: &Scheme, tensors: &[NodeId]) -> Spans {
        let span = |id: &NodeId| {
            let [low, high] = self.statistics.histograms[id].range(scheme.factors.of(*id));
            if high > low { Spans([high - low; 2]) } else { Spans::NONE }
        };
        tensors.iter().map(span).fold(Spans::NONE, Spans::join)
    }

    /// Masks that broadcast to a tensor, and together select its dwarfed slices.
    pub fn dwarfed_slices(&self, scheme: &Scheme, id: NodeId) -> Vec<Tensor> {
        let slices = &self.slices[&id];
        [slices.dwarfed_channels(scheme.factors.of(id)), slices.dwarfed_positions()].concat()
    }

    /// The relative error to expect from rounding a whole tensor, and the weight of that error.
    pub fn rounding_error(&self, scheme: &Scheme, id: NodeId) -> (f64, f64) {
        let whole = self.slices[&id].whole(scheme.factors.of(id));
        (whole.rounding_error(scheme.quant_params[&id].scale.into()), whole.weight())
    }
}
