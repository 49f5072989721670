//! The header: everything but the tensors' elements.

use std::collections::BTreeMap;

use fewmul_ir::{Model, Port, Tensor};
use serde::{Deserialize, Serialize};

use crate::{
    Choices, Compiled, FormatError,
    error::invalid,
    graph::StoredGraph,
    schema::{self, Mirror},
    tensors::{Entry, Numbering, numbered},
};

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Header {
    inputs: Vec<schema::Port>,
    overridable: Vec<schema::Port>,
    outputs: Vec<schema::Port>,
    metadata: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "schema::is_default")]
    description: schema::Description,
    rewritten: bool,
    pub graph: StoredGraph,
    choices: Option<Choices<usize>>,
    pub tensors: Vec<Entry>,
}

impl Header {
    /// The header, and the tensors that it lists.
    pub fn new(Compiled { model, is_rewritten, choices }: Compiled) -> (Self, Vec<Tensor>) {
        let Model { graph, inputs, overridable, outputs, metadata, description } = model;
        let mut numbering = Numbering::default();
        let header = Self {
            inputs: Mirror::from_ir(&inputs),
            overridable: Mirror::from_ir(&overridable),
            outputs: Mirror::from_ir(&outputs),
            metadata,
            description: Mirror::from_ir(&description),
            rewritten: is_rewritten,
            graph: StoredGraph::new(&graph, &mut numbering),
            choices: choices.map(|choices| choices.map_values(|value| numbering.number(&value))),
            tensors: numbering.entries,
        };
        (header, numbering.tensors)
    }

    /// Whether it has quantised weights.
    pub fn has_quantized_weights(&self) -> bool {
        self.tensors.iter().any(Entry::is_quantized)
    }

    /// Puts `tensors` in the place of their numbers, and checks that the whole is a model.
    pub fn resolve(self, tensors: &[Tensor]) -> Result<Compiled, FormatError> {
        let Self {
            inputs,
            overridable,
            outputs,
            metadata,
            description,
            rewritten,
            graph,
            choices,
            ..
        } = self;
        let [inputs, overridable, outputs]: [Vec<Port>; 3] =
            [inputs, overridable, outputs].into_ir();
        let graph = graph.resolve(tensors)?;
        graph.verify().map_err(invalid)?;
        if !graph.inputs().map(|id| graph[id].label()).eq(names(&inputs)) {
            return Err(invalid("the declared inputs are not the graph's"));
        }
        if outputs.is_empty() || !graph.outputs().iter().map(|out| &*out.name).eq(names(&outputs)) {
            return Err(invalid("the declared outputs are not the graph's"));
        }
        if rewritten && !overridable.is_empty() {
            return Err(invalid("the weights of a rewritten graph cannot be overridable"));
        }
        let choices = choices.map(|all| all.try_map_values(|number| numbered(tensors, number)));
        let model = Model {
            graph,
            inputs,
            overridable,
            outputs,
            metadata,
            description: description.into_ir(),
        };
        Ok(Compiled { model, is_rewritten: rewritten, choices: choices.transpose()? })
    }
}

fn names(ports: &[Port]) -> impl Iterator<Item = &str> {
    ports.iter().map(|port| port.name.as_str())
}
