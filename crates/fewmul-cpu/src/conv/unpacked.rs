//! A layer's weights as the model has them, for the outputs that Winograd or int16 has to compute directly in fp32.
//!
//! Those are rare, so no second packed form is kept. A task packs what it needs into scratch memory.

#![allow(unsafe_code)]

use std::ops::Range;

use fewmul_compiler::{
    filters::FilterTraits,
    geometry::Geometry,
    lowering::{Emit, Storage},
    view::{Layout, View},
};
use fewmul_ir::DType;

use crate::{
    builder::Builder,
    gemm::{
        Panel,
        pack::{PanelRows, Strides, rearrange},
    },
    isa::Simd,
    runtime::{Address, Frame, Kernel},
};

/// The weights, and how they are known to suit the algorithm. Only Winograd in fp32 takes any that are not constant.
#[derive(Clone, Debug)]
pub struct Unpacked {
    /// `[group, filter, channel, tap]`, with any strides.
    view: View,
    provenance: Provenance,
}

/// Where a layer's weights come from.
#[derive(Clone, Debug)]
enum Provenance {
    /// A constant of the model, which planning has inspected.
    Constant,
    /// An operand that the caller has inspected.
    Inspected,
    /// A tensor that changes with each run. An [`Inspect`] kernel sets this bool if it does not suit Winograd.
    Computed(View),
}

impl Unpacked {
    /// Weights that are not constant get an [`Inspect`] kernel.
    pub fn new(builder: &mut Builder, view: View) -> Self {
        if let Storage::Constant(_) = builder.code.buffer(&view).storage {
            return Self { view, provenance: Provenance::Constant };
        }
        let is_declined = builder.allocate(&[1], Layout::Nchw, DType::Bool);
        builder.emit(Inspect { weights: view.clone(), is_declined: is_declined.clone() });
        Self { view, provenance: Provenance::Computed(is_declined) }
    }

    /// Weights that the caller has found to suit Winograd.
    pub fn inspected(view: &View) -> Self {
        Self { view: view.clone(), provenance: Provenance::Inspected }
    }

    pub fn assert_size(&self, geometry: &Geometry) {
        assert_eq!(self.view.shape, geometry.filter_shape());
    }

    /// The views that have to be kept alive. A constant is left out, since the memory limit has been charged
    /// for it with the model.
    pub fn views(&self) -> Vec<&View> {
        match &self.provenance {
            Provenance::Constant => Vec::new(),
            Provenance::Inspected => vec![&self.view],
            Provenance::Computed(is_declined) => vec![&self.view, is_declined],
        }
    }

    pub fn bind(&self, frame: &Frame) -> UnpackedWeights<'_> {
        let is_declined = match &self.provenance {
            // SAFETY: `Inspect` has written this bool, and no kernel writes it while this one runs.
            Provenance::Computed(is_declined) => unsafe { *frame.read(is_declined).at(0) },
            _ => false,
        };
        UnpackedWeights { view: &self.view, start: frame.read(&self.view), is_declined }
    }
}

/// [`Unpacked`] weights with their address.
#[derive(Clone, Copy)]
pub struct UnpackedWeights<'a> {
    view: &'a View,
    start: Address,
    /// Whether this run's weights do not suit Winograd, so that every output is computed directly.
    pub is_declined: bool,
}

impl UnpackedWeights<'_> {
    /// Packs some channels of one panel as `[tap][channel][filter]`.
    ///
    /// # Safety
    /// The weights must have that group, panel and channels, and `target` must have room for them.
    pub unsafe fn pack<S: Simd>(
        &self,
        simd: S,
        group: usize,
        panel: Panel,
        channels: Range<usize>,
        target: Address,
    ) {
        let source = self.first(group, panel, channels.start);
        let rows = PanelRows { start: target, stride: channels.len() * panel.width };
        // SAFETY: `source` is at the panel's first filter and channel, within the view that `bind` checked.
        unsafe { rearrange(simd, Strides::of(self.view), panel, channels.len(), source, rows) };
    }

    /// As [`Self::pack`], but ONNX's order becomes `[channel][tap][filter]`, which is one transposition of
    /// whole vectors. Gives the rows from one tap to the next, and from one channel to the next.
    ///
    /// # Safety
    /// As for [`Self::pack`].
    pub unsafe fn pack_in_any_order<S: Simd>(
        &self,
        simd: S,
        group: usize,
        panel: Panel,
        channels: Range<usize>,
        target: Address,
    ) -> [usize; 2] {
        let (strides, count) = (Strides::of(self.view), channels.len());
        if (strides.by_channel, strides.by_tap) != (strides.taps as isize, 1) {
            // SAFETY: the weights have that group, panel and channels, and `target` has room for them.
            unsafe { self.pack(simd, group, panel, channels, target) };
            return [count, 1];
        }
        let (source, run) = (self.first(group, panel, channels.start), count * strides.taps);
        let rows = PanelRows { start: target, stride: run * panel.width };
        // SAFETY: each filter's taps on these channels are one run, within the view that `bind` checked.
        unsafe {
            rearrange(simd, Strides { taps: 1, by_channel: 1, ..strides }, panel, run, source, rows)
        };
        [1, strides.taps]
    }

    /// Packs some of the rows that a whole panel would have, which are `[tap][channel]`.
    ///
    /// # Safety
    /// The weights must have that group, panel and rows, and `target` must have room for them.
    pub unsafe fn pack_rows<S: Simd>(
        &self,
        simd: S,
        group: usize,
        panel: Panel,
        rows: Range<usize>,
        target: Address,
    ) {
        let (strides, channels) =
            (Strides { taps: 1, ..Strides::of(self.view) }, self.view.shape[2]);
        let mut row = rows.start;
        while row < rows.end {
            let (tap, channel) = (row / channels, row % channels);
            let count = (channels - channel).min(rows.end - row);
            let source = self.first(group, panel, channel).at_signed(tap as isize * strides.by_tap);
            let to = PanelRows {
                start: Address(target.at((row - rows.start) * panel.width)),
                stride: 0,
            };
            // SAFETY: the source is at one tap of these channels, within the view that `bind` checked.
            unsafe { rearrange(simd, strides, panel, count, Address(source), to) };
            row += count;
        }
    }

    fn first(&self, group: usize, panel: Panel, channel: usize) -> Address {
        Address(self.start.at_signed(self.view.distance(&[group, panel.start, channel])))
    }
}

/// Decides on each run whether weights that are not constant suit Winograd.
struct Inspect {
    weights: View,
    /// One bool, which is set if they do not.
    is_declined: View,
}

impl Kernel for Inspect {
    fn views(&self) -> Vec<&View> {
        vec![&self.weights, &self.is_declined]
    }

    fn run(&self, frame: &Frame) {
        let extent = self.weights.extent();
        let view =
            View { offset: self.weights.offset - extent.start as usize, ..self.weights.clone() };
        let start = frame.read(&self.weights).at_signed(-(view.offset as isize));
        // SAFETY: `read` has checked that the extent lies in its buffer, and no task is running.
        let values = unsafe { std::slice::from_raw_parts(start, extent.len()) };
        let reason = FilterTraits::of(values, &view).decline_reason();
        // SAFETY: `write` has checked the one bool, which is this kernel's result.
        unsafe { *frame.write(&self.is_declined).at(0) = reason.is_some() };
    }
}
