//! Identifies algorithms. Their names appear only in flags, reports and compiled files.

use std::{fmt, str::FromStr};

/// The kind of an algorithm, and the first word of its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum Family {
    /// A convolution that performs every multiplication of its definition.
    Direct,
    /// A convolution by Winograd's minimal filtering.
    Winograd,
    /// A convolution with one filter for each channel.
    Depthwise,
    /// A matrix product.
    Dense,
    /// A layer, a pooling or a padding on bits.
    Binary,
    /// Comparisons that turn floats into bits.
    Threshold,
    /// Pooling.
    Pool,
    /// A chain of element-wise operators.
    Elementwise,
    /// Resize, or a padding that repeats the input.
    Resample,
    /// A reduction along some axes.
    Reduce,
    /// Softmax, or a normalisation by the statistics along some axes.
    Normalize,
    /// An LSTM, a GRU or an RNN.
    Recurrent,
    /// Reading or writing at positions that a tensor gives.
    Gather,
    /// Finding the positions of the largest values, of those that are not zero, or of the best boxes.
    Search,
    /// A fast Fourier transform.
    Fourier,
    /// Data movement that always copies.
    Copy,
    /// A concatenation, whose operands' producers usually write it.
    Concat,
    /// A change of strides, which copies only if a user needs another layout.
    View,
    /// The gradient of a convolution's filter.
    Winrs,
    /// An instruction of the accelerator's convolution engine.
    Conv,
    /// An instruction of the accelerator's element-wise engine.
    Eltwise,
    /// A node that the accelerator folds into the addresses of its neighbours.
    Addressing,
    /// The reference interpreter.
    Reference,
}

const MAX_VARIANT_BYTES: usize = 24;

/// One algorithm, such as `winograd-f4-fused`: a family, perhaps a Winograd tile, and perhaps a variant.
///
/// Variants are an open set, so that an algorithm declares its identity in its own module. They are
/// stored inline, which keeps the type `Copy`, and are only ever compared whole.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct AlgorithmId {
    /// Its kind.
    pub family: Family,
    /// The outputs of a Winograd tile, down and across.
    tile: Option<[usize; 2]>,
    /// UTF-8, padded with zeros.
    variant: [u8; MAX_VARIANT_BYTES],
}

impl AlgorithmId {
    /// The family's basic algorithm. As a preference, it stands for the whole family.
    pub const fn new(family: Family) -> Self {
        Self { family, tile: None, variant: [0; MAX_VARIANT_BYTES] }
    }

    /// The algorithm of `family` that `variant` sets apart from the others.
    ///
    /// # Panics
    /// If `variant` has more than 24 bytes.
    pub const fn variant(family: Family, variant: &str) -> Self {
        let mut id = Self::new(family);
        id.variant.split_at_mut(variant.len()).0.copy_from_slice(variant.as_bytes());
        id
    }

    /// This algorithm with a Winograd tile of so many outputs, down and across.
    pub const fn with_tile(self, outputs: [usize; 2]) -> Self {
        Self { tile: Some(outputs), ..self }
    }

    /// Whether this algorithm has all that `wanted` specifies, as `winograd-f2-fused` has for
    /// `winograd-fused`. A square tile in `wanted` specifies only the height.
    pub fn satisfies(self, wanted: Self) -> bool {
        let has_tile = |[down, across]: [usize; 2]| {
            self.tile.is_some_and(|own| own[0] == down && (down == across || own[1] == across))
        };
        self.family == wanted.family
            && wanted.tile.is_none_or(has_tile)
            && (wanted.variant[0] == 0 || self.variant == wanted.variant)
    }
}

impl From<Family> for AlgorithmId {
    fn from(family: Family) -> Self {
        Self::new(family)
    }
}

impl fmt::Display for AlgorithmId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.family)?;
        match self.tile {
            Some([down, across]) if down == across => write!(f, "-f{down}")?,
            Some([down, across]) => write!(f, "-f{down}x{across}")?,
            None => {}
        }
        match String::from_utf8_lossy(&self.variant).trim_end_matches('\0') {
            "" => Ok(()),
            variant => write!(f, "-{variant}"),
        }
    }
}

impl fmt::Debug for AlgorithmId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Text that names no algorithm or schedule of this release.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UnknownName;

impl FromStr for AlgorithmId {
    type Err = UnknownName;

    fn from_str(name: &str) -> Result<Self, UnknownName> {
        let (family, rest) = name.split_once('-').unwrap_or((name, ""));
        let (second, after) = rest.split_once('-').unwrap_or((rest, ""));
        let tile = second.strip_prefix('f').and_then(|outputs| {
            let (down, across) = outputs.split_once('x').unwrap_or((outputs, outputs));
            Some([down.parse().ok()?, across.parse().ok()?])
        });
        match (family.parse(), if tile.is_some() { after } else { rest }) {
            (Ok(family), variant) if variant.len() <= MAX_VARIANT_BYTES => {
                Ok(Self { tile, ..Self::variant(family, variant) })
            }
            _ => Err(UnknownName),
        }
    }
}

/// The algorithm of each layer in a step. Their names are joined by `+`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Algorithms(pub Vec<AlgorithmId>);

impl<T: Into<AlgorithmId>> From<T> for Algorithms {
    fn from(only: T) -> Self {
        Self(vec![only.into()])
    }
}

impl fmt::Display for Algorithms {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.0.iter().map(AlgorithmId::to_string)).join("+"))
    }
}

impl FromStr for Algorithms {
    type Err = UnknownName;

    fn from_str(names: &str) -> Result<Self, UnknownName> {
        names.split('+').map(str::parse).collect::<Result<_, _>>().map(Self)
    }
}
