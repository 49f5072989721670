"""Time ONNX Runtime with fewmul as its plugin, beside fewmul itself and ONNX Runtime alone."""

import argparse
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import cast

import onnx
from arguments import check_names, new_parser
from cases import INPUT_NAME, NETWORKS, SHAPES, Array, export_missing, model_path, sample_input
from engines import Runner, load_fewmul, onnxruntime_session
from method import FEWMUL_TOLERANCE, LEAST_INPUT_EFFECT, distance, interleave
from report import (
    Result,
    Results,
    as_records,
    cell,
    heading,
    ratio,
    table,
    take_standard_output,
    write_json,
)

import fewmul
from qdq import qdq_path, quantize_missing

ENGINES = ["fewmul", "onnxruntime"]
# Networks, and at how many places each is split.
SPLITS = (("resnet50", 1), ("resnet50", 8), ("mobilenet_v2", 1), ("mobilenet_v2", 8))
LEAST_TURN_SECONDS = 0.1


def load_stock(model: bytes, threads: int) -> Runner:
    session = onnxruntime_session(model, threads)
    return lambda array: cast(Array, session.run(None, {INPUT_NAME: array})[0])


def load_plugin(model: bytes, threads: int, their_threads: int, whole: bool) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = their_threads, 3
    options.add_session_config_entry("session.disable_cpu_ep_fallback", str(int(whole)))
    devices = [own for own in onnxruntime.get_ep_devices() if own.ep_vendor == "fewmul"]
    options.add_provider_for_devices(devices, {"threads": str(threads)})
    session = onnxruntime.InferenceSession(model, options, enable_fallback=False)
    return lambda array: cast(Array, session.run(None, {INPUT_NAME: array})[0])


def with_lacking_operators(path: Path, count: int) -> bytes:
    """The model with a Scaler, which only ONNX Runtime has, after evenly spaced activations."""
    model = onnx.load(path)
    nodes = model.graph.node
    activations = [node for node in nodes if node.op_type in ("Relu", "Clip")]
    for index in range(count):
        node = activations[(2 * index + 1) * len(activations) // (2 * count)]
        result, node.output[0] = node.output[0], f"{node.output[0]}_unscaled"
        scaler = onnx.helper.make_node(
            "Scaler", node.output[:1], [result], domain="ai.onnx.ml", offset=[0.01], scale=[0.9]
        )
        nodes.insert(list(nodes).index(node) + 1, scaler)
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 1))
    return cast(bytes, model.SerializeToString())


def measure(
    case: str, runners: Mapping[str, Runner], args: argparse.Namespace
) -> dict[str, Result]:
    """The errors are from the first runner's outputs."""
    print(f"measuring {case}", file=sys.stderr)
    inputs = [sample_input(case, index) for index in range(2)]
    outputs = {name: [run(array) for array in inputs] for name, run in runners.items()}
    expected = next(iter(outputs.values()))
    if distance(expected[1], expected[0]) <= LEAST_INPUT_EFFECT:
        sys.exit(f"{case}: its output hardly depends on its input")
    times = interleave(runners, inputs[0], args.rounds, args.calls, LEAST_TURN_SECONDS)
    return {
        name: Result(error=max(map(distance, outputs[name], expected)), times_ms=times[name])
        for name in runners
    }


def measure_whole(case: str, path: Path, args: argparse.Namespace) -> dict[str, Result]:
    runners = {
        "fewmul": load_fewmul(path, SHAPES[case], args.threads),
        "plugin": load_plugin(path.read_bytes(), args.threads, args.threads, whole=True),
        "onnxruntime": load_stock(path.read_bytes(), args.threads),
    }
    return measure(case, runners, args)


def measure_split(case: str, count: int, args: argparse.Namespace) -> dict[str, Result]:
    model = with_lacking_operators(model_path(case), count)
    runners = {
        "onnxruntime": load_stock(model, args.threads),
        "plugin": load_plugin(model, args.threads, args.threads, whole=False),
        "own threads": load_plugin(model, args.threads, 1, whole=False),
    }
    return measure(case, runners, args)


def as_table(results: Results, over_plugin: list[str]) -> str:
    columns = list(next(iter(results.values())))
    rows = [
        [
            case,
            *(cell(row[column].median_ms, ".2f") for column in columns),
            *(
                cell(ratio(row[own].median_ms, row["plugin"].median_ms), ".2f")
                for own in over_plugin
            ),
            cell(row["plugin"].error, ".0e"),
        ]
        for case, row in results.items()
    ]
    ratios = [f"{own} / plugin" for own in over_plugin]
    return table(["case", *columns, *ratios, f"plugin's error from {columns[0]}"], rows)


def main() -> None:
    import onnxruntime

    parser = new_parser(__doc__, rounds=20)
    parser.add_argument("cases", nargs="*", default=NETWORKS, help=f"default: {' '.join(NETWORKS)}")
    args = parser.parse_args()
    check_names(parser, "case", args.cases, SHAPES)
    export_missing(args.cases)
    quantize_missing([model_path(case) for case in args.cases])
    onnxruntime.register_execution_provider_library("fewmul", fewmul.execution_provider_library())
    with take_standard_output() as output:
        whole = {case: measure_whole(case, model_path(case), args) for case in args.cases}
        for case in args.cases:
            whole[f"{case}, int8"] = measure_whole(case, qdq_path(model_path(case)), args)
        split = {
            f"{case}, {count}": measure_split(case, count, args)
            for case, count in SPLITS
            if case in args.cases
        }
        parts = [heading(ENGINES, args.threads, precision="fp32 or int8"), "Median milliseconds:"]
        parts.append(as_table(whole, ENGINES))
        if split:
            parts += ["With so many operators that fewmul lacks:", as_table(split, ["onnxruntime"])]
        print("\n\n".join(parts), file=output)
    results = whole | split
    cases = {case: as_records(row) for case, row in results.items()}
    write_json(args.json, ENGINES, args.threads, cases=cases)
    if wrong := [c for c, row in results.items() if (row["plugin"].error or 0) > FEWMUL_TOLERANCE]:
        sys.exit(f"the plugin's result differs on {'; '.join(wrong)}")


if __name__ == "__main__":
    main()
