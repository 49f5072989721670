"""Reaches the convolutions that a module calls as functions, as BiT's and StyleGAN's layers do."""

import dis
import functools
import inspect
from abc import ABCMeta
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType, MethodType, ModuleType
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fewmul.torch._choice import Attributes, is_exporting
from fewmul.torch._layers import Converted, run_as, running_module, try_fewmul

Call = tuple[Tensor, Tensor, Tensor | None, Attributes]


def _read_conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: object = 1,
    padding: object = 0,
    dilation: object = 1,
    groups: object = 1,
) -> Call:
    return input, weight, bias, Attributes(stride, padding, dilation, groups)


def _read_conv_transpose(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: object = 1,
    padding: object = 0,
    output_padding: object = 0,
    groups: object = 1,
    dilation: object = 1,
) -> Call:
    return (
        input,
        weight,
        bias,
        Attributes(stride, padding, dilation, groups, "zeros", output_padding),
    )


# For each function, its spatial axes and what names its arguments.
_FUNCTIONS: dict[object, tuple[int, Callable[..., Call]]] = {
    getattr(torch, f"{name}{rank}d"): (rank, read)
    for name, read in (("conv", _read_conv), ("conv_transpose", _read_conv_transpose))
    for rank in (1, 2, 3)
}
# How many calls away from a module's methods a convolution is looked for.
_MOST_CALLS = 3
_WITHIN_HOOKS = "it runs in a checkpoint, or under saved-tensor hooks, that its module begins"


def _saving_hooks() -> object:
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


class _Convolutions(TorchFunctionMode):
    def __init__(self, module: Converted) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self.module, self.hooks = module, _saving_hooks()

    def __torch_function__(
        self,
        func: Any,
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func in _FUNCTIONS and running_module() is self.module:
            rank, read = _FUNCTIONS[func]
            call = read(*args, **kwargs)
            # A checkpoint that began within this call repeats its part outside it, on PyTorch, and
            # expects the same tensors to be saved.
            is_repeated = _saving_hooks() != self.hooks
            if is_repeated:
                vars(self.module)["_fewmul_objection"] = _WITHIN_HOOKS
            # PyTorch has the message for weights of another rank.
            is_ours = not is_repeated and isinstance(call[1], Tensor) and call[1].dim() == rank + 2
            if is_ours and (y := try_fewmul(self.module, *call)) is not None:
                return y
        return func(*args, **kwargs)


class Intercepting(Converted):
    """Goes before a module's own class, and takes the convolutions that its methods call."""

    _fewmul_original: type[nn.Module]

    def __init_subclass__(cls) -> None:
        """Keeps the original's own hook from registering the combined class in its place."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        # The combined class has no name that pickle could look up.
        _, _, *state = cast(tuple[Any, ...], super().__reduce_ex__(max(protocol, 2)))
        return new_module, (self._fewmul_original,), *state


def new_module(original: type) -> nn.Module:
    """Checkpoints of whole models hold this function's name."""
    combined = intercepting(original)
    return combined.__new__(combined)


@functools.cache
def intercepting(original: type[nn.Module]) -> type[nn.Module]:
    """The subclass of `original` that `convert` gives its instances."""

    def forward(self: Intercepting, *args: Any, **kwargs: Any) -> Any:
        run = super(Intercepting, self).forward
        if torch.compiler.is_compiling() or is_exporting():
            return run(*args, **kwargs)
        with _Convolutions(self):
            return run_as(self, run, *args, **kwargs)

    # Exporting reads the signature. That of a static or class method has no `self`.
    if inspect.isfunction(inspect.getattr_static(original, "forward")):
        functools.update_wrapper(forward, original.forward)
    names = {"__module__": original.__module__, "__qualname__": original.__qualname__}
    members = {"forward": forward, "_fewmul_original": original, **names}
    return type(original.__name__, (Intercepting, original), members)


def obstacle_to_intercepting(kind: type) -> str:
    """Why instances of the class have to keep it, or nothing."""
    if not hasattr(torch._C._autograd, "_top_saved_tensors_default_hooks"):
        return "this PyTorch is too old to tell when a checkpoint begins"
    if type(kind) not in (type, ABCMeta):
        return "its metaclass would notice a subclass"
    members = [_plain(own) for base in _own_bases(kind) for own in vars(base).values()]
    functions = [inspect.unwrap(own) for own in members if inspect.isfunction(own)]
    codes = [code for own in functions if inspect.isfunction(own) for code in _codes(own.__code__)]
    if any(map(_passes_own_class_to_super, codes)):
        return "`super(type(self), self)` would never end in a subclass"
    return ""


def _passes_own_class_to_super(code: CodeType) -> bool:
    """Whether `super` gets `type(self)`, `self.__class__` or a local variable."""
    if "super" not in code.co_names:
        return False
    steps = [step for step in dis.get_instructions(code) if step.opname != "PUSH_NULL"]
    return any(
        first.opname.startswith("LOAD_FAST")
        or first.argval == "type"
        or (second.opname, second.argval) == ("LOAD_ATTR", "__class__")
        for called, first, second in zip(steps, steps[1:], steps[2:], strict=False)
        if (called.opname, called.argval) == ("LOAD_GLOBAL", "super")
    )


def _own_bases(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if base is not nn.Module]


def calls_convolutions(module: nn.Module) -> bool:
    """Whether its own code names one of PyTorch's convolutions, or a function that does."""
    kind: type = type(module)
    return _class_calls_convolutions(kind) or _lead_to_convolutions(list(vars(module).values()))


@functools.cache
def _class_calls_convolutions(kind: type) -> bool:
    members = [member for base in _own_bases(kind) for member in vars(base).values()]
    return _lead_to_convolutions(members)


def _lead_to_convolutions(values: list[object]) -> bool:
    seen: set[object] = set()
    for _ in range(_MOST_CALLS + 2):
        values = [_plain(value) for value in values]
        if any(inspect.isbuiltin(value) and value in _FUNCTIONS for value in values):
            return True
        functions = {value for value in values if inspect.isfunction(value)} - seen
        seen |= functions
        values = [value for function in functions for value in _named_by(function)]
    return False


def _plain(value: object) -> object:
    """The function within a static method, a bound one or a partial call."""
    if isinstance(value, functools.partial):
        return value.func
    return value.__func__ if isinstance(value, staticmethod | classmethod | MethodType) else value


def _named_by(function: Any) -> Iterator[object]:
    """What a function may refer to: globals, members of modules, and what it has wrapped."""
    names = {name for code in _codes(function.__code__) for name in code.co_names}
    found = [value for name, value in function.__globals__.items() if name in names]
    for value in found:
        if isinstance(value, ModuleType):
            members = [vars(value)[name] for name in names if name in vars(value)]
            found += [own for own in members if not any(own is known for known in found)]
    yield from found
    yield getattr(function, "__wrapped__", None)


def _codes(code: CodeType) -> Iterator[CodeType]:
    """A function's code, and that of the functions and comprehensions within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)
