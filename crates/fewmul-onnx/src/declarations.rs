//! What a file says of its inputs, its outputs and itself.

use fewmul_ir::{Description, Dim, Keys, Kind, Port};

use crate::{error::Refusal, proto, tensor};

/// An input or an output. Maps have no keys yet, since only the node that makes them knows those.
pub fn port(info: &proto::ValueInfo) -> Result<Port, Refusal> {
    let declared = info.ty.as_ref();
    let (declared, is_optional) = unwrapped(declared, |ty| &ty.optional);
    let (declared, is_sequence) = unwrapped(declared, |ty| &ty.sequence);
    let map = declared.and_then(|ty| ty.map.as_ref()).filter(|_| is_sequence);
    let ty = map.map_or(declared, |map| map.value.as_deref()).and_then(|ty| ty.tensor.as_ref());
    let what = "a value other than a tensor, a sequence of tensors or of maps, or an optional";
    let ty = ty.ok_or_else(|| Refusal::Unsupported(what.to_owned()))?;
    // Some exporters write a free size as -1.
    let dim = |dim: &proto::Dimension| match dim.size.map(usize::try_from) {
        Some(Ok(size)) => Dim::Fixed(size),
        _ => Dim::Free(dim.name.clone().filter(|name| !name.is_empty())),
    };
    let shape = ty.shape.as_ref().filter(|_| map.is_none());
    let shape = shape.map(|shape| shape.dims.iter().map(dim).collect());
    let mut port = Port::new(info.name.clone(), tensor::element_type(ty.data_type.into())?, shape);
    port.is_optional = is_optional;
    if is_sequence {
        port.kind = map.map_or(Kind::Sequence, |_| Kind::Maps(Keys::Integers(Vec::new())));
    }
    Ok(port)
}

/// Whether the file says what kind of value it is, and for a tensor its element type.
pub fn has_type(info: &proto::ValueInfo) -> bool {
    info.ty.as_ref().is_some_and(|ty| match &ty.tensor {
        Some(tensor) => tensor.data_type != 0,
        None => *ty != proto::Type::default(),
    })
}

/// What `ty` holds, and true, if it is the container that `field` picks. Otherwise `ty` itself.
fn unwrapped(
    ty: Option<&proto::Type>,
    field: fn(&proto::Type) -> &Option<proto::Container>,
) -> (Option<&proto::Type>, bool) {
    ty.and_then(|ty| field(ty).as_ref()).map_or((ty, false), |own| (own.item.as_deref(), true))
}

/// The standard meaning of each axis, such as `DATA_BATCH`. It is empty for most.
pub fn denotations(info: &proto::ValueInfo) -> Vec<String> {
    let shape = info.ty.as_ref().and_then(|ty| ty.tensor.as_ref()?.shape.as_ref());
    shape.into_iter().flat_map(|shape| &shape.dims).map(|dim| dim.denotation.clone()).collect()
}

pub fn description(model: &proto::Model, graph: &proto::Graph) -> Description {
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let mut own = Description::default();
    (own.producer, own.domain, own.text) =
        (text(&model.producer), text(&model.domain), text(&model.text));
    (own.version, own.graph_name, own.graph_text) =
        (model.own_version, text(&graph.name), text(&graph.text));
    own
}
