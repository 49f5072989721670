//! What the machine and the environment's variables say.

use std::{env, ffi::OsString, fs};

use sysinfo::{MemoryRefreshKind, System};

use crate::Error;

/// The smaller of the machine's memory and the container's limit, where the system says. Asking for
/// more would not fail cleanly: the process would be killed once it touched the memory.
pub fn memory() -> usize {
    let mut system = System::new();
    system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
    let machine = Some(system.total_memory()).filter(|&bytes| bytes > 0);
    // sysinfo's `cgroup_limits` gives nothing without `memory.stat`, which gVisor lacks.
    let limits = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];
    let read = |path| fs::read_to_string(path).ok()?.trim().parse().ok();
    let least = limits.into_iter().filter_map(read).chain(machine).min();
    least.and_then(|bytes| bytes.try_into().ok()).unwrap_or(usize::MAX)
}

/// Parses the environment variable `name`, unless it is unset or empty. If `parse` gives `None`, the
/// error has the variable's value, and `problem` as the reason.
pub fn variable<T>(
    name: &str,
    parse: impl FnOnce(&str) -> Option<T>,
    problem: &str,
) -> Result<Option<T>, Error> {
    let read = |value: OsString| {
        let invalid = || Error::Option(format!("{name} is '{}', but {problem}", value.display()));
        value.to_str().and_then(parse).ok_or_else(invalid)
    };
    env::var_os(name).filter(|value| !value.is_empty()).map(read).transpose()
}
