use std::{collections::HashSet, sync::Arc};

use fewmul_compiler::Goal;
use fewmul_fpga::{
    Architecture, Fpga, Program, Simulator,
    isa::{self, Engine, Operation},
    sample::Sample,
};
use fewmul_ir::{
    Budget, DType, Graph, Tensor, Type, TypedGraph,
    ops::{
        Arithmetic, Axis, Binary, Concat, FixedPointScale, Integer, IntegerConv, Operand,
        OutputStage,
    },
    reference,
};

use crate::common::*;

fn check_random_graphs(architecture: &Architecture, count: u64) -> HashSet<String> {
    let (mut seen, mut steps) = (HashSet::new(), [0; 2]);
    for seed in seeds(count) {
        let device = Simulator::new(architecture);
        let device = if seed % 3 == 0 { device.with_delays(seed) } else { device };
        let (fpga, sample) = (Fpga::new("fpga", architecture, Box::new(device)), sample(seed));
        let plan = sample
            .plan(&fpga, &goal(seed))
            .unwrap_or_else(|error| panic!("seed {seed}: {error:?}"));
        let error = sample.error(&plan).unwrap_or_else(|error| panic!("seed {seed}: {error:?}"));
        assert_eq!(error, 0.0, "seed {seed}:\n{}", *sample.graph);
        for step in plan.steps() {
            steps[usize::from(step.device == "fpga")] += 1;
            seen.insert(step.algorithm.clone());
            let words =
                ["blocks", "images"].into_iter().filter(|word| step.schedule.contains(word));
            seen.extend(words.map(str::to_owned));
        }
        // The fields that are in use.
        for instruction in programs(&plan).flat_map(Program::instructions) {
            seen.extend(instruction.to_string().split(' ').map(str::to_owned));
        }
    }
    assert!(steps[1] > 5 * steps[0], "{steps:?} steps off and on the accelerator");
    seen
}

#[test]
fn random_graphs_are_exact_with_tiny_buffers() {
    let seen = check_random_graphs(&architecture(TINY), 150);
    assert!(
        ["hold=1", "blocks", "images", "conv+conv", "depthwise=3"]
            .iter()
            .all(|own| seen.contains(*own)),
        "{seen:?}"
    );
}

#[test]
fn random_graphs_are_exact_on_two_small_cores() {
    check_random_graphs(&architecture(SMALL), 150);
}

#[test]
fn random_graphs_are_exact_on_each_preset() {
    let presets = Architecture::presets().map(|name| Architecture::preset(name).unwrap());
    let seen: HashSet<_> = presets.flat_map(|own| check_random_graphs(&own, 80)).collect();
    let wanted = ["conv-folded", "addressing", "conv+pool", "conv+eltwise", "pool+conv"];
    let fields =
        ["depthwise=1", "depthwise=2", "depthwise=3", "lookup=1", "multiplies=1", "broadcasts=1"];
    assert!(wanted.iter().chain(&fields).all(|own| seen.contains(*own)), "{seen:?}");
}

#[test]
fn random_graphs_are_exact_on_the_widest_array() {
    check_random_graphs(&architecture("array = { pixels = 16, channels = 32, lanes = 512 }"), 30);
}

#[test]
fn the_samples_depend_on_their_inputs() {
    let depends = |&seed: &u64| {
        let Sample { graph, input } = sample(seed);
        let mut values = input.view().integers().unwrap();
        fastrand::Rng::with_seed(seed).shuffle(&mut values);
        let other = Tensor::new(input.shape(), values).unwrap().cast(input.dtype());
        let [a, b] = [input, other].map(|x| reference::run(&graph, &[x.view()]).unwrap());
        a.iter().zip(&b).all(|(a, b)| reference::relative_error(a.view(), b.view()) > 0.01)
    };
    let dull = Vec::from_iter((0..100).filter(|seed| !depends(seed)));
    assert!(dull.is_empty(), "{dull:?}");
}

#[test]
fn a_depthwise_layer_takes_a_row_of_taps_in_a_cycle() {
    let fpga = simulated(&Architecture::default());
    // 4 planes of 56 rows have 7 lines each, or with a stride of 2 half the rows and 4 lines.
    for (kernel, stride, lines, steps) in [(3, 1, 1568, 3), (5, 1, 1568, 10), (3, 2, 448, 6)] {
        let axis = Axis { size: 55 + kernel, windows: 56 / stride, kernel, stride, ..Axis::UNIT };
        let sample = convolution(1, 64, 64, axis);
        let conv = usage(&sample, &fpga).busy[Engine::Conv as usize];
        assert!((lines * steps..lines * steps + 1000).contains(&conv), "{axis:?}: {conv}");
    }
}

