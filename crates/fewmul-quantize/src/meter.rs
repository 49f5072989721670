//! Measures how far some tensors are from the float model's: each as a whole, and part by part.
//!
//! The L2 error of a whole tensor is that of its largest values. Beside boxes of 0 to 640, scores of
//! 0 to 1 could all be lost without changing it.

use std::collections::HashMap;

use fewmul_ir::{Graph, NodeId, Tensor, index, reference::Distance};

use crate::{
    Runner,
    moments::{self, Moments},
    origins::{Origin, Part, Tracer},
};

/// The measured samples, and what the float model gives for them.
pub struct Meter<'a, R: Runner> {
    runner: &'a R,
    samples: &'a [Vec<Tensor>],
    gauges: Vec<Gauge>,
}

/// What is expected of one tensor.
#[derive(Default)]
struct Gauge {
    /// For each sample, the values, and the channel of each if they are floats.
    samples: Vec<(Tensor, Vec<u32>)>,
    channels: Vec<Region>,
    channel_numbers: HashMap<Origin, u32>,
    parts: Vec<Region>,
    /// All probabilities count as one part, since they have one scale by nature.
    part_numbers: HashMap<Option<Part>, usize>,
}

/// A channel or a part.
struct Region {
    /// The number of the part that it is, or is in.
    part: usize,
    source: NodeId,
    is_probability: bool,
    moments: Moments,
}

/// The errors of one tensor.
pub struct Reading<'a> {
    gauge: &'a Gauge,
    whole: Distance,
    parts: Vec<Distance>,
    channels: Vec<Distance>,
}

/// The number of a part or a channel.
#[derive(Clone, Copy)]
enum Place {
    Part(usize),
    Channel(usize),
}

impl<'a, R: Runner> Meter<'a, R> {
    pub fn new(
        runner: &'a R,
        graph: &Graph,
        targets: &[NodeId],
        samples: &'a [Vec<Tensor>],
    ) -> Result<Self, R::Error> {
        let mut tracer = Tracer::new(runner, graph, targets)?;
        let mut gauges: Vec<_> = targets.iter().map(|_| Gauge::default()).collect();
        for sample in samples {
            let (values, labels) = tracer.run(runner, sample)?;
            for (gauge, id) in gauges.iter_mut().zip(targets) {
                let labels = labels[id].values::<f32>().unwrap_or_default();
                gauge.expect(&values.inner[id], labels.iter().map(|&label| tracer.origin(label)));
            }
        }
        Ok(Self { runner, samples, gauges })
    }

    /// Runs a graph whose outputs stand for the targets.
    pub fn measure(&self, graph: &Graph) -> Result<Vec<Reading<'_>>, R::Error> {
        let program = self.runner.load(graph)?;
        let mut readings: Vec<_> = self.gauges.iter().map(Reading::new).collect();
        for (at, sample) in self.samples.iter().enumerate() {
            let inputs: Vec<_> = sample.iter().map(Tensor::view).collect();
            let found = self.runner.run(&program, &inputs)?;
            readings.iter_mut().zip(&found).for_each(|(reading, found)| reading.add(at, found));
        }
        Ok(readings)
    }
}

impl Gauge {
    fn expect(&mut self, tensor: &Tensor, origins: impl Iterator<Item = Origin>) {
        let (mut channels, mut last) = (Vec::new(), None);
        if tensor.dtype().is_float() {
            for (value, origin) in tensor.view().floats().zip(origins) {
                let known = last.filter(|&(same, _)| same == origin);
                let (_, number) =
                    *last.insert(known.unwrap_or_else(|| (origin, self.number(origin))));
                let channel = &mut self.channels[number as usize];
                channel.moments.add(value);
                self.parts[channel.part].moments.add(value);
                channels.push(number);
            }
        }
        self.samples.push((tensor.clone(), channels));
    }

    fn number(&mut self, origin: Origin) -> u32 {
        let Part { source, is_probability, .. } = origin.part;
        let region = |part| Region { part, source, is_probability, moments: Moments::default() };
        let key = Some(origin.part).filter(|_| !is_probability);
        let part = *self.part_numbers.entry(key).or_insert_with(|| {
            self.parts.push(region(self.parts.len()));
            self.parts.len() - 1
        });
        *self.channel_numbers.entry(origin).or_insert_with(|| {
            self.channels.push(region(part));
            self.channels.len() as u32 - 1
        })
    }

