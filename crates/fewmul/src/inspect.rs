//! Looks inside a session: what it chose, where the time goes, and whether each step is right.

use std::{collections::HashMap, time::Duration};

use fewmul_compiler::{Failure, Peak, Segment, StepEvent, StepReport, Targets};
use fewmul_ir::{GraphError, NodeId, Tensor, TensorView, reference};

use crate::{
    Error, Explanation, RunOptions, Session, choices, relative_error,
    run::{borrowed, flattened},
    stages::latest_path,
};

impl Session {
    /// Describes the plan that was last run or [prepared](Self::prepare).
    pub fn explain(&self) -> Explanation {
        let mut explanation = self.planner.describe();
        let (mut weights, mut outcomes) = (HashMap::new(), Vec::new());
        for cache in latest_path(&self.latest_stages()) {
            let Some(entry) = cache.latest() else {
                let names = cache.stage.graph.operations().flat_map(|(_, node)| node.names.clone());
                explanation.unplanned_nodes.extend(names);
                continue;
            };
            explanation.steps.extend(entry.plan.steps().cloned());
            explanation.tuned |= entry.is_tuned;
            outcomes.extend(entry.saved_choices.clone());
            for Segment { executable, .. } in entry.plan.segments.parts() {
                weights.extend(executable.weights());
                explanation.arena_bytes = explanation.arena_bytes.max(executable.arena_bytes());
            }
        }
        explanation.unplanned_nodes.dedup();
        explanation.weight_bytes = weights.values().sum();
        explanation.saved_choices =
            self.planner.saved.as_ref().map(|s| choices::summary(s, &outcomes));
        explanation
    }

    /// Measures what this session's threads can do at best, which takes a fraction of a second. Only
    /// the CPU has such figures.
    pub fn measure_peak(&self) -> Result<Option<Peak>, Error> {
        Ok(self.planner.device().measure_peak()?)
    }

    /// Runs the model, and tells `on_step` how long each step took, on a GPU or the accelerator by its own clock.
    ///
    /// Among the outputs, here and in [`Self::check`], a sequence's tensors stand in its place.
    pub fn profile(
        &self,
        inputs: &[(&str, TensorView)],
        mut on_step: impl FnMut(&StepReport, Duration),
    ) -> Result<Vec<Tensor>, Error> {
        self.run_with(&borrowed(inputs), RunOptions::default().on_step(&mut on_step)).map(flattened)
    }

    /// Runs the model, and tells `on_step` each step's [relative error](relative_error).
    ///
    /// The reference recomputes each step from the operands that the step really had. So fusion
    /// stays on, and an error shows at the step that makes it, and not at those after it.
    pub fn check(
        &self,
        inputs: &[(&str, TensorView)],
        mut on_step: impl FnMut(&StepReport, f64),
    ) -> Result<Vec<Tensor>, Error> {
        self.run_segments(inputs, |segment, inputs| {
            let mut checker = Checker::new(segment, inputs);
            let mut outcome = Ok(());
            let mut observer = |event: StepEvent| {
                let (nodes, report) = &segment.steps[event.index];
                if outcome.is_ok() {
                    outcome =
                        checker.error_of(nodes, (event.results)()).map(|e| on_step(report, e));
                }
            };
            let outputs = segment.executable.run(inputs, Some(&mut observer))?;
            outcome?;
            Ok(outputs)
        })
    }

    /// Runs the model, and leaves the running of each segment to `run_segment`.
    pub(crate) fn run_segments(
        &self,
        inputs: &[(&str, TensorView)],
        mut run_segment: impl FnMut(&Segment, &[TensorView]) -> Result<Vec<Tensor>, Failure>,
    ) -> Result<Vec<Tensor>, Error> {
        let run_segment = &mut |segment: &Segment, inputs: &[TensorView], _: Targets| {
            run_segment(segment, inputs)
        };
        self.run_values(&borrowed(inputs), &mut [], run_segment).map(flattened)
    }
}

/// Follows one segment, and keeps the results that later steps will need.
struct Checker<'a> {
    segment: &'a Segment,
    values: HashMap<NodeId, Tensor>,
    use_counts: Vec<usize>,
    uses_left: Vec<usize>,
}

impl<'a> Checker<'a> {
    fn new(segment: &'a Segment, inputs: &[TensorView]) -> Self {
        let values = segment.graph.inputs().zip(inputs.iter().map(|input| input.to_tensor()));
        let use_counts = segment.graph.use_counts();
        Self { segment, values: values.collect(), uses_left: use_counts.clone(), use_counts }
    }

    fn error_of(&mut self, nodes: &[NodeId], results: Vec<Tensor>) -> Result<f64, GraphError> {
        let graph = &self.segment.graph;
        let step = graph.extract(nodes, &self.use_counts);
        let operands: Vec<_> = step.inputs.iter().map(|id| self.values[id].view()).collect();
        let expected = reference::run(&step.graph, &operands)?;
        let pairs = results.iter().zip(&expected);
        let error = pairs.map(|(a, b)| relative_error(a.view(), b.view())).fold(0.0, f64::max);

        self.values.extend(step.outputs.into_iter().zip(results));
        for operand in nodes.iter().flat_map(|&id| &graph[id].inputs) {
            self.uses_left[operand.index()] -= 1;
            if self.uses_left[operand.index()] == 0 {
                self.values.remove(operand);
            }
        }
        Ok(error)
    }
}
