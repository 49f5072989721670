//! Copies a graph, with Quantize and Dequantize nodes around its layers.

use std::collections::HashMap;

use fewmul_ir::{
    Graph, Node, NodeId, Op, Rewriter, Tensor,
    ops::{Activation, Binary, Dequantize, Granularity, MatMul},
};

use crate::{
    QuantizeError,
    balance::Factors,
    layers::{Kind, Layer},
    params::QuantParams,
    scheme::{Basis, Scheme},
    weights::{self, Float, Parameter},
};

/// The quantised graph. It is not pruned.
pub struct Inserted {
    pub graph: Graph,
    /// One for each of the scheme's layers.
    pub layers: Vec<InsertedLayer>,
}

pub struct InsertedLayer {
    /// Its result, after any rounding.
    pub result: NodeId,
    pub weight_error: Option<f64>,
}

pub fn insert(basis: Basis, scheme: &Scheme) -> Result<Inserted, QuantizeError> {
    let source = basis.graph;
    let Scheme { layers, unrounded, factors, quant_params } = scheme;
    let owners: HashMap<_, _> =
        layers.iter().flat_map(|&layer| layer.nodes.iter().map(move |&id| (id, layer))).collect();
    let (graph, rounded, weight_errors) = (Rewriter::new(source), HashMap::new(), HashMap::new());
    let mut copy = Copier { basis, quant_params, factors, graph, rounded, weight_errors };
    let mut float_uses = source.use_counts();
    layers.iter().flat_map(|layer| &layer.operands).for_each(|id| float_uses[id.index()] -= 1);
    let is_between_layers = |id: NodeId| {
        let is_rounded = |id: &NodeId| owners.contains_key(id) && !unrounded.contains(id);
        float_uses[id.index()] == 0 && source[id].inputs.first().is_some_and(is_rounded)
    };
    for (id, node) in source.nodes() {
        let owner = owners.get(&id).copied();
        let new = match owner {
            Some(layer) if id == layer.nodes[0] => copy.add_operator(layer)?,
            // A dense layer's bias has come with its product.
            Some(layer) if node.op == Op::Binary(Binary::Add) => copy.graph.new_id(layer.nodes[0]),
            _ if is_between_layers(id) && node.op == Op::Activation(Activation::Swish(1.0)) => {
                copy.add_swish(id)
            }
            _ => copy.graph.copy(id),
        };
        copy.graph.redirect(id, new);
        if owner.is_some_and(|layer| layer.result() == id) && !unrounded.contains(&id) {
            let rounded = copy.round(id);
            copy.graph.redirect(id, rounded);
        }
    }
    let describe = |layer: &&Layer| InsertedLayer {
        result: copy.graph.new_id(layer.result()),
        weight_error: copy.weight_errors.get(&layer.number).copied(),
    };
    Ok(Inserted { layers: layers.iter().map(describe).collect(), graph: copy.graph.finish() })
}

struct Copier<'a> {
    basis: Basis<'a>,
    quant_params: &'a HashMap<NodeId, QuantParams>,
    factors: &'a Factors,
    /// It says what float operators read in place of each node. Only a layer's result is rounded for them.
    graph: Rewriter<'a>,
    /// What quantised layers read in place of each node.
    rounded: HashMap<NodeId, NodeId>,
    /// By the layer's number.
    weight_errors: HashMap<usize, f64>,
}

impl Copier<'_> {
    fn constant(&mut self, name: &str, part: &str, tensor: Tensor) -> NodeId {
        self.graph.add(&format!("{name}/{part}"), Op::Constant(tensor), &[])
    }

    /// The node `id` of the source, quantised and dequantised.
    fn round(&mut self, id: NodeId) -> NodeId {
        if let Some(&known) = self.rounded.get(&id) {
            return known;
        }
        let (name, params) = (self.basis.graph.result_name(id), self.quant_params[&id]);
        let real = self.add_rounding(name, self.graph.new_id(id), params);
        self.rounded.insert(id, real);
        real
    }

    fn add_rounding(&mut self, name: &str, x: NodeId, params: QuantParams) -> NodeId {
        let [scale, zero] = params.tensors();
        let operands = [x, self.constant(name, "scale", scale), self.constant(name, "zero", zero)];
        let names = ["quantize", "dequantize"].map(|part| format!("{name}/{part}"));
        params.add_rounding(&mut self.graph, [&names[0], &names[1]], operands)
    }

    /// Adds the Swish `id` with its gate rounded too, which lets ONNX Runtime compute it in integers. That
    /// adds less error than the rounding of its operand has.
    fn add_swish(&mut self, id: NodeId) -> NodeId {
        let node = self.graph.remap(&self.basis.graph[id]);
        let name = format!("{}/gate", self.basis.graph.result_name(id));
        let gate = self.graph.add(&name, Activation::Sigmoid, &node.inputs);
        let gate =
            self.add_rounding(&name, gate, QuantParams::spanning([0.0, 1.0], self.basis.dtype));
        self.graph.push(Node { op: Binary::Mul.into(), inputs: vec![node.inputs[0], gate], ..node })
    }

    /// Adds integer weights or an integer bias, and the Dequantize that the layer reads.
    fn parameter(&mut self, name: &str, Parameter { steps, scales, axis }: Parameter) -> NodeId {
        let zeros = Tensor::vector(vec![0i32; scales.len()]).cast(steps.dtype());
        let operands = [("steps", steps), ("scale", Tensor::vector(scales)), ("zero", zeros)];
        let operands = operands.map(|(part, tensor)| self.constant(name, part, tensor));
        self.graph.add(name, Dequantize(Granularity { axis: axis as i64, block: 0 }), &operands)
    }

    fn add_operator(&mut self, layer: &Layer) -> Result<NodeId, QuantizeError> {
        let Basis { graph: source, statistics, .. } = self.basis;
        let mut node = self.graph.remap(&source[layer.nodes[0]]);
        for (input, &operand) in node.inputs.iter_mut().zip(&layer.operands) {
            *input = self.round(operand);
        }
        let Kind::Weighted { weights, bias } = layer.kind else { return Ok(self.graph.push(node)) };

        let mut weights = source.constant(weights).expect("layers have constant weights").clone();
        // One form for all products of matrices, which the exporter writes as a Gemm.
        if let Op::MatMul(MatMul { transposed: [_, is_transposed @ false] }) = &mut node.op
            && statistics.reads_matrices(layer)
        {
            (weights, *is_transposed) = (transposed(&weights), true);
        }
        let bias = bias.and_then(|id| source.constant(id)?.values().ok());
        let rounded = weights::round(&Float {
            op: &node.op,
            weights: &weights,
            bias: bias.unwrap_or_default(),
            input_scale: self.quant_params[&layer.operands[0]].scale,
            result_scale: self.quant_params[&layer.result()].scale,
            factors: [&self.factors.of(layer.operands[0]), &self.factors.of(layer.result())],
            mean: &|channel| statistics.mean(layer, channel),
        });
        let rounded = rounded.ok_or_else(|| layer.non_finite(source, "weights"))?;
        self.weight_errors.insert(layer.number, rounded.error);

        let name = node.label().to_owned();
        let weights = self.parameter(&format!("{name}/weights"), rounded.weights);
        let bias = self.parameter(&format!("{name}/bias"), rounded.bias);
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
