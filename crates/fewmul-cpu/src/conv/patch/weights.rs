//! Packs the weights of a narrow layer.

#![allow(unsafe_code)]

use fewmul_compiler::view::View;
use fewmul_ir::DType;

use super::plan::Lanes;
use crate::runtime::{Frame, Kernel, WeightLayout, assert_flat};

/// Weights as `[block][vector][channel][tap][lane]`, with zeros in the lanes that have no filter.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TapRows {
    /// The floats in a vector.
    pub width: usize,
    pub lanes: Lanes,
}

impl WeightLayout for TapRows {
    fn size(&self, [groups, filters, channels, taps]: [usize; 4]) -> (DType, usize) {
        let [blocks, block_filters] = self.lanes.blocks(groups, filters);
        (DType::F32, blocks * block_filters.next_multiple_of(self.width) * channels * taps)
    }

    fn packer(&self, source: &View, target: &View) -> Box<dyn Kernel> {
        assert_flat(target, self.size(std::array::from_fn(|i| source.shape[i])).1);
        Box::new(Pack { layout: *self, views: [source.clone(), target.clone()] })
    }
}

struct Pack {
    layout: TapRows,
    /// The source and the target.
    views: [View; 2],
}

impl Kernel for Pack {
    fn views(&self) -> Vec<&View> {
        self.views.iter().collect()
    }

    fn run(&self, frame: &Frame) {
        let (TapRows { width, lanes }, view) = (self.layout, &self.views[0]);
        let (source, target) = (frame.read::<f32>(view), frame.write::<f32>(&self.views[1]));
        let &[groups, filters, channels, taps] = &view.shape[..] else { unreachable!() };
        let [blocks, block_filters] = lanes.blocks(groups, filters);
        let (padded, by_channel, by_tap) =
            (block_filters.next_multiple_of(width), view.strides[2], view.strides[3]);
        frame.team.run(blocks, |block, _| {
            for own in 0..padded {
                let filter = block * block_filters + own;
                let exists = own < block_filters && filter < groups * filters;
                let from = view.distance(&[filter / filters, filter % filters]);
                let to = (block * padded + own - own % width) * channels * taps + own % width;
                for (channel, tap) in
                    (0..channels).flat_map(|channel| (0..taps).map(move |tap| (channel, tap)))
                {
                    let from = source
                        .at_signed(from + channel as isize * by_channel + tap as isize * by_tap);
                    // SAFETY: the source has the filters that exist, and the block's part of the target is this task's.
                    unsafe {
                        *target.at(to + (channel * taps + tap) * width) =
                            if exists { *from } else { 0.0 }
                    };
                }
            }
        });
    }
}
