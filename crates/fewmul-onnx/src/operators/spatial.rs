//! Operators on feature maps that become a sampling or a scatter at computed positions.

use fewmul_ir::{
    DType, NodeId,
    ops::{
        Activation, Addressing, Binary, Cast, Concat, Conv, Edge, Expand, Gather, GridSample,
        Interpolation, MatMul, Pad, Reshape, Scatter, Slice, Statistic, Window,
    },
};

use super::{
    Added, Translation,
    build::{END, list, node, reshape},
};
use crate::error::Refusal;

/// A window's attributes, as operands that broadcast against a list of spatial sizes.
struct Steps {
    strides: NodeId,
    dilations: NodeId,
    before: NodeId,
    after: NodeId,
}

impl Steps {
    fn read(t: &mut Translation) -> Result<Self, Refusal> {
        let pads = t.attributes.ints("pads")?.unwrap_or_default();
        let (before, after) = pads.split_at(pads.len() / 2);
        let [strides, dilations] = [t.attributes.ints("strides")?, t.attributes.ints("dilations")?];
        let mut listed = |values: &[i64], least: i64| match values.iter().all(|&own| own >= least) {
            true if values.is_empty() => Ok(t.scalar(least)),
            true => Ok(t.integers(values)),
            false => Err(Refusal::Invalid(format!("{values:?} has a number below {least}"))),
        };
        Ok(Self {
            strides: listed(&strides.unwrap_or_default(), 1)?,
            dilations: listed(&dilations.unwrap_or_default(), 1)?,
            before: listed(before, 0)?,
            after: listed(after, 0)?,
        })
    }

    fn padded(&self, t: &mut Translation, sizes: NodeId) -> NodeId {
        node!(t, Binary::Add, node!(t, Binary::Add, sizes, self.before), self.after)
    }

    /// How many windows lie along each axis of a feature map.
    fn windows(&self, t: &mut Translation, sizes: NodeId, kernel: NodeId) -> NodeId {
        let reach = node!(t, Binary::Mul, node!(t, Binary::Sub, kernel, 1), self.dilations);
        let room = node!(t, Binary::Sub, node!(t, Binary::Sub, self.padded(t, sizes), reach), 1);
        node!(t, Binary::Div, node!(t, Binary::Add, room, self.strides), self.strides)
    }

    /// The padded positions of each window's first tap, and of each tap of the first window.
    fn positions(&self, t: &mut Translation, windows: NodeId, kernel: NodeId) -> [NodeId; 2] {
        [(windows, self.strides), (kernel, self.dilations)]
            .map(|(sizes, step)| node!(t, Binary::Mul, t.coordinates(sizes), step))
    }
}

/// Samples each tap of each window, and sums each row of taps with an ordinary convolution.
pub fn deformable_conv(t: &mut Translation) -> Added {
    let groups = t.ignoring("kernel_shape").attributes.size("group")?.unwrap_or(1);
    let sets = t.attributes.int("offset_group")?.unwrap_or(1);
    let (x, weights, offsets, steps) = (t.input(0)?, t.input(1)?, t.input(2)?, Steps::read(t)?);
    let (images, channels, sizes) = (t.size(x, 0), t.size(x, 1), t.sizes(x, 2, END));
    let (kernel, taps) = (t.sizes(weights, 2, END), t.elements(weights, 2, END));
    let (mut windows, axes) = (steps.windows(t, sizes, kernel), t.size(sizes, 0));
    for given in [offsets].into_iter().chain(t.optional(4)) {
        let fits = node!(t, Binary::Equal, t.sizes(given, 2, END), windows);
        windows = t.checked(windows, fits, "the offsets and the mask must have the result's size");
    }
    let (pixels, maps) =
        (t.total(Statistic::Product, windows), node!(t, Binary::Mul, images, sets));

    // Each set of offsets has channels of its own, and counts as an image: [maps, pixels, taps, axes].
    let [corners, within] = steps.positions(t, windows, kernel);
    // The last two are merged meanwhile, since element-wise kernels are slow on rows of two.
    let within = reshape!(t, node!(t, Binary::Sub, within, steps.before), -1);
    let each_axis = node!(t, Binary::Mod, t.positions(within, 0), axes);
    let regular = node!(t, Binary::Add, node!(t, Gather(1), corners, each_axis), within);
    let offsets = reshape!(t, offsets, maps, t.size(within, 0), pixels);
    let points =
        node!(t, Binary::Add, t.transpose(offsets, &[0, 2, 1]), t.cast(regular, DType::F32));
    let rows = node!(t, Binary::Mul, pixels, taps);
    let ones = node!(t, Slice, t.filled(sizes, 1), [1], [END]);
    let grid = reshape!(t, points, maps, ones, rows, axes);

    let (interpolation, edge) = (Interpolation::Linear, Edge::Constant);
    let own_channels = node!(t, Binary::Div, channels, sets);
    let x = reshape!(t, x, maps, own_channels, sizes);
    let sample = GridSample { interpolation, edge, align_corners: false, in_pixels: true };
    let sampled = node!(t, sample, x, grid);
    let mut sampled = reshape!(t, sampled, maps, own_channels, pixels, taps);
    if let Some(mask) = t.optional(4) {
        let mask = reshape!(t, mask, maps, 1, taps, pixels);
        sampled = node!(t, Binary::Mul, sampled, t.transpose(mask, &[0, 1, 3, 2]));
    }
    let mut operands = vec![
        reshape!(t, sampled, images, channels, pixels, taps),
        node!(t, Reshape::To { zero_copies: true }, weights, [0, 0, 1, -1]),
    ];
    operands.extend(t.optional(3));
    let y = t.add(Conv { window: Window::default(), groups }, &operands);
    Ok(reshape!(t, y, images, t.size(weights, 0), windows))
}

