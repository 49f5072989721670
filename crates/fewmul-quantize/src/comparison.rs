//! Compares the quantised model with the float one, for the report.

use std::collections::HashMap;

use fewmul_ir::{Graph, NodeId, Op, Port, Tensor, ops::Binary, reference::Distance};

use crate::{
    insert::Inserted,
    layers::Layer,
    meter::Reading,
    probe::Values,
    report::{FloatLayer, FloatReason, LayerError, OutputError, OutputPart},
    residual::Residuals,
    scheme::{Basis, Exclusions, Scheme},
};

fn floats(tensor: &Tensor) -> &[f32] {
    tensor.values().unwrap_or_default()
}

/// Adds up the errors of the layers, sample by sample.
pub struct Comparison<'a> {
    basis: Basis<'a>,
    scheme: &'a Scheme<'a>,
    inserted: &'a Inserted,
    /// For each layer, the error of its rounding alone, and that of its result in the quantised model.
    of_layers: Vec<[Distance; 2]>,
}

impl<'a> Comparison<'a> {
    pub fn new(basis: Basis<'a>, scheme: &'a Scheme, inserted: &'a Inserted) -> Self {
        Self { basis, scheme, inserted, of_layers: vec![Default::default(); scheme.layers.len()] }
    }

    pub fn add(&mut self, residuals: &Residuals, float: &Values, quantized: &Values) {
        let Scheme { layers, factors, quant_params, .. } = self.scheme;
        for (at, [rounding, result]) in self.of_layers.iter_mut().enumerate() {
            let id = layers[at].result();
            let (expected, params) = (&float.inner[&id], quant_params[&id]);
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
                    rounding.add(raised(params.round(x * factor) / factor), raised(x));
                    result.add(raised(found / factor), raised(x));
                }
            }
        }
    }

    /// The layers whose results are rounded.
    pub fn layers(&self) -> Vec<LayerError> {
        let Scheme { layers, unrounded, quant_params, .. } = self.scheme;
        let describe = |(at, layer): (usize, &&Layer)| {
            let (params, [rounding, result]) = (quant_params[&layer.result()], &self.of_layers[at]);
            LayerError {
                nodes: layer.names(self.basis.graph),
                operators: operators(self.basis.graph, layer),
                scale: params.scale,
                zero_point: params.zero_point(),
                weight_error: self.inserted.layers[at].weight_error,
                rounding_error: rounding.relative(),
                error: result.relative(),
            }
        };
        let is_rounded = |(_, layer): &(usize, &&Layer)| !unrounded.contains(&layer.result());
        layers.iter().enumerate().filter(is_rounded).map(describe).collect()
    }

    /// The layers whose results stay in float. A reshape between float operators is not worth a line.
    pub fn float_layers(&self, exclusions: &Exclusions) -> Vec<FloatLayer> {
        let Basis { graph, layers, statistics, .. } = self.basis;
        let numbers = self.scheme.layers.iter().map(|layer| layer.number);
        let quantized: HashMap<_, _> = numbers.zip(&self.inserted.layers).collect();
        let describe = |layer: &Layer| {
            let cause = layer.tensors().find_map(|id| exclusions.tensors.get(&id).copied());
            let reason = match (exclusions.layers.get(&layer.number), cause) {
                (Some(&reason), _) => reason,
                _ if !statistics.suits(layer) || layer.is_on_demand(graph) => return None,
                (_, Some(cause)) if cause == layer.nodes[0] => FloatReason::SharedScale,
                (_, Some(_)) => FloatReason::Follows,
                _ if quantized.contains_key(&layer.number) => return None,
                _ if layer.is_join(graph) => FloatReason::FloatNeighbours,
                _ => return None,
            };
            let follows = cause.filter(|_| reason == FloatReason::Follows);
            Some(FloatLayer {
                nodes: layer.names(graph),
                operators: operators(graph, layer),
                reason,
                follows: follows.map(|cause| graph[cause].label().to_owned()),
                weight_error: quantized.get(&layer.number).and_then(|own| own.weight_error),
            })
        };
        layers.iter().filter_map(describe).collect()
    }
}

pub fn output_error(graph: &Graph, port: &Port, reading: &Reading) -> OutputError {
    let part = |(index, source)| OutputPart { index, node: graph[source].label().to_owned() };
    OutputError {
        name: port.name.clone(),
        error: reading.worst(),
        whole_error: reading.whole(),
        worst_part: reading.worst_place().map(part),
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