    fn region(&self, place: Place) -> &Region {
        match place {
            Place::Part(at) => &self.parts[at],
            Place::Channel(at) => &self.channels[at],
        }
    }

    /// The least box around a region, as a NumPy index, in the first sample that has any of it.
    fn bounds(&self, place: Place) -> Option<String> {
        let is_inside = |channel: u32| match place {
            Place::Part(at) => self.channels[channel as usize].part == at,
            Place::Channel(at) => channel as usize == at,
        };
        let (tensor, channels) =
            self.samples.iter().find(|(_, channels)| channels.iter().any(|&c| is_inside(c)))?;
        let span = |(&size, stride): (&usize, usize)| {
            let offsets = (0..channels.len()).filter(|&offset| is_inside(channels[offset]));
            let positions = offsets.map(|offset| offset / stride % size);
            let (first, last) = positions.fold((size, 0), |(a, b), at| (a.min(at), b.max(at)));
            match last + 1 - first {
                length if length == size => ":".to_owned(),
                1 => first.to_string(),
                _ => format!("{first}:{}", last + 1),
            }
        };
        let axes = tensor.shape().iter().zip(index::strides(tensor.shape()));
        Some(format!("[{}]", Vec::from_iter(axes.map(span)).join(", ")))
    }
}

impl<'a> Reading<'a> {
    fn new(gauge: &'a Gauge) -> Self {
        // A class that never occurs has probabilities near 0, whose relative error means nothing. So
        // each channel of probabilities counts as having had one certain answer more.
        let channel = |channel: &Region| {
            let (mut distance, certain) = (Distance::default(), f64::from(channel.is_probability));
            distance.add(certain, certain);
            distance
        };
        let parts = vec![Distance::default(); gauge.parts.len()];
        let channels = gauge.channels.iter().map(channel).collect();
        Self { gauge, whole: Distance::default(), parts, channels }
    }

    /// Adds what was found for the sample of this number.
    fn add(&mut self, sample: usize, found: &Tensor) {
        let (expected, channels) = &self.gauge.samples[sample];
        self.whole.add_tensors(found.view(), expected.view());
        if found.shape() == expected.shape() {
            let pairs = found.view().floats().zip(expected.view().floats());
            for ((found, expected), &channel) in pairs.zip(channels) {
                self.channels[channel as usize].add(found, expected);
                self.parts[self.gauge.channels[channel as usize].part].add(found, expected);
            }
        }
    }

    /// The error of all the elements together.
    pub fn whole(&self) -> f64 {
        self.whole.relative()
    }

    /// The largest error of the whole, a part or a channel.
    pub fn worst(&self) -> f64 {
        self.worst_region().map_or(self.whole(), |(error, _)| error)
    }

    /// Where the largest error is and which node computed it, unless it is the whole.
    pub fn worst_place(&self) -> Option<(String, NodeId)> {
        let (_, place) = self.worst_region()?;
        Some((self.gauge.bounds(place)?, self.gauge.region(place).source))
    }

    /// The largest error that a shared scale could be to blame for.
    pub fn damage(&self) -> f64 {
        let weighted = |(error, place)| error * self.gauge.region(place).moments.weight();
        self.errors(|_| false).map(weighted).fold(self.whole(), f64::max)
    }

    fn worst_region(&self) -> Option<(f64, Place)> {
        let worse =
            self.errors(Moments::is_well_sampled).filter(|(error, _)| *error > self.whole());
        // Of equals the first, since a part says more than one of its channels.
        worse.reduce(|worst, next| if next.0 > worst.0 { next } else { worst })
    }

    /// The errors of the parts, of the dwarfed channels, and of those that `also` selects. What is
    /// all zeros has no relative error.
    fn errors(&self, also: fn(&Moments) -> bool) -> impl Iterator<Item = (f64, Place)> {
        let moments: Vec<_> = self.gauge.channels.iter().map(|channel| channel.moments).collect();
        let dwarfed = moments::dwarfed(&moments);
        let parts = (0..self.parts.len()).filter(|&at| self.gauge.parts[at].moments.weight() > 0.0);
        let channels = (0..moments.len()).filter(move |&at| dwarfed[at] || also(&moments[at]));
        let parts = parts.map(|at| (self.parts[at].relative(), Place::Part(at)));
        parts.chain(channels.map(|at| (self.channels[at].relative(), Place::Channel(at))))
    }
}
