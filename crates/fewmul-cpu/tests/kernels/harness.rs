//! Compares the CPU's results with the reference's.

use fewmul_compiler::{Goal, Grouping, Plan, StepReport, rewrite};
use fewmul_cpu::{Cpu, Isa};
use fewmul_ir::{Budget, Tensor, ops::Activation, reference};
pub use fewmul_testing::*;

pub const TOLERANCE: f64 = 2e-5;

pub trait OnCpu {
    /// Asserts that every ISA agrees with the reference under each of `algorithms`, and returns
    /// the steps of those plans.
    fn check(&self, algorithms: &[Option<&str>], threads: usize) -> Vec<Vec<StepReport>> {
        self.check_grouped(algorithms, threads, Grouping::Cheapest)
    }

    fn check_grouped(
        &self,
        algorithms: &[Option<&str>],
        threads: usize,
        grouping: Grouping,
    ) -> Vec<Vec<StepReport>> {
        self.check_within(TOLERANCE, algorithms, threads, grouping)
    }

    fn check_within(
        &self,
        tolerance: f64,
        algorithms: &[Option<&str>],
        threads: usize,
        grouping: Grouping,
    ) -> Vec<Vec<StepReport>>;

    /// Hands `judge` the outputs of each ISA under each of `algorithms`, with a name for those two.
    fn run_each(
        &self,
        algorithms: &[Option<&str>],
        threads: usize,
        grouping: Grouping,
        judge: impl Fn(&[Tensor], &str),
    ) -> Vec<Vec<StepReport>>;

    /// As [`Self::check`], and asserts that no node is left to the reference.
    fn check_on_cpu(&self, threads: usize) -> Vec<Vec<StepReport>> {
        let plans = self.check(&[None], threads);
        assert!(plans.iter().flatten().all(|step| step.device == "cpu"), "{plans:?}");
        plans
    }
}

impl OnCpu for Net {
    fn check_within(
        &self,
        tolerance: f64,
        algorithms: &[Option<&str>],
        threads: usize,
        grouping: Grouping,
    ) -> Vec<Vec<StepReport>> {
        let inputs: Vec<_> = self.inputs.iter().map(Tensor::view).collect();
        let expected = reference::run(&self.graph, &inputs).unwrap();
        self.run_each(algorithms, threads, grouping, |found, context| {
            for (found, expected) in found.iter().zip(&expected) {
                let error = reference::relative_error(found.view(), expected.view());
                assert!(error <= tolerance, "{context}: error {error:e}\n{}", self.graph);
            }
        })
    }

    fn run_each(
        &self,
        algorithms: &[Option<&str>],
        threads: usize,
        grouping: Grouping,
        judge: impl Fn(&[Tensor], &str),
    ) -> Vec<Vec<StepReport>> {
        let inputs: Vec<_> = self.inputs.iter().map(Tensor::view).collect();
        let typed = infer(&rewrite(&self.graph, &mut { Budget::UNLIMITED }).unwrap(), &self.inputs)
            .unwrap();
        let mut plans = Vec::new();
        for isa in Isa::available() {
            for &algorithm in algorithms {
                let cpu = Cpu::new(isa, threads);
                dirty_the_arena(&cpu);
                let plan = Plan::build(
                    &cpu,
                    &typed,
                    &Goal {
                        preferred: algorithm.map(|name| name.parse().unwrap()),
                        grouping,
                        ..Goal::default()
                    },
                    Budget::UNLIMITED,
                )
                .unwrap();
                judge(&plan.run(&inputs).unwrap(), &format!("{} {algorithm:?}", isa.name()));
                plans.push(plan.steps().cloned().collect());
            }
        }
        plans
    }
}

/// Leaves NaNs behind, so that a kernel which relies on fresh memory being zero fails.
pub fn dirty_the_arena(cpu: &Cpu) {
    let mut net = Net::default();
    let mut y = net.feed(Tensor::vector(vec![f32::NAN; 1 << 17]));
    for _ in 0..3 {
        y = net.op(Activation::LeakyRelu(2.0), &[y]);
    }
    net.output(y);
    let plan = Plan::build(
        cpu,
        &infer(&net.graph, &net.inputs).unwrap(),
        &Goal::default(),
        Budget::UNLIMITED,
    )
    .unwrap();
    plan.run(&[net.inputs[0].view()]).unwrap();
}
