//! What the search chose. These are hints: a reader may always plan afresh.
//!
//! `V` stands for a value: a tensor in memory, and its number in the header.

use std::convert::Infallible;

use fewmul_ir::{DType, Tensor};
use serde::{Deserialize, Serialize};

/// Plans, and what they were made under.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Choices<V = Tensor> {
    /// The back end's description of the machine.
    pub hardware: String,
    /// The session's `algorithm` option.
    pub algorithm: String,
    /// The session's `fusion` option.
    pub fusion: String,
    /// The limit in bytes, if one was set.
    pub memory_limit: Option<u64>,
    /// One for each stage and each set of input shapes that was planned.
    pub plans: Vec<Plan<V>>,
}

/// The choices for one stage and one set of input shapes.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Plan<V = Tensor> {
    /// The stage's place among the static ones, counting those in both branches of an If.
    pub stage: usize,
    /// The stage's inputs.
    pub inputs: Vec<PlanInput<V>>,
    /// Whether the candidates were timed.
    pub tuned: bool,
    /// The steps of each segment.
    pub segments: Vec<Vec<Step>>,
}

/// What a plan assumes of an input.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PlanInput<V = Tensor> {
    /// Its element type.
    #[serde(with = "crate::schema::dtype")]
    pub dtype: DType,
    /// Its shape.
    pub shape: Vec<usize>,
    /// Its value, if a shape depends on that.
    pub value: Option<V>,
}

/// Nodes that run together, and how.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Step {
    /// The nodes' positions in their segment's graph.
    pub nodes: Vec<usize>,
    /// The algorithm's name.
    pub algorithm: String,
    /// The algorithm's tile sizes and other parameters, as reports print them.
    pub schedule: String,
}

impl<V> Choices<V> {
    pub(crate) fn map_values<W>(self, mut convert: impl FnMut(V) -> W) -> Choices<W> {
        let Ok(choices) = self.try_map_values(|value| Ok::<_, Infallible>(convert(value)));
        choices
    }

    pub(crate) fn try_map_values<W, E>(
        self,
        mut convert: impl FnMut(V) -> Result<W, E>,
    ) -> Result<Choices<W>, E> {
        let Self { hardware, algorithm, fusion, memory_limit, plans } = self;
        let mut input = |PlanInput { dtype, shape, value }| {
            Ok(PlanInput { dtype, shape, value: value.map(&mut convert).transpose()? })
        };
        let plan = |Plan { stage, inputs, tuned, segments }| {
            let inputs = inputs.into_iter().map(&mut input).collect::<Result<_, E>>()?;
            Ok(Plan { stage, inputs, tuned, segments })
        };
        let plans = plans.into_iter().map(plan).collect::<Result<_, E>>()?;
        Ok(Choices { hardware, algorithm, fusion, memory_limit, plans })
    }
}
