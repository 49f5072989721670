//! Typed access to a node's attributes.

use fewmul_ir::Tensor;

use crate::{
    error::Refusal,
    proto::{self, kind},
    tensor,
};

/// The attributes that have not been read yet. One that is never read makes its node unsupported,
/// so that no attribute is ignored by accident.
#[derive(Clone, Default)]
pub struct Attributes<'a>(Vec<(&'a str, &'a proto::Attribute)>);

type Read<T> = Result<Option<T>, Refusal>;

impl<'a> Attributes<'a> {
    /// A node's attributes. Inside a function, some take their values from its `arguments`.
    pub fn of(node: &'a proto::Node, arguments: &Self) -> Self {
        let resolve = |attribute: &'a proto::Attribute| {
            let argument = || arguments.0.iter().find(|(name, _)| *name == attribute.reference);
            let value = if attribute.reference.is_empty() { attribute } else { argument()?.1 };
            Some((attribute.name.as_str(), value))
        };
        Self(node.attributes.iter().filter_map(resolve).collect())
    }

    /// The first attribute of a name counts, so these go last.
    pub fn with_defaults(mut self, defaults: &'a [proto::Attribute]) -> Self {
        self.0.extend(defaults.iter().map(|attribute| (attribute.name.as_str(), attribute)));
        self
    }

    /// The memory of those that are weights: tensors, and lists longer than any of axes or pads. Each
    /// call of a function makes its own copy.
    pub fn weight_bytes(&self) -> usize {
        let bytes = |(_, own): &(&str, &proto::Attribute)| {
            let is_long = own.floats.len() + own.ints.len() > 2 * Tensor::MAX_RANK;
            let lists = size_of_val(&*own.floats) + size_of_val(&*own.ints);
            own.tensor.as_ref().map_or(0, tensor::held_bytes) + if is_long { lists } else { 0 }
        };
        self.0.iter().map(bytes).fold(0, usize::saturating_add)
    }

    /// Removes an attribute, which must have ONNX's type code `kind`.
    fn take(&mut self, name: &str, kind: i32) -> Read<&'a proto::Attribute> {
        let Some(at) = self.0.iter().position(|(own, _)| *own == name) else { return Ok(None) };
        let attribute = self.0.remove(at).1;
        // Early exporters leave the type out.
        if attribute.kind != kind && attribute.kind != 0 {
            return Err(Refusal::Invalid(format!("attribute '{name}' has the wrong type")));
        }
        Ok(Some(attribute))
    }

    pub fn float(&mut self, name: &str) -> Read<f32> {
        Ok(self.take(name, kind::FLOAT)?.map(|a| a.float()))
    }

    pub fn int(&mut self, name: &str) -> Read<i64> {
        Ok(self.take(name, kind::INT)?.map(|a| a.int()))
    }

    pub fn flag(&mut self, name: &str) -> Result<bool, Refusal> {
        Ok(self.int(name)?.is_some_and(|value| value != 0))
    }

    /// A number that cannot be negative.
    pub fn size(&mut self, name: &str) -> Read<usize> {
        self.int(name)?.map(|value| size(name, value)).transpose()
    }

    /// What the attribute's text stands for. The first choice is the default.
    pub fn choice<T: Clone>(&mut self, name: &str, choices: &[(&str, T)]) -> Result<T, Refusal> {
        let text = self.text(name)?.unwrap_or_else(|| choices[0].0.to_owned());
        let chosen = choices.iter().find(|(own, _)| *own == text).map(|(_, value)| value.clone());
        chosen.ok_or_else(|| Refusal::Unsupported(format!("attribute '{name}' = {text}")))
    }

    pub fn text(&mut self, name: &str) -> Read<String> {
        Ok(self.take(name, kind::TEXT)?.map(|a| String::from_utf8_lossy(&a.text).into_owned()))
    }

    pub fn texts(&mut self, name: &str) -> Result<Vec<String>, Refusal> {
        let texts = self.take(name, kind::TEXTS)?.into_iter().flat_map(|a| &a.texts);
        Ok(texts.map(|text| String::from_utf8_lossy(text).into_owned()).collect())
    }

    pub fn graph(&mut self, name: &str) -> Read<&'a proto::Graph> {
        Ok(self.take(name, kind::GRAPH)?.and_then(|a| a.graph.as_ref()))
    }

    pub fn tensor(&mut self, name: &str) -> Read<&'a proto::Tensor> {
        Ok(self.take(name, kind::TENSOR)?.and_then(|a| a.tensor.as_ref()))
    }

    pub fn floats(&mut self, name: &str) -> Read<Vec<f32>> {
        Ok(self.take(name, kind::FLOATS)?.map(|a| a.floats.clone()))
    }

    pub fn ints(&mut self, name: &str) -> Read<Vec<i64>> {
        Ok(self.take(name, kind::INTS)?.map(|a| a.ints.clone()))
    }

    /// A list that cannot be negative. It is empty if the attribute is absent.
    pub fn sizes(&mut self, name: &str) -> Result<Vec<usize>, Refusal> {
        self.ints(name)?.unwrap_or_default().into_iter().map(|value| size(name, value)).collect()
    }

    /// Accepts an attribute that has no effect on the results we compute.
    pub fn ignore(&mut self, name: &str) {
        self.0.retain(|(own, _)| *own != name);
    }

    pub fn finish(&self) -> Result<(), Refusal> {
        let refuse = |(name, _): &(&str, _)| Refusal::Unsupported(format!("attribute '{name}'"));
        self.0.first().map(refuse).map_or(Ok(()), Err)
    }
}

fn size(name: &str, value: i64) -> Result<usize, Refusal> {
    usize::try_from(value).map_err(|_| Refusal::Invalid(format!("attribute '{name}' is negative")))
}

pub fn required<T>(name: &str, value: Option<T>) -> Result<T, Refusal> {
    value.ok_or_else(|| Refusal::Invalid(format!("attribute '{name}' is missing")))
}
