"""Time fewmul beside the peers on networks quantised to int8, after checking every output."""

import argparse
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from arguments import add_engines, check_names, new_parser
from cases import INT8_CASES, Array, export_missing, model_path, sample_input
from convert import to_mnn_int8
from engines import ENGINES, Loader, Runner, Shape, load_mnn_file
from method import distance, expected_outputs, interleave
from report import (
    Result,
    as_records,
    cell,
    heading,
    left_out_notes,
    one_line,
    speedup,
    summary,
    summary_table,
    table,
    take_standard_output,
    write_json,
)
from saturation import NON_SATURATING, saturates

import fewmul
from qdq import qdq_path, quantize_missing

INT8_ENGINES = ("fewmul", "onnxruntime", "openvino", "mnn")
NCNN_NOTE = "- ncnn is left out: its wheel has no quantiser (`ncnn2table` and `ncnn2int8`)."

# One value that rounds the other way changes many after it, so right engines drift apart by
# percents. They stay about equally far from the float model: within this factor of ONNX Runtime.
SAME_FILE_FACTOR = 1.5
# Another quantiser picks other scales, and may lose much more. All zeros would have an error of 1.
OWN_QUANTIZER_TOLERANCE = 0.5

LAYER_OPERATORS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


@dataclass
class Column:
    """An engine in one setting."""

    load: Loader
    counts: bool = True
    has_own_quantizer: bool = False


@dataclass
class Int8Result(Result):
    """`error` is from the non-saturating ONNX Runtime. A wrong engine is timed, but not counted."""

    error_from_float: float | None = None
    counts: bool = False


Row = dict[str, Int8Result]


def load_mnn_int8(model: Path, shape: Shape, threads: int) -> Runner:
    return load_mnn_file(to_mnn_int8(model, shape), shape, threads)


def choose_columns(engines: Sequence[str]) -> dict[str, Column]:
    """Under each engine's name, the setting that counts. Defaults that saturate come last."""
    columns, saturating = {}, {}
    for engine in engines:
        columns[engine] = Column(ENGINES[engine])
        if engine == "mnn":
            columns[engine] = Column(load_mnn_int8, has_own_quantizer=True)
        # A peer that is not installed is reported with each case.
        with suppress(ImportError):
            if engine in NON_SATURATING and saturates(ENGINES[engine]):
                if saturates(NON_SATURATING[engine]):
                    sys.exit(f"{engine} saturates in the setting that should prevent it")
                columns[engine] = Column(NON_SATURATING[engine])
                saturating[f"{engine} default"] = Column(ENGINES[engine], counts=False)
    return columns | saturating


def float_layers(model: Path, threads: int) -> list[str]:
    """The first node of each step in which fewmul runs a convolution or a dense layer in floats."""
    return [
        step["nodes"][0]
        for step in fewmul.InferenceSession(model, threads=threads).explain()["steps"]
        if any(operator.endswith(LAYER_OPERATORS) for operator in step["operators"])
        # A step of several layers joins their algorithms with "+".
        and not all("int8" in algorithm for algorithm in step["algorithm"].split("+"))
    ]


def worst_distance(actual: Sequence[Array], expected: Sequence[Array]) -> float:
    return max(distance(*pair) for pair in zip(actual, expected, strict=True))


