//! Resize and its relatives.

use fewmul_ir::{
    DType,
    ops::{GridSample, Interpolation, Resize, RoiAlign, Rounding},
};

use super::{
    attribute::{float, int, ints, size, text},
    writer::{Value, Writer, Written},
};
use crate::{
    modes::{ASPECTS, COORDINATES, GRID_EDGES, ROUNDINGS, name_of},
    proto::Attribute,
};

fn mode(interpolation: Interpolation) -> Attribute {
    let name = match interpolation {
        Interpolation::Nearest(_) => "nearest",
        Interpolation::Linear => "linear",
        Interpolation::Cubic(_) => "cubic",
    };
    text("mode", name)
}

pub fn resize(w: &mut Writer, resize: &Resize, operands: &[&Value]) -> Written {
    let detail = match resize.interpolation {
        Interpolation::Nearest(Rounding::ByScale) => return by_scale(w, resize, operands),
        Interpolation::Nearest(rounding) => Some(text(
            "nearest_mode",
            name_of(&ROUNDINGS, rounding).ok_or("ONNX lacks its rounding")?,
        )),
        Interpolation::Linear => None,
        Interpolation::Cubic(coefficient) => Some(float("cubic_coeff_a", coefficient)),
    };
    let coordinates =
        name_of(&COORDINATES, resize.coordinates).ok_or("ONNX lacks its coordinates")?;
    let aspect = name_of(&ASPECTS, resize.aspect).ok_or("ONNX lacks its aspect policy")?;
    let attributes = [
        mode(resize.interpolation),
        text("coordinate_transformation_mode", coordinates),
        text("keep_aspect_ratio_policy", aspect),
        int("antialias", resize.antialias),
        int("exclude_outside", resize.exclude_outside),
        float("extrapolation_value", resize.extrapolation),
    ];
    let axes = ints("axes", resize.axes.clone());
    Ok(w.op("Resize", operands, attributes.into_iter().chain(detail).chain(axes)))
}

/// The axes that shrink round up and those that grow round down, which now takes two nodes.
fn by_scale(w: &mut Writer, old: &Resize, operands: &[&Value]) -> Written {
    let &[x, region, scales] = operands else { return Err("ONNX lacks its rounding") };
    let mut step = |x: &Value, rounding, bound: Option<&str>| {
        let scales = bound.map_or(scales.clone(), |bound| w.with_number(bound, scales, 1.0));
        let new = Resize { interpolation: Interpolation::Nearest(rounding), ..old.clone() };
        resize(w, &new, &[x, region, &scales])
    };
    if scales.constant.as_ref().is_some_and(|all| all.view().floats().all(|scale| scale >= 1.0)) {
        return step(x, Rounding::Floor, None);
    }
    let shrunk = step(x, Rounding::Ceil, Some("Min"))?;
    step(&shrunk, Rounding::Floor, Some("Max"))
}

pub fn grid_sample(sample: &GridSample) -> Result<Vec<Attribute>, &'static str> {
    let edge = name_of(&GRID_EDGES, sample.edge).ok_or("ONNX lacks its padding")?;
    let corners = int("align_corners", sample.align_corners);
    Ok(vec![mode(sample.interpolation), text("padding_mode", edge), corners])
}

pub fn roi_align(align: &RoiAlign) -> Vec<Attribute> {
    let coordinates = if align.half_pixel { "half_pixel" } else { "output_half_pixel" };
    vec![
        size("output_height", align.bins[0]),
        size("output_width", align.bins[1]),
        size("sampling_ratio", align.samples),
        float("spatial_scale", align.scale),
        text("coordinate_transformation_mode", coordinates),
        text("mode", if align.max { "max" } else { "avg" }),
    ]
}

/// A grid in pixels of `x`, with coordinates from -1 to 1 between its outer edges, the last axis first.
pub fn normalized(w: &mut Writer, x: &Value, grid: &Value) -> Value {
    let sizes = w.op("Shape", &[x], [int("start", 2)]).of_type(DType::I64);
    let (sizes, doubled) = (w.cast(&sizes, grid.dtype), w.with_number("Mul", grid, 2.0));
    let centres = w.with_number("Add", &doubled, 1.0);
    let fractions = w.op("Div", &[&centres, &sizes], []);
    let in_order = w.with_number("Sub", &fractions, 1.0);
    let [last, end] = [-1, i64::MIN].map(|bound| w.integers(&[bound]));
    w.op("Slice", &[&in_order, &last, &end, &last, &last], [])
}
