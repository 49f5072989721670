//! Runs a group of nodes that ONNX Runtime has fused into one.

use std::{collections::HashMap, sync::Arc};

use fewmul::{Error, RunOptions, Session};

use crate::{
    error::Result,
    ort::{Kernel, Node, Value, required},
    threads::Threads,
};

pub struct Group {
    /// Its outputs are the fused node's, in their order.
    session: Session,
    /// Where each of the session's inputs is among the fused node's.
    positions: Vec<usize>,
    threads: Arc<Threads>,
}

impl Group {
    pub fn new(session: Session, fused: Node, threads: Arc<Threads>) -> Result<Self> {
        let names = fused.inputs()?.into_iter().map(|input| required(input)?.name());
        let position_of: HashMap<_, _> =
            names.collect::<Result<Vec<_>>>()?.into_iter().zip(0..).collect();
        let positions =
            session.inputs().iter().map(|port| required(position_of.get(&port.name).copied()));
        let positions = positions.collect::<Result<_>>()?;
        Ok(Self { session, positions, threads })
    }

    /// Plans now, if ONNX Runtime knows the shapes of `inputs`, which are its values for the session's.
    pub fn prepare(&self, inputs: &[Value], is_whole_graph: bool) -> Result<()> {
        let shapes = inputs.iter().map(|input| Ok(input.tensor_type()?.and_then(|ty| ty.shape())));
        let Some(shapes) = shapes.collect::<Result<Option<Vec<_>>>>()? else { return Ok(()) };
        // A value of unknown rank looks like a scalar, and the shapes inside a graph may be a file's stale annotations.
        // If a fault is real, a run reports it.
        match self.session.prepare(&named(&self.session, shapes.iter().map(Vec::as_slice))) {
            Err(error @ Error::MemoryLimit { .. }) if is_whole_graph => Err(error.into()),
            _ => Ok(()),
        }
    }

    pub fn run(&self, mut kernel: Kernel) -> Result<()> {
        kernel.select_inputs(&self.positions)?;
        self.threads.run(kernel.context(), || self.compute(&mut kernel))
    }

    fn compute(&self, kernel: &mut Kernel) -> Result<()> {
        let session = &self.session;
        let types = session.output_types(&named(session, kernel.inputs()?))?;
        let (inputs, buffers) = kernel.split(&types)?;
        let mut options = RunOptions::default();
        for (port, buffer) in session.outputs().iter().zip(buffers) {
            if let Some(buffer) = buffer {
                options = options.output(&port.name, buffer);
            }
        }
        let outputs = session.run_with(&named(session, inputs), options)?;
        // Those that have gone to a buffer are absent.
        for (at, output) in outputs.into_iter().enumerate() {
            if let Ok(tensor) = output.into_tensor() {
                kernel.write(at, &tensor)?;
            }
        }
        Ok(())
    }
}

/// Gives each item the name of the session's input in its place.
fn named<T>(session: &Session, items: impl IntoIterator<Item = T>) -> Vec<(&str, T)> {
    session.inputs().iter().map(|port| port.name.as_str()).zip(items).collect()
}
