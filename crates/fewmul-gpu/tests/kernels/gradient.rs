//! WinRS against sums in float64.

use fewmul_compiler::{
    geometry::Geometry,
    view::{BufferId, Layout, View},
};
use fewmul_gpu::{
    Format, Overrides,
    gradient::{Gradient, Operand, Report, Request},
};
use fewmul_ir::{DType, Tensor, f16, index, ops::Axis, reference::relative_error};
use proptest::prelude::*;

use crate::harness::*;

pub fn request(
    batch: usize,
    groups: usize,
    [channels, filters]: [usize; 2],
    axes: &[Axis],
    layouts: [Layout; 3],
) -> Request {
    let shape = |leading: [usize; 2], size: fn(&Axis) -> usize| {
        Vec::from_iter(leading.into_iter().chain(axes.iter().map(size)))
    };
    let shapes = [
        shape([batch, groups * channels], |axis| axis.size),
        shape([batch, groups * filters], |axis| axis.windows),
        shape([groups * filters, channels], |axis| axis.kernel),
    ];
    let [input, gradient, result] =
        [0, 1, 2].map(|i| View::dense(BufferId(0), &shapes[i], layouts[i]));
    let operands = [input, gradient].map(|view| Operand { view, format: Format::Fp32 });
    Request {
        layer: Geometry::new(&shapes[0], &shapes[1], groups, axes),
        operands,
        result,
        may_transform: true,
    }
}

pub fn axis(windows: usize, kernel: usize, stride: usize, dilation: usize, pad: usize) -> Axis {
    let span = (windows - 1) * stride + (kernel - 1) * dilation + 1;
    let pads = [pad.min((span - 1) / 2), (pad / 2).min((span - 1) / 2)];
    Axis {
        size: span - pads[0] - pads[1],
        windows,
        kernel,
        stride,
        dilation,
        pads: pads.map(|pad| pad as isize),
    }
}

/// In the result's own order in memory.
pub fn expected(
    Request { layer, operands, result, .. }: &Request,
    [x, dy]: [&[f32]; 2],
) -> Vec<f32> {
    let axes = &layer.axes[5 - result.shape.len()..];
    let offset = |view: &View, leading: [usize; 2], rest: &[usize]| -> usize {
        leading.iter().chain(rest).zip(&view.strides).map(|(i, &stride)| i * stride as usize).sum()
    };
    let mut sums = vec![0f64; result.elements()];
    for output in index::map_indices(&operands[1].view.shape[2..], <[_]>::to_vec) {
        for tap in index::map_indices(&result.shape[2..], <[_]>::to_vec) {
            let input: Option<Vec<_>> =
                (0..axes.len()).map(|i| axes[i].inside(output[i], tap[i])).collect();
            let Some(input) = input else { continue };
            for (n, filter) in
                (0..layer.batch).flat_map(|n| (0..result.shape[0]).map(move |filter| (n, filter)))
            {
                let gradient = f64::from(dy[offset(&operands[1].view, [n, filter], &output)]);
                for channel in 0..layer.channels {
                    let value = x[offset(
                        &operands[0].view,
                        [n, filter / layer.filters * layer.channels + channel],
                        &input,
                    )];
                    sums[offset(result, [filter, channel], &tap)] += gradient * f64::from(value);
                }
            }
        }
    }
    sums.into_iter().map(|sum| sum as f32).collect()
}

fn check(request: &Request, target: &str, setup: Setup) -> Report {
    check_scaled(request, target, setup, [1.0; 2])
}

/// `scales` are the sizes of the input and of the output's gradient.
fn check_scaled(request: &Request, target: &str, setup: Setup, scales: [f32; 2]) -> Report {
    let (device, emulator) = open(target);
    let gpu = setup.gpu(device);
    let values = [0, 1].map(|i| {
        let Operand { view, format } = &request.operands[i];
        let sample = Tensor::sample(DType::F32, &view.shape, i as u64).unwrap();
        let scaled = sample.view().floats().map(|x| x as f32 * scales[i]);
        Vec::from_iter(
            scaled.map(|x| if *format == Format::Fp16 { f16::from_f32(x).to_f32() } else { x }),
        )
    });
    let [x, dy] = [0, 1].map(|i| request.operands[i].stored(&values[i]));
    let (operands, gradient) =
        ([&values[0][..], &values[1]], Gradient::new(&gpu, request).unwrap());
    let mut found = vec![0.0; request.result.elements()];
    let counts = counted(emulator, || gradient.run([&x, &dy], &mut found).unwrap());
    assert_eq!(counts.bank_conflicts, 0);
    let [found, expected] = [found, expected(request, operands)].map(Tensor::vector);
    let error = relative_error(found.view(), expected.view());
    assert!(
        error <= if setup.format == Format::Fp32 { 2e-5 } else { 3e-3 },
        "{error:e} by {:?}",
        gradient.report
    );
    gradient.report
}

fn in_halves(mut request: Request) -> Request {
    request.operands.iter_mut().for_each(|operand| operand.format = Format::Fp16);
    request
}

