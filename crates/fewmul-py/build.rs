//! On macOS, a module that Python loads needs linker flags that only maturin would otherwise pass.

fn main() {
    pyo3_build_config::add_extension_module_link_args();
}
