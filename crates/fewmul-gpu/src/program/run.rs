//! One run of a program: copies into the arena, the kernels, copies out of it, and one wait.
//!
//! The copies stay outside the graph, so one graph serves whatever memory each run is given. They also let
//! that memory have any alignment, and be an input and an output at once.
//!
//! A program's first run builds no graph and locks no pages, since many have only that run.

use std::{cell::RefCell, sync::atomic::Ordering::Relaxed};

use fewmul_compiler::{DeviceError, Failure, Observer, StepEvent, Targets};
use fewmul_ir::{DType, Fault, Tensor, TensorView, TensorViewMut, Type, interrupt};

use super::{Frame, Place, Program};
use crate::{
    Outcome, Region,
    device::Allocation,
    driver::{Address, Argument, Location, Role, Transfer},
    staging::Staging,
};

/// An input is staged in pieces, so that the GPU fetches one while the host writes the next.
const PIECE_BYTES: usize = 2 << 20;

/// Where a run finds an input.
#[derive(Clone, Copy)]
pub enum Source<'a> {
    /// In the host's memory.
    Host(TensorView<'a>),
    /// In the memory of the program's device, in row-major order.
    Device(&'a Region),
}

/// Where a run leaves an output.
enum Sink<'a, 'b> {
    New(Vec<f32>),
    Target(TensorViewMut<'b>),
    Device(&'a Region),
}

impl Sink<'_, '_> {
    fn host_bytes(&mut self) -> Option<&mut [u8]> {
        match self {
            Self::New(values) => Some(bytemuck::cast_slice_mut(values)),
            Self::Target(view) => view.values_mut::<f32>().ok().map(bytemuck::cast_slice_mut),
            Self::Device(_) => None,
        }
    }
}

impl Program {
    /// Whether a run can read and write `region` without the host.
    pub fn reaches(&self, region: &Region) -> bool {
        region.is_on(&self.device)
    }

    /// Runs the program. An output goes to its entry in `regions` or else in `targets`, either of which may
    /// end early, and an empty tensor is returned in its place.
    pub fn run_on(
        &self,
        inputs: &[Source],
        regions: &[Option<&Region>],
        targets: Targets,
        observer: Observer,
    ) -> Result<Vec<Tensor>, Failure> {
        self.device.take_late_failure()?;
        // A forked child ends here, before it touches locked pages that it has not inherited.
        let driver = self.device.driver()?;
        let mut sinks = self.sinks(regions, targets)?;
        let is_warm = observer.is_none() && self.has_run.load(Relaxed);
        let staged_bytes = if is_warm { self.staged_bytes(inputs, &mut sinks) } else { 0 };
        let shares_memory = regions.iter().any(Option::is_some)
            || inputs.iter().any(|input| matches!(input, Source::Device(_)));

        self.in_arena(|arena| {
            self.with_staging(staged_bytes, |staging| {
                let frame = Frame::of(arena);
                let queue = || {
                    if shares_memory {
                        driver.follow_default_stream()?;
                    }
                    self.copy_in(inputs, frame, staging)?;
                    self.launch(arena, is_warm, observer)?;
                    Ok::<_, Failure>(self.copy_out(&mut sinks, frame, staging)?)
                };
                // Even after a failure, no copy may be under way once the caller has its memory back.
                let (queued, waited) = (queue(), driver.wait());
                queued.and(waited.map_err(Failure::from))?;
                if let Some(staging) = staging {
                    unstage(staging, &mut sinks);
                }
                Ok(())
            })
        })?;
        self.has_run.store(true, Relaxed);
        let tensor = |(sink, (_, shape)): (Sink, &(Place, Vec<usize>))| match sink {
            Sink::New(values) => Ok(Tensor::new(&**shape, values)?),
            Sink::Target(_) | Sink::Device(_) => Ok(Tensor::vector::<f32>(Vec::new())),
        };
        sinks.into_iter().zip(&self.outputs).map(tensor).collect()
    }

    fn sinks<'a, 'b>(
        &self,
        regions: &[Option<&'a Region>],
        targets: Targets<'_, 'b>,
    ) -> Result<Vec<Sink<'a, 'b>>, Failure> {
        let sink = |(at, (_, shape)): (usize, &(Place, Vec<usize>))| {
            if let Some(&Some(region)) = regions.get(at) {
                return Ok(Sink::Device(region));
            }
            let ty = Type { dtype: DType::F32, shape: shape.clone() };
            match targets.get_mut(at).and_then(|own| own.take_if(|own| own.ty() == ty)) {
                Some(target) => Ok(Sink::Target(target)),
                None => bytemuck::try_zeroed_vec(ty.elements())
                    .map(Sink::New)
                    .map_err(|()| Failure::OutOfMemory(ty.bytes())),
            }
        };
        self.outputs.iter().enumerate().map(sink).collect()
    }

    /// The inputs have left the staging buffer before the outputs arrive, so both start at its beginning.
    fn staged_bytes(&self, inputs: &[Source], sinks: &mut [Sink]) -> usize {
        let on_host =
            inputs.iter().zip(&self.inputs).filter(|own| matches!(own.0, Source::Host(_)));
        let up: usize = on_host.map(|(_, place)| place.bytes()).sum();
        up.max(sinks.iter_mut().filter_map(Sink::host_bytes).map(|own| own.len()).sum())
    }

    /// Lends `work` a staging buffer of `bytes`, if it needs one and can have it. The arena's lock keeps
    /// the session to one such buffer.
    fn with_staging<T>(
        &self,
        bytes: usize,
        work: impl FnOnce(Option<&Staging>) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        if bytes == 0 || bytes > *self.staging_bytes {
            return work(None);
        }
        let allocate = |bytes| Ok(Staging::allocate(&self.device, bytes)?);
        self.staging.lend(bytes, allocate, |staging| work(staging.as_ref()))
    }

    fn copy_in(
        &self,
        inputs: &[Source],
        frame: Frame,
        staging: Option<&Staging>,
    ) -> Result<(), Failure> {
        let (driver, mut staged) = (self.device.driver()?, 0);
        for (place, input) in self.inputs.iter().zip(inputs) {
            let Argument { address, bytes, .. } = place.argument(frame, Role::Writes);
            let copy = |from, offset: usize, bytes| {
                driver.copy(&Transfer {
                    from,
                    to: Location::Own(address + offset as Address),
                    bytes,
                })
            };
            let values: &[u8] = match input {
                Source::Host(view) => bytemuck::cast_slice(view.values::<f32>()?),
                Source::Device(region) => {
                    copy(self.location_of(region, bytes)?, 0, bytes)?;
                    continue;
                }
            };
            let Some(staging) = staging else {
                copy(Location::of(values), 0, values.len())?;
                continue;
            };
            for (number, piece) in values.chunks(PIECE_BYTES).enumerate() {
                staging.write(staged, piece);
                let from = staging.location(staged..staged + piece.len());
                copy(from, number * PIECE_BYTES, piece.len())?;
                staged += piece.len();
            }
        }
        Ok(())
    }

    fn copy_out(&self, sinks: &mut [Sink], frame: Frame, staging: Option<&Staging>) -> Outcome<()> {
        let mut staged = 0;
        for ((place, _), sink) in self.outputs.iter().zip(sinks) {
            let Argument { address, bytes, .. } = place.argument(frame, Role::Reads);
            let to = match (sink, staging) {
                (Sink::Device(region), _) => self.location_of(region, bytes)?,
                (_, Some(staging)) => {
                    staged += bytes;
                    staging.location(staged - bytes..staged)
                }
                (sink, None) => {
                    let values = sink.host_bytes().filter(|own| own.len() == bytes);
                    Location::of_mut(values.expect("a sink has its output's type"))
                }
            };
            self.device.driver()?.copy(&Transfer { from: Location::Own(address), to, bytes })?;
        }
        Ok(())
    }

    fn location_of(&self, region: &Region, bytes: usize) -> Outcome<Location> {
        if !self.reaches(region) {
            return Err(DeviceError::Failed("a tensor lies on another device".to_owned()));
        }
        region.check_size(bytes).map(|()| region.location())
    }

    /// Starts the kernels. An observer needs them step by step, and so no graph.
    fn launch(
        &self,
        arena: &Allocation,
        is_warm: bool,
        mut observer: Observer,
    ) -> Result<(), Failure> {
        let (device, frame) = (&self.device, Frame::of(arena));
        let heed = || if interrupt::requested() { Err(Fault::Interrupted.into()) } else { Ok(()) };
        if is_warm && self.launch_graph(arena)? {
            return heed();
        }
        for (index, (calls, results)) in self.steps.iter().enumerate() {
            let mut launch = || calls.iter().try_for_each(|call| call.launch(device, frame));
            if let Some(observer) = &mut observer {
                let (elapsed, failure) = (device.driver()?.time(&mut launch)?, RefCell::new(None));
                let fetch =
                    |own| self.fetch(own, frame).map_err(|cause| failure.replace(Some(cause)));
                let results = &|| results.iter().flat_map(fetch).collect();
                observer(StepEvent { index, elapsed, results });
                failure.into_inner().map_or(Ok(()), Err)?;
            } else {
                launch()?;
            }
            heed()?;
        }
        Ok(())
    }
}

/// Takes the host's outputs from where [`Program::copy_out`] has sent them.
fn unstage(staging: &Staging, sinks: &mut [Sink]) {
    let mut staged = 0;
    for values in sinks.iter_mut().filter_map(Sink::host_bytes) {
        staging.read(staged, values);
        staged += values.len();
    }
}
