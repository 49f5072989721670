//! Finds the tensor that a name stands for.

use std::collections::HashMap;

use fewmul_ir::NodeId;

use crate::{ImportError, attributes::Attributes, limits::check_nesting, proto};

/// What names mean in one graph or function.
#[derive(Default)]
pub struct Scope<'a, 'outer> {
    /// A function's input that its caller leaves out is `None`.
    values: HashMap<&'a str, Option<NodeId>>,
    /// The graph that a branch or a body lies in.
    outer: Option<&'outer Scope<'a, 'outer>>,
    /// The attributes of the function that is being called.
    pub arguments: Attributes<'a>,
    /// Goes before the names of nodes, to tell a function's calls apart.
    pub prefix: String,
    pub opset: i64,
    pub depth: usize,
}

impl<'a, 'outer> Scope<'a, 'outer> {
    pub fn new(opset: i64) -> Self {
        Self { opset, ..Self::default() }
    }

    /// The scope of a branch or a loop's body, which sees the names of `outer` too.
    pub fn of_inner(outer: &'outer Self) -> Result<Self, ImportError> {
        Ok(Self {
            outer: Some(outer),
            arguments: outer.arguments.clone(),
            prefix: outer.prefix.clone(),
            depth: check_nesting(outer.depth + 1)?,
            ..Self::new(outer.opset)
        })
    }

    /// The scope of one call of `function`, by the node `name`.
    pub fn of_call(
        function: &'a proto::Function,
        name: &str,
        inputs: Vec<Option<NodeId>>,
        arguments: Attributes<'a>,
        caller: &Scope,
    ) -> Result<Self, ImportError> {
        let inputs = inputs.into_iter().chain(std::iter::repeat(None));
        Ok(Self {
            values: function.inputs.iter().map(String::as_str).zip(inputs).collect(),
            outer: None,
            arguments: arguments.with_defaults(&function.defaults),
            prefix: format!("{name}/"),
            opset: proto::standard_opset(&function.opsets).unwrap_or(caller.opset),
            depth: check_nesting(caller.depth + 1)?,
        })
    }

    pub fn define(&mut self, name: &'a str, node: NodeId) -> Result<(), ImportError> {
        match self.values.insert(name, Some(node)) {
            Some(_) => Err(ImportError::Invalid(format!("tensor '{name}' is defined twice"))),
            None => Ok(()),
        }
    }

    pub fn optional(&self, name: &str, user: &str) -> Result<Option<NodeId>, ImportError> {
        match (self.values.get(name), self.outer) {
            _ if name.is_empty() => Ok(None),
            (Some(&node), _) => Ok(node),
            (None, Some(outer)) => outer.optional(name, user),
            (None, None) => Err(ImportError::Invalid(format!(
                "{user} needs tensor '{name}', which nothing produces"
            ))),
        }
    }

    pub fn lookup(&self, name: &str, user: &str) -> Result<NodeId, ImportError> {
        self.optional(name, user)?
            .ok_or_else(|| ImportError::Invalid(format!("{user} lacks a tensor")))
    }
}
