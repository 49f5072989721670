//! Makes attributes of each of ONNX's kinds.

use crate::proto::{self, Attribute, kind};

fn empty(name: &str, kind: i32) -> Attribute {
    Attribute { name: name.to_owned(), kind, ..Attribute::default() }
}

pub fn float(name: &str, value: f32) -> Attribute {
    Attribute { float: Some(value), ..empty(name, kind::FLOAT) }
}

pub fn int(name: &str, value: impl Into<i64>) -> Attribute {
    Attribute { int: Some(value.into()), ..empty(name, kind::INT) }
}

pub fn size(name: &str, value: usize) -> Attribute {
    int(name, value as i64)
}

pub fn text(name: &str, value: &str) -> Attribute {
    Attribute { text: value.into(), ..empty(name, kind::TEXT) }
}

pub fn graph(name: &str, value: proto::Graph) -> Attribute {
    Attribute { graph: Some(value), ..empty(name, kind::GRAPH) }
}

/// `None` for an empty list, since leaving the attribute out gives the default.
pub fn floats(name: &str, floats: Vec<f32>) -> Option<Attribute> {
    (!floats.is_empty()).then(|| Attribute { floats, ..empty(name, kind::FLOATS) })
}

/// `None` for an empty list, as in [`floats`].
pub fn ints(name: &str, ints: Vec<i64>) -> Option<Attribute> {
    (!ints.is_empty()).then(|| Attribute { ints, ..empty(name, kind::INTS) })
}

/// `None` for an empty list, as in [`floats`].
pub fn sizes(name: &str, values: &[usize]) -> Option<Attribute> {
    ints(name, values.iter().map(|&value| value as i64).collect())
}

pub fn texts(name: &str, values: &[&str]) -> Attribute {
    let texts = values.iter().map(|&value| value.into()).collect();
    Attribute { texts, ..empty(name, kind::TEXTS) }
}
