"""The passes as PyTorch operators, which autograd and `torch.compile` can work with."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fewmul.torch import _passes

Pass = Callable[..., Tensor]

_PLAIN = (Tensor, torch.nn.Parameter)


def _is_unobserved(arguments: tuple[object, ...]) -> bool:
    """Whether nothing would notice the dispatcher's absence. It costs as much as a small layer."""
    return (
        not torch.compiler.is_compiling()
        and all(type(value) in _PLAIN for value in arguments if isinstance(value, Tensor))
        and torch._C._len_torch_dispatch_stack() == 0
    )


def _register(name: str, run: Pass, new_result: Pass) -> Any:
    operator = torch.library.custom_op(f"fewmul::{name}", run, mutates_args=(), device_types="cpu")
    operator.register_fake(new_result)
    return operator


def _gradient_pass(run: Pass, new_result: Pass) -> Pass:
    operator = _register(f"conv_{run.__name__}", run, new_result)
    return lambda *arguments: (run if _is_unobserved(arguments) else operator)(*arguments)


_backward_data = _gradient_pass(_passes.backward_data, _passes.new_gradient)
_transposed_backward_data = _gradient_pass(_passes.transposed_backward_data, _passes.new_gradient)
_backward_filter = _gradient_pass(_passes.backward_filter, _passes.new_gradient)
_backward_bias = _gradient_pass(_passes.backward_bias, _passes.new_bias_gradient)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor | None) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.attributes = inputs[3:7]
    ctx.output_padding = inputs[7] if len(inputs) > 7 else None


def needs_pytorch(dy: Tensor) -> bool:
    """Whether the gradients are differentiated in turn, or `dy` is a batch or a bare zero."""
    return torch.is_grad_enabled() or (
        not torch.compiler.is_compiling()
        and (
            torch._C._are_functorch_transforms_active()
            or torch._C._functorch.is_legacy_batchedtensor(dy)
            or dy._is_zerotensor()
        )
    )


def _pytorch_backward(context: Any, dy: Tensor, x: Tensor, weight: Tensor) -> list[Tensor | None]:
    stride, padding, dilation, groups = context.attributes
    rank, mask = len(stride), [*context.needs_input_grad[:2], False]
    if context.output_padding is not None:
        window = stride, padding[::2], dilation, True, context.output_padding, groups
        return [*torch.ops.aten.convolution_backward(dy, x, weight, None, *window, mask)[:2]]
    ends = [end for axis in reversed(range(rank)) for end in padding[2 * axis : 2 * axis + 2]]
    padded, zeros = torch.nn.functional.pad(x, ends), [0] * rank
    dx, dw, _ = torch.ops.aten.convolution_backward(
        dy, padded, weight, None, stride, zeros, dilation, False, zeros, groups, mask
    )
    return [None if dx is None else torch.nn.functional.pad(dx, [-end for end in ends]), dw]


def _backward(context: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight), needs = context.saved_tensors, context.needs_input_grad
    if on_pytorch := needs_pytorch(dy):
        dx, dw = _pytorch_backward(context, dy, x, weight)
    else:
        # Each of the two passes would otherwise make this copy for itself.
        if needs[0] and needs[1] and dy.dim() in _passes.CHANNELS_LAST:
            dy = dy.contiguous(memory_format=_passes.CHANNELS_LAST[dy.dim()])
        is_transposed = context.output_padding is not None
        to_input = _transposed_backward_data if is_transposed else _backward_data
        maps = (x, dy) if is_transposed else (dy, x)
        dx = to_input(dy, weight, x, *context.attributes) if needs[0] else None
        dw = _backward_filter(*maps, weight, *context.attributes) if needs[1] else None
    db = None
    if len(needs) > 2 and needs[2]:
        db = dy.sum([0, *range(2, dy.dim())]) if on_pytorch else _backward_bias(dy)
    return dx, dw, db, *[None] * (4 if context.output_padding is None else 5)


_conv = _register("conv", _passes.forward, _passes.new_output)
_conv.register_autograd(_backward, setup_context=_save)
_conv_transpose = _register(
    "conv_transpose", _passes.transposed_forward, _passes.new_transposed_output
)
_conv_transpose.register_autograd(_backward, setup_context=_save)


class _FewmulConv(torch.autograd.Function):
    """What those two operators do, without the cost of PyTorch's dispatcher."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        _save(ctx, arguments, None)
        run: Pass = _passes.forward if ctx.output_padding is None else _passes.transposed_forward
        return run(*arguments)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        return _backward(ctx, *gradients)


def conv(*arguments: object) -> Tensor:
    """`_passes.forward`, with its gradients."""
    run: Pass = _FewmulConv.apply if _is_unobserved(arguments) else _conv
    return run(*arguments)


def conv_transpose(*arguments: object) -> Tensor:
    """`_passes.transposed_forward`, with its gradients."""
    run: Pass = _FewmulConv.apply if _is_unobserved(arguments) else _conv_transpose
    return run(*arguments)
