//! How much memory the process may use.

use std::fs;

/// The smaller of the machine's memory and the container's limit, where the system says. Asking for
/// more would not fail cleanly: the process would be killed once it touched the memory.
pub fn available() -> usize {
    let read = |path: &str| fs::read_to_string(path).unwrap_or_default();
    let kibibytes = |line: &str| {
        line.strip_prefix("MemTotal:")?.trim().strip_suffix(" kB")?.parse::<usize>().ok()
    };
    let machine =
        read("/proc/meminfo").lines().find_map(kibibytes).map(|size| size.saturating_mul(1024));
    let limits = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];
    let container = limits.into_iter().filter_map(|path| read(path).trim().parse().ok());
    container.chain(machine).min().unwrap_or(usize::MAX)
}
