//! Runs whose inputs and outputs may lie in a GPU's memory.
//!
//! A segment on that GPU reads and writes such tensors without the host. Whatever else reads one gets a
//! copy on the host, and an output that no such segment has written is uploaded at the end.

use std::{any::Any, slice};

use fewmul_compiler::{Carried, Failure, Segment, Sequence, Stage, Targets};
use fewmul_gpu::{Program, Source};
use fewmul_ir::{Budget, Kind, Port, Tensor, TensorView, TensorViewMut, Type, Value};

use super::tensor::{DeviceTensor, GpuMemory};
use crate::{
    Error, RunOptions, Session,
    cache::PlanCache,
    ports,
    run::{StepListener, fill, observed, output_error},
    runner::Runner,
};

/// An input or an output, and where it lies.
#[derive(Clone)]
pub enum Located<'a> {
    /// In the host's memory.
    Host(Value<'a>),
    /// In a GPU's.
    Device(DeviceTensor),
}

impl<'a> Located<'a> {
    fn on_host(self) -> Result<Value<'a>, Failure> {
        match self {
            Self::Host(value) => Ok(value),
            Self::Device(tensor) => tensor.to_host().map(Value::from),
        }
    }

    fn ty(&self) -> Result<Type, Failure> {
        match self {
            Self::Host(value) => Ok(value.view()?.into()),
            Self::Device(tensor) => Ok(tensor.ty.clone()),
        }
    }
}

impl From<Tensor> for Located<'_> {
    fn from(tensor: Tensor) -> Self {
        Self::Host(tensor.into())
    }
}

impl Carried for Located<'_> {
    const ABSENT: Self = Self::Host(Value::Absent);

    fn bytes(&self) -> usize {
        if let Self::Host(value) = self { value.bytes() } else { 0 }
    }
}

/// Where on a GPU an output is to go.
pub enum Placement {
    /// Into this tensor, which must have its element type and shape.
    Into(DeviceTensor),
    /// Into a new tensor, unless the one from an earlier run still suits. An output that is no tensor stays
    /// on the host.
    On(GpuMemory, Option<DeviceTensor>),
}

impl Placement {
    fn existing(&self) -> Option<&DeviceTensor> {
        match self {
            Self::Into(tensor) => Some(tensor),
            Self::On(_, earlier) => earlier.as_ref(),
        }
    }

    /// The tensor for a result of type `ty`, or `None` if the caller's has another. A list of one holds a
    /// scalar too.
    fn tensor_for(&mut self, ty: &Type) -> Result<Option<DeviceTensor>, Failure> {
        match self {
            Self::Into(own) => {
                let holds_scalar =
                    own.dtype() == ty.dtype && own.shape() == [1] && ty.shape.is_empty();
                Ok((own.ty == *ty || holds_scalar).then(|| own.clone()))
            }
            Self::On(memory, earlier) => {
                if earlier.as_ref().is_none_or(|own| own.ty != *ty) {
                    *earlier = Some(memory.allocate_for(ty.clone())?);
                }
                Ok(earlier.clone())
            }
        }
    }
}

/// The caller's wish for one output.
enum Target<'a> {
    Host(TensorViewMut<'a>),
    Device(Placement),
}

impl Target<'_> {
    fn on_device(&self) -> Option<&DeviceTensor> {
        if let Self::Device(placement) = self { placement.existing() } else { None }
    }
}

impl Session {
    /// As [`Self::run_with`], but inputs may lie on any GPU, and the outputs that have `placements` end up on
    /// one. The run starts after the work that the GPU's default stream has, and is over when it returns.
    #[doc(hidden)]
    pub fn run_located<'a>(
        &self,
        inputs: &[(&str, Located)],
        placements: Vec<(&'a str, Placement)>,
        options: RunOptions<'a>,
    ) -> Result<Vec<Located<'static>>, Error> {
        if placements.is_empty()
            && let Some(inputs) = all_on_host(inputs)
        {
            return Ok(self.run_with(&inputs, options)?.into_iter().map(Located::Host).collect());
        }
        check_placements(&placements)?;
        let RunOptions { buffers, on_step } = options;
        let on_host = buffers.into_iter().map(|(name, own)| (name, Target::Host(own)));
        let on_device = placements.into_iter().map(|(name, own)| (name, Target::Device(own)));
        let mut targets = self.targets(on_host.chain(on_device))?;
        targets.resize_with(self.outputs().len(), || None);
        for (port, target) in self.outputs().iter().zip(&mut targets) {
            // A graph computes maps as a tensor, which must not reach the caller as one.
            if port.kind != Kind::Tensor
                && let Some(Target::Device(Placement::Into(_))) =
                    target.take_if(|own| matches!(own, Target::Device(_)))
            {
                return Err(output_error(&port.name, "is no tensor"));
            }
        }
        let is_bound = Vec::from_iter(targets.iter().map(Option::is_some));

