//! The epilogues that layers on floats run in their own kernels: a bias, a residual and an activation.

#![allow(unsafe_code)]

mod activation;
mod fused;
mod output;

pub use self::{
    activation::{Runs, activate, exp},
    fused::Fused,
    output::{OutputStage, OutputWriter},
};
