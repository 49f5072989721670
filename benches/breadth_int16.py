"""The measurement and the report of `breadth --int16`."""

import argparse
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import onnx
from any_model import Feeds, worst_error
from engines import onnxruntime_session
from method import NETWORK_TOLERANCES, interleave
from onnx import TensorProto, helper, version_converter
from report import Result, as_records, cell, left_out_notes, ratio, summary, summary_table, table

import fewmul

FLOAT, BF16 = "fewmul fp32", "simulated bf16"
SPEED, ACCURACY = "fp32's time / int16's", "bf16's error / int16's"
MEMORY = "fp32's packed weights / int16's"

FIRST_OPSET_WITH_BF16 = 13

Row = Mapping[str, Result]


@dataclass
class Int16Result(Result):
    """Also the size of the packed weights."""

    weight_bytes: int | None = None


def in_bf16(model: Path) -> bytes:
    """The model with the operands of its layers rounded to bf16, and all else in fp32.

    That is less rounding than an engine in bf16 does. Depthwise layers stay as they are.
    """
    proto = onnx.load(model)
    if max(own.version for own in proto.opset_import if not own.domain) < FIRST_OPSET_WITH_BF16:
        proto = version_converter.convert_version(proto, FIRST_OPSET_WITH_BF16)
    channels = {weights.name: weights.dims[1:2] for weights in proto.graph.initializer}
    nodes = []
    for index, node in enumerate(proto.graph.node):
        is_layer = node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul")
        if is_layer and not (node.op_type == "Conv" and channels.get(node.input[1]) == [1]):
            for place in range(2):
                narrow, wide = (f"{stage}_{index}_{place}" for stage in ("bf16", "widened"))
                nodes += [
                    helper.make_node(
                        "Cast", [node.input[place]], [narrow], to=TensorProto.BFLOAT16
                    ),
                    helper.make_node("Cast", [narrow], [wide], to=TensorProto.FLOAT),
                ]
                node.input[place] = wide
        nodes.append(node)
    graph = proto.graph
    rounded = helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer)
    graph.CopyFrom(rounded)
    return bytes(proto.SerializeToString())


def measure(
    model: Path, feeds: Feeds, expected: list[Any], args: argparse.Namespace
) -> dict[str, Result]:
    row: dict[str, Result] = {}
    runners = {}
    for name, precision in ("fewmul", "int16"), (FLOAT, "fp32"):
        session = fewmul.InferenceSession(model, threads=args.threads, precision=precision)
        runners[name] = partial(session.run, None)
        error = worst_error(runners[name](feeds), expected)
        weight_bytes = sum(step["weight_bytes"] for step in session.explain()["steps"])
        row[name] = Int16Result(error=error, weight_bytes=weight_bytes)
    for name, times in interleave(runners, feeds, args.rounds, args.calls).items():
        row[name].times_ms = times
    simulated = onnxruntime_session(in_bf16(model), args.threads).run(None, feeds)
    row[BF16] = Result(error=worst_error(simulated, expected))
    # Written so that NaN fails.
    if not (row["fewmul"].error or 0) <= (limit := NETWORK_TOLERANCES["int16"]):
        row["fewmul"].left_out = f"its error is over {limit:.0e}"
    return row


def ratios_of(results: Mapping[str, Row]) -> dict[str, dict[str, float | None]]:
    """Keyed by title, then by model."""
    records = {name: as_records(row) for name, row in results.items()}
    kinds = (SPEED, FLOAT, "median_ms"), (ACCURACY, BF16, "error"), (MEMORY, FLOAT, "weight_bytes")
    return {
        title: {name: ratio(own[other][key], own["fewmul"][key]) for name, own in records.items()}
        for title, other, key in kinds
    }


def as_markdown(results: Mapping[str, Row]) -> list[str]:
    ratios = ratios_of(results)
    rows = [
        [
            name,
            *(cell(results[name][column].median_ms, ".2f") for column in (FLOAT, "fewmul")),
            *(cell(results[name][column].error, ".1e") for column in ("fewmul", BF16)),
            *(cell(own[name], ".2f") for own in ratios.values()),
        ]
        for name in sorted(results, key=lambda name: ratios[SPEED][name] or 0)
    ]
    return [
        "Median milliseconds, relative L2 distances from ONNX Runtime in fp32, and ratios:",
        table(["model", "fp32", "int16", "int16's error", "bf16's error", *ratios], rows),
        summary_table(ratios),
        left_out_notes(results),
    ]


def as_figures(results: Mapping[str, Row]) -> dict[str, Any]:
    ratios = ratios_of(results)
    return {
        "precision": "int16",
        "ratios": {title: summary(own) for title, own in ratios.items()},
        "cases": {name: {"engines": as_records(row)} for name, row in results.items()},
    }
