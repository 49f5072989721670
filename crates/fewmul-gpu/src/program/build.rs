//! Makes a program of a lowered segment: plans its memory, and only if that fits, compiles and uploads.

use std::{collections::HashMap, sync::Arc};

use fewmul_compiler::{
    Failure,
    lowering::{Buffer, Lifetime, LoweredStep, Storage, Value},
    view::{BufferId, View},
};
use fewmul_ir::{Budget, Fault, Tensor, Type, interrupt};

use super::{Call, Frame, Place, Program, Stored};
use crate::{
    Gpu, Outcome,
    algorithm::Recipe,
    context::{Binding, Resident},
    device::Module,
    driver::Role,
    kernel::Kernel,
    lower::Lowered,
    staging,
};

const ALIGNMENT: usize = 256;

struct Construction<'a> {
    gpu: &'a Gpu,
    lowered: &'a Lowered,
    lifetimes: Vec<Lifetime>,
    /// Where each buffer lies. A constant has no place until it is on the device.
    places: Vec<Option<Place>>,
    /// The loaded kernels, by their source.
    modules: HashMap<&'a str, Arc<Module>>,
}

impl Program {
    pub(crate) fn new(gpu: &Gpu, lowered: Lowered, budget: &mut Budget) -> Result<Self, Failure> {
        let (lowered, code) = (&lowered, &lowered.code);
        let lifetimes =
            code.lifetimes(|kernel| kernel.arguments.iter().map(|(id, _)| *id).collect());
        let placement = code.place(&lifetimes, ALIGNMENT);
        let resident = |tensor, recipe: Option<&Recipe>| {
            let mut copies = gpu.weights.copies(tensor).into_iter();
            copies.find(|own| own.layout.as_ref() == recipe).map(Place::Resident)
        };
        let place = |i: usize| {
            let Buffer { ref storage, bytes, .. } = code.buffers[i];
            match storage {
                Storage::Arena => {
                    Some(Place::Arena { buffer: BufferId(i), offset: placement.offsets[i], bytes })
                }
                &Storage::External(Binding::Lent(index)) => Some(Place::Lent { index, bytes }),
                Storage::External(Binding::Packed(tensor, recipe)) => {
                    resident(tensor, Some(recipe))
                }
                Storage::Constant(tensor) => resident(tensor, None),
            }
        };
        let places = (0..code.buffers.len()).map(place).collect();
        let mut parts = Construction { gpu, lowered, lifetimes, places, modules: HashMap::new() };

        let is_missing = |packer: &&Kernel| parts.places[packed_by(packer).0].is_none();
        let packers = Vec::from_iter(lowered.packers.iter().filter(is_missing));
        let staging_bytes = parts.check_memory(&packers, placement.size, budget)?;
        parts.load(code.kernels().chain(packers.iter().copied()))?;
        for i in parts.missing() {
            parts.places[i] = Some(parts.make_resident(BufferId(i))?);
        }
        for packer in packers {
            parts.pack(packer)?;
        }
        Ok(parts.finish(placement.size, staging_bytes))
    }
}

fn packed_by(packer: &Kernel) -> BufferId {
    packer.arguments[packer.arguments.len() - 1].0
}

fn bytes_of(tensor: &Tensor) -> &[u8] {
    let words =
        || bytemuck::cast_slice(tensor.values::<u32>().expect("a constant is floats or a table"));
    tensor.values::<f32>().map_or_else(|_| words(), bytemuck::cast_slice)
}

impl<'a> Construction<'a> {
    /// The constants that a run reads, and that are not on the device yet.
    fn missing(&self) -> Vec<usize> {
        let is_missing = |&i: &usize| self.lifetimes[i].is_some() && self.places[i].is_none();
        (0..self.places.len()).filter(is_missing).collect()
    }

    /// The session's other plans keep their weights, and they all share one arena. A constant is on the
    /// device as it is only while it is being packed. Returns the size that a staging buffer may have: runs
    /// can do without one, so it gets only what the plan leaves of the limit.
    fn check_memory(
        &self,
        packers: &[&Kernel],
        arena: usize,
        budget: &mut Budget,
    ) -> Result<usize, Failure> {
        let (gpu, buffers) = (self.gpu, &self.lowered.code.buffers);
        let (held, [claimed, allocated]) =
            (gpu.weights.blocks().values().sum::<usize>(), gpu.arena.lock().trim());
        let sources = |packer: &&Kernel| {
            let reads = packer.arguments.iter().filter(|(_, writes)| !writes);
            reads.map(|(id, _)| buffers[id.0].bytes).sum()
        };
        let packing = allocated + packers.iter().map(sources).max().unwrap_or(0);
        let added: usize = self.missing().into_iter().map(|i| buffers[i].bytes).sum();
        let needed = held + added + arena.max(claimed).max(packing);
        if gpu.is_limited {
            budget.allow(needed)?;
        }
        Budget::new(gpu.device.driver()?.free_bytes()? + held + allocated).allow(needed)?;
        let bytes = |views: &[View]| views.iter().map(|view| buffers[view.buffer.0].bytes).sum();
        let [inputs, outputs]: [usize; 2] =
            [bytes(&self.lowered.code.inputs), bytes(&self.lowered.code.outputs)];
        budget.spend(outputs)?;
        let (staged, [staged_by_others, _]) = (inputs.max(outputs), gpu.staging.trim());
        let total = staged.max(staged_by_others) + if gpu.is_limited { needed } else { 0 };
        Ok(if staged <= staging::MOST_BYTES && budget.allow(total).is_ok() { staged } else { 0 })
    }

