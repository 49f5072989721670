//! Describes a model's file, whether or not fewmul can run it.

use std::{collections::BTreeMap, path::Path};

use fewmul_ir::{Model, Op, Port};
use fewmul_onnx::Outline;

use crate::{
    Device, Error, Options, Session,
    load::{self, Content},
};

/// Outlines an ONNX file or a compiled one, and says why it is refused, if it is. The file is read once,
/// since it may be a pipe.
pub fn outline(path: &Path) -> Result<(Outline, Option<Error>), Error> {
    // The reference takes whatever the other devices do, and packs no weights.
    let options = Options::default().device(Device::Reference);
    let content = load::read(path, &mut options.budget())?;
    let outline = match &content {
        Content::Onnx(bytes) => fewmul_onnx::outline(bytes.clone())
            .map_err(|cause| Error::Model { path: Some(path.into()), cause })?,
        Content::Compiled(compiled) => of_compiled(&compiled.model),
    };
    Ok((outline, Session::new(&options, None, |budget| content.import(path, budget)).err()))
}

/// Its operators are those that the rewrites have left.
fn of_compiled(model: &Model) -> Outline {
    let mut operators = BTreeMap::new();
    let nodes = model.graph.all_nodes().into_iter();
    for node in
        nodes.filter(|node| !matches!(node.op, Op::Input | Op::Constant(_) | Op::Outcome(_)))
    {
        *operators.entry(node.op.name().to_owned()).or_default() += 1;
    }
    let declared = |port: &Port| (port.name.clone(), port.to_string());
    Outline {
        description: model.description.clone(),
        opset: None,
        inputs: model.inputs.iter().map(declared).collect(),
        outputs: model.outputs.iter().map(declared).collect(),
        operators,
        metadata: model.metadata.clone(),
    }
}
