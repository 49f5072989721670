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
        self.run_each(algorithms, threads, grouping, within(self, tolerance))
    }

    fn run_each(
        &self,
        algorithms: &[Option<&str>],
        threads: usize,
        grouping: Grouping,
        judge: impl Fn(&[Tensor], &str),
    ) -> Vec<Vec<StepReport>> {
        let mut plans = Vec::new();
        for isa in Isa::available() {
            for &algorithm in algorithms {
                let (found, steps) = run_on(self, &Cpu::new(isa, threads), algorithm, grouping);
                judge(&found, &format!("{} {algorithm:?}", isa.name()));
                plans.push(steps);
            }
        }
        plans
    }
}

/// A judge for [`OnCpu::run_each`], which asserts that each output is so near the reference's.
pub fn within(net: &Net, tolerance: f64) -> impl Fn(&[Tensor], &str) {
    let inputs: Vec<_> = net.inputs.iter().map(Tensor::view).collect();
    let expected = reference::run(&net.graph, &inputs).unwrap();
    move |found, context| {
        for (found, expected) in found.iter().zip(&expected) {
            let error = reference::relative_error(found.view(), expected.view());
            assert!(error <= tolerance, "{context}: error {error:e}\n{}", net.graph);
        }
    }
}

/// The outputs and the steps of one plan.
pub fn run_on(
    net: &Net,
    cpu: &Cpu,
    algorithm: Option<&str>,
    grouping: Grouping,
) -> (Vec<Tensor>, Vec<StepReport>) {
    let inputs: Vec<_> = net.inputs.iter().map(Tensor::view).collect();
    let rewritten = rewrite(&net.graph, &mut { Budget::UNLIMITED }).unwrap();
    let typed = infer(&rewritten, &net.inputs).unwrap();
    dirty_the_arena(cpu);
    let preferred = algorithm.map(|name| name.parse().unwrap());
    let goal = Goal { preferred, grouping, ..Goal::default() };
    let plan = Plan::build(cpu, &typed, &goal, Budget::UNLIMITED).unwrap();
    (plan.run(&inputs).unwrap(), plan.steps().cloned().collect())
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
