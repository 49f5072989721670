//! A session's devices and settings, which together turn a typed graph into a plan.

use std::sync::{Arc, atomic::AtomicU64};

use fewmul_compiler::{Decision, DeviceError, Failure, Goal, Grouping, Plan};
use fewmul_ir::{Budget, Fault, Graph, TypedGraph};

use crate::{
    Algorithm, Error, Explanation, Fusion, Options,
    choices::Saved,
    device::{self, Devices, OpenDevice, PlanRequest},
};

/// Everything that decides how graphs are compiled.
pub struct Planner {
    devices: Arc<Devices>,
    pub options: Options,
    pub budget: Budget,
    /// The choices of the model's file, if that is a compiled one.
    pub saved: Option<Saved>,
    /// How many random nodes without a seed of their own have been given one.
    pub seeded: AtomicU64,
}

impl Planner {
    /// Opens the options' device.
    pub fn new(options: &Options) -> Result<Self, Error> {
        let devices = Arc::new(device::open(options)?);
        let (budget, seeded) = (options.budget(), AtomicU64::new(0));
        Ok(Self { devices, options: options.clone(), budget, saved: None, seeded })
    }

    /// Another planner on the same devices, with what is left of this one's budget.
    pub fn sibling(&self) -> Self {
        let (devices, options) = (Arc::clone(&self.devices), self.options.clone());
        Self { devices, options, budget: self.budget, saved: None, seeded: AtomicU64::new(0) }
    }

    /// The device that the user chose.
    pub fn device(&self) -> &dyn OpenDevice {
        &*self.devices[0]
    }

    /// An explanation that has only what the devices say of themselves.
    pub fn describe(&self) -> Explanation {
        let mut explanation = Explanation::default();
        self.devices.iter().for_each(|device| device.describe(&mut explanation));
        explanation
    }

    /// Blames the device's own memory for a failure that has met a limit other than the budget's.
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
        match self.device().wants_rewrites() {
            true => Ok(fewmul_compiler::rewrite(graph, &mut { self.budget })?),
            false => Ok(graph.clone()),
        }
    }

    /// Whether candidates are to be timed. Greedy fusion looks at no costs.
    pub fn tunes(&self) -> bool {
        let is_greedy = self.options.fusion == Some(Fusion::Greedy);
        self.options.tunes && self.device().can_tune() && !is_greedy
    }

    /// Plans `graph`. Each segment follows its `earlier` decisions if they still apply.
    pub fn build(
        &self,
        graph: &TypedGraph,
        may_tune: bool,
        earlier: &[Vec<Decision>],
    ) -> Result<Plan, Failure> {
        let Options { algorithm, fusion, ref listener, .. } = self.options;
        let report = |progress| listener.iter().for_each(|listener| listener.0(progress));
        let goal = Goal {
            preferred: algorithm.and_then(Algorithm::id),
            grouping: match fusion.unwrap_or_default() {
                Fusion::Search => Grouping::Cheapest,
                Fusion::Greedy => Grouping::Greedy,
                Fusion::None => Grouping::Separate,
            },
            tuning: (self.tunes() && may_tune).then_some(&report),
            earlier,
            is_frugal: false,
        };
        let compilers = &Vec::from_iter(self.devices.iter().flat_map(|own| own.compiler()));
        self.device().plan(PlanRequest { graph, compilers, goal: &goal, budget: self.budget })
    }
}
