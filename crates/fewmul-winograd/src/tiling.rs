//! Dilation as addressing.
//!
//! At dilation `d`, the outputs `a, a + d, a + 2d, ...` read only inputs that are `d` apart: each of
//! the `d` phases is an undilated convolution. So the input and output transforms have stride `d`,
//! and the tiles of all phases share one GEMM.

/// How one axis of the output is cut into tiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tiling {
    /// The outputs on the axis.
    pub outputs: usize,
    /// The distance between the outputs of one tile, and between its inputs.
    pub dilation: usize,
    /// The outputs in a tile.
    pub tile: usize,
}

impl Tiling {
    /// The number of tiles. None of them lies wholly past the edge.
    pub fn count(&self) -> usize {
        let block = self.dilation * self.tile;
        self.outputs / block * self.dilation + (self.outputs % block).min(self.dilation)
    }

    /// The first output of a tile. Its last ones may lie past the edge.
    ///
    /// The phases take turns, so that consecutive tiles are close in memory.
    #[inline]
    pub fn origin(&self, index: usize) -> usize {
        index / self.dilation * self.dilation * self.tile + index % self.dilation
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tiles_cover_each_output_once() {
        for (outputs, dilation) in (1..40).flat_map(|n| (1..12).map(move |d| (n, d))) {
            for tile in [2, 4, 6] {
                let tiling = Tiling { outputs, dilation, tile };
                let origins: Vec<_> = (0..tiling.count()).map(|i| tiling.origin(i)).collect();
                assert!(origins.iter().all(|&origin| origin < outputs), "{tiling:?}");
                let all = origins.iter().flat_map(|o| (0..tile).map(move |i| o + i * dilation));
                let mut covered: Vec<_> = all.filter(|&at| at < outputs).collect();
                covered.sort_unstable();
                assert_eq!(covered, Vec::from_iter(0..outputs), "{tiling:?}");
            }
        }
    }
}
