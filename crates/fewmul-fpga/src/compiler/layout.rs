//! Where the values of one image lie in a tensor's words.

use std::ops::Range;

/// A channel-blocked layout, like NCHWc: planes of rows of words, where a word has one block of a
/// pixel's channels.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct BlockedLayout {
    /// The rows and the columns.
    pub sizes: [usize; 2],
    pub planes: usize,
    /// For each channel, its plane times the word's size, plus its byte. Joining and flattening leave
    /// gaps and change the order, and the next layer's weights follow suit, so no value has to move.
    pub slots: Vec<usize>,
    word: usize,
    /// Whether some of its planes are pixels to the layer that saves them.
    is_flattened: bool,
}

/// The rows and columns of a tensor with 2 to 4 axes.
pub fn spatial_sizes(shape: &[usize]) -> Option<[usize; 2]> {
    match *shape {
        [_, _] => Some([1, 1]),
        [_, _, columns] => Some([1, columns]),
        [_, _, rows, columns] => Some([rows, columns]),
        _ => None,
    }
}

impl BlockedLayout {
    /// The layout with the channels in their order, and no gaps between them.
    pub fn in_order(channels: usize, sizes: [usize; 2], word: usize) -> Self {
        Self {
            sizes,
            planes: channels.div_ceil(word),
            slots: (0..channels).collect(),
            word,
            is_flattened: false,
        }
    }

    pub fn is_in_order(&self) -> bool {
        *self == Self::in_order(self.slots.len(), self.sizes, self.word)
    }

    /// The planes that its channels would take without gaps.
    pub fn least_planes(&self) -> usize {
        self.slots.len().div_ceil(self.word)
    }

    pub fn pixels(&self) -> usize {
        self.sizes[0] * self.sizes[1]
    }

    pub fn words(&self) -> usize {
        self.planes * self.pixels()
    }

    /// The same channels, on a feature map of other sizes.
    pub fn resized(&self, sizes: [usize; 2]) -> Self {
        Self { sizes, ..self.clone() }
    }

    /// The same words, as the channels of one pixel.
    pub fn flattened(&self) -> Self {
        let is_flattened = self.is_flattened || self.pixels() > 1;
        Self {
            sizes: [1, 1],
            planes: self.words(),
            slots: self.places().collect(),
            is_flattened,
            ..*self
        }
    }

    /// The layout of a Concat: its own planes, and then those of `other`.
    pub fn joined(mut self, other: &Self) -> Self {
        self.slots.extend(other.slots.iter().map(|slot| self.planes * self.word + slot));
        self.planes += other.planes;
        self.is_flattened |= other.is_flattened;
        self
    }

    /// The layout of some `channels`, and the planes of this one that it consists of. A flattened layout has
    /// none, since a layer saves only whole planes of its own.
    pub fn sliced(&self, channels: impl Iterator<Item = usize>) -> Option<(Self, Range<usize>)> {
        let mut slots = Vec::from_iter(channels.map(|channel| self.slots[channel]));
        let planes = slots.iter().min()? / self.word..slots.iter().max()? / self.word + 1;
        slots.iter_mut().for_each(|slot| *slot -= planes.start * self.word);
        (!self.is_flattened).then(|| (Self { planes: planes.len(), slots, ..*self }, planes))
    }

    /// The byte of each value, channel after channel.
    fn places(&self) -> impl Iterator<Item = usize> {
        let (pixels, word) = (self.pixels(), self.word);
        let of_channel = move |slot: &usize| {
            let first = slot / word * pixels * word + slot % word;
            (0..pixels).map(move |pixel| first + pixel * word)
        };
        self.slots.iter().flat_map(of_channel)
    }

    pub fn pack(&self, values: &[i8]) -> Vec<u8> {
        let mut bytes = vec![0; self.words() * self.word];
        self.places().zip(values).for_each(|(at, &value)| bytes[at] = value as u8);
        bytes
    }

    pub fn unpack(&self, bytes: &[u8]) -> impl Iterator<Item = i8> {
        self.places().map(|at| bytes[at] as i8)
    }

    /// The plane, the row and the column of the value with this index.
    pub fn position(&self, index: usize) -> [usize; 3] {
        let (channel, pixel) = (index / self.pixels(), index % self.pixels());
        [self.slots[channel] / self.word, pixel / self.sizes[1], pixel % self.sizes[1]]
    }
}
