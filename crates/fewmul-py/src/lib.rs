//! `fewmul._native`, which `python/fewmul` wraps. Keep `python/fewmul/_native.pyi` in step.
//!
//! This crate is internal to fewmul's Python package and may change in any release.

mod arrays;
mod command;
mod device_tensor;
mod devices;
mod dlpack;
mod error;
mod gpu_measure;
mod quantize;
mod run_options;
mod session;
mod support;
mod training;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        command::command,
        device_tensor::PyDeviceTensor,
        devices::{architecture_toml, device_problem, gpu_precisions, synchronize, waive_checks},
        dlpack::is_on_gpu,
        error::Error,
        gpu_measure::{bit_rates_json, fit_costs_json, replay_json},
        quantize::quantize,
        run_options::RunOptions,
        session::Session,
        support::{element_types, newest_opset, operators, parse_size},
        training::Trainer,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
