"""The machine that a benchmark runs on."""

import platform
from pathlib import Path


def cpu_name() -> str:
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    info = {key.strip(): value.strip() for key, _, value in (s.partition(":") for s in lines)}
    if "model name" not in info:
        return platform.processor() or platform.machine()
    # A virtual machine often hides the model, and the vector level matters most.
    level = "AVX-512" if "avx512f" in info.get("flags", "").split() else "no AVX-512"
    return f"{info['model name']} (family {info.get('cpu family')}, {level})"


def _ticks() -> tuple[int, int]:
    """The time that this virtual machine has wanted to run, and the part that its host withheld."""
    path = Path("/proc/stat")
    if not path.exists():
        return 0, 0
    user, nice, system, _, _, irq, softirq, stolen = map(int, path.read_text().split()[1:9])
    return user + nice + system + irq + softirq + stolen, stolen


_AT_START = _ticks()


def stolen_share() -> float:
    """How much of the wanted time has been withheld since the benchmark began."""
    wanted, stolen = (now - then for now, then in zip(_ticks(), _AT_START, strict=True))
    return stolen / max(wanted, 1)
