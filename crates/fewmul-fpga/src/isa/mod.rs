//! The instruction set. `docs/isa.md` describes it for users.
//!
//! Addresses and lengths count words. A word has a byte for each of the array's channels, and is one beat
//! on the bus. A feature map lies in planes: one for each word of channels, with its pixels in rows.
//!
//! The comments on the fields become the tables of that page, and comments in the SystemVerilog package.

mod access;
mod assembly;
mod encoding;
mod fields;
mod translation;

use strum::{FromRepr, IntoStaticStr, VariantNames};

use self::fields::{Value, format_of};
pub(crate) use self::{
    access::{Access, Block, Space},
    encoding::OPCODE_BITS,
};
pub use self::{
    assembly::{AssemblyError, Line, parse},
    encoding::{BYTES, DecodeError, decode, encode},
    fields::{Field, Format, Kind},
};

/// The version of the encoding and the registers.
pub(crate) const VERSION: usize = 2;
/// The instructions that wait in front of each engine.
pub const QUEUE: usize = 16;
/// The most words of a burst.
pub(crate) const BURST: usize = 16;
/// The most bursts that a core has outstanding in each direction.
pub(crate) const MOST_BURSTS: usize = 8;
/// No burst crosses a multiple of this many bytes, and regions start at one.
pub const PAGE: usize = 4096;
/// The cycles that CONV takes to requantise a line of results.
pub(crate) const PASSES: usize = 2;
/// The cycles that CONV takes to look a line of results up in a table.
pub(crate) const LOOKUP_PASSES: usize = 4;
/// The cycles that POOL takes to requantise a line of results.
pub(crate) const POOL_PASSES: usize = 4;
/// The most neighbouring taps that a depthwise step multiplies at once.
pub(crate) const MOST_NEIGHBOURS: usize = 3;
/// The bytes that a depthwise step has in each word of its row of weights.
pub(crate) const STEP_BYTES: usize = 4;
/// The tables that their buffer holds.
pub(crate) const TABLES: usize = 8;
/// The entries of a table that a word has, in its first bytes. Every core's words have that many.
pub(crate) const ENTRIES_IN_WORD: usize = 4;
/// The words of one table.
pub(crate) const TABLE_WORDS: usize = 256 / ENTRIES_IN_WORD;

/// A unit that executes its instructions in order, beside the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, FromRepr, IntoStaticStr, VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Engine {
    /// From DDR to a buffer.
    Load,
    /// From the features to DDR.
    Save,
    /// The array of multipliers.
    Conv,
    /// Maxima and means.
    Pool,
    /// Scaled sums and products.
    Eltwise,
}

/// The number of engines.
pub const ENGINES: usize = Engine::VARIANTS.len();

/// A set of engines, with a bit for each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Engines(pub u8);

impl Engines {
    /// The members' numbers.
    pub fn iter(self) -> impl Iterator<Item = usize> {
        (0..ENGINES).filter(move |engine| self.0 >> engine & 1 == 1)
    }

    /// Adds the engine with this number.
    pub fn insert(&mut self, engine: usize) {
        self.0 |= 1 << engine;
    }
}

/// A memory on the chip.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, FromRepr, IntoStaticStr, VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Buffer {
    /// Feature maps.
    Features,
    /// Rows of one word for each filter.
    Weights,
    /// For each filter its bias, multiplier and shift.
    Biases,
    /// Functions of one byte.
    Tables,
}

/// A part of the DDR, whose place the runtime chooses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, FromRepr, IntoStaticStr, VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Region {
    /// Weights, biases and tables, which are only read.
    Constants,
    /// The feature maps of one run.
    Activations,
}

format_of! {
    /// The configuration that a program is for.
    #[derive(Default)]
    Core {
        /// The version of the instruction set.
        version: usize = 8,
        /// The pixels that the array takes at once.
        pixels: usize = 8,
        /// The channels that it takes and makes, and the bytes of a word.
        channels: usize = 8,
        /// The values that POOL and ELTWISE take at once.
        lanes: usize = 12,
        /// The size of the feature buffer.
        feature_words: usize = 20,
        /// The size of the weight buffer.
        weight_words: usize = 20,
        /// The size of the bias buffer.
        bias_words: usize = 20,
    }
}

