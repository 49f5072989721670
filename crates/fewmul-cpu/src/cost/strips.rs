//! Prices a chain of layers that runs in strips, and picks their height.

use fewmul_compiler::Candidate;

use super::{FLOAT, Machine, Way, input_bytes, output_bytes, overlapped, schedule};
use crate::{
    backend::Choice,
    kernels::{
        strips::{Link, Part, parts},
        winograd::Tile,
    },
    layer::Layer,
    method::Method,
};

/// The heights to try, in the last layer's blocks, besides those that share the rows evenly.
const HEIGHTS: [usize; 4] = [1, 2, 4, 8];
/// A plan keeps a table for each strip of an image, so a very tall one gets higher strips.
const MOST_STRIPS: usize = 2048;
/// A strip's own rows may fill the private cache this many times, unless it cannot be lower.
const MOST_CACHES: f64 = 4.0;
/// The expected error that the layers may have together. A step is held to 2e-5, as a layer is.
const ERROR_BUDGET: f64 = 1.5e-5;

type Chain = [(Layer, Method)];

/// A chain in strips of one height.
struct Cut<'a> {
    machine: &'a Machine,
    chain: &'a Chain,
    links: Vec<Link>,
    height: usize,
    /// The strips of the whole batch.
    count: usize,
    /// The layers' parts when a worker starts in the middle of the map.
    start: Vec<Part>,
    /// The size of the buffers between the layers.
    buffer_bytes: f64,
    /// One core, while it works through the strips.
    core: Machine,
}

impl<'a> Cut<'a> {
    fn new(machine: &'a Machine, chain: &'a Chain, height: usize) -> Self {
        let links: Vec<_> = chain.iter().map(|(layer, method)| layer.link(*method)).collect();
        let last = &links[links.len() - 1];
        let total = last.stored_sizes()[0];
        let height = height.min(total).next_multiple_of(last.unit());
        let first = (total.div_ceil(height) - 1) / 2 * height;
        let count = total.div_ceil(height) * last.geometry.batch;
        let start = parts(&links, first..total.min(first + height), false);
        let buffer = |i: usize| FLOAT * (start[i].stored.len() * links[i].row_length()) as f64;
        let buffer_bytes: f64 = (0..links.len() - 1).map(buffer).sum();
        let passing = buffer_bytes + outer_bytes(chain) / count as f64;
        let core = machine.in_strips(passing + weight_bytes(machine, chain) as f64);
        Self { machine, chain, links, height, count, start, buffer_bytes, core }
    }

    /// As [`Machine::busiest_share`], but the last strip of a map may be short.
    fn busiest_share(&self) -> f64 {
        let last = &self.links[self.links.len() - 1];
        let rows = last.stored_sizes()[0] * last.geometry.batch;
        ((self.count.div_ceil(self.machine.threads) * self.height) as f64 / rows as f64).min(1.0)
    }

    /// The busiest thread's seconds for one layer.
    fn layer_seconds(&self, i: usize) -> f64 {
        let (link, batch) = (&self.links[i], self.links[i].geometry.batch);
        let total = link.stored_sizes()[0];
        let rows = (total * batch).div_ceil(self.count).next_multiple_of(link.unit()).min(total);
        let middle = (total - rows) / 2 / link.unit() * link.unit();
        let seconds = schedule(
            &self.core,
            &link.cut(&link.part(middle..middle + rows)),
            self.chain[i].1,
            link.pools,
        )
        .1;
        let calls = (total.next_multiple_of(link.unit()) * batch) as f64
            / rows.next_multiple_of(link.unit()) as f64;
        // A thread starts on its own share, and again whenever it helps another.
        let starts = match self.machine.threads {
            1 => 0.0,
            threads if self.count <= threads => 0.5,
            _ => 1.5,
        };
        let overlap = if i + 1 < self.links.len() {
            self.start[i].stored.len().saturating_sub(rows)
        } else {
            0
        };
        seconds * (calls * self.busiest_share() + starts * overlap as f64 / rows as f64)
    }

    fn seconds(&self) -> f64 {
        let (machine, layers) =
            (self.machine, (0..self.chain.len()).map(|i| self.layer_seconds(i)));
        let inner: f64 = self.chain[1..].iter().map(|(layer, _)| input_bytes(layer)).sum();
        let traffic = machine.map_traffic(outer_bytes(self.chain))
            + self.core.map_traffic(2.0 * inner) * self.busiest_share();
        // Every thread fetches all the weights.
        let weights = machine.first_read(weight_bytes(machine, self.chain) as f64, 1);
        // A kernel of its own could give work to the threads that have no strip.
        let idle = (machine.threads as f64 / self.count as f64).max(1.0);
        machine.join() + traffic + overlapped(layers.sum(), weights) * idle
    }

