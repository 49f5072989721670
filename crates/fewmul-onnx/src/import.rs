//! Imports a model's inputs, weights and outputs around its nodes.

use std::{
    collections::{HashMap, HashSet},
    path::{Path, PathBuf},
};

use fewmul_ir::{Budget, DType, Kind, Model, Port, ops::Cast};

use crate::{
    ImportError, OPSETS, Unsupported, declarations,
    error::Refusal,
    external::{self, External, LentWeights},
    file, limits,
    nodes::Importer,
    proto,
    scope::Scope,
    undeclared::ElementTypes,
};

/// What a file held.
pub struct Imported {
    /// The graph, its weights and its declarations.
    pub model: Model,
    /// The files that it names for its weights.
    pub weight_files: Vec<PathBuf>,
    /// For each axis of each input, its standard meaning such as `DATA_BATCH`, or nothing.
    pub denotations: Vec<Vec<String>>,
}

/// Imports a serialised model. External weights are looked for beside `file`, and all
/// weights are paid for from `budget`.
pub fn import(
    bytes: Vec<u8>,
    file: Option<&Path>,
    budget: &mut Budget,
) -> Result<Imported, ImportError> {
    let model = file::parse(bytes)?;
    let imported = import_messages(&model, External::Files(file), budget)?;
    let weight_files = file.map_or(Vec::new(), |file| external::files(&model, file));
    Ok(Imported { weight_files, ..imported })
}

/// A model that was never serialised.
pub struct InMemory<'a> {
    /// Its messages.
    pub model: proto::Model,
    /// The bytes of its external tensors.
    pub weights: LentWeights<'a>,
}

impl InMemory<'_> {
    /// Imports it, and copies the weights, which are paid for from `budget`.
    pub fn import(&self, budget: &mut Budget) -> Result<Imported, ImportError> {
        import_messages(&self.model, External::Lent(&self.weights), budget)
    }
}

fn import_messages(
    model: &proto::Model,
    external: External,
    budget: &mut Budget,
) -> Result<Imported, ImportError> {
    let no_graph = || ImportError::Invalid("it has no graph".to_owned());
    let source = model.graph.as_ref().ok_or_else(no_graph)?;
    if model.opsets.is_empty() {
        return Err(ImportError::NotOnnx("it names no opset, and may be truncated".to_owned()));
    }
    let opset = proto::standard_opset(&model.opsets).unwrap_or(*OPSETS.end());
    if opset > *OPSETS.end() {
        let reason = format!("the newest supported is {}", OPSETS.end());
        let subject = format!("opset {opset}");
        return Err(ImportError::Unsupported(vec![Unsupported {
            subject,
            reason,
            operator: None,
        }]));
    }

    let functions =
        model.functions.iter().map(|f| ([&*f.domain, &*f.name, &*f.overload], f)).collect();
    limits::count(&source.nodes, &functions, 0, &mut HashMap::new())?;
    let mut importer = Importer::new(functions, external, budget);
    let mut scope = Scope::new(opset);
    importer.add_weights(source, &mut scope)?;
    let weights: HashSet<_> = source.initializers.iter().map(|stored| &stored.name).collect();
    let (mut inputs, mut overridable, mut denotations) = (Vec::new(), Vec::new(), Vec::new());
    for input in &source.inputs {
        if weights.contains(&input.name) {
            // Before version 4 of the format, every weight had to be listed.
            overridable.extend(declarations::port(input).ok().filter(|_| model.version >= 4));
            continue;
        }
        let port = declarations::port(input).and_then(|port| match port.kind {
            Kind::Maps(_) => Err(Refusal::Unsupported("a sequence of maps as an input".to_owned())),
            _ => Ok(port),
        });
        let port = importer.accept(format!("input '{}'", input.name), port)?;
        denotations.push(declarations::denotations(input));
        let mut node = importer.graph.add_input(&input.name);
        if port.as_ref().is_some_and(is_half_tensor) {
            node = importer.graph.add(&input.name, Cast::To(DType::F32), &[node]);
        }
        scope.define(&input.name, node)?;
        inputs.extend(port);
    }
    importer.add_nodes(&source.nodes, &mut scope)?;
    let built_in: HashSet<_> = importer.notes.built_in.iter().copied().collect();
    overridable.retain(|port| scope.lookup(&port.name, "").is_ok_and(|id| !built_in.contains(&id)));

    if source.outputs.is_empty() {
        return Err(ImportError::Invalid("the graph has no outputs".to_owned()));
    }
    let mut outputs = Vec::new();
    let mut undeclared = None;
    for output in &source.outputs {
        let mut node = scope.lookup(&output.name, "the list of outputs")?;
        let port = match declarations::has_type(output) {
            true => declarations::port(output),
            false => undeclared
                .get_or_insert_with(|| ElementTypes::new(source, &importer.graph, &inputs))
                .port(&output.name, node),
        };
        let port = port.and_then(|mut port| {
            if let Kind::Maps(keys) = &mut port.kind {
                let other =
                    || Refusal::Unsupported("a sequence of maps that no ZipMap makes".to_owned());
                *keys = importer.notes.keys.get(&node).ok_or_else(other)?.clone();
            }
            Ok(port)
        });
        let port = importer.accept(format!("output '{}'", output.name), port)?;
        if port.as_ref().is_some_and(is_half_tensor) {
            node = importer.graph.add(&output.name, Cast::To(DType::F16), &[node]);
        }
        importer.graph.add_output(&output.name, node);
        outputs.extend(port);
    }
    let graph = importer.finish()?;
    let metadata =
        model.metadata.iter().map(|entry| (entry.key.clone(), entry.value.clone())).collect();
    let description = declarations::description(model, source);
    let model = Model { graph, inputs, overridable, outputs, metadata, description };
    Ok(Imported { model, weight_files: Vec::new(), denotations })
}

/// Whether the graph converts a port from or to float16. The session does so for sequences and optionals.
fn is_half_tensor(port: &Port) -> bool {
    port.dtype == DType::F16 && port.is_tensor()
}
