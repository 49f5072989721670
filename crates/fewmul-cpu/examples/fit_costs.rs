//! Times seeded layers under each of their algorithms, and fits the cost model's constants to the times.
//! `scripts/fit_cpu_costs` runs it.

use std::{cell::RefCell, env, process::ExitCode, thread};

use fewmul_compiler::{
    AlgorithmId, Backend, Goal, Grouping, Plan, Request, StepEvent, fit_factors,
};
use fewmul_cpu::{Cpu, Isa, cost::Constants};
use fewmul_ir::{
    Budget, DType, Graph, NodeId, Tensor, TypedGraph,
    ops::{Conv, Operand, Padding, Pool, Statistic, Window},
};

const LAYERS: u64 = 108;
const ROUNDS: usize = 15;
const TRIALS: usize = 6000;

/// One layer under one algorithm.
struct Sample {
    seed: u64,
    algorithm: AlgorithmId,
    graph: TypedGraph,
    layer: NodeId,
    input: Tensor,
    plan: Plan,
    seconds: Vec<f64>,
}

/// A layer of a size that networks have, its input, and its node. Poolings of one tap stand in for its
/// neighbours, so that it finds its input in NHWC and in the cache, and converts no output.
fn draw(seed: u64) -> (TypedGraph, Tensor, NodeId) {
    let mut random = fastrand::Rng::with_seed(seed);
    let stage = random.usize(..5);
    let [mut channels, mut filters] = [(); 2].map(|()| (16 << stage) * random.usize(1..4));
    let (mut size, mut groups) = (112 >> stage, 1);
    let (kernel, stride) = match seed % 9 {
        0..3 => (3, 1),
        3 => (3, 2),
        4 | 5 => (1, 1),
        _ => (random.usize(2..8), random.usize(1..3)),
    };
    match seed % 9 {
        6 => (channels, filters, size) = (3, 16 * random.usize(1..5), 224),
        7 => (filters, groups) = (channels, channels),
        _ => {}
    }
    let sample = |shape: &[usize]| Tensor::sample(DType::F32, shape, seed).expect("it is small");
    let window =
        Window { padding: Padding::SameUpper, strides: vec![stride; 2], ..Window::default() };
    let pool = |statistic, size, window| Pool {
        statistic,
        kernel: vec![size; 2],
        window,
        ceil: false,
        count_padding: false,
    };
    let neighbour = pool(Statistic::Max, 1, Window::default());

    let mut graph = Graph::default();
    let mut x = graph.add_input("x");
    if channels > 3 {
        x = graph.add("before", neighbour.clone(), &[x]);
    }
    let layer = match seed % 9 {
        8 => graph.add("layer", pool(Statistic::Mean, kernel, window), &[x]),
        _ => {
            let weights = graph.add_constant(sample(&[filters, channels / groups, kernel, kernel]));
            graph.add("layer", Conv { window, groups }, &[x, weights])
        }
    };
    let y = graph.add("after", neighbour, &[layer]);
    graph.add_output("y", y);
    let input = sample(&[1, channels, size, size]);
    let operand = Operand { ty: &input.view().into(), value: None };
    let graph = TypedGraph::infer(&graph, &[operand], Budget::UNLIMITED).expect("the shapes fit");
    let (layer, _) = graph.operations().nth(usize::from(channels > 3)).expect("it is there");
    (graph, input, layer)
}

/// Runs all the plans in turn, so that each finds its weights as cold as in a network.
fn measure(cpu: &Cpu) -> Vec<Sample> {
    let mut samples = Vec::new();
    for seed in 0..LAYERS {
        let (graph, _, layer) = draw(seed);
        for candidate in
            cpu.candidates(Request { graph: &graph, nodes: &[layer], preferred: None }).viable
        {
            // Each gets weights of its own, since a session packs a constant in two layouts at most.
            let ((graph, input, layer), algorithm) = (draw(seed), candidate.algorithm.0[0]);
            let goal = Goal {
                preferred: Some(algorithm),
                grouping: Grouping::Separate,
                ..Goal::default()
            };
            let plan = Plan::build(cpu, &graph, &goal, Budget::UNLIMITED).expect("it fits");
            samples.push(Sample {
                seed,
                algorithm,
                graph,
                layer,
                input,
                plan,
                seconds: Vec::new(),
            });
        }
    }
    for _ in 0..ROUNDS {
        for Sample { plan, input, seconds, .. } in &mut samples {
            let segment = plan.segments.parts().next().expect("the CPU takes every node");
            let mut observer = |event: StepEvent| {
                seconds.extend(
                    (event.index + 2 == segment.steps.len()).then_some(event.elapsed.as_secs_f64()),
                );
            };
            segment.executable.run(&[input.view()], Some(&mut observer)).expect("it runs");
        }
    }
    samples.iter_mut().for_each(|sample| sample.seconds.sort_by(f64::total_cmp));
    samples
}

impl Sample {
    fn measured(&self) -> f64 {
        self.seconds[ROUNDS / 2]
    }

    fn estimated(&self, cpu: &Cpu) -> f64 {
        let request =
            Request { graph: &self.graph, nodes: &[self.layer], preferred: Some(self.algorithm) };
        cpu.candidates(request).viable[0].seconds
    }
}

/// Prints how far the estimates are off, and what choosing by them loses to choosing by the clock.
fn report(name: &str, cpu: &Cpu, samples: &[Sample]) {
    let square = |own: &Sample| (own.estimated(cpu) / own.measured()).ln().powi(2);
    let miss = (samples.iter().map(square).sum::<f64>() / samples.len() as f64).sqrt().exp();
    let total = |by: &dyn Fn(&Sample) -> f64| {
        let layers = samples.chunk_by(|a, b| a.seed == b.seed);
        let chosen = layers.filter_map(|all| all.iter().min_by(|a, b| by(a).total_cmp(&by(b))));
        chosen.map(Sample::measured).sum::<f64>()
    };
    let loss = total(&|own| own.estimated(cpu)) / total(&Sample::measured) - 1.0;
    println!("| {name} | {miss:.2} times | {:.1}% |", 100.0 * loss);
}

fn main() -> ExitCode {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let Ok(threads @ 1..=1024) = env::args().nth(1).map_or(Ok(cores), |text| text.parse()) else {
        eprintln!("usage: scripts/fit_cpu_costs [THREADS]");
        return ExitCode::from(2);
    };
    let mut cpu = Cpu::new(Isa::available()[0], threads);
    let (held_out, fitted): (Vec<_>, Vec<_>) =
        measure(&cpu).into_iter().partition(|own| own.seed / 9 % 3 == 0);
    println!(
        "{}: {} timings fitted, and {} held out\n",
        cpu.hardware(),
        fitted.len(),
        held_out.len()
    );
    println!(
        "| Constants | Typical miss on the held-out layers | Time lost by their choices |\n|---|--:|--:|"
    );
    report("Built in", &cpu, &held_out);

    let (start, cpu) = (*cpu.constants(), RefCell::new(cpu));
    let factors = fit_factors::<{ Constants::COUNT }>(TRIALS, |factors| {
        *cpu.borrow_mut().constants() = start.scaled(factors);
        fitted.iter().map(|own| own.estimated(&cpu.borrow()) / own.measured()).collect()
    });
    let mut cpu = cpu.into_inner();
    *cpu.constants() = start.scaled(factors);
    report("Fitted", &cpu, &held_out);
    println!("\n{:#?}", cpu.constants());
    ExitCode::SUCCESS
}
