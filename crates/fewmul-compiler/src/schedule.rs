//! How a step's work is cut up. The text of a schedule appears only in reports and compiled files.

use std::{fmt, str::FromStr};

use crate::UnknownName;

/// With the algorithm, it tells a candidate from the others of its match.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Schedule {
    /// The algorithm has only one.
    Fixed,
    /// A GEMM that threads share.
    Split {
        /// The groups of rows (M), each of which reads all the weights.
        row_groups: usize,
        /// The parts of the filters (N), each of which reads all the inputs.
        filter_parts: usize,
    },
    /// Depth-first tiling of a chain of layers.
    DepthFirst {
        /// The rows of the last layer's output in one strip.
        height: usize,
    },
    /// A GEMM on a GPU, of floats or of bits.
    Blocks {
        /// The pixels (M) and the filters (N) of a thread block.
        size: [usize; 2],
        /// The parts of split-K.
        k_splits: usize,
    },
    /// Unfused Winograd on a GPU, whose tiles take turns in a workspace that stays in the cache.
    Chunks {
        /// The tiles (M) and the filters (N) of a thread block.
        size: [usize; 2],
        /// The parts that the tiles are cut into.
        count: usize,
    },
    /// A binary layer on a GPU, in the compiled files of earlier releases. No candidate has it, so such a
    /// step is planned again.
    Waves {
        /// The pixels that one wave computes.
        pixels: usize,
    },
    /// Tiles that pass through the accelerator's buffers.
    Tiles {
        /// How many there are in an image.
        count: usize,
        /// The rows and the columns of one.
        size: [usize; 2],
        /// The images that one takes in, which is more than 1 only if it has all their pixels.
        images: usize,
        /// The blocks of filters, each of which goes through all the tiles.
        filter_blocks: usize,
    },
}

impl fmt::Display for Schedule {
    /// Compiled files hold this text, so changing it takes a new format version.
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::Fixed => Ok(()),
            Self::Split { row_groups, filter_parts } => {
                write!(f, "rows in {row_groups}, filters in {filter_parts}")
            }
            Self::DepthFirst { height } => write!(f, "strips of height {height}"),
            Self::Blocks { size: [m, n], k_splits: 1 } => write!(f, "blocks of {m}x{n}"),
            Self::Blocks { size: [m, n], k_splits } => {
                write!(f, "blocks of {m}x{n}, the depth in {k_splits} parts")
            }
            Self::Chunks { size: [m, n], count } => {
                write!(f, "blocks of {m}x{n}, the tiles in {count} chunks")
            }
            Self::Waves { pixels } => write!(f, "{pixels} pixels to a wave"),
            Self::Tiles { count, size: [rows, columns], images, filter_blocks: blocks } => {
                write!(f, "{count} × {rows}x{columns} pixels")?;
                if images > 1 {
                    write!(f, " of {images} images")?;
                }
                if blocks > 1 { write!(f, ", in {blocks} blocks of filters") } else { Ok(()) }
            }
        }
    }
}

impl FromStr for Schedule {
    type Err = UnknownName;

    /// Fills each kind of schedule with the numbers in `text`, and takes the one that prints as it.
    fn from_str(text: &str) -> Result<Self, UnknownName> {
        let mut numbers = text.split(|c: char| !c.is_ascii_digit()).flat_map(str::parse);
        let [a, b, c, d, e] = [(); 5].map(|()| numbers.next().unwrap_or(1));
        let kinds = [
            Self::Fixed,
            Self::Split { row_groups: a, filter_parts: b },
            Self::DepthFirst { height: a },
            Self::Blocks { size: [a, b], k_splits: c },
            Self::Chunks { size: [a, b], count: c },
            Self::Waves { pixels: a },
            Self::Tiles { count: a, size: [b, c], images: 1, filter_blocks: d },
            Self::Tiles { count: a, size: [b, c], images: d, filter_blocks: e },
        ];
        kinds.into_iter().find(|schedule| schedule.to_string() == text).ok_or(UnknownName)
    }
}
