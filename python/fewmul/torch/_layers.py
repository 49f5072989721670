"""Layers that take fewmul's passes where those are faster, and PyTorch's otherwise."""

import math
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from fewmul._native import Error
from fewmul.torch._operators import conv

Model = TypeVar("Model", bound=nn.Module)

# Below this many multiply-adds, the call through Python would eat up what Winograd spares.
_FEWEST_PRODUCTS = 30_000_000
_NOT_RUN = "it has not run yet"


class LayerReport(NamedTuple):
    """Where one convolution ran last."""

    name: str
    engine: str | None
    """Either "fewmul" or "pytorch". It is None before the first call."""
    reason: str
    """Why it was not fewmul."""


class _Conv(nn.modules.conv._ConvNd):
    """What the three layers share. Only the computation differs from PyTorch's."""

    # A class attribute, because `convert` does not construct the layers anew.
    _fewmul_objection: str = _NOT_RUN

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # An exported model should hold the standard operator.
        is_tracing = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call, unused-ignore]
        if is_tracing or torch.compiler.is_exporting():
            return super()._conv_forward(input, weight, bias)
        objection = self._objection(input, weight, bias)
        if not torch.compiler.is_compiling():
            self.__dict__["_fewmul_objection"] = objection
        if objection:
            return super()._conv_forward(input, weight, bias)
        x = input if input.dim() == weight.dim() else input.unsqueeze(0)
        self._check(x, weight)
        y: Tensor = conv(
            x, weight, bias, list(self.stride), self._ends(), list(self.dilation), self.groups
        )
        return y if input.dim() == weight.dim() else y.squeeze(0)

    def _ends(self) -> list[int]:
        """The padding before and after each axis."""
        if not isinstance(self.padding, str):
            return [pad for pad in self.padding for _ in range(2)]
        backwards = self._reversed_padding_repeated_twice
        return [end for at in range(len(backwards) - 2, -1, -2) for end in backwards[at : at + 2]]

    def _check(self, x: Tensor, weight: Tensor) -> None:
        ends = self._ends()
        spans = [
            (size - 1) * step + 1
            for size, step in zip(weight.shape[2:], self.dilation, strict=True)
        ]
        if any(
            x.size(i + 2) + ends[2 * i] + ends[2 * i + 1] < span for i, span in enumerate(spans)
        ):
            raise Error(
                f"the input {list(x.shape)} is too small for the weights {list(weight.shape)}"
            )

    def _objection(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> str:
        """Why PyTorch should run this call, or nothing. Mistakes go there too, for its messages."""
        if not isinstance(x, Tensor) or x.is_nested:
            return "its input is no ordinary tensor"
        for tensor in (x, weight) if bias is None else (x, weight, bias):
            if tensor.device.type != "cpu":
                return f"it is on {tensor.device.type}"
            if tensor.dtype != torch.float32 or tensor.layout != torch.strided:
                return f"it has {tensor.dtype} in {tensor.layout}"
        rank = weight.dim() - 2
        if x.dim() - rank not in (1, 2) or x.size(-rank - 1) != weight.size(1) * self.groups:
            return "its input does not suit its weights"
        if torch.is_autocast_enabled("cpu"):
            return "autocast is on"
        if (
            torch._C._are_functorch_transforms_active()
            or torch.autograd.forward_ad._current_level >= 0
        ):
            return "a function transform or forward differentiation is on"
        if self.padding_mode != "zeros":
            return f"it pads by '{self.padding_mode}'"
        if self.groups > 1:
            return "Winograd spares too little with groups"
        if math.prod(weight.shape[2:]) == 1:
            return "Winograd spares nothing with a filter of one tap"
        if math.prod(self.stride) > 1:
            return "Winograd spares too little with a stride"
        if x.numel() * (weight.numel() // weight.size(1)) < _FEWEST_PRODUCTS:
            return "it is too small to gain"
        return ""


class Conv1d(_Conv, nn.Conv1d):
    """`torch.nn.Conv1d`, with fewmul's passes."""


class Conv2d(_Conv, nn.Conv2d):
    """`torch.nn.Conv2d`, with fewmul's passes."""


class Conv3d(_Conv, nn.Conv3d):
    """`torch.nn.Conv3d`, with fewmul's passes."""


_REPLACEMENTS: dict[type, type] = {nn.Conv1d: Conv1d, nn.Conv2d: Conv2d, nn.Conv3d: Conv3d}


def convert(model: Model, gpu: bool = False) -> Model:
    """Turns the model's convolutions into fewmul's, in place, and returns it.

    Parameters, hooks and the keys of `state_dict` stay the same, and so does any optimiser.

    Args:
        model: Any module. Subclasses of PyTorch's convolutions are left alone.
        gpu: Whether to take layers on a GPU too. There are no GPU kernels, so it must be False.
    """
    if not isinstance(model, nn.Module):
        raise Error(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    if gpu:
        raise Error("gpu=True needs GPU kernels, and this version has none")
    for module in model.modules():
        module.__class__ = _REPLACEMENTS.get(type(module), type(module))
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
