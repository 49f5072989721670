//! Sizes to suggest for a picture that a network with free sizes does not take.

use itertools::{Itertools, chain, iproduct};

/// Widths and heights that networks commonly need, the nearest to `size` first.
pub fn near(size: [usize; 2]) -> impl Iterator<Item = [usize; 2]> {
    /// What the strides of a network, or its patches, multiply up to.
    const STEPS: [usize; 19] =
        [2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 28, 32, 56, 64, 128, 256];
    /// A dense layer after the feature maps wants the size that it was trained at.
    const SQUARES: [usize; 12] = [28, 32, 64, 96, 112, 128, 224, 256, 299, 384, 512, 640];
    // Where the strides follow unpadded windows or aligned corners, a size is one over a multiple.
    let rounded = iproduct!(STEPS, [0, 1], [false, true]).map(|(step, extra, is_up)| {
        size.map(|own| {
            let steps =
                if is_up { (own - extra).div_ceil(step) } else { (own - extra + step / 2) / step };
            steps.max(1) * step + extra
        })
    });
    let all = chain(rounded, SQUARES.map(|side| [side; 2])).filter(|&own| own != size).unique();
    all.sorted_by_key(|own| own[0].abs_diff(size[0]) + own[1].abs_diff(size[1]))
}
