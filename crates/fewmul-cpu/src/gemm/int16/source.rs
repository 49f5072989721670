//! Reads a model's weights a panel at a time, for balancing and for packing.

use std::marker::PhantomData;

use fewmul_compiler::view::View;

use crate::{
    gemm::{
        Panel, Panels,
        pack::{PackTask, PanelRows, TASK_CHANNELS},
    },
    runtime::{Address, Frame},
};

/// Weights as the model has them, which are `[group, filter, channel, tap]`.
pub struct PanelSource<'a> {
    view: &'a View,
    start: Address,
    panels: Panels,
    values: PhantomData<&'a [f32]>,
}

impl<'a> PanelSource<'a> {
    pub fn in_frame(frame: &'a Frame, view: &'a View, panels: Panels) -> Self {
        Self { view, start: frame.read(view), panels, values: PhantomData }
    }

    pub fn in_slice(values: &'a [f32], view: &'a View, panels: Panels) -> Self {
        let extent = view.extent();
        assert!(
            extent.start >= 0
                && extent.end as usize <= values.len()
                && view.shape[1] == panels.filters
        );
        let start = Address(values.as_ptr().wrapping_add(view.offset).cast_mut());
        Self { view, start, panels, values: PhantomData }
    }

    /// The group and the panel with this number, counted through all the groups.
    pub fn panel(&self, index: usize) -> (usize, Panel) {
        (index / self.panels.count, self.panels.get(index % self.panels.count))
    }

    /// What `fill` makes of one panel, as `[row][channel][filter]`.
    pub fn in_floats(&self, index: usize, rows: usize, fill: &impl Fn(PackTask)) -> Vec<f32> {
        let ((group, panel), channels) = (self.panel(index), self.view.shape[2]);
        let mut floats = vec![0.0; rows * channels * panel.width];
        let all = Address(floats.as_mut_ptr());
        for first in (0..channels).step_by(TASK_CHANNELS) {
            let source = self.start.at_signed(self.view.distance(&[group, panel.start, first]));
            let start = Address(all.at(first * panel.width));
            let target = PanelRows { start, stride: channels * panel.width };
            let channels = first..channels.min(first + TASK_CHANNELS);
            fill(PackTask { index, panel, channels, source: Address(source), target });
        }
        floats
    }
}
