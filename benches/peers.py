"""Time fewmul beside ONNX Runtime, OpenVINO, ncnn and MNN, after checking every output."""

import argparse
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from cases import SHAPES, Array, export_missing, model_path, sample_input
from engines import ENGINES, Runner
from report import Result, as_json, as_markdown

FEWMUL_TOLERANCE = 1e-4
# Peers may trade accuracy for speed. Only a plainly wrong one loses its place.
PEER_TOLERANCE = 1e-2
# A network that ignored its input would let a broken engine pass the check.
LEAST_INPUT_EFFECT = 1e-2
# An engine's idle workers spin for a while, and would take cores from the next one.
PAUSE_SECONDS = 0.05


def distance(actual: Array, expected: Array) -> float:
    """The relative L2 distance."""
    if actual.shape != expected.shape:
        raise ValueError(f"the output has shape {actual.shape}, not {expected.shape}")
    if not np.isfinite(actual).all():
        raise ValueError("the output is not finite")
    exact = expected.astype(np.float64)
    return float(np.linalg.norm(actual - exact) / np.linalg.norm(exact))


def expected_outputs(model: Path, inputs: Sequence[Array], threads: int) -> list[Array]:
    run = ENGINES["onnxruntime"](model, inputs[0].shape, threads)
    first, second = (run(array) for array in inputs)
    if (effect := distance(second, first)) <= LEAST_INPUT_EFFECT:
        sys.exit(f"{model}: two different inputs give outputs only {effect:.1e} apart")
    return [first, second]


def check(
    model: Path, inputs: Sequence[Array], engines: Sequence[str], threads: int
) -> tuple[dict[str, Result], dict[str, Runner]]:
    """Every engine's error, and the engines that are right enough to be timed."""
    expected = expected_outputs(model, inputs, threads)
    results = {engine: Result() for engine in engines}
    runners = {}
    for engine, result in results.items():
        try:
            run = ENGINES[engine](model, inputs[0].shape, threads)
            result.error = max(distance(run(x), y) for x, y in zip(inputs, expected, strict=True))
        except Exception as failure:  # Each engine has exception types of its own.
            result.left_out = " ".join(f"{type(failure).__name__}: {failure}".split())
            continue
        tolerance = FEWMUL_TOLERANCE if engine == "fewmul" else PEER_TOLERANCE
        if result.error <= tolerance:
            runners[engine] = run
        else:
            result.left_out = f"its error is over {tolerance:.0e}"
    return results, runners


def interleave(
    runners: dict[str, Runner], array: Array, rounds: int, calls: int
) -> dict[str, list[float]]:
    """Milliseconds for each call. Engines take turns, so that drift reaches them all alike."""
    times: dict[str, list[float]] = {engine: [] for engine in runners}
    order = list(runners)
    for _ in range(rounds):
        for engine in order:
            run = runners[engine]
            time.sleep(PAUSE_SECONDS)
            run(array)  # Wakes the workers and refills the caches.
            for _ in range(calls):
                start = time.perf_counter()
                run(array)
                times[engine].append((time.perf_counter() - start) * 1e3)
        order.reverse()  # So that no engine always follows the same one.
    return times


def measure(case: str, args: argparse.Namespace) -> dict[str, Result]:
    print(f"measuring {case}", file=sys.stderr)
    inputs = [sample_input(case, index) for index in range(2)]
    model = model_path(case, args.torchscript)
    results, runners = check(model, inputs, args.engines, args.threads)
    for engine, times in interleave(runners, inputs[0], args.rounds, args.calls).items():
        results[engine].times_ms = times
    return results


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"default: all of {', '.join(SHAPES)}")
    parser.add_argument(
        "--engines",
        type=lambda text: text.split(","),
        default=list(ENGINES),
        help=f"default: {','.join(ENGINES)}",
    )
    parser.add_argument("--threads", type=positive, default=2, help="default: 2")
    parser.add_argument("--rounds", type=positive, default=8, help="turns each (default: 8)")
    parser.add_argument("--calls", type=positive, default=3, help="timed calls a turn (default: 3)")
    parser.add_argument("--torchscript", action="store_true", help="use PyTorch's older exporter")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every time here")
    args = parser.parse_args()
    for kind, names, known in (("case", args.cases, SHAPES), ("engine", args.engines, ENGINES)):
        if unknown := [name for name in names if name not in known]:
            parser.error(f"no {kind} named {', '.join(unknown)}; choose from {', '.join(known)}")
    args.cases = args.cases or list(SHAPES)
    return args


def main() -> None:
    args = parse_arguments()
    export_missing(args.cases, args.torchscript)
    # Native code in the peers prints to standard output, which should hold the report alone.
    with os.fdopen(os.dup(sys.stdout.fileno()), "w") as output:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        results = {case: measure(case, args) for case in args.cases}
        print(as_markdown(results, args.engines, args.threads), file=output)
    if args.json:
        args.json.write_text(as_json(results, args.engines, args.threads) + "\n")
    if "fewmul" in args.engines:
        failed = [case for case, row in results.items() if row["fewmul"].left_out]
        if failed:
            sys.exit(f"fewmul failed its check on {', '.join(failed)}")


if __name__ == "__main__":
    main()
