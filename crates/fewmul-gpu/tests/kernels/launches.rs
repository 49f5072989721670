//! Kernels that are replayed, and those that take several launches.

use fewmul_compiler::Goal;
use fewmul_gpu::{Format, Gpu, Overrides, replay::Replay};
use fewmul_ir::{
    Budget, Tensor,
    ops::{Activation, Binary},
};

use crate::harness::*;

/// Its tensors are all of one size, so that the arena reuses the input's memory.
fn layers_with_a_shortcut() -> Net {
    let mut net = Net::default();
    let x = net.input(&[1, 16, 12, 12]);
    let first = net.conv(x, 16, 16, 3);
    let mut y = net.conv(first, 16, 16, 3);
    y = net.op(Binary::Add, &[y, first]);
    y = net.op(Activation::RELU, &[y]);
    y = net.conv(y, 16, 16, 3);
    net.output(y);
    net
}

#[test]
fn each_replayed_call_has_the_real_operands() {
    let net = layers_with_a_shortcut();
    let inputs = Vec::from_iter(net.inputs.iter().map(Tensor::view));
    for preferred in ["direct", "winograd-f4-unfused"].map(|name| name.parse().ok()) {
        let gpu = Gpu::new(open(one("sm_90")).0, Format::Fp32, false).unwrap();
        let plan =
            plan(&net, &gpu, Goal { preferred, ..Goal::default() }, Budget::UNLIMITED).unwrap();
        let segment = plan.segments.parts().next().unwrap();
        let replay =
            |steps| Replay { steps, calls: 3, replays: 2 }.run(&*segment.executable, &inputs);
        for steps in [0..3, 0..1, 1..2, 2..3] {
            let replayed = replay(steps).unwrap();
            assert_matches(&net, &replayed.outputs, 2e-5);
            assert_eq!(replayed.times.len(), 2);
        }
        assert!(replay(2..4).is_err());
    }
}

/// The 9 or 36 tiles of each layer leave a shorter last chunk.
#[test]
fn winograd_in_chunks_computes_the_same() {
    let (mut net, overrides) =
        (layers_with_a_shortcut(), Overrides { chunk_tiles: Some(5), ..Overrides::default() });
    let x = net.input(&[1, 16, 12, 12]);
    let y = net.conv(x, 16, 16, 3);
    let y = net.max_pool(y, 2);
    net.output(y);
    for (target, format, algorithm, count) in [
        ("sm_90", Format::Fp32, "winograd-f2-unfused", 8),
        ("gfx942", Format::Fp32, "winograd-f4-unfused", 2),
    ] {
        let (steps, _) = check(&net, one(target), Setup { format, overrides }, Some(algorithm));
        let ending = format!("the tiles in {count} chunks");
        assert_eq!(
            steps.iter().filter(|step| step.schedule.ends_with(&ending)).count(),
            4,
            "{steps:?}"
        );
    }
}

#[test]
fn a_grid_that_is_split_computes_the_same() {
    let (net, overrides) =
        (layers_with_a_shortcut(), Overrides { most_blocks: Some(5), ..Overrides::default() });
    for target in chosen_or(&["sm_90", "gfx942"]) {
        for algorithm in ["direct", "winograd-f2-unfused"] {
            check(&net, target, Setup { format: Format::Fp32, overrides }, Some(algorithm));
        }
    }
}
