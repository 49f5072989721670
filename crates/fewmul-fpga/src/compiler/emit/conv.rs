//! Writes the instructions of CONV, and the loads of the constants that they need.

use std::ops::Range;

use super::{Tile, overlap};
use crate::{
    compiler::{filter::Filter, layer::Layer, patch::Patch, sweep::Run, tiling::pieces},
    isa::{
        Block, Buffer, Core, Engine, Filters, Operation, Region, TABLE_WORDS, Target, Transfer,
        Window,
    },
};

/// Weights and biases are brought in groups, of which about this many fit their buffer.
const GROUPS_IN_BUFFER: usize = 8;
/// A group takes several loads if it is longer than this, so that they fit the gaps between other loads.
const MOST_LOADED_WORDS: usize = 1024;

impl Tile<'_> {
    /// The place of some constants, which are loaded unless they are still there.
    fn constants(&mut self, at: usize, buffer: Buffer, start: usize, length: usize) -> usize {
        let ring = match buffer {
            Buffer::Weights => &mut self.out.weights,
            Buffer::Biases => &mut self.out.biases,
            Buffer::Tables => &mut self.out.tables,
            Buffer::Features => unreachable!("features are no constants"),
        };
        let (local, is_new) = ring.keep(start..start + length, self.core.words(buffer));
        for words in pieces(0..length, MOST_LOADED_WORDS).filter(|_| is_new) {
            let block = Block::run(start + words.start, words.len());
            self.push(
                at,
                Operation::Load(Transfer::new(
                    buffer,
                    local + words.start,
                    Region::Constants,
                    block,
                )),
            );
        }
        local
    }

    pub(super) fn convolve(&mut self, phase: &Phase, patch: &Patch) {
        let Phase { at, layer, filter, ref runs, constants: [weights, biases], .. } = *phase;
        let (word, rows) = (self.core.channels, filter.rows(runs.each_ref()));
        let table = layer.table.as_ref().map(|_| {
            let address = self.group.network.table_address(self.group.members[at].id);
            self.constants(at, Buffer::Tables, address, TABLE_WORDS) / TABLE_WORDS
        });
        // The planes whose constants come together do not depend on the patch, so small chunks share a load.
        let wanted_rows = self.core.weight_words / word / GROUPS_IN_BUFFER;
        let most_planes = (self.core.bias_words / Core::BIAS_WORDS / GROUPS_IN_BUFFER).max(1);
        let weight_planes = (wanted_rows / rows).clamp(1, most_planes);
        let bias_planes = most_planes / weight_planes * weight_planes;
        let group_of = |plane: usize, size: usize| {
            let first = plane / size * size;
            first..filter.starts.len().min(first + size)
        };
        let first = group_of(patch.planes.start, weight_planes).start;
        for plane in (first..patch.planes.end).step_by(weight_planes) {
            let (weighted, biased) = (group_of(plane, weight_planes), group_of(plane, bias_planes));
            let part = patch.part(overlap(&patch.planes, weighted.clone()));
            let first = biases + biased.start * Core::BIAS_WORDS;
            let biases = self.constants(at, Buffer::Biases, first, biased.len() * Core::BIAS_WORDS);
            // If one plane has too many weights and only one line, the array holds its sums while they go by.
            let is_split = rows > wanted_rows
                && matches!(phase.slide(self.core, &part, 0)[..], [(target, _)] if target.lines() == 1);
            let rows_of_depth = rows / filter.depth;
            let most_depth =
                if is_split { (wanted_rows / rows_of_depth).max(1) } else { filter.depth };
            for depths in pieces(0..filter.depth, most_depth) {
                let pitch = depths.len() * rows_of_depth;
                let first = weights + (weighted.start * rows + depths.start * rows_of_depth) * word;
                let weights =
                    self.constants(at, Buffer::Weights, first, weighted.len() * pitch * word);
                for (planes, grouped) in alike(filter, part.planes.clone()) {
                    let filters = Filters {
                        depth: depths.len(),
                        weights: weights / word + (planes.start - weighted.start) * pitch,
                        weight_pitch: pitch,
                        biases: biases / Core::BIAS_WORDS + planes.start - biased.start,
                        grouped,
                        resume: depths.start > 0,
                        hold: depths.end < filter.depth,
                        depthwise: runs[1].steps().neighbours,
                        looks_up: table.is_some(),
                        lookup: table.unwrap_or(0),
                        halves_up: false,
                    };
                    self.push_convs(phase, &patch.part(planes), depths.start, filters);
                }
            }
        }
    }

    /// Adds one CONV for each image of `patch`, or one for all, without the first `skipped` planes of the sum.
    fn push_convs(&mut self, phase: &Phase, patch: &Patch, skipped: usize, filters: Filters) {
        let slides = phase.slide(self.core, patch, skipped);
        let images = pieces(patch.images.clone(), patch.images.len() / slides.len());
        for ((target, window), images) in slides.into_iter().zip(images) {
            let made = Patch { images, ..patch.clone() };
            self.push_computing(
                phase.at,
                Operation::Conv(target, window, filters),
                made,
                &phase.runs,
            );
        }
    }
}

/// The part of one phase of a filter that a tile has.
pub struct Phase<'a> {
    pub at: usize,
    pub layer: &'a Layer,
    pub filter: &'a Filter,
    pub runs: [Run; 2],
    /// Where the phase's weights and its biases start in DDR.
    pub constants: [usize; 2],
    pub source: &'a Patch,
}

impl Phase<'_> {
    /// The fields for making `patch`, without the first `skipped` planes of the sum.
    fn slide(&self, core: &Core, patch: &Patch, skipped: usize) -> Vec<(Target, Window)> {
        let first = self.filter.starts[patch.planes.start] + skipped;
        let source = self.source.part(first..self.source.planes.end);
        let (pad, output_stage) = (self.filter.zero, self.layer.output_stage);
        patch.slide(&source, &self.runs, pad, output_stage, (core, Engine::Conv))
    }
}

/// Cuts planes of results into runs that one CONV can compute. In a run they all sum the same planes of
/// the operand, or, if its flag is set, each sums the next ones.
fn alike(filter: &Filter, mut planes: Range<usize>) -> impl Iterator<Item = (Range<usize>, bool)> {
    std::iter::from_fn(move || {
        let (first, starts) = (planes.start, &filter.starts[planes.clone()]);
        let expected = |step: usize| (0..).map(move |i| starts[0] + i * step);
        let length = |step| starts.iter().zip(expected(step)).take_while(|(a, b)| *a == b).count();
        let (same, next) = (length(0), length(filter.depth));
        planes.start += same.max(next);
        (same > 0).then_some((first..planes.start, next > same))
    })
}
