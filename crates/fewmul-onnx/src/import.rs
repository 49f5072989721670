//! Imports a model's inputs, weights and outputs around its nodes.

use std::{
    collections::{HashMap, HashSet},
    path::{Path, PathBuf},
};

use fewmul_ir::{Budget, DType, Dim, Model, Port, ops::Cast};

use crate::{
    ImportError, OPSETS, Unsupported, error::Refusal, external, file, limits, nodes::Importer,
    proto, scope::Scope, tensor,
};

/// What a file held.
pub struct Imported {
    /// The graph, its weights and its declarations.
    pub model: Model,
    /// The files that it names for its weights.
    pub weight_files: Vec<PathBuf>,
}

/// Imports a serialised model. External weights are looked for beside `file`, and all
/// weights are paid for from `budget`.
pub fn import(
    bytes: Vec<u8>,
    file: Option<&Path>,
    budget: &mut Budget,
) -> Result<Imported, ImportError> {
    let model = file::parse(bytes)?;
    let source = model.graph.as_ref().expect("`parse` has checked it");
    if model.opsets.is_empty() {
        return Err(ImportError::NotOnnx("it names no opset, and may be truncated".to_owned()));
    }
    let opset = proto::standard_opset(&model.opsets).unwrap_or(*OPSETS.end());
    if opset > *OPSETS.end() {
        let reason = format!("the newest supported is {}", OPSETS.end());
        let subject = format!("opset {opset}");
        return Err(ImportError::Unsupported(vec![Unsupported { subject, reason }]));
    }

    let functions =
        model.functions.iter().map(|f| ([&*f.domain, &*f.name, &*f.overload], f)).collect();
    limits::count(&source.nodes, &functions, 0, &mut HashMap::new())?;
    let mut importer = Importer::new(functions, file, budget);
    let mut scope = Scope::new(opset);
    importer.add_weights(source, &mut scope)?;
    let weights: HashSet<_> = source.initializers.iter().map(|stored| &stored.name).collect();
    let (mut inputs, mut overridable) = (Vec::new(), Vec::new());
    for input in &source.inputs {
        if weights.contains(&input.name) {
            // Before version 4 of the format, every weight had to be listed.
            overridable.extend(declaration(input).ok().filter(|_| model.version >= 4));
            continue;
        }
        let port = importer.accept(format!("input '{}'", input.name), declaration(input))?;
        let mut node = importer.graph.add_input(&input.name);
        if port.as_ref().is_some_and(|port| port.dtype == DType::F16) {
            node = importer.graph.add(&input.name, Cast::To(DType::F32), &[node]);
        }
        scope.define(&input.name, node)?;
        inputs.extend(port);
    }
    importer.add_nodes(&source.nodes, &mut scope)?;
    let built_in: HashSet<_> = importer.built_in.iter().copied().collect();
    overridable.retain(|port| scope.lookup(&port.name, "").is_ok_and(|id| !built_in.contains(&id)));

    if source.outputs.is_empty() {
        return Err(ImportError::Invalid("the graph has no outputs".to_owned()));
    }
    let mut outputs = Vec::new();
    for output in &source.outputs {
        let port = importer.accept(format!("output '{}'", output.name), declaration(output))?;
        let mut node = scope.lookup(&output.name, "the list of outputs")?;
        if port.as_ref().is_some_and(|port| port.dtype == DType::F16) {
            node = importer.graph.add(&output.name, Cast::To(DType::F16), &[node]);
        }
        importer.graph.add_output(&output.name, node);
        outputs.extend(port);
    }
    let graph = importer.finish()?;
    let metadata =
        model.metadata.iter().map(|entry| (entry.key.clone(), entry.value.clone())).collect();
    let weight_files = file.map_or(Vec::new(), |file| external::files(&model, file));
    Ok(Imported { model: Model { graph, inputs, overridable, outputs, metadata }, weight_files })
}

fn declaration(info: &proto::ValueInfo) -> Result<Port, Refusal> {
    let ty = info.ty.as_ref().and_then(|ty| ty.tensor.as_ref());
    let ty = ty.ok_or_else(|| Refusal::Unsupported("a value that is not a tensor".to_owned()))?;
    // Some exporters write a free size as -1.
    let dim = |dim: &proto::Dimension| match dim.size.map(usize::try_from) {
        Some(Ok(size)) => Dim::Fixed(size),
        _ => Dim::Free(dim.name.clone().filter(|name| !name.is_empty())),
    };
    let shape = ty.shape.as_ref().map(|shape| shape.dims.iter().map(dim).collect());
    Ok(Port::new(info.name.clone(), tensor::element_type(ty.data_type.into())?, shape))
}
