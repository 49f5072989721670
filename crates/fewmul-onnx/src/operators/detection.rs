//! What detectors use to pick and place their results.

use fewmul_ir::{
    Tensor,
    ops::{Addressing, NonMaxSuppression, Pick, RoiAlign, Scatter, TopK},
};

use super::{Added, Translation};
use crate::modes::REDUCTIONS;

pub fn top_k(t: &mut Translation) -> Added {
    let count = t.attributes.int("k")?;
    t.set_input(1, count.map(Tensor::scalar));
    // A sorted result suits a node that does not ask for one.
    let axis = t.ignoring("sorted").attributes.int("axis")?.unwrap_or(-1);
    let indices = t.with(|a| Ok(TopK { axis, largest: a.int("largest")? != Some(0) }))?;
    t.further_outputs.push(indices);
    Ok(t.add(Pick(Addressing::Elements(axis)), &[t.input(0)?, indices]))
}

pub fn non_max_suppression(t: &mut Translation) -> Added {
    t.fill_gaps(2);
    t.with(|a| Ok(NonMaxSuppression { centred: a.flag("center_point_box")? }))
}

pub fn roi_align(t: &mut Translation) -> Added {
    let mut modes = [("half_pixel", true), ("output_half_pixel", false)];
    if t.opset < 16 {
        modes.reverse();
    }
    t.with(|a| {
        Ok(RoiAlign {
            bins: [a.size("output_height")?.unwrap_or(1), a.size("output_width")?.unwrap_or(1)],
            samples: a.int("sampling_ratio")?.unwrap_or(0).max(0) as usize,
            scale: a.float("spatial_scale")?.unwrap_or(1.0),
            half_pixel: a.choice("coordinate_transformation_mode", &modes)?,
            max: a.choice("mode", &[("avg", false), ("max", true)])?,
        })
    })
}

pub fn scatter_elements(t: &mut Translation) -> Added {
    let axis = t.attributes.int("axis")?.unwrap_or(0);
    scatter(t, Addressing::Elements(axis))
}

pub fn scatter(t: &mut Translation, addressing: Addressing) -> Added {
    t.with(|a| Ok(Scatter { addressing, reduction: a.choice("reduction", &REDUCTIONS)? }))
}