    fn candidate(&self, algorithm: String, seconds: f64) -> Candidate<Choice> {
        let scratch = |i: usize| {
            let link = &self.links[i];
            schedule(&self.core, &link.cut(&self.start[i]), self.chain[i].1, link.pools).0.scratch()
        };
        let scratch = (0..self.chain.len()).map(scratch).max().unwrap_or(0) * size_of::<f32>();
        let multiplications =
            self.chain.iter().map(|(layer, method)| method.multiplications(&layer.geometry));
        Candidate {
            algorithm,
            schedule: format!("strips of height {}", self.height),
            tasks: self.count,
            multiplications: multiplications.sum::<f64>() as u64,
            seconds,
            workspace_bytes: (self.buffer_bytes as usize + scratch)
                .saturating_mul(self.machine.threads),
            weight_bytes: weight_bytes(self.machine, self.chain),
            choice: Choice::Strips(self.chain.to_vec(), self.height),
        }
    }
}

fn outer_bytes(chain: &Chain) -> f64 {
    input_bytes(&chain[0].0) + output_bytes(&chain[chain.len() - 1].0)
}

fn weight_bytes(machine: &Machine, chain: &Chain) -> usize {
    let bytes = |(layer, method): &(Layer, Method)| {
        method.weight_bytes(&layer.geometry, machine.panels(&layer.geometry))
    };
    chain.iter().map(bytes).sum()
}

/// One core, while it works through the strips of this choice.
pub fn inside_strip(machine: &Machine, chain: &Chain, height: usize) -> Machine {
    Cut::new(machine, chain, height).core
}

/// A candidate for each limit on Winograd's tiles, so that the search can trade their weights for
/// speed. `ways` has each layer's.
pub fn strips(machine: &Machine, layers: &[Layer], ways: &[Vec<Way>]) -> Vec<Candidate<Choice>> {
    let ranked = |(layer, ways): (&Layer, &[Way])| {
        let mut ways = ways.to_vec();
        let seconds = |way: &Way| {
            schedule(machine, &layer.geometry, way.method, layer.fused.pools).1 + way.packing
        };
        // The bits of positive floats are in the same order as the floats.
        ways.sort_by_cached_key(|way| seconds(way).to_bits());
        ways
    };
    let ranked: Vec<_> = layers.iter().zip(ways.iter().map(Vec::as_slice)).map(ranked).collect();
    let mut candidates: Vec<Candidate<_>> = Vec::new();
    for limit in [0].into_iter().chain(Tile::POINTS) {
        let is_allowed = |way: &&Way| way.method.tile().is_none_or(|tile| tile.width() <= limit);
        let chosen = ranked.iter().map(|ways| ways.iter().find(is_allowed));
        let Some(chosen) = chosen.collect::<Option<Vec<_>>>() else { continue };
        let algorithm = Vec::from_iter(chosen.iter().map(|way| &*way.name)).join("+");
        let chain: Vec<_> =
            layers.iter().copied().zip(chosen.iter().map(|way| way.method)).collect();
        if is_accurate(&chain) && candidates.iter().all(|known| known.algorithm != algorithm) {
            let (cut, seconds) = best_cut(machine, &chain);
            candidates.push(
                cut.candidate(
                    algorithm,
                    seconds + chosen.iter().map(|way| way.packing).sum::<f64>(),
                ),
            );
        }
    }
    candidates
}

fn best_cut<'a>(machine: &'a Machine, chain: &'a Chain) -> (Cut<'a>, f64) {
    let last = chain[chain.len() - 1].0.link(chain[chain.len() - 1].1);
    let blocks = last.stored_sizes()[0].div_ceil(last.unit());
    let even =
        [1, 2].map(|each| blocks.div_ceil((each * machine.threads).div_ceil(last.geometry.batch)));
    let lowest = blocks.div_ceil(MOST_STRIPS);
    let heights = HEIGHTS.map(|height| height * lowest).into_iter().chain(even);
    let mut heights: Vec<_> = heights.filter(|height| (lowest..=blocks).contains(height)).collect();
    heights.sort_unstable();
    heights.dedup();
    let cuts = heights.into_iter().map(|height| Cut::new(machine, chain, height * last.unit()));
    let fit = cuts.filter(|cut| {
        cut.height == lowest * last.unit()
            || cut.buffer_bytes <= MOST_CACHES * machine.private_cache
    });
    let timed = fit.map(|cut| (cut.seconds(), cut)).min_by(|a, b| a.0.total_cmp(&b.0));
    timed.map(|(seconds, cut)| (cut, seconds)).expect("the lowest strips always count")
}

fn is_accurate(chain: &Chain) -> bool {
    let variance = |(layer, method): &(Layer, Method)| {
        method.tile().map_or(0.0, |tile| tile.expected_error(layer.geometry.channels).powi(2))
    };
    chain.iter().map(variance).sum::<f64>().sqrt() <= ERROR_BUDGET
}

/// The same kernels in lower and in higher strips.
pub fn variations(
    machine: &Machine,
    candidate: &Candidate<Choice>,
    chain: &Chain,
    height: usize,
) -> Vec<Candidate<Choice>> {
    let vary = |height| {
        Cut::new(machine, chain, height).candidate(candidate.algorithm.clone(), candidate.seconds)
    };
    [height.div_ceil(2), height * 2].map(vary).into()
}
