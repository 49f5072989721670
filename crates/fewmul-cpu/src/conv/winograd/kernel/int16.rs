//! The products of a Winograd layer in 16-bit fixed point.
//!
//! The input transform leaves one tile at a time in floats, and it is quantised while it is still in the cache.
//! A worker keeps its tiles in a matrix for each group, point and block.

use super::{Job, Origin, WinogradPlan, Workspace};
use crate::{
    conv::winograd::{MOST_POINTS, int16::Int16Products},
    gemm::{
        Lane, Panel,
        int16::{
            Destination, Int16Gemm, MOST_ROWS, NO_ADDEND, Quantization, is_in_range, quantize_rows,
        },
    },
    isa::{LINE, Simd},
};

// A tile's points are quantised in one call.
const _: () = assert!(MOST_POINTS * MOST_POINTS <= MOST_ROWS);

impl WinogradPlan {
    /// The lanes of one point's quantised rows. An odd number of cache lines keeps a tile's points in different
    /// cache sets.
    pub(super) fn quantized_point_lanes(&self) -> usize {
        let Some(int16) = &self.int16 else { return 0 };
        let lanes = int16.layout.blocks.iter().map(|block| block.matrix_lanes(self.group_rows()));
        (lanes.sum::<usize>().div_ceil(LINE) | 1) * LINE
    }
}

impl Job<'_> {
    /// Quantises the tile that has just been transformed, as one `row`. If it is out of the format's range, its
    /// outputs are left to be summed directly.
    ///
    /// # Safety
    /// `workspace` must be this worker's, and hold that tile's points and the row's flags.
    pub(super) unsafe fn quantize_tile<S: Simd>(
        &self,
        simd: S,
        int16: &Int16Products,
        (origin, row): (Origin, usize),
        workspace: &Workspace,
    ) {
        let (plan, (quantized, stride)) = (&self.layer.plan, workspace.quantized);
        let (k, points) = (plan.k(), plan.points());
        for group in 0..workspace.groups {
            let (inputs, norms) =
                (workspace.inputs.skip(0, group * k), &mut [0.0; MOST_ROWS][..points]);
            let balance = self.weights.at(plan.panels_end + group * k);
            let mut matrix = quantized.at(group * points * stride);
            for block in &int16.layout.blocks {
                let pairs = (matrix.wrapping_add(block.row_at(row, workspace.rows)), stride);
                let scales = (matrix.wrapping_add(row).cast(), stride);
                let job = Quantization { block, balance, pairs, scales, norms };
                // SAFETY: each point has the group's inputs, and a matrix with this row.
                unsafe { quantize_rows(simd, job, |point, _| inputs.at(point, 0)) };
                matrix = matrix.wrapping_add(block.matrix_lanes(workspace.rows));
            }
            // The points of a flat tile cancel, so only the whole tile has to be in range.
            if !is_in_range(norms.iter().sum::<f32>() / points as f32) {
                // SAFETY: the workspace has flags for each row and group.
                let flags = unsafe { &mut *workspace.flags(row, group) };
                flags.direct |= plan.outputs_inside(origin) & !flags.recomputed();
            }
        }
    }

    /// Multiplies the first `tiles` quantised rows by one panel, at every point.
    ///
    /// # Safety
    /// `workspace` must be this worker's and hold those rows, and the layer must have that panel.
    pub(super) unsafe fn gemm_in_int16<S: Simd>(
        &self,
        simd: S,
        int16: &Int16Products,
        tiles: usize,
        (group, Panel { start, width, .. }): (usize, Panel),
        workspace: &Workspace,
    ) {
        let (plan, (quantized, stride)) = (&self.layer.plan, workspace.quantized);
        let filter = group * plan.panels.padded() + start;
        let mut weights =
            self.weights.at(filter * int16.layout.filter_lanes()).cast::<Lane>().cast_const();
        let (end, products) = (self.weights.at(plan.panels_end).cast(), workspace.products);
        for point in 0..plan.points() {
            let sums = products.at(point, 0);
            let gemm = Int16Gemm {
                blocks: &int16.layout.blocks,
                inputs: (quantized.at((group * plan.points() + point) * stride), workspace.rows),
                weights: weights..end,
                width,
                addend: NO_ADDEND,
                partial: (sums, products.row_stride),
                destination: Destination::Scratch(sums, products.row_stride),
            };
            // SAFETY: the workspace has these rows at each point, and `WinogradKernel::new` has asserted the size of
            // the weights.
            weights = unsafe { gemm.run(simd, int16.isa, tiles) };
        }
    }
}
