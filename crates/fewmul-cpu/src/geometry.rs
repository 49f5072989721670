//! One description for every convolution, pooling and dense layer.

use std::ops::Range;

use fewmul_ir::ops::Axis;

/// A layer's sizes, lifted to three spatial axes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Geometry {
    pub batch: usize,
    pub groups: usize,
    /// The input channels of one group.
    pub channels: usize,
    /// The output channels of one group.
    pub filters: usize,
    pub axes: [Axis; 3],
    /// Whether the input has the windows and the output the positions.
    pub transposed: bool,
}

impl Geometry {
    /// `input` and `output` are the shapes `[N, C, ...]` and `[N, K, ...]`.
    pub fn new(input: &[usize], output: &[usize], groups: usize, axes: &[Axis]) -> Self {
        let mut lifted = [Axis::UNIT; 3];
        lifted[3 - axes.len()..].copy_from_slice(axes);
        let (channels, filters) = (input[1] / groups, output[1] / groups);
        Self { batch: input[0], groups, channels, filters, axes: lifted, transposed: false }
    }

    pub fn taps(&self) -> usize {
        self.axes.iter().map(|axis| axis.kernel).product()
    }

    pub fn input_sizes(&self) -> [usize; 3] {
        self.axes.map(|axis| if self.transposed { axis.windows } else { axis.size })
    }

    pub fn output_sizes(&self) -> [usize; 3] {
        self.axes.map(|axis| if self.transposed { axis.size } else { axis.windows })
    }

    pub fn input_pixels(&self) -> usize {
        self.batch * self.input_sizes().iter().product::<usize>()
    }

    pub fn output_pixels(&self) -> usize {
        self.batch * self.output_sizes().iter().product::<usize>()
    }

    /// A transposed layer has one for each output position modulo the stride.
    pub fn phases(&self) -> usize {
        match self.transposed {
            true => self.axes.iter().map(|axis| axis.stride.min(axis.size)).product(),
            false => 1,
        }
    }

    /// The share of all the windows' taps that do not lie in the padding.
    pub fn share_inside(&self) -> f64 {
        let share = |axis: &Axis| {
            let inside: usize = (0..axis.kernel).map(|tap| windows_with(axis, tap).len()).sum();
            inside as f64 / axis.kernel as f64 / axis.windows as f64
        };
        self.axes.iter().map(share).product()
    }

    /// Whether each channel has a filter of its own.
    pub fn is_depthwise(&self) -> bool {
        !self.transposed && self.groups > 1 && self.channels == 1 && self.filters == 1
    }

    /// Whether output pixel `i` reads input pixel `i` and no other.
    pub fn is_pointwise(&self) -> bool {
        let plain =
            |a: &Axis| (a.kernel, a.stride, a.pads) == (1, 1, [0; 2]) && a.size == a.windows;
        self.axes.iter().all(plain)
    }

    /// Whether a row of taps is read as one run of memory. With few channels, a run for each tap
    /// would be too short to pay for its pointers. The input's pixels must then have no gaps.
    pub fn merges_taps(&self) -> bool {
        let Axis { kernel, dilation, .. } = self.axes[2];
        !self.transposed && self.groups == 1 && self.channels < 16 && kernel > 1 && dilation == 1
    }
}

/// The windows for which `tap` does not lie in the padding.
pub fn windows_with(axis: &Axis, tap: usize) -> Range<usize> {
    let reaching = |position: isize| {
        ((position - axis.position(0, tap)).max(0) as usize).div_ceil(axis.stride).min(axis.windows)
    };
    reaching(0)..reaching(axis.size as isize)
}
