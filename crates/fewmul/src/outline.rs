//! Describes a model's file, whether or not fewmul can run it.

use std::{collections::BTreeMap, path::Path};

use fewmul_ir::{Op, Port};
use fewmul_onnx::Outline;

use crate::{
    Error, Options,
    load::{self, Content},
};

/// Outlines an ONNX file, or a compiled one, whose operators are those that the rewrites have left.
pub fn outline(path: &Path) -> Result<Outline, Error> {
    let model = match load::read(path, &mut Options::default().budget())? {
        Content::Onnx(bytes) => {
            let failed = |cause| Error::Model { path: Some(path.into()), cause };
            return fewmul_onnx::outline(bytes).map_err(failed);
        }
        Content::Compiled(compiled) => compiled.model,
    };
    let mut operators = BTreeMap::new();
    let nodes = model.graph.all_nodes().into_iter();
    for node in
        nodes.filter(|node| !matches!(node.op, Op::Input | Op::Constant(_) | Op::Outcome(_)))
    {
        *operators.entry(node.op.name().to_owned()).or_default() += 1;
    }
    let declared = |port: &Port| (port.name.clone(), port.to_string());
    Ok(Outline {
        description: model.description,
        opset: None,
        inputs: model.inputs.iter().map(declared).collect(),
        outputs: model.outputs.iter().map(declared).collect(),
        operators,
        metadata: model.metadata,
    })
}
