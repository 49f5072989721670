"""The stage that times the gradient of a filter: WinRS beside cuDNN, on the same tensors."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from cases import Array

from fewmul.torch import _gpu
from gpu import processes
from gpu.comparison import FLOAT64, MODES, Engine, Mode, as_record, compare
from gpu.results import Record
from gpu.settings import Gpu, Settings
from gpu.timing import Repeats, Replayer, peak_megabytes, torch_device

TOLERANCES = {"fp32": 2e-5, "tf32": 3e-3, "fp16": 3e-3}
BATCH = 64

Maps = Callable[[torch.dtype, torch.memory_format], list[torch.Tensor]]


@dataclass(frozen=True)
class Layer:
    """It has as many filters as channels, and keeps the size of its square map."""

    channels: int
    side: int
    kernel: int
    batch: int

    def maps(self, gpu: Gpu, dtype: torch.dtype, layout: torch.memory_format) -> list[torch.Tensor]:
        """The input and the output's gradient, drawn in fp16 so that all engines get the same."""
        torch.manual_seed(0)
        shape, device = (self.batch, self.channels, self.side, self.side), torch_device(gpu)
        drawn = (torch.randn(shape, device=device, dtype=torch.float16) for _ in range(2))
        return [own.to(dtype, memory_format=layout) for own in drawn]


# VGG-16's layers, and wider filters.
LAYERS = {
    f"gradient_{channels}x{side}_{kernel}x{kernel}": Layer(channels, side, kernel, BATCH)
    for channels, side, kernel in [
        *((64, 224, 3), (128, 112, 3), (256, 56, 3), (512, 28, 3), (512, 14, 3)),
        *((64, 56, 5), (128, 28, 7), (64, 32, 9)),
    ]
}


class Gradient:
    """PyTorch's, in one mode."""

    tolerance: float | None = None

    def __init__(self, layer: Layer, maps: Maps, gpu: Gpu, mode: Mode) -> None:
        self.gpu, self.mode, self.padding = gpu, mode, [layer.kernel // 2] * 2
        self.x, self.dy = maps(mode.dtype, mode.layout)
        shape = (layer.channels, layer.channels, layer.kernel, layer.kernel)
        self.weights = self.x.new_zeros(shape).contiguous(memory_format=mode.layout)

    def call(self) -> torch.Tensor:
        self.mode.apply()
        window = [1, 1], self.padding, [1, 1], False, [0, 0], 1
        return torch.ops.aten.convolution_backward(
            self.dy, self.x, self.weights, None, *window, [False, True, False]
        )[1]

    def capturing(self, repeats: Repeats) -> "Gradient":
        self.megabytes = peak_megabytes(self.call, self.gpu)
        self.replayer = Replayer(self.call, self.gpu, repeats)
        return self

    def turn(self) -> list[float]:
        return self.replayer.turn()

    def result(self) -> Array:
        array: Array = self.replayer.result.float().cpu().numpy()
        return array

    def figures(self) -> Record:
        result = self.replayer.result.nbytes / 1e6
        return {"workspace_megabytes": self.megabytes and self.megabytes - result}


class WinRS(Gradient):
    def __init__(self, layer: Layer, maps: Maps, gpu: Gpu, precision: str) -> None:
        super().__init__(layer, maps, gpu, MODES[f"torch {precision}"])
        self.precision, self.tolerance = precision, TOLERANCES[precision]

    def call(self) -> torch.Tensor:
        result = torch.empty_like(self.weights, dtype=torch.float32)
        place = (self.gpu.device, 0) if self.gpu.is_emulated else _gpu.place_of(self.dy)
        attributes = [1, 1], self.padding, [1, 1], 1
        self.report = _gpu.launch(self.dy, self.x, result, attributes, place, self.precision)
        return result

    def figures(self) -> Record:
        return {
            "algorithm": self.report.algorithm,
            "blocks": self.report.tasks,
            "workspace_megabytes": self.report.workspace_bytes / 1e6,
        }


def layer_of(gpu: Gpu, name: str, batch: int) -> Layer:
    layer = replace(LAYERS[name], batch=batch)
    return replace(layer, channels=16, side=2 * layer.kernel + 2) if gpu.is_emulated else layer


def run_once(gpu: Gpu, layer: Layer, precision: str) -> None:
    WinRS(layer, functools.partial(layer.maps, gpu), gpu, precision).call().cpu()


def measure(settings: Settings, layer: Layer, precisions: Sequence[str]) -> Record:
    gpu, new_maps = settings.gpu, functools.partial(layer.maps, settings.gpu)
    expected = Gradient(layer, new_maps, gpu, FLOAT64).call().cpu().numpy()
    torch.cuda.empty_cache()
    repeats = Repeats.of(gpu, layer.batch * (layer.channels * layer.side * layer.kernel) ** 2)
    # Engines share the maps of each type and layout, since the largest take gigabytes.
    maps = functools.cache(new_maps)

    def load(kind: Callable[..., Gradient], way: Mode | str) -> Engine:
        return kind(layer, maps, gpu, way).capturing(repeats)

    loaders = {name: functools.partial(load, Gradient, mode) for name, mode in MODES.items()}
    loaders |= {f"fewmul {own}": functools.partial(load, WinRS, own) for own in precisions}
    return as_record(compare(loaders, expected, settings.rounds))


def cases(settings: Settings) -> list[str]:
    return list(LAYERS)


def run(settings: Settings, names: Sequence[str]) -> Iterator[Record]:
    gpu = settings.gpu
    layers = {
        f"{name}, batch {batch}": layer_of(gpu, name, batch)
        for name in names
        for batch in settings.batches_or(BATCH)
    }
    warm_ups = {
        (case, precision): functools.partial(run_once, gpu, layer, precision)
        for case, layer in layers.items()
        for precision in gpu.precisions
    }
    faults = processes.try_all(warm_ups, settings.jobs, settings.short_patience)
    for case, layer in layers.items():
        sound = [own for own in gpu.precisions if (case, own) not in faults]
        work = functools.partial(measure, settings, layer, sound)
        left_out = {
            f"fewmul {own}": faults[case, own] for own in gpu.precisions if own not in sound
        }
        record = processes.record_of(work, settings.patience, left_out)
        yield {"case": case, "sizes": f"{layer.channels} at {layer.side}×{layer.side}"} | record


# For a profiler to start, with a device, a case, a batch and a precision.
if __name__ == "__main__":
    chosen = Gpu(sys.argv[1], description="", target="", precisions=())
    run_once(chosen, layer_of(chosen, sys.argv[2], int(sys.argv[3])), sys.argv[4])
