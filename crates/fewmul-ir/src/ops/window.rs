//! The geometry that convolution and pooling share.

use std::ops::Range;

use crate::{Fault, error::require};

/// The largest stride, dilation or pad. With the limit on tensor size, no position overflows.
const MAX_STEP: usize = 1 << 24;

/// How the input's edges are extended.
#[derive(Clone, Debug, PartialEq)]
pub enum Padding {
    /// The amounts before and after each spatial axis. An empty list means none.
    Explicit(Vec<[usize; 2]>),
    /// Enough that only the stride changes the size. An odd unit goes after the axis.
    SameUpper,
    /// As `SameUpper`, but an odd unit goes before the axis.
    SameLower,
}

impl Default for Padding {
    fn default() -> Self {
        Self::Explicit(Vec::new())
    }
}

/// How a kernel slides over the spatial axes. An empty list means 1 on every axis.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Window {
    /// The distance between neighbouring windows.
    pub strides: Vec<usize>,
    /// The distance between a window's taps.
    pub dilations: Vec<usize>,
    /// How the input's edges are extended.
    pub padding: Padding,
}

/// A window on one axis of known size.
///
/// Window `w` has tap `t` at `w * stride + t * dilation - pads[0]`. A transposed convolution is
/// the adjoint: its input has the windows, and its output the positions.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Axis {
    /// The number of positions.
    pub size: usize,
    /// The number of windows.
    pub windows: usize,
    /// The taps in a window.
    pub kernel: usize,
    /// The distance between neighbouring windows.
    pub stride: usize,
    /// The distance between a window's taps.
    pub dilation: usize,
    /// The padding before and after. Only a transposed convolution's can be negative.
    pub pads: [isize; 2],
}

impl Axis {
    /// An axis of one position, for lifting a problem to more dimensions.
    pub const UNIT: Self =
        Self { size: 1, windows: 1, kernel: 1, stride: 1, dilation: 1, pads: [0; 2] };

    /// The distance from a window's first tap to just past its last.
    pub fn span(&self) -> usize {
        (self.kernel - 1) * self.dilation + 1
    }

    /// Where a tap lies, which may be in the padding.
    #[inline]
    pub fn position(&self, window: usize, tap: usize) -> isize {
        (window * self.stride + tap * self.dilation) as isize - self.pads[0]
    }

    /// Where a tap lies, unless that is in the padding.
    #[inline]
    pub fn inside(&self, window: usize, tap: usize) -> Option<usize> {
        usize::try_from(self.position(window, tap)).ok().filter(|&at| at < self.size)
    }

    /// The taps of a window that lie within `positions`.
    #[inline]
    pub fn taps_within(&self, window: usize, positions: Range<isize>) -> Range<usize> {
        let reaching = |position: isize| {
            let distance = (position - self.position(window, 0)).max(0) as usize;
            distance.div_ceil(self.dilation).min(self.kernel)
        };
        reaching(positions.start)..reaching(positions.end)
    }

    /// Each tap of a window that is not in the padding, and where it lies.
    #[inline]
    pub fn taps_inside(
        &self,
        window: usize,
    ) -> impl Iterator<Item = (usize, usize)> + Clone + use<> {
        let axis = *self;
        let taps = self.taps_within(window, 0..self.size as isize);
        taps.map(move |tap| (tap, axis.position(window, tap) as usize))
    }

    /// How many of a window's taps count towards an average.
    pub fn counted_taps(&self, window: usize, count_padding: bool) -> usize {
        let [before, after] = if count_padding { self.pads } else { [0; 2] };
        self.taps_within(window, -before..self.size as isize + after).len()
    }

    /// The taps that may read a position, each with its window, which need not exist. They are the
    /// taps that a transposed convolution has for that output.
    #[inline]
    pub fn readers(&self, position: usize) -> impl Iterator<Item = (usize, isize)> {
        let stride = self.stride as isize;
        (0..self.kernel)
            .map(move |tap| (tap, position as isize - self.position(0, tap)))
            .filter(move |(_, distance)| distance % stride == 0)
            .map(move |(tap, distance)| (tap, distance / stride))
    }

    /// Whether some window lies wholly in the padding.
    pub fn has_empty_window(&self) -> bool {
        (0..self.windows).any(|window| self.counted_taps(window, false) == 0)
    }
}

/// How many taps count towards the average of the window with the row-major index `window`.
pub(super) fn counted_taps_of(axes: &[Axis], window: usize, count_padding: bool) -> usize {
    let Some((last, outer)) = axes.split_last() else { return 1 };
    last.counted_taps(window % last.windows, count_padding)
        * counted_taps_of(outer, window / last.windows, count_padding)
}

