//! Walks an ONNX graph and collects everything that stops it from running.

use std::{
    collections::{HashMap, HashSet},
    path::Path,
};

use fewmul_ir::{Dim, Graph, Model, NodeId, Port};
use prost::{Message, bytes::Bytes};

use crate::{
    ImportError, Unsupported, attributes::Attributes, error::Refusal, operators::Translation,
    proto, tensor,
};

/// Before this, arithmetic broadcast by other rules.
const OLDEST_OPSET: i64 = 7;

/// Imports a serialised model. External weights are looked for in `folder`.
pub fn import(bytes: Vec<u8>, folder: Option<&Path>) -> Result<Model, ImportError> {
    let model = proto::Model::decode(Bytes::from(bytes))
        .map_err(|_| ImportError::NotOnnx("it does not parse".to_owned()))?;
    let source = model.graph.ok_or_else(|| ImportError::NotOnnx("it has no graph".to_owned()))?;
    let opset = model.opsets.iter().find(|opset| is_standard(&opset.domain));
    let opset = opset.ok_or_else(|| ImportError::NotOnnx("it names no opset".to_owned()))?.version;
    if opset < OLDEST_OPSET {
        let reason = format!("the oldest supported is {OLDEST_OPSET}");
        let subject = format!("opset {opset}");
        return Err(ImportError::Unsupported(vec![Unsupported { subject, reason }]));
    }

    let operands = source.nodes.iter().flat_map(|node| &node.inputs);
    let used = operands.chain(source.outputs.iter().map(|output| &output.name));
    let mut importer = Importer {
        graph: Graph::default(),
        values: HashMap::new(),
        used: used.map(String::as_str).filter(|name| !name.is_empty()).collect(),
        unsupported: Vec::new(),
        opset,
        folder,
    };
    let inputs = importer.add_leaves(&source)?;
    source.nodes.iter().try_for_each(|node| importer.add_node(node))?;
    let outputs = importer.add_outputs(&source)?;
    if !importer.unsupported.is_empty() {
        return Err(ImportError::Unsupported(importer.unsupported));
    }
    importer.graph.verify()?;
    let metadata = model.metadata.into_iter().map(|entry| (entry.key, entry.value)).collect();
    Ok(Model { graph: importer.graph.prune(), inputs, outputs, metadata })
}

fn is_standard(domain: &str) -> bool {
    matches!(domain, "" | "ai.onnx")
}

struct Importer<'a> {
    graph: Graph,
    values: HashMap<&'a str, NodeId>,
    /// The tensors that a node or an output refers to.
    used: HashSet<&'a str>,
    unsupported: Vec<Unsupported>,
    opset: i64,
    folder: Option<&'a Path>,
}

impl<'a> Importer<'a> {
    /// Notes what is unsupported and goes on, so that one message can list it all.
    fn accept<T>(
        &mut self,
        subject: String,
        result: Result<T, Refusal>,
    ) -> Result<Option<T>, ImportError> {
        match result {
            Ok(value) => return Ok(Some(value)),
            Err(Refusal::Unsupported(what)) => {
                let reason = format!("{what} is not supported");
                self.unsupported.push(Unsupported { subject, reason });
            }
            Err(Refusal::Invalid(why)) => {
                return Err(ImportError::Invalid(format!("{subject}: {why}")));
            }
            Err(Refusal::WeightsFile(path, cause)) => {
                return Err(ImportError::WeightsFile { path, cause });
            }
        }
        Ok(None)
    }

    /// Binds `name`. Without a node it gets a placeholder, so that its users are still examined.
    fn define(&mut self, name: &'a str, node: Option<NodeId>) -> Result<(), ImportError> {
        let node = node.unwrap_or_else(|| self.graph.add_input(name));
        match self.values.insert(name, node) {
            Some(_) => Err(ImportError::Invalid(format!("tensor '{name}' is defined twice"))),
            None => Ok(()),
        }
    }

    fn lookup(&self, name: &str, user: &str) -> Result<NodeId, ImportError> {
        let missing = || format!("{user} needs tensor '{name}', which nothing before it produces");
        self.values.get(name).copied().ok_or_else(|| ImportError::Invalid(missing()))
    }

    /// Adds the weights and the inputs, and returns the inputs' declarations.
    fn add_leaves(&mut self, source: &'a proto::Graph) -> Result<Vec<Port>, ImportError> {
        for stored in &source.initializers {
            if self.used.contains(stored.name.as_str()) {
                let decoded = tensor::decode(stored, self.folder);
                let tensor = self.accept(format!("tensor '{}'", stored.name), decoded)?;
                let node = tensor.map(|tensor| self.graph.add_constant(tensor));
                self.define(&stored.name, node)?;
            }
        }
        // Older exporters list the weights among the inputs.
        let weights: HashSet<_> = source.initializers.iter().map(|stored| &stored.name).collect();
        let mut ports = Vec::new();
        for input in source.inputs.iter().filter(|input| !weights.contains(&input.name)) {
            ports.extend(self.accept(format!("input '{}'", input.name), port(input))?);
            let node = self.graph.add_input(&input.name);
            self.define(&input.name, Some(node))?;
        }
        Ok(ports)
    }

    fn add_node(&mut self, node: &'a proto::Node) -> Result<(), ImportError> {
        let first = node.outputs.first().map_or("", String::as_str);
        let name = if node.name.is_empty() { first } else { &node.name };
        let subject = match is_standard(&node.domain) {
            true => format!("node '{name}' ({}, opset {})", node.op_type, self.opset),
            false => format!("node '{name}' ({}.{})", node.domain, node.op_type),
        };
        let input = |name: &String| (!name.is_empty()).then(|| self.lookup(name, &subject));
        let inputs = node.inputs.iter().map(|name| input(name).transpose());
        let inputs = inputs.collect::<Result<_, _>>()?;
        let further: Vec<_> =
            node.outputs.iter().skip(1).filter(|name| self.used.contains(name.as_str())).collect();

        let (graph, opset, folder) = (&mut self.graph, self.opset, self.folder);
        let attributes = Attributes::of(node);
        let added = match is_standard(&node.domain) {
            true => Translation { graph, name, opset, inputs, attributes, folder }
                .translate(&node.op_type),
            false => Err(Refusal::Unsupported("this operator".to_owned())),
        };
        let added = added.and_then(|id| match further.first() {
            Some(output) => Err(Refusal::Unsupported(format!("its output '{output}'"))),
            None => Ok(id),
        });
        let added = self.accept(subject, added)?;
        if !first.is_empty() {
            self.define(first, added)?;
        }
        further.into_iter().try_for_each(|name| self.define(name, None))
    }

    fn add_outputs(&mut self, source: &proto::Graph) -> Result<Vec<Port>, ImportError> {
        if source.outputs.is_empty() {
            return Err(ImportError::Invalid("the graph has no outputs".to_owned()));
        }
        let mut ports = Vec::new();
        for output in &source.outputs {
            let node = self.lookup(&output.name, "the list of outputs")?;
            self.graph.add_output(&output.name, node);
            ports.extend(self.accept(format!("output '{}'", output.name), port(output))?);
        }
        Ok(ports)
    }
}

fn port(info: &proto::ValueInfo) -> Result<Port, Refusal> {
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
