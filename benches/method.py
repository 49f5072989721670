"""How engines are checked against ONNX Runtime, and timed in turns."""

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
from cases import Array
from engines import ENGINES, INT16, OPENVINO_DEFAULT, PEERS, Loader, Runner
from report import Result, one_line

Input = TypeVar("Input")

FEWMUL_TOLERANCE = 1e-4
NETWORK_TOLERANCES = {"fp32": FEWMUL_TOLERANCE, "tf32": 1e-2, "fp16": 1e-2, "int16": 1e-2}
# Peers may trade accuracy for speed. Only a plainly wrong one loses its place.
PEER_TOLERANCE = 1e-2
TOLERANCES = dict.fromkeys(PEERS, PEER_TOLERANCE) | {
    INT16: NETWORK_TOLERANCES["int16"],
    # In bf16, a right result can be a tenth off.
    OPENVINO_DEFAULT: 0.5,
}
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
    model: Path, inputs: Sequence[Array], engines: Mapping[str, Loader], threads: int
) -> tuple[dict[str, Result], dict[str, Runner]]:
    """Every engine's error, and the engines that are right enough to be timed."""
    expected = expected_outputs(model, inputs, threads)
    results = {engine: Result() for engine in engines}
    runners = {}
    for engine, result in results.items():
        try:
            run = engines[engine](model, inputs[0].shape, threads)
            result.error = max(distance(run(x), y) for x, y in zip(inputs, expected, strict=True))
        except Exception as failure:  # Each engine has exception types of its own.
            result.left_out = one_line(failure)
            continue
        tolerance = TOLERANCES.get(engine, FEWMUL_TOLERANCE)
        if result.error <= tolerance:
            runners[engine] = run
        else:
            result.left_out = f"its error is over {tolerance:.0e}"
    return results, runners


def interleave(
    runners: Mapping[str, Callable[[Input], object]],
    sample: Input,
    rounds: int,
    calls: int,
    least_turn_seconds: float = 0,
) -> dict[str, list[float]]:
    """Milliseconds for each call. Engines take turns, so that drift reaches them all alike."""
    times: dict[str, list[float]] = {engine: [] for engine in runners}
    order = list(runners)
    for _ in range(rounds):
        for engine in order:
            run = runners[engine]
            time.sleep(PAUSE_SECONDS)
            run(sample)  # Wakes the workers and refills the caches.
            least_count = len(times[engine]) + calls
            earliest_end = time.perf_counter() + least_turn_seconds
            while len(times[engine]) < least_count or time.perf_counter() < earliest_end:
                start = time.perf_counter()
                run(sample)
                times[engine].append((time.perf_counter() - start) * 1e3)
        order.reverse()  # So that no engine always follows the same one.
    return times


def check_and_time(
    model: Path,
    inputs: Sequence[Array],
    engines: Mapping[str, Loader],
    threads: int,
    rounds: int,
    calls: int,
    least_turn_seconds: float = 0,
) -> dict[str, Result]:
    results, runners = check(model, inputs, engines, threads)
    for engine, times in interleave(runners, inputs[0], rounds, calls, least_turn_seconds).items():
        results[engine].times_ms = times
    return results