/// Six copies of three channels, joined, under a convolution with a group for each. If it `is_cut`, a step
/// that the accelerator declines comes between them.
fn grouped_after_a_join(is_cut: bool) -> Sample {
    let mut graph = Graph::default();
    let x = graph.add_input("x");
    let joined = graph.add("joined", Concat(1), &[x; 6]);
    if is_cut {
        let larger = graph.add("larger", Binary::Max, &[joined, joined]);
        // Unless the accelerator needed its result, that step would wait until the end.
        let twice = graph.add("twice", Concat(1), &[larger; 2]);
        graph.add_output("twice", twice);
    }
    let filters = IntegerConv {
        axes: vec![Axis { size: 9, windows: 4, kernel: 6, ..Axis::UNIT }; 2],
        weights: vec![1; 96 * 3 * 36],
        biases: vec![0; 96],
        scalings: vec![FixedPointScale::of(0.05); 96],
        is_transposed: false,
        groups: 6,
        zero: 0,
    };
    let layer = Integer {
        arithmetic: Arithmetic::Filter(Arc::new(filters)),
        output_stage: OutputStage { zero: 0, low: -128, high: 127 },
        table: None,
        ty: Type::new(DType::I8, [1, 96, 4, 4]).unwrap(),
    };
    let y = graph.add("grouped", layer, &[joined]);
    graph.add_output("y", y);
    let input = Tensor::new([1, 3, 9, 9], (0..243).map(|i| (i % 23) as i8).collect()).unwrap();
    let operand = Operand { ty: &input.view().into(), value: None };
    Sample { graph: TypedGraph::infer(&graph, &[operand], Budget::UNLIMITED).unwrap(), input }
}

#[test]
fn a_layer_that_is_declined_only_in_its_segment_is_planned_again_elsewhere() {
    // A second program gets the channels packed, so the last group lies in two words and no longer fits.
    let fpga = simulated(&architecture("buffers.feature_bytes = 1024"));
    for (is_cut, device) in [(false, "fpga"), (true, "reference")] {
        let sample = grouped_after_a_join(is_cut);
        let plan = sample.plan(&fpga, &Goal::default()).unwrap();
        let step = plan.steps().last().unwrap();
        assert_eq!((&*step.results[0], &*step.device), ("grouped", device));
        let reason = "what one result needs does not fit the buffers";
        assert_eq!(step.declined.iter().any(|own| own.reason == reason), is_cut);
        assert_eq!(sample.error(&plan).unwrap(), 0.0);
    }
}

/// Has a core's POOL add 1 to its results.
fn raise_pooling(bytes: &[u8]) -> Vec<u8> {
    let Ok(mut program) = isa::decode(bytes) else { return bytes.to_vec() };
    for instruction in &mut program {
        if let Operation::Pool(_, window, _) = &mut instruction.operation {
            window.zero += 1;
        }
    }
    isa::encode(&program)
}

#[test]
fn the_first_wrong_layer_is_named_with_its_instruction_even_inside_a_step() {
    let (architecture, mut inside) = (architecture(SMALL), 0);
    let device =
        Tampered { on_write: raise_pooling, ..Tampered::new(Simulator::new(&architecture)) };
    let faulty = Fpga::new("fpga", &architecture, Box::new(device));
    for seed in 0..20 {
        let sample = Sample::new(seed, &["conv", "max", "pointwise"], 5, 12);
        let first_difference = |fpga| {
            let (plan, inputs) = (sample.plan(fpga, &goal(1)).unwrap(), [sample.input.view()]);
            let program = programs(&plan).next().filter(|_| plan.segments.parts().count() == 1)?;
            let found = program.first_difference(&inputs, &plan.run(&inputs).unwrap()).unwrap()?;
            inside += plan
                .steps()
                .filter(|step| {
                    step.nodes.contains(&found.layer) && !step.results.contains(&found.layer)
                })
                .count();
            Some(found)
        };
        let sound = simulated(&architecture);
        let [none, Some(found)] = [&sound, &faulty].map(first_difference) else { continue };
        assert!(none.is_none(), "{none:?}");
        let first_pool =
            sample.graph.operations().find(|(_, node)| node.op.name() == "MaxPool").unwrap();
        assert_eq!((&*found.layer, found.found - found.expected), (first_pool.1.label(), 1));
        assert!(found.instruction.unwrap().1.starts_with("pool "));
    }
    assert!(inside > 0);
}