impl Core {
    /// The words that hold the biases of one word of filters: 8 bytes for each filter.
    pub(crate) const BIAS_WORDS: usize = 8;

    /// The size of a buffer.
    pub(crate) fn words(&self, buffer: Buffer) -> usize {
        [self.feature_words, self.weight_words, self.bias_words, TABLES * TABLE_WORDS]
            [buffer as usize]
    }

    /// How many words that lie `stride` apart have a bank each. One word can be read for any number of pixels.
    fn distinct_banks(&self, stride: usize) -> usize {
        let banks = 2 * self.pixels;
        banks >> stride.max(1).trailing_zeros().min(banks.ilog2())
    }

    /// The most pixels of a line on `engine`. Its results lie `pitch` words apart and its windows `stride`,
    /// and each step reads `neighbours` taps of a window, or one if that is 0.
    pub(crate) fn most_pixels(
        &self,
        engine: Engine,
        [pitch, stride]: [usize; 2],
        neighbours: usize,
    ) -> usize {
        let width = if engine == Engine::Conv { self.pixels } else { self.lanes / self.channels };
        let read = self.distinct_banks(stride).saturating_sub(neighbours.saturating_sub(1));
        width.min(self.distinct_banks(pitch)).min(read)
    }
}

format_of! {
    /// What a program uses of the DDR.
    Extents {
        /// The size of the constants.
        constant_words: usize = 28,
        /// The size of the activations.
        activation_words: usize = 28,
    }
}

format_of! {
    /// Planes of rows in DDR, and the same words side by side in a buffer.
    Transfer {
        /// The buffer. SAVE reads only the features.
        buffer: Buffer = 2,
        /// The first word there.
        place: usize = 20,
        /// The region. SAVE writes only the activations.
        region: Region = 1,
        /// The first word there.
        address: usize = 28,
        /// How many planes there are.
        planes: usize = 20,
        /// From one plane to the next in DDR.
        plane_pitch: usize = 28,
        /// The rows of a plane.
        rows: usize = 20,
        /// From one row to the next in DDR.
        row_pitch: usize = 28,
        /// The words of a row.
        words: usize = 20,
    }
}

format_of! {
    /// The results of CONV, POOL or ELTWISE. They are made a line at a time: neighbouring pixels of one row.
    Target {
        /// The first result in the feature buffer.
        target: usize = 20,
        /// How many planes there are.
        planes: usize = 20,
        /// From one plane to the next.
        plane_pitch: usize = 20,
        /// The rows of a plane.
        rows: usize = 20,
        /// From one row to the next.
        row_pitch: usize = 20,
        /// The pixels of a row.
        columns: usize = 20,
        /// From one pixel to the next.
        column_pitch: usize = 8,
        /// The pixels of a line.
        pixels: usize = 5,
        /// The least result.
        low: i64 = 8,
        /// The greatest result.
        high: i64 = 8,
    }
}

impl Target {
    /// The lines of all the planes.
    pub(crate) fn lines(&self) -> usize {
        self.planes * self.rows * self.columns.div_ceil(self.pixels)
    }
}

format_of! {
    /// The feature map that CONV or POOL slides over.
    Window {
        /// Its first pixel in the feature buffer.
        source: usize = 20,
        /// From one of its planes to the next.
        source_pitch: usize = 20,
        /// Its rows.
        height: usize = 20,
        /// The pixels of a row, which lie side by side.
        width: usize = 20,
        /// The row of the first result's first tap.
        top: i64 = 21,
        /// Its column.
        left: i64 = 21,
        /// The taps down.
        kernel_y: usize = 12,
        /// The taps across.
        kernel_x: usize = 12,
        /// From one result to the next below it.
        stride_y: usize = 8,
        /// From one result to the next beside it.
        stride_x: usize = 8,
        /// From one tap to the next below it.
        dilation_y: usize = 12,
        /// From one tap to the next beside it.
        dilation_x: usize = 12,
        /// The value of everything outside the map.
        pad: i64 = 8,
        /// What is added to a result before it is clamped.
        zero: i64 = 8,
    }
}

