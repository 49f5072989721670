//! Runs a lowered segment: its inputs go up, its kernels are launched, and its outputs come down.

mod build;
pub mod replay;

use std::{cell::RefCell, collections::HashMap, sync::Arc};

use fewmul_compiler::{Executable, Failure, Observer, StepEvent, lowering::Value, view::BufferId};
use fewmul_ir::{DType, Fault, Tensor, TensorView, f16, index, interrupt};

use crate::{
    Device, Outcome,
    context::{Resident, SharedArena},
    cost::Demand,
    device::Module,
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

impl Place {
    fn argument(&self, frame: Frame, role: Role) -> Argument {
        let (address, bytes) = match self {
            Self::Arena { buffer, offset, bytes } => {
                let moved = frame.moved.iter().find(|(own, _)| own == buffer);
                (moved.map_or(frame.arena + *offset as Address, |(_, address)| *address), *bytes)
            }
            Self::Resident(own) => (own.memory.address, own.bytes),
            Self::Lent { index, bytes } => (frame.lent[*index], *bytes),
        };
        Argument { address, bytes, role }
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
    fn launch(&self, device: &Device, frame: Frame) -> Outcome<()> {
        let Self { family, blocks, threads, shared_bytes, .. } = *self;
        let arguments = self.arguments.iter().map(|(place, role)| place.argument(frame, *role));
        let (arguments, handle, stream) =
            (&Vec::from_iter(arguments), self.module.handle, frame.stream);
        let launch = Launch { family, handle, blocks, threads, shared_bytes, arguments, stream };
        device.driver()?.launch(&launch)
    }
}

/// A tensor on the device.
struct Stored {
    place: Place,
    dtype: DType,
    value: Value,
    shape: Vec<usize>,
}

pub struct Program {
    device: Arc<Device>,
    arena: SharedArena,
    arena_bytes: Arc<usize>,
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
    fn in_arena<T>(&self, work: impl FnOnce(Address) -> Result<T, Failure>) -> Result<T, Failure> {
        let allocate = |bytes| Ok(self.device.allocate(bytes)?);
        self.arena.lock().lend(*self.arena_bytes, allocate, |memory| work(memory.address))
    }

    /// Whether lent buffers of these sizes suffice.
    pub fn fits_in(&self, sizes: &[usize]) -> bool {
        let mut places = self.calls().flat_map(|call| &call.arguments);
        places.all(
            |(place, _)| !matches!(place, Place::Lent { index, bytes } if *bytes > sizes[*index]),
        )
    }

    /// Starts a program that has no arena.
    pub fn launch_on(&self, lent: &[Address], stream: Option<Stream>) -> Outcome<()> {
        let frame = Frame { lent, stream, ..Frame::default() };
        self.calls().try_for_each(|call| call.launch(&self.device, frame))
    }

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
    fn run(&self, inputs: &[TensorView], mut observer: Observer) -> Result<Vec<Tensor>, Failure> {
        let device = &self.device;
        device.take_late_failure()?;
        self.in_arena(|arena| {
            let frame = Frame { arena, ..Frame::default() };
            self.upload_inputs(inputs, frame)?;
            for (index, (calls, results)) in self.steps.iter().enumerate() {
                let mut launch = || calls.iter().try_for_each(|call| call.launch(device, frame));
                if let Some(observer) = &mut observer {
                    let (elapsed, failure) =
                        (device.driver()?.time(&mut launch)?, RefCell::new(None));
                    let fetch =
                        |own| self.fetch(own, frame).map_err(|cause| failure.replace(Some(cause)));
                    let results = &|| results.iter().flat_map(fetch).collect();
                    observer(StepEvent { index, elapsed, results });
                    failure.into_inner().map_or(Ok(()), Err)?;
                } else {
                    launch()?;
                }
                if interrupt::requested() {
                    return Err(Fault::Interrupted.into());
                }
            }
            self.download_outputs(frame)
        })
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
