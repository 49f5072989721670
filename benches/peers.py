"""Time fewmul beside ONNX Runtime, OpenVINO, ncnn and MNN, after checking every output."""

import argparse
import sys

from arguments import add_engines, check_names, new_parser
from cases import FP32_CASES, SHAPES, export_missing, model_path, sample_input
from engines import ENGINES
from method import check_and_time
from report import Result, as_markdown, as_records, speedup, take_standard_output, write_json


def measure(case: str, args: argparse.Namespace) -> dict[str, Result]:
    print(f"measuring {case}", file=sys.stderr)
    inputs = [sample_input(case, index) for index in range(2)]
    model = model_path(case, args.torchscript)
    engines = {engine: ENGINES[engine] for engine in args.engines}
    return check_and_time(model, inputs, engines, args.threads, args.rounds, args.calls)


def parse_arguments() -> argparse.Namespace:
    parser = new_parser(__doc__)
    parser.add_argument("cases", nargs="*", help=f"default: {', '.join(FP32_CASES)}")
    add_engines(parser, ENGINES)
    parser.add_argument("--torchscript", action="store_true", help="use PyTorch's older exporter")
    args = parser.parse_args()
    check_names(parser, "case", args.cases, SHAPES)
    args.cases = args.cases or list(FP32_CASES)
    return args


def main() -> None:
    args = parse_arguments()
    export_missing(args.cases, args.torchscript)
    with take_standard_output() as output:
        results = {case: measure(case, args) for case in args.cases}
        print(as_markdown(results, args.engines, args.threads), file=output)
    cases = {
        case: {"speedup": speedup(row), "engines": as_records(row)} for case, row in results.items()
    }
    write_json(args.json, args.engines, args.threads, cases=cases)
    if "fewmul" in args.engines:
        failed = [case for case, row in results.items() if row["fewmul"].left_out]
        if failed:
            sys.exit(f"fewmul failed its check on {', '.join(failed)}")


if __name__ == "__main__":
    main()
