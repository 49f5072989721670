//! What the machine and the environment's variables say.

use std::{env, ffi::OsString, fs};

use fewmul_cpu::Level;
use fewmul_gpu::Target;

use crate::Error;

/// The smaller of the machine's memory and the container's limit, where the system says. Asking for
/// more would not fail cleanly: the process would be killed once it touched the memory.
pub fn memory() -> usize {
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

/// The fastest vector level of this machine, unless the environment names another.
pub fn vector_level() -> Result<Level, Error> {
    let levels = Level::available();
    let Some(variable) = Variable::read("FEWMUL_VECTOR_LEVEL") else { return Ok(levels[0]) };
    levels.iter().copied().find(|level| variable.value == level.name()).ok_or_else(|| {
        let names: Vec<_> = levels.iter().map(|level| level.name()).collect();
        variable.refuse(&format!("this machine runs only {}", names.join(", ")))
    })
}

/// The GPU that the emulator stands in for.
pub fn emulated_target() -> Result<Target, Error> {
    const NAME: &str = "FEWMUL_EMULATED_GPU";
    let variable = Variable::read(NAME).unwrap_or(Variable { name: NAME, value: "sm_90".into() });
    let target = variable.value.to_str().and_then(Target::named);
    target.ok_or_else(|| {
        variable
            .refuse("there is no such GPU; name a target such as sm_75, sm_90, gfx942 or gfx1100")
    })
}

/// The seed for random delays in the accelerator's simulator, and for stalls on the RTL's bus.
pub fn fpga_stalls() -> Result<Option<u64>, Error> {
    let Some(variable) = Variable::read("FEWMUL_FPGA_STALLS") else { return Ok(None) };
    let seed = variable.value.to_str().and_then(|text| text.parse().ok());
    seed.map(Some).ok_or_else(|| variable.refuse("must be a number"))
}

struct Variable {
    name: &'static str,
    value: OsString,
}

impl Variable {
    /// An empty one counts as unset.
    fn read(name: &'static str) -> Option<Self> {
        env::var_os(name).filter(|value| !value.is_empty()).map(|value| Self { name, value })
    }

    fn refuse(&self, reason: &str) -> Error {
        Error::Option(format!("{} is '{}', but {reason}", self.name, self.value.display()))
    }
}
