//! Prices a chain of layers that runs in strips, and picks their height.

use fewmul_compiler::geometry::Geometry;

use super::rows::{LayerRows, Part, parts};
use crate::{
    conv::{Algorithm, Config, Layer},
    cost::{FLOAT, Machine, overlapped},
};

/// The heights to try, in the last layer's blocks, besides those that share the rows evenly.
const HEIGHTS: [usize; 4] = [1, 2, 4, 8];
/// A plan keeps a table for each strip of an image, so a very tall one gets higher strips.
const MOST_STRIPS: usize = 2048;
/// A strip's own rows may fill the private cache this many times, unless it cannot be lower.
const MOST_CACHES: f64 = 4.0;

pub type Chain = [(Layer, Algorithm)];

/// A chain in strips of one height.
pub struct Cut<'a> {
    pub machine: &'a Machine,
    pub chain: &'a Chain,
    pub rows: Vec<LayerRows>,
    pub height: usize,
    /// The strips of the whole batch.
    pub count: usize,
    /// The layers' parts when a worker starts in the middle of the feature map.
    start: Vec<Part>,
    /// The size of the buffers between the layers.
    buffer_bytes: f64,
    /// One core, while it works through the strips.
    core: Machine,
}

impl<'a> Cut<'a> {
    pub fn new(machine: &'a Machine, chain: &'a Chain, height: usize) -> Self {
        let layers: Vec<_> = chain.iter().map(rows_of).collect();
        let last = &layers[layers.len() - 1];
        let total = last.stored_sizes()[0];
        let height = height.min(total).next_multiple_of(last.unit());
        let first = (total.div_ceil(height) - 1) / 2 * height;
        let count = total.div_ceil(height) * last.geometry.batch;
        let start = parts(&layers, first..total.min(first + height), false);
        let element = chain[0].0.dtypes[0].bytes();
        let buffer = |i: usize| (start[i].stored.len() * layers[i].row_length() * element) as f64;
        let buffer_bytes: f64 = (0..layers.len() - 1).map(buffer).sum();
        let passing = buffer_bytes + outer_bytes(chain) / count as f64;
        let core = machine.in_strips(passing + weight_bytes(machine, chain) as f64);
        Self { machine, chain, rows: layers, height, count, start, buffer_bytes, core }
    }

    /// The fastest way to cut `chain`, and its seconds.
    pub fn best(machine: &'a Machine, chain: &'a Chain) -> (Self, f64) {
        let last = rows_of(&chain[chain.len() - 1]);
        let blocks = last.stored_sizes()[0].div_ceil(last.unit());
        let even = [1, 2]
            .map(|each| blocks.div_ceil((each * machine.threads).div_ceil(last.geometry.batch)));
        let lowest = blocks.div_ceil(MOST_STRIPS);
        let heights = HEIGHTS.map(|height| height * lowest).into_iter().chain(even);
        let mut heights: Vec<_> =
            heights.filter(|height| (lowest..=blocks).contains(height)).collect();
        heights.sort_unstable();
        heights.dedup();
        let cuts =
            heights.into_iter().map(|height| Self::new(machine, chain, height * last.unit()));
        let fit = cuts.filter(|cut| {
            cut.height == lowest * last.unit()
                || cut.buffer_bytes <= MOST_CACHES * machine.private_cache
        });
        let timed = fit.map(|cut| (cut.seconds(), cut)).min_by(|a, b| a.0.total_cmp(&b.0));
        timed.map(|(seconds, cut)| (cut, seconds)).expect("the lowest strips always count")
    }

    /// As [`Machine::busiest_share`], but the last strip of a feature map may be short.
    fn busiest_share(&self) -> f64 {
        let last = &self.rows[self.rows.len() - 1];
        let rows = last.stored_sizes()[0] * last.geometry.batch;
        ((self.count.div_ceil(self.machine.threads) * self.height) as f64 / rows as f64).min(1.0)
    }

    /// The busiest thread's seconds for one layer.
    fn layer_seconds(&self, i: usize) -> f64 {
        let (layer, batch) = (&self.rows[i], self.rows[i].geometry.batch);
        let total = layer.stored_sizes()[0];
        let rows = (total * batch).div_ceil(self.count).next_multiple_of(layer.unit()).min(total);
        let middle = (total - rows) / 2 / layer.unit() * layer.unit();
        let (_, seconds) =
            self.chain[i].1.estimate(&self.core, &layer.cut(&layer.part(middle..middle + rows)));
        let calls = (total.next_multiple_of(layer.unit()) * batch) as f64
            / rows.next_multiple_of(layer.unit()) as f64;
        // A thread starts on its own share, and again whenever it helps another.
        let starts = match self.machine.threads {
            1 => 0.0,
            threads if self.count <= threads => 0.5,
            _ => 1.5,
        };
        let is_inner = i + 1 < self.rows.len();
        let overlap = if is_inner { self.start[i].stored.len().saturating_sub(rows) } else { 0 };
        seconds * (calls * self.busiest_share() + starts * overlap as f64 / rows as f64)
    }

    fn seconds(&self) -> f64 {
        let (machine, layers) =
            (self.machine, (0..self.chain.len()).map(|i| self.layer_seconds(i)));
        let inner: f64 = self.chain[1..].iter().map(|(layer, _)| layer.input_bytes()).sum();
        let traffic = machine.map_traffic(outer_bytes(self.chain))
            + self.core.map_traffic(2.0 * inner) * self.busiest_share();
        // Every thread fetches all the weights.
        let weights = machine.first_read(weight_bytes(machine, self.chain) as f64, 1);
        // A kernel of its own could give work to the threads that have no strip.
        let idle = (machine.threads as f64 / self.count as f64).max(1.0);
        machine.join() + traffic + overlapped(layers.sum(), weights) * idle
    }

    /// What it adds to take the mean of each channel of the result.
    pub fn mean_seconds(&self) -> f64 {
        let vectors = self.chain[self.chain.len() - 1].0.output_bytes()
            / (FLOAT * self.machine.registers.lanes as f64);
        self.core.join() + vectors * self.machine.cycle() * self.busiest_share()
    }

    /// What one worker needs: the buffers between the layers, and the most that a kernel does.
    pub fn scratch_bytes(&self) -> usize {
        let of_kernel = |i: usize| {
            self.chain[i].1.scratch_bytes(&self.config(i, &self.rows[i].cut(&self.start[i])))
        };
        self.buffer_bytes as usize + (0..self.chain.len()).map(of_kernel).max().unwrap_or(0)
    }

    /// How layer `i` runs on one core, for a `part` of its rows.
    pub fn config(&self, i: usize, part: &Geometry) -> Config {
        let (layer, algorithm) = &self.chain[i];
        Config::new(&self.core, part, algorithm.estimate(&self.core, part).0, layer.fused.pools)
    }

    /// Whether an image has few enough strips. Tuning may halve the lowest height that the search tries.
    pub fn is_bounded(&self) -> bool {
        self.count <= 2 * MOST_STRIPS * self.rows[0].geometry.batch
    }
}

fn rows_of((layer, algorithm): &(Layer, Algorithm)) -> LayerRows {
    LayerRows::new(layer.geometry, layer.fused.pools, &**algorithm)
}

/// The size of the chain's own input, result and residual.
fn outer_bytes(chain: &Chain) -> f64 {
    chain[0].0.input_bytes() + chain[chain.len() - 1].0.output_bytes()
}

pub fn weight_bytes(machine: &Machine, chain: &Chain) -> usize {
    chain.iter().map(|(layer, algorithm)| algorithm.weight_bytes(machine, &layer.geometry)).sum()
}