/// The row-major index and position of each tap that is not in the padding, for the window with the
/// row-major index `window`.
pub(super) fn taps_of(axes: &[Axis], window: usize) -> Vec<(usize, usize)> {
    let Some((last, outer)) = axes.split_last() else { return vec![(0, 0)] };
    let inner = last.taps_inside(window % last.windows);
    let extend = |(tap, at): (usize, usize)| {
        inner.clone().map(move |(t, a)| (tap * last.kernel + t, at * last.size + a))
    };
    taps_of(outer, window / last.windows).into_iter().flat_map(extend).collect()
}

pub(super) fn check_rank(rank: usize) -> Result<(), Fault> {
    require!((1..=3).contains(&rank), Unsupported, "{rank} spatial axes; 1 to 3 are supported");
    Ok(())
}

/// Which window of an axis may hang over the padded edge, by less than a stride.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Overhang {
    None,
    /// The first, if the axis is too short for it.
    OnlyWindow,
    LastWindow,
}

impl Window {
    /// One axis for each size of `kernel`, with only the attributes filled in.
    pub(super) fn attributes(&self, kernel: &[usize]) -> Result<Vec<Axis>, Fault> {
        let (rank, Self { strides, dilations, padding }) = (kernel.len(), self);
        let pads: &[_] = if let Padding::Explicit(pads) = padding { pads } else { &[] };
        let counts = [strides.len(), dilations.len(), pads.len()];
        for (name, count) in ["strides", "dilations", "pads"].into_iter().zip(counts) {
            let fits = count == 0 || count == rank;
            require!(fits, Shape, "{name} are given for {count} axes, but there are {rank}");
        }
        let lists = [("kernel sizes", kernel), ("strides", strides), ("dilations", dilations)];
        for (name, values) in lists {
            let fits = values.iter().all(|value| (1..=MAX_STEP).contains(value));
            require!(fits, Value, "{name} {values:?} must be between 1 and {MAX_STEP}");
        }
        let fits = pads.as_flattened().iter().all(|&pad| pad <= MAX_STEP);
        require!(fits, Value, "pads {pads:?} must be at most {MAX_STEP}");
        let axis = |(i, &kernel): (usize, &usize)| Axis {
            kernel,
            stride: *self.strides.get(i).unwrap_or(&1),
            dilation: *self.dilations.get(i).unwrap_or(&1),
            pads: pads.get(i).map_or([0; 2], |pads| pads.map(|pad| pad as isize)),
            ..Axis::UNIT
        };
        Ok(kernel.iter().enumerate().map(axis).collect())
    }

    /// Shares `total` units of automatic padding between an axis's two ends.
    pub(super) fn split(&self, total: isize) -> [isize; 2] {
        let half = total / 2;
        if self.padding == Padding::SameUpper { [half, total - half] } else { [total - half, half] }
    }

    /// Slides `kernel` over `sizes`.
    pub(super) fn slide(
        &self,
        sizes: &[usize],
        kernel: &[usize],
        overhang: Overhang,
    ) -> Result<Vec<Axis>, Fault> {
        let fits = sizes.len() == kernel.len();
        require!(fits, Shape, "a kernel of {kernel:?} does not suit a map of {sizes:?}");
        check_rank(kernel.len())?;
        let mut axes = self.attributes(kernel)?;
        for (axis, &size) in axes.iter_mut().zip(sizes) {
            require!(size > 0, Shape, "the map {sizes:?} is empty");
            axis.size = size;
            if !matches!(self.padding, Padding::Explicit(_)) {
                let needed = (size.div_ceil(axis.stride) - 1) * axis.stride + axis.span();
                axis.pads = self.split(needed.saturating_sub(size) as isize);
            }
            let padded = size + (axis.pads[0] + axis.pads[1]) as usize;
            let ceil = overhang == Overhang::LastWindow
                || overhang == Overhang::OnlyWindow && padded < axis.span();
            let room = padded + if ceil { axis.stride - 1 } else { 0 };
            let fits = room >= axis.span();
            require!(fits, Shape, "the map {sizes:?} is too small for a kernel of {kernel:?}");
            axis.windows = (room - axis.span()) / axis.stride + 1;
            if ceil && axis.position(axis.windows - 1, 0) >= size as isize {
                axis.windows -= 1;
            }
        }
        Ok(axes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_counts_the_taps_of_all_its_axes() {
        let window =
            Window { padding: Padding::Explicit(vec![[1, 0], [0, 2]]), ..Window::default() };
        let axes = window.slide(&[2, 2], &[2, 2], Overhang::None).unwrap();
        let counts = |padded| Vec::from_iter((0..6).map(|at| counted_taps_of(&axes, at, padded)));
        assert_eq!((counts(false), counts(true)), (vec![2, 1, 0, 4, 2, 0], vec![4; 6]));
        assert_eq!(Vec::from_iter(axes.iter().map(Axis::has_empty_window)), [false, true]);
    }
}
