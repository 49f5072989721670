//! Every kernel on the emulator, against the reference. Each case compiles kernels of its own, so there
//! are few; set `PROPTEST_CASES` and `PROPTEST_RNG_SEED` for a longer sweep.

mod binary;
#[cfg(unix)]
mod fork;
mod glue;
mod gradient;
mod harness;
mod layers;
mod own_windows;
mod planning;
