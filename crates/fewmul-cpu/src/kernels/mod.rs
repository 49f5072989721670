//! The vector kernels, each written once for every level.
//!
//! A kernel works through raw pointers, since its tasks write interleaved parts of one tensor. Three
//! things make that sound:
//!
//! - Its constructor asserts that its views have the sizes that its loops assume.
//! - [`Frame`] hands out a pointer only for a view that lies inside its buffer.
//! - Tasks write disjoint elements, and the memory plan keeps a kernel's operands apart from its result,
//!   except as [`Kernel::in_place`] allows.

#![allow(unsafe_code)]

mod activation;
pub mod binary;
pub mod direct;
pub mod elementwise;
pub mod epilogue;
mod frame;
pub mod gradient;
pub mod lanes;
pub mod multiply;
pub mod pack;
mod padding;
pub mod peak;
pub mod planar;
pub mod planes;
pub mod recurrent;
pub mod resample;
pub mod simd;
pub mod sliding;
pub mod strips;
pub mod subnormals;
pub mod tasks;
pub mod transpose;
pub mod unpacked;
pub mod winograd;

use std::ops::Range;

pub use frame::{Frame, Memory, Output, Storage};

use crate::view::View;

/// One parallel operation on fixed views.
pub trait Kernel: Send + Sync {
    /// Everything that it reads or writes.
    fn views(&self) -> Vec<&View>;

    /// The floats of scratch memory that each worker needs. Their contents start out arbitrary.
    fn scratch(&self) -> usize {
        0
    }

    /// An operand and the result, if each element of the result is stored only after the same element
    /// of the operand has been read for the last time. The two may then share their memory.
    fn in_place(&self) -> Option<[&View; 2]> {
        None
    }

    fn run(&self, frame: &Frame);
}

/// Part `index` of `0..total` cut into `parts` that differ in length by at most one.
#[inline]
pub fn share(total: usize, parts: usize, index: usize) -> Range<usize> {
    total * index / parts..total * (index + 1) / parts
}

/// The elements that make a memory-bound task worth handing to another thread.
pub const TASK_ELEMENTS: usize = 16 << 10;

/// A pointer that tasks may share.
#[derive(Clone, Copy, Debug)]
pub struct Address(*mut f32);

// SAFETY: the pointer is only a number here; each use has to be justified where it is made.
unsafe impl Send for Address {}
// SAFETY: as for `Send`.
unsafe impl Sync for Address {}

impl Address {
    /// The pointer `offset` floats further on, which need not be in bounds.
    #[inline(always)]
    fn at(self, offset: usize) -> *mut f32 {
        self.0.wrapping_add(offset)
    }

    #[inline(always)]
    fn at_signed(self, offset: isize) -> *mut f32 {
        self.0.wrapping_offset(offset)
    }
}

/// How far into `view` the matrix with this row-major `index` over all but the last two axes lies.
fn matrix_offset(view: &View, mut index: usize) -> isize {
    let mut offset = 0;
    for (&size, &stride) in view.shape.iter().zip(&view.strides).rev().skip(2) {
        offset += (index % size) as isize * stride;
        index /= size;
    }
    offset
}
