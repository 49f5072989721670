"""Compare fewmul with ONNX Runtime on many architectures, or on the given ONNX files.

    pip install . -r benches/requirements.txt
    python scripts/sweep.py                 # every architecture, exported to target/sweep
    python scripts/sweep.py densenet121 some/model.onnx

A float model must agree to 1e-4. Rounding makes quantised models drift apart, so each of their
layers is compared alone, to one step. The exit status is 1 on any miss.
"""

import argparse
import os
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import onnx

import fewmul

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is read when the library loads.
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "benches"))

import onnxruntime
from any_model import Array, Feeds, has_quantised_layers, sample, worst_error

TOLERANCE = 1e-4
# Outputs that hardly depend on the input would agree whatever the early layers did.
LEAST_SPREAD = 0.01


def run_peer(model: onnx.ModelProto, feeds: Feeds) -> list[Array]:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    return list(onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds))


def is_quantised(array: Array) -> bool:
    return array.dtype in (np.int8, np.uint8)


def with_outputs(model: onnx.ModelProto, names: list[str]) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    del copy.graph.output[:]
    copy.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    return copy


def layer(model: onnx.ModelProto, name: str, value: Array, cuts: Feeds) -> onnx.ModelProto:
    """The nodes that make the tensor `name` from the nearest tensors among `cuts`."""

    def declare(name: str, array: Array) -> onnx.ValueInfoProto:
        kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        return onnx.helper.make_tensor_value_info(name, kind, array.shape)

    needed, nodes = set[str](), []
    for node in reversed(model.graph.node):
        if any(out == name or (out in needed and out not in cuts) for out in node.output):
            nodes.append(node)
            needed.update(node.input)
    inputs = [declare(cut, array) for cut, array in cuts.items() if cut in needed]
    weights = [stored for stored in model.graph.initializer if stored.name in needed]
    graph = onnx.helper.make_graph(nodes[::-1], name, inputs, [declare(name, value)], weights)
    return onnx.helper.make_model(graph, opset_imports=model.opset_import)


def compare_layers(model: onnx.ModelProto, feeds: Feeds) -> tuple[bool, str]:
    """Feeds each layer what ONNX Runtime fed it."""
    names = [name for node in model.graph.node for name in node.output if name]
    values = dict(zip(names, run_peer(with_outputs(model, names), feeds), strict=True))
    quantised = {name: array for name, array in values.items() if is_quantised(array)}
    cuts, steps, error = feeds | quantised, 0, 0.0
    for name in {*quantised, *(output.name for output in model.graph.output)}:
        part = layer(model, name, values[name], cuts)
        (actual,) = fewmul.backend.run_model(part, [cuts[port.name] for port in part.graph.input])
        if name in quantised and actual.shape == values[name].shape:
            steps = max(steps, int(np.abs(actual.astype(int) - values[name]).max()))
        else:
            error = worst_error([actual], [values[name]]) + error
    verdict = f"{len(quantised)} layers within {steps} step, float outputs {error:.1e}"
    return steps <= 1 and error <= TOLERANCE, verdict


def compare(path: Path) -> tuple[bool, str]:
    model, session = onnx.load(path), fewmul.InferenceSession(path)
    feeds = [{port.name: sample(port, index) for port in session.get_inputs()} for index in (0, 1)]
    actual = [session.run(None, feed) for feed in feeds]
    if has_quantised_layers(model):
        agrees, verdict = compare_layers(model, feeds[0])
    else:
        expected = [run_peer(model, feed) for feed in feeds]
        error = worst_error(actual[0] + actual[1], expected[0] + expected[1])
        spread = worst_error(*expected)
        agrees = error <= TOLERANCE and spread > LEAST_SPREAD
        verdict = f"error {error:.1e}, two inputs {spread:.0%} apart"
    slow = Counter(
        operator
        for step in session.explain()["steps"]
        if step["device"] == "reference"
        for operator in step["operators"]
    )
    listed = ", ".join(f"{count} {operator}" for operator, count in slow.most_common())
    return agrees, verdict + (f"; on the reference: {listed}" if slow else "")


def find_models(names: list[str]) -> list[Path]:
    if names and all(name.endswith(".onnx") for name in names):
        return [Path(name) for name in names]
    # Imported late, so that files can be compared without PyTorch.
    from architectures import ARCHITECTURES, export

    if unknown := [n for n in names if n not in ARCHITECTURES and not n.endswith(".onnx")]:
        sys.exit(f"no architecture named {unknown[0]}; there are {', '.join(ARCHITECTURES)}")
    return [export(n) if n in ARCHITECTURES else Path(n) for n in names or ARCHITECTURES]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", help="architectures or .onnx files")
    paths, misses = find_models(parser.parse_args().models), 0
    for path in paths:
        try:
            agrees, verdict = compare(path)
        except fewmul.Error as error:
            agrees, verdict = False, str(error)
        misses += not agrees
        print(f"{'ok  ' if agrees else 'MISS'} {path.stem:32} {verdict}", flush=True)
    print(f"{len(paths) - misses} of {len(paths)} models agree with ONNX Runtime")
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
