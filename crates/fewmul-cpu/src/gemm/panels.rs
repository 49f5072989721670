//! Cuts a layer's filters (N) into the panels that the micro-kernel takes.

use crate::{
    isa::{LINE, Registers},
    runtime::share,
};

/// No ISA's micro-kernel takes panels of more filters.
pub const MAX_PANEL_WIDTH: usize = 4 * LINE;

/// How a layer's filters are cut into panels of nearly equal width.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Panels {
    pub filters: usize,
    pub count: usize,
    lanes: usize,
}

/// One of [`Panels`].
#[derive(Clone, Copy, Debug)]
pub struct Panel {
    /// Its first filter.
    pub start: usize,
    /// The lanes in a packed row: whole vectors, with zeros after the last filter.
    pub width: usize,
    pub filters: usize,
}

impl Panels {
    pub fn new(filters: usize, Registers { lanes, max_nr }: Registers) -> Self {
        Self { filters, lanes, count: filters.div_ceil(lanes * max_nr) }
    }

    /// The width of all the panels together.
    pub fn padded(&self) -> usize {
        self.filters.next_multiple_of(self.lanes)
    }

    /// The width of the widest panel.
    pub fn widest(&self) -> usize {
        self.filters.div_ceil(self.lanes).div_ceil(self.count) * self.lanes
    }

    #[inline]
    pub fn get(&self, index: usize) -> Panel {
        let vectors = share(self.filters.div_ceil(self.lanes), self.count, index);
        let (start, width) = (vectors.start * self.lanes, vectors.len() * self.lanes);
        Panel { start, width, filters: width.min(self.filters - start) }
    }
}
