//! Writes a step's instructions, in an order that would be right if each waited for the one before.

mod conv;

use std::ops::Range;

use fewmul_ir::{NodeId, ops::FixedPointScale};

use self::conv::Phase;
use super::{
    assignment::{BufferAssignment, Home},
    group::Group,
    layer::{Kind, Layer},
    patch::Patch,
    ring::Ring,
    sweep::{Run, both_axes},
    tiling::{Tiling, passing_words, pieces},
};
use crate::isa::{Core, Engine, Operation, Pooling};

/// An instruction that has no tokens yet.
#[derive(Clone, Debug)]
pub struct Task {
    pub operation: Operation,
    /// The layer that it works for, or the tensor that it loads.
    pub node: NodeId,
    /// The results that it computes. A load or a save has none.
    pub makes: Option<Made>,
}

impl Task {
    /// The number of the engine that executes it.
    pub fn engine(&self) -> usize {
        self.operation.engine().expect("a task is for an engine") as usize
    }
}

/// The results of one instruction: those pixels of a patch that lie on a grid. For the rows and for the
/// columns, the grid has a first position, a count and a pitch.
#[derive(Clone, Debug, PartialEq)]
pub struct Made(Patch, [[usize; 3]; 2]);

impl Made {
    pub fn contains(&self, image: usize, position @ [_, row, column]: [usize; 3]) -> bool {
        let is_on = |at: usize, [first, count, pitch]: [usize; 3]| {
            at >= first && (at - first).is_multiple_of(pitch) && (at - first) / pitch < count
        };
        self.0.contains(image, position) && is_on(row, self.1[0]) && is_on(column, self.1[1])
    }
}

/// The tasks so far, and what they have left in the buffers.
#[derive(Default)]
pub struct Emitter {
    pub tasks: Vec<Task>,
    operands: Ring,
    chunks: Ring,
    weights: Ring,
    biases: Ring,
    tables: Ring,
}

impl Emitter {
    /// Adds a step for a run of `batch` images, up to the tile after which there are `most` tasks, and returns
    /// the fraction of the step that this is. Without `buffers`, every tensor lies at 0.
    pub fn step(
        &mut self,
        group: &Group,
        tiling: &Tiling,
        batch: usize,
        buffers: Option<&BufferAssignment>,
        most: usize,
    ) -> f64 {
        let [rows, columns] = [0, 1].map(|axis| pieces(0..group.sizes[axis], tiling.sizes[axis]));
        let tiles = rows.flat_map(|y| columns.clone().map(move |x| (y.clone(), x)));
        let (all, mut done) = (tiling.blocks * batch * group.sizes[0] * group.sizes[1], 0);
        for block in 0..tiling.blocks {
            for images in pieces(0..batch, tiling.images) {
                for (rows, columns) in tiles.clone() {
                    if self.tasks.len() >= most {
                        return done as f64 / all as f64;
                    }
                    done += images.len() * rows.len() * columns.len();
                    let [rows, columns] = [(0, rows), (1, columns)]
                        .map(|(axis, own)| group.needs(axis, own, tiling.images));
                    let patch = |(rows, columns)| Patch {
                        address: 0,
                        planes: 0..0,
                        images: images.clone(),
                        rows,
                        columns,
                    };
                    let (patches, core) =
                        (rows.into_iter().zip(columns).map(patch).collect(), &group.network.core);
                    Tile { out: self, group, core, buffers, patches, free: 0 }.emit(tiling, block);
                }
            }
        }
        1.0
    }
}

/// One tile of a step, while its tasks are written.
struct Tile<'a> {
    out: &'a mut Emitter,
    group: &'a Group<'a>,
    core: &'a Core,
    buffers: Option<&'a BufferAssignment>,
    /// The images, rows and columns of each member of the group, and the address of each that is held.
    patches: Vec<Patch>,
    /// The first word of the current chunk that is not used yet.
    free: usize,
}

