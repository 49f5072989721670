"""The benchmark's results, and their Markdown and JSON forms."""

import json
import os
import statistics
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, TextIO

from host import cpu_name, stolen_share


@dataclass
class Outcome:
    """One engine on one case."""

    left_out: str | None = None


@dataclass
class Result(Outcome):
    """Its error and its times."""

    error: float | None = None
    times_ms: list[float] = field(default_factory=list)

    @property
    def median_ms(self) -> float | None:
        return statistics.median(self.times_ms) if self.times_ms else None


# Keyed by case, then by engine.
Results = dict[str, dict[str, Result]]


def speedup(row: Mapping[str, Result]) -> float | None:
    """The fastest peer's time over fewmul's, where both were timed."""
    times = {engine: time for engine, result in row.items() if (time := result.median_ms)}
    ours = times.pop("fewmul", None)
    return min(times.values()) / ours if ours and times else None


def one_line(failure: Exception) -> str:
    return " ".join(f"{type(failure).__name__}: {failure}".split())


def ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator and denominator else None


def summary(ratios: Mapping[str, float | None]) -> dict[str, Any]:
    """The geometric mean and the minimum of the cases' ratios, and the minimum's case."""
    known = {case: value for case, value in ratios.items() if value}
    return {
        "cases": len(known),
        "geometric_mean": statistics.geometric_mean(known.values()) if known else None,
        "minimum": min(known.values(), default=None),
        "minimum_case": min(known, key=known.__getitem__, default=None),
    }


def summary_table(ratios: Mapping[str, Mapping[str, float | None]]) -> str:
    """A row for each kind of ratio. They are keyed by their title, then by case."""
    rows = []
    for title, by_case in ratios.items():
        own = summary(by_case)
        figures = (cell(own[key], ".2f") for key in ("geometric_mean", "minimum"))
        rows.append([title, str(own["cases"]), *figures, own["minimum_case"] or "-"])
    return table(["ratio", "cases", "geometric mean", "minimum", "at"], rows)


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


def heading(
    engines: Sequence[str], threads: int, batch: int | None = 1, precision: str = "fp32"
) -> str:
    installed = ", ".join(f"{engine} {number}" for engine, number in versions(engines).items())
    setting = f"Batch {batch}, {precision}" if batch else precision
    stolen = f"The host withheld {stolen_share():.1%} of the processor time."
    return f"{cpu_name()}. {setting}, {threads} threads.\n{installed}.\n{stolen}"


def left_out_notes(results: Mapping[str, Mapping[str, Outcome]]) -> str:
    return "\n".join(
        f"- {engine} is left out of {case}: {result.left_out}"
        for case, row in results.items()
        for engine, result in row.items()
        if result.left_out
    )


def error_table(results: Results, engines: Sequence[str]) -> str:
    rows = [[case, *(cell(row[e].error, ".1e") for e in engines)] for case, row in results.items()]
    return f"Relative L2 distance from ONNX Runtime's output:\n\n{table(['case', *engines], rows)}"


def as_markdown(results: Results, engines: Sequence[str], threads: int) -> str:
    times = [
        [case, *(cell(row[e].median_ms, ".2f") for e in engines), cell(speedup(row), ".2f")]
        for case, row in results.items()
    ]
    parts = [
        heading(engines, threads),
        "Median milliseconds:",
        table(["case", *engines, "fastest peer / fewmul"], times),
        error_table(results, engines),
        left_out_notes(results),
    ]
    return "\n\n".join(filter(None, parts))


def as_records(row: Mapping[str, Result]) -> dict[str, Any]:
    return {engine: {"median_ms": r.median_ms, **asdict(r)} for engine, r in row.items()}


def write_json(path: Path | None, engines: Sequence[str], threads: int, **figures: Any) -> None:
    if path:
        setting = {"cpu": cpu_name(), "threads": threads, "versions": versions(engines)}
        path.write_text(json.dumps(setting | figures, indent=2) + "\n")


def take_standard_output() -> TextIO:
    """Keep it for the report alone. What the peers' native code prints goes to standard error."""
    output = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    return output
