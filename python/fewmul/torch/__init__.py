"""Faster convolutions for training with PyTorch on the CPU.

model = fewmul.torch.convert(model)
"""

from fewmul.torch._layers import Conv1d, Conv2d, Conv3d, LayerReport, convert, report

__all__ = ["Conv1d", "Conv2d", "Conv3d", "LayerReport", "convert", "report"]
