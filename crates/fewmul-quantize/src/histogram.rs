//! Counts a tensor's values in one pass, and finds the range that rounds them with the least error.

use crate::params::STEPS;

/// The bins on each side of zero. The largest magnitude lies in the outer half of them.
const SIDE: usize = 64;
/// The width to start from. Smaller values are as good as zero.
const NARROWEST: f64 = 1.0 / (1u64 << 60) as f64;
/// A second axis that is longer is most likely a flattened feature map.
const MOST_CHANNELS: usize = 4096;

/// Bins whose width is a power of two, so that they merge exactly when a larger value comes.
#[derive(Clone)]
struct Bins {
    /// By magnitude, for the negative values and for the positive ones. Zero is always exact, and is
    /// not counted.
    sides: [[u64; SIDE]; 2],
    width: f64,
    /// The largest magnitude on each side.
    largest: [f32; 2],
}

impl Bins {
    const EMPTY: Self = Self { sides: [[0; SIDE]; 2], width: NARROWEST, largest: [0.0; 2] };

    fn add(&mut self, values: &[f32]) {
        let larger = |a: f32, b: f32| if b > a { b } else { a };
        let widen = |[below, above]: [f32; 2], &x: &f32| [larger(below, -x), larger(above, x)];
        self.largest = values.iter().fold(self.largest, widen);
        let mut factor = 1.0;
        while f64::from(self.magnitude()) >= self.width * factor * SIDE as f64 {
            factor *= 2.0;
        }
        if factor > 1.0 {
            self.width *= factor;
            for bins in &mut self.sides {
                for at in 1..SIDE {
                    let count = std::mem::take(&mut bins[at]);
                    bins[(at as f64 / factor) as usize] += count;
                }
            }
        }
        let per_width = self.width.recip();
        for &value in values {
            let at = (f64::from(value.abs()) * per_width) as u32;
            self.sides[usize::from(value > 0.0)][at as usize] += u64::from(value != 0.0);
        }
    }

    fn magnitude(&self) -> f32 {
        self.largest[0].max(self.largest[1])
    }
}

/// A tensor's values so far. Each channel is counted apart, because its factor is known only at the end.
#[derive(Default)]
pub struct Histogram {
    channels: Vec<Bins>,
    /// Whether the values of some sample were counted without regard to channels.
    is_mixed: bool,
    /// How many values have been counted, zeros included.
    pub values: usize,
}

impl Histogram {
    /// Counts the values of a tensor, which are finite.
    pub fn add(&mut self, shape: &[usize], values: &[f32]) {
        let count = shape.get(1).copied().filter(|count| (1..=MOST_CHANNELS).contains(count));
        if self.channels.is_empty() {
            self.channels = vec![Bins::EMPTY; count.unwrap_or(1)];
        }
        self.values += values.len();
        self.is_mixed |= count != Some(self.channels.len());
        let run = if self.is_mixed { values.len() } else { shape[2..].iter().product() };
        for (values, channel) in values.chunks(run.max(1)).zip((0..self.channels.len()).cycle()) {
            self.channels[channel].add(values);
        }
    }

    /// The largest magnitude in each channel, if they were told apart.
    pub fn magnitudes(&self) -> Option<Vec<f32>> {
        (!self.is_mixed).then(|| self.channels.iter().map(Bins::magnitude).collect())
    }

    /// How much wider than what was seen a range should be, for the inputs that calibration lacks.
    ///
    /// The largest of n values grows about as log n. The small feature maps of late layers give few
    /// values for each channel, and those channels answer to things that the samples may not show.
    pub fn headroom(&self) -> f64 {
        const ENOUGH_VALUES: f64 = (1 << 18) as f64;
        /// Doubling the range costs one bit.
        const MOST: f64 = 2.0;
        let seen = (self.values / self.channels.len()).max(2) as f64;
        ENOUGH_VALUES.log(seen).clamp(1.0, MOST)
    }

    /// The largest magnitude of all.
    pub fn magnitude(&self) -> f32 {
        self.channels.iter().map(Bins::magnitude).fold(0.0, f32::max)
    }

    /// The least and the greatest of 0 and the values, each times its channel's factor.
    pub fn range(&self, factor: impl Fn(usize) -> f32) -> [f64; 2] {
        let largest = |side: usize| {
            let scaled =
                |(c, bins): (usize, &Bins)| f64::from(bins.largest[side]) * f64::from(factor(c));
            self.channels.iter().enumerate().map(scaled).fold(0.0, f64::max)
        };
        [-largest(0), largest(1)]
    }

    /// The part of [`Self::range`] with the least squared error, of rounding within it and of clipping
    /// beyond it.
    pub fn best_range(&self, factor: impl Fn(usize) -> f32) -> [f64; 2] {
        let range = self.range(&factor);
        let [(below, negatives), (above, positives)] =
            [0, 1].map(|side| self.bounds(side, range[side].abs(), &factor));
        let error = |(low, high): &(&Bound, &Bound)| {
            let step = (low.magnitude + high.magnitude) / STEPS;
            (negatives + positives) * step * step / 12.0 + low.clipping + high.clipping
        };
        let pairs = below.iter().flat_map(|low| above.iter().map(move |high| (low, high)));
        let best = pairs.min_by(|a, b| error(a).total_cmp(&error(b)));
        best.map_or(range, |(low, high)| [-low.magnitude, high.magnitude])
    }

    /// The ends to try on one side, from its whole `reach` down, and the number of values there.
    fn bounds(&self, side: usize, reach: f64, factor: impl Fn(usize) -> f32) -> (Vec<Bound>, f64) {
        const TRIED: usize = 128;
        let unit = reach / TRIED as f64;
        let mut counts = [0.0; TRIED + 1];
        for (channel, bins) in self.channels.iter().enumerate() {
            let filled = bins.sides[side].iter().enumerate().filter(|(_, count)| **count > 0);
            for (at, &count) in filled {
                let centre = ((at as f64 + 0.5) * bins.width).min(bins.largest[side].into());
                let nearest = (centre * f64::from(factor(channel)) / unit).round() as usize;
                counts[nearest] += count as f64;
            }
        }
        let bound = |end: usize| {
            let beyond =
                counts[end..].iter().zip(0..).map(|(count, by)| count * f64::from(by * by));
            Bound { magnitude: end as f64 * unit, clipping: beyond.sum::<f64>() * unit * unit }
        };
        ((1..=TRIED).rev().map(bound).collect(), counts.iter().sum())
    }
}

/// One end of a range.
struct Bound {
    magnitude: f64,
    /// The squared error of the values beyond it.
    clipping: f64,
}
