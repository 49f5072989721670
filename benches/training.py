"""Time the filter's gradient and whole training steps, beside PyTorch in both memory formats."""

import copy
import statistics
import sys
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import timm
import torch
import torchvision
from arguments import check_names, new_parser
from method import interleave
from report import heading, table, write_json
from torch import Tensor, nn
from training_networks import UNet, Yolo

import fewmul
import fewmul.torch

# The batch, the channels in and out, the map's side and the filter's.
SHAPES = [
    (16, 64, 56, 3),
    (16, 128, 28, 3),
    (16, 256, 14, 3),
    (16, 512, 7, 3),
    (4, 64, 224, 3),
    (8, 256, 56, 3),
    (16, 64, 56, 5),
    (16, 128, 28, 7),
    (16, 64, 32, 9),
]
# Each with its batch, and the side of its pictures.
NETWORKS: dict[str, tuple[Callable[[], nn.Module], int, int]] = {
    "vgg16": (lambda: torchvision.models.vgg16().features, 4, 224),
    "resnet18": (torchvision.models.resnet18, 16, 224),
    "mobilenet_v2": (torchvision.models.mobilenet_v2, 16, 224),
    "unet": (UNet, 4, 256),
    "bit": (partial(timm.create_model, "resnetv2_50x1_bit"), 8, 224),
    "yolo11n": (Yolo, 4, 640),
}
FORMATS = {"plain": torch.contiguous_format, "channels-last": torch.channels_last}
ENGINES = ["fewmul", "torch"]
TOLERANCE = 2e-5

Runners = dict[str, Callable[[Any], object]]


def medians(runners: Runners, rounds: int, calls: int) -> dict[str, float]:
    times = interleave(runners, None, rounds, calls)
    return {name: statistics.median(values) for name, values in times.items()}


def distance(actual: Tensor, expected: Tensor) -> float:
    return float((actual.double() - expected).norm() / expected.double().norm())


def filter_runners(shape: tuple[int, int, int, int], threads: int) -> Runners:
    batch, channels, side, size = shape
    x, dy = torch.randn(2, batch, channels, side, side)
    weight = torch.empty(channels, channels, size, size)

    def peer(x: Tensor, dy: Tensor, weight: Tensor, _: object) -> Any:
        attributes = ([1, 1], [size // 2] * 2, [1, 1], False, [0, 0], 1, [False, True, False])
        return torch.ops.aten.convolution_backward(dy, x, weight, None, *attributes)[1]

    def own(x: Tensor, dy: Tensor, algorithm: str, _: object) -> Tensor:
        gradient = fewmul.conv_backward_filter(
            x.numpy(), dy.numpy(), size, padding=size // 2, threads=threads, algorithm=algorithm
        )
        return torch.from_numpy(gradient)

    last = [tensor.contiguous(memory_format=torch.channels_last) for tensor in (x, dy, weight)]
    runners: Runners = {
        "torch plain": partial(peer, x, dy, weight),
        "torch channels-last": partial(peer, *last),
        "1-D WinRS": partial(own, last[0], last[1], "winrs"),
        "fewmul plain": partial(own, x, dy, "auto"),
        "fewmul": partial(own, last[0], last[1], "auto"),
    }
    expected = peer(x.double(), dy.double(), weight.double(), None)
    for name in ("1-D WinRS", "fewmul plain", "fewmul"):
        if not (error := distance(torch.as_tensor(runners[name](None)), expected)) <= TOLERANCE:
            sys.exit(f"{name} is {error:.1e} from float64 on {shape}")
    return runners


def step_runners(name: str) -> Runners:
    build, batch, side = NETWORKS[name]
    original, pictures = build(), torch.randn(batch, 3, side, side)

    def step(model: nn.Module, optimiser: torch.optim.Optimizer, x: Tensor, _: object) -> None:
        optimiser.zero_grad()
        model(x).square().mean().backward()
        optimiser.step()

    runners: Runners = {}
    for engine in ENGINES:
        for label, layout in FORMATS.items():
            model = copy.deepcopy(original).to(memory_format=layout)  # type: ignore[call-overload, unused-ignore]
            if engine == "fewmul":
                fewmul.torch.convert(model)
            optimiser = torch.optim.SGD(model.parameters(), lr=1e-4)
            key = (
                "fewmul" if (engine, label) == ("fewmul", "channels-last") else f"{engine} {label}"
            )
            runners[key] = partial(
                step, model, optimiser, pictures.contiguous(memory_format=layout)
            )
    # Without PyTorch's library to look in, fewmul finds no OpenMP runtime.
    unshared = mock.patch("fewmul.torch._passes._LIBRARY", None)
    return runners | {"own threads": unshared(runners["fewmul"])}


def speedups(times: dict[str, float]) -> dict[str, float]:
    best = min(time for name, time in times.items() if name.startswith("torch"))
    return {name: best / time for name, time in times.items() if not name.startswith("torch")}


def as_markdown(results: dict[str, dict[str, float]]) -> str:
    first = next(iter(results.values()))
    header = ["case", *first, *(f"torch / {name}" for name in speedups(first))]
    rows = [
        [
            case,
            *(f"{t:.1f}" for t in times.values()),
            *(f"{r:.2f}" for r in speedups(times).values()),
        ]
        for case, times in results.items()
    ]
    columns = zip(*(speedups(times).values() for times in results.values()), strict=True)
    means = [f"{statistics.geometric_mean(column):.2f}" for column in columns]
    return table(header, [*rows, ["geometric mean", *[""] * len(first), *means]])


def main() -> None:
    parser, known = new_parser(__doc__, rounds=4), ["filter", *NETWORKS]
    parser.add_argument("cases", nargs="*", help=f"default: all of {', '.join(known)}")
    args = parser.parse_args()
    check_names(parser, "case", args.cases, known)
    cases = args.cases or known
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)

    filters = {
        "{}×{}×{}², filter {}".format(*shape): medians(
            filter_runners(shape, args.threads), args.rounds, args.calls
        )
        for shape in (SHAPES if "filter" in cases else [])
    }
    steps = {
        f"{name}, batch {NETWORKS[name][1]}": medians(step_runners(name), args.rounds, args.calls)
        for name in cases
        if name in NETWORKS
    }
    print(heading(ENGINES, args.threads, batch=None))
    for title, results in (("The filter's gradient", filters), ("A training step", steps)):
        if results:
            print(f"\n{title}, in median milliseconds:\n\n{as_markdown(results)}")
    write_json(args.json, ENGINES, args.threads, filters=filters, steps=steps)


if __name__ == "__main__":
    main()
