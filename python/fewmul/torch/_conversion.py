"""Converts a model's modules in place, and reports on them."""

from dataclasses import dataclass
from typing import Any, TypeVar, cast

from torch import nn
from torch.fx import GraphModule
from torch.jit import ScriptModule
from torch.nn.utils import parametrize

from fewmul._native import Error
from fewmul.torch import _layers
from fewmul.torch._interception import (
    Intercepting,
    calls_convolutions,
    intercepting,
    obstacle_to_intercepting,
)
from fewmul.torch._layers import NOT_RUN, Converted

Model = TypeVar("Model", bound=nn.Module)

_REPLACEMENTS: dict[type, type[nn.Module]] = {
    getattr(nn, name): getattr(_layers, name)
    for name in (f"{kind}{rank}d" for kind in ("Conv", "ConvTranspose") for rank in (1, 2, 3))
}


@dataclass(frozen=True)
class LayerReport:
    """Where one convolution ran last."""

    name: str
    engine: str | None
    """Either "fewmul" or "pytorch". It is None before the first call."""
    reason: str
    """Why it was not fewmul."""


def _converted_class(module: nn.Module) -> type[nn.Module]:
    kind = type(module)
    # A parametrization gives a module a class of its own, and later goes back to that class's base.
    original: type = kind.__bases__[0] if parametrize.is_parametrized(module) else kind
    # A lazy layer changes its class when it first runs. The others' code is generated for theirs.
    is_fixed = isinstance(module, nn.modules.lazy.LazyModuleMixin | ScriptModule | GraphModule)
    if is_fixed or original in _REPLACEMENTS.values() or issubclass(original, Intercepting):
        return kind
    if original in _REPLACEMENTS:
        converted = _REPLACEMENTS[original]
    elif calls_convolutions(module) and not obstacle_to_intercepting(original):
        converted = intercepting(cast(Any, original))
    else:
        return kind
    return converted if original is kind else type(kind.__name__, (converted,), dict(vars(kind)))


def convert(model: Model, gpu: bool = False) -> Model:
    """Turns the model's convolutions into fewmul's, in place, and returns it.

    Parameters, hooks and the keys of `state_dict` stay the same, and so does any optimiser.

    Args:
        model: Any module.
        gpu: Whether fewmul computes the weights' gradient of layers on a GPU too.
    """
    if not isinstance(model, nn.Module):
        raise Error(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    for module in model.modules():
        if (converted := _converted_class(module)) is not type(module):
            module.__class__ = converted
        elif (
            isinstance(module, nn.modules.lazy.LazyModuleMixin)
            and module.cls_to_become in _REPLACEMENTS
        ):
            module.cls_to_become = _REPLACEMENTS[module.cls_to_become]
            vars(module)["_fewmul_gpu"] = gpu
        if isinstance(module, Converted):
            module._fewmul_gpu = gpu
    return model


def report(model: nn.Module) -> list[LayerReport]:
    """Where each convolution of the model ran last outside `torch.compile`, and why."""

    def describe(name: str, module: nn.Module) -> LayerReport:
        if not isinstance(module, Converted):
            kind: type = type(module)
            reason = f"it is a {kind.__qualname__}, and not converted"
            obstacle = "" if kind in _REPLACEMENTS else obstacle_to_intercepting(kind)
            return LayerReport(name, "pytorch", f"{reason}: {obstacle}" if obstacle else reason)
        reason = module._fewmul_objection
        return LayerReport(
            name, None if reason == NOT_RUN else "pytorch" if reason else "fewmul", reason
        )

    # Another module's code may name a convolution that it never calls.
    return [
        describe(name, module)
        for name, module in model.named_modules()
        if isinstance(module, nn.modules.conv._ConvNd) or "_fewmul_objection" in vars(module)
    ]
