//! Keeps the library mapped when ONNX Runtime unloads it.
//!
//! Its tables are computed once and never freed, so each new mapping would leak them and repeat the kernels'
//! self-check. Rust's thread-local destructors would also point into code that is gone. macOS never unloads
//! a library that has thread-local variables.

use std::env;

fn main() {
    if env::var("CARGO_CFG_TARGET_OS").is_ok_and(|system| system == "linux") {
        println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    }
}
