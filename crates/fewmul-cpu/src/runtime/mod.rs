//! What kernels run on: memory, threads, and the floating-point mode.
//!
//! A kernel works through raw pointers, since its tasks write interleaved parts of one tensor. Three
//! things make that sound:
//!
//! - Its constructor asserts that its views have the sizes that its loops assume.
//! - [`Frame`] hands out a pointer only for a view that lies inside its buffer, and has its element type.
//! - Tasks write disjoint elements, and the memory plan keeps a kernel's operands apart from its result,
//!   except as [`Kernel::in_place`] allows.

#![allow(unsafe_code)]

mod byte_source;
mod frame;
mod memory;
mod pool;
#[cfg(address_sanitizer)]
pub mod sanitizer;
mod scratch;
mod subnormals;
mod views;
mod weights;

use std::ops::Range;

use fewmul_compiler::{arena::Arena, view::View};

pub use self::{
    byte_source::ByteSource,
    frame::{Binding, Frame, Memory, Output, Region, Strip},
    memory::{Address, AlignedBuffer},
    pool::{OpenMp, Pool, Team, with_borrowed_threads, without_threads},
    scratch::{ScratchParts, TAG_BYTES, TaggedScratch},
    subnormals::Subnormals,
    views::{NhwcView, assert_flat, matrix_offset},
    weights::{AnyLayout, PackedAs, PackedWeights, WeightLayout},
};
use crate::Isa;

/// One parallel operation on fixed views.
pub trait Kernel: Send + Sync {
    /// Everything that it reads or writes.
    fn views(&self) -> Vec<&View>;

    /// The scratch memory that each worker needs. Its contents start out arbitrary.
    fn scratch_bytes(&self) -> usize {
        0
    }

    /// An operand and the result, if each element of the result is stored only after the same element
    /// of the operand has been read for the last time. The two may then share their memory.
    fn in_place(&self) -> Option<[&View; 2]> {
        None
    }

    fn run(&self, frame: &Frame);
}

/// What all the programs of a session share.
pub struct Runtime {
    pub isa: Isa,
    pub pool: Pool,
    pub arena: Arena<AlignedBuffer>,
}

impl Runtime {
    /// What a program's kernels run with.
    pub fn frame<'a>(&self, team: &'a Team, memory: Memory<'a>) -> Frame<'a> {
        Frame { isa: self.isa, team, threads: self.pool.threads(), memory, strip: None }
    }
}

/// Part `index` of `0..total` cut into `parts` that differ in length by at most one.
#[inline]
pub fn share(total: usize, parts: usize, index: usize) -> Range<usize> {
    total * index / parts..total * (index + 1) / parts
}

/// The elements that make a memory-bound task worth handing to another thread.
pub const TASK_ELEMENTS: usize = 16 << 10;
