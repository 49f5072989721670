//! Cuts a step into tiles that fit the buffers.
//!
//! The feature buffer has three parts. Held operands take turns at its start, so that the next tile's are
//! loaded while this one's are read. Held results of inner layers follow. Chunks take turns at its end.

use std::ops::Range;

use fewmul_compiler::Schedule;
use fewmul_ir::NodeId;

use super::{group::Group, network::Network};
use crate::isa::Engine;

/// About this many chunks fit the feature buffer. Smaller ones spend too long starting and ending,
/// and larger ones leave the other engines waiting for the first.
const CHUNKS_IN_BUFFER: usize = 24;
/// The same for chunks that no engine but CONV touches, which nothing waits for.
const ARRAY_CHUNKS_IN_BUFFER: usize = 8;
/// A step has at least this many chunks if it has the planes, so that its engines overlap.
const LEAST_CHUNKS: usize = 4;
/// Of the heights that fit, from the tallest down, those that are tried.
const TRIED_HEIGHTS: [usize; 5] = [0, 1, 2, 4, 7];

/// Cuts `all` into pieces of `size`, of which the last may be shorter.
pub fn pieces(all: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    all.clone().step_by(size).map(move |start| start..(start + size).min(all.end))
}

#[derive(Clone, Debug, Default)]
pub struct Tiling {
    /// The rows and the columns of a tile of results.
    pub sizes: [usize; 2],
    /// The images of a tile. With more than one, it has all their pixels.
    pub images: usize,
    /// The results' planes are cut into this many blocks, each of which goes through all the tiles. With
    /// one, each operand is loaded once; with enough, each weight is.
    pub blocks: usize,
    /// The tiles of one image, and those of all the images of a run.
    pub tiles_in_image: usize,
    pub tiles: usize,
    /// For each member that is held or saved, the planes of a chunk.
    pub chunks: Vec<usize>,
    /// The most words of a tile's held operands, of its other held members, and of a chunk.
    pub loaded_words: usize,
    pub inner_words: usize,
    pub chunk_words: usize,
}

impl Tiling {
    /// What reports and compiled files know it by.
    pub fn schedule(&self) -> Schedule {
        Schedule::Tiles {
            count: self.tiles_in_image,
            size: self.sizes,
            images: self.images,
            filter_blocks: self.blocks,
        }
    }

    /// Whether the smallest tile of a layer fits, in a step of its own.
    pub fn exists(network: &Network, id: NodeId) -> bool {
        let fits = |group| Self::new(&group, [1, 1], [1, 1]).is_some_and(|own| own.fits(&group, 1));
        Group::new(network, &[id]).is_ok_and(fits)
    }

    /// The tilings that are worth an estimate, for a run of `batch` images. They have room for two tiles,
    /// unless none has.
    pub fn candidates(group: &Group, batch: usize, may_stall: bool) -> Vec<Self> {
        let mut found = Self::fitting(group, batch, 2);
        if found.is_empty() && may_stall {
            found = Self::fitting(group, batch, 1);
        }
        let mut counts = Vec::from_iter((1..batch).map(|tiles| batch.div_ceil(tiles)));
        counts.dedup();
        let whole =
            counts.into_iter().filter_map(|images| Self::new(group, group.sizes, [images, batch]));
        found.extend(whole.filter(|own| own.fits(group, 2)));
        let capacity = group.network.core.weight_words;
        let planes = group.members[group.members.len() - 1].layout.planes;
        // Half of the buffer leaves room to load the next block's weights.
        let blocks = group.constant_words().div_ceil(capacity / 2).min(planes);
        let held_or_saved = group.members.iter().filter(|own| own.is_held || own.is_result);
        let is_one_layer_deep = held_or_saved.filter(|own| own.layer.is_some()).count() == 1;
        if blocks > 2 && is_one_layer_deep {
            let tiled = found.iter().filter(|own| own.tiles > 1);
            let blocked = Vec::from_iter(tiled.map(|own| Self { blocks, ..own.clone() }));
            found.extend(blocked);
        }
        found
    }

    fn fitting(group: &Group, batch: usize, copies: usize) -> Vec<Self> {
        let ([height, width], pixels) = (group.sizes, group.network.core.pixels);
        let more = |&count: &usize| (count < height).then(|| count + 1 + count / 6);
        let counts = std::iter::successors(Some(1), more);
        let mut heights = Vec::from_iter(counts.map(|count| height.div_ceil(count)));
        heights.dedup();
        let widths = std::iter::successors(Some(width), |&width| match width.div_ceil(2) {
            _ if width == 1 => None,
            half if width > pixels => Some(half.next_multiple_of(pixels)),
            half => Some(half),
        });
        let mut found = Vec::new();
        for columns in widths {
            let all =
                heights.iter().filter_map(|&rows| Self::new(group, [rows, columns], [1, batch]));
            let fitting = all.filter(|own| own.fits(group, copies)).zip(0..=TRIED_HEIGHTS[4]);
            let first = found.len();
            found.extend(fitting.filter(|(_, i)| TRIED_HEIGHTS.contains(i)).map(|(own, _)| own));
            // Narrower tiles would have more halo, and shorter bursts.
            if found.get(first).is_some_and(|tallest| tallest.sizes[0] >= height.min(columns / 4)) {
                break;
            }
        }
        found
    }

