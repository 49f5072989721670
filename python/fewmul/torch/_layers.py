"""Layers that take fewmul's passes where those are faster, and PyTorch's otherwise."""

import threading
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from fewmul.torch._choice import Attributes, convolve, is_exporting

NOT_RUN = "it has not run yet"


class Converted(nn.Module):
    """A module whose convolutions go to fewmul."""

    # Class attributes, because `convert` does not construct the modules anew.
    _fewmul_objection: str = NOT_RUN
    _fewmul_gpu: bool = False


_thread = threading.local()


def running_module() -> Converted | None:
    """This thread's innermost converted module. No outer one takes what it leaves to PyTorch."""
    return getattr(_thread, "module", None)


def run_as(module: Converted, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls `function` with `module` as the running one."""
    if torch.compiler.is_compiling():
        return function(*args, **kwargs)
    outer, _thread.module = running_module(), module
    try:
        return function(*args, **kwargs)
    finally:
        _thread.module = outer


def try_fewmul(
    module: Converted, x: Tensor, weight: Tensor, bias: Tensor | None, attributes: Attributes
) -> Tensor | None:
    """The result of one of the module's convolutions, unless PyTorch should compute it."""
    if is_exporting():
        return None
    outcome = convolve(x, weight, bias, attributes, module._fewmul_gpu)
    if not torch.compiler.is_compiling():
        module.__dict__["_fewmul_objection"] = outcome if isinstance(outcome, str) else ""
    return None if isinstance(outcome, str) else outcome


class _Conv(Converted, nn.modules.conv._ConvNd):
    """What the three layers share. Only the computation differs from PyTorch's."""

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        attributes = Attributes(
            self.stride, self.padding, self.dilation, self.groups, self.padding_mode
        )
        if (y := try_fewmul(self, input, weight, bias, attributes)) is not None:
            return y
        return cast(Tensor, run_as(self, super()._conv_forward, input, weight, bias))


class _ConvTranspose(Converted, nn.modules.conv._ConvTransposeNd):
    """The same for the transposed layers."""

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        find_padding: Callable[..., list[int]] = self._output_padding
        rank = len(self.kernel_size)
        extras = find_padding(
            input, output_size, self.stride, self.padding, self.kernel_size, rank, self.dilation
        )
        attributes = Attributes(
            self.stride, self.padding, self.dilation, self.groups, self.padding_mode, extras
        )
        # A parametrization runs each time that the weights are read, and may have a state.
        weight, bias = self.weight, self.bias
        if (y := try_fewmul(self, input, weight, bias, attributes)) is not None:
            return y
        run = getattr(nn.functional, f"conv_transpose{rank}d")
        window = self.stride, self.padding, extras, self.groups, self.dilation
        return cast(Tensor, run_as(self, run, input, weight, bias, *window))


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


class ConvTranspose1d(_ConvTranspose, nn.ConvTranspose1d):
    """`torch.nn.ConvTranspose1d`, with fewmul's passes."""

    __module__ = "fewmul.torch"


class ConvTranspose2d(_ConvTranspose, nn.ConvTranspose2d):
    """`torch.nn.ConvTranspose2d`, with fewmul's passes."""

    __module__ = "fewmul.torch"


class ConvTranspose3d(_ConvTranspose, nn.ConvTranspose3d):
    """`torch.nn.ConvTranspose3d`, with fewmul's passes."""

    __module__ = "fewmul.torch"
