//! The GEMM that direct, dense, stem and Winograd layers share.
//!
//! M counts pixels or tiles, N filters, and K the channels of all the taps. `kc` is the length of a slice of
//! K. A [`MicroKernel`](micro_kernel::MicroKernel) computes a block of MR rows by NR vectors. Lanes run along
//! the filters. Inputs are broadcast from wherever they lie, so activations are never packed. Weights are
//! packed once, into [`Panels`] NR vectors wide.
//!
//! The loops around the micro-kernel are generic over its number format, and over the
//! [`BlockOutput`](micro_kernel::BlockOutput) that takes the accumulators. They differ in how they find a
//! block's rows: at a stride, or through an indirection buffer. The int8 algorithms have the loop in
//! [`integer`], on rows in their scratch memory, and [`int16`] has floats in fixed point. [`paired`] trades multiplications for additions.
//! Bits have a GEMM of their own in [`xnor`],
//! which has to carry partial counts across steps of K and so is no lane-wise multiply-add.

#![allow(unsafe_code)]

mod cost;
mod fp32;
mod indirect;
pub mod int16;
mod integer;
mod micro_kernel;
pub mod pack;
pub mod paired;
mod panels;
mod recurrent;
mod split;
mod strided;
pub mod xnor;

pub use self::{
    cost::{exchange_seconds, gemm_seconds, multiply_cycles, paired_seconds},
    fp32::Fp32,
    indirect::{IndirectBlock, Run, TapRows, indirect_block},
    integer::{IntegerFormat, IntegerGemm, IntegerKernel, Lane, Pairs, Quads, WeightPrefetch},
    micro_kernel::{Lookahead, MAX_MR, block_heights, block_of, row_blocks, step},
    panels::{MAX_PANEL_WIDTH, Panel, Panels},
    recurrent::Steps,
    split::Split,
    strided::{ScratchBlock, Sweep, scratch_block, sweep_blocks},
};
pub(crate) use self::{integer::with_integer_kernel, micro_kernel::with_block_size};