        let (weights, inputs): (Vec<_>, Vec<_>) = inputs
            .iter()
            .map(|(name, own)| (*name, own))
            .partition(|(name, _)| self.is_weight(name));
        let given = self.inputs().iter().zip(ports::by_port(self.inputs(), &inputs)?);
        let mut ordered =
            given.map(|(port, own)| checked(port, own)).collect::<Result<Vec<_>, _>>()?;
        let weights = weights.into_iter().map(|(name, own)| Ok((name, own.clone().on_host()?)));
        let weights = weights.collect::<Result<Vec<_>, Failure>>()?;
        let (stages, weights) =
            self.stages_for(&Vec::from_iter(weights.iter().map(|(name, own)| (*name, own))))?;
        ordered.extend(weights.into_iter().map(Located::Host));

        let mut run = Run { session: self, on_step };
        keep_apart(&stages, &mut ordered, &targets)?;
        let results = stages.run(ordered, &mut targets, |stage, inputs, targets, held| {
            let mut budget = self.planner.budget;
            budget.spend(held).map_err(Failure::Plan)?;
            run.stage(stage, inputs, targets, budget)
        })?;
        let outputs = self.outputs().iter().zip(results).zip(targets).zip(is_bound);
        let output = |(((port, result), target), is_bound)| match (target, result) {
            // A segment has taken the target, and written it.
            (None, Located::Device(tensor)) if is_bound => Ok(Located::Device(tensor)),
            (None, _) if is_bound => Ok(Located::ABSENT),
            (target, result) => deliver(port, result, target),
        };
        outputs.map(output).collect()
    }
}

fn all_on_host<'a>(inputs: &[(&'a str, Located<'a>)]) -> Option<Vec<(&'a str, Value<'a>)>> {
    let value = |(name, input): &(&'a str, Located<'a>)| match input {
        Located::Host(value) => Some((*name, value.clone())),
        Located::Device(_) => None,
    };
    inputs.iter().map(value).collect()
}

fn check_placements(placements: &[(&str, Placement)]) -> Result<(), Error> {
    let tensors = || placements.iter().filter_map(|(name, own)| Some((*name, own.existing()?)));
    for (at, (name, tensor)) in tensors().enumerate() {
        if !tensor.is_writable() {
            return Err(output_error(
                name,
                "is bound to memory that is read-only or not contiguous",
            ));
        }
        if let Some((other, _)) =
            tensors().take(at).find(|(_, own)| own.region.overlaps(&tensor.region))
        {
            return Err(output_error(name, format!("is bound to the same memory as '{other}'")));
        }
    }
    Ok(())
}

/// What is given for `port`, once it is known to suit. Only a dense, plain tensor stays on its GPU.
fn checked<'a>(port: &Port, given: Option<&Located<'a>>) -> Result<Located<'a>, Error> {
    if let Some(Located::Device(tensor)) = given.filter(|_| port.is_tensor()) {
        ports::check(port, &tensor.ty)?;
        if tensor.is_dense() {
            return Ok(Located::Device(tensor.clone()));
        }
    }
    let value = given.cloned().map(Located::on_host).transpose()?;
    let named = value.as_ref().map(|value| (port.name.as_str(), value));
    Ok(Located::Host(ports::in_order(slice::from_ref(port), named.as_slice())?.remove(0)))
}

/// Replaces each input that shares memory with a target by a copy. A lone part needs none: a segment has
/// read all its inputs before it writes a target, and a plan's segments are kept apart in their turn.
fn keep_apart<P>(
    parts: &Sequence<P>,
    inputs: &mut [Located],
    targets: &[Option<Target>],
) -> Result<(), Failure> {
    let written = || targets.iter().flatten().filter_map(Target::on_device);
    for input in inputs.iter_mut().filter(|_| !parts.is_one_part()) {
        if let Located::Device(tensor) = input
            && written().any(|own| own.region.overlaps(&tensor.region))
        {
            *tensor = tensor.to_new()?;
        }
    }
    Ok(())
}

/// Takes a result that no segment has written to its target, or to the host if it has none.
fn deliver(
    port: &Port,
    result: Located,
    target: Option<Target>,
) -> Result<Located<'static>, Error> {
    let mut placement = match target {
        Some(Target::Device(placement)) => placement,
        Some(Target::Host(mut buffer)) => {
            return fill(port, &mut buffer, &ports::output(port, result.on_host()?)?)
                .map(|()| Located::ABSENT);
        }
        None => return Ok(Located::Host(ports::output(port, result.on_host()?)?)),
    };
    let result = match result {
        Located::Host(value) => Located::Host(ports::output(port, value)?),
        Located::Device(tensor) => Located::Device(tensor),
    };
    let Ok(ty) = result.ty() else {
        let is_fixed = matches!(placement, Placement::Into(_));
        return if is_fixed { Err(output_error(&port.name, "is absent")) } else { Ok(result) };
    };
    let Some(tensor) = placement.tensor_for(&ty)? else {
        let buffer = &placement.existing().expect("only the caller's tensor can be unsuitable").ty;
        return Err(output_error(&port.name, format!("is {ty}, but its buffer is {buffer}")));
    };
    match &result {
        Located::Host(value) => tensor.upload(value.view()?)?,
        Located::Device(source) => tensor.copy_from(source)?,
    }
    Ok(Located::Device(tensor))
}

