//! Fourier transforms, their windows, and the mel scale.

use std::f64::consts::TAU;

use fewmul_ir::{
    DType, NodeId, Tensor,
    ops::{Activation, Binary, Fourier, Gather, Reshape, Slice, Where},
};

use super::{
    Added, Translation,
    build::{END, node, reshape},
};

pub fn dft(t: &mut Translation) -> Added {
    let default = if t.opset < 20 { 1 } else { -2 };
    let axis = t.attributes.int("axis")?.or(t.optional(2).is_none().then_some(default));
    t.set_input(2, axis.map(Tensor::scalar));
    t.fill_gaps(1);
    t.with(|a| Ok(Fourier { inverse: a.flag("inverse")?, onesided: a.flag("onesided")? }))
}

/// Gathers the frames, and transforms each.
pub fn stft(t: &mut Translation) -> Added {
    // PyTorch leaves out the axis of a real signal's one part.
    let (signal, window) = (t.input(0)?, t.optional(2));
    let parts = t.elements(signal, 2, END);
    let signal = reshape!(t, signal, t.sizes(signal, 0, 2), parts);
    let (step, length) = (t.input(1)?, t.size(signal, 1));
    let frame = t.optional(3).or(window.map(|window| t.size(window, 0))).unwrap_or(length);
    let [step, frame] = [step, frame].map(|own| t.cast(own, DType::I64));
    let advances = node!(t, Binary::Greater, step, 0);
    let step = t.checked(step, advances, "the step between frames must be positive");
    let room = node!(t, Binary::Add, node!(t, Binary::Sub, length, frame), step);
    let frames = node!(t, Binary::Div, room, step);
    let starts = node!(t, Reshape::Unsqueeze, node!(t, Binary::Mul, t.count_to(frames), step), [1]);
    let mut frames = node!(t, Gather(1), signal, node!(t, Binary::Add, starts, t.count_to(frame)));
    if let Some(window) = window {
        frames = node!(t, Binary::Mul, frames, node!(t, Reshape::Unsqueeze, window, [1]));
    }
    let onesided = t.attributes.int("onesided")? != Some(0);
    Ok(node!(t, Fourier { inverse: false, onesided }, frames, [], 2))
}

/// Gives a result that was computed in float64 the type that the node asks for.
fn finish(t: &mut Translation, y: NodeId) -> Added {
    let dtype = t.element_type("output_datatype")?.unwrap_or(DType::F32);
    Ok(t.cast(y, dtype))
}

/// A sum of cosines, with these `amplitudes` from the constant term on.
pub fn window(t: &mut Translation, amplitudes: &[f64]) -> Added {
    let size = t.cast(t.input(0)?, DType::I64);
    let is_periodic = t.attributes.int("periodic")? != Some(0);
    let period = node!(t, Binary::Sub, size, i64::from(!is_periodic));
    let [positions, period] = [t.count_to(size), period].map(|own| t.cast(own, DType::F64));
    let turns = node!(t, Binary::Div, positions, period);
    let mut sum = t.scalar(amplitudes[0]);
    for (&amplitude, harmonic) in amplitudes[1..].iter().zip(1..) {
        let wave =
            node!(t, Activation::Cos, node!(t, Binary::Mul, turns, TAU * f64::from(harmonic)));
        sum = node!(t, Binary::Add, sum, node!(t, Binary::Mul, wave, amplitude));
    }
    finish(t, sum)
}

pub fn hamming_window(t: &mut Translation) -> Added {
    let defaults = if t.opset < 29 { [25.0 / 46.0, 21.0 / 46.0] } else { [0.54, 0.46] };
    let alpha = t.attributes.float("alpha")?.map_or(defaults[0], f64::from);
    let beta = t.attributes.float("beta")?.map_or(defaults[1], f64::from);
    window(t, &[alpha, -beta])
}

/// Triangles whose corners are evenly spaced in `ln(1 + f / 700)`, and rounded down to whole bins.
pub fn mel_weights(t: &mut Translation) -> Added {
    let [bands, points] = [t.input(0)?, t.input(1)?].map(|own| t.cast(own, DType::I64));
    let [rate, low, high] =
        [t.input(2)?, t.input(3)?, t.input(4)?].map(|own| t.cast(own, DType::F64));
    let [low, high] = [low, high].map(|hertz| {
        node!(t, Activation::Log, node!(t, Binary::Add, node!(t, Binary::Div, hertz, 700.0), 1.0))
    });
    let count = node!(t, Binary::Add, bands, 2);
    let bins = node!(t, Binary::Add, node!(t, Binary::Div, points, 2), 1);
    let wide = [t.count_to(count), count, t.count_to(bins), node!(t, Binary::Add, points, 1)];
    let [steps, count, bins, span] = wide.map(|own| t.cast(own, DType::F64));
    let step = node!(t, Binary::Div, node!(t, Binary::Sub, high, low), count);
    let ratios =
        node!(t, Activation::Exp, node!(t, Binary::Add, node!(t, Binary::Mul, steps, step), low));
    let hertz = node!(t, Binary::Mul, node!(t, Binary::Sub, ratios, 1.0), 700.0);
    let corners = node!(
        t,
        Activation::Floor,
        node!(t, Binary::Div, node!(t, Binary::Mul, hertz, span), rate)
    );

    let [left, peak, right] =
        [[0, -2], [1, -1], [2, END]].map(|[a, b]| node!(t, Slice, corners, [a], [b]));
    let bins = node!(t, Reshape::Unsqueeze, bins, [1]);
    let [rising, falling] =
        [[bins, left, peak, left], [right, bins, right, peak]].map(|[a, b, c, d]| {
            let width = node!(t, Binary::Max, node!(t, Binary::Sub, c, d), 1.0);
            node!(t, Binary::Div, node!(t, Binary::Sub, a, b), width)
        });
    let slopes = node!(t, Activation::RELU, node!(t, Binary::Min, rising, falling));
    let weights = node!(t, Where, node!(t, Binary::Equal, bins, peak), 1.0, slopes);
    finish(t, weights)
}
