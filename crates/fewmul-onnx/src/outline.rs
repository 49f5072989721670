//! Lists what a file holds without importing it, so that one which is refused can be described too.

use std::collections::BTreeMap;

use fewmul_ir::Description;

use crate::{ImportError, declarations, error::Refusal, file, proto};

/// A model at a glance.
#[derive(Debug, Default)]
pub struct Outline {
    /// Where it comes from.
    pub description: Description,
    /// The version of ONNX's own operators, if the file names one.
    pub opset: Option<i64>,
    /// The name and the type of each input. Weights that are listed as inputs are left out.
    pub inputs: Vec<(String, String)>,
    /// The name and the type of each output.
    pub outputs: Vec<(String, String)>,
    /// How many nodes each operator has, in inner graphs too. Those of a function count once.
    pub operators: BTreeMap<String, usize>,
    /// Its free-form properties.
    pub metadata: BTreeMap<String, String>,
}

/// Outlines a serialised model.
pub fn outline(bytes: Vec<u8>) -> Result<Outline, ImportError> {
    let model = file::parse(bytes)?;
    let graph = model.graph.as_ref().expect("`parse` has checked it");
    let declared = |info: &proto::ValueInfo| match declarations::port(info) {
        Ok(port) => (info.name.clone(), port.to_string()),
        Err(_) if !declarations::has_type(info) => (info.name.clone(), "undeclared".to_owned()),
        Err(Refusal::Unsupported(what)) => (info.name.clone(), format!("unsupported: {what}")),
        Err(_) => (info.name.clone(), "invalid".to_owned()),
    };
    let mut operators = BTreeMap::new();
    let mut pending =
        Vec::from_iter(model.functions.iter().map(|own| &own.nodes).chain([&graph.nodes]));
    while let Some(nodes) = pending.pop() {
        for node in nodes {
            *operators.entry(node.operator()).or_default() += 1;
            pending
                .extend(node.attributes.iter().filter_map(|own| Some(&own.graph.as_ref()?.nodes)));
        }
    }
    Ok(Outline {
        description: declarations::description(&model, graph),
        opset: proto::standard_opset(&model.opsets),
        inputs: graph.fed_inputs().map(declared).collect(),
        outputs: graph.outputs.iter().map(declared).collect(),
        operators,
        metadata: model.metadata.iter().map(|own| (own.key.clone(), own.value.clone())).collect(),
    })
}
