//! Keeps a few samples for the report, spread evenly over a set whose size is not known beforehand.

use fewmul_ir::{Tensor, TensorView};

const MOST_KEPT: usize = 8;

#[derive(Default)]
pub struct Subset {
    kept: Vec<Vec<Tensor>>,
    offered: usize,
    /// How often the distance between the kept samples has doubled.
    doublings: u32,
}

impl Subset {
    pub fn offer(&mut self, sample: &[TensorView]) {
        if self.offered == MOST_KEPT << self.doublings {
            self.kept = self.kept.drain(..).step_by(2).collect();
            self.doublings += 1;
        }
        if self.offered.is_multiple_of(1 << self.doublings) {
            self.kept.push(sample.iter().map(|input| input.to_tensor()).collect());
        }
        self.offered += 1;
    }

    pub fn offered(&self) -> usize {
        self.offered
    }

    pub fn kept(&self) -> &[Vec<Tensor>] {
        &self.kept
    }
}