impl Window {
    /// The taps on one plane.
    pub(crate) fn taps(&self) -> usize {
        self.kernel_y * self.kernel_x
    }
}

format_of! {
    /// What CONV multiplies by.
    Filters {
        /// The planes of the source that a result sums.
        depth: usize = 20,
        /// The first row of weights. One follows for each tap of each of those planes.
        weights: usize = 20,
        /// The rows from one plane of results to the next.
        weight_pitch: usize = 20,
        /// The first plane's place in the bias buffer, in units of 8 words.
        biases: usize = 16,
        /// Each plane of results sums the next `depth` planes, rather than the same.
        grouped: bool = 1,
        /// The sums of the last instruction go on. There is one line.
        resume: bool = 1,
        /// The sums stay in the array, and nothing is written. There is one line.
        hold: bool = 1,
        /// Unless this is 0, each filter multiplies only its own channel, at this many neighbouring taps.
        depthwise: usize = 2,
        /// Each result is replaced by its entry in a table.
        looks_up: bool = 1,
        /// That table's place in its buffer, in units of 64 words.
        lookup: usize = 3,
        /// Halves are rounded up, rather than to even.
        halves_up: bool = 1,
    }
}

impl Filters {
    /// The steps that share a row of weights, on a core whose words have this many `channels`.
    pub(crate) fn steps_in_row(depthwise: usize, channels: usize) -> usize {
        if depthwise > 0 { channels / STEP_BYTES } else { 1 }
    }

    /// The rows of weights that one plane of results reads.
    pub(crate) fn rows(&self, window: &Window, channels: usize) -> usize {
        (self.depth * window.taps()).div_ceil(Self::steps_in_row(self.depthwise, channels))
    }
}

format_of! {
    /// What POOL makes of each tap less `pad`.
    Pooling {
        /// Their sum, rather than their maximum.
        sums: bool = 1,
        /// That is multiplied by this.
        multiplier: usize = 16,
        /// And divided by 2 to the power of this.
        shift: usize = 6,
        /// Halves are rounded up, rather than to even.
        halves_up: bool = 1,
    }
}

format_of! {
    /// What ELTWISE makes of two operands.
    #[derive(Default)]
    Terms {
        /// The first word of one operand in the feature buffer.
        a: usize = 20,
        /// From one of its planes to the next.
        a_plane_pitch: usize = 20,
        /// From one of its rows to the next.
        a_row_pitch: usize = 20,
        /// Its factor.
        a_multiplier: usize = 26,
        /// The first word of the other.
        b: usize = 20,
        /// From one of its planes to the next.
        b_plane_pitch: usize = 20,
        /// From one of its rows to the next.
        b_row_pitch: usize = 20,
        /// Its factor.
        b_multiplier: usize = 26,
        /// What is added before the result is rounded.
        offset: i64 = 36,
        /// What is taken off each value of `a`.
        a_zero: i64 = 8,
        /// What is taken off each value of `b`.
        b_zero: i64 = 8,
        /// What is added to a result before it is clamped.
        zero: i64 = 8,
        /// Their product, rather than their sum. `a_multiplier` is then below 2^18, and `b` has no factor.
        multiplies: bool = 1,
        /// `b` has one word for each row, which all the pixels of that row take.
        broadcasts: bool = 1,
        /// The factors and `offset` have 18 bits after the point, and four times this many more.
        finer: usize = 2,
        /// Halves are rounded up, rather than to even.
        halves_up: bool = 1,
    }
}

/// What an instruction does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// The first of a program. A core that differs stops.
    Begin(Core, Extents),
    /// See [`Engine::Load`].
    Load(Transfer),
    /// See [`Engine::Save`].
    Save(Transfer),
    /// See [`Engine::Conv`].
    Conv(Target, Window, Filters),
    /// See [`Engine::Pool`].
    Pool(Target, Window, Pooling),
    /// See [`Engine::Eltwise`].
    Eltwise(Target, Terms),
    /// The last. It waits for every engine, and raises the interrupt.
    End,
}

