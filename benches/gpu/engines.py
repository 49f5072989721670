"""fewmul and PyTorch on one model and batch."""

import json
import statistics
from collections import Counter
from typing import NamedTuple

import numpy as np
import torch
from cases import INPUT_NAME, Array
from method import NETWORK_TOLERANCES

import fewmul
from fewmul import _native
from gpu.comparison import Mode
from gpu.models import Model
from gpu.results import Record
from gpu.runs import on_device
from gpu.settings import Settings
from gpu.timing import Repeats, Replayer, by_host_clock, peak_megabytes, torch_device

LAYER_TOLERANCES = {"fp32": 2e-5, "tf32": 5e-3, "fp16": 5e-3}


class Variant(NamedTuple):
    """A way to run fewmul."""

    precision: str
    algorithm: str

    def __str__(self) -> str:
        return f"fewmul {self.precision} {self.algorithm}"


def open_session(model: Model, settings: Settings, variant: Variant) -> fewmul.InferenceSession:
    return fewmul.InferenceSession(
        model.path, device=settings.gpu.device, tune=settings.tune, **variant._asdict()
    )


class Fewmul:
    def __init__(
        self, model: Model, inputs: Array, settings: Settings, variant: Variant, repeats: Repeats
    ) -> None:
        self.model, self.feed, self.repeats = model, {INPUT_NAME: inputs}, repeats
        tolerances = LAYER_TOLERANCES if model.is_layer else NETWORK_TOLERANCES
        self.tolerance: float | None = tolerances[variant.precision]
        self.session = open_session(model, settings, variant)
        self.plan = self.session.explain({INPUT_NAME: inputs.shape})
        steps = self.plan["steps"]
        layers = [i for i, step in enumerate(steps) if step["macs"]]
        self.timed = (layers[1], layers[1] + 1) if model.is_layer else (0, len(steps))
        self.steps = steps[slice(*self.timed)]
        taken = self.steps[0]["algorithm"]
        if model.is_layer and set(variant.algorithm.split("-")) - {"auto", *taken.split("-")}:
            raise ValueError(f"the layer takes {taken} instead")
        self.host_times: list[float] = []
        self.call_times: list[float] = []
        self.binding = self.session.io_binding()
        self.is_bound = not (model.is_layer or model.is_binary)
        if self.is_bound:
            self.binding.bind_ortvalue_input(INPUT_NAME, on_device(inputs, settings.gpu))
            self.binding.bind_output(self.session.get_outputs()[0].name, *settings.gpu.place)
        # The first run launches each kernel, and the second builds the graph and locks its pages.
        for _ in range(0 if settings.gpu.is_emulated or model.is_layer else 2):
            self.session.run(None, self.feed)

    def _bound_call(self) -> None:
        self.session.run_with_iobinding(self.binding)

    def turn(self) -> list[float]:
        calls, replays = self.repeats.calls, self.repeats.replays
        outputs, text = _native.replay_json(
            self.session._fewmul.native, self.feed, self.timed, calls, replays
        )
        self.output: Array = outputs[0]
        self.replayed = json.loads(text)
        for _ in range(0 if self.model.is_layer else replays):
            self.host_times.append(by_host_clock(lambda: self.session.run(None, self.feed)))
            if self.is_bound:
                self.call_times.append(by_host_clock(self._bound_call))
        return [1e3 * seconds for seconds in self.replayed["seconds"]]

    def result(self) -> Array:
        if self.is_bound and not np.array_equal(self.binding.copy_outputs_to_cpu()[0], self.output):
            raise ValueError("run_with_iobinding gives another result than the timed graph")
        return self.output

    def figures(self) -> Record:
        estimate = {"estimated_ms": 1e3 * sum(step["estimated_seconds"] for step in self.steps)}
        if self.model.is_layer:
            keys = "algorithm", "schedule", "workspace_bytes"
            step = {key: self.steps[0][key] for key in keys}
            return estimate | step | {"demands": self.replayed["demands"]}
        return estimate | {
            "call_ms": statistics.median(self.call_times) if self.is_bound else None,
            "algorithms": Counter(step["algorithm"] for step in self.steps if step["macs"]),
            "host_ms": statistics.median(self.host_times),
            "megabytes": (self.plan["weight_bytes"] + self.plan["arena_bytes"]) / 1e6,
        }


class Torch:
    tolerance: float | None = None

    def __init__(self, model: Model, settings: Settings, mode: Mode) -> None:
        self.model, self.gpu, self.mode = model, settings.gpu, mode
        self.device = torch_device(settings.gpu)
        self.module = model.module().to(self.device, mode.dtype, memory_format=mode.layout)
        self.module.requires_grad_(False)

    def _upload(self, inputs: Array) -> torch.Tensor:
        on_device = torch.from_numpy(inputs).to(self.device)
        return on_device.to(self.mode.dtype, memory_format=self.mode.layout)

    def _download(self, outputs: torch.Tensor) -> Array:
        wide = torch.promote_types(outputs.dtype, torch.float32)
        array: Array = outputs.to(wide).contiguous().cpu().numpy()
        return array

    def _untimed(self, index: int, operand: torch.Tensor) -> torch.Tensor:
        """One of the layers around a timed one, which are not worth cuDNN's search."""
        self.mode.apply()
        torch.backends.cudnn.benchmark = False
        return self.module[index](operand)

    def run(self, inputs: Array) -> Array:
        self.mode.apply()
        return self._download(self.module(self._upload(inputs)))

    def capturing(self, inputs: Array, repeats: Repeats) -> "Torch":
        """Only a layer's convolution is timed, although fewmul's time includes the ReLU."""
        part, operand = self.module, self._upload(inputs)
        if self.model.is_layer:
            part, operand = self.module[1], self._untimed(0, operand)
        else:
            self.megabytes = peak_megabytes(lambda: self.run(inputs), self.gpu)
        self.mode.apply()
        self.replayer = Replayer(lambda: part(operand), self.gpu, repeats)
        self.inputs, self.operand = inputs, operand
        self.host_times: list[float] = []
        self.call_times: list[float] = []
        return self

    def _call_on_device(self) -> None:
        """It waits for its result, as a run of fewmul's does."""
        self.mode.apply()
        self.module(self.operand)
        if not self.gpu.is_emulated:
            torch.cuda.synchronize()

    def turn(self) -> list[float]:
        times = self.replayer.turn()
        for _ in range(0 if self.model.is_layer else len(times)):
            self.host_times.append(by_host_clock(lambda: self.run(self.inputs)))
            self.call_times.append(by_host_clock(self._call_on_device))
        return times

    def result(self) -> Array:
        result = self.replayer.result
        return self._download(self._untimed(2, result) if self.model.is_layer else result)

    def figures(self) -> Record:
        if self.model.is_layer:
            return {}
        weights = sum(own.nbytes for own in self.module.state_dict().values()) / 1e6
        megabytes = self.megabytes and self.megabytes + weights
        host, call = statistics.median(self.host_times), statistics.median(self.call_times)
        return {"host_ms": host, "call_ms": call, "megabytes": megabytes}
