//! Tells which parts of a tensor are too small to share a scale with the others.

use std::collections::BTreeMap;

use fewmul_ir::Tensor;

/// A part that is this many times smaller than its neighbour loses three of its eight bits.
pub const DWARFING: f64 = 8.0;

/// The sums over the finite values of one part.
#[derive(Clone, Copy, Default)]
pub struct Moments {
    count: f64,
    nonzero: f64,
    sum: f64,
    squares: f64,
}

impl Moments {
    pub fn add(&mut self, value: f64) {
        if value.is_finite() {
            let nonzero = f64::from(value != 0.0);
            self.merge(&Self { count: 1.0, nonzero, sum: value, squares: value * value });
        }
    }

    pub fn merge(&mut self, other: &Self) {
        self.count += other.count;
        self.nonzero += other.nonzero;
        self.sum += other.sum;
        self.squares += other.squares;
    }

    fn scaled(&self, factor: f64) -> Self {
        Self { sum: self.sum * factor, squares: self.squares * factor * factor, ..*self }
    }

    /// Whether it has enough values that its norm is not small by chance.
    pub fn is_well_sampled(&self) -> bool {
        self.nonzero >= 32.0
    }

    /// The weight of its relative error. Of a channel that a ReLU erases almost everywhere, only a
    /// tail of small values is left, which any rounding moves by a large share.
    pub fn weight(&self) -> f64 {
        (self.nonzero / self.count.max(1.0)).sqrt()
    }

    /// The relative error to expect from rounding to multiples of `step`. Zeros stay exact.
    pub fn rounding_error(&self, step: f64) -> f64 {
        match self.squares {
            0.0 => 0.0,
            squares => (step * (self.nonzero / 12.0 / squares).sqrt()).min(1.0),
        }
    }

    fn mean_square(&self) -> f64 {
        self.squares / self.count.max(1.0)
    }

    fn variance(&self) -> f64 {
        (self.mean_square() - (self.sum / self.count.max(1.0)).powi(2)).max(0.0)
    }
}

/// For each part, whether another is so much larger that one scale cannot serve both.
///
/// Variances decide. A mean says little, since that of one class's score may be near zero by chance,
/// unless the gap is so wide that hardly a step would be left.
pub fn dwarfed(parts: &[Moments]) -> Vec<bool> {
    const WIDE_GAP: f64 = 128.0;
    const FALSE_ALARMS: f64 = 0.01;
    let count = parts.len() as f64;
    let largest_and_mean = |size: fn(&Moments) -> f64| {
        (parts.iter().map(size).fold(0.0, f64::max), parts.iter().map(size).sum::<f64>() / count)
    };
    let (largest_variance, mean_variance) = largest_and_mean(Moments::variance);
    let (largest_square, mean_square) = largest_and_mean(Moments::mean_square);
    // Chernoff's bound on the lower tail of χ², for any one of the parts.
    let is_significant = |share: f64, draws: f64| {
        count * (share * std::f64::consts::E).powf(draws / 2.0) < FALSE_ALARMS
    };
    // Few samples say little about any one part, but more parts may lie below the gap than chance explains.
    // That is Chernoff's bound on a Poisson tail. A false alarm here costs only a trial.
    let is_below_gap = |part: &Moments| {
        part.nonzero > 0.0 && part.mean_square() * WIDE_GAP.powi(2) < largest_square
    };
    let found = parts.iter().filter(|part| is_below_gap(part)).count() as f64;
    let by_chance = count * (largest_square / mean_square).sqrt() / WIDE_GAP;
    let are_too_many = (std::f64::consts::E * by_chance / found).powf(found) < 0.2;
    let is_dwarfed = |part: &Moments| {
        let (variance, square) = (part.variance(), part.mean_square());
        let is_sure = part.is_well_sampled();
        let varies_little = variance * DWARFING.powi(2) < largest_variance
            && (is_sure || is_significant(variance / mean_variance, part.nonzero - 1.0));
        let is_tiny = is_below_gap(part)
            && (is_sure || are_too_many || is_significant(square / mean_square, 1.0));
        part.nonzero > 0.0 && (varies_little || is_tiny)
    };
    parts.iter().map(is_dwarfed).collect()
}

