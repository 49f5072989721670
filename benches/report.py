"""The benchmark's results, and their Markdown and JSON forms."""

import json
import platform
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path


@dataclass
class Result:
    """One engine on one case."""

    error: float | None = None
    left_out: str | None = None
    times_ms: list[float] = field(default_factory=list)

    @property
    def median_ms(self) -> float | None:
        return statistics.median(self.times_ms) if self.times_ms else None


# Keyed by case, then by engine.
Results = dict[str, dict[str, Result]]


def speedup(row: dict[str, Result]) -> float | None:
    """The fastest peer's time over fewmul's, where both were timed."""
    times = {engine: time for engine, result in row.items() if (time := result.median_ms)}
    ours = times.pop("fewmul", None)
    return min(times.values()) / ours if ours and times else None


def cpu_name() -> str:
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    info = {key.strip(): value.strip() for key, _, value in (s.partition(":") for s in lines)}
    if "model name" not in info:
        return platform.processor() or platform.machine()
    # A virtual machine often hides the model, and the vector level matters most.
    level = "AVX-512" if "avx512f" in info.get("flags", "").split() else "no AVX-512"
    return f"{info['model name']} (family {info.get('cpu family')}, {level})"


def versions(engines: Sequence[str]) -> dict[str, str]:
    found = {}
    for engine in engines:
        try:
            found[engine] = version(engine)
        except PackageNotFoundError:
            found[engine] = "not installed"
    return found


def cell(value: float | None, spec: str) -> str:
    return "-" if value is None else format(value, spec)


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))


def as_markdown(results: Results, engines: Sequence[str], threads: int) -> str:
    times = [
        [case, *(cell(row[e].median_ms, ".2f") for e in engines), cell(speedup(row), ".2f")]
        for case, row in results.items()
    ]
    errors = [
        [case, *(cell(row[e].error, ".1e") for e in engines)] for case, row in results.items()
    ]
    notes = [
        f"- {engine} is left out of {case}: {result.left_out}"
        for case, row in results.items()
        for engine, result in row.items()
        if result.left_out
    ]
    installed = ", ".join(f"{engine} {number}" for engine, number in versions(engines).items())
    parts = [
        f"{cpu_name()}. Batch 1, fp32, {threads} threads.\n{installed}.",
        "Median milliseconds:",
        table(["case", *engines, "fastest peer / fewmul"], times),
        "Relative L2 distance from ONNX Runtime's output:",
        table(["case", *engines], errors),
        "\n".join(notes),
    ]
    return "\n\n".join(filter(None, parts))


def as_json(results: Results, engines: Sequence[str], threads: int) -> str:
    cases = {
        case: {
            "speedup": speedup(row),
            "engines": {e: {"median_ms": r.median_ms, **asdict(r)} for e, r in row.items()},
        }
        for case, row in results.items()
    }
    setting = {"cpu": cpu_name(), "threads": threads, "versions": versions(engines)}
    return json.dumps({**setting, "cases": cases}, indent=2)
