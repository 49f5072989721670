"""Decides whether fewmul or PyTorch runs one call of a convolution, and runs it if fewmul does."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fewmul.torch import _gpu
from fewmul.torch._operators import conv, conv_transpose
from fewmul.torch._passes import Mismatch

# Below this many multiply-adds, the call through Python eats up the gain.
_FEWEST_PRODUCTS = 10_000_000
# A depthwise layer waits on memory, so each of its products counts this many times.
_DEPTHWISE_WEIGHT = 5
# Our vectors run along the channels of one group.
_LANES = 16
# The input's gradient has a phase for each position modulo the stride.
_MOST_PHASES = 1 << 14


class Attributes(NamedTuple):
    """As the caller gave them. They are read on each call, since people set them later too."""

    stride: object
    padding: object
    dilation: object
    groups: object
    padding_mode: str = "zeros"
    output_padding: object = None
    """Only a transposed layer has this."""


class _Window(NamedTuple):
    stride: list[int]
    padding: list[int]
    """The zeros before and after each axis."""
    dilation: list[int]
    groups: int
    mode: str
    output_padding: list[int] | None


def is_exporting() -> bool:
    """An exported model should hold the standard operator."""
    is_tracing: bool = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call, unused-ignore]
    return is_tracing or torch.compiler.is_exporting()


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, attributes: Attributes, gpu: bool
) -> Tensor | str:
    """The result, or why PyTorch should compute it. `gpu` lets fewmul take part on a GPU."""
    on_gpu = gpu and attributes.output_padding is None and isinstance(x, Tensor) and _gpu.has_gpu(x)
    if objection := _unsupported(x, weight, bias, on_gpu):
        return objection
    window = _window(attributes, weight)
    if window is None:
        return "its stride, padding or dilation is unusual"
    if on_gpu:
        objection = _objection_on_gpu(x, weight, bias, window)
    else:
        _check(x, weight, bias, window)
        objection = _objection(x, weight, window)
    if objection:
        return objection
    batch = x if x.dim() == weight.dim() else x.unsqueeze(0)
    stride, padding, dilation, groups, _, output_padding = window
    if on_gpu:
        run: Callable[..., Tensor] = _gpu.GpuConv.apply
        y = run(batch.to(_computed_type(x)), weight, bias, stride, padding[::2], dilation, groups)
    elif output_padding is None:
        y = conv(batch, weight, bias, stride, padding, dilation, groups)
    else:
        y = conv_transpose(batch, weight, bias, stride, padding, dilation, groups, output_padding)
    return y if x.dim() == weight.dim() else y.squeeze(0)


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


def _window(attributes: Attributes, weight: Tensor) -> _Window | None:
    rank, padding, groups = weight.dim() - 2, attributes.padding, attributes.groups
    stride, dilation = _sizes(attributes.stride, rank, 1), _sizes(attributes.dilation, rank, 1)
    if stride is None or dilation is None or type(groups) is not int or groups < 1:
        return None
    output_padding = None
    if attributes.output_padding is not None:
        # With more, the result is not the input's gradient of any convolution.
        output_padding = _sizes(attributes.output_padding, rank, 0)
        if output_padding is None or isinstance(padding, str):
            return None
        if any(extra >= step for extra, step in zip(output_padding, stride, strict=True)):
            return None
    if padding == "same" and math.prod(stride) == 1:
        totals = [(weight.size(axis + 2) - 1) * step for axis, step in enumerate(dilation)]
    elif (pads := _sizes(0 if padding == "valid" else padding, rank, 0)) is not None:
        totals = [2 * pad for pad in pads]
    else:
        return None
    ends = [end for n in totals for end in (n // 2, n - n // 2)]
    return _Window(stride, ends, dilation, groups, attributes.padding_mode, output_padding)


def _check(x: Tensor, weight: Tensor, bias: Tensor | None, window: _Window) -> None:
    for name, other in (("input", x), ("bias", bias)):
        if other is not None and other.dtype != weight.dtype:
            raise Mismatch(f"the {name} is {other.dtype}, but the weights are {weight.dtype}")
    rank, groups, extras = weight.dim() - 2, window.groups, window.output_padding
    sides = [weight.size(1) * groups, weight.size(0)]
    channels, filters = sides if extras is None else reversed(sides)
    if x.dim() - rank not in (1, 2) or x.size(-rank - 1) != channels or weight.size(0) % groups:
        raise Mismatch(
            f"the input {list(x.shape)} does not suit the weights {list(weight.shape)}"
            f" with groups={groups}"
        )
    if bias is not None and bias.shape != (filters,):
        raise Mismatch(f"the bias {list(bias.shape)} does not suit {filters} filters")
    if extras is None and min(_rooms(x, weight, window)) <= 0:
        raise Mismatch(
            f"the input {list(x.shape)} is too small for the weights {list(weight.shape)}"
        )


def _rooms(x: Tensor, weight: Tensor, window: _Window) -> list[int]:
    """For each axis, a number that is positive if there is an output along it."""
    rank, extras = weight.dim() - 2, window.output_padding

    def room(axis: int) -> int:
        size, reach = x.size(axis - rank), (weight.size(axis + 2) - 1) * window.dilation[axis]
        padding = window.padding[2 * axis] + window.padding[2 * axis + 1]
        if extras is None:
            return size + padding - reach
        return (size - 1) * window.stride[axis] + reach + 1 + extras[axis] - padding

    return [room(axis) for axis in range(rank)]


def _objection(x: Tensor, weight: Tensor, window: _Window) -> str:
    """Why PyTorch should run this call, or nothing."""
    if weight.dtype != torch.float32:
        return f"it has {weight.dtype}"
    if window.mode != "zeros":
        return f"it pads by '{window.mode}'"
    # A transposed layer has the passes of the convolution with the same weights, in other roles.
    groups, step, is_transposed = (
        window.groups,
        math.prod(window.stride),
        window.output_padding is not None,
    )
    filters, channels = weight.size(0) // groups, weight.size(1)
    if step > _MOST_PHASES:
        return f"the product of its strides is over {_MOST_PHASES}"
    # An ordinary layer without an output has already failed `_check`.
    if is_transposed and min(_rooms(x, weight, window)) <= 0:
        return "its output is empty"
    is_depthwise = groups > 1 and filters == channels == 1
    if groups > 1 and (groups if is_depthwise else min(filters, channels)) < _LANES:
        return "its groups have too few channels to gain"
    if step > 1 and channels * groups < _LANES // 2:
        if is_transposed:
            return "it has a stride, and too few filters to gain"
        if x.requires_grad:
            return "it has a stride, and too few channels to gain on the input's gradient"
    products = x.numel() * math.prod(weight.shape[2:]) * (_DEPTHWISE_WEIGHT if is_depthwise else 1)
    products *= channels * step if is_transposed else filters
    return "it is too small to gain" if products < _FEWEST_PRODUCTS * step else ""


def _objection_on_gpu(x: Tensor, weight: Tensor, bias: Tensor | None, window: _Window) -> str:
    """Why PyTorch should compute the weights' gradient too, or nothing."""
    dtype = _computed_type(x)
    if dtype not in _gpu.PRECISIONS or weight.dtype not in _gpu.PRECISIONS:
        return f"it has {dtype if dtype not in _gpu.PRECISIONS else weight.dtype}"
    parameters = (weight,) if bias is None else (weight, bias)
    if x.numel() == 0 or any(_computed_type(own) != dtype for own in parameters):
        return "its input is empty or has another type"
    if window.mode != "zeros" or window.padding[::2] != window.padding[1::2]:
        return "its padding is uneven or not zeros"
    if window.groups > 1 and min(weight.size(0) // window.groups, weight.size(1)) < _LANES:
        return "its groups have too few channels to gain"
    is_trained = weight.requires_grad and torch.is_grad_enabled()
    return "" if is_trained else "its weights need no gradient"
