//! The host's side of `kernels/bits/format.h`.

use fewmul_compiler::{lowering::Bits, view::View};
use fewmul_ir::Tensor;

/// The words of a matrix of bits.
fn words(rows: usize, blocks: usize) -> usize {
    rows.div_ceil(8) * blocks * 32
}

/// The word and the mask of a bit.
fn place(blocks: usize, row: usize, column: usize) -> (usize, u32) {
    let word = (row / 8 * blocks + column / 128) * 32 + row % 8 * 4 + column / 32 % 4;
    (word, 1 << (column % 8 * 4 + column / 8 % 4))
}

/// The words of one plane of a feature map of signs.
pub fn plane_words(shape: &[usize]) -> usize {
    words(shape.iter().product::<usize>() / shape[1], shape[1].div_ceil(128))
}

/// The values of `bits` in their logical order. `stored` is the buffer that its planes lie in.
pub fn decode(bits: &Bits, stored: &[u32]) -> Vec<f32> {
    let (channels, area) = (bits.channels(), bits.pixels() / bits.shape[0]);
    let value = |i: usize| {
        let (pixel, channel) = (i / area / channels * area + i % area, i / area % channels);
        let (word, mask) = place(channels.div_ceil(128), pixel, channel);
        match bits.planes.iter().position(|plane| stored[plane.offset + word] & mask != 0) {
            Some(0) => bits.magnitude,
            Some(_) => 0.0,
            None => -bits.magnitude,
        }
    };
    (0..bits.pixels() * channels).map(value).collect()
}

/// The blocks in a filter's row. The longest step of a kernel takes four.
fn filter_blocks(channels: usize, taps: usize) -> usize {
    (taps * channels.div_ceil(128)).next_multiple_of(4)
}

/// The bytes of the packed weights, and of their totals if the padding keeps the size of a feature map.
pub fn packed_bytes(filters: usize, channels: usize, taps: usize) -> usize {
    4 * (words(filters.next_multiple_of(32), filter_blocks(channels, taps)) + (taps + 1) * filters)
}

/// The signs of weights `[1, filter, channel, tap]`, with each tap in whole blocks, and their sums as
/// `[tap, filter]`.
pub fn pack(values: &[f32], view: &View) -> [Tensor; 2] {
    let [_, filters, channels, taps] = view.shape[..] else { unreachable!("it has four axes") };
    let blocks = filter_blocks(channels, taps);
    let (mut bits, mut totals) =
        (vec![0u32; words(filters.next_multiple_of(32), blocks)], vec![0f32; taps * filters]);
    for (filter, channel) in (0..filters * channels).map(|i| (i / channels, i % channels)) {
        // See `filter_row` in `count.h`.
        let row = filter / 32 * 32 + filter % 8 / 2 * 8 + filter / 8 % 4 * 2 + filter % 2;
        for tap in 0..taps {
            let sign = 1f32.copysign(values[view.position(&[0, filter, channel, tap])]);
            let (word, mask) = place(blocks, row, tap * channels.next_multiple_of(128) + channel);
            bits[word] |= if sign > 0.0 { mask } else { 0 };
            totals[tap * filters + filter] += sign;
        }
    }
    [Tensor::vector(bits), Tensor::new([taps, filters], totals).expect("it has that size")]
}
