//! Copies a graph, with Quantize and Dequantize nodes around its layers.

use std::collections::HashMap;

use fewmul_ir::{
    Graph, Node, NodeId, Op, Tensor,
    ops::{Binary, Dequantize, Granularity, MatMul, Quantize},
};

use super::{
    QuantizeError,
    balance::Factors,
    grid::Grid,
    layers::{Kind, Layer},
    scheme::Scheme,
    statistics::Statistics,
    weights::{self, Float},
};

/// The quantised graph. It is not pruned.
pub struct Inserted {
    pub graph: Graph,
    /// One for each layer.
    pub layers: Vec<InsertedLayer>,
}

pub struct InsertedLayer {
    /// Its result, after any rounding.
    pub result: NodeId,
    pub weight_error: Option<f64>,
}

pub fn insert(
    source: &Graph,
    scheme: &Scheme,
    statistics: &Statistics,
) -> Result<Inserted, QuantizeError> {
    let Scheme { layers, unrounded, factors, grids } = scheme;
    let owners: HashMap<_, _> =
        layers.iter().flat_map(|&layer| layer.nodes.iter().map(move |&id| (id, layer))).collect();
    let mut copy = Copier {
        source,
        grids,
        factors,
        graph: Graph::default(),
        places: Vec::new(),
        rounded: HashMap::new(),
        weight_errors: HashMap::new(),
    };
    for (id, node) in source.nodes() {
        let owner = owners.get(&id).copied();
        let place = match owner {
            Some(layer) if id == layer.nodes[0] => copy.add_operator(layer, statistics)?,
            // A dense layer's bias has come with its product.
            Some(layer) if node.op == Op::Binary(Binary::Add) => {
                copy.places[layer.nodes[0].index()]
            }
            _ => copy.graph.push(copy.moved(node)),
        };
        copy.places.push(place);
        if owner.is_some_and(|layer| layer.result() == id) && !unrounded.contains(&id) {
            copy.places[id.index()] = copy.round(id);
        }
    }
    for output in source.outputs() {
        copy.graph.add_output(&output.name, copy.places[output.node.index()]);
    }
    let describe = |layer: &&Layer| InsertedLayer {
        result: copy.places[layer.result().index()],
        weight_error: copy.weight_errors.get(&layer.number).copied(),
    };
    Ok(Inserted { layers: layers.iter().map(describe).collect(), graph: copy.graph })
}

struct Copier<'a> {
    source: &'a Graph,
    grids: &'a HashMap<NodeId, Grid>,
    factors: &'a Factors,
    graph: Graph,
    /// What float operators read in place of each node. Only a layer's result is rounded for them.
    places: Vec<NodeId>,
    /// What layers read.
    rounded: HashMap<NodeId, NodeId>,
    weight_errors: HashMap<usize, f64>,
}

impl Copier<'_> {
    fn moved(&self, node: &Node) -> Node {
        let inputs = node.inputs.iter().map(|input| self.places[input.index()]).collect();
        Node { inputs, ..node.clone() }
    }

    fn constant(&mut self, name: &str, part: &str, tensor: Tensor) -> NodeId {
        self.graph.add(&format!("{name}/{part}"), Op::Constant(tensor), &[])
    }

    /// The node `id` of the source, quantised and dequantised.
    fn round(&mut self, id: NodeId) -> NodeId {
        if let Some(&known) = self.rounded.get(&id) {
            return known;
        }
        let (name, grid) = (self.source.result_name(id), self.grids[&id]);
        let [scale, zero] = grid.tensors();
        let (scale, zero) =
            (self.constant(name, "scale", scale), self.constant(name, "zero", zero));
        let granularity = Granularity { axis: 1, block: 0 };
        let (quantize, x) = (Quantize { granularity, dtype: grid.dtype }, self.places[id.index()]);
        let steps = self.graph.add(&format!("{name}/quantize"), quantize, &[x, scale, zero]);
        let real = self.graph.add(
            &format!("{name}/dequantize"),
            Dequantize(granularity),
            &[steps, scale, zero],
        );
        self.rounded.insert(id, real);
        real
    }

    /// Integer parameters, behind their Dequantize.
    fn parameter(&mut self, name: &str, steps: Tensor, scales: Vec<f32>, axis: usize) -> NodeId {
        let zeros = Tensor::vector(vec![0i32; scales.len()]).cast(steps.dtype());
        let operands = [("steps", steps), ("scale", Tensor::vector(scales)), ("zero", zeros)];
        let operands = operands.map(|(part, tensor)| self.constant(name, part, tensor));
        self.graph.add(name, Dequantize(Granularity { axis: axis as i64, block: 0 }), &operands)
    }

    fn add_operator(
        &mut self,
        layer: &Layer,
        statistics: &Statistics,
    ) -> Result<NodeId, QuantizeError> {
        let source = self.source;
        let mut node = self.moved(&source[layer.nodes[0]]);
        for (input, &operand) in node.inputs.iter_mut().zip(&layer.operands) {
            *input = self.round(operand);
        }
        let Kind::Weighted { weights, bias } = layer.kind else { return Ok(self.graph.push(node)) };

        let mut weights = source.constant(weights).expect("layers have constant weights").clone();
        // One form for all dense layers, which the exporter writes as a Gemm.
        if let Op::MatMul(MatMul { transposed: [_, is_transposed @ false] }) = &mut node.op {
            (weights, *is_transposed) = (transposed(&weights), true);
        }
        let bias = bias.and_then(|id| source.constant(id)?.values().ok());
        let rounded = weights::round(&Float {
            op: &node.op,
            weights: &weights,
            bias: bias.unwrap_or_default(),
            input_scale: self.grids[&layer.operands[0]].scale,
            result_scale: self.grids[&layer.result()].scale,
            factors: [&self.factors.of(layer.operands[0]), &self.factors.of(layer.result())],
            mean: &|channel| statistics.mean(layer, channel),
        });
        let rounded = rounded.ok_or_else(|| layer.non_finite(source, "weights"))?;
        self.weight_errors.insert(layer.number, rounded.error);

        let name = node.label().to_owned();
        let weights = self.parameter(
            &format!("{name}/weights"),
            rounded.weights,
            rounded.weight_scales,
            rounded.axis,
        );
        let bias = self.parameter(
            &format!("{name}/bias"),
            Tensor::vector(rounded.bias),
            rounded.bias_scales,
            0,
        );
        node.inputs.splice(1.., [weights]);
        if let Op::MatMul(_) = node.op {
            let product = self.graph.push(node);
            return Ok(self.graph.add(&name, Binary::Add, &[product, bias]));
        }
        node.inputs.push(bias);
        Ok(self.graph.push(node))
    }
}

fn transposed(matrix: &Tensor) -> Tensor {
    let (&[rows, columns], Ok(values)) = (matrix.shape(), matrix.values::<f32>()) else {
        unreachable!("a dense layer's weights are a matrix of floats")
    };
    let by_columns = (0..columns).flat_map(|column| values[column..].iter().step_by(columns));
    Tensor::new([columns, rows], by_columns.copied().collect()).expect("the size is the same")
}
