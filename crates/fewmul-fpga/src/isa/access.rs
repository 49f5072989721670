//! The words that an instruction reads and writes.

use std::ops::Range;

use strum::VariantNames;

use super::{Buffer, Core, Operation, Region, TABLE_WORDS, Target, Transfer, Window};

/// A memory with addresses of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Space {
    /// On the chip.
    Buffer(Buffer),
    /// In DDR.
    Region(Region),
}

impl Space {
    /// The number of address spaces.
    pub const COUNT: usize = Buffer::VARIANTS.len() + Region::VARIANTS.len();
    const FEATURES: Self = Self::Buffer(Buffer::Features);

    /// A number below [`Self::COUNT`] that is this space's own.
    pub fn index(self) -> usize {
        match self {
            Self::Buffer(buffer) => buffer as usize,
            Self::Region(region) => Buffer::VARIANTS.len() + region as usize,
        }
    }

    /// What the assembly calls it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Buffer(buffer) => buffer.into(),
            Self::Region(region) => region.into(),
        }
    }
}

/// Planes of rows of words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    /// The first word.
    pub start: usize,
    /// The count and the pitch of the planes, and of the rows.
    pub axes: [[usize; 2]; 2],
    /// The words of a row.
    pub length: usize,
}

impl Block {
    /// A block of one row.
    pub fn run(start: usize, length: usize) -> Self {
        Self { start, axes: [[1, 0]; 2], length }
    }

    /// The same words in the same order, in as few rows as possible.
    pub fn merged(mut self) -> Self {
        for axis in self.axes.iter_mut().rev() {
            if axis[0] > 1 && axis[1] != self.length {
                break;
            }
            self.length *= axis[0];
            *axis = [1, 0];
        }
        self
    }

    /// Just past its last word.
    pub fn end(&self) -> usize {
        let reach = self.axes.map(|[count, pitch]| count.saturating_sub(1) * pitch);
        self.start + reach[0] + reach[1] + self.length
    }

    /// How many words it has, if no rows overlap.
    pub fn words(&self) -> usize {
        self.axes.iter().fold(self.length, |words, axis| words.saturating_mul(axis[0]))
    }

    /// Its rows, in order.
    pub fn rows(self) -> impl Iterator<Item = Range<usize>> {
        let Self { start, axes: [[planes, plane_pitch], [rows, row_pitch]], length } = self;
        let plane = move |p| (0..rows).map(move |r| start + p * plane_pitch + r * row_pitch);
        (0..planes).flat_map(plane).map(move |start| start..start + length)
    }
}

/// A read or a write. It may take in some words between those that are really touched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access {
    /// The memory.
    pub space: Space,
    /// The words.
    pub block: Block,
    /// Whether it is a write.
    pub writes: bool,
}

impl Access {
    /// Whether the order of the two matters.
    pub fn conflicts_with(&self, other: &Self) -> bool {
        let (a, b) = (self.block, other.block);
        let may = self.space == other.space && (self.writes || other.writes);
        if !may || a.end() <= b.start || b.end() <= a.start {
            return false;
        }
        let mut rows = Vec::from_iter(a.rows().map(|row| (row, 0)));
        rows.extend(b.rows().map(|row| (row, 1)));
        rows.sort_unstable_by_key(|(row, _)| row.start);
        let mut ends = [0; 2];
        rows.into_iter().any(|(row, side)| {
            ends[side] = row.end.max(ends[side]);
            row.start < ends[1 - side]
        })
    }
}

impl Transfer {
    /// The transfer between `block` in DDR and the words from `place` on, in the longest rows that it has.
    pub(crate) fn new(buffer: Buffer, place: usize, region: Region, block: Block) -> Self {
        let Block { start: address, axes, length: words } = block.merged();
        let [[planes, plane_pitch], [rows, row_pitch]] = axes;
        Self { buffer, place, region, address, planes, plane_pitch, rows, row_pitch, words }
    }

    /// The words that it reads or writes in DDR.
    pub(crate) fn block(&self) -> Block {
        let axes = [[self.planes, self.plane_pitch], [self.rows, self.row_pitch]];
        Block { start: self.address, axes, length: self.words }
    }
}

impl Target {
    fn block(&self) -> Block {
        let axes = [[self.planes, self.plane_pitch], [self.rows, self.row_pitch]];
        let length = self.columns.saturating_sub(1) * self.column_pitch + 1;
        Block { start: self.target, axes, length }
    }
}

impl Window {
    /// The rows that `target`'s windows reach, on each of `planes`.
    fn block(&self, target: &Target, planes: usize) -> Block {
        let reach = target.rows.saturating_sub(1) * self.stride_y
            + self.kernel_y.saturating_sub(1) * self.dilation_y;
        let inside = |row: i64| row.clamp(0, self.height as i64) as usize;
        let (first, end) = (inside(self.top), inside(self.top + reach as i64 + 1));
        let (axes, length) = ([[planes, self.source_pitch], [1, 0]], (end - first) * self.width);
        Block { start: self.source + first * self.width, axes, length }
    }
}

impl Operation {
    /// What it reads, and then what it writes, on a core whose words have this many `channels`.
    pub(crate) fn accesses(&self, channels: usize) -> Vec<Access> {
        let local = |own: &Transfer| {
            (Space::Buffer(own.buffer), Block::run(own.place, own.block().words()))
        };
        let remote = |own: &Transfer| (Space::Region(own.region), own.block());
        let features = |block| (Space::FEATURES, block);
        let (reads, written) = match self {
            Self::Begin(..) | Self::End => (Vec::new(), None),
            Self::Load(own) => (vec![remote(own)], Some(local(own))),
            Self::Save(own) => (vec![local(own)], Some(remote(own))),
            Self::Conv(target, window, filters) => {
                let planes = filters.depth * if filters.grouped { target.planes } else { 1 };
                let weights = Block {
                    start: filters.weights * channels,
                    axes: [[target.planes, filters.weight_pitch * channels], [1, 0]],
                    length: filters.rows(window, channels) * channels,
                };
                let biases =
                    Block::run(filters.biases * Core::BIAS_WORDS, target.planes * Core::BIAS_WORDS);
                let source = features(window.block(target, planes));
                let mut reads = vec![source, (Space::Buffer(Buffer::Weights), weights)];
                reads.extend((!filters.hold).then_some((Space::Buffer(Buffer::Biases), biases)));
                let table = Block::run(filters.lookup * TABLE_WORDS, TABLE_WORDS);
                reads.extend(filters.looks_up.then_some((Space::Buffer(Buffer::Tables), table)));
                (reads, (!filters.hold).then(|| features(target.block())))
            }
            Self::Pool(target, window, _) => {
                let source = features(window.block(target, target.planes));
                (vec![source], Some(features(target.block())))
            }
            Self::Eltwise(target, terms) => {
                let operand = |start, plane_pitch, row_pitch, length| {
                    let axes = [[target.planes, plane_pitch], [target.rows, row_pitch]];
                    features(Block { start, axes, length })
                };
                let b_columns = if terms.broadcasts { 1 } else { target.columns };
                let a = operand(terms.a, terms.a_plane_pitch, terms.a_row_pitch, target.columns);
                let b = operand(terms.b, terms.b_plane_pitch, terms.b_row_pitch, b_columns);
                (vec![a, b], Some(features(target.block())))
            }
        };
        let access = |writes| move |(space, block)| Access { space, block, writes };
        let all = reads.into_iter().map(access(false)).chain(written.map(access(true)));
        all.filter(|access| access.block.words() > 0).collect()
    }
}
