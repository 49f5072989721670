//! Packs the signs of a layer's weights.
//!
//! A subpanel is 32 filters: half of a GEMM's panel. It holds `[tap][word of channels][filter]`, made up to
//! an even number of words, so that a vector has the same word of neighbouring filters. After that comes each
//! tap's sum of signs, `[tap][filter]`, which makes up for a tap that lies in the zero padding.

#![allow(unsafe_code)]

use fewmul_compiler::view::View;
use fewmul_ir::DType;

use crate::{
    bits::word_of,
    gemm::xnor::{WORD, store_weights},
    runtime::{Frame, Kernel, WeightLayout, assert_flat},
};

/// How many words hold the signs of one filter.
pub fn words(channels: usize, taps: usize) -> usize {
    (taps * channels.div_ceil(WORD)).next_multiple_of(2)
}

/// Where a subpanel's sums start, and its size, in words.
pub fn subpanel(channels: usize, taps: usize, spread: usize) -> [usize; 2] {
    let signs = (words(channels, taps) * spread + spread - 1) * WORD;
    [signs, signs + taps * WORD]
}

/// The words that the weights take.
pub fn packed_size(filters: usize, channels: usize, taps: usize, spread: usize) -> usize {
    filters.div_ceil(WORD) * subpanel(channels, taps, spread)[1]
}

/// One bit for each weight, or about two with a spread of 2.
#[derive(Debug, PartialEq)]
pub struct SignPanels {
    pub spread: usize,
}

impl WeightLayout for SignPanels {
    fn size(&self, [_, filters, channels, taps]: [usize; 4]) -> (DType, usize) {
        (DType::U32, packed_size(filters, channels, taps, self.spread))
    }

    fn packer(&self, source: &View, target: &View) -> Box<dyn Kernel> {
        let [1, filters, channels, taps] = source.shape[..] else { panic!("there is one group") };
        assert_flat(target, packed_size(filters, channels, taps, self.spread));
        Box::new(PackSigns { source: source.clone(), spread: self.spread, target: target.clone() })
    }
}

struct PackSigns {
    /// `[1, filter, channel, tap]`.
    source: View,
    spread: usize,
    target: View,
}

impl Kernel for PackSigns {
    fn views(&self) -> Vec<&View> {
        vec![&self.source, &self.target]
    }

    fn run(&self, frame: &Frame) {
        let (source, target) = (frame.read::<f32>(&self.source), frame.write::<u32>(&self.target));
        let [_, filters, channels, taps] = std::array::from_fn(|i| self.source.shape[i]);
        let strides = &self.source.strides;
        let ([sums_start, size], per_tap) =
            (subpanel(channels, taps, self.spread), channels.div_ceil(WORD));
        frame.team.run(filters.div_ceil(WORD), |index, _| {
            // SAFETY: `packer` has asserted the size, and the subpanel is this task's.
            let own = unsafe { std::slice::from_raw_parts_mut(target.at(index * size), size) };
            own.fill(0);
            let (signs, sums) = own.split_at_mut(sums_start);
            let sums: &mut [f32] = bytemuck::cast_slice_mut(sums);
            let mut all = vec![[0; WORD]; words(channels, taps)];
            for (first, tap) in
                (0..channels).step_by(WORD).flat_map(|first| (0..taps).map(move |tap| (first, tap)))
            {
                let words = &mut all[tap * per_tap + first / WORD];
                for (lane, filter) in (index * WORD..filters).take(WORD).enumerate() {
                    let start = filter as isize * strides[1] + tap as isize * strides[3];
                    let at = |channel| source.at_signed(start + channel as isize * strides[2]);
                    // SAFETY: the indices lie within the view, which `read` has checked.
                    let is_positive = |channel: usize| unsafe { *at(channel) }.is_sign_positive();
                    words[lane] = word_of(first, channels, is_positive);
                    sums[tap * WORD + lane] +=
                        2.0 * words[lane].count_ones() as f32 - WORD.min(channels - first) as f32;
                }
            }
            store_weights(&all, signs);
        });
    }
}
