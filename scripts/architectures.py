"""Export the architectures of the sweep, with seeded weights. Existing files are kept."""

import argparse
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
import torchvision
from torch import nn

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "benches"))

from arguments import check_names, positive  # noqa: E402
from cases import SHAPES, photographs  # noqa: E402
from networks import calibrate, calibration_photographs, initialise  # noqa: E402

FOLDER = ROOT / "target" / "sweep"
# The benchmark's case whose photographs, of 224 by 224, calibrate and trace every model here.
PHOTOGRAPHS = "resnet18"


class Detector(nn.Module):
    """SSDLite, with its decoding of boxes, TopK and NonMaxSuppression."""

    def __init__(self) -> None:
        super().__init__()
        self.ssd = torchvision.models.get_model(
            "ssdlite320_mobilenet_v3_large",
            weights_backbone=None,
            num_classes=4,
            detections_per_img=20,
        )

    def forward(self, images: torch.Tensor) -> Any:
        # Training mode only calibrates the batch norms, and has no targets for the loss.
        if self.training:
            features = self.ssd.backbone(self.ssd.transform(list(images))[0].tensors)
            return self.ssd.head(list(features.values()))
        (found,) = self.ssd([images[0]])
        return found["boxes"], found["scores"], found["labels"]


def vision(name: str, **options: Any) -> tuple[str, Callable[[], nn.Module]]:
    return name, partial(torchvision.models.get_model, name, **options)


def from_timm(name: str) -> tuple[str, Callable[[], nn.Module]]:
    return name, partial(timm.create_model, name)


ARCHITECTURES: dict[str, Callable[[], nn.Module]] = dict(
    [
        vision("squeezenet1_1"),
        vision("shufflenet_v2_x0_5"),
        vision("mobilenet_v3_small"),
        vision("mnasnet0_5"),
        vision("efficientnet_b0"),
        vision("regnet_y_400mf"),
        vision("resnext50_32x4d"),
        vision("densenet121"),
        vision("googlenet", aux_logits=False, init_weights=False),
        vision("inception_v3", aux_logits=False, init_weights=False, transform_input=True),
        vision("fcn_resnet50", weights_backbone=None),
        vision("deeplabv3_mobilenet_v3_large", weights_backbone=None),
        vision("lraspp_mobilenet_v3_large", weights_backbone=None),
        ("ssdlite320_mobilenet_v3_large", Detector),
        from_timm("mobilenetv3_large_100"),
        from_timm("regnety_016"),
        from_timm("convnext_atto"),
        from_timm("convnext_tiny"),
        from_timm("convnextv2_atto"),
        from_timm("vit_tiny_patch16_224"),
        from_timm("mobilevit_xxs"),
        from_timm("mobilevit_s"),
        from_timm("edgenext_xx_small"),
        from_timm("poolformer_s12"),
        from_timm("ghostnet_050"),
        from_timm("tf_mixnet_s"),
        from_timm("tf_efficientnet_lite0"),
        from_timm("mobilenetv4_conv_small"),
        from_timm("lcnet_050"),
        from_timm("repvgg_a0"),
        from_timm("resnest14d"),
        from_timm("skresnet18"),
        from_timm("ecaresnet26t"),
        from_timm("resnetblur18"),
        from_timm("dla46_c"),
        from_timm("hrnet_w18_small"),
        from_timm("cs3darknet_focus_s"),
    ]
)
# The rest take the TorchScript exporter, which is much quicker and spells operators differently.
DEFAULT_EXPORTER = {
    "shufflenet_v2_x0_5",
    "mobilenet_v3_small",
    "lraspp_mobilenet_v3_large",
    "convnextv2_atto",
    "mobilevit_xxs",
    "resnetblur18",
}


def build(name: str) -> nn.Module:
    torch.manual_seed(0)
    model = ARCHITECTURES[name]()
    initialise(model)
    for key, parameter in model.named_parameters():
        # These scales start at or near zero, which would hide their blocks from the comparison.
        if key.endswith(("gamma", "gamma_xca", ".scale", "grn.weight")):
            nn.init.uniform_(parameter, 0.2, 0.5)
    calibrate(model, calibration_photographs(PHOTOGRAPHS))
    return model.eval()


def export(name: str, batch: int = 1) -> Path:
    # The detector looks at one picture only, so a larger batch would be a pretence.
    batch = 1 if ARCHITECTURES[name] is Detector else batch
    path = (FOLDER if batch == 1 else FOLDER / f"batch{batch}") / f"{name}.onnx"
    if not path.exists():
        print(f"exporting {name}", file=sys.stderr)
        path.parent.mkdir(parents=True, exist_ok=True)
        # Renamed once whole, so that an interrupted export is never taken for a finished one.
        unfinished = path.with_suffix(".partial")
        torch.onnx.export(
            build(name),
            (torch.from_numpy(photographs(0, batch, *SHAPES[PHOTOGRAPHS][2:])),),
            unfinished,
            dynamo=name in DEFAULT_EXPORTER,
            external_data=False,
            verbose=False,
        )
        unfinished.replace(path)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="default: all")
    parser.add_argument("--batch", type=positive, default=1, help="default: 1")
    args = parser.parse_args()
    check_names(parser, "architecture", args.names, ARCHITECTURES)
    for name in args.names or ARCHITECTURES:
        # Standard output holds the paths alone, for other programs to read.
        with redirect_stdout(sys.stderr):
            path = export(name, args.batch)
        print(path, flush=True)


if __name__ == "__main__":
    main()