type Outputs<'a> = Result<Vec<Located<'a>>, Failure>;

/// One run of a model.
struct Run<'a, 'b> {
    session: &'a Session,
    on_step: Option<StepListener<'b>>,
}

impl Run<'_, '_> {
    fn stage<'v>(
        &mut self,
        stage: &Stage<PlanCache>,
        mut inputs: Vec<Located<'v>>,
        targets: &mut [Option<Target>],
        budget: Budget,
    ) -> Outputs<'v> {
        let planner = &self.session.planner;
        let types = inputs.iter().map(Located::ty).collect::<Result<Vec<_>, _>>();
        if let (Stage::Static(cache), Ok(types)) = (stage, types) {
            let entry = |((ty, input), &decides): ((Type, &Located), &bool)| {
                let value = || Ok::<_, Failure>(input.clone().on_host()?.into_tensor()?);
                Ok((ty, decides.then(value).transpose()?))
            };
            let key = types.into_iter().zip(&inputs).zip(&cache.stage.deciding).map(entry);
            let entry = cache.plan_for_key(key.collect::<Result<_, Failure>>()?, planner)?;
            keep_apart(&entry.plan.segments, &mut inputs, targets)?;
            let run =
                |segment: &_, inputs, targets: &mut _, _| self.segment(segment, inputs, targets);
            return entry.plan.segments.run(inputs, targets, run);
        }
        let inputs = inputs.into_iter().map(Located::on_host).collect::<Result<_, _>>()?;
        let run_segment = &mut |segment: &Segment, inputs: &[TensorView], targets: Targets| {
            observed(segment, &mut self.on_step, |observer| {
                segment.executable.run_into(inputs, targets, observer)
            })
        };
        let results = Runner { planner, budget, run_segment }.run_stage(stage, inputs, &mut [])?;
        Ok(results.into_iter().map(Located::Host).collect())
    }

    fn segment<'v>(
        &mut self,
        segment: &Segment,
        inputs: Vec<Located<'v>>,
        targets: &mut [Option<Target>],
    ) -> Outputs<'v> {
        let program = (&*segment.executable as &dyn Any).downcast_ref::<Program>();
        let reaches =
            |own: &DeviceTensor| program.is_some_and(|program| program.reaches(&own.region));
        let within_reach = |input| match input {
            Located::Device(tensor) if reaches(&tensor) => Ok(Located::Device(tensor)),
            other => other.on_host().map(Located::Host),
        };
        let inputs = inputs.into_iter().map(within_reach).collect::<Result<Vec<_>, _>>()?;

        let (mut buffers, mut tensors) = (Vec::new(), Vec::new());
        for (target, output) in targets.iter_mut().zip(segment.graph.outputs()) {
            let tensor = match target {
                Some(Target::Device(placement)) if program.is_some() => {
                    placement.tensor_for(segment.graph.ty(output.node))?.filter(reaches)
                }
                _ => None,
            };
            buffers.push(
                match target.take_if(|own| tensor.is_some() || matches!(own, Target::Host(_))) {
                    Some(Target::Host(buffer)) => Some(buffer),
                    _ => None,
                },
            );
            tensors.push(tensor);
        }

        let results = observed(segment, &mut self.on_step, |observer| match program {
            Some(program) => {
                let sources = inputs.iter().map(source).collect::<Result<Vec<_>, _>>()?;
                let regions =
                    Vec::from_iter(tensors.iter().map(|own| own.as_ref().map(|own| &own.region)));
                program.run_on(&sources, &regions, &mut buffers, observer)
            }
            None => {
                let values =
                    inputs.iter().cloned().map(Located::on_host).collect::<Result<Vec<_>, _>>()?;
                let views = values.iter().map(Value::view).collect::<Result<Vec<_>, _>>()?;
                segment.executable.run_into(&views, &mut buffers, observer)
            }
        })?;
        for (target, unwritten) in targets.iter_mut().zip(buffers) {
            *target = unwritten.map(Target::Host).or(target.take());
        }
        let mut tensors = tensors.into_iter();
        let located =
            |result: Tensor| tensors.next().flatten().map_or(result.into(), Located::Device);
        Ok(results.into_iter().map(located).collect())
    }
}

fn source<'a>(input: &'a Located) -> Result<Source<'a>, Failure> {
    Ok(match input {
        Located::Host(value) => Source::Host(value.view()?),
        Located::Device(tensor) => Source::Device(&tensor.region),
    })
}