    /// The tiling with tiles of these `sizes` and so many `images` of a `batch`, or `None` if some layer's
    /// weights do not fit their buffer.
    fn new(group: &Group, sizes: [usize; 2], [images, batch]: [usize; 2]) -> Option<Self> {
        let (core, members) = (&group.network.core, &group.members);
        let [heights, widths] = [0, 1].map(|axis| {
            let mut most = vec![0; members.len()];
            for tile in pieces(0..group.sizes[axis], sizes[axis]) {
                for (most, needed) in most.iter_mut().zip(group.needs(axis, tile, images)) {
                    *most = needed.len().max(*most);
                }
            }
            most
        });
        let areas: Vec<_> =
            heights.iter().zip(&widths).map(|(down, across)| images * down * across).collect();
        let tiles_in_image = group.sizes[0].div_ceil(sizes[0]) * group.sizes[1].div_ceil(sizes[1]);
        let tiles = tiles_in_image * batch.div_ceil(images);
        let mut tiling =
            Self { sizes, images, blocks: 1, tiles_in_image, tiles, ..Self::default() };
        for (at, member) in members.iter().enumerate() {
            if let Some((layer, filter)) = member.layer.and_then(|own| Some((own, own.filter()?))) {
                for phase @ [down, across] in layer.phases() {
                    // The array keeps the accumulators of one line while their weights go by.
                    let line = core.most_pixels(
                        Engine::Conv,
                        [across.pitch, across.stride],
                        across.steps().neighbours,
                    );
                    let is_line = match images {
                        1 => heights[at] <= down.pitch && widths[at] <= line * across.pitch,
                        _ => {
                            areas[at] <= line
                                && layer.is_pointwise(members[member.operands[0]].layout)
                        }
                    };
                    let rows = filter.rows(phase) / if is_line { filter.depth } else { 1 };
                    if rows * core.channels > core.weight_words {
                        return None;
                    }
                }
            }
            let (planes, mut chunk) = (member.layout.planes, 0);
            if member.is_held || member.is_result {
                let one = passing_words(group, at, 0..1, &areas).max(areas[at]);
                let is_alone = !member.is_result && is_on_array(group, at);
                let (least, count) = if is_alone {
                    (1, ARRAY_CHUNKS_IN_BUFFER)
                } else {
                    (LEAST_CHUNKS, CHUNKS_IN_BUFFER)
                };
                let most = planes.div_ceil(least.div_ceil(tiles));
                chunk = (core.feature_words / count / one).clamp(1, most);
                // A block can start at any plane.
                let windows = (0..=planes - chunk).map(|first| first..first + chunk);
                let words = windows.map(|planes| passing_words(group, at, planes, &areas));
                tiling.chunk_words = words.fold(tiling.chunk_words, usize::max);
            }
            tiling.chunks.push(chunk);
            match (member.is_held, member.layer) {
                (true, None) => tiling.loaded_words += planes * areas[at],
                (true, Some(_)) => tiling.inner_words += planes * areas[at],
                (false, _) => {}
            }
        }
        Some(tiling)
    }

    fn fits(&self, group: &Group, copies: usize) -> bool {
        // The next image may wait for its place, if that spares cutting an image up.
        let words = self.loaded_words * copies.min(self.tiles_in_image) + self.chunk_words * copies;
        words + self.inner_words <= group.network.core.feature_words
    }

    /// The words of the feature buffer in which held operands take turns, and those for chunks.
    pub fn rings(&self, feature_words: usize) -> [Range<usize>; 2] {
        let free = feature_words - self.inner_words;
        let has_room_for_two = 2 * self.loaded_words + self.chunk_words <= free;
        let wanted =
            free - self.loaded_words * if has_room_for_two { self.tiles.min(2) } else { 1 };
        let chunks = (wanted / self.chunk_words).clamp(1, 4) * self.chunk_words;
        [0..free - chunks, feature_words - chunks..feature_words]
    }
}

/// The words that pass through while some planes of a member are made.
pub fn passing_words(group: &Group, at: usize, planes: Range<usize>, areas: &[usize]) -> usize {
    let member = &group.members[at];
    let own = if member.is_held { 0 } else { planes.len() * areas[at] };
    let passing = member.operands.iter().filter(|&&operand| !group.members[operand].is_held);
    let sources = || member.layer.map_or(0..0, |layer| layer.sources(planes.clone()));
    own + passing.map(|&operand| passing_words(group, operand, sources(), areas)).sum::<usize>()
}

/// Whether CONV makes a member alone, from what is on the chip already.
fn is_on_array(group: &Group, at: usize) -> bool {
    let member = &group.members[at];
    let is_ready = |&operand: &usize| group.members[operand].is_held || is_on_array(group, operand);
    member.layer.is_some_and(|layer| layer.filter().is_some())
        && member.operands.iter().all(is_ready)
}
