//! Joins steps into a program: places their tensors, orders their tasks, and derives the tokens.

use std::sync::Arc;

use fewmul_compiler::DeviceError;
use fewmul_ir::{NodeId, TypedGraph};

use super::{
    Step, assignment::BufferAssignment, batch::images_in_run, emit, group::Group, network::Network,
    schedule::Schedule,
};
use crate::{
    isa::{ENGINES, Extents, Instruction, Operation, PAGE, encode},
    verify::{MOST_INSTRUCTIONS, verify},
};

/// A run takes no more images than keep its program this short, and its activations within their field.
const MOST_BATCHED_INSTRUCTIONS: usize = 1 << 20;
const MOST_ACTIVATION_WORDS: usize = (1 << 28) - 1;

/// What an instruction is there for.
pub struct Origin {
    pub step: usize,
    pub node: NodeId,
    pub makes: Option<emit::Made>,
}

pub struct Linked {
    pub instructions: Vec<Instruction>,
    /// One for each instruction but the first and the last, which are `begin` and `end`.
    pub origins: Vec<Origin>,
    pub bytes: Arc<Vec<u8>>,
    pub buffers: BufferAssignment,
    /// The images that one run works on.
    pub images: usize,
    pub estimated_cycles: usize,
}

impl Linked {
    /// The program for up to `most_images`, or for as many as a device with `memory_bytes` has room for. If
    /// `keeps_all`, every layer's result is in DDR afterwards.
    pub fn fitting(
        graph: &TypedGraph,
        network: &Network,
        steps: &[Step],
        most_images: usize,
        memory_bytes: usize,
        keeps_all: bool,
    ) -> Result<Self, DeviceError> {
        let (single, cores) =
            (Self::new(graph, network, steps, 1, keeps_all)?, network.architecture.cores());
        // The program and each region may leave most of a page empty.
        let fixed = network.constant_words * network.core.channels + (cores + 2) * PAGE;
        let most = most_images
            .min(memory_bytes.saturating_sub(fixed) / single.bytes_of_runs(network))
            .min(MOST_BATCHED_INSTRUCTIONS / single.instructions.len())
            .min(MOST_ACTIVATION_WORDS / single.buffers.words);
        match images_in_run(graph.shape(steps[0].nodes[0])[0], cores, most) {
            1 => Ok(single),
            images => Self::new(graph, network, steps, images, keeps_all),
        }
    }

    fn new(
        graph: &TypedGraph,
        network: &Network,
        steps: &[Step],
        images: usize,
        keeps_all: bool,
    ) -> Result<Self, DeviceError> {
        let buffers = BufferAssignment::new(graph, network, steps, keeps_all);
        let extents = Extents {
            constant_words: network.constant_words,
            activation_words: images * buffers.words,
        };
        let begin = Instruction::from(Operation::Begin(network.core, extents));
        if begin.check_fields().is_err() {
            let bytes = (network.constant_words + extents.activation_words) * network.core.channels;
            return Err(DeviceError::OutOfMemory { bytes: Some(bytes) });
        }
        let (mut emitter, mut step_of) = (emit::Emitter::default(), Vec::new());
        for (index, step) in steps.iter().enumerate() {
            let Some(tiling) = &step.candidate.choice else { continue };
            let group = Group::new(network, &step.nodes).expect("it was a candidate");
            emitter.step(&group, tiling, images, Some(&buffers), MOST_INSTRUCTIONS);
            step_of.resize(emitter.tasks.len(), index);
        }
        let tasks = emitter.tasks;
        if tasks.len() + 2 > MOST_INSTRUCTIONS {
            return Err(DeviceError::Failed(format!(
                "the model needs over {MOST_INSTRUCTIONS} instructions with buffers this small"
            )));
        }
        let schedule = Schedule::new(&tasks, &network.architecture, true);
        let mut instructions = vec![begin];
        instructions.extend(with_tokens(&tasks, &schedule));
        instructions.push(Operation::End.into());
        let faulty = |flaw| format!("the compiler has made a faulty program: {flaw}");
        verify(&instructions).map_err(faulty).map_err(DeviceError::Failed)?;
        let origin = |&index: &usize| {
            let emit::Task { node, makes, .. } = tasks[index].clone();
            Origin { step: step_of[index], node, makes }
        };
        Ok(Self {
            origins: schedule.order.iter().map(origin).collect(),
            bytes: Arc::new(encode(&instructions)),
            instructions,
            buffers,
            images,
            estimated_cycles: schedule.cycles,
        })
    }

    /// The size of every core's activations.
    pub fn activation_bytes(&self, network: &Network) -> usize {
        self.images * self.buffers.words * network.core.channels * network.architecture.cores()
    }

    /// What it needs in DDR besides the constants.
    pub fn bytes_of_runs(&self, network: &Network) -> usize {
        self.activation_bytes(network) + self.bytes.len()
    }

    /// The position of the last instruction that computes a node's pixel in a plane, for an image of the batch.
    pub fn maker(&self, node: NodeId, image: usize, position: [usize; 3]) -> Option<usize> {
        let makes = |own: &Origin| {
            own.node == node
                && own
                    .makes
                    .as_ref()
                    .is_some_and(|made| made.contains(image % self.images, position))
        };
        self.origins.iter().rposition(makes).map(|at| at + 1)
    }
}

/// The tasks in their order, with a token for each hazard that no other tokens imply.
fn with_tokens(tasks: &[emit::Task], schedule: &Schedule) -> Vec<Instruction> {
    let mut positions = vec![0; tasks.len()];
    let mut program: Vec<Instruction> = Vec::new();
    // For each instruction and each engine, the position before which all of that engine's are complete.
    let mut clocks: Vec<[usize; ENGINES]> = Vec::new();
    let mut latest = [[0; ENGINES]; ENGINES];
    for (position, &index) in schedule.order.iter().enumerate() {
        let engine = tasks[index].engine();
        let mut instruction = Instruction::from(tasks[index].operation);
        let clock = &mut latest[engine];
        clock[engine] = position + 1;
        let place = |&other: &usize| (positions[other], tasks[other].engine());
        let mut earlier = Vec::from_iter(schedule.earlier[index].iter().map(place));
        earlier.sort_unstable();
        for (other, from) in earlier.into_iter().rev() {
            if clock[from] <= other {
                program[other].signal.insert(engine);
                instruction.wait.insert(from);
                *clock = std::array::from_fn(|i| clock[i].max(clocks[other][i]));
            }
        }
        positions[index] = position;
        clocks.push(*clock);
        program.push(instruction);
    }
    program
}
