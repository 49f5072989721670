//! Fills the indirection buffer: where each of a group's pixels reads and writes.

use super::{Task, merges_taps, phase::PhaseAxis};
use crate::gemm::{MAX_MR, TapRows, row_blocks};

/// An output pixel of a phase.
struct Pixel {
    /// Its window's origin on each axis of the input.
    origin: [isize; 3],
    /// That origin as an index of a pixel, which may lie outside the input.
    input: isize,
    output: usize,
    /// How many pixels from this one along the row have no tap in the padding.
    interior: usize,
}

impl Pixel {
    /// Moves along the row, within its interior.
    #[inline(always)]
    fn advance(&mut self, across: &PhaseAxis) {
        self.input += across.input_step as isize;
        self.output += across.output_step;
        self.interior -= 1;
    }
}

impl Task<'_> {
    /// For each row, its pixel in the output.
    pub(super) fn output_pixels(&self) -> *mut usize {
        self.scratch.at(self.layer.plan.at.pixels).cast()
    }

    /// The indirection buffer of one block of rows, with an entry for each tap.
    pub(super) fn indirection(&self, block: usize) -> *mut TapRows<f32> {
        let first = self.scratch.at(self.layer.plan.at.indirection).cast::<TapRows<f32>>();
        first.wrapping_add(block * self.phase.taps.len())
    }

    pub(super) fn fill_indirection(&self) {
        let (taps, stride) = (&self.phase.taps[..], self.layer.input.stride as isize);
        let mut patches = self.scratch.at(self.layer.plan.at.patches);
        let mut pixel = Pixel { origin: [0; 3], input: 0, output: 0, interior: 0 };
        for (block, rows) in row_blocks(self.pixels.len()).enumerate() {
            let table = self.indirection(block).cast::<*const f32>();
            for (slot, row) in rows.enumerate() {
                if pixel.interior > 1 {
                    pixel.advance(&self.phase.axes[2]);
                } else {
                    pixel = self.locate(self.pixels.start + row);
                }
                // SAFETY: the plan has room for any group's output pixels, in this worker's own memory.
                unsafe { self.output_pixels().add(row).write(pixel.output) };
                for (i, tap) in taps.iter().enumerate() {
                    let offset = pixel.input.wrapping_add(tap.distance).wrapping_mul(stride);
                    let mut source = self.input.at_signed(offset).cast_const();
                    if pixel.interior == 0 {
                        let position = [0, 1, 2].map(|axis| pixel.origin[axis] + tap.offsets[axis]);
                        // SAFETY: the plan has room for every run of the group.
                        source = unsafe { self.near_edge(source, position, &mut patches) };
                    }
                    // SAFETY: the plan has room for any group's indirection buffer.
                    unsafe { table.add(i * MAX_MR + slot).write(source) };
                }
            }
        }
    }

    fn locate(&self, index: usize) -> Pixel {
        let (geometry, axes) = (&self.layer.plan.geometry, &self.phase.axes);
        let (mut image, mut at) = (index, [0; 3]);
        for (i, own) in at.iter_mut().zip(axes).rev() {
            (*i, image) = (image % own.count, image / own.count);
        }
        let (input_sizes, output_sizes) = (geometry.input_sizes(), geometry.output_sizes());
        let origin = [0, 1, 2].map(|axis| (at[axis] * axes[axis].input_step) as isize);
        let (mut input, mut output) = (image as isize, image);
        for (axis, own) in axes.iter().enumerate() {
            input = input.wrapping_mul(input_sizes[axis] as isize).wrapping_add(origin[axis]);
            output = output * output_sizes[axis] + own.first_output + at[axis] * own.output_step;
        }
        let is_interior = axes.iter().zip(at).all(|(own, i)| own.interior.contains(&i));
        let interior = if is_interior { axes[2].interior.end - at[2] } else { 0 };
        Pixel { origin, input, output, interior }
    }

    /// What to read for a tap at `position`, which would be `source` if there were no edges. A
    /// merged run that is partly outside is copied to `patches`.
    ///
    /// # Safety
    /// `source` must be that position's address, and `patches` must have room for a run.
    unsafe fn near_edge(
        &self,
        source: *const f32,
        position: [isize; 3],
        patches: &mut *mut f32,
    ) -> *const f32 {
        let geometry = &self.layer.plan.geometry;
        let [depth, height, width] = geometry.input_sizes().map(|size| size as isize);
        let [z, y, x] = position;
        let length = if merges_taps(geometry) { geometry.axes[2].kernel as isize } else { 1 };
        let inside = (-x).max(0)..(width - x).min(length);
        if inside.is_empty() || !(0..depth).contains(&z) || !(0..height).contains(&y) {
            return self.layer.zeros.as_ptr();
        }
        if inside == (0..length) {
            return source;
        }
        let [start, end, length] =
            [inside.start, inside.end, length].map(|n| n as usize * geometry.channels);
        let patch = *patches;
        // SAFETY: `patches` has room for a run, and `start..end` is in the input.
        unsafe {
            patch.write_bytes(0, length);
            patch.add(start).copy_from_nonoverlapping(source.wrapping_add(start), end - start);
            *patches = patch.add(length);
        }
        patch
    }
}