    fn load(&mut self, kernels: impl Iterator<Item = &'a Kernel>) -> Result<(), Failure> {
        let by_source = HashMap::<_, _>::from_iter(kernels.map(|kernel| (&kernel.source, kernel)));
        let (device, distinct) = (&self.gpu.device, Vec::from_iter(by_source.into_values()));
        for (kernel, image) in distinct.iter().zip(device.compile(&distinct)?) {
            let module = device.load(&image, kernel.shared_bytes)?;
            self.modules.insert(&kernel.source, Arc::new(module));
        }
        Ok(())
    }

    /// Uploads a constant, or makes room for it packed. Other plans find that once it is filled.
    fn make_resident(&self, id: BufferId) -> Outcome<Place> {
        let (device, buffer) = (&self.gpu.device, &self.lowered.code.buffers[id.0]);
        let (source, layout) = match &buffer.storage {
            Storage::Constant(source) => (source, None),
            Storage::External(Binding::Packed(source, recipe)) => (source, Some(recipe.clone())),
            _ => unreachable!("the others have their places"),
        };
        let (memory, bytes) = (device.allocate(buffer.bytes)?, buffer.bytes);
        let resident = Arc::new(Resident { source: source.clone(), layout, memory, bytes });
        if resident.layout.is_none() {
            device.driver()?.upload(resident.memory.address, bytes_of(&resident.source))?;
            self.gpu.weights.insert(&resident);
        }
        Ok(Place::Resident(resident))
    }

    fn pack(&self, packer: &Kernel) -> Result<(), Failure> {
        let argument = |&(id, writes): &(BufferId, bool)| {
            let place = self.places[id.0].clone().map_or_else(|| self.make_resident(id), Ok)?;
            Ok((place, if writes { Role::Begins } else { Role::Reads }))
        };
        let arguments = packer.arguments.iter().map(argument).collect::<Outcome<_>>()?;
        let (device, call) = (&self.gpu.device, self.call(packer, arguments));
        // It has to be over before its source is freed.
        device.driver()?.time(&mut || call.launch(device, Frame::default()))?;
        if let Some(Place::Resident(packed)) = &self.places[packed_by(packer).0] {
            self.gpu.weights.insert(packed);
        }
        if interrupt::requested() { Err(Fault::Interrupted.into()) } else { Ok(()) }
    }

    fn call(&self, kernel: &Kernel, arguments: Vec<(Place, Role)>) -> Call {
        let Kernel { family, blocks, threads, shared_bytes, .. } = *kernel;
        let module = Arc::clone(&self.modules[&*kernel.source]);
        Call { family, module, blocks, threads, shared_bytes, arguments }
    }

    fn finish(self, arena_bytes: usize, staging_bytes: usize) -> Program {
        let (gpu, lowered) = (self.gpu, self.lowered);
        let place = |id: BufferId| self.places[id.0].clone().expect("a run uses it");
        let stored = |(value, ty): &(Value, Type)| {
            let view = &value.views()[0];
            let (place, dtype) = (place(view.buffer), lowered.code.buffer(view).dtype);
            Stored { place, dtype, value: value.clone(), shape: ty.shape.clone() }
        };
        let mut now = 0;
        let mut call = |kernel: &Kernel| {
            now += 1;
            let role = |id: BufferId, writes: bool| match self.lifetimes[id.0] {
                _ if !writes => Role::Reads,
                Some([first, _]) if first == now => Role::Begins,
                _ => Role::Writes,
            };
            let argument = |&(id, writes): &(BufferId, bool)| (place(id), role(id, writes));
            self.call(kernel, kernel.arguments.iter().map(argument).collect())
        };
        let step = |LoweredStep { kernels, results }: &LoweredStep<Kernel>| {
            (kernels.iter().map(&mut call).collect(), results.iter().map(stored).collect())
        };
        let output = |view: &View| (place(view.buffer), view.shape.clone());
        Program {
            graph: Default::default(),
            has_run: false.into(),
            device: Arc::clone(&gpu.device),
            arena: Arc::clone(&gpu.arena),
            arena_bytes: gpu.arena.lock().claim(arena_bytes),
            staging: Arc::clone(&gpu.staging),
            staging_bytes: gpu.staging.claim(staging_bytes),
            inputs: lowered.code.inputs.iter().map(|view| place(view.buffer)).collect(),
            outputs: lowered.code.outputs.iter().map(output).collect(),
            steps: lowered.code.steps.iter().map(step).collect(),
            demands: lowered.demands.clone(),
        }
    }
}
