"""Turns results into the manual's tables, in Markdown."""

import re
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from report import cell, ratio, table

from gpu.results import EMULATED, FAILED, OK, SKIPPED, STAGES, Record


def _code(text: str) -> str:
    """Another program's words, kept as text."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {' '.join(text.split())} {fence}"


def _right(record: Record) -> dict[str, Record]:
    """The engines whose answer was right. No other has its time shown."""
    return {name: own for name, own in record.get("engines", {}).items() if own["status"] == OK}


def _peer_time(record: Record, precision: str, key: str = "ms") -> float | None:
    """In the faster of PyTorch's layouts."""
    engines = _right(record).items()
    peers = (own for name, own in engines if f"torch {precision}" in name)
    return min((own[key] for own in peers if key in own), default=None)


def _speedup(record: Record, engine: str, key: str = "ms") -> float | None:
    kind, precision, *_ = engine.split()
    own = _right(record).get(engine, {}).get(key) if kind == "fewmul" else None
    return own and ratio(_peer_time(record, precision, key), own)


def _engines(records: Iterable[Record]) -> list[str]:
    return list(dict.fromkeys(name for record in records for name in record.get("engines", {})))


def _each_engine(records: Iterable[Record]) -> Iterator[tuple[Record, str, Record]]:
    return ((record, name, own) for record in records for name, own in _right(record).items())


def _label(record: Record) -> list[str]:
    return [record["case"], record.get("sizes", "")]


def check(records: Sequence[Record]) -> Iterator[str]:
    groups = dict.fromkeys(record["case"].partition("/")[0] for record in records)
    counts = Counter((record["case"].partition("/")[0], record["status"]) for record in records)
    statuses = OK, FAILED, SKIPPED
    rows = [[group, *(str(counts[group, own]) for own in statuses)] for group in groups]
    yield table(["processes", *statuses], rows)
    trials = [trial for record in records for trial in record.get("trials", [])]
    if trials:
        yield f"{sum(own['passed'] for own in trials)} of {len(trials)} self-test cases match."


def _layers_in(records: Sequence[Record], precision: str) -> str:
    ours = [name for name in _engines(records) if name.startswith(f"fewmul {precision}")]
    peers = {"fp32": ["fp32", "tf32", "default"], "tf32": ["tf32", "default"]}.get(
        precision, ["fp16"]
    )
    rows = []
    for record in records:
        choice = _right(record).get(f"fewmul {precision} auto", {}).get("algorithm", "-")
        times = [cell(_peer_time(record, peer), ".4f") for peer in peers]
        ratios = [cell(_speedup(record, name), ".2f") for name in ours]
        rows.append([*_label(record), *times, *ratios, choice.removeprefix("winograd-")])
    groups: dict[str, list[Record]] = {}
    for record in records:
        kind = "dilated" if record["dilation"] > 1 else "plain"
        groups.setdefault(kind + record["variation"], []).append(record)
    for title, group in groups.items():
        columns = ([_speedup(record, name) or 0 for record in group] for name in ours)
        # A mean over some of the layers could not be compared with its neighbours.
        means = [statistics.geometric_mean(own) if all(own) else None for own in columns]
        cells = ["", *[""] * len(peers), *(cell(mean, ".2f") for mean in means), ""]
        rows.append([f"geometric mean, {title}", *cells])
    names = [name.split()[2].removeprefix("winograd-") for name in ours]
    return table([precision, "sizes", *(f"torch {p}, ms" for p in peers), *names, "auto is"], rows)


def layers(records: Sequence[Record]) -> Iterator[str]:
    has_tf32 = any(name.startswith("fewmul tf32") for name in _engines(records))
    yield from (_layers_in(records, own) for own in ("fp32", *["tf32"] * has_tf32, "fp16"))
    errors: dict[str, list[float]] = {}
    for _, name, own in _each_engine(records):
        errors.setdefault(name, []).append(own["error"])
    yield table(
        ["engine", "largest error"], [[name, f"{max(own):.1e}"] for name, own in errors.items()]
    )


def networks(records: Sequence[Record]) -> Iterator[str]:
    rows = [
        [
            *_label(record),
            name,
            *(f"{own['ms']:.3f}", cell(_speedup(record, name), ".2f")),
            *(cell(own.get("call_ms"), ".3f"), cell(_speedup(record, name, "call_ms"), ".2f")),
            *(f"{own['host_ms']:.3f}", cell(_speedup(record, name, "host_ms"), ".2f")),
            *(f"{own['error']:.1e}", cell(own["megabytes"], ".0f")),
        ]
        for record, name, own in _each_engine(records)
    ]
    times = [
        "on the device, ms",
        "ratio",
        "a call on its tensors, ms",
        "ratio",
        "host to host, ms",
        "ratio",
    ]
    yield table(["network", "sizes", "engine", *times, "error", "MB"], rows)
    batches = [
        [
            record["case"].replace(", largest batch", ""),
            name,
            str(batch) + " or more" * (batch == record["most"]),
        ]
        for record in records
        for name, batch in record.get("largest_batches", {}).items()
    ]
    if batches:
        yield table(["network", "engine", "largest batch"], batches)


