"""The passes of a convolution on PyTorch's tensors. `padding` has two entries for each axis."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]

from fewmul._native import Error
from fewmul._training import trainer

# Its OpenMP threads run our passes too. Threads of our own would find them spinning on every core.
_SUFFIX = "dylib" if sys.platform == "darwin" else "so"
_LIBRARY = str(Path(torch.__file__).parent / "lib" / f"libtorch_cpu.{_SUFFIX}")
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Mismatch(Error, RuntimeError):
    """Tensors that do not suit each other. Code that expects PyTorch's error catches it too."""


def is_channels_last(tensor: Tensor) -> bool:
    """Whether PyTorch would give a convolution of this tensor a channels-last result."""
    sizes, strides = tensor.shape, tensor.stride()
    if len(sizes) not in CHANNELS_LAST or strides[1] == 0:
        return False
    least = strides[1]
    for axis in (1, *range(len(sizes) - 1, 1, -1), 0):
        # Where nothing tells the layouts apart, PyTorch takes NCHW.
        if strides[axis] < least or (axis == 0 and least == strides[1]):
            return False
        least = strides[axis] * sizes[axis]
    return True


def _empty(like: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    layout = CHANNELS_LAST[len(shape)] if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout)


def _array(tensor: Tensor) -> NDArray[Any]:
    """A view of `tensor` through an alias, as `numpy()` would forbid resizing it for good."""
    alias = to_dlpack(tensor.detach().resolve_neg())
    return from_dlpack(alias).numpy()


def _run(
    name: str,
    operands: Sequence[Tensor],
    result: Tensor,
    stride: Sequence[int] = (),
    padding: Sequence[int] = (),
    dilation: Sequence[int] = (),
    groups: int = 1,
) -> Tensor:
    if any(tensor.dtype != torch.float32 for tensor in operands):
        types = " and ".join(str(tensor.dtype) for tensor in operands)
        raise Mismatch(f"the operands are {types}, but all must be torch.float32")
    ends = list(zip(padding[::2], padding[1::2], strict=True))
    arrays = [_array(tensor) for tensor in operands]
    passes = trainer("cpu", torch.get_num_threads(), "fp32", "auto", _LIBRARY)
    passes.run(name, (stride, ends, dilation, groups), arrays, _array(result))
    return result


def new_output(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Tensor:
    def size(axis: int) -> int:
        span = (weight.size(axis + 2) - 1) * dilation[axis] + 1
        padded = x.size(axis + 2) + padding[2 * axis] + padding[2 * axis + 1]
        return (padded - span) // stride[axis] + 1

    shape = [x.size(0), weight.size(0), *map(size, range(x.dim() - 2))]
    return _empty(x, shape, is_channels_last(x) or is_channels_last(weight))


def new_gradient(dy: Tensor, other: Tensor, like: Tensor, *_: object) -> Tensor:
    return _empty(dy, like.shape, is_channels_last(like))


def new_bias_gradient(dy: Tensor) -> Tensor:
    return dy.new_empty(dy.size(1))


def forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Tensor:
    y = new_output(x, weight, bias, stride, padding, dilation, groups)
    operands = [x, weight] if bias is None else [x, weight, bias]
    return _run("forward", operands, y, stride, padding, dilation, groups)


def backward_data(
    dy: Tensor,
    weight: Tensor,
    x: Tensor,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Tensor:
    dx = new_gradient(dy, weight, x)
    return _run("backward_data", [dy, weight], dx, stride, padding, dilation, groups)


def backward_filter(
    dy: Tensor,
    x: Tensor,
    weight: Tensor,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Tensor:
    dw = new_gradient(dy, x, weight)
    return _run("backward_filter", [x, dy], dw, stride, padding, dilation, groups)


def backward_bias(dy: Tensor) -> Tensor:
    return _run("backward_bias", [dy], new_bias_gradient(dy))


def new_transposed_output(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
    output_padding: list[int],
) -> Tensor:
    def size(axis: int) -> int:
        span = (weight.size(axis + 2) - 1) * dilation[axis] + 1
        whole = (x.size(axis + 2) - 1) * stride[axis] + span + output_padding[axis]
        return whole - padding[2 * axis] - padding[2 * axis + 1]

    shape = [x.size(0), weight.size(1) * groups, *map(size, range(x.dim() - 2))]
    return _empty(x, shape, is_channels_last(x) or is_channels_last(weight))


def transposed_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
    output_padding: list[int],
) -> Tensor:
    """A transposed layer is the input's gradient of the convolution with the same weights."""
    y = new_transposed_output(x, weight, bias, stride, padding, dilation, groups, output_padding)
    _run("backward_data", [x, weight], y, stride, padding, dilation, groups)
    return y if bias is None else y.add_(bias.detach().view(-1, *[1] * len(stride)))


def transposed_backward_data(
    dy: Tensor,
    weight: Tensor,
    x: Tensor,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Tensor:
    dx = new_gradient(dy, weight, x)
    return _run("forward", [dy, weight], dx, stride, padding, dilation, groups)