/// The moments of a tensor's slices along each axis, since parts may be joined on any.
#[derive(Default)]
pub struct Slices {
    /// By the axis and a shape that broadcasts along it. The shapes of the samples may differ.
    axes: BTreeMap<(usize, Vec<usize>), Vec<Moments>>,
    whole: Moments,
}

impl Slices {
    const CHANNELS: usize = 1;

    pub fn add(&mut self, tensor: &Tensor) {
        let values = tensor.values::<f32>().unwrap_or_default();
        let shape = if tensor.shape().is_empty() { &[1] } else { tensor.shape() };
        if values.is_empty() {
            return;
        }
        let last = shape.len() - 1;
        let columns = self.along(last, shape);
        let add_row = |row: &[f32]| {
            let mut moments = Moments::default();
            for (column, &value) in columns.iter_mut().zip(row) {
                column.add(value.into());
                moments.add(value.into());
            }
            moments
        };
        let rows: Vec<_> = values.chunks(shape[last]).map(add_row).collect();
        rows.iter().for_each(|row| self.whole.merge(row));
        for axis in 0..last {
            let (slices, run) = (self.along(axis, shape), shape[axis + 1..last].iter());
            for (at, rows) in rows.chunks(run.product()).enumerate() {
                rows.iter().for_each(|row| slices[at % shape[axis]].merge(row));
            }
        }
    }

    fn along(&mut self, axis: usize, shape: &[usize]) -> &mut [Moments] {
        let mut line = vec![1; shape.len()];
        line[axis] = shape[axis];
        self.axes.entry((axis, line)).or_insert_with(|| vec![Moments::default(); shape[axis]])
    }

    /// The channels of each shape that was seen, each times its factor.
    fn channels(
        &self,
        factor: impl Fn(usize) -> f32,
    ) -> impl Iterator<Item = (&[usize], Vec<Moments>)> {
        let channels = self.axes.iter().filter(|((axis, _), _)| *axis == Self::CHANNELS);
        channels.map(move |((_, line), slices)| {
            let scaled = |(channel, own): (usize, &Moments)| own.scaled(factor(channel).into());
            (&line[..], slices.iter().enumerate().map(scaled).collect())
        })
    }

    /// The moments of all the values, each times its channel's factor.
    pub fn whole(&self, factor: impl Fn(usize) -> f32) -> Moments {
        let mut whole = Moments::default();
        let channels = self.channels(factor).flat_map(|(_, channels)| channels);
        channels.for_each(|channel| whole.merge(&channel));
        if whole.count == 0.0 { self.whole } else { whole }
    }

    /// Masks of the channels that are [`dwarfed`], after each is multiplied by its factor.
    pub fn dwarfed_channels(&self, factor: impl Fn(usize) -> f32) -> Vec<Tensor> {
        let mask = |(line, channels): (_, Vec<_>)| self.mask(Self::CHANNELS, line, &channels);
        self.channels(factor).filter_map(mask).collect()
    }

    /// Masks of the slices along the other axes that are [`dwarfed`].
    pub fn dwarfed_positions(&self) -> Vec<Tensor> {
        let others = self.axes.iter().filter(|((axis, _), _)| *axis != Self::CHANNELS);
        others.filter_map(|((axis, line), slices)| self.mask(*axis, line, slices)).collect()
    }

    /// The mask for one axis, if it selects anything. Where the samples differ in that axis, only a
    /// mask of everything suits them all.
    fn mask(&self, axis: usize, line: &[usize], slices: &[Moments]) -> Option<Tensor> {
        let mask = Some(dwarfed(slices)).filter(|mask| mask.contains(&true))?;
        let differs = |(other, own): &(usize, Vec<usize>)| {
            own.len() != line.len() || *other == axis && own != line
        };
        match self.axes.keys().any(differs) {
            true => Some(Tensor::scalar(true)),
            false => Tensor::new(line, mask).ok(),
        }
    }
}
