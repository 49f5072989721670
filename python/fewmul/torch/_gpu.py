"""A convolution on a GPU, whose weights' gradient is fewmul's. The other passes are PyTorch's."""

import functools
from typing import Any

import torch
from torch import Tensor

from fewmul._native import Error, gpu_precisions
from fewmul._training import PassReport, trainer
from fewmul.torch._operators import needs_pytorch
from fewmul.torch._passes import CHANNELS_LAST, is_channels_last

PRECISIONS = {torch.float32: "fp32", torch.float16: "fp16"}


def place_of(tensor: Tensor) -> tuple[str, int]:
    """fewmul's name for a tensor's device, and PyTorch's current stream there."""
    kind = "rocm" if torch.version.hip else "cuda"
    return f"{kind}:{tensor.device.index}", torch.cuda.current_stream(tensor.device).cuda_stream


def has_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda


@functools.cache
def _has_tf32(device: str) -> bool:
    return "tf32" in gpu_precisions(device)


def _allows_tf32() -> bool:
    """PyTorch's setting for cuDNN's convolutions."""
    cudnn: Any = torch.backends.cudnn
    # The older flag sets the newer one too, but cannot be read once the two differ.
    if hasattr(cudnn, "conv"):
        return bool(cudnn.conv.fp32_precision == "tf32")
    return bool(cudnn.allow_tf32)


def precision_of(dy: Tensor, device: str) -> str:
    """What a gradient multiplies in now. Each precision has a trainer, and so plans, of its own."""
    is_tf32 = dy.dtype == torch.float32 and _allows_tf32() and _has_tf32(device)
    return "tf32" if is_tf32 else PRECISIONS[dy.dtype]


def _new_gradient(dy: Tensor, x: Tensor, weight: Tensor, *_: object) -> Tensor:
    layout = CHANNELS_LAST[weight.dim()] if is_channels_last(weight) else torch.contiguous_format
    return torch.empty(weight.shape, dtype=torch.float32, device=dy.device, memory_format=layout)


def launch(
    dy: Tensor,
    x: Tensor,
    dw: Tensor,
    attributes: tuple[list[int], list[int], list[int], int],
    place: tuple[str, int],
    precision: str,
) -> PassReport:
    """Starts to fill `dw`, which is dense and in fp32, on the device and the stream of `place`."""
    (stride, padding, dilation, groups), (device, stream) = attributes, place
    # PyTorch's allocator hands this out again only to work that follows on the same stream.
    workspace: list[Tensor] = []

    def allocate(size: int) -> int:
        workspace.append(torch.empty(size, dtype=torch.uint8, device=dy.device))
        return workspace[0].data_ptr()

    maps = [tensor.resolve_neg() for tensor in (x, dy)]
    report = trainer(device, 1, precision, "auto", None).launch_backward_filter(
        (stride, [(pad, pad) for pad in padding], dilation, groups),
        [(own.data_ptr(), own.dtype == torch.float16, own.shape, own.stride()) for own in maps],
        (dw.data_ptr(), is_channels_last(dw), dw.shape),
        stream,
        allocate,
    )
    return PassReport(*report)


@torch.library.custom_op("fewmul::conv_backward_filter_gpu", mutates_args=())
def backward_filter(
    dy: Tensor,
    x: Tensor,
    weight: Tensor,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Tensor:
    """The weights' gradient in fp32. It copies no feature map, and does not wait for the GPU."""
    if x.dtype not in PRECISIONS or dy.dtype not in PRECISIONS or x.device != dy.device:
        found = " and ".join(f"{own.dtype} on {own.device}" for own in (x, dy))
        raise Error(f"the maps must be float32 or float16 on one device, but are {found}")
    dw, place = _new_gradient(dy, x, weight), place_of(dy)
    launch(dy, x, dw, (stride, padding, dilation, groups), place, precision_of(dy, place[0]))
    return dw


backward_filter.register_fake(_new_gradient)


class GpuConv(torch.autograd.Function):
    """Takes the input, the weights, the bias, the stride, the padding, the dilation and the groups.

    Under autocast the weights stay in fp32 outside, so their gradient is never rounded to fp16.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, *attributes: Any) -> Any:
        ctx.save_for_backward(x, weight)
        ctx.attributes = stride, padding, dilation, groups = attributes
        bias = None if bias is None else bias.to(x.dtype)
        return torch.convolution(
            x, weight.to(x.dtype), bias, stride, padding, dilation, False, [0] * len(stride), groups
        )

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        (dy,), (x, weight), needs = gradients, ctx.saved_tensors, ctx.needs_input_grad
        stride, padding, dilation, groups = ctx.attributes
        is_ours = needs[1] and not needs_pytorch(dy)
        mask = [needs[0], needs[1] and not is_ours, needs[2]]
        window = stride, padding, dilation, False, [0] * len(stride), groups
        dx, dw, db = torch.ops.aten.convolution_backward(
            dy, x, weight.to(x.dtype), [weight.size(0)], *window, mask
        )
        if is_ours:
            dw = backward_filter(dy, x, weight, *ctx.attributes)
        return dx, dw, db if needs[2] else None, None, None, None, None
