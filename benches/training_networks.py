"""The networks of the training benchmark that torchvision and timm lack."""

import os
from typing import Any

import torch
from torch import Tensor, nn


def double_conv(channels: int, filters: int) -> nn.Module:
    layers = [
        (
            nn.Conv2d(width, filters, 3, padding=1, bias=False),
            nn.BatchNorm2d(filters),
            nn.ReLU(True),
        )
        for width in (channels, filters)
    ]
    return nn.Sequential(*layers[0], *layers[1])


class UNet(nn.Module):
    """Four levels from 32 channels up, with batch norms and transposed layers."""

    WIDTHS = (32, 64, 128, 256)

    def __init__(self) -> None:
        super().__init__()
        inputs = (3, *self.WIDTHS[:-1])
        self.down = nn.ModuleList(map(double_conv, inputs, self.WIDTHS))
        self.bottom = double_conv(self.WIDTHS[-1], 2 * self.WIDTHS[-1])
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in reversed(self.WIDTHS))
        self.merge = nn.ModuleList(double_conv(2 * n, n) for n in reversed(self.WIDTHS))
        self.head = nn.Conv2d(self.WIDTHS[0], 2, 1)

    def forward(self, x: Tensor) -> Any:
        skips = []
        for block in self.down:
            skips.append(block(x))
            x = nn.functional.max_pool2d(skips[-1], 2)
        x = self.bottom(x)
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([skips.pop(), up(x)], 1))
        return self.head(x)


class Yolo(nn.Module):
    """Ultralytics' YOLO11n, with the raw outputs of its head as one tensor."""

    def __init__(self) -> None:
        super().__init__()
        # Otherwise it looks for the network when it is imported.
        os.environ["YOLO_OFFLINE"] = "true"
        from ultralytics.nn.tasks import DetectionModel

        self.detector = DetectionModel("yolo11n.yaml", verbose=False)

    def forward(self, x: Tensor) -> Tensor:
        found = self.detector(x)
        return torch.cat([found["boxes"], found["scores"]], 1)
