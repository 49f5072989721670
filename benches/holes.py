"""Time Winograd layers on maps that are half zero or half NaN, beside the direct kernel."""

import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from arguments import check_names, new_parser
from cases import Array
from engines import load_fewmul
from filters import LAYERS as OTHER_FILTERS
from filters import Layer, build
from method import FEWMUL_TOLERANCE, distance, interleave
from numpy.typing import NDArray
from report import heading, table, take_standard_output, write_json

LAYERS = {
    "3x3_16": Layer(16, (224, 224), (3, 3)),
    "3x3_64": Layer(64, (112, 112), (3, 3)),
    "3x3_256": Layer(256, (28, 28), (3, 3)),
    "3x3_512": Layer(512, (14, 14), (3, 3)),
    "dilated": Layer(256, (48, 64), (3, 3), dilation=4),
    "stem": Layer(3, (224, 224), (7, 7), stride=2, filters=64),
    **OTHER_FILTERS,
}
# From the index along the last axis, that axis's size, and a random number for each pixel.
Pattern = Callable[[NDArray[np.int_], int, NDArray[np.float64]], NDArray[np.bool_]]
HALVES: dict[str, Pattern] = {
    "side": lambda x, width, _: x >= width // 2,
    "stripes": lambda x, *_: x // 7 % 2 == 0,
    "scattered": lambda _, __, random: random < 0.5,
}
FILLS = {"zero": 0.0, "NaN": np.nan}


def inputs(layer: Layer, random: np.random.Generator) -> dict[str, Array]:
    clean = random.standard_normal(layer.input_shape, np.float32)
    x, draws = np.indices(layer.size)[-1], random.random(layer.size)
    return {"clean": clean} | {
        f"{fill}, {half}": np.where(pattern(x, layer.size[-1], draws), np.float32(value), clean)
        for fill, value in FILLS.items()
        for half, pattern in HALVES.items()
    }


def measure(case: str, threads: int, rounds: int, calls: int) -> dict[str, float]:
    """For each input, the default algorithm's time over the direct kernel's."""
    print(f"measuring {case}", file=sys.stderr)
    layer, random = LAYERS[case], np.random.default_rng(0)
    with TemporaryDirectory() as folder:
        model = Path(folder) / "layer.onnx"
        onnx.save(build(layer, random), model)
        runners = {
            algorithm: load_fewmul(model, layer.input_shape, threads, algorithm=algorithm)
            for algorithm in ("auto", "direct")
        }
    ratios = {}
    for name, x in inputs(layer, random).items():
        found, expected = runners["auto"](x), runners["direct"](x)
        # A NaN is compared as a value that no sum has.
        error = distance(np.nan_to_num(found, nan=10), np.nan_to_num(expected, nan=10))
        if error > FEWMUL_TOLERANCE:
            sys.exit(f"{case} is {error:.1e} from the direct kernel on '{name}'")
        times = interleave(runners, x, rounds, calls)
        ratios[name] = statistics.median(times["auto"]) / statistics.median(times["direct"])
    return ratios


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("cases", nargs="*", default=LAYERS, help=f"default: {' '.join(LAYERS)}")
    args = parser.parse_args()
    check_names(parser, "case", args.cases, LAYERS)
    with take_standard_output() as output:
        results = {
            case: measure(case, args.threads, args.rounds, args.calls) for case in args.cases
        }
        header = ["case", *next(iter(results.values()))]
        rows = [[case, *(f"{r:.2f}" for r in row.values())] for case, row in results.items()]
        title = "The default algorithm's time over the direct kernel's:"
        print(
            heading(["fewmul"], args.threads), title, table(header, rows), sep="\n\n", file=output
        )
    write_json(args.json, ["fewmul"], args.threads, cases=results)


if __name__ == "__main__":
    main()
