//! The compiler, the verifier, the simulator and the hardware, against the integer reference.

mod batches;
mod common;
mod compiler;
#[cfg(unix)]
mod fork;
mod hardware;
mod manual;
mod validation;
mod versions;
