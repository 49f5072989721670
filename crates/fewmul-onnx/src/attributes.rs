//! Typed access to a node's attributes.

use crate::{error::Refusal, proto};

/// The attributes that have not been read yet. One that is never read makes its node unsupported,
/// so that no attribute is ignored by accident.
pub struct Attributes<'a>(Vec<&'a proto::Attribute>);

type Read<T> = Result<Option<T>, Refusal>;

impl<'a> Attributes<'a> {
    pub fn of(node: &'a proto::Node) -> Self {
        Self(node.attributes.iter().collect())
    }

    /// Removes an attribute, which must have ONNX's type code `kind`.
    fn take(&mut self, name: &str, kind: i32) -> Read<&'a proto::Attribute> {
        let Some(at) = self.0.iter().position(|a| a.name == name) else { return Ok(None) };
        let attribute = self.0.remove(at);
        // Early exporters leave the type out.
        if attribute.kind != kind && attribute.kind != 0 {
            return Err(Refusal::Invalid(format!("attribute '{name}' has the wrong type")));
        }
        Ok(Some(attribute))
    }

    pub fn float(&mut self, name: &str) -> Read<f32> {
        Ok(self.take(name, 1)?.map(|a| a.float))
    }

    pub fn int(&mut self, name: &str) -> Read<i64> {
        Ok(self.take(name, 2)?.map(|a| a.int))
    }

    pub fn flag(&mut self, name: &str) -> Result<bool, Refusal> {
        Ok(self.int(name)?.is_some_and(|value| value != 0))
    }

    pub fn text(&mut self, name: &str) -> Read<String> {
        Ok(self.take(name, 3)?.map(|a| String::from_utf8_lossy(&a.text).into_owned()))
    }

    pub fn tensor(&mut self, name: &str) -> Read<&'a proto::Tensor> {
        Ok(self.take(name, 4)?.and_then(|a| a.tensor.as_ref()))
    }

    pub fn floats(&mut self, name: &str) -> Read<Vec<f32>> {
        Ok(self.take(name, 6)?.map(|a| a.floats.clone()))
    }

    pub fn ints(&mut self, name: &str) -> Read<Vec<i64>> {
        Ok(self.take(name, 7)?.map(|a| a.ints.clone()))
    }

    /// A list that cannot be negative. It is empty if the attribute is absent.
    pub fn sizes(&mut self, name: &str) -> Result<Vec<usize>, Refusal> {
        self.ints(name)?.unwrap_or_default().into_iter().map(|value| size(name, value)).collect()
    }

    /// Accepts an attribute that has no effect on the results we compute.
    pub fn ignore(&mut self, name: &str) {
        self.0.retain(|attribute| attribute.name != name);
    }

    pub fn finish(&self) -> Result<(), Refusal> {
        let refuse =
            |a: &&proto::Attribute| Refusal::Unsupported(format!("attribute '{}'", a.name));
        self.0.first().map(refuse).map_or(Ok(()), Err)
    }
}

pub fn size(name: &str, value: i64) -> Result<usize, Refusal> {
    usize::try_from(value).map_err(|_| Refusal::Invalid(format!("attribute '{name}' is negative")))
}

pub fn required<T>(name: &str, value: Option<T>) -> Result<T, Refusal> {
    value.ok_or_else(|| Refusal::Invalid(format!("attribute '{name}' is missing")))
}
