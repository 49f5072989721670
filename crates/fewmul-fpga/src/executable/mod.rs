//! A segment's program, with the conversions between its words and tensors.

mod difference;
mod listing;

use std::{cell::OnceCell, collections::HashMap, sync::Arc};

use fewmul_compiler::{Executable, Failure, Observer, StepEvent};
use fewmul_ir::{Budget, DType, NodeId, Tensor, TensorView, TypedGraph};

pub use self::{
    difference::Difference,
    listing::{Listing, Span},
};
use crate::{
    Job, Runtime, Usage,
    compiler::{Step, assignment::Home, link::Linked, network::Network},
    isa::Instruction,
};

/// The code of a segment on the accelerator.
pub struct Program {
    graph: TypedGraph,
    network: Arc<Network>,
    steps: Vec<Step>,
    constants: Arc<Vec<u8>>,
    linked: Linked,
    runtime: Arc<Runtime>,
}

/// The values of a tensor of 8-bit integers, made signed.
fn signed(tensor: TensorView) -> Result<Vec<i8>, Failure> {
    Ok(match tensor.dtype() {
        DType::U8 => tensor.values::<u8>()?.iter().map(|&value| (value ^ 0x80) as i8).collect(),
        _ => tensor.values::<i8>()?.to_vec(),
    })
}

impl Program {
    /// A run takes `most_images`, or fewer if the device cannot hold as many.
    pub(crate) fn new(
        graph: &TypedGraph,
        network: Arc<Network>,
        steps: &[Step],
        most_images: usize,
        runtime: Arc<Runtime>,
        budget: &mut Budget,
    ) -> Result<Self, Failure> {
        let linked =
            Linked::fitting(graph, &network, steps, most_images, runtime.memory_bytes(), false)?;
        budget.spend(
            network.constant_words * network.core.channels + linked.bytes_of_runs(&network),
        )?;
        let (graph, steps, constants) = (graph.clone(), steps.to_vec(), network.constants().into());
        Ok(Self { graph, network, steps, constants, linked, runtime })
    }

    /// The program's instructions, from `begin` to `end`.
    pub fn instructions(&self) -> &[Instruction] {
        &self.linked.instructions
    }

    fn images(&self) -> usize {
        self.graph.shape(self.steps[0].nodes[0])[0]
    }

    /// Runs the program, and adds what that took to `usage`.
    pub fn measure(
        &self,
        inputs: &[TensorView],
        usage: &mut Usage,
    ) -> Result<Vec<Tensor>, Failure> {
        let outputs = Vec::from_iter(self.graph.outputs().iter().map(|output| output.node));
        self.execute(&self.linked, inputs, &outputs, usage)
    }

    fn execute(
        &self,
        linked: &Linked,
        inputs: &[TensorView],
        wanted: &[NodeId],
        usage: &mut Usage,
    ) -> Result<Vec<Tensor>, Failure> {
        let (network, images, word) = (&*self.network, self.images(), self.network.core.channels);
        let data = self.graph.inputs().zip(inputs).filter(|(id, _)| network.has(*id));
        let values = data.map(|(id, &tensor)| Ok((id, signed(tensor)?)));
        let values: Vec<_> = values.collect::<Result<_, Failure>>()?;
        let image_bytes = linked.buffers.words * word;
        let pack = |run: usize| {
            let mut writes = Vec::new();
            for image in run * linked.images..images.min((run + 1) * linked.images) {
                let start = image % linked.images * image_bytes;
                for (id, all) in &values {
                    let size = all.len() / images;
                    let bytes = network.pack(*id, &all[image * size..][..size]);
                    for Home { words, address } in linked.buffers.homes(*id) {
                        let part = &bytes[words.start * word..words.end * word];
                        writes.push((start + address * word, part.to_vec()));
                    }
                }
            }
            writes
        };
        let of_image = |image: usize| {
            wanted.iter().map(move |&id| {
                let start = image * image_bytes + linked.buffers.address(id) * word;
                start..start + network.layout(id).words() * word
            })
        };
        // Far more than a busy DDR, or the random delays of a test, can add.
        let most_cycles = 32 * linked.estimated_cycles + 4096 * linked.instructions.len();
        let job = Job {
            program: &linked.bytes,
            constants: &self.constants,
            runs: images.div_ceil(linked.images),
            inputs: &pack,
            outputs: &Vec::from_iter((0..linked.images).flat_map(of_image)),
            most_cycles: most_cycles as u64,
        };
        let results = self.runtime.run(&job, usage)?;
        let tensor = |(at, &id): (usize, &NodeId)| {
            let ty = self.graph.ty(id);
            let values = results.iter().flat_map(|run| run.chunks(wanted.len())).take(images);
            let values = values.flat_map(|image| network.layout(id).unpack(&image[at]));
            let unsigned = |value: i8| value as u8 ^ 0x80;
            Ok(match ty.dtype {
                DType::U8 => Tensor::new(&*ty.shape, values.map(unsigned).collect())?,
                _ => Tensor::new(&*ty.shape, values.collect())?,
            })
        };
        wanted.iter().enumerate().map(tensor).collect()
    }

    /// Every node's result, from the same steps with a SAVE for each.
    fn trace(&self, inputs: &[TensorView]) -> Result<HashMap<NodeId, Tensor>, Failure> {
        let linked = Linked::fitting(
            &self.graph,
            &self.network,
            &self.steps,
            self.linked.images,
            self.runtime.memory_bytes(),
            true,
        )?;
        let all = Vec::from_iter(self.graph.operations().map(|(id, _)| id));
        let tensors = self.execute(&linked, inputs, &all, &mut Usage::default())?;
        Ok(all.into_iter().zip(tensors).collect())
    }
}

impl Executable for Program {
    fn run(&self, inputs: &[TensorView], observer: Observer) -> Result<Vec<Tensor>, Failure> {
        let mut usage = Usage::default();
        let outputs = self.measure(inputs, &mut usage)?;
        let Some(observer) = observer else { return Ok(outputs) };
        let traced = OnceCell::new();
        let times = self.step_times(usage.cycles);
        for (index, (step, elapsed)) in self.steps.iter().zip(times).enumerate() {
            let results = &|| match traced.get_or_init(|| self.trace(inputs)) {
                Ok(all) => step.results.iter().map(|id| all[id].clone()).collect(),
                Err(_) => Vec::new(),
            };
            observer(StepEvent { index, elapsed, results });
            if traced.get().is_some_and(Result::is_err) {
                break;
            }
        }
        traced.into_inner().transpose().map(|_| outputs)
    }

    fn arena_bytes(&self) -> usize {
        self.linked.activation_bytes(&self.network)
    }

    fn weights(&self) -> HashMap<usize, usize> {
        HashMap::from([(Arc::as_ptr(&self.constants).addr(), self.constants.len())])
    }
}
