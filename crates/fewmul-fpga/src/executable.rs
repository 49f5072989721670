//! A segment's program, with the conversions between its words and tensors.

use std::{cell::OnceCell, collections::HashMap, ops::Range, sync::Arc, time::Duration};

use fewmul_compiler::{Executable, Failure, StepEvent};
use fewmul_ir::{
    Budget, DType, NodeId, Tensor, TensorView, TypedGraph,
    ops::{Operand, Operands},
    reference,
};

use crate::{
    Job, Runtime, Usage,
    compiler::{Linked, Network, Step, excess, macs},
    isa::{Engine, Instruction},
    simulator::timeline,
};

/// When an instruction is under way, by the simulator.
#[derive(Clone, Debug)]
pub struct Span {
    /// The engine that executes it.
    pub engine: Engine,
    /// The step that it is for.
    pub step: usize,
    /// From the program's start.
    pub cycles: Range<u64>,
}

/// The first value that is not the integer reference's.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Difference {
    /// The layer that makes it from the right operands.
    pub layer: String,
    /// The value's indices.
    pub index: Vec<usize>,
    /// What the accelerator has made.
    pub found: i64,
    /// What the reference has.
    pub expected: i64,
    /// The position and the text of the instruction that computes it. A view has none.
    pub instruction: Option<(usize, String)>,
}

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
    pub(crate) fn new(
        graph: &TypedGraph,
        network: Arc<Network>,
        steps: &[Step],
        runtime: Arc<Runtime>,
        budget: &mut Budget,
    ) -> Result<Self, Failure> {
        let linked = Linked::new(graph, &network, steps, false)?;
        let words = network.constant_words + linked.homes.words * network.architecture.cores();
        budget.spend(words * network.core.channels + linked.bytes.len())?;
        let constants = Arc::new(network.constants());
        Ok(Self {
            graph: graph.clone(),
            network,
            steps: steps.to_vec(),
            constants,
            linked,
            runtime,
        })
    }

    /// Its instructions.
    pub fn instructions(&self) -> &[Instruction] {
        &self.linked.instructions
    }

    /// The useful multiply-adds of a run.
    pub fn macs(&self) -> u64 {
        self.graph.operations().map(|(id, _)| macs(&self.graph, id)).sum()
    }

    /// The cycles of one image, if they all filled the array.
    pub fn full_cycles(&self) -> f64 {
        let core = self.network.core;
        self.macs() as f64 / (self.images() * core.pixels * core.channels.pow(2)) as f64
    }

    fn images(&self) -> usize {
        self.graph.shape(self.steps[0].nodes[0])[0]
    }

    /// Runs it, and adds what that took to `usage`.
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
        let pack = |image: usize| {
            let copies = |(id, all): &(NodeId, Vec<i8>)| {
                let size = all.len() / images;
                let bytes = network.pack(*id, &all[image * size..][..size]);
                linked.homes.of(*id).iter().map(move |home| (home * word, bytes.clone()))
            };
            values.iter().flat_map(copies).collect()
        };
        let bytes = |&id: &NodeId| {
            let start = linked.homes.of(id)[0];
            start * word..(start + network.layout(id).words()) * word
        };
        // Far more than a busy DDR, or the random delays of a test, can add.
        let most_cycles = 32 * linked.estimated_cycles + 4096 * linked.instructions.len();
        let job = Job {
            program: &linked.bytes,
            constants: &self.constants,
            images,
            inputs: &pack,
            outputs: &Vec::from_iter(wanted.iter().map(bytes)),
            most_cycles: most_cycles as u64,
        };
        let results = self.runtime.run(&job, usage)?;
        let tensor = |(at, &id): (usize, &NodeId)| {
            let ty = self.graph.ty(id);
            let values = results.iter().flat_map(|image| network.layout(id).unpack(&image[at]));
            Ok(match ty.dtype {
                DType::U8 => {
                    Tensor::new(&*ty.shape, values.map(|value| value as u8 ^ 0x80).collect())?
                }
                _ => Tensor::new(&*ty.shape, values.collect())?,
            })
        };
        wanted.iter().enumerate().map(tensor).collect()
    }

    /// Every node's result, from the same steps with a SAVE for each.
    fn trace(&self, inputs: &[TensorView]) -> Result<HashMap<NodeId, Tensor>, Failure> {
        let linked = Linked::new(&self.graph, &self.network, &self.steps, true)?;
        let all = Vec::from_iter(self.graph.operations().map(|(id, _)| id));
        let mut tensors = self.execute(&linked, inputs, &all, &mut Usage::default())?;
        Ok(all.into_iter().zip(tensors.drain(..)).collect())
    }

    /// Compares each layer with the integer reference. `outputs` are those of a run on `inputs`.
    pub fn first_difference(
        &self,
        inputs: &[TensorView],
        outputs: &[Tensor],
    ) -> Result<Option<Difference>, Failure> {
        let (graph, mut found) = (&self.graph, self.trace(inputs)?);
        // The outputs are those of the program itself, in case the saves hide a fault.
        found.extend(graph.outputs().iter().map(|output| output.node).zip(outputs.iter().cloned()));
        let mut values: HashMap<_, _> =
            graph.inputs().zip(inputs.iter().map(|x| x.to_tensor())).collect();
        for (id, node) in graph.operations() {
            let operand = |input: &NodeId| {
                let value = graph.constant(*input).or(values.get(input));
                Operand { ty: graph.ty(*input), value: value.map(Tensor::view) }
            };
            let operands = Vec::from_iter(node.inputs.iter().map(operand));
            let expected = reference::compute(node, Operands(&operands), graph.ty(id))?;
            let pairs = signed(found[&id].view())?.into_iter().zip(signed(expected.view())?);
            let is_made =
                |&(at, _): &(usize, _)| self.network.is_view(id) || self.maker(id, at).is_some();
            // Inside a step, a value that no later layer reads may never be computed.
            if let Some((at, pair)) = pairs.enumerate().filter(|(_, (a, b))| a != b).find(is_made) {
                return Ok(Some(self.difference(id, at, pair.into())));
            }
            values.insert(id, expected);
        }
        Ok(None)
    }

    /// The position of the last instruction that computes a value.
    fn maker(&self, id: NodeId, at: usize) -> Option<usize> {
        let position =
            self.network.layout(id).position(at % (self.graph.ty(id).elements() / self.images()));
        self.linked.maker(id, position)
    }

    fn difference(&self, id: NodeId, at: usize, values: [i8; 2]) -> Difference {
        let ty = self.graph.ty(id);
        let [found, expected] = values.map(|value| i64::from(i32::from(value) + excess(ty.dtype)));
        let index =
            |axis: usize| at / ty.shape[axis + 1..].iter().product::<usize>() % ty.shape[axis];
        Difference {
            layer: self.graph[id].label().to_owned(),
            index: (0..ty.shape.len()).map(index).collect(),
            found,
            expected,
            instruction: self
                .maker(id, at)
                .map(|at| (at, self.linked.instructions[at].to_string())),
        }
    }

    /// Its instructions in the simulator, for one image on a core that has the DDR to itself.
    pub fn timeline(&self) -> Vec<Span> {
        let Linked { instructions, origins, .. } = &self.linked;
        let span = |(instruction, cycles): (usize, Range<u64>)| {
            let engine = instructions[instruction].operation.engine()?;
            Some(Span { engine, step: origins[instruction - 1].step, cycles })
        };
        timeline(&self.network.architecture, instructions)
            .into_iter()
            .enumerate()
            .filter_map(span)
            .collect()
    }

    /// Its text. Each instruction has its position and the tensor that it works on as a comment.
    pub fn assembly(&self) -> String {
        let line = |(index, instruction): (usize, &Instruction)| {
            let origin = index.checked_sub(1).and_then(|at| self.linked.origins.get(at));
            let name = origin.map_or("", |origin| self.graph[origin.node].label());
            format!("{}\n", format!("{instruction} ; {index} {}", name.escape_debug()).trim_end())
        };
        self.linked.instructions.iter().enumerate().map(line).collect()
    }

    /// Each step's part of a run's `cycles`. Steps overlap, so each has the time from the end of the last.
    fn step_times(&self, cycles: u64) -> Vec<Duration> {
        let mut ends = vec![0; self.steps.len()];
        self.timeline()
            .iter()
            .for_each(|span| ends[span.step] = span.cycles.end.max(ends[span.step]));
        let all = ends.iter().copied().fold(1, u64::max);
        let seconds = cycles as f64 / self.network.architecture.clock_hertz();
        let time = |last: &mut u64, end: u64| {
            let own = end.saturating_sub(std::mem::replace(last, end.max(*last)));
            Some(Duration::from_secs_f64(seconds * own as f64 / all as f64))
        };
        ends.into_iter().scan(0, time).collect()
    }
}

impl Executable for Program {
    fn run(
        &self,
        inputs: &[TensorView],
        observer: Option<&mut dyn FnMut(StepEvent)>,
    ) -> Result<Vec<Tensor>, Failure> {
        let mut usage = Usage::default();
        let outputs = self.measure(inputs, &mut usage)?;
        let Some(observer) = observer else { return Ok(outputs) };
        let traced = OnceCell::new();
        for (index, (step, elapsed)) in
            self.steps.iter().zip(self.step_times(usage.cycles)).enumerate()
        {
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
        self.linked.homes.words * self.network.core.channels * self.network.architecture.cores()
    }

    fn weights(&self) -> HashMap<usize, usize> {
        HashMap::from([(Arc::as_ptr(&self.constants).addr(), self.constants.len())])
    }
}
