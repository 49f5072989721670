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
}

impl Port {
    /// Declares a tensor.
    #[doc(hidden)]
    pub fn new(name: String, dtype: DType, shape: Option<Vec<Dim>>) -> Self {
        Self { name, dtype, shape }
    }

    /// Whether the declaration allows `shape`.
    pub fn accepts(&self, shape: &[usize]) -> bool {
        let allows = |(dim, &size): (&Dim, &usize)| !matches!(*dim, Dim::Fixed(n) if n != size);
        let fits =
            |dims: &Vec<Dim>| dims.len() == shape.len() && dims.iter().zip(shape).all(allows);
        self.shape.as_ref().is_none_or(fits)
    }

    /// The shape, if no size is free.
    pub fn fixed_shape(&self) -> Option<Vec<usize>> {
        let fixed = |dim: &Dim| if let Dim::Fixed(size) = dim { Some(*size) } else { None };
        self.shape.as_ref()?.iter().map(fixed).collect()
    }
}

impl fmt::Display for Port {
    /// Writes the type and the shape, as in `float32[batch, 3, 224, 224]`.
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Some(dims) = &self.shape else { return write!(f, "{} of any shape", self.dtype) };
        let text = |dim: &Dim| match dim {
            Dim::Fixed(size) => size.to_string(),
            Dim::Free(name) => name.as_deref().unwrap_or("?").to_owned(),
        };
        write!(f, "{}[{}]", self.dtype, dims.iter().map(text).collect::<Vec<_>>().join(", "))
    }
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
}