impl Tile<'_> {
    fn emit(&mut self, tiling: &Tiling, block: usize) {
        let [operands, chunks] = tiling.rings(self.core.feature_words);
        let areas = Vec::from_iter(self.patches.iter().map(Patch::plane_words));
        let mut next = [self.out.operands.take(tiling.loaded_words, &operands), operands.end];
        for (at, member) in self.group.members.iter().enumerate() {
            let all = member.layout.planes;
            let planes = if member.is_held {
                let next = &mut next[usize::from(member.layer.is_some())];
                self.patches[at] =
                    Patch { address: *next, planes: 0..all, ..self.patches[at].clone() };
                *next += self.patches[at].words();
                0..all
            } else if member.is_result {
                all * block / tiling.blocks..all * (block + 1) / tiling.blocks
            } else {
                continue;
            };
            for planes in pieces(planes, tiling.chunks[at]) {
                let words = passing_words(self.group, at, planes.clone(), &areas);
                if words > 0 {
                    self.free = self.out.chunks.take(words, &chunks);
                }
                self.make(at, planes);
            }
        }
    }

    fn push(&mut self, at: usize, operation: Operation) {
        self.out.tasks.push(Task { operation, node: self.group.members[at].id, makes: None });
    }

    fn push_computing(&mut self, at: usize, operation: Operation, patch: Patch, runs: &[Run; 2]) {
        let grid = runs.each_ref().map(|run| [run.first, run.count, run.pitch]);
        let (node, makes) = (self.group.members[at].id, Some(Made(patch, grid)));
        self.out.tasks.push(Task { operation, node, makes });
    }

    /// Loads or computes some planes of a member, and saves them if they are wanted in DDR.
    fn make(&mut self, at: usize, planes: Range<usize>) -> Patch {
        let member = &self.group.members[at];
        let patch = if member.is_held {
            self.patches[at].part(planes)
        } else {
            let patch = Patch { address: self.free, planes, ..self.patches[at].clone() };
            self.free += patch.words();
            patch
        };
        let (pixels, words) = (member.layout.pixels(), member.layout.words());
        let image_pitch = self.buffers.map_or(words, |buffers| buffers.words);
        let Some(layer) = member.layer else {
            let address = self.buffers.map_or(0, |buffers| buffers.address(member.id))
                + patch.planes.start * pixels;
            self.push(at, Operation::Load(patch.transfer(member.layout, address, image_pitch)));
            return patch;
        };
        let operand = |&operand: &usize| match self.group.members[operand].is_held {
            true => self.patches[operand].clone(),
            false => self.make(operand, layer.sources(patch.planes.clone())),
        };
        let sources = Vec::from_iter(member.operands.iter().map(operand));
        self.compute(at, layer, &patch, &sources);
        let unassigned = member.is_result.then_some(Home { words: 0..words, address: 0 });
        for home in self.buffers.map_or(unassigned.as_slice(), |buffers| buffers.homes(member.id)) {
            let planes = overlap(&patch.planes, home.words.start / pixels..home.words.end / pixels);
            if !planes.is_empty() {
                let address = home.address + planes.start * pixels - home.words.start;
                self.push(
                    at,
                    Operation::Save(patch.part(planes).transfer(
                        member.layout,
                        address,
                        image_pitch,
                    )),
                );
            }
        }
        patch
    }

    fn compute(&mut self, at: usize, layer: &Layer, patch: &Patch, sources: &[Patch]) {
        let mut address = self.group.network.address(self.group.members[at].id);
        for phase @ [down, across] in layer.phases() {
            let [weights, biases] = layer.filter().map_or([0; 2], |filter| filter.words(phase));
            let constants = [address, address + weights];
            address += weights + biases;
            let Some(down) = down.within(&patch.rows) else { continue };
            let Some(across) = across.within(&patch.columns) else { continue };
            let runs = [down, across];
            let pool = |sums, pad, FixedPointScale { multiplier, shift }| {
                let (source, engine) = (sources[0].part(patch.planes.clone()), Engine::Pool);
                let all = patch.slide(&source, &runs, pad, layer.output_stage, (self.core, engine));
                let [(target, window)] = all[..] else {
                    unreachable!("one POOL takes all the images")
                };
                let (multiplier, shift) = (multiplier.into(), shift.into());
                Operation::Pool(
                    target,
                    window,
                    Pooling { sums, multiplier, shift, halves_up: false },
                )
            };
            let operation = match &layer.kind {
                Kind::Filter(filter) => {
                    let phase = Phase { at, layer, filter, runs, constants, source: &sources[0] };
                    self.convolve(&phase, patch);
                    continue;
                }
                Kind::Max => pool(false, i8::MIN.into(), FixedPointScale::ONE),
                Kind::Mean(mean, zero) => {
                    let axes = both_axes(&mean.axes).into_iter().zip(&runs);
                    let counts =
                        axes.map(|(axis, run)| axis.counted_taps(run.first, mean.count_padding));
                    pool(true, *zero, mean.scaling(counts.product()))
                }
                Kind::Sum(addends) => {
                    let (target, terms) =
                        patch.sum(sources, addends, layer.output_stage, self.core);
                    Operation::Eltwise(target, terms)
                }
                Kind::Product(product) => {
                    let (target, terms) =
                        patch.product(sources, product, layer.output_stage, self.core);
                    Operation::Eltwise(target, terms)
                }
                Kind::View(_) => unreachable!("a view is a step without instructions"),
            };
            self.push_computing(at, operation, patch.clone(), &runs);
        }
    }
}

fn overlap(a: &Range<usize>, b: Range<usize>) -> Range<usize> {
    a.start.max(b.start)..a.end.min(b.end)
}
