"""Define the benchmark's networks and export them to ONNX. Existing files are kept."""

import argparse
import math
import os
import warnings
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
import torchvision
from cases import INPUT_NAME, PRETRAINED, SHAPES, Array, model_path, sample_input
from torch import nn


def conv_stack(widths: Sequence[int], dilation: int = 1) -> nn.Sequential:
    """3x3 layers that keep the map's size, each followed by ReLU."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=dilation, dilation=dilation), nn.ReLU()]
    return nn.Sequential(*layers)


def csrnet() -> nn.Module:
    """Crowd counting: VGG-16's first ten layers, then six dilated ones at 1/8 resolution."""
    return nn.Sequential(
        conv_stack([3, 64, 64]),
        nn.MaxPool2d(2),
        conv_stack([64, 128, 128]),
        nn.MaxPool2d(2),
        conv_stack([128, 256, 256, 256]),
        nn.MaxPool2d(2),
        conv_stack([256, 512, 512, 512]),
        conv_stack([512, 512, 512, 512, 256, 128, 64], dilation=2),
        nn.Conv2d(64, 1, 1),
    )


def decoder_block(inputs: int, outputs: int) -> nn.Module:
    """Doubles the map's size, at a quarter of the input's channels."""
    narrow = inputs // 4
    convs = (
        nn.Conv2d(inputs, narrow, 1),
        nn.ConvTranspose2d(narrow, narrow, 3, stride=2, padding=1, output_padding=1),
        nn.Conv2d(narrow, outputs, 1),
    )
    return nn.Sequential(
        *(nn.Sequential(conv, nn.BatchNorm2d(conv.out_channels), nn.ReLU()) for conv in convs)
    )


class DLinkNet34(nn.Module):
    """Road extraction: a ResNet-34 encoder, a dilated centre and a decoder with skips."""

    def __init__(self) -> None:
        super().__init__()
        resnet = torchvision.models.resnet34()
        self.stem = nn.Sequential(resnet.conv1, resnet.bn1, resnet.relu, resnet.maxpool)
        self.encoders = nn.ModuleList([resnet.layer1, resnet.layer2, resnet.layer3, resnet.layer4])
        self.centre = nn.ModuleList(conv_stack([512, 512], rate) for rate in (1, 2, 4, 8))
        self.decoders = nn.ModuleList(decoder_block(n, n // 2) for n in (512, 256, 128))
        self.head = nn.Sequential(
            decoder_block(64, 64),
            nn.ConvTranspose2d(64, 32, 4, stride=2, padding=1),
            nn.ReLU(),
            conv_stack([32, 32]),
            nn.Conv2d(32, 1, 3, padding=1),
            nn.Sigmoid(),
        )

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        features = self.stem(image)
        skips = []
        for encoder in self.encoders:
            features = encoder(features)
            skips.append(features)
        total = skips.pop()
        for layer in self.centre:
            features = layer(features)
            total = total + features
        for decoder in self.decoders:
            total = decoder(total) + skips.pop()
        return self.head(total)


def convnext_tiny() -> nn.Module:
    """By default its layer scales start near zero, which would hide its blocks."""
    model: nn.Module = torchvision.models.convnext_tiny(layer_scale=0.3)
    return model


class YoloBody(nn.Module):
    """Ultralytics' YOLOv8n with all its layers, but without the decoding of boxes."""

    def __init__(self) -> None:
        super().__init__()
        # Otherwise it looks for the network when it is imported.
        os.environ["YOLO_OFFLINE"] = "true"
        from ultralytics.nn.tasks import DetectionModel

        self.detector = DetectionModel("yolov8n.yaml", verbose=False)
        self.head = self.detector.model[-1]
        identity = nn.Identity()
        # The detector finds each layer's operands and its result by these.
        identity.f, identity.i = self.head.f, self.head.i
        self.detector.model[-1] = identity

    def forward(self, image: torch.Tensor) -> tuple[torch.Tensor, ...]:
        scales = zip(self.detector(image), self.head.cv2, self.head.cv3, strict=True)
        return tuple(branch(maps) for maps, *branches in scales for branch in branches)


SEEDED: dict[str, Callable[[], nn.Module]] = {
    "vgg16": torchvision.models.vgg16,
    "googlenet": lambda: torchvision.models.googlenet(aux_logits=False, init_weights=False),
    "mobilenet_v2": torchvision.models.mobilenet_v2,
    "mobilenet_v3": torchvision.models.mobilenet_v3_large,
    "efficientnet_b0": torchvision.models.efficientnet_b0,
    "convnext_tiny": convnext_tiny,
    "resnext50": torchvision.models.resnext50_32x4d,
    "csrnet": csrnet,
    "dlinknet34": DLinkNet34,
    "yolov8n_body": YoloBody,
    "dilated_layer": lambda: nn.Conv2d(512, 512, 3, padding=2, dilation=2),
}


def fan_in(layer: nn.Module) -> float:
    """How many products meet in one output, on average."""
    if isinstance(layer, nn.ConvTranspose2d):
        return float(layer.weight[:, 0].numel() / math.prod(layer.stride))
    return float(layer.weight[0].numel())


def initialise(model: nn.Module) -> None:
    """He weights keep the signal alive; uneven scales and biases expose a wrong fusion."""
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.Linear):
            nn.init.normal_(layer.weight, std=math.sqrt(2 / fan_in(layer)))
            if layer.bias is not None:
                nn.init.normal_(layer.bias, std=0.05)
        elif isinstance(layer, nn.BatchNorm2d):
            nn.init.uniform_(layer.weight, 0.4, 1.0)
            nn.init.normal_(layer.bias, mean=0.2, std=0.2)


def calibration_photographs(case: str) -> Array:
    return np.concatenate([sample_input(case, i) for i in range(4)])


def calibrate(model: nn.Module, pictures: Array) -> None:
    """Give every batch norm the statistics of a forward pass over these pictures."""
    norms = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
    if not norms:
        return
    for norm in norms:
        norm.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.from_numpy(pictures))


