//! The kernel on patches, for depthwise layers, small groups and few filters.

use fewmul_compiler::Grouping;
use fewmul_ir::ops::Conv;
use proptest::prelude::*;

use crate::harness::*;

const PATCH: [Option<&str>; 2] = [Some("direct-patch"), Some("depthwise-patch")];

fn windows() -> impl Strategy<Value = Vec<Side>> {
    let side = |size: std::ops::Range<usize>, kernel: BoxedStrategy<usize>| {
        (size, kernel, 1..3usize, [0..9usize, 0..9usize]).prop_map(
            |(size, kernel, stride, pads)| Side { size, kernel, stride, dilation: 1, pads },
        )
    };
    let across = || side(1..50, prop::sample::select(vec![3, 3, 5, 7]).boxed());
    prop_oneof![5 => vec![side(1..24, (1..8usize).boxed()).boxed(), across().boxed()], 1 => vec![across()]]
}

/// The groups, and the channels and the filters of each.
fn widths() -> impl Strategy<Value = [usize; 3]> {
    prop_oneof![
        2 => (2..40usize).prop_map(|groups| [groups, 1, 1]),
        3 => (2..8usize, 1..5u32).prop_map(|(groups, bits)| [groups, 1 << bits, 1 << bits]),
        2 => [2..4usize, 1..26usize, 2..26usize],
        1 => [1..2usize, 5..40usize, 1..9usize],
    ]
}

proptest! {
    #![proptest_config(config(150))]

    #[test]
    fn layers(
        sides in windows(), [groups, channels, filters] in widths(), batch in 1..3usize,
        constant in prop::bool::weighted(0.8), setting in setting(),
    ) {
        let mut net = Net::default();
        let x = net.layer_input(&shape(&[batch, groups * channels], &sides, |s| s.size), &setting);
        let weights = net.weights(&shape(&[groups * filters, channels], &sides, |s| s.kernel), constant);
        let operands = [x, weights, net.constant(&[groups * filters])];
        let y = net.op(Conv { window: window(&sides), groups }, &operands);
        prop_assume!(net.shape(y).is_some());
        let y = net.epilogue(y, &setting);
        net.layer_output(y, &setting);
        let is_depthwise = groups > 1 && channels * filters == 1;
        for steps in net.check(&[PATCH[usize::from(is_depthwise)]], setting.threads) {
            prop_assert!(steps.iter().any(|step| step.algorithm.ends_with("-patch")), "{steps:?}");
        }
    }

    /// Groups share a vector, and a run computes more outputs than it stores.
    #[test]
    fn each_output_keeps_to_its_own_window(layer in blemished_layer(windows(), widths())) {
        let case = layer.build().ok_or(TestCaseError::reject("no window"))?;
        case.net.run_each(&PATCH, layer.setting.threads, Grouping::Greedy, |found, context| {
            case.assert_matches(&found[0], 1e-4, context);
        });
    }
}
