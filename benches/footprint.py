"""Measure load time and peak resident memory, with each engine in a fresh process. Needs Linux."""

import argparse
import multiprocessing
import re
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
from arguments import add_engines, check_names, new_parser
from cases import INT8_CASES, NETWORKS, SHAPES, export_missing, model_path
from convert import resized
from engines import ENGINES, Loader, Shape, import_engine, load_fewmul
from report import (
    Outcome,
    cell,
    heading,
    left_out_notes,
    one_line,
    ratio,
    table,
    take_standard_output,
    write_json,
)

from qdq import qdq_path, quantize_missing

DEFAULT_CASES = (*NETWORKS, "csrnet:768x1024")
QDQ_ENGINES = ("fewmul", "onnxruntime", "openvino")

TITLES = {
    "load_ms": "Load time, in milliseconds",
    "first_result_ms": "Load and first run, in milliseconds",
    "peak_mb": "Peak resident memory of the process, in MB",
    "imported_mb": "Of which Python, the input and the imported engine, in MB",
    "warm_ms": "A warm run, in milliseconds",
}


@dataclass
class Footprint(Outcome):
    """An engine's figures from each process, keyed as TITLES is."""

    samples: list[dict[str, float]] = field(default_factory=list)

    def median(self, figure: str) -> float | None:
        return statistics.median(s[figure] for s in self.samples) if self.samples else None


def megabytes(figure: str) -> float:
    # getrusage will not do: its peak starts from that of the parent process.
    (kibibytes,) = re.findall(rf"{figure}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024 / 1e6


def probe(
    engine: str, load: Loader, model: Path, shape: Shape, threads: int, calls: int
) -> dict[str, float] | str:
    """The figures of this process, or why there are none."""
    try:
        import_engine(engine)
        array = np.random.default_rng(0).standard_normal(shape, dtype=np.float32)
        imported = megabytes("VmRSS")
        start = time.perf_counter()
        run = load(model, shape, threads)
        marks = [time.perf_counter()]
        for _ in range(1 + calls):
            run(array)
            marks.append(time.perf_counter())
    except Exception as failure:  # Engines have exception types of their own, which may not pickle.
        return one_line(failure)
    return {
        "load_ms": (marks[0] - start) * 1e3,
        "first_result_ms": (marks[1] - start) * 1e3,
        "peak_mb": megabytes("VmHWM"),
        "imported_mb": imported,
        "warm_ms": float(np.median(np.diff(marks[1:]))) * 1e3,
    }


def find_model(case: str, int8: bool) -> tuple[Path, Shape]:
    name, _, size = case.partition(":")
    model = qdq_path(model_path(name)) if int8 else model_path(name)
    if not size:
        return model, SHAPES[name]
    shape = (*SHAPES[name][:2], *map(int, size.split("x")))
    return resized(model, shape), shape


def contenders(args: argparse.Namespace) -> dict[str, tuple[str, Loader]]:
    """Each column's engine, and how it loads."""
    columns = {engine: (engine, ENGINES[engine]) for engine in args.engines}
    for limit in args.memory_limit:
        columns[f"fewmul within {limit}"] = "fewmul", partial(load_fewmul, memory_limit=limit)
    return columns


def measure(case: str, args: argparse.Namespace) -> dict[str, Footprint]:
    print(f"measuring {case}", file=sys.stderr)
    (model, shape), columns = find_model(case, args.int8), contenders(args)
    row = {column: Footprint() for column in columns}
    # The first round is not counted. It converts the model, and brings the files into memory.
    for counted in [False] + [True] * args.rounds:
        for column, footprint in row.items():
            if footprint.left_out:
                continue
            calls = args.calls if counted else 1
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                job = fresh.submit(probe, *columns[column], model, shape, args.threads, calls)
                outcome = "its process died" if job.exception() else job.result()
            if isinstance(outcome, str):
                footprint.left_out = outcome
            elif counted:
                footprint.samples.append(outcome)
    return row


def as_markdown(results: dict[str, dict[str, Footprint]], args: argparse.Namespace) -> str:
    columns = list(contenders(args))
    setting = heading(args.engines, args.threads, precision=args.precision)
    parts = [setting, "Medians over fresh processes."]
    for figure, title in TITLES.items():
        rows = []
        for case, row in results.items():
            medians = {column: row[column].median(figure) for column in columns}
            relative = ratio(medians.get("fewmul"), medians.get("onnxruntime"))
            rows.append([case, *(cell(m, ".1f") for m in medians.values()), cell(relative, ".2f")])
        parts += [f"{title}:", table(["case", *columns, "fewmul / onnxruntime"], rows)]
    return "\n\n".join(filter(None, [*parts, left_out_notes(results)]))


def parse_arguments() -> argparse.Namespace:
    parser = new_parser(__doc__, rounds=3)
    parser.add_argument(
        "cases",
        nargs="*",
        help=f"NAME or NAME:HEIGHTxWIDTH (default: {' '.join(DEFAULT_CASES)})",
    )
    add_engines(parser, ENGINES)
    parser.add_argument(
        "--memory-limit",
        action="append",
        default=[],
        metavar="SIZE",
        help="also measure fewmul under this limit, such as 400M; may be repeated",
    )
    parser.add_argument(
        "--int8",
        action="store_true",
        help=f"take the int8 benchmark's cases and files, for {', '.join(QDQ_ENGINES)}",
    )
    parser.set_defaults(engines=None)
    args = parser.parse_args()
    engines = QDQ_ENGINES if args.int8 else tuple(ENGINES)
    args.engines = args.engines or list(engines)
    check_names(parser, "engine", args.engines, engines)
    args.cases = args.cases or (INT8_CASES if args.int8 else DEFAULT_CASES)
    args.precision = "int8" if args.int8 else "fp32"
    names = [re.sub(r":[1-9]\d*x[1-9]\d*$", "", case) for case in args.cases]
    check_names(parser, "case", names, INT8_CASES if args.int8 else SHAPES)
    args.names = list(dict.fromkeys(names))
    return args


def main() -> None:
    args = parse_arguments()
    export_missing(args.names)
    if args.int8:
        quantize_missing([model_path(name) for name in args.names])
    with take_standard_output() as output:
        results = {case: measure(case, args) for case in args.cases}
        print(as_markdown(results, args), file=output)
    cases = {case: {key: asdict(f) for key, f in row.items()} for case, row in results.items()}
    write_json(args.json, args.engines, args.threads, precision=args.precision, cases=cases)
    if failed := [case for case, row in results.items() if row.get("fewmul", Footprint()).left_out]:
        sys.exit(f"fewmul failed on {', '.join(failed)}")


if __name__ == "__main__":
    main()
