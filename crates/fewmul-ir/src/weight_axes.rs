//! Tells which filter and which input channel each weight of a layer belongs to.

use crate::Op;

/// The order of the weights of a convolution, a transposed one or a dense layer. They are runs of
/// taps, each from one input channel to one filter.
#[derive(Clone, Copy, Debug)]
pub struct WeightAxes {
    /// The sizes of the first two axes.
    sizes: [usize; 2],
    taps: usize,
    groups: usize,
    /// Whether the channels are the first axis and the filters the second.
    channels_first: bool,
}

impl WeightAxes {
    /// For weights of `shape`, unless `op` has no weights or cannot have these.
    pub fn of(op: &Op, shape: &[usize]) -> Option<Self> {
        let (groups, channels_first) = match (op, shape.len()) {
            (Op::Conv(conv), 3..) => (conv.groups, false),
            (Op::ConvTranspose(conv), 3..) => (conv.groups, true),
            (Op::MatMul(product), 2) => (1, !product.transposed[1]),
            _ => return None,
        };
        let (sizes, taps) = ([shape[0], shape[1]], shape[2..].iter().product());
        let fits = !shape.contains(&0) && shape[0].is_multiple_of(groups);
        fits.then_some(Self { sizes, taps, groups, channels_first })
    }

    /// The number of filters, which is that of the result's channels.
    pub fn filters(&self) -> usize {
        if self.channels_first { self.sizes[1] * self.groups } else { self.sizes[0] }
    }

    /// Each run of `weights` in order: its taps, its filter and its input channel.
    pub fn runs<'a>(&self, weights: &'a [f32]) -> impl Iterator<Item = (&'a [f32], usize, usize)> {
        let Self { sizes: [outer, inner], taps, groups, channels_first } = *self;
        weights.chunks(inner * taps).enumerate().flat_map(move |(first, row)| {
            let group_start = first / (outer / groups) * inner;
            row.chunks(taps).zip(group_start..).map(move |(taps, second)| match channels_first {
                true => (taps, second, first),
                false => (taps, first, second),
            })
        })
    }

    /// The row-major offsets of one filter's weights, channel by channel and tap by tap.
    pub fn offsets(&self, filter: usize) -> impl Iterator<Item = usize> + use<> {
        let Self { sizes: [outer, inner], taps, groups, channels_first } = *self;
        let channels = if channels_first { outer / groups } else { inner };
        let (first, stride) = match channels_first {
            true => (filter / inner * channels * inner + filter % inner, inner),
            false => (filter * inner, 1),
        };
        let starts = (0..channels).map(move |channel| (first + channel * stride) * taps);
        starts.flat_map(move |start| start..start + taps)
    }

    /// The axis that per-filter scales run along. A grouped transposed convolution has no axis of
    /// filters, unless it is depthwise, so the nth filters of all its groups share a scale.
    pub fn scale_axis(&self) -> usize {
        usize::from(self.channels_first && self.sizes != [self.groups, 1])
    }
}
