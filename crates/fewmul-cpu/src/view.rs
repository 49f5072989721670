//! The compiler's strided views, and the form that layers want them in.

pub use fewmul_compiler::view::{BufferId, Layout, View, simplify};

/// A view of `[N, C, ...]` as a list of pixels.
#[derive(Clone, Debug)]
pub struct Pixels {
    pub view: View,
    pub stride: usize,
}

impl Pixels {
    /// # Panics
    /// Unless the view has [`Layout::ChannelsLast`].
    pub fn new(view: View) -> Self {
        Self { stride: view.pixel_stride().expect("the channels are innermost"), view }
    }

    /// Kernels call this, so that a mistake in lowering cannot send them out of bounds.
    pub fn assert_size(&self, pixels: usize, channels: usize) {
        assert_eq!((self.view.elements(), self.view.shape[1]), (pixels * channels, channels));
    }
}

/// Asserts that `view` is `len` consecutive floats, for a kernel that ignores its stride.
#[track_caller]
pub fn assert_flat(view: &View, len: usize) {
    assert!(view.shape == [len] && view.is_unit(0), "{view:?} is not {len} floats in a row");
}
