"""Time fewmul beside ONNX Runtime, OpenVINO, ncnn and MNN, after checking every output."""

import argparse
import sys

from arguments import add_engines, check_names, new_parser
from cases import PEER_CASES, SHAPES, export_missing, model_path, sample_input
from engines import ENGINES, IN_16_BITS, INT16, OPENVINO_DEFAULT
from method import check_and_time
from report import (
    Result,
    Results,
    as_markdown,
    as_records,
    cell,
    error_table,
    left_out_notes,
    ratio,
    speedup,
    summary_table,
    table,
    take_standard_output,
    write_json,
)

# The columns whose times are divided, to compare the settings in 16 bits.
RATIOS = ("fewmul", INT16), (OPENVINO_DEFAULT, "fewmul"), (OPENVINO_DEFAULT, INT16)


def measure(case: str, args: argparse.Namespace) -> dict[str, Result]:
    print(f"measuring {case}", file=sys.stderr)
    inputs = [sample_input(case, index) for index in range(2)]
    model = model_path(case, args.torchscript)
    engines = {engine: ENGINES[engine] for engine in args.engines}
    engines |= {name: load for name, load in IN_16_BITS.items() if name.split()[0] in engines}
    return check_and_time(model, inputs, engines, args.threads, args.rounds, args.calls)


def sixteen_bits_as_markdown(results: Results) -> str:
    """The results have only the columns in 16 bits, and fewmul's in fp32."""
    columns = list(next(iter(results.values())))
    ratios = {
        f"{over} / {under}": {
            case: ratio(row[over].median_ms, row[under].median_ms) for case, row in results.items()
        }
        for over, under in RATIOS
        if over in columns and under in columns
    }
    rows = [
        [
            case,
            *(cell(result.median_ms, ".2f") for result in row.values()),
            *(cell(own[case], ".2f") for own in ratios.values()),
        ]
        for case, row in results.items()
    ]
    parts = [
        "In int16, and OpenVINO's default, which is bf16 where the processor has that:",
        table(["case", *columns, *ratios], rows),
        summary_table(ratios) if ratios else "",
        error_table(results, columns),
        left_out_notes(only(results, list(IN_16_BITS))),
    ]
    return "\n\n".join(filter(None, parts))


def only(results: Results, columns: list[str]) -> Results:
    return {case: {n: row[n] for n in columns if n in row} for case, row in results.items()}


def parse_arguments() -> argparse.Namespace:
    parser = new_parser(__doc__)
    parser.add_argument("cases", nargs="*", help=f"default: {', '.join(PEER_CASES)}")
    add_engines(parser, ENGINES)
    parser.add_argument("--torchscript", action="store_true", help="use PyTorch's older exporter")
    args = parser.parse_args()
    check_names(parser, "case", args.cases, SHAPES)
    args.cases = args.cases or list(PEER_CASES)
    return args


def main() -> None:
    args = parse_arguments()
    export_missing(args.cases, args.torchscript)
    with take_standard_output() as output:
        results = {case: measure(case, args) for case in args.cases}
        in_fp32, in_16_bits = only(results, args.engines), only(results, list(IN_16_BITS))
        print(as_markdown(in_fp32, args.engines, args.threads), file=output)
        if any(in_16_bits.values()):
            report = sixteen_bits_as_markdown(only(results, ["fewmul", *IN_16_BITS]))
            print(f"\n{report}", file=output)
    cases = {
        case: {
            "speedup": speedup(row),
            "engines": as_records(row),
            "in_16_bits": as_records(in_16_bits[case]),
        }
        for case, row in in_fp32.items()
    }
    write_json(args.json, args.engines, args.threads, cases=cases)
    ours = only(results, ["fewmul", INT16])
    if failed := [case for case, row in ours.items() if any(own.left_out for own in row.values())]:
        sys.exit(f"fewmul failed its check on {', '.join(failed)}")


if __name__ == "__main__":
    main()
