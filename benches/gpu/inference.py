"""Times a model on fewmul's algorithms beside PyTorch, for the stages that run models."""

import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from cases import INPUT_NAME, Array
from method import LEAST_INPUT_EFFECT, distance

import fewmul
from gpu import processes
from gpu.comparison import FLOAT64, MODES, Engine, as_record, compare
from gpu.engines import Fewmul, Torch, Variant, open_session
from gpu.largest_batch import largest_batches
from gpu.models import Model
from gpu.results import Record, failed
from gpu.settings import Settings
from gpu.timing import Repeats

# From a path for the file, and whether the sizes should be tiny.
Builder = Callable[[Path, bool], Model]


def warm_up(model: Model, batches: Sequence[int], settings: Settings, variant: Variant) -> None:
    """Fills the cache of compiled kernels, and shows whether they would spoil a shared context."""
    for batch in batches:
        # A session keeps to one Winograd tile for each layer, so each batch needs its own.
        session = open_session(model, settings, variant)
        session.explain({INPUT_NAME: (batch, *model.shape)})
        # The emulator is slow, and survives a kernel's fault.
        if not settings.gpu.is_emulated:
            session.run(None, {INPUT_NAME: model.inputs(batch)})


def expected_outputs(model: Model, inputs: Array, settings: Settings) -> Array:
    """In float64, or for a binary network by fewmul's CPU back end, whose sums are exact."""

    def on_cpu(array: Array) -> Array:
        output: Array = fewmul.InferenceSession(model.path).run(None, {INPUT_NAME: array})[0]
        return output

    reference = on_cpu if model.is_binary else Torch(model, settings, FLOAT64).run
    expected, other = reference(inputs), reference(model.inputs(1, first=1))
    if distance(other, expected[:1]) <= LEAST_INPUT_EFFECT:
        raise ValueError("the input has too little effect on the output")
    return expected


def measure(model: Model, batch: int, settings: Settings, variants: Sequence[Variant]) -> Record:
    inputs = model.inputs(batch)
    expected = expected_outputs(model, inputs, settings)
    torch.cuda.empty_cache()
    plan = fewmul.InferenceSession(model.path, device="reference").explain(
        {INPUT_NAME: inputs.shape}
    )
    repeats = Repeats.of(settings.gpu, sum(step["macs"] for step in plan["steps"]))

    def load_peer(name: str) -> Engine:
        return Torch(model, settings, MODES[name]).capturing(inputs, repeats)

    loaders: dict[str, Callable[[], Engine]] = {}
    # The peers come first, so that cuDNN's search has the whole memory for its workspaces.
    for name in () if model.is_binary else MODES:
        loaders[name] = functools.partial(load_peer, name)
    for variant in variants:
        loaders[str(variant)] = functools.partial(Fewmul, model, inputs, settings, variant, repeats)
    return as_record(compare(loaders, expected, settings.rounds))


class Bench:
    """Runs the models of one stage."""

    def __init__(self, settings: Settings, batches: Sequence[int], algorithm: str | None) -> None:
        self.settings, self.batches = settings, batches
        # As a part of each case's name, this keeps such a run from replacing the usual one.
        self.variation = f", only {algorithm}" * bool(algorithm) + ", tuned" * settings.tune
        # To wait for these again in each case would take all the time that a stage has.
        self.hung: set[Variant] = set()

    def _warm_up(self, model: Model, variants: Sequence[Variant]) -> dict[int, dict[Variant, str]]:
        """Compiles all the variants at once. For each batch, it tells why some cannot be timed."""
        settings = self.settings
        faults = {
            batch: {own: "it has hung in an earlier case" for own in variants if own in self.hung}
            for batch in self.batches
        }
        # A layer takes less time than opening the GPU does. A network may fit at only one batch.
        groups = [tuple(self.batches)] if model.is_layer else [(own,) for own in self.batches]
        works = {
            (group, variant): functools.partial(warm_up, model, group, settings, variant)
            for group in groups
            for variant in variants
            if variant not in self.hung
        }
        failures = processes.try_all(works, settings.jobs, settings.short_patience)
        for (group, variant), failure in failures.items():
            self.hung |= {variant} if isinstance(failure, processes.Hung) else set()
            for batch in group:
                faults[batch][variant] = str(failure)
        return faults

    def run(self, name: str, build: Builder, variants: Sequence[Variant]) -> Iterator[Record]:
        """Times each batch with the device to itself."""
        settings, variation = self.settings, self.variation
        labels = {
            batch: {
                "case": f"{name}, batch {batch}{variation}",
                "batch": batch,
                "variation": variation,
            }
            for batch in self.batches
        }
        try:
            path = settings.scratch / f"{name}.onnx"
            export = functools.partial(build, path, settings.gpu.is_emulated)
            model = processes.isolated(export, settings.patience)
        except processes.Failure as failure:
            yield from (label | failed(failure) for label in labels.values())
            return

        for batch, faults in self._warm_up(model, variants).items():
            sound = [variant for variant in variants if variant not in faults]
            work = functools.partial(measure, model, batch, settings, sound)
            left_out = {str(variant): cause for variant, cause in faults.items()}
            record = processes.record_of(work, settings.patience, left_out)
            yield labels[batch] | {"sizes": model.description} | record
        if settings.largest_batch and not (model.is_layer or model.is_binary):
            record = largest_batches(model, settings, [*MODES, *variants])
            yield {"case": f"{name}, largest batch{variation}"} | record


def variants_of(settings: Settings, algorithms: Sequence[str]) -> list[Variant]:
    """Each algorithm in each precision that both it and the GPU have."""
    only = {"fused": ["tf32", "fp16"], "lanes": ["fp32"], "shared": ["fp32"], "private": ["fp32"]}
    return [
        Variant(precision, algorithm)
        for precision in settings.gpu.precisions
        for algorithm in algorithms
        if precision in only.get(algorithm.rpartition("-")[2], [precision])
    ]