def build(case: str) -> nn.Module:
    if case in PRETRAINED:
        import timm  # The tests build seeded networks without it.

        return timm.create_model(f"hf-hub:timm/{case}.a1_in1k", pretrained=True).eval()
    model = SEEDED[case]()
    torch.manual_seed(0)
    initialise(model)
    calibrate(model, calibration_photographs(case))
    return model.eval()


def export(case: str, torchscript: bool) -> None:
    path = model_path(case, torchscript)
    path.parent.mkdir(parents=True, exist_ok=True)
    # Renamed once whole, so that an interrupted export is never taken for a finished one.
    partial = path.with_suffix(".partial.onnx")
    torch.onnx.export(
        build(case),
        (torch.from_numpy(sample_input(case, 0)),),
        partial,
        input_names=[INPUT_NAME],
        output_names=["output"],
        dynamo=not torchscript,
        external_data=False,
        verbose=False,
    )
    partial.replace(path)


def export_for_any_batch(model: nn.Module, shape: Sequence[int], path: Path) -> None:
    with warnings.catch_warnings():
        # This exporter is deprecated, but takes a fraction of the other's time.
        warnings.simplefilter("ignore")
        torch.onnx.export(
            model.eval(),
            (torch.zeros(*shape),),
            path,
            input_names=[INPUT_NAME],
            dynamic_axes={INPUT_NAME: {0: "batch"}},
            dynamo=False,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"default: all of {', '.join(SHAPES)}")
    parser.add_argument("--torchscript", action="store_true", help="use PyTorch's older exporter")
    args = parser.parse_args()
    if unknown := [case for case in args.cases if case not in SHAPES]:
        parser.error(f"no case named {', '.join(unknown)}")

    for case in args.cases or SHAPES:
        path = model_path(case, args.torchscript)
        if not path.exists():
            export(case, args.torchscript)
        print(path, flush=True)


if __name__ == "__main__":
    main()
