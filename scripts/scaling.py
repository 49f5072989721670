"""Measure how time and memory grow, on Linux. The exit status is 1 if any figure is over its limit.

    pip install . onnx
    python scripts/scaling.py

Timings are too noisy on shared machines for these to be tests.
"""

import multiprocessing
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import fewmul

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "python" / "tests"))

from builder import Net

# A model and its feeds.
Job = tuple[onnx.ModelProto, dict[str, Any]]
# What was measured, the figure, and its limit.
Figure = tuple[str, float, float]


def encoder_decoder(scale: int) -> Job:
    """Its pixels grow with `scale`."""
    net = Net()
    x = net.input(1, 3, 256 * (2 if scale > 1 else 1), 256 * (scale // 2 or 1))
    skip = net.op("Relu", net.same(x, 3, 32))
    y = net.op("MaxPool", skip, kernel_shape=[2, 2], strides=[2, 2])
    y = net.op("HardSwish", net.same(net.same(y, 32, 64), 64, 32, dilation=2))
    y = net.op("Resize", y, "", net.const([1, 1, 2, 2]), mode="linear")
    y = net.same(net.op("Concat", y, skip, axis=1), 64, 8)
    job: Job = net.done(net.op("Softmax", y, axis=1))
    return job


def residual_chain(scale: int) -> Job:
    """Its nodes grow with `scale`."""
    net = Net()
    y = net.input(1, 8, 8, 8)
    for _ in range(500 * scale):
        y = net.op("Tanh", net.op("Add", net.norm(net.same(y, 8, 8), 8), y))
    job: Job = net.done(y)
    return job


def branches(scale: int) -> Job:
    """Its nodes grow with `scale`, and all their results are alive at once."""
    net = Net()
    x = net.input(1, 8, 8, 8)
    parts = [net.op("Relu", net.same(x, 8, 8)) for _ in range(1000 * scale)]
    job: Job = net.done(net.op("Concat", *parts, axis=1))
    return job


def seconds(work: Callable[[], object], repeats: int) -> float:
    """The least of several timings."""
    timings = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        timings.append(time.perf_counter() - start)
    return min(timings)


def kilobytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def costs(folder: Path) -> tuple[float, float, int]:
    """The time to the first result, a warm run's time, and the growth of the peak memory."""
    path, feeds = folder / "model.onnx", dict(np.load(folder / "feeds.npz"))
    before = kilobytes("VmRSS")
    session = fewmul.InferenceSession(path)
    warm = seconds(lambda: session.run(None, feeds), 9)
    memory = kilobytes("VmHWM") - before
    return seconds(lambda: fewmul.InferenceSession(path).run(None, feeds), 3), warm, memory


def growth(subject: str, build: Callable[[int], Job]) -> Iterator[Figure]:
    measured = []
    for scale in 1, 10:
        model, feeds = build(scale)
        # A fresh process for each, since a peak of memory never comes down.
        fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with fresh, tempfile.TemporaryDirectory() as folder:
            onnx.save(model, Path(folder, "model.onnx"))
            np.savez(Path(folder, "feeds.npz"), **feeds)
            measured.append(fresh.submit(costs, Path(folder)).result())
    kinds = ("time to the first result", 20), ("time of a warm run", 20), ("memory", 12)
    for (kind, limit), small, large in zip(kinds, *measured, strict=True):
        yield f"10x the {subject}: {kind}, as a ratio", large / small, limit


def subnormal_weights() -> Iterator[Figure]:
    def warm_run(factor: float, algorithm: str) -> float:
        net = Net()
        weights = net.kernel(64, 64, 3, 3)
        weights[:, 4:] *= np.float32(factor)
        model, feeds = net.done(net.op("Conv", net.input(1, 64, 112, 112), net.const(weights)))
        session = fewmul.InferenceSession(model.SerializeToString(), algorithm=algorithm)
        return seconds(lambda: session.run(None, feeds), 100)

    for algorithm in "direct", "winograd":
        ratio = warm_run(1e-39, algorithm) / warm_run(1, algorithm)
        yield f"subnormal weights, {algorithm}: time, as a ratio", ratio, 1.25


def refusals() -> Iterator[Figure]:
    def expanded(*shape: int) -> bytes:
        net = Net()
        y = net.same(net.op("Expand", net.const([1]), net.ints(*shape)), 1, 1)
        return bytes(net.done(y)[0].SerializeToString())

    def time_to_refuse(content: bytes) -> float:
        start = time.perf_counter()
        try:
            fewmul.InferenceSession(content, memory_limit="1G").run(None, {})
        except fewmul.Error:
            return time.perf_counter() - start
        return float("inf")

    # Serialised messages merge when joined.
    node = onnx.helper.make_node("Relu", ["expand0"], ["y"])
    nodes = onnx.ModelProto(graph=onnx.GraphProto(node=[node])).SerializeToString() * 1_000_001
    models = {
        "tensor size": expanded(1, 1, 2**20, 2**20),
        "memory": expanded(1, 1, 2**15, 2**15),
        "node count": expanded(1, 1, 8, 8) + nodes,
    }
    for limit, content in models.items():
        yield f"refusing a model over the limit on {limit}, in seconds", time_to_refuse(content), 1


def figures() -> Iterator[Figure]:
    yield from growth("pixels", encoder_decoder)
    yield from growth("nodes in a chain", residual_chain)
    yield from growth("nodes side by side", branches)
    yield from subnormal_weights()
    yield from refusals()


def main() -> int:
    misses = 0
    for subject, figure, limit in figures():
        misses += figure > limit
        verdict = "MISS" if figure > limit else "ok  "
        print(f"{verdict} {subject:66} {figure:7.2f}  (limit {limit})", flush=True)
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
