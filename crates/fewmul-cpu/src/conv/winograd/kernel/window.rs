//! Finds the inputs of a single output, for the guard and for the outputs that are recomputed.

use super::{Job, Origin};

impl Job<'_> {
    /// The pixel that the output at `origin` has for these taps, unless that is padding. The taps may lie
    /// past the filter's end.
    #[inline(always)]
    pub(super) fn pixel(&self, origin: Origin, [k, i, j]: [usize; 3]) -> Option<*const f32> {
        let [deep, down, across] = &self.layer.plan.geometry.axes;
        let plane = origin.image * deep.size + deep.inside(origin.z, k)?;
        let row = plane * down.size + down.inside(origin.y, i)?;
        let pixel = row * across.size + across.inside(origin.x, j)?;
        Some(self.input.at(pixel * self.layer.input.stride))
    }

    /// Where the first tap of the output at `origin` would lie if the input had no edges.
    #[inline(always)]
    pub(super) fn corner(&self, Origin { image, z, y, x }: Origin) -> *const f32 {
        let axes = self.layer.plan.geometry.axes.iter().zip([z, y, x]);
        let pixel = axes.fold(image, |outer, (axis, output)| {
            outer.wrapping_mul(axis.size).wrapping_add_signed(axis.position(output, 0))
        });
        self.input.at(pixel.wrapping_mul(self.layer.input.stride))
    }

    /// The floats from one tap to the next, on each axis.
    #[inline(always)]
    pub(super) fn tap_steps(&self) -> [usize; 3] {
        let [deep, down, across] = &self.layer.plan.geometry.axes;
        let pixel = self.layer.input.stride;
        let (row, plane) = (across.size * pixel, down.size * across.size * pixel);
        [(deep, plane), (down, row), (across, pixel)]
            .map(|(axis, step)| step.wrapping_mul(axis.dilation))
    }
}

/// The floats from a window's corner to a tap. It wraps, as the corner may, far out in the padding.
#[inline(always)]
pub(super) fn tap_offset(steps: [usize; 3], taps: [usize; 3]) -> usize {
    (0..3).fold(0, |offset: usize, axis| offset.wrapping_add(steps[axis].wrapping_mul(taps[axis])))
}
