//! A graph together with what its file declares about it.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};

use crate::{DType, Graph};

/// The declared size of an axis.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Dim {
    /// Always this size.
    Fixed(usize),
    /// Any size. The model may give it a name.
    Free(Option<String>),
}

/// What an input or an output is made of.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Kind {
    /// One tensor.
    #[default]
    Tensor,
    /// Any number of tensors.
    Sequence,
    /// A sequence of maps, as classifiers give. It is held as one tensor, with a row for each map and a
    /// column for each of these keys.
    Maps(Keys),
}

/// The keys of [maps](Kind::Maps).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Keys {
    /// Numbers.
    Integers(Vec<i64>),
    /// Names.
    Texts(Vec<String>),
}

/// An input or output, as the model declares it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Port {
    /// The tensor's name.
    pub name: String,
    /// Its element type.
    pub dtype: DType,
    /// Its axes, unless even their number is left open. An output's are only a hint.
    pub shape: Option<Vec<Dim>>,
    /// Whether it is one such tensor, or several.
    #[serde(default)]
    pub kind: Kind,
    /// Whether it may be absent.
    #[serde(default)]
    pub is_optional: bool,
}

impl Port {
    /// Declares a tensor.
    #[doc(hidden)]
    pub fn new(name: String, dtype: DType, shape: Option<Vec<Dim>>) -> Self {
        Self { name, dtype, shape, kind: Kind::Tensor, is_optional: false }
    }

    /// Whether the declaration allows `shape`.
    pub fn accepts(&self, shape: &[usize]) -> bool {
        let allows = |(dim, &size): (&Dim, &usize)| !matches!(*dim, Dim::Fixed(n) if n != size);
        let fits =
            |dims: &Vec<Dim>| dims.len() == shape.len() && dims.iter().zip(shape).all(allows);
        self.shape.as_ref().is_none_or(fits)
    }

    /// Whether it is always exactly one tensor.
    pub fn is_tensor(&self) -> bool {
        self.kind != Kind::Sequence && !self.is_optional
    }

    /// The shape, if it is one tensor and no size is free.
    pub fn fixed_shape(&self) -> Option<Vec<usize>> {
        let fixed = |dim: &Dim| if let Dim::Fixed(size) = dim { Some(*size) } else { None };
        self.shape.as_ref().filter(|_| self.is_tensor())?.iter().map(fixed).collect()
    }
}

impl fmt::Display for Port {
    /// Writes the type and the shape, as in `float32[batch, 3, 224, 224]`.
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.is_optional {
            f.write_str("optional ")?;
        }
        match self.kind {
            Kind::Tensor => {}
            Kind::Sequence => f.write_str("sequence of ")?,
            Kind::Maps(_) => return write!(f, "sequence of maps to {}", self.dtype),
        }
        let Some(dims) = &self.shape else { return write!(f, "{} of any shape", self.dtype) };
        let text = |dim: &Dim| match dim {
            Dim::Fixed(size) => size.to_string(),
            Dim::Free(name) => name.as_deref().unwrap_or("?").to_owned(),
        };
        write!(f, "{}[{}]", self.dtype, dims.iter().map(text).collect::<Vec<_>>().join(", "))
    }
}

/// What a model's file says of the model's origin. What it leaves out is empty, or 0.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Description {
    /// The program that wrote it.
    #[serde(rename = "producer_name")]
    pub producer: String,
    /// Its namespace, such as `org.example`.
    pub domain: String,
    /// Its own version.
    pub version: i64,
    /// Its documentation.
    #[serde(rename = "description")]
    pub text: String,
    /// The name of its graph.
    pub graph_name: String,
    /// The documentation of its graph.
    #[serde(rename = "graph_description")]
    pub graph_text: String,
}

/// An imported model.
#[derive(Clone, Debug)]
pub struct Model {
    /// What it computes.
    pub graph: Graph,
    /// One for each input of the graph.
    pub inputs: Vec<Port>,
    /// The weights that a caller may replace. Each is a constant of the same name.
    pub overridable: Vec<Port>,
    /// One for each output of the graph.
    pub outputs: Vec<Port>,
    /// The file's free-form properties.
    pub metadata: BTreeMap<String, String>,
    /// Where it comes from.
    pub description: Description,
}
