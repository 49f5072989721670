//! A lowered segment with its code and its memory, ready to run.

mod build;
mod graph;
pub mod replay;
mod run;

use std::{
    collections::HashMap,
    sync::{Arc, atomic::AtomicBool},
};

use fewmul_compiler::{
    CacheLock, Executable, Failure, Observer, Targets, lowering::Value, view::BufferId,
};
use fewmul_ir::{DType, Tensor, TensorView, f16, index};

use self::graph::{ArenaGraph, Graph};
pub use self::run::Source;
use crate::{
    Device, Outcome,
    context::{Resident, SharedArena, SharedStaging},
    cost::Demand,
    device::{Allocation, Module},
    driver::{Address, Argument, Launch, Role, Stream},
    lower::decode,
};

/// Where a buffer lies.
#[derive(Clone)]
enum Place {
    Arena { buffer: BufferId, offset: usize, bytes: usize },
    Resident(Arc<Resident>),
    Lent { index: usize, bytes: usize },
}

/// The memory of one run, and the stream if that is the caller's.
#[derive(Clone, Copy, Default)]
struct Frame<'a> {
    arena: Address,
    /// Buffers that lie elsewhere than in their place in the arena.
    moved: &'a [(BufferId, Address)],
    lent: &'a [Address],
    stream: Option<Stream>,
}

impl Frame<'_> {
    fn of(arena: &Allocation) -> Self {
        Self { arena: arena.address, ..Self::default() }
    }
}

impl Place {
    fn bytes(&self) -> usize {
        match self {
            Self::Arena { bytes, .. } | Self::Lent { bytes, .. } => *bytes,
            Self::Resident(own) => own.bytes,
        }
    }

    fn argument(&self, frame: Frame, role: Role) -> Argument {
        let address = match self {
            Self::Arena { buffer, offset, .. } => {
                let moved = frame.moved.iter().find(|(own, _)| own == buffer);
                moved.map_or(frame.arena + *offset as Address, |(_, address)| *address)
            }
            Self::Resident(own) => own.memory.address,
            Self::Lent { index, .. } => frame.lent[*index],
        };
        Argument { address, bytes: self.bytes(), role }
    }
}

/// A kernel with its code and its memory.
struct Call {
    family: &'static str,
    module: Arc<Module>,
    blocks: usize,
    threads: usize,
    shared_bytes: usize,
    arguments: Vec<(Place, Role)>,
}

impl Call {
    fn arguments_in(&self, frame: Frame) -> Vec<Argument> {
        self.arguments.iter().map(|(place, role)| place.argument(frame, *role)).collect()
    }

    fn with<'a>(&self, arguments: &'a [Argument], stream: Option<Stream>) -> Launch<'a> {
        let Self { family, blocks, threads, shared_bytes, .. } = *self;
        let handle = self.module.handle;
        Launch { family, handle, blocks, threads, shared_bytes, arguments, stream }
    }

    fn launch(&self, device: &Device, frame: Frame) -> Outcome<()> {
        device.driver()?.launch(&self.with(&self.arguments_in(frame), frame.stream))
    }
}

/// A tensor on the device.
struct Stored {
    place: Place,
    dtype: DType,
    value: Value,
    shape: Vec<usize>,
}

/// The [`Executable`] of a GPU's segment.
pub struct Program {
    /// It comes first so that it is dropped before the kernels that it names.
    graph: CacheLock<Option<ArenaGraph>>,
    has_run: AtomicBool,
    device: Arc<Device>,
    arena: SharedArena,
    arena_bytes: Arc<usize>,
    staging: SharedStaging,
    /// The most that a run may stage.
    staging_bytes: Arc<usize>,
    inputs: Vec<Place>,
    /// Each fills its buffer, in fp32.
    outputs: Vec<(Place, Vec<usize>)>,
    steps: Vec<(Vec<Call>, Vec<Stored>)>,
    /// The demands of each step's launches, as the cost model saw them.
    demands: Vec<Vec<Demand>>,
}

impl Program {
    fn calls(&self) -> impl Iterator<Item = &Call> {
        self.steps.iter().flat_map(|(calls, _)| calls)
    }

    /// Gives `work` the session's arena to itself.
    fn in_arena<T>(
        &self,
        work: impl FnOnce(&Allocation) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let allocate = |bytes| Ok(self.device.allocate(bytes)?);
        self.arena.lock().lend(*self.arena_bytes, allocate, work)
    }

    /// Whether lent buffers of these sizes suffice.
    pub(crate) fn fits_in(&self, sizes: &[usize]) -> bool {
        let mut places = self.calls().flat_map(|call| &call.arguments);
        places.all(
            |(place, _)| !matches!(place, Place::Lent { index, bytes } if *bytes > sizes[*index]),
        )
    }

    /// Starts a program that has no arena.
    pub(crate) fn launch_on(&self, lent: &[Address], stream: Option<Stream>) -> Outcome<()> {
        let frame = Frame { lent, stream, ..Frame::default() };
        self.calls().try_for_each(|call| call.launch(&self.device, frame))
    }

    /// A program that has no arena, as a graph. The caller keeps both the program and `lent` while that runs.
    pub(crate) fn graph_on(&self, lent: &[Address]) -> Outcome<Graph> {
        Graph::new(&self.device, self.calls(), Frame { lent, ..Frame::default() })
    }

    fn download<T: bytemuck::Pod>(&self, place: &Place, frame: Frame) -> Result<Vec<T>, Failure> {
        let Argument { address, bytes, .. } = place.argument(frame, Role::Reads);
        let mut values = bytemuck::try_zeroed_vec(bytes / size_of::<T>())
            .map_err(|()| Failure::OutOfMemory(bytes))?;
        self.device.driver()?.download(address, bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }

    /// Downloads a tensor's whole buffer, and takes the tensor out of it.
    fn fetch(&self, stored: &Stored, frame: Frame) -> Result<Tensor, Failure> {
        let Stored { place, dtype, value, shape } = stored;
        let view = match value {
            Value::Strided(view) => view,
            Value::Bits(bits) => {
                return Ok(Tensor::new(&**shape, decode(bits, &self.download(place, frame)?))?);
            }
        };
        let widen = |bits| f16::from_bits(bits).to_f32();
        let whole: Vec<f32> = match dtype {
            DType::F16 => self.download(place, frame)?.into_iter().map(widen).collect(),
            _ => self.download(place, frame)?,
        };
        let value = |at: &[usize]| whole[view.position(at)];
        Ok(Tensor::new(&*view.shape, index::map_indices(&view.shape, value))?)
    }
}

impl Executable for Program {
    fn run(&self, inputs: &[TensorView], observer: Observer) -> Result<Vec<Tensor>, Failure> {
        self.run_into(inputs, &mut [], observer)
    }

    fn run_into(
        &self,
        inputs: &[TensorView],
        targets: Targets,
        observer: Observer,
    ) -> Result<Vec<Tensor>, Failure> {
        let inputs = Vec::from_iter(inputs.iter().copied().map(Source::Host));
        self.run_on(&inputs, &[], targets, observer)
    }

    fn arena_bytes(&self) -> usize {
        *self.arena_bytes
    }

    fn weights(&self) -> HashMap<usize, usize> {
        let arguments = self.calls().flat_map(|call| &call.arguments);
        let block = |(place, _): &(Place, Role)| match place {
            Place::Resident(own) => Some(own.block()),
            _ => None,
        };
        arguments.filter_map(block).collect()
    }
}
