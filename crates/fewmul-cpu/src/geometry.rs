//! The compiler's description of a layer, and what only this back end asks about one.

pub use fewmul_compiler::geometry::{Geometry, windows_with};
use fewmul_ir::ops::Axis;

/// Whether a row of taps is read as one run of memory. With few channels, a run for each tap
/// would be too short to pay for its pointers. The input's pixels must then have no gaps.
pub fn merges_taps(geometry: &Geometry) -> bool {
    let Axis { kernel, dilation, .. } = geometry.axes[2];
    !geometry.transposed
        && geometry.groups == 1
        && geometry.channels < 16
        && kernel > 1
        && dilation == 1
}
