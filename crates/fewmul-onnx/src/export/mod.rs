//! Writes the IR as ONNX, at opset 20 unless a node needs a later one.
//!
//! The graph has no shapes, so that free sizes stay free. An operator that ONNX lacks is composed
//! of others, in a way that suits any shape.

mod attribute;
mod elementwise;
mod graph;
mod layers;
mod operators;
mod recurrent;
mod reductions;
mod resampling;
mod writer;

use std::collections::{HashMap, HashSet};

use fewmul_ir::{DType, Kind, Model, Port};
use prost::Message;

use self::writer::{Value, Writer, tensor_type};
use crate::proto;

/// The opset of a model that needs no later one. From 21 on, ONNX Runtime 1.32 breaks its own graph when
/// it moves a Transpose past int8 nodes.
const OPSET: i64 = 20;

/// Why a model could not be written as ONNX.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum ExportError {
    /// ONNX has no way to say what a node does.
    #[error("node '{node}' ({op}) cannot be written as ONNX: {reason}")]
    Node {
        /// The node's name in the model.
        node: String,
        /// The operator's name.
        op: &'static str,
        /// What stands in the way.
        reason: &'static str,
    },
    /// The weights do not fit in one file.
    #[error("the result has {}, which is over the limit of 2 GiB for an ONNX file", fewmul_ir::size::format(*bytes))]
    TooLarge {
        /// The size that the file would have.
        bytes: usize,
    },
}

/// Serialises a verified model. Its overridable weights become plain ones.
pub fn export(model: &Model) -> Result<Vec<u8>, ExportError> {
    let mut writer = Writer::new(model);
    let input = |port: &Port| Value {
        name: port.name.clone(),
        dtype: port.dtype,
        shape: port.fixed_shape(),
        constant: None,
    };
    let inputs: Vec<_> = model.inputs.iter().map(input).collect();
    let results = graph::write(&mut writer, &model.graph, &inputs)?;
    name_outputs(&mut writer, model, &results);

    // The constants that stood for an operand that is left out would draw warnings from other engines.
    let mut used = HashSet::new();
    visit_names(&mut writer.nodes, &mut |name| _ = used.insert(name.clone()));
    writer.initializers.retain(|weights| used.contains(&weights.name));

    let (opset, own) = (writer.least_opset.max(OPSET), &model.description);
    let graph = proto::Graph {
        nodes: writer.nodes,
        name: if own.graph_name.is_empty() { "main" } else { &own.graph_name }.into(),
        text: own.graph_text.clone().into(),
        initializers: writer.initializers,
        inputs: model.inputs.iter().map(declaration).collect::<Result<_, _>>()?,
        outputs: model.outputs.iter().map(declaration).collect::<Result<_, _>>()?,
    };
    let entry =
        |(key, value): (&String, &String)| proto::Entry { key: key.clone(), value: value.clone() };
    let file = proto::Model {
        version: if opset > 20 { 10 } else { 9 },
        producer: crate::file::PRODUCER.to_vec(),
        domain: own.domain.clone().into(),
        own_version: own.version,
        text: own.text.clone().into(),
        graph: Some(graph),
        opsets: vec![proto::Opset { domain: String::new(), version: opset }],
        metadata: model.metadata.iter().map(entry).collect(),
        functions: Vec::new(),
    };
    match file.encoded_len() {
        bytes if bytes > i32::MAX as usize => Err(ExportError::TooLarge { bytes }),
        _ => Ok(file.encode_to_vec()),
    }
}

/// Gives each result the name of its output. One that has to keep its own name is copied.
fn name_outputs(writer: &mut Writer, model: &Model, results: &[Value]) {
    let mut defined: HashSet<_> = model.inputs.iter().map(|port| &port.name).collect();
    let mut renamable: HashSet<_> =
        writer.nodes.iter().flat_map(|node| node.outputs.clone()).collect();
    let mut renamed = HashMap::new();
    for (port, result) in model.outputs.iter().zip(results) {
        if defined.insert(&port.name) {
            writer.label = port.name.clone();
            let is_free = renamable.remove(&result.name);
            let own = if is_free { result.clone() } else { writer.op("Identity", &[result], []) };
            renamed.insert(own.name, &port.name);
        }
    }
    visit_names(&mut writer.nodes, &mut |name| {
        if let Some(new) = renamed.get(name) {
            name.clone_from(new);
        }
    });
}

/// Calls `visit` on each name of a tensor, in each branch and loop too.
fn visit_names(nodes: &mut [proto::Node], visit: &mut impl FnMut(&mut String)) {
    for node in nodes {
        node.inputs.iter_mut().chain(&mut node.outputs).for_each(&mut *visit);
        let branches = node.attributes.iter_mut().filter_map(|attribute| attribute.graph.as_mut());
        branches.for_each(|branch| visit_names(&mut branch.nodes, visit));
    }
}

fn declaration(port: &Port) -> Result<proto::ValueInfo, ExportError> {
    let tensor = tensor_type(port.dtype, port.shape.as_deref());
    let ty = match port.kind {
        Kind::Tensor if !port.is_optional => tensor,
        Kind::Sequence if !port.is_optional && port.dtype != DType::F16 => {
            let sequence = Some(proto::Container { item: Some(Box::new(tensor)) });
            proto::Type { sequence, ..Default::default() }
        }
        _ => {
            let reason = "the session converts such a value, and not the graph";
            return Err(ExportError::Node {
                node: port.name.clone(),
                op: "input or output",
                reason,
            });
        }
    };
    Ok(proto::ValueInfo { name: port.name.clone(), ty: Some(ty) })
}
