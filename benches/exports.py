"""Times models that loop, search, sample or transform, beside ONNX Runtime."""

import os
import statistics
import sys
from argparse import ArgumentParser
from functools import partial
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime
from any_model import Array, Feeds, relative_error, worst_error
from cases import OUTPUT
from export_models import MODELS, exported
from host import cpu_name
from method import FEWMUL_TOLERANCE, LEAST_INPUT_EFFECT, interleave
from report import table, take_standard_output

import fewmul

THREADS = 1, 2


def seeded(path: Path) -> bytes:
    """The model with a seed for each random node, from which both engines draw the same numbers."""
    model = onnx.load(path)
    for node in model.graph.node:
        if node.op_type.startswith("Random") and all(own.name != "seed" for own in node.attribute):
            node.attribute.append(onnx.helper.make_attribute("seed", 1.0))
    return bytes(model.SerializeToString())


def sessions(model: bytes, threads: int) -> dict[str, fewmul.InferenceSession]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return {own.__name__: own.InferenceSession(model, options) for own in (onnxruntime, fewmul)}


def error(found: Array, expected: Array) -> float:
    """Labels and indices have no distance, so for those it is the share that differ."""
    if expected.dtype.kind == "i" and found.shape == expected.shape:
        return float(np.mean(found != expected))
    return relative_error(found, expected)


def input_effect(model: bytes, feeds: Feeds) -> float:
    mirrored = {
        name: np.flip(own, own.ndim // 2).copy() if own.ndim else own for name, own in feeds.items()
    }
    first, second = (sessions(model, 1)["onnxruntime"].run(None, own) for own in (feeds, mirrored))
    return worst_error(second, first, error=error)


def measure(path: Path, rounds: int) -> tuple[list[str], bool]:
    """The cells of the model's row, and whether it is right and no slower."""
    model, feeds = seeded(path), dict(np.load(path.with_suffix(".npz")))
    cells, errors, ratios = [path.stem], [], []
    for threads in THREADS:
        runners = {name: partial(own.run, None) for name, own in sessions(model, threads).items()}
        errors.append(
            worst_error(runners["fewmul"](feeds), runners["onnxruntime"](feeds), error=error)
        )
        theirs, ours = map(statistics.median, interleave(runners, feeds, rounds, 3, 0.1).values())
        ratios.append(theirs / ours)
        cells += [f"{theirs:.3g}", f"{ours:.3g}", f"{theirs / ours:.2f}"]
    note = "" if input_effect(model, feeds) > LEAST_INPUT_EFFECT else " (ignores its input)"
    passes = max(errors) <= FEWMUL_TOLERANCE and min(ratios) >= 1
    return [*cells, f"{max(errors):.0e}{note}"], passes


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    known = ", ".join(MODELS)
    parser.add_argument(
        "models", nargs="*", help=f"{known}, or NAME.onnx with its inputs in NAME.npz"
    )
    parser.add_argument("--rounds", type=int, default=8)
    arguments, report = parser.parse_args(), take_standard_output()
    names = arguments.models or MODELS
    paths = [exported(name, OUTPUT / "exports") if name in MODELS else Path(name) for name in names]
    rows, verdicts = zip(*(measure(path, arguments.rounds) for path in paths), strict=True)
    columns = [title for count in THREADS for title in (f"ORT, {count}", "fewmul", "Ratio")]
    peer = f"ONNX Runtime {onnxruntime.__version__}"
    print(f"{cpu_name()}. Median milliseconds beside {peer}, by threads.\n", file=report)
    print(table(["Model", *columns, "Error"], rows), file=report, flush=True)
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
