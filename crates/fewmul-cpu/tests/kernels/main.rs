//! Holds every kernel to the reference, on seeded zero-mean data, at each ISA that the
//! machine can run. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` make a longer or another sweep.

mod activations;
mod axes;
mod binary;
mod blocks;
mod convolution;
mod extremes;
mod fusions;
mod glue;
mod harness;
mod int16;
mod int8;
mod int8_harness;
mod irregular;
mod misuse;
mod narrow;
mod own_windows;
mod paired;
mod planning;
mod pooling;
mod resampling;
mod schedules;
