"""Layers that take fewmul's passes where those are faster, and PyTorch's otherwise."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from fewmul._native import Error
from fewmul.torch import _gpu
from fewmul.torch._operators import conv
from fewmul.torch._passes import Mismatch

Model = TypeVar("Model", bound=nn.Module)

# Below this many multiply-adds, the call through Python eats up the gain.
_FEWEST_PRODUCTS = 10_000_000
# A depthwise layer waits on memory, so each of its products counts this many times.
_DEPTHWISE_WEIGHT = 5
# Our vectors run along the channels of one group.
_LANES = 16
# The input's gradient has a phase for each position modulo the stride.
_MOST_PHASES = 1 << 14
_NOT_RUN = "it has not run yet"


@dataclass(frozen=True)
class LayerReport:
    """Where one convolution ran last."""

    name: str
    engine: str | None
    """Either "fewmul" or "pytorch". It is None before the first call."""
    reason: str
    """Why it was not fewmul."""


def _unsupported(x: Tensor, weight: Tensor, bias: Tensor | None, on_gpu: bool) -> str:
    """Why no layer of ours could run this call, or nothing."""
    for tensor in (x, weight) if bias is None else (x, weight, bias):
        if not isinstance(tensor, Tensor):
            return "it is being traced symbolically"
        if tensor.is_nested or tensor.layout != torch.strided:
            return "it has a tensor that is not dense"
        if not (_gpu.has_gpu(tensor) if on_gpu else tensor.is_cpu):
            return f"it is on {tensor.device.type}"
    if not on_gpu and torch.is_autocast_enabled("cpu"):
        return "autocast is on"
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return "a function transform or forward differentiation is on"
    return ""


def _computed_type(x: Tensor) -> torch.dtype:
    is_eligible = x.is_floating_point() and x.dtype != torch.float64
    is_cast = torch.is_autocast_enabled(x.device.type) and is_eligible
    return torch.get_autocast_dtype(x.device.type) if is_cast else x.dtype


def _sizes(value: object, rank: int, least: int) -> list[int] | None:
    """An attribute with an entry for each axis, unless it is one that PyTorch will refuse."""
    sizes: list[Any] = list(value) if isinstance(value, (tuple, list)) else [value]
    sizes *= rank if len(sizes) == 1 else 1
    is_valid = len(sizes) == rank and all(type(size) is int and size >= least for size in sizes)
    return sizes if is_valid else None


class _Window(NamedTuple):
    stride: list[int]
    padding: list[int]
    """The zeros before and after each axis."""
    dilation: list[int]


class _Conv(nn.modules.conv._ConvNd):
    """What the three layers share. Only the computation differs from PyTorch's."""

    # A class attribute, because `convert` does not construct the layers anew.
    _fewmul_objection: str = _NOT_RUN
    _fewmul_gpu: bool = False

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # An exported model should hold the standard operator.
        is_tracing = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call, unused-ignore]
        if is_tracing or torch.compiler.is_exporting():
            return super()._conv_forward(input, weight, bias)
        on_gpu = self._fewmul_gpu and isinstance(input, Tensor) and _gpu.has_gpu(input)
        objection = _unsupported(input, weight, bias, on_gpu)
        window = None if objection else self._window(weight)
        if window is None:
            objection = objection or "its stride, padding or dilation is unusual"
        elif on_gpu:
            objection = self._objection_on_gpu(input, weight, bias, window)
        else:
            self._check(input, weight, bias, window)
            objection = self._objection(input, weight, math.prod(window.stride))
        if not torch.compiler.is_compiling():
            self.__dict__["_fewmul_objection"] = objection
        if objection or window is None:
            return super()._conv_forward(input, weight, bias)
        x = input if input.dim() == weight.dim() else input.unsqueeze(0)
        if on_gpu:
            attributes = window.stride, window.padding[::2], window.dilation, self.groups
            run: Callable[..., Tensor] = _gpu.GpuConv.apply
            y = run(x.to(_computed_type(x)), weight, bias, *attributes)
        else:
            y = conv(x, weight, bias, window.stride, window.padding, window.dilation, self.groups)
        return y if input.dim() == weight.dim() else y.squeeze(0)

    def _objection_on_gpu(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, window: _Window
    ) -> str:
        """Why PyTorch should compute the weights' gradient too, or nothing."""
        dtype = _computed_type(x)
        if dtype not in _gpu.PRECISIONS or weight.dtype not in _gpu.PRECISIONS:
            return f"it has {dtype if dtype not in _gpu.PRECISIONS else weight.dtype}"
        parameters = (weight,) if bias is None else (weight, bias)
        if x.numel() == 0 or any(_computed_type(own) != dtype for own in parameters):
            return "its input is empty or has another type"
        if self.padding_mode != "zeros" or window.padding[::2] != window.padding[1::2]:
            return "its padding is uneven or not zeros"
        if self.groups > 1 and min(weight.size(0) // self.groups, weight.size(1)) < _LANES:
            return "its groups have too few channels to gain"
        is_trained = weight.requires_grad and torch.is_grad_enabled()
        return "" if is_trained else "its weights need no gradient"

    def _window(self, weight: Tensor) -> _Window | None:
        """Read on each call, since people set these attributes on a finished model."""
        rank = weight.dim() - 2
        stride, dilation = _sizes(self.stride, rank, 1), _sizes(self.dilation, rank, 1)
        if stride is None or dilation is None:
            return None
        if self.padding == "same" and math.prod(stride) == 1:
            totals = [(weight.size(axis + 2) - 1) * step for axis, step in enumerate(dilation)]
        elif (pads := _sizes(0 if self.padding == "valid" else self.padding, rank, 0)) is not None:
            totals = [2 * pad for pad in pads]
        else:
            return None
        return _Window(stride, [end for n in totals for end in (n // 2, n - n // 2)], dilation)

    def _check(self, x: Tensor, weight: Tensor, bias: Tensor | None, window: _Window) -> None:
        for name, other in (("input", x), ("bias", bias)):
            if other is not None and other.dtype != weight.dtype:
                raise Mismatch(f"the {name} is {other.dtype}, but the weights are {weight.dtype}")
        rank, ends = weight.dim() - 2, window.padding
        if x.dim() - rank not in (1, 2) or x.size(-rank - 1) != weight.size(1) * self.groups:
            raise Mismatch(
                f"the input {list(x.shape)} does not suit the weights {list(weight.shape)}"
                f" with groups={self.groups}"
            )
        for axis, step in enumerate(window.dilation):
            padded = x.size(axis - rank) + ends[2 * axis] + ends[2 * axis + 1]
            if padded <= (weight.size(axis + 2) - 1) * step:
                raise Mismatch(
                    f"the input {list(x.shape)} is too small for the weights {list(weight.shape)}"
                )

    def _objection(self, x: Tensor, weight: Tensor, step: int) -> str:
        """Why PyTorch should run this layer, or nothing."""
        if weight.dtype != torch.float32:
            return f"it has {weight.dtype}"
        if self.padding_mode != "zeros":
            return f"it pads by '{self.padding_mode}'"
        filters, channels = weight.size(0) // self.groups, weight.size(1)
        taps = math.prod(weight.shape[2:])
        if step > _MOST_PHASES:
            return f"the product of its strides is over {_MOST_PHASES}"
        is_depthwise = self.groups > 1 and filters == channels == 1
        if self.groups > 1 and (self.groups if is_depthwise else min(filters, channels)) < _LANES:
            return "its groups have too few channels to gain"
        if x.requires_grad and step > 1 and channels * self.groups < _LANES // 2:
            return "it has a stride, and too few channels to gain on the input's gradient"
        products = x.numel() * filters * taps * (_DEPTHWISE_WEIGHT if is_depthwise else 1)
        return "it is too small to gain" if products < _FEWEST_PRODUCTS * step else ""


class Conv1d(_Conv, nn.Conv1d):
    """`torch.nn.Conv1d`, with fewmul's passes."""

    # The checkpoints of whole models hold this name.
    __module__ = "fewmul.torch"


class Conv2d(_Conv, nn.Conv2d):
    """`torch.nn.Conv2d`, with fewmul's passes."""

    __module__ = "fewmul.torch"


class Conv3d(_Conv, nn.Conv3d):
    """`torch.nn.Conv3d`, with fewmul's passes."""

    __module__ = "fewmul.torch"


_REPLACEMENTS: dict[type, type] = {nn.Conv1d: Conv1d, nn.Conv2d: Conv2d, nn.Conv3d: Conv3d}


def convert(model: Model, gpu: bool = False) -> Model:
    """Turns the model's convolutions into fewmul's, in place, and returns it.

    Parameters, hooks and the keys of `state_dict` stay the same, and so does any optimiser.

    Args:
        model: Any module. Subclasses of PyTorch's convolutions are left alone.
        gpu: Whether fewmul computes the weights' gradient of layers on a GPU too.
    """
    if not isinstance(model, nn.Module):
        raise Error(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    for module in model.modules():
        module.__class__ = _REPLACEMENTS.get(type(module), type(module))
        if isinstance(module, _Conv):
            module._fewmul_gpu = gpu
    return model


def report(model: nn.Module) -> list[LayerReport]:
    """Where each convolution of the model ran last outside `torch.compile`, and why."""

    def describe(name: str, module: nn.Module) -> LayerReport:
        if not isinstance(module, _Conv):
            return LayerReport(
                name, "pytorch", f"it is a {type(module).__qualname__}, and not converted"
            )
        reason = module._fewmul_objection
        return LayerReport(
            name, None if reason == _NOT_RUN else "pytorch" if reason else "fewmul", reason
        )

    return [
        describe(*named)
        for named in model.named_modules()
        if isinstance(named[1], nn.modules.conv._ConvNd)
    ]
