"""The measurement and the report of `breadth --int8`."""

import argparse
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from any_model import Feeds, Unsuitable, worst_error
from engines import load_onnxruntime, onnxruntime_session
from int8 import SAME_FILE_FACTOR, Int8Result
from method import FEWMUL_TOLERANCE, interleave
from report import (
    Result,
    as_records,
    cell,
    left_out_notes,
    one_line,
    ratio,
    summary,
    summary_table,
    table,
)
from saturation import ONNXRUNTIME_SETTINGS, saturates

import fewmul
from qdq import qdq_path

FLOAT, PEER, DEFAULT = "fewmul fp32", "onnxruntime", "onnxruntime default"

Row = Mapping[str, Result]


def peer_settings() -> dict[str, dict[str, str]]:
    """ONNX Runtime's columns. The first counts, unless it cannot run a file."""
    return {PEER: ONNXRUNTIME_SETTINGS, DEFAULT: {}} if saturates(load_onnxruntime) else {PEER: {}}


def measure(
    original: Path, feeds: Feeds, in_floats: list[Any], args: argparse.Namespace
) -> dict[str, Result]:
    quantised = qdq_path(original)
    if not quantised.exists():
        raise Unsuitable("ONNX Runtime cannot quantise it")
    row = {name: Int8Result(counts=True) for name in ("fewmul", FLOAT)}
    runners, outputs = {}, {}
    for name, settings in peer_settings().items():
        row[name] = Int8Result()
        try:
            run = partial(onnxruntime_session(quantised, args.threads, settings).run, None)
            outputs[name], runners[name] = run(feeds), run
        except Exception as failure:  # Its exception types have no base of their own.
            row[name].left_out = one_line(failure)
    if not runners:
        raise Unsuitable(f"ONNX Runtime cannot run its quantised copy: {row[PEER].left_out}")
    peer = next(iter(runners))
    row[peer].counts = True

    for name, model in ("fewmul", quantised), (FLOAT, original):
        runners[name] = partial(fewmul.InferenceSession(model, threads=args.threads).run, None)
        outputs[name] = runners[name](feeds)
    for name, times in interleave(runners, feeds, args.rounds, args.calls).items():
        row[name].times_ms = times
        row[name].error = worst_error(outputs[name], outputs[peer])
        row[name].error_from_float = worst_error(outputs[name], in_floats)
    limit = SAME_FILE_FACTOR * worst_error(outputs[peer], in_floats) + FEWMUL_TOLERANCE
    # Written so that NaN fails.
    if not worst_error(outputs["fewmul"], in_floats) <= limit:
        row["fewmul"].left_out = f"its error from the float model is over {limit:.1e}"
    return dict(row)


def counting_peer(row: Row) -> Result:
    return row[DEFAULT if row[PEER].left_out else PEER]


def ratios_of(results: Mapping[str, Row]) -> dict[str, dict[str, float | None]]:
    """Keyed by title, then by model."""
    ratios: dict[str, dict[str, float | None]] = {}
    for name, row in results.items():
        baselines = {"fp32 / int8": row[FLOAT], f"{PEER} / fewmul": counting_peer(row)}
        if DEFAULT in row:
            baselines[f"{DEFAULT} / fewmul"] = row[DEFAULT]
        for title, baseline in baselines.items():
            ratios.setdefault(title, {})[name] = ratio(baseline.median_ms, row["fewmul"].median_ms)
    return ratios


def as_markdown(results: Mapping[str, Row]) -> list[str]:
    if not results:
        return []
    ratios, columns = ratios_of(results), list(next(iter(results.values())))
    rows = []
    for name in sorted(results, key=lambda name: ratios[f"{PEER} / fewmul"][name] or 0):
        row = results[name]
        ours, theirs = as_records({"ours": row["fewmul"], "theirs": counting_peer(row)}).values()
        errors = ours["error"], ours["error_from_float"], theirs["error_from_float"]
        rows.append(
            [
                name,
                *(cell(row[column].median_ms, ".2f") for column in columns),
                *(cell(own[name], ".2f") for own in ratios.values()),
                *(cell(error, ".1e") for error in errors),
            ]
        )
    errors_titles = [f"fewmul from {PEER}", "fewmul from fp32", f"{PEER} from fp32"]
    saturation = (
        f"ONNX Runtime's default int8 kernels saturate on this processor. `{PEER}` has a setting "
        "that prevents it. Where that cannot run a file, the default counts in its place."
    )
    return [
        saturation if DEFAULT in columns else "",
        "Median milliseconds, their ratios, and relative L2 distances:",
        table(["model", *columns, *ratios, *errors_titles], rows),
        summary_table(ratios),
        left_out_notes(results),
    ]


def as_figures(results: Mapping[str, Row]) -> dict[str, Any]:
    ratios = ratios_of(results)
    return {
        "precision": "int8",
        "ratios": {title: summary(own) for title, own in ratios.items()},
        "cases": {
            name: {
                "ratios": {title: own[name] for title, own in ratios.items()},
                "engines": as_records(row),
            }
            for name, row in results.items()
        },
    }
