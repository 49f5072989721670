"""Faster convolutions for training with PyTorch on the CPU.

model = fewmul.torch.convert(model)
"""

from fewmul.torch._conversion import LayerReport, convert, report
from fewmul.torch._layers import (
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
)

__all__ = [
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "LayerReport",
    "convert",
    "report",
]
