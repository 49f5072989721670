//! Times a segment's kernels alone, without copies and without the host's part in each launch.

use std::{any::Any, collections::HashSet, ops::Range, time::Duration};

use fewmul_compiler::{DeviceError, Executable, Failure, view::BufferId};
use fewmul_ir::{Fault, Tensor, TensorView, interrupt};

use super::{Call, Frame, Graph, Place, Program};
use crate::{Outcome, cost::Demand, driver::Role};

/// What to time.
#[derive(Clone, Debug)]
pub struct Replay {
    /// Some of the segment's steps.
    pub steps: Range<usize>,
    /// One graph holds this many runs of them.
    pub calls: usize,
    /// The graph is timed this many times.
    pub replays: usize,
}

/// The outcome of a [`Replay`].
pub struct Replayed {
    /// For each replay, the time of one of its calls.
    pub times: Vec<Duration>,
    /// The segment's outputs, from what the last replay left. So they show whether the timed work was right.
    pub outputs: Vec<Tensor>,
    /// What the cost model made of the timed steps.
    pub demands: Vec<Demand>,
}

impl Replay {
    /// Runs a GPU's segment on `inputs`, and repeats the chosen steps on the way.
    pub fn run(
        &self,
        segment: &dyn Executable,
        inputs: &[TensorView],
    ) -> Result<Replayed, Failure> {
        let Self { steps, calls, replays } = self.clone();
        let nothing = || DeviceError::Failed(format!("the GPU has nothing to time in {self:?}"));
        let has_work =
            |own: &&Program| own.steps.get(steps.clone()).is_some() && calls > 0 && replays > 0;
        let program = (segment as &dyn Any).downcast_ref().filter(has_work).ok_or_else(nothing)?;
        let device = &program.device;
        let calls_in =
            |steps: Range<usize>| program.steps[steps].iter().flat_map(|(calls, _)| calls);
        let launch = |steps, frame| calls_in(steps).try_for_each(|call| call.launch(device, frame));
        device.take_late_failure()?;

        // The arena reuses an operand's memory once it has been read, and the next call would compute on
        // whatever came after it. Winograd's guard would then recompute everything, at many times the cost.
        let own_memory = |(buffer, bytes)| Ok((buffer, device.allocate(bytes)?));
        let operands =
            operands_of(calls_in(steps.clone())).map(own_memory).collect::<Outcome<Vec<_>>>()?;
        let moved = &Vec::from_iter(operands.iter().map(|(buffer, own)| (*buffer, own.address)));

        program.in_arena(|arena| {
            let frame = Frame { moved, ..Frame::of(arena) };
            program.upload_inputs(inputs, frame)?;
            launch(0..steps.start, frame)?;
            let repeated = (0..calls).flat_map(|_| calls_in(steps.clone()));
            let times = Graph::new(device, repeated, frame)?.time(replays)?;
            if interrupt::requested() {
                return Err(Fault::Interrupted.into());
            }
            launch(steps.end..program.steps.len(), frame)?;
            Ok(Replayed {
                times: times.into_iter().map(|time| time.div_f64(calls as f64)).collect(),
                outputs: program.download_outputs(frame)?,
                demands: program.demands[steps.clone()].concat(),
            })
        })
    }
}

impl Program {
    fn upload_inputs(&self, inputs: &[TensorView], frame: Frame) -> Result<(), Failure> {
        for (place, input) in self.inputs.iter().zip(inputs) {
            let address = place.argument(frame, Role::Writes).address;
            self.device.driver()?.upload(address, bytemuck::cast_slice(input.values::<f32>()?))?;
        }
        Ok(())
    }

    fn download_outputs(&self, frame: Frame) -> Result<Vec<Tensor>, Failure> {
        let output = |(place, shape): &(Place, Vec<usize>)| {
            Ok(Tensor::new::<f32>(&**shape, self.download(place, frame)?)?)
        };
        self.outputs.iter().map(output).collect()
    }
}

/// The arena's buffers that hold something before these calls, with their sizes.
fn operands_of<'a>(
    calls: impl Iterator<Item = &'a Call>,
) -> impl Iterator<Item = (BufferId, usize)> {
    let mut seen = HashSet::new();
    calls.flat_map(|call| &call.arguments).filter_map(move |(place, role)| match *place {
        Place::Arena { buffer, bytes, .. } if seen.insert(buffer) && *role != Role::Begins => {
            Some((buffer, bytes))
        }
        _ => None,
    })
}
