"""Time lone layers with other filters than 3×3, beside the direct kernel and ONNX Runtime."""

import math
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from arguments import check_names, new_parser
from cases import INPUT_NAME
from engines import Loader, Shape, load_fewmul, load_onnxruntime
from method import check_and_time
from onnx import TensorProto, helper, numpy_helper
from report import (
    Result,
    Results,
    as_records,
    cell,
    heading,
    left_out_notes,
    ratio,
    table,
    take_standard_output,
    write_json,
)


@dataclass(frozen=True)
class Layer:
    """It has half a filter of padding, and by default as many filters as channels."""

    channels: int
    size: Shape
    filter: Shape
    stride: int = 1
    dilation: int = 1
    filters: int | None = None

    @property
    def input_shape(self) -> Shape:
        return (1, self.channels, *self.size)


LAYERS = {
    "5x5": Layer(64, (56, 56), (5, 5)),
    "7x7": Layer(64, (56, 56), (7, 7)),
    "1x7": Layer(128, (56, 56), (1, 7)),
    "3x1": Layer(128, (56, 56), (3, 1)),
    "9": Layer(128, (4096,), (9,)),
    "3x3x3": Layer(64, (16, 32, 32), (3, 3, 3)),
    "5x5_stride2": Layer(128, (112, 112), (5, 5), stride=2),
}
ENGINES: dict[str, Loader] = {
    "fewmul": load_fewmul,
    "direct": partial(load_fewmul, algorithm="direct"),
    "onnxruntime": load_onnxruntime,
}
BASELINES = ("direct", "onnxruntime")
PACKAGES = ("fewmul", "onnxruntime")


def build(layer: Layer, random: np.random.Generator) -> onnx.ModelProto:
    shape = (layer.filters or layer.channels, layer.channels, *layer.filter)
    weights = random.normal(0, math.sqrt(2 / math.prod(shape[1:])), shape).astype(np.float32)
    node = helper.make_node(
        "Conv",
        [INPUT_NAME, "weights"],
        ["output"],
        pads=[taps // 2 * layer.dilation for taps in layer.filter] * 2,
        strides=[layer.stride] * len(layer.filter),
        dilations=[layer.dilation] * len(layer.filter),
    )
    graph = helper.make_graph(
        [node],
        "layer",
        [helper.make_tensor_value_info(INPUT_NAME, TensorProto.FLOAT, layer.input_shape)],
        [helper.make_tensor_value_info("output", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(weights, "weights")],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def measure(case: str, threads: int, rounds: int, calls: int) -> dict[str, Result]:
    print(f"measuring {case}", file=sys.stderr)
    layer, random = LAYERS[case], np.random.default_rng(0)
    inputs = [random.standard_normal(layer.input_shape, np.float32) for _ in range(2)]
    with TemporaryDirectory() as folder:
        model = Path(folder) / "layer.onnx"
        onnx.save(build(layer, random), model)
        return check_and_time(model, inputs, ENGINES, threads, rounds, calls)


def as_markdown(results: Results, threads: int) -> str:
    rows = [
        [
            case,
            *(cell(row[engine].median_ms, ".2f") for engine in ENGINES),
            *(cell(ratio(row[b].median_ms, row["fewmul"].median_ms), ".2f") for b in BASELINES),
        ]
        for case, row in results.items()
    ]
    parts = [
        heading(PACKAGES, threads),
        "Median milliseconds:",
        table(["case", *ENGINES, *(f"{baseline} / fewmul" for baseline in BASELINES)], rows),
        left_out_notes(results),
    ]
    return "\n\n".join(filter(None, parts))


def main() -> None:
    parser = new_parser(__doc__, rounds=20)
    parser.add_argument("cases", nargs="*", default=LAYERS, help=f"default: {' '.join(LAYERS)}")
    args = parser.parse_args()
    check_names(parser, "case", args.cases, LAYERS)
    with take_standard_output() as output:
        results = {
            case: measure(case, args.threads, args.rounds, args.calls) for case in args.cases
        }
        print(as_markdown(results, args.threads), file=output)
    cases = {case: as_records(row) for case, row in results.items()}
    write_json(args.json, PACKAGES, args.threads, cases=cases)
    if failed := [case for case, row in results.items() if any(r.left_out for r in row.values())]:
        sys.exit(f"an engine failed its check on {', '.join(failed)}")


if __name__ == "__main__":
    main()
