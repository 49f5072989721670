//! One axis of a layer, cut into runs of results that a single instruction can make.

use std::ops::Range;

use fewmul_ir::ops::{Axis, Sampling};
use num_integer::gcd;

use super::steps::Steps;
use crate::isa::{Core, Engine, MOST_NEIGHBOURS, PASSES};

/// The most runs on one axis of a resampling. Each pair of runs takes instructions of its own.
const MOST_RUNS: usize = 32;

/// Evenly spaced results with evenly spaced windows.
#[derive(Clone, Debug)]
pub struct Run {
    /// The first result, their number and their distance.
    pub first: usize,
    pub count: usize,
    pub pitch: usize,
    /// Where the first result's first tap lies.
    pub origin: i64,
    pub stride: usize,
    pub dilation: usize,
    /// The layer's taps, in the order of their positions.
    pub taps: Vec<usize>,
    /// How a depthwise layer goes through those of a row, several at a time.
    pub depthwise: Option<Steps>,
}

/// The axes of a layer with at most two, as those of the rows and the columns.
pub fn both_axes(axes: &[Axis]) -> [Axis; 2] {
    [2, 1].map(|back| axes.len().checked_sub(back).map_or(Axis::UNIT, |at| axes[at]))
}

impl Run {
    /// All the windows of an axis.
    pub fn sliding(axis: &Axis) -> Self {
        Self {
            first: 0,
            count: axis.windows,
            pitch: 1,
            origin: -axis.pads[0] as i64,
            // A distance that is never used should not overflow its field.
            stride: if axis.windows > 1 { axis.stride } else { 1 },
            dilation: if axis.kernel > 1 { axis.dilation } else { 1 },
            taps: (0..axis.kernel).collect(),
            depthwise: None,
        }
    }

    /// Each result takes the value at its own position.
    pub fn identity(size: usize) -> Self {
        Self::sliding(&Axis { size, windows: size, ..Axis::UNIT })
    }

    /// The windows of a mean, cut where its divisor changes.
    pub fn by_divisor(axis: &Axis, count_padding: bool) -> Vec<Self> {
        let (whole, windows) = (Self::sliding(axis), Vec::from_iter(0..axis.windows));
        let divisor = |&window: &usize| axis.counted_taps(window, count_padding);
        let alike = windows.chunk_by(|a, b| divisor(a) == divisor(b));
        alike.filter_map(|own| whole.within(&(own[0]..own[0] + own.len()))).collect()
    }

    /// A transposed convolution is a plain one for each phase of its stride, with the taps that reach
    /// that phase. So no zero is inserted or multiplied.
    pub fn phases(axis: &Axis) -> Vec<Self> {
        let phase = |first: usize| {
            let readers = Vec::from_iter(axis.readers(first));
            Self {
                first,
                count: (axis.size - first).div_ceil(axis.stride),
                pitch: axis.stride,
                origin: readers.last().map_or(0, |&(_, window)| window as i64),
                stride: 1,
                dilation: axis.dilation / gcd(axis.dilation, axis.stride),
                taps: readers.iter().rev().map(|&(tap, _)| tap).collect(),
                depthwise: None,
            }
        };
        (0..axis.stride.min(axis.size)).map(phase).collect()
    }

    /// A resampling that takes the nearest value, as the fewest runs of copies, unless those are too many. An
    /// enlargement has one for each phase of its factor, and more where it repeats the map's edge.
    pub fn nearest(sampling: &Sampling) -> Option<Vec<Self>> {
        let source = |at: usize| Some(sampling.taps(at).first()?.0 as i64);
        let sources: Vec<_> = (0..sampling.outputs()).map(source).collect::<Option<_>>()?;
        let with_pitch = |pitch: usize| {
            let mut runs = Vec::new();
            for mut first in 0..pitch {
                while let Some(&origin) = sources.get(first) {
                    let stride = sources.get(first + pitch).map_or(1, |next| next - origin).max(0);
                    let own = sources[first..].iter().step_by(pitch).zip(0..);
                    let count =
                        own.take_while(|&(&source, i)| source == origin + i * stride).count();
                    runs.push(Self {
                        first,
                        count,
                        pitch,
                        origin,
                        stride: stride as usize,
                        ..Self::identity(1)
                    });
                    if runs.len() > MOST_RUNS {
                        return None;
                    }
                    first += count * pitch;
                }
            }
            Some(runs)
        };
        (1..=MOST_RUNS).filter_map(with_pitch).min_by_key(Vec::len)
    }

    /// Gives it the depthwise steps that get through it soonest, for windows with so many `rows`. More
    /// neighbours take fewer steps, but may leave banks for fewer pixels.
    pub fn make_depthwise(&mut self, rows: usize, core: &Core) {
        let timed = |neighbours| {
            let steps = Steps::covering(self.kernel(), [self.stride, self.dilation], neighbours);
            let pixels = core.most_pixels(Engine::Conv, [self.pitch, self.stride], neighbours);
            let lines = (pixels > 0).then(|| self.count.div_ceil(pixels))?;
            Some((lines * (rows * steps.count).max(PASSES), steps))
        };
        let fastest = (1..=MOST_NEIGHBOURS).filter_map(timed).min_by_key(|(cycles, _)| *cycles);
        self.depthwise = Some(fastest.expect("one tap always has a bank").1);
    }

    /// The engine's steps through the taps.
    pub fn steps(&self) -> Steps {
        self.depthwise.unwrap_or(Steps {
            count: self.kernel(),
            dilation: self.dilation,
            neighbours: 0,
        })
    }

    /// A phase that no tap reaches still needs its bias, and gets one tap whose weights are 0.
    pub fn kernel(&self) -> usize {
        self.taps.len().max(1)
    }

    /// The part of the run whose results lie in `results`.
    pub fn within(&self, results: &Range<usize>) -> Option<Self> {
        let before = |at: usize| at.saturating_sub(self.first).div_ceil(self.pitch).min(self.count);
        let (skipped, end) = (before(results.start), before(results.end));
        (skipped < end).then(|| Self {
            first: self.first + skipped * self.pitch,
            count: end - skipped,
            origin: self.origin + (skipped * self.stride) as i64,
            ..self.clone()
        })
    }

    /// The operand's positions from the run's first tap to just past its last.
    pub fn span(&self) -> Range<i64> {
        let length = (self.count - 1) * self.stride + (self.kernel() - 1) * self.dilation + 1;
        self.origin..self.origin + length as i64
    }
}

/// The positions of an operand of this `size` that `results` need. There is always one, even if all
/// the taps lie in the padding, since an instruction has no empty feature map.
pub fn reach(runs: &[Run], results: &Range<usize>, size: usize) -> Range<usize> {
    let spans = runs.iter().filter_map(|run| run.within(results)).map(|run| run.span());
    let all = spans.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or(0..1);
    let start = all.start.clamp(0, size as i64 - 1);
    start as usize..all.end.clamp(start + 1, size as i64) as usize
}