/// Adds each tap's values into a padded image that has a row for each pixel, and crops that.
pub fn columns_to_image(t: &mut Translation) -> Added {
    let (x, sizes, kernel, steps) = (t.input(0)?, t.input(1)?, t.input(2)?, Steps::read(t)?);
    let (padded, windows) = (steps.padded(t, sizes), steps.windows(t, sizes, kernel));
    let [corners, within] = steps.positions(t, windows, kernel).map(|positions| {
        let offsets = node!(t, Binary::Mul, positions, t.strides(padded));
        t.along(Statistic::Sum, offsets, 1)
    });
    let places = node!(t, Binary::Add, node!(t, Reshape::Unsqueeze, within, [1]), corners);

    let (images, taps) = (t.size(x, 0), t.total(Statistic::Product, kernel));
    let channels = node!(t, Binary::Div, t.size(x, 1), taps);
    let x = reshape!(t, x, images, channels, taps, t.size(x, 2));
    let canvas = list!(t, t.total(Statistic::Product, padded), images, channels);
    let canvas = node!(t, Expand, t.number(0.0, x), canvas);
    let sum = Scatter { addressing: Addressing::Tuples(0), reduction: Some(Statistic::Sum) };
    let sums = node!(t, sum, canvas, places, t.transpose(x, &[2, 3, 0, 1]));
    let y = reshape!(t, t.transpose(sums, &[1, 2, 0]), images, channels, padded);
    let [before, after] =
        [steps.before, steps.after].map(|pads| node!(t, Binary::Sub, t.filled(sizes, 0), pads));
    Ok(node!(t, Pad(Edge::Constant), y, list!(t, [0, 0], before, [0, 0], after)))
}

pub fn affine_grid(t: &mut Translation) -> Added {
    let (theta, sizes) = (t.input(0)?, node!(t, Slice, t.input(1)?, [2], [END]));
    // Each axis has a row, since element-wise kernels are slow on rows of two.
    let coordinates = t.coordinates(sizes);
    let positions = node!(t, Cast::Like, t.transpose(coordinates, &[1, 0]), theta);
    let lengths = node!(t, Cast::Like, node!(t, Reshape::Unsqueeze, sizes, [1]), theta);
    let doubled = node!(t, Binary::Mul, positions, 2.0);
    let from_edge = match t.attributes.flag("align_corners")? {
        true => {
            let spans = node!(t, Binary::Max, node!(t, Binary::Sub, lengths, 1.0), 1.0);
            node!(t, Binary::Div, doubled, spans)
        }
        false => node!(t, Binary::Div, node!(t, Binary::Add, doubled, 1.0), lengths),
    };
    let points = node!(t, Binary::Sub, from_edge, 1.0);
    let points = node!(t, Pad(Edge::Constant), t.reversed(points, 0), [0, 0, 1, 0], 1.0);
    let moved = node!(
        t,
        MatMul { transposed: [false; 2] },
        t.transpose(points, &[1, 0]),
        t.transpose(theta, &[0, 2, 1])
    );
    Ok(reshape!(t, moved, t.size(theta, 0), sizes, t.size(sizes, 0)))
}

/// A depthwise convolution over the state and the input, whose end is the next state.
pub fn causal_conv(t: &mut Translation) -> Added {
    let (x, weights) = (t.input(0)?, t.input(1)?);
    let dilation = t.attributes.int("dilation")?.unwrap_or(1);
    let reach = node!(t, Binary::Mul, node!(t, Binary::Sub, t.size(weights, 2), 1), dilation);
    let state = t
        .optional(3)
        .unwrap_or_else(|| node!(t, Expand, t.number(0.0, x), list!(t, t.sizes(x, 0, 2), reach)));
    let (whole, length) = (node!(t, Concat(2), state, x), t.size(x, 2));
    let next_state = node!(t, Slice, whole, length, [END], [2]);
    t.further_outputs.push(next_state);

    // The number of groups is not known yet, so each tap is gathered: [batch, channel, tap, position].
    let taps = node!(t, Binary::Mul, t.positions(weights, 2), dilation);
    let places = node!(t, Binary::Add, node!(t, Reshape::Unsqueeze, taps, [1]), t.count_to(length));
    let windows = node!(t, Gather(2), whole, places);
    let terms = node!(t, Binary::Mul, windows, t.transpose(weights, &[0, 2, 1]));
    let mut y = node!(t, Reshape::Squeeze, t.along(Statistic::Sum, terms, 2), [2]);
    if let Some(bias) = t.optional(2) {
        y = node!(t, Binary::Add, y, node!(t, Reshape::Unsqueeze, bias, [1]));
    }
    let gates = [("none", false), ("silu", true), ("swish", true)];
    Ok(if t.attributes.choice("activation", &gates)? {
        node!(t, Activation::Swish(1.0), y)
    } else {
        y
    })
}
