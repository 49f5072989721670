//! Tells whether a tensor has one value, or one magnitude, for each channel.

use crate::{Tensor, index};

impl Tensor {
    /// The value for each of the `channels` on `axis`, if the tensor is fp32, and broadcasting it to
    /// `rank` axes repeats it along all the others.
    #[doc(hidden)]
    pub fn per_channel(&self, rank: usize, axis: usize, channels: usize) -> Option<Vec<f32>> {
        let mut sizes = (rank.checked_sub(self.shape().len())?..).zip(self.shape());
        let fits = sizes.all(|(at, &size)| size == 1 || (at, size) == (axis, channels));
        let values = self.values::<f32>().ok().filter(|_| fits)?;
        Some(values.iter().copied().cycle().take(channels).collect())
    }

    /// The magnitude at each index of `axis`, if the tensor is fp32 and all the elements there have it.
    /// It is finite, and may be 0.
    #[doc(hidden)]
    pub fn magnitudes(&self, axis: usize) -> Option<Vec<f32>> {
        // Asking the integers first spares nearly all 8-bit weights their floats.
        if axis >= self.shape().len() || self.exact_form().is_some_and(|form| form.is_uneven(axis))
        {
            return None;
        }
        let values = self.values::<f32>().ok().filter(|values| !values.is_empty())?;
        let [_, count, inner] = index::around(self.shape(), axis..axis + 1);
        let magnitudes: Vec<_> =
            values.iter().step_by(inner).take(count).map(|w| w.abs()).collect();
        // Without an early end, the inner loops are vectorised.
        let is_even = |block: &[f32]| match inner {
            1 => block.iter().zip(&magnitudes).fold(true, |all, (w, &m)| all & (w.abs() == m)),
            _ => std::iter::zip(block.chunks(inner), &magnitudes)
                .all(|(run, &m)| run.iter().fold(true, |all, w| all & (w.abs() == m))),
        };
        let is_binary =
            magnitudes.iter().all(|m| m.is_finite()) && values.chunks(count * inner).all(is_even);
        is_binary.then_some(magnitudes)
    }
}
