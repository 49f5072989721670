//! Compares the quantised model with the float one.

use std::collections::HashMap;

use fewmul_ir::{Graph, Model, NodeId, Op, Tensor, ops::Binary, reference::Distance};
use serde::Serialize;

use super::{
    balance::Factors, grid::Grid, insert::Inserted, layers::Layer, probe::Values,
    residual::Residuals,
};

/// What quantisation has cost. Each error is an L2 distance from the float model, relative to its norm.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The number of calibration samples.
    pub samples: usize,
    /// How many of them the errors are measured on: up to 8, spread over the set.
    pub measured_samples: usize,
    /// The quantised layers, in order.
    pub layers: Vec<LayerError>,
    /// The model's outputs, in order.
    pub outputs: Vec<OutputError>,
}

/// One quantised layer.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct LayerError {
    /// The float model's nodes that it stands for.
    pub nodes: Vec<String>,
    /// Its operator, and the activation if it has one.
    pub operators: Vec<String>,
    /// The scale of its result.
    pub scale: f32,
    /// The zero point of its result.
    pub zero_point: i32,
    /// The error of its weights, if it has any.
    pub weight_error: Option<f64>,
    /// The error that rounding and clipping its result would make in the float model.
    pub rounding_error: f64,
    /// The error of its result in the quantised model, which includes that of all earlier layers.
    pub error: f64,
}

/// One of the model's outputs.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct OutputError {
    /// Its name.
    pub name: String,
    /// Its error. It is infinite if its shape has changed, as that of a list of detections may.
    pub error: f64,
}

fn floats(tensor: &Tensor) -> &[f32] {
    tensor.values().unwrap_or_default()
}

/// Adds up the errors, sample by sample.
pub struct Comparison<'a> {
    model: &'a Model,
    layers: &'a [&'a Layer],
    grids: &'a HashMap<NodeId, Grid>,
    inserted: &'a Inserted,
    /// For each layer, of its rounding alone and of its result.
    of_layers: Vec<[Distance; 2]>,
    of_outputs: Vec<Distance>,
    samples: usize,
}

impl<'a> Comparison<'a> {
    pub fn new(
        model: &'a Model,
        layers: &'a [&'a Layer],
        grids: &'a HashMap<NodeId, Grid>,
        inserted: &'a Inserted,
    ) -> Self {
        let of_layers = vec![Default::default(); layers.len()];
        let of_outputs = vec![Distance::default(); model.outputs.len()];
        Self { model, layers, grids, inserted, of_layers, of_outputs, samples: 0 }
    }

    pub fn add(
        &mut self,
        factors: &Factors,
        residuals: &Residuals,
        float: &Values,
        quantized: &Values,
    ) {
        for (at, [rounding, result]) in self.of_layers.iter_mut().enumerate() {
            let id = self.layers[at].result();
            let (expected, grid) = (&float.inner[&id], self.grids[&id]);
            let found = &quantized.inner[&self.inserted.layers[at].result];
            // The sizes after a choice of boxes may differ.
            if found.shape() != expected.shape() {
                result.add_mismatch();
            }
            let (factor, shape) = (factors.of(id), expected.shape());
            let channels = (0..shape.get(1).copied().unwrap_or(1)).cycle();
            let run = shape.iter().skip(2).product::<usize>().max(1);
            let runs = floats(expected).chunks(run).zip(floats(found).chunks(run));
            let mut floors = residuals.floors(id, float);
            for ((expected, found), factor) in runs.zip(channels.map(factor)) {
                for (&x, &found) in expected.iter().zip(found) {
                    let floor = floors.as_mut().and_then(Iterator::next).unwrap_or(f32::MIN);
                    let raised = |x: f32| f64::from(x.max(floor));
                    rounding.add(raised(grid.round(x * factor) / factor), raised(x));
                    result.add(raised(found / factor), raised(x));
                }
            }
        }
        for (at, distance) in self.of_outputs.iter_mut().enumerate() {
            distance.add_tensors(quantized.outputs[at].view(), float.outputs[at].view());
        }
        self.samples += 1;
    }

    pub fn report(&self, samples: usize) -> Report {
        let graph = &self.model.graph;
        let layer = |(at, layer): (usize, &&Layer)| {
            let mut nodes: Vec<_> =
                layer.nodes.iter().flat_map(|&id| graph[id].names.clone()).collect();
            nodes.dedup();
            let (grid, [rounding, result]) = (self.grids[&layer.result()], &self.of_layers[at]);
            LayerError {
                nodes,
                operators: operators(graph, layer),
                scale: grid.scale,
                zero_point: grid.zero_point(),
                weight_error: self.inserted.layers[at].weight_error,
                rounding_error: rounding.relative(),
                error: result.relative(),
            }
        };
        let outputs = self.model.outputs.iter().zip(&self.of_outputs);
        Report {
            samples,
            measured_samples: self.samples,
            layers: self.layers.iter().enumerate().map(layer).collect(),
            outputs: outputs
                .map(|(port, distance)| OutputError {
                    name: port.name.clone(),
                    error: distance.relative(),
                })
                .collect(),
        }
    }
}

fn operators(graph: &Graph, layer: &Layer) -> Vec<String> {
    let name = |&id: &NodeId| match &graph[id].op {
        Op::MatMul(_) => Some("Gemm"),
        Op::Binary(Binary::Add) if layer.is_weighted() => None,
        op => Some(op.name()),
    };
    layer.nodes.iter().filter_map(name).map(str::to_owned).collect()
}
