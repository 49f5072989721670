//! How an engine goes through the taps in a row of a window.
//!
//! A line holds the same tap of neighbouring windows, so what lies `j` pixels further on is also a later tap
//! of this window: the one `j` strides away. A depthwise step multiplies a few such taps at once.

/// The most taps on a side of a window, and the greatest dilation, that their fields hold.
pub const MOST_KERNEL: usize = 4095;

/// Evenly spaced steps.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Steps {
    pub count: usize,
    /// From one step's first tap to the next one's.
    pub dilation: usize,
    /// The taps of a depthwise step, or 0 for a step that has one tap of every channel.
    pub neighbours: usize,
}

impl Steps {
    /// The fewest depthwise steps of so many `neighbours` that reach each of `kernel` taps.
    pub fn covering(kernel: usize, [stride, dilation]: [usize; 2], neighbours: usize) -> Self {
        let with = |own: usize| {
            let steps = Self { count: 0, dilation: own, neighbours };
            let count =
                |most: usize, tap| Some(most.max(steps.place(tap * dilation, stride)?[0] + 1));
            Some(Self { count: (0..kernel).try_fold(0, count)?, ..steps })
        };
        let tried = (1..=neighbours).flat_map(|n| [n * dilation, n * stride]);
        let found = tried.filter(|&own| own <= MOST_KERNEL).filter_map(with);
        found.min_by_key(|steps| steps.count).unwrap_or(Self {
            count: kernel,
            dilation,
            neighbours,
        })
    }

    /// The earliest step that has the tap at this `offset` in its window, and which of its neighbours that is.
    pub fn place(&self, offset: usize, stride: usize) -> Option<[usize; 2]> {
        (0..self.neighbours.max(1)).rev().find_map(|neighbour| {
            let first = offset.checked_sub(neighbour * stride)?;
            first.is_multiple_of(self.dilation).then(|| [first / self.dilation, neighbour])
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn common_kernels_take_few_steps() {
        let count = |kernel, stride, dilation| Steps::covering(kernel, [stride, dilation], 3).count;
        assert_eq!([3, 5, 7].map(|kernel| count(kernel, 1, 1)), [1, 2, 3]);
        assert_eq!([3, 5, 7].map(|kernel| count(kernel, 2, 1)), [2, 2, 3]);
        assert_eq!([2, 4].map(|dilation| count(3, 1, dilation)), [2, 3]);
    }
}