def measure(
    case: str, columns: Mapping[str, Column], reference: Loader, args: argparse.Namespace
) -> Row:
    print(f"measuring {case}", file=sys.stderr)
    original, quantised = model_path(case), qdq_path(model_path(case))
    inputs = [sample_input(case, index) for index in range(2)]
    shape = inputs[0].shape
    in_floats = expected_outputs(original, inputs, args.threads)
    in_integers = list(map(reference(quantised, shape, args.threads), inputs))
    reference_error = worst_distance(in_integers, in_floats)

    row = {name: Int8Result() for name in columns}
    runners = {}
    for name, column in columns.items():
        result = row[name]
        try:
            model = original if column.has_own_quantizer else quantised
            run = column.load(model, shape, args.threads)
            outputs = [run(array).copy() for array in inputs]
            result.error = worst_distance(outputs, in_integers)
            result.error_from_float = worst_distance(outputs, in_floats)
            if name == "fewmul" and (layers := float_layers(quantised, args.threads)):
                result.left_out = f"it does not use int8 for {', '.join(layers)}"
        except Exception as failure:  # Each engine has exception types of its own.
            result.left_out = one_line(failure)
            continue
        runners[name] = run
        if column.has_own_quantizer:
            if result.error_from_float > OWN_QUANTIZER_TOLERANCE:
                result.left_out = (
                    f"its error from the float model is over {OWN_QUANTIZER_TOLERANCE}"
                )
        elif column.counts:
            if result.error_from_float > (limit := SAME_FILE_FACTOR * reference_error):
                result.left_out = f"its error from the float model is over {limit:.1e}"
            elif name == "fewmul" and result.error > reference_error:
                result.left_out = "it is farther from ONNX Runtime than the float model is"
        result.counts = column.counts and not result.left_out
    for name, times in interleave(runners, inputs[0], args.rounds, args.calls).items():
        row[name].times_ms = times
    return row


def counting_speedup(row: Row) -> float | None:
    return speedup({name: result for name, result in row.items() if result.counts})


def time_cell(result: Int8Result) -> str:
    time = cell(result.median_ms, ".2f")
    return time if result.counts or not result.times_ms else f"({time})"


def as_markdown(
    results: Mapping[str, Row], columns: Mapping[str, Column], args: argparse.Namespace
) -> str:
    ratios = {
        "fastest counting peer / fewmul": {c: counting_speedup(r) for c, r in results.items()},
        "fastest of all / fewmul": {case: speedup(row) for case, row in results.items()},
    }
    times = [
        [case, *map(time_cell, row.values()), *(cell(own[case], ".2f") for own in ratios.values())]
        for case, row in results.items()
    ]
    parts = [heading(args.engines, args.threads, precision="int8")]
    if saturating := [name for name in args.engines if f"{name} default" in columns]:
        parts.append(
            f"The default int8 kernels saturate on this processor in {' and '.join(saturating)}. "
            "The columns under those names alone have a setting that prevents it."
        )
    parts += [
        "Median milliseconds. Those in brackets do not count:",
        table(["case", *columns, *ratios], times),
        summary_table(ratios),
    ]
    for figure, origin in (
        ("error", "the non-saturating ONNX Runtime's output"),
        ("error_from_float", "the float model's output"),
    ):
        errors = [
            [case, *(cell(getattr(result, figure), ".1e") for result in row.values())]
            for case, row in results.items()
        ]
        parts += [f"Relative L2 distance from {origin}:", table(["case", *columns], errors)]
    return "\n\n".join([*parts, "\n".join(filter(None, [left_out_notes(results), NCNN_NOTE]))])


def parse_arguments() -> argparse.Namespace:
    parser = new_parser(__doc__)
    parser.add_argument(
        "cases", nargs="*", default=INT8_CASES, help=f"default: {' '.join(INT8_CASES)}"
    )
    add_engines(parser, INT8_ENGINES)
    args = parser.parse_args()
    check_names(parser, "case", args.cases, INT8_CASES)
    return args


def main() -> None:
    args = parse_arguments()
    export_missing(args.cases)
    quantize_missing([model_path(case) for case in args.cases])
    with take_standard_output() as output:
        columns = choose_columns(args.engines)
        reference = choose_columns(["onnxruntime"])["onnxruntime"].load
        results = {case: measure(case, columns, reference, args) for case in args.cases}
        print(as_markdown(results, columns, args), file=output)
    write_json(
        args.json,
        args.engines,
        args.threads,
        precision="int8",
        speedup=summary({case: counting_speedup(row) for case, row in results.items()}),
        speedup_over_all=summary({case: speedup(row) for case, row in results.items()}),
        cases={
            case: {
                "speedup": counting_speedup(row),
                "speedup_over_all": speedup(row),
                "engines": as_records(row),
            }
            for case, row in results.items()
        },
    )
    if failed := [case for case, row in results.items() if row.get("fewmul", Result()).left_out]:
        sys.exit(f"fewmul failed its check on {', '.join(failed)}")


if __name__ == "__main__":
    main()
