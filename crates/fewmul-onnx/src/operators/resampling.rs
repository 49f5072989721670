//! Resize and its relatives.

use fewmul_ir::{
    Tensor,
    ops::{Aspect, Coordinates, GridSample, Interpolation, Resize, Rounding},
};

use super::{Added, Translation};
use crate::{attributes::Attributes, error::Refusal, modes};

fn interpolations(rounding: Rounding, cubic: f32) -> [(&'static str, Interpolation); 5] {
    let (linear, cubic) = (Interpolation::Linear, Interpolation::Cubic(cubic));
    [
        ("nearest", Interpolation::Nearest(rounding)),
        ("linear", linear),
        ("bilinear", linear),
        ("cubic", cubic),
        ("bicubic", cubic),
    ]
}

/// Upsample, and Resize before opset 11. They have scales and no region.
pub fn upsample(t: &mut Translation) -> Added {
    let scales = t.attributes.floats("scales")?;
    t.set_input(1, scales.map(Tensor::vector));
    t.inputs = vec![Some(t.input(0)?), None, Some(t.input(1)?)];
    t.fill_gaps(1);
    t.with(|a| {
        Ok(Resize {
            interpolation: a.choice("mode", &interpolations(Rounding::ByScale, 0.0)[..3])?,
            coordinates: Coordinates::Asymmetric,
            aspect: Aspect::Stretch,
            axes: Vec::new(),
            antialias: false,
            exclude_outside: false,
            extrapolation: 0.0,
        })
    })
}

pub fn resize(t: &mut Translation) -> Added {
    if t.opset < 11 {
        return upsample(t);
    }
    t.fill_gaps(1);
    t.with(|a| {
        let rounding = a.choice("nearest_mode", &modes::ROUNDINGS)?;
        let cubic = a.float("cubic_coeff_a")?.unwrap_or(-0.75);
        Ok(Resize {
            interpolation: a.choice("mode", &interpolations(rounding, cubic))?,
            coordinates: a.choice("coordinate_transformation_mode", &modes::COORDINATES)?,
            aspect: a.choice("keep_aspect_ratio_policy", &modes::ASPECTS)?,
            axes: a.ints("axes")?.unwrap_or_default(),
            antialias: a.flag("antialias")?,
            exclude_outside: a.flag("exclude_outside")?,
            extrapolation: a.float("extrapolation_value")?.unwrap_or(0.0),
        })
    })
}

pub fn grid_sample(a: &mut Attributes) -> Result<GridSample, Refusal> {
    let mut modes = interpolations(Rounding::HalfEven, -0.75);
    // The default comes first.
    modes.rotate_left(1);
    Ok(GridSample {
        interpolation: a.choice("mode", &modes)?,
        edge: a.choice("padding_mode", &modes::GRID_EDGES)?,
        align_corners: a.flag("align_corners")?,
        in_pixels: false,
    })
}
