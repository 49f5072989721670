"""The gradient of a convolution's filter, on NumPy's arrays."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fewmul import _native
from fewmul._native import Error

Sizes = int | Sequence[int]

# More than the library's own limits, which it reports, and less than overflows its arguments.
_LARGEST = 2**32


@dataclass(frozen=True)
class PassReport:
    """What a pass did, and the memory that it took."""

    algorithm: str
    tasks: int
    workspace_bytes: int
    """Scratch memory and partial sums. It does not grow with the batch or the feature map."""
    copy_bytes: int
    """Bounded copies of feature maps that were not channels-last, or else the copies on a GPU."""


@functools.lru_cache(maxsize=32)
def trainer(
    device: str, threads: int, precision: str, algorithm: str, library: str | None
) -> _native.Trainer:
    """A trainer with these settings. It is cached for its threads, plans and working memory."""
    return _native.Trainer(device, threads, precision, algorithm, library)


def conv_backward_filter(
    x: ArrayLike,
    dy: ArrayLike,
    kernel_shape: Sizes,
    stride: Sizes = 1,
    padding: Sizes | Sequence[Sequence[int]] = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    device: str = "cpu",
    threads: int | None = None,
    precision: str | None = None,
    algorithm: str = "auto",
    on_report: Callable[[PassReport], object] | None = None,
) -> NDArray[np.float32]:
    """The gradient of a convolution's weights, as `[K, C / groups, *kernel_shape]`.

    Args:
        x: The input, `[N, C, ...]` with one to three spatial axes, in float32 with any strides.
        dy: The gradient of the output, `[N, K, ...]`. Both are read in place if their channels are
            innermost in memory, and otherwise copied a slice at a time.
        kernel_shape: The filter's size. This and the next three are a number, or one for each axis.
        stride: The distance between windows.
        padding: The zeros at each end of an axis. An axis may also have a pair, before and after.
        dilation: The distance between taps.
        groups: How many independent parts the channels form.
        device: "cpu", "cuda[:N]", "rocm[:N]" or "gpu-emulator".
        threads: The number of threads. The default, or 0, is one for each core.
        precision: "fp32", or on a GPU "tf32" or "fp16", which round the transformed operands.
        algorithm: "auto", "winrs" to transform only along the rows, or "direct".
        on_report: A function that is told the algorithm and the workspace.
    """
    x, dy = _floats("x", x), _floats("dy", dy)
    if x.dtype != np.float32 or dy.dtype != np.float32:
        raise Error(f"x is {x.dtype} and dy is {dy.dtype}, but both must be float32")
    if x.ndim != dy.ndim or not 3 <= x.ndim <= 5:
        raise Error(f"x {list(x.shape)} and dy {list(dy.shape)} must both have 3, 4 or 5 axes")
    rank, groups = x.ndim - 2, _number("groups", groups)
    if groups == 0 or x.shape[1] % groups or dy.shape[1] % groups:
        raise Error(f"x {list(x.shape)} and dy {list(dy.shape)} do not form {groups} groups")
    pairs = [_sizes("padding", ends, 2) for ends in _each("padding", padding, rank)]
    attributes = (
        _sizes("stride", stride, rank),
        [(before, after) for before, after in pairs],
        _sizes("dilation", dilation, rank),
        groups,
    )
    shape = [dy.shape[1], x.shape[1] // groups, *_sizes("kernel_shape", kernel_shape, rank)]
    names = {"device": device, "precision": precision or "fp32", "algorithm": algorithm}
    for name, value in names.items():
        if not isinstance(value, str):
            raise Error(f"{name} must be a string, not {type(value).__name__}")
    count = 0 if threads is None else _number("threads", threads)
    passes = trainer(device, count, names["precision"], algorithm, None)
    try:
        gradient = np.empty(shape, np.float32)
    except (MemoryError, ValueError) as cause:
        raise Error(f"cannot allocate weights of {shape}: {cause}") from cause
    report = PassReport(*passes.run("backward_filter", attributes, [x, dy], gradient))
    if on_report is not None:
        on_report(report)
    return gradient


def _floats(name: str, value: ArrayLike) -> NDArray[Any]:
    try:
        array = np.asarray(value)
    except Exception as cause:  # A foreign array may raise anything.
        raise Error(f"{name} is no array: {cause}") from cause
    if array.dtype.isnative and array.flags.aligned:
        return array
    return np.require(array, array.dtype.newbyteorder("="), ["ALIGNED"])


def _number(name: str, value: object) -> int:
    if not isinstance(value, (int, Integral)) or not 0 <= int(value) < _LARGEST:
        raise Error(f"{name} must be a whole number from 0 to {_LARGEST - 1}, not {value!r}")
    return int(value)


def _each(name: str, value: Any, count: int) -> list[Any]:
    is_one = isinstance(value, int) or not isinstance(value, (Sequence, np.ndarray))
    values = [value] * count if is_one or getattr(value, "ndim", 1) == 0 else list(value)
    if len(values) != count:
        raise Error(f"{name} must be one number or {count}, not {value!r}")
    return values


def _sizes(name: str, value: object, count: int) -> list[int]:
    return [_number(name, size) for size in _each(name, value, count)]
