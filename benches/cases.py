"""What the benchmark runs: each case's name, model file and inputs. Needs no PyTorch."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

Array = NDArray[np.float32]

BENCHES = Path(__file__).resolve().parent
OUTPUT = BENCHES.parent / "target" / "bench"

SHAPES = {
    "vgg16": (1, 3, 224, 224),
    "resnet18": (1, 3, 224, 224),
    "resnet50": (1, 3, 224, 224),
    "googlenet": (1, 3, 224, 224),
    "mobilenet_v2": (1, 3, 224, 224),
    "mobilenet_v3": (1, 3, 224, 224),
    "efficientnet_b0": (1, 3, 224, 224),
    "convnext_tiny": (1, 3, 224, 224),
    "resnext50": (1, 3, 224, 224),
    "csrnet": (1, 3, 384, 512),
    "dlinknet34": (1, 3, 512, 512),
    "yolov8n_body": (1, 3, 640, 640),
    "dilated_layer": (1, 512, 48, 64),
}
NETWORKS = ("vgg16", "resnet18", "resnet50", "googlenet", "mobilenet_v2", "csrnet", "dlinknet34")
PEER_CASES = (*NETWORKS, "convnext_tiny", "resnext50", "dilated_layer")
INT8_CASES = (*NETWORKS[:5], "efficientnet_b0", *NETWORKS[5:])
PRETRAINED = ("resnet18", "resnet50")
INPUT_NAME = "input"

# All ship inside scikit-image's wheel, so nothing is downloaded.
PHOTOGRAPHS = ("chelsea", "coffee", "astronaut", "rocket", "hubble_deep_field", "retina", "camera")
# Every quantiser is calibrated on this many of them, from the first on.
CALIBRATION_PHOTOGRAPHS = 4
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


def cropped_photograph(name: str, height: int, width: int) -> Image.Image:
    import skimage.data  # The GPU's benchmarks use this module, and run where that is missing.

    picture = Image.fromarray(getattr(skimage.data, name)()).convert("RGB")
    return ImageOps.fit(picture, (width, height), Image.Resampling.BICUBIC)


def photograph(name: str, height: int, width: int) -> Array:
    """A photograph cropped to fit and normalised as for ImageNet, as [1, 3, height, width]."""
    pixels = np.array(cropped_photograph(name, height, width))
    values = (pixels / 255 - IMAGENET_MEAN) / IMAGENET_STD
    return np.ascontiguousarray(values.transpose(2, 0, 1)[None], dtype=np.float32)


def photographs(first: int, count: int, height: int, width: int) -> Array:
    """A batch of them, from the one at index `first` on, and round again if need be."""
    names = (PHOTOGRAPHS[index % len(PHOTOGRAPHS)] for index in range(first, first + count))
    return np.concatenate([photograph(name, height, width) for name in names])


def sample_input(case: str, index: int) -> Array:
    """Photographs where they fit, because a global average makes all noise look alike."""
    _, channels, height, width = SHAPES[case]
    if channels == 3:
        return photograph(PHOTOGRAPHS[index], height, width)
    return np.random.default_rng(index).standard_normal(SHAPES[case], dtype=np.float32)


def model_path(case: str, torchscript: bool = False) -> Path:
    return OUTPUT / ("models-torchscript" if torchscript else "models") / f"{case}.onnx"


def export_missing(cases: Sequence[str], torchscript: bool = False) -> None:
    """Export in another process, so that PyTorch's threads never run beside a timed engine."""
    missing = [case for case in cases if not model_path(case, torchscript).exists()]
    if missing:
        flags = ["--torchscript"] if torchscript else []
        command = [sys.executable, str(BENCHES / "networks.py"), *flags, *missing]
        subprocess.run(command, check=True, stdout=sys.stderr)