fn axes() -> impl Strategy<Value = Vec<Axis>> {
    let of = |windows: usize, kernel: usize| {
        let rarely = || prop_oneof![4 => Just(1), 1 => 2..4usize];
        (1..windows, 1..kernel, rarely(), rarely(), 0..5usize)
            .prop_map(|(w, k, s, d, p)| axis(w, k, s, d, p))
    };
    prop_oneof![
        of(200, 10).prop_map(|only| vec![only]),
        (of(8, 4), of(30, 10)).prop_map(|(a, b)| vec![a, b]),
        (of(4, 3), of(4, 4), of(16, 6)).prop_map(|(a, b, c)| vec![a, b, c]),
    ]
}

proptest! {
    #![proptest_config(config(12))]

    #[test]
    fn random_shapes_layouts_and_segments(
        targets in targets(), setup in setup(), segments in prop::option::weighted(0.8, 1..7usize), axes in axes(),
        batch in 1..4usize, groups in prop_oneof![4 => Just(1), 1 => Just(2)], turned: [bool; 3], are_halves: bool,
        channels in prop_oneof![3..40usize, (1..6usize).prop_map(|chunks| 8 * chunks)],
        filters in prop_oneof![8..80usize, (1..12usize).prop_map(|chunks| 8 * chunks)],
    ) {
        let layouts = turned.map(|turned| if turned { Layout::Nhwc } else { Layout::Nchw });
        let setup = Setup { overrides: Overrides { segments, ..setup.overrides }, ..setup };
        let request = request(batch, groups, [channels, filters], &axes, layouts);
        let request = if are_halves { in_halves(request) } else { request };
        targets.iter().for_each(|target| _ = check(&request, target, setup));
    }
}

#[test]
fn each_filter_width_takes_winograd_and_splits_its_rows_exactly() {
    for (kernel, target) in (2..=9).zip(TARGETS.map(one).into_iter().cycle()) {
        let request = request(
            2,
            1,
            [24, 16],
            &[axis(10, 2, 1, 1, 0), axis(61, kernel, 1, 1, 1)],
            [Layout::Nhwc; 3],
        );
        for format in formats() {
            let algorithm = check(&request, target, format.into()).algorithm;
            assert!(algorithm.starts_with("winograd"), "{kernel}: {algorithm}");
        }
    }
}

/// Two rows of blocks that are three patches high fill a wave better than two that are four.
#[test]
fn blocks_of_three_patches() {
    let axes = [axis(12, 3, 1, 1, 1), axis(24, 5, 1, 1, 1)];
    let request = request(2, 1, [32, 64], &axes, [Layout::Nhwc; 3]);
    for target in chosen_or(&TARGETS) {
        let report = check(&request, target, Format::Fp32.into());
        assert_eq!(report.blocks, 2 * report.segments);
    }
}

/// The transforms work on halves, whose sums lose digits among the subnormals and must not overflow.
#[test]
fn fp16_keeps_its_limit_from_small_operands_to_the_largest() {
    if !formats().contains(&Format::Fp16) || open(one("sm_90")).0.hardware.target.name == "gfx90a" {
        return;
    }
    for kernel in [2, 3, 4, 5, 7] {
        let axes = [axis(6, 3, 1, 1, 1), axis(60, kernel, 1, 1, 1)];
        let request = in_halves(request(2, 1, [32, 32], &axes, [Layout::Nhwc; 3]));
        for scales in [[1.0, 1e-4], [1e-4, 1.0], [37_000.0; 2]] {
            let report = check_scaled(&request, one("sm_90"), Format::Fp16.into(), scales);
            assert!(report.algorithm.starts_with("winograd"), "{report:?}");
        }
    }
}

/// Each point has several waves where the layer is large enough, and small shared memory holds one step.
#[test]
fn the_largest_blocks_of_each_unit() {
    let units = [(1, 9, [264, 136]), (3, 2, [48, 72]), (3, 8, [40, 72]), (5, 8, [24, 72])];
    for (kernel, outputs, widths) in units {
        let axes = [axis(5, kernel.min(3), 1, 1, 1), axis(outputs, kernel, 1, 1, 0)];
        let request = in_halves(request(3, 1, widths, &axes, [Layout::Nhwc; 3]));
        for target in chosen_or(&["sm_90", "sm_86", "gfx942", "gfx1100"]) {
            check(&request, target, (*formats().last().unwrap()).into());
        }
    }
}

proptest! {
    #![proptest_config(config(8))]

    /// The units fill whole strips, and the segments start anywhere in them.
    #[test]
    fn sliding_down_the_image(
        targets in targets(), setup in setup(), segments in 1..7usize, lines in 12..16usize, taps in 2..4usize,
        dilation in 1..3usize, pad in 0..4usize, outputs in 64..66usize, turned: bool, channels in 30..33usize,
    ) {
        let axes = [axis(lines * dilation, taps, 1, dilation, pad), axis(outputs, 3, 1, 1, pad)];
        let layout = if turned { Layout::Nhwc } else { Layout::Nchw };
        let request = request(2, 1, [2 * channels, 40], &axes, [layout; 3]);
        let (format, request) = match setup.format {
            Format::Tf32 => (Format::Tf32, request),
            _ => (Format::Fp16, in_halves(request)),
        };
        let setup = Setup { format, overrides: Overrides { segments: Some(segments), ..setup.overrides } };
        for target in targets {
            let report = check(&request, target, setup);
            // Turing's smaller units leave a strip part empty, and a real device may be one.
            prop_assert!(report.slides || target == "sm_75" || chosen().is_some(), "{report:?}");
        }
    }
}
