use fewmul_ir::ops::{Aspect, Coordinates, Edge, Interpolation, Pad, Resize, Rounding};
use proptest::{prelude::*, sample::select};

use crate::harness::*;

proptest! {
    #![proptest_config(config(200))]

    #[test]
    fn resizing(
        sides in sides(), channels in channels(), batch in 1..3usize, antialias: bool, exclude_outside: bool,
        interpolation in select(vec![Interpolation::Nearest(Rounding::Floor), Interpolation::Linear, Interpolation::Cubic(-0.75)]),
        coordinates in select(vec![Coordinates::HalfPixel, Coordinates::AlignCorners, Coordinates::Asymmetric]),
        setting in setting(),
    ) {
        let mut net = Net::default();
        let x = net.layer_input(&shape(&[batch, channels], &sides, |side| side.size), &setting);
        let sizes = shape(&[batch, channels], &sides, |side| (side.size * side.stride).div_ceil(side.kernel));
        let (absent, sizes) = (net.integers(&[]), net.integers(&Vec::from_iter(sizes.into_iter().map(|n| n as i64))));
        let (aspect, axes, extrapolation) = (Aspect::Stretch, Vec::new(), 0.0);
        let resize = Resize { interpolation, coordinates, aspect, axes, antialias, exclude_outside, extrapolation };
        let y = net.op(resize, &[x, absent, absent, sizes]);
        let y = net.epilogue(y, &setting);
        net.layer_output(y, &setting);
        net.check_on_cpu(setting.threads);
    }

    #[test]
    fn padding_from_the_edges(
        sides in sides(), channels in channels(), edge in select(vec![Edge::Repeat, Edge::Reflect, Edge::Wrap]),
        setting in setting(),
    ) {
        let mut net = Net::default();
        let x = net.layer_input(&shape(&[2, channels], &sides, |side| side.size), &setting);
        let amounts = [0, 1].map(|end| [0, 0].into_iter().chain(sides.iter().map(move |side| side.pads[end] as i64 - 1)));
        let amounts = net.integers(&Vec::from_iter(amounts.into_iter().flatten()));
        let y = net.op(Pad(edge), &[x, amounts]);
        prop_assume!(net.shape(y).is_some_and(|shape| !shape.contains(&0)));
        net.layer_output(y, &setting);
        net.check_on_cpu(setting.threads);
    }
}
