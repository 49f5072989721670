"""Time fewmul beside ONNX Runtime and OpenVINO, on the sweep's architectures or any ONNX files."""

import argparse
import statistics
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import breadth_int8
import breadth_int16
import onnx
from any_model import Unsuitable, has_quantised_layers, sample, worst_error
from arguments import new_parser, positive
from cases import BENCHES, Array
from engines import onnxruntime_session, openvino_request
from method import FEWMUL_TOLERANCE, PEER_TOLERANCE, interleave
from report import (
    Result,
    Results,
    as_records,
    cell,
    heading,
    one_line,
    speedup,
    table,
    take_standard_output,
    write_json,
)

import fewmul
from qdq import quantize_missing

ENGINES = ("fewmul", "onnxruntime", "openvino")


def export_architectures(names: list[str], batch: int) -> list[Path]:
    """Export in another process, so that PyTorch's threads never run beside a timed engine."""
    script = BENCHES.parent / "scripts" / "architectures.py"
    command = [sys.executable, str(script), "--batch", str(batch), *names]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(done.returncode)
    return [Path(line) for line in done.stdout.splitlines()]


def measure(model: Path, args: argparse.Namespace) -> dict[str, Result]:
    print(f"measuring {model.stem}", file=sys.stderr)
    try:
        peer = onnxruntime_session(model, args.threads)
    except Exception as failure:  # Its exception types have no base of their own.
        raise Unsuitable(f"ONNX Runtime cannot load it: {one_line(failure)}") from failure
    if has_quantised_layers(onnx.load(model, load_external_data=False)):
        raise Unsuitable("it is quantised")
    feeds = {port.name: sample(port, 0, args.batch) for port in peer.get_inputs()}
    refusal = f"it cannot take a batch of {args.batch}"
    if args.batch > 1 and not any(array.shape[:1] == (args.batch,) for array in feeds.values()):
        raise Unsuitable(refusal)
    try:
        expected = peer.run(None, feeds)
    except Exception as failure:
        problem = refusal if args.batch > 1 else "ONNX Runtime cannot run it"
        raise Unsuitable(f"{problem}: {one_line(failure)}") from failure
    if args.int8:
        quantize_missing([model], check=False)
        return breadth_int8.measure(model, feeds, expected, args)
    if args.int16:
        return breadth_int16.measure(model, feeds, expected, args)

    session = fewmul.InferenceSession(model, threads=args.threads)
    results = {engine: Result() for engine in ENGINES}
    results["fewmul"].error = worst_error(session.run(None, feeds), expected)
    runners: dict[str, Callable[[dict[str, Array]], object]] = {
        "fewmul": partial(session.run, None),
        "onnxruntime": partial(peer.run, None),
    }
    try:
        request = openvino_request(model, args.threads)
        run = partial(request.infer, share_inputs=True, share_outputs=True)
        error = results["openvino"].error = worst_error(list(run(feeds).to_tuple()), expected)
        if error <= PEER_TOLERANCE:
            runners["openvino"] = run
        else:
            results["openvino"].left_out = f"its error is over {PEER_TOLERANCE:.0e}"
    except Exception as failure:  # It has exception types of its own.
        results["openvino"].left_out = one_line(failure)
    for engine, times in interleave(runners, feeds, args.rounds, args.calls).items():
        results[engine].times_ms = times
    return results


def ratios_of(results: Results) -> dict[str, float]:
    return {name: ratio for name, row in results.items() if (ratio := speedup(row))}


def as_markdown(results: Results, left_out: dict[str, str], args: argparse.Namespace) -> str:
    parts = [heading(args.engines, args.threads, args.batch, args.precision)]
    if args.int8:
        parts += breadth_int8.as_markdown(results)
    elif args.int16:
        parts += breadth_int16.as_markdown(results)
    elif ratios := ratios_of(results):
        rows = [
            [
                name,
                *(cell(results[name][engine].median_ms, ".2f") for engine in ENGINES),
                cell(ratios[name], ".2f"),
                cell(results[name]["fewmul"].error, ".1e"),
            ]
            for name in sorted(ratios, key=ratios.__getitem__)
        ]
        parts += [
            "Median milliseconds, from the lowest ratio up:",
            table(["model", *ENGINES, "faster peer / fewmul", "error"], rows),
            f"Over {len(ratios)} models, the ratio's geometric mean is "
            f"{statistics.geometric_mean(ratios.values()):.2f}, "
            f"and its minimum is {min(ratios.values()):.2f} ({rows[0][0]}).",
            "\n".join(
                f"- OpenVINO is left out of {name}: {why}"
                for name, row in results.items()
                if (why := row["openvino"].left_out)
            ),
        ]
    parts.append("\n".join(f"- {name} is left out: {why}" for name, why in left_out.items()))
    return "\n\n".join(filter(None, parts))


def as_figures(results: Results) -> dict[str, Any]:
    ratios = ratios_of(results).values()
    return {
        "geometric_mean": statistics.geometric_mean(ratios) if ratios else None,
        "minimum": min(ratios, default=None),
        "cases": {n: {"speedup": speedup(r), "engines": as_records(r)} for n, r in results.items()},
    }


def parse_arguments() -> argparse.Namespace:
    parser = new_parser(__doc__)
    parser.add_argument(
        "models", nargs="*", help=".onnx files, and architectures (default: all architectures)"
    )
    parser.add_argument("--files-only", action="store_true", help="take no architectures")
    parser.add_argument("--batch", type=positive, default=1, help="default: 1")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--int8", action="store_true", help="quantise each model first")
    formats.add_argument("--int16", action="store_true", help="compare int16 with fp32 and bf16")
    args = parser.parse_args()
    args.precision = "int8" if args.int8 else "int16" if args.int16 else "fp32"
    args.engines = ENGINES if args.precision == "fp32" else ENGINES[:2]
    args.files = [Path(name) for name in args.models if name.endswith(".onnx")]
    args.architectures = [name for name in args.models if not name.endswith(".onnx")]
    if missing := [str(path) for path in args.files if not path.is_file()]:
        parser.error(f"no file named {', '.join(missing)}")
    if args.files_only and (args.architectures or not args.files):
        parser.error("--files-only takes one or more .onnx files, and no architectures")
    return args


def main() -> None:
    args = parse_arguments()
    paths = [] if args.files_only else export_architectures(args.architectures, args.batch)
    paths += args.files
    results: Results = {}
    left_out, failed = {}, []
    with take_standard_output() as output:
        for path in paths:
            name = path.stem if [p.stem for p in paths].count(path.stem) == 1 else str(path)
            try:
                results[name] = measure(path, args)
            except Unsuitable as reason:
                left_out[name] = str(reason)
            except fewmul.Error as failure:
                left_out[name] = f"fewmul failed: {one_line(failure)}"
                failed.append(name)
            else:
                ours = results[name]["fewmul"]
                # Written so that NaN fails. The other formats have judged themselves.
                is_right = args.precision != "fp32" or (ours.error or 0) <= FEWMUL_TOLERANCE
                if ours.left_out or not is_right:
                    failed.append(name)
        print(as_markdown(results, left_out, args), file=output)
    by_precision = {"int8": breadth_int8.as_figures, "int16": breadth_int16.as_figures}
    figures = by_precision.get(args.precision, as_figures)(results)
    write_json(
        args.json, args.engines, args.threads, batch=args.batch, **figures, left_out=left_out
    )
    if failed:
        sys.exit(f"fewmul failed its check on {', '.join(failed)}")


if __name__ == "__main__":
    main()
