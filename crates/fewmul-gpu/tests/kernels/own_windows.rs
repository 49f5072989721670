//! No value outside an output's window may spoil it: zero patches, outliers, NaN and infinity.

use fewmul_compiler::Goal;
use fewmul_gpu::{Format, Gpu};
use fewmul_ir::{
    Budget, Tensor,
    ops::{Conv, Window},
};
use proptest::prelude::*;

use crate::{harness::*, layers::dilated};

/// Small layers, since a recomputed output takes the emulator long.
fn layer() -> impl Strategy<Value = BlemishedLayer> {
    let larger = |side: Side| Side { size: side.size + 5, ..side };
    let sides = dilated().prop_map(move |sides| sides.into_iter().map(larger).collect());
    let channels = prop_oneof![1..20usize, Just(16)];
    let widths = (channels, prop_oneof![1..20usize, Just(70)]).prop_map(|(c, k)| [1, c, k]);
    blemished_layer(sides, widths)
        .prop_map(|own| BlemishedLayer { has_constant_weights: true, ..own })
}

fn run_on(target: &'static str, format: Format, algorithm: &str, net: &Net) -> Tensor {
    let gpu = Gpu::new(open(one(target)).0, format, false).unwrap();
    let goal = Goal { preferred: Some(algorithm.parse().unwrap()), ..Goal::default() };
    let plan = plan(net, &gpu, goal, Budget::UNLIMITED).unwrap();
    assert!(has(&Vec::from_iter(plan.steps().cloned()), algorithm));
    run(net, &plan).unwrap().remove(0)
}

proptest! {
    #![proptest_config(config(12))]

    #[test]
    fn tiles(
        layer in layer(), target in prop::sample::select(vec!["sm_90", "gfx942"]),
        algorithm in prop::sample::select(vec!["winograd-f2-lanes", "winograd-f2-unfused", "winograd-f4-unfused"]),
    ) {
        let case = layer.build().unwrap();
        case.assert_matches(&run_on(target, Format::Fp32, algorithm, &case.net), 1e-4, algorithm);
    }
}

fn with_weights(input: Tensor, weights: Option<Tensor>) -> Net {
    let mut net = Net::default();
    let x = net.feed(input);
    let weights = match weights {
        Some(tensor) => net.graph.add_constant(tensor),
        None => net.weights(&[16, 16, 3, 3], true),
    };
    let y = net.op(Conv { window: Window::default(), groups: 1 }, &[x, weights]);
    net.output(y);
    net
}

/// Each channel has a patch of zeros, and one has a NaN and an infinity.
fn holed_map() -> Tensor {
    let value = |i: usize| match (i, i / 12 % 12, i % 12) {
        (20, ..) => f32::NAN,
        (130, ..) => f32::INFINITY,
        (_, 3..9, 1..7) => 0.0,
        _ => 1.0 + (i % 7) as f32,
    };
    Tensor::new([1, 16, 12, 12], (0..16 * 144).map(value).collect()).unwrap()
}

#[test]
fn fp16_keeps_zeros_nan_and_infinity_in_their_windows() {
    let net = with_weights(holed_map(), None);
    for algorithm in ["winograd-f2-fused", "winograd-f4-fused", "winograd-f4-unfused"] {
        let found = run_on("sm_90", Format::Fp16, algorithm, &net);
        assert_eq!(found.view().floats().filter(|&y| y == 0.0).count(), 16 * 4 * 4);
        assert_matches(&net, &[found], Format::Fp16.tolerance());
    }
}

#[test]
fn masked_and_counting_filters_are_declined() {
    let weights = |value: fn(usize) -> f32| {
        Tensor::new([16, 16, 3, 3], (0..2304).map(value).collect()).unwrap()
    };
    let masked = weights(|i| if i % 9 < 4 { (i as f32).sin() } else { 0.0 });
    for (weights, reason) in [(masked, "masked taps"), (weights(|_| 1.0), "small integers")] {
        let (steps, _) = check(
            &with_weights(holed_map(), Some(weights)),
            one("sm_90"),
            Format::Fp32,
            Some("winograd"),
        );
        assert_eq!(steps[0].algorithm, "direct");
        assert!(steps[0].declined.iter().any(|other| other.reason.contains(reason)), "{steps:?}");
    }
}
