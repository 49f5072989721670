//! The ways to run a session.

use std::{fmt, time::Duration};

use fewmul_compiler::{Observer, Segment, StepEvent, StepReport, Targets};
use fewmul_ir::{Port, Tensor, TensorView, TensorViewMut, Value};

use crate::{Error, Session, ports};

pub type StepListener<'a> = &'a mut dyn FnMut(&StepReport, Duration);

/// What one [run](Session::run_with) does besides computing its outputs.
#[derive(Default)]
pub struct RunOptions<'a> {
    pub(crate) buffers: Vec<(&'a str, TensorViewMut<'a>)>,
    pub(crate) on_step: Option<StepListener<'a>>,
}

impl<'a> RunOptions<'a> {
    /// Has the output `name` written to `buffer`, which must have its element type and shape. The run then
    /// returns [`Value::Absent`] in that output's place. After an error, the buffer may hold anything.
    pub fn output(mut self, name: &'a str, buffer: TensorViewMut<'a>) -> Self {
        self.buffers.push((name, buffer));
        self
    }

    /// Sets a function that is told of each step when it has run, and how long it took.
    pub fn on_step(self, listener: &'a mut dyn FnMut(&StepReport, Duration)) -> Self {
        Self { on_step: Some(listener), ..self }
    }
}

impl fmt::Debug for RunOptions<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("RunOptions").field("buffers", &self.buffers).finish_non_exhaustive()
    }
}

impl Session {
    /// Runs the model on a tensor for each input's name, and returns all its outputs. An output that is a
    /// sequence or is absent needs [`Self::run_with`].
    pub fn run(&self, inputs: &[(&str, TensorView)]) -> Result<Vec<Tensor>, Error> {
        let outputs = self.run_with(&borrowed(inputs), RunOptions::default())?;
        let tensor = |(value, port): (Value, &Port)| {
            value
                .into_tensor()
                .map_err(|_| output_error(&port.name, "is no tensor; use `run_with`"))
        };
        outputs.into_iter().zip(self.outputs()).map(tensor).collect()
    }

    /// Runs the model on a value of any kind for each input's name, and returns all its outputs. An optional
    /// input may be left out.
    pub fn run_with(
        &self,
        inputs: &[(&str, Value)],
        options: RunOptions,
    ) -> Result<Vec<Value<'static>>, Error> {
        let RunOptions { buffers, mut on_step } = options;
        let mut targets = self.targets(buffers)?;
        let bound = Vec::from_iter((0..targets.len()).filter(|&at| targets[at].is_some()));
        let run_segment = &mut |segment: &Segment, inputs: &[TensorView], targets: Targets| {
            observed(segment, &mut on_step, |observer| {
                segment.executable.run_into(inputs, targets, observer)
            })
        };
        let mut outputs = self.run_values(inputs, &mut targets, run_segment)?;
        for at in bound {
            // A buffer is still here if no kernel has taken it.
            if let Some(buffer) = &mut targets[at] {
                fill(&self.outputs()[at], buffer, &outputs[at])?;
            }
            outputs[at] = Value::Absent;
        }
        Ok(outputs)
    }

    /// Sorts the caller's memory into the outputs' order. With none, the list is empty.
    pub(crate) fn targets<'a, T>(
        &self,
        named: impl IntoIterator<Item = (&'a str, T)>,
    ) -> Result<Vec<Option<T>>, Error> {
        let (mut targets, find) = (Vec::new(), ports::finder(self.outputs()));
        for (name, target) in named {
            let at = find(name).ok_or_else(|| output_error(name, "is not in the model"))?;
            targets.resize_with(self.outputs().len(), || None);
            if targets[at].replace(target).is_some() {
                return Err(output_error(name, "has two buffers"));
            }
        }
        Ok(targets)
    }
}

/// Gives `run` an observer that tells `on_step` of the segment's steps, if there is one to tell.
pub fn observed<T>(
    segment: &Segment,
    on_step: &mut Option<StepListener>,
    run: impl FnOnce(Observer) -> T,
) -> T {
    let Some(on_step) = on_step else { return run(None) };
    run(Some(&mut |event: StepEvent| on_step(&segment.steps[event.index].1, event.elapsed)))
}

/// Copies the value of the output `port` to the caller's buffer.
pub fn fill(port: &Port, buffer: &mut TensorViewMut, value: &Value) -> Result<(), Error> {
    let copied = value.view().and_then(|view| buffer.copy_from(view));
    copied.map_err(|fault| output_error(&port.name, fault.to_string()))
}

pub fn output_error(name: &str, problem: impl Into<String>) -> Error {
    Error::Output { name: name.to_owned(), problem: problem.into() }
}

pub fn borrowed<'a>(inputs: &[(&'a str, TensorView<'a>)]) -> Vec<(&'a str, Value<'a>)> {
    inputs.iter().map(|&(name, view)| (name, view.into())).collect()
}

/// All the tensors among `values`, and in their sequences.
pub fn flattened(values: Vec<Value>) -> Vec<Tensor> {
    let tensors = |value| match value {
        Value::Sequence(items) => items.into_vec(),
        other => Vec::from_iter(other.into_tensor()),
    };
    values.into_iter().flat_map(tensors).collect()
}
