//! What the machine and the environment's variables say.

use std::{env, ffi::OsString};

use sysinfo::{MemoryRefreshKind, System};

use crate::Error;

/// The smaller of the machine's memory and the container's limit, where the system says. Asking for
/// more would not fail cleanly: the process would be killed once it touched the memory.
pub fn memory() -> usize {
    let mut system = System::new();
    system.refresh_memory_specifics(MemoryRefreshKind::nothing().with_ram());
    let bytes = match system.total_memory() {
        // The system does not say, and `cgroup_limits` would panic.
        0 => u64::MAX,
        machine => system.cgroup_limits().map_or(machine, |limits| limits.total_memory),
    };
    bytes.try_into().unwrap_or(usize::MAX)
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