/// Each operation's name and parts. Its opcode is its position, counted from 1 so that zeros are illegal.
pub const OPCODES: [(&str, &[Format]); 7] = [
    ("begin", &[Core::FORMAT, Extents::FORMAT]),
    ("load", &[Transfer::FORMAT]),
    ("save", &[Transfer::FORMAT]),
    ("conv", &[Target::FORMAT, Window::FORMAT, Filters::FORMAT]),
    ("pool", &[Target::FORMAT, Window::FORMAT, Pooling::FORMAT]),
    ("eltwise", &[Target::FORMAT, Terms::FORMAT]),
    ("end", &[]),
];

impl Operation {
    /// The engine that executes it, unless the dispatcher does.
    pub fn engine(&self) -> Option<Engine> {
        match self {
            Self::Begin(..) | Self::End => None,
            Self::Load(_) => Some(Engine::Load),
            Self::Save(_) => Some(Engine::Save),
            Self::Conv(..) => Some(Engine::Conv),
            Self::Pool(..) => Some(Engine::Pool),
            Self::Eltwise(..) => Some(Engine::Eltwise),
        }
    }

    /// Its position in [`OPCODES`], and a number for each field.
    fn numbers(&self) -> (usize, Vec<i64>) {
        match self {
            Self::Begin(a, b) => (0, [a.numbers(), b.numbers()].concat()),
            Self::Load(a) => (1, a.numbers()),
            Self::Save(a) => (2, a.numbers()),
            Self::Conv(a, b, c) => (3, [a.numbers(), b.numbers(), c.numbers()].concat()),
            Self::Pool(a, b, c) => (4, [a.numbers(), b.numbers(), c.numbers()].concat()),
            Self::Eltwise(a, b) => (5, [a.numbers(), b.numbers()].concat()),
            Self::End => (6, Vec::new()),
        }
    }

    fn from_numbers(position: usize, numbers: Vec<i64>) -> Self {
        let all = &mut numbers.into_iter();
        match position {
            0 => Self::Begin(Core::take(all), Extents::take(all)),
            1 => Self::Load(Transfer::take(all)),
            2 => Self::Save(Transfer::take(all)),
            3 => Self::Conv(Target::take(all), Window::take(all), Filters::take(all)),
            4 => Self::Pool(Target::take(all), Window::take(all), Pooling::take(all)),
            5 => Self::Eltwise(Target::take(all), Terms::take(all)),
            _ => Self::End,
        }
    }
}

fn fields_of(position: usize) -> impl Iterator<Item = &'static Field> + Clone {
    OPCODES[position].1.iter().flat_map(|format| format.fields)
}

/// An operation, and its place among those of the other engines.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Instruction {
    /// What it does.
    pub operation: Operation,
    /// It takes a token from each of these before it starts.
    pub wait: Engines,
    /// It gives a token to each of these when it is complete.
    pub signal: Engines,
}

impl Instruction {
    /// Fails on the first value that the encoding cannot hold.
    pub(crate) fn check_fields(&self) -> Result<(), String> {
        let (position, numbers) = self.operation.numbers();
        let sets = [("wait", self.wait), ("signal", self.signal)]
            .map(|(name, set)| (name, 0..=(1 << ENGINES) - 1, i64::from(set.0)));
        let fields =
            fields_of(position).zip(numbers).map(|(own, number)| (own.name, own.range(), number));
        let outside = fields.chain(sets).find(|(_, range, number)| !range.contains(number));
        let Some((name, range, number)) = outside else { return Ok(()) };
        Err(format!("{name} is {number}, but must be from {} to {}", range.start(), range.end()))
    }
}

impl From<Operation> for Instruction {
    fn from(operation: Operation) -> Self {
        Self { operation, wait: Engines::default(), signal: Engines::default() }
    }
}
