"""The stage that has Nsight Compute read the counters of each family's kernels."""

import functools
import json
import sys
from collections.abc import Iterator, Sequence

from gpu import gradients, ncu, processes
from gpu.inference import Builder
from gpu.models import BINARY_NETWORKS, LAYERS, between_layers
from gpu.results import OK, Record, failed, skipped
from gpu.settings import COMMAND, Settings

_DILATED = LAYERS["csrnet_512"]
# By a family and a precision: a model, its batch, and the algorithm to ask for.
MODELS: dict[str, tuple[Builder, int, str]] = {
    "direct/fp32": (_DILATED, 16, "direct"),
    "direct/tf32": (_DILATED, 16, "direct"),
    "direct/fp16": (_DILATED, 16, "direct"),
    "winograd-f4-unfused/tf32": (_DILATED, 16, "winograd-f4-unfused"),
    "winograd-f4-unfused/fp16": (_DILATED, 16, "winograd-f4-unfused"),
    "winograd-f2-fused/fp16": (_DILATED, 16, "winograd-f2-fused"),
    "winograd-f4-fused/tf32": (_DILATED, 16, "winograd-f4-fused"),
    "winograd-f4-fused/fp16": (_DILATED, 16, "winograd-f4-fused"),
    "winograd-f2-lanes/fp32": (_DILATED, 16, "winograd-f2-lanes"),
    "binary/fp32": (BINARY_NETWORKS["cnv"], 512, "auto"),
    "between-layers/fp32": (between_layers, 16, "auto"),
}
GRADIENT = "gradient_256x56_3x3"


def _command(settings: Settings, name: str) -> list[str]:
    """One that launches the case's kernels."""
    gpu, (family, precision) = settings.gpu, name.split("/")
    if name not in MODELS:
        batch = str(settings.batches_or(gradients.BATCH)[-1])
        return [sys.executable, "-m", "gpu.gradients", gpu.device, GRADIENT, batch, precision]
    build, usual_batch, algorithm = MODELS[name]
    path = settings.scratch / f"{family}-{precision}.onnx"
    model = processes.isolated(functools.partial(build, path, gpu.is_emulated), settings.patience)
    shape = ",".join(map(str, [settings.batches_or(usual_batch)[-1], *model.shape]))
    choices = ["--device", gpu.device, "--precision", precision, "--algorithm", algorithm]
    return [str(COMMAND), "bench", str(path), "--shape", shape, *choices, "--runs", "1", "--json"]


def _prepare(settings: Settings, name: str) -> tuple[list[str], processes.Finished]:
    """A first run compiles the kernels, and tells a fault of theirs from one of the profiler."""
    try:
        line = _command(settings, name)
    except processes.Failure as failure:
        return [], processes.Finished("", str(failure))
    return line, processes.run(line, settings.short_patience)


def _profile(settings: Settings, line: Sequence[str], first: processes.Finished) -> Record:
    if first.problem:
        return failed(first.problem)
    if settings.gpu.is_emulated and first.output:
        report = json.loads(first.output).items()
        return {"status": OK, "counts": {key: own for key, own in report if isinstance(own, int)}}
    if not settings.gpu.is_nvidia:
        return skipped("ncu needs an NVIDIA GPU")
    return ncu.profile(line, settings.patience)


def cases(settings: Settings) -> list[str]:
    names = [*MODELS, "winrs/fp32", "winrs/tf32", "winrs/fp16"]
    return [name for name in names if name.endswith(tuple(settings.gpu.precisions))]


def run(settings: Settings, names: Sequence[str]) -> Iterator[Record]:
    prepared = dict(
        processes.in_parallel(functools.partial(_prepare, settings), names, settings.jobs)
    )
    # The counters are the whole device's, so these take turns.
    for name in names:
        yield {"case": name} | _profile(settings, *prepared[name])
