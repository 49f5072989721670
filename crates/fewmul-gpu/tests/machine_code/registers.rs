//! Holds the cost model's resident blocks to the registers that the compilers really allocate.

use std::sync::Arc;

use fewmul_compiler::{Goal, Plan, rewrite};
use fewmul_gpu::{Format, Gpu, Overrides, replay::Replay};
use fewmul_ir::{Budget, Tensor};
use fewmul_testing::{Net, infer};

use crate::{
    collector::compiling_for,
    layers::{binary_layer, large_layer},
};

fn check(name: &str) {
    let (device, collector) = compiling_for(name);
    let mut cases = vec![
        (large_layer(), Format::Fp16, "winograd-f2-fused", 0, "winograd_fused"),
        (binary_layer(), Format::Fp32, "binary", 0, "bit_layer"),
        (binary_layer(), Format::Fp32, "binary", 2, "bit_layer"),
    ];
    for format in [Format::Fp32, Format::Fp16] {
        cases.extend([0, 1, 3].map(|shape| (large_layer(), format, "direct", shape, "product")));
    }
    let mut faults = Vec::new();
    for (net, format, algorithm, shape, family) in cases {
        let overrides = Overrides { blocks: Some(shape), ..Overrides::default() };
        let gpu = Gpu::new(Arc::clone(&device), format, false).unwrap().with_overrides(overrides);
        let goal = Goal { preferred: Some(algorithm.parse().unwrap()), ..Goal::default() };
        let graph =
            infer(&rewrite(&net.graph, &mut { Budget::UNLIMITED }).unwrap(), &net.inputs).unwrap();
        let plan = Plan::build(&gpu, &graph, &goal, Budget::UNLIMITED).unwrap();
        let modelled = resident_blocks(&net, &plan);
        let (_, block) = collector.take(&device, family);
        let real = device.hardware.resident_blocks(block);
        // One block more or less, or a quarter of many, is within what a compiler's release changes.
        if modelled.abs_diff(real) > (real / 4).max(1) {
            faults.push(format!(
                "{algorithm} {shape} in {format:?}: {modelled} for {real}, {block:?}"
            ));
        }
    }
    assert!(faults.is_empty(), "{name}:\n{}", faults.join("\n"));
}

/// The resident blocks that the cost model has assumed for the plan's main kernel.
fn resident_blocks(net: &Net, plan: &Plan) -> usize {
    let segment = plan.segments.parts().next().unwrap();
    let inputs = Vec::from_iter(net.inputs.iter().map(Tensor::view));
    let replay = Replay { steps: 0..segment.steps.len(), calls: 1, replays: 1 };
    let demands = replay.run(&*segment.executable, &inputs).unwrap().demands;
    demands.iter().find(|demand| demand.blocks > 0).unwrap().resident
}

targets!(sm_86 sm_90 gfx942);
