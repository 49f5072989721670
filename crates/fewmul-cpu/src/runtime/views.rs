//! The forms of views that kernels rely on.

use fewmul_compiler::view::View;

/// A view of `[N, C, ...]` as a list of pixels.
#[derive(Clone, Debug)]
pub struct NhwcView {
    pub view: View,
    pub stride: usize,
}

impl NhwcView {
    /// # Panics
    /// Unless the view has [`Layout::Nhwc`](fewmul_compiler::view::Layout::Nhwc).
    pub fn new(view: View) -> Self {
        Self { stride: view.pixel_stride().expect("the view is NHWC"), view }
    }

    /// Kernels call this, so that a mistake in lowering cannot send them out of bounds.
    pub fn assert_size(&self, pixels: usize, channels: usize) {
        assert_eq!((self.view.elements(), self.view.shape[1]), (pixels * channels, channels));
    }
}

/// Asserts that `view` is `len` consecutive elements, for a kernel that ignores its stride.
#[track_caller]
pub fn assert_flat(view: &View, len: usize) {
    assert!(view.shape == [len] && view.is_unit(0), "{view:?} is not {len} elements in a row");
}

/// How far into `view` the matrix with this row-major `index` over all but the last two axes lies.
pub fn matrix_offset(view: &View, mut index: usize) -> isize {
    let mut offset = 0;
    for (&size, &stride) in view.shape.iter().zip(&view.strides).rev().skip(2) {
        offset += (index % size) as isize * stride;
        index /= size;
    }
    offset
}
