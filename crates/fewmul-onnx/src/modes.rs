//! ONNX's names for the values of text attributes, for import and export. The default comes first.

use fewmul_ir::ops::{Aspect, Coordinates, Edge, Rounding, Statistic};

/// The name of `value` in one of the tables.
pub fn name_of<T: PartialEq>(table: &[(&'static str, T)], value: T) -> Option<&'static str> {
    table.iter().find(|(_, own)| *own == value).map(|&(name, _)| name)
}

pub const ROUNDINGS: [(&str, Rounding); 4] = [
    ("round_prefer_floor", Rounding::HalfDown),
    ("round_prefer_ceil", Rounding::HalfUp),
    ("floor", Rounding::Floor),
    ("ceil", Rounding::Ceil),
];
pub const COORDINATES: [(&str, Coordinates); 7] = [
    ("half_pixel", Coordinates::HalfPixel),
    ("half_pixel_symmetric", Coordinates::HalfPixelSymmetric),
    ("pytorch_half_pixel", Coordinates::PytorchHalfPixel),
    // Opset 13 dropped this name and offers no other. Engines still take it.
    ("tf_half_pixel_for_nn", Coordinates::TfHalfPixelForNearest),
    ("align_corners", Coordinates::AlignCorners),
    ("asymmetric", Coordinates::Asymmetric),
    ("tf_crop_and_resize", Coordinates::CropAndResize),
];
pub const ASPECTS: [(&str, Aspect); 3] = [
    ("stretch", Aspect::Stretch),
    ("not_larger", Aspect::NotLarger),
    ("not_smaller", Aspect::NotSmaller),
];
pub const REDUCTIONS: [(&str, Option<Statistic>); 6] = [
    ("none", None),
    ("add", Some(Statistic::Sum)),
    ("mul", Some(Statistic::Product)),
    ("max", Some(Statistic::Max)),
    ("min", Some(Statistic::Min)),
    ("mean", Some(Statistic::Mean)),
];
pub const PAD_EDGES: [(&str, Edge); 4] = [
    ("constant", Edge::Constant),
    ("edge", Edge::Repeat),
    ("reflect", Edge::Reflect),
    ("wrap", Edge::Wrap),
];
pub const GRID_EDGES: [(&str, Edge); 3] =
    [("zeros", Edge::Constant), ("border", Edge::Repeat), ("reflection", Edge::Reflect)];
