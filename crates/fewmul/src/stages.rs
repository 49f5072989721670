//! Runs a graph's stages, and plans each as its inputs become known.

use std::{
    cell::Cell,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use fewmul_compiler::{Decision, DeviceError, Failure, Goal, Grouping, Plan, Sequence, Stage};
use fewmul_cpu::Cpu;
use fewmul_fpga::Fpga;
use fewmul_gpu::{Emulator, Gpu};
use fewmul_ir::{Budget, DType, Fault, Graph, Tensor, TensorView, TypedGraph};

use crate::{
    Algorithm, Device, Error, Fusion, Options, cache::PlanCache, choices::Saved, device::open_gpu,
    environment::vector_level, fpga,
};

pub type Stages = Sequence<Stage<PlanCache>>;

/// What to do with a plan and its inputs.
pub type RunPlan<'a> = dyn FnMut(&Plan, &[TensorView]) -> Result<Vec<Tensor>, Failure> + 'a;

/// Everything that decides how graphs are compiled.
pub struct Planner {
    /// Without it, everything runs on the reference interpreter, as the file has it.
    pub cpu: Option<Cpu>,
    /// With it, the CPU runs only what this declines.
    pub gpu: Option<Gpu>,
    /// What stands in for that GPU, if anything does.
    pub emulator: Option<Arc<Emulator>>,
    /// As the GPU.
    pub fpga: Option<Fpga>,
    pub options: Options,
    pub budget: Budget,
    /// Unless the model came from an ONNX file.
    pub saved: Option<Saved>,
}

/// The stages of a session's own graph, with the numbers by which a compiled file knows them.
pub fn numbered(graph: Graph) -> Stages {
    let next = Cell::new(0);
    let cache = |stage| PlanCache::new(stage, Some(next.replace(next.get() + 1)));
    fewmul_compiler::stages(&graph.with_distinct_results(), &cache)
}

/// The stages of a graph that no saved choices are for.
pub fn unnumbered(graph: Graph) -> Stages {
    fewmul_compiler::stages(&graph.with_distinct_results(), &|stage| PlanCache::new(stage, None))
}

impl Planner {
    /// Opens the options' device.
    pub fn new(options: &Options) -> Result<Self, Error> {
        let (device, emulator) = open_gpu(options)?.unzip();
        let (format, is_limited) = (options.precision.format(), options.memory_limit.is_some());
        let gpu = device.map(|device| Gpu::new(device, format, is_limited)).transpose()?;
        match options.device {
            Device::Cpu => options.check_for_cpu()?,
            Device::Reference => {}
            own if own.is_fpga() => options.check_for_cpu()?,
            _ => options.check_for_gpu()?,
        }
        let threads = options.thread_count()?;
        let cpu = match options.device {
            Device::Reference => None,
            _ => Some(Cpu::new(vector_level()?.checked(), threads)),
        };
        let (emulator, budget) = (emulator.flatten(), options.budget());
        let fpga = fpga::open(options)?;
        Ok(Self { cpu, gpu, emulator, fpga, options: options.clone(), budget, saved: None })
    }

    /// All that choices depend on, unless the device makes none.
    pub fn hardware(&self) -> Option<String> {
        let accelerator = || self.fpga.as_ref().map(|own| own.architecture().to_string());
        self.gpu
            .as_ref()
            .map(Gpu::hardware)
            .or_else(accelerator)
            .or_else(|| self.cpu.as_ref().map(Cpu::hardware))
    }

    /// A plan that has met a limit other than the budget's has met that of the GPU.
    pub fn name_the_limit(&self, failure: Failure) -> Failure {
        match failure {
            Failure::Plan(Fault::Memory { needed, limit }) if limit != self.budget.limit() => {
                DeviceError::OutOfMemory { bytes: Some(needed) }.into()
            }
            failure => failure,
        }
    }

    /// The graph that the device is to run.
    pub fn rewrite(&self, graph: &Graph) -> Result<Graph, Failure> {
        match self.cpu {
            Some(_) => Ok(fewmul_compiler::rewrite(graph, &mut { self.budget })?),
            None => Ok(graph.clone()),
        }
    }

    /// Whether candidates are to be timed. Greedy fusion and the reference look at no costs, the
    /// emulator's times say nothing about a GPU, and the accelerator's costs are counted.
    pub fn tunes(&self) -> bool {
        self.options.tunes
            && self.cpu.is_some()
            && self.emulator.is_none()
            && self.fpga.is_none()
            && self.options.fusion != Some(Fusion::Greedy)
    }

    pub fn build(
        &self,
        graph: &TypedGraph,
        may_tune: bool,
        earlier: &[Vec<Decision>],
    ) -> Result<Plan, Failure> {
        let Some(cpu) = &self.cpu else { return Plan::reference(graph, self.budget) };
        let Options { algorithm, fusion, ref listener, .. } = self.options;
        let report = |progress| listener.iter().for_each(|listener| listener.0(progress));
        let goal = Goal {
            preferred: algorithm.filter(|&name| name != Algorithm::Auto).map(Algorithm::name),
            grouping: match fusion.unwrap_or_default() {
                Fusion::Search => Grouping::Cheapest,
                Fusion::Greedy => Grouping::Greedy,
                Fusion::None => Grouping::Separate,
            },
            tuning: (self.tunes() && may_tune).then_some(&report),
            earlier,
            is_frugal: false,
        };
        match (&self.gpu, &self.fpga) {
            (Some(gpu), _) => Plan::build_on(&[gpu, cpu], graph, &goal, self.budget),
            (_, Some(fpga)) => fpga.plan(graph, &[cpu], &goal, self.budget),
            _ => Plan::build(cpu, graph, &goal, self.budget),
        }
    }

    pub fn run(
        &self,
        stages: &Stages,
        inputs: &[TensorView],
        run_plan: &mut RunPlan,
    ) -> Result<Vec<Tensor>, Failure> {
        stages.run(inputs, |stage, inputs| match stage {
            Stage::Static(cache) => run_plan(&cache.plan_for(inputs, self)?.plan, inputs),
            Stage::Branch { node, branches: arms, outputs, latest } => {
                let arm = match inputs[0].values::<bool>() {
                    Ok(&[condition]) => usize::from(!condition),
                    _ => {
                        let problem = format!(
                            "the condition must be one {}, not {:?}",
                            DType::Bool,
                            inputs[0]
                        );
                        return Err(node.error(Fault::Shape(problem)).into());
                    }
                };
                latest.store(arm, Relaxed);
                let results = self.run(&arms[arm], &inputs[1..], run_plan)?;
                Ok(outputs.iter().map(|&i| results[i].clone()).collect())
            }
        })
    }
}

/// The static stages in order. Of a branch, only the arm that ran last counts.
pub fn latest_path(stages: &Stages) -> Vec<&PlanCache> {
    caches(stages, |arm, latest| arm == latest)
}

/// The static stages in order, with both arms of each branch.
pub fn all_caches(stages: &Stages) -> Vec<&PlanCache> {
    caches(stages, |_, _| true)
}

fn caches(stages: &Stages, counts: fn(arm: usize, latest: usize) -> bool) -> Vec<&PlanCache> {
    let mut found = Vec::new();
    for stage in stages.parts() {
        match stage {
            Stage::Static(cache) => found.push(cache),
            Stage::Branch { branches: arms, latest, .. } => {
                let latest = latest.load(Relaxed);
                let wanted = (0..arms.len()).filter(|&arm| counts(arm, latest));
                found.extend(wanted.flat_map(|arm| caches(&arms[arm], counts)));
            }
        }
    }
    found
}
