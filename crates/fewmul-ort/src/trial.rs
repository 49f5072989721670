//! Finds out whether fewmul runs a node. Once ONNX Runtime has fused it, a refusal would fail the session.

use fewmul_ir::{Budget, DType, Fault, Model, Op, Port, Tensor, Type, TypedGraph, ops::Operand};
use fewmul_onnx::ImportError;

use crate::{
    error::Result,
    ort::{Node, Value},
    translate::{Operands, Translator},
};

/// A constant with more elements than this is first tried as an input, which spares copying it.
const SMALL_CONSTANT: usize = 1024;

/// Stands for a free size. Any would do, since faults in shapes do not count then.
const GUESSED_SIZE: usize = 1;

/// Why fewmul does not run `node`, if it does not.
pub fn refusal(translator: &Translator, node: Node) -> Result<Option<String>> {
    // A branch or a body imports without any type being checked, so its nodes have trials of their own.
    for (_, graph) in node.subgraphs()? {
        for inner in graph.nodes()? {
            if let Some(reason) = refusal(translator, inner)? {
                return Ok(Some(format!(
                    "its node '{}' ({}): {reason}",
                    inner.name()?,
                    inner.op_type()?
                )));
            }
        }
    }
    let operands = Operands::of(&[node])?;
    let mut light = Operands { fed: operands.fed.clone(), constant: Vec::new() };
    for &value in &operands.constant {
        let shape = value.tensor_type()?.and_then(|ty| ty.shape()).unwrap_or_default();
        let is_large = shape.iter().product::<usize>() > SMALL_CONSTANT;
        if is_large { &mut light.fed } else { &mut light.constant }.push(value);
    }
    match attempt(translator, node, &light)? {
        // A few operators need their weights to be constant.
        Some(_) if light.fed.len() > operands.fed.len() => attempt(translator, node, &operands),
        refusal => Ok(refusal),
    }
}

fn attempt<'g>(
    translator: &Translator,
    node: Node<'g>,
    operands: &Operands<'g>,
) -> Result<Option<String>> {
    let outputs = Vec::from_iter(node.outputs()?.into_iter().flatten());
    match translator.model(&[node], operands, &outputs)?.import(&mut { Budget::UNLIMITED }) {
        Ok(imported) => planning_refusal(&imported.model, &operands.fed),
        Err(ImportError::Unsupported(parts)) => Ok(Some(parts[0].reason.clone())),
        Err(error) => Ok(Some(error.to_string())),
    }
}

/// What planning would refuse in a model that has been imported. It is only then that element types are checked.
fn planning_refusal(model: &Model, fed: &[Value]) -> Result<Option<String>> {
    let graph = &model.graph;
    if graph.nodes().any(|(_, node)| matches!(node.op, Op::Dropout(_))) {
        return Ok(Some("it may drop at random".to_owned()));
    }
    if !model.inputs.iter().all(Port::is_tensor)
        || graph.nodes().any(|(_, node)| node.op.runs_between_plans())
    {
        return Ok(None);
    }
    let decides = graph.shape_deciders();
    let declared =
        fed.iter().map(|value| Ok(value.tensor_type()?.map(|ty| ty.dims).unwrap_or_default()));
    let mut declared = declared.collect::<Result<Vec<_>>>()?;
    // A first input without axes may have an unknown rank. That of a layer's input is the rank of its weights.
    let constant_ranks =
        graph.nodes().filter_map(|(id, _)| Some(graph.constant(id)?.shape().len()));
    let rank = declared.iter().map(Vec::len).chain(constant_ranks).max().unwrap_or(0);
    if let Some(first) = declared.first_mut().filter(|first| first.is_empty()) {
        *first = vec![-1; rank];
    }
    let (mut inputs, mut is_guessed) = (Vec::new(), false);
    for ((port, dims), id) in model.inputs.iter().zip(declared).zip(graph.inputs()) {
        is_guessed |= dims.is_empty() || dims.iter().any(|&size| size < 0) || decides[id.index()];
        let shape =
            Vec::from_iter(dims.iter().map(|&size| size.try_into().unwrap_or(GUESSED_SIZE)));
        let ty = match Type::new(port.dtype, shape) {
            Ok(ty) => ty,
            Err(fault) => return Ok(Some(fault.to_string())),
        };
        let is_sampled = decides[id.index()] && ty.elements() <= SMALL_CONSTANT;
        let sample = is_sampled.then(|| Tensor::sample(ty.dtype, &ty.shape, 0)).transpose()?;
        inputs.push((ty, sample));
    }
    let operands =
        inputs.iter().map(|(ty, sample)| Operand { ty, value: sample.as_ref().map(Tensor::view) });
    let fault = TypedGraph::infer(graph, &Vec::from_iter(operands), Budget::UNLIMITED)
        .err()
        .map(|error| error.fault);
    // A wrong guess can end the trial before a type is checked. Some of our operators lack float64, so with such
    // an input every fault counts.
    let is_suspect = !is_guessed || model.inputs.iter().any(|port| port.dtype == DType::F64);
    let counts = |fault: &Fault| {
        is_suspect || matches!(fault, Fault::ElementType { .. } | Fault::Unsupported(_))
    };
    Ok(fault.filter(counts).map(|fault| fault.to_string()))
}