def gradients(records: Sequence[Record]) -> Iterator[str]:
    rows = [
        [
            *_label(record),
            name,
            *(f"{own['ms']:.3f}", cell(_speedup(record, name), ".2f")),
            *(cell(own["workspace_megabytes"], ".1f"), f"{own['error']:.1e}"),
        ]
        for record, name, own in _each_engine(records)
    ]
    yield table(["layer", "sizes", "engine", "ms", "ratio", "workspace, MB", "error"], rows)


def binary(records: Sequence[Record]) -> Iterator[str]:
    rows = [
        [
            *_label(record),
            name.split()[2],
            *(f"{1e3 * record['batch'] / own[key]:,.1f}" for key in ("ms", "host_ms")),
            f"{own['error']:.1e}",
        ]
        for record, name, own in _each_engine(records)
    ]
    if rows:
        rates = ["pictures a second on the device", "host to host"]
        yield table(["network", "sizes", "algorithm", *rates, "error"], rows)
    paths: dict[str, dict[int, str]] = {}
    for rate in (rate for record in records for rate in record.get("rates", [])):
        teraops = 2 * rate["products"] / rate["seconds"] / 1e12
        paths.setdefault(rate["algorithm"], {})[rate["stride_bits"]] = f"{teraops:.4g}"
    if paths:
        strides = map(str, next(iter(paths.values())))
        rows = [[path, *rates.values()] for path, rates in paths.items()]
        yield table(["TOP/s at a stride of so many bits", *strides], rows)


def _largest(values: Mapping[str, float], spec: str) -> str:
    ranked = sorted(values.items(), key=lambda item: -item[1])
    return ", ".join(f"{name} {value:{spec}}" for name, value in ranked[:3])


def profile(records: Sequence[Record]) -> Iterator[str]:
    numbers = "registers", "occupancy", "occupancy_limit", "compute", "memory"
    rows = [
        [
            *(record["case"], name, cell(ratio(own["nanoseconds"], 1e3), ".1f")),
            *(cell(own[key], ".0f") for key in numbers),
            _largest(own["pipe_instructions"] | own["pipe_cycles"], ".0f"),
            _largest(own["stalls"], ".1f"),
        ]
        for record in records
        for name, own in reversed(record.get("kernels", {}).items())
    ]
    if rows:
        shares = ["occupancy, %", "its limit, %", "compute, %", "memory, %", "busiest pipes, %"]
        yield table(["case", "kernel", "µs", "registers", *shares, "stalls for each issue"], rows)
    if counted := [record for record in records if "counts" in record]:
        keys = list(counted[0]["counts"])
        rows = [[own["case"], *(f"{own['counts'][key]:,}" for key in keys)] for own in counted]
        yield table(["case", *(key.replace("_", " ") for key in keys)], rows)


_TABLES: dict[str, Callable[[Sequence[Record]], Iterator[str]]] = dict(
    zip(STAGES, (check, layers, networks, gradients, binary, profile), strict=True)
)


def _problems(records: Sequence[Record]) -> Iterator[str]:
    reasons = Counter(record["problem"] for record in records if record["status"] == SKIPPED)
    yield from (f"- Skipped {count}: {_code(reason)}" for reason, count in reasons.items())
    for record in records:
        for name, own in {"": record, **record.get("engines", {})}.items():
            if own["status"] == FAILED and "problem" in own:
                subject = ", ".join(filter(None, [record["case"], name]))
                yield f"- **Failed:** {subject}: {_code(own['problem'][:500])}"


def title_of(gpu: str, records: Sequence[Record]) -> str:
    return f"The emulator of {records[0]['target']}" if records[0]["method"] == EMULATED else gpu


def render_one(gpu: str, records: Sequence[Record]) -> str:
    """The report on one GPU."""
    is_emulated = records[0]["method"] == EMULATED
    method = (
        "**Emulated** at tiny sizes, with the peer on the CPU. The times say nothing of a GPU."
        if is_emulated
        else "Measured."
    )
    commits, peers = (
        sorted({own[key] for own in records if key in own}) for key in ("commit", "peer")
    )
    versions = "; ".join([f"fewmul {', '.join(commits)}", *peers])
    parts = [f"## {title_of(gpu, records)}", f"{method} {versions}."]
    parts += ["A ratio is PyTorch's time over fewmul's, in the same precision."] if peers else []
    for stage, tables_of in _TABLES.items():
        if own := [record for record in records if record["stage"] == stage]:
            title = f"### {stage}, {records[0]['method']}"
            parts += [title, *tables_of(own), "\n".join(_problems(own))]
    return "\n\n".join(filter(None, parts))


def render(results: Mapping[str, Sequence[Record]]) -> str:
    return "\n\n".join(render_one(gpu, records) for gpu, records in results.items())
