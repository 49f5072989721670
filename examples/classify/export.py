"""Download a pretrained ResNet-50, and write it as ONNX with its class names."""

import argparse
from pathlib import Path
from typing import Any

import onnx
import timm
import timm.data
import torch

MODEL = "timm/resnet50.a1_in1k"


def picture_metadata(config: dict[str, Any]) -> dict[str, str]:
    """Tells `fewmul run` to prepare a picture the way that the model expects."""
    return {
        "fewmul.mean": ",".join(map(str, config["mean"])),
        "fewmul.std": ",".join(map(str, config["std"])),
        "fewmul.channels": "rgb",
        "fewmul.fit": "crop",
        "fewmul.crop_fraction": str(config["crop_pct"]),
        "fewmul.filter": config["interpolation"],
        "fewmul.output": "tensor",
    }


def export(model: torch.nn.Module, path: Path) -> None:
    config = model.pretrained_cfg
    program = torch.onnx.export(
        model.eval(),
        (torch.zeros(1, *config["input_size"]),),
        input_names=["image"],
        output_names=["logits"],
        verbose=False,
    )
    proto = program.model_proto
    onnx.helper.set_model_props(proto, picture_metadata(config))
    onnx.save(proto, path)


def labels() -> list[str]:
    """The first of each class's names, in the order of the model's outputs."""
    info = timm.data.ImageNetInfo("imagenet-1k")
    return [info.index_to_description(index).split(",")[0] for index in range(info.num_classes())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("target/classify"))
    folder = parser.parse_args().folder

    folder.mkdir(parents=True, exist_ok=True)
    export(timm.create_model(f"hf-hub:{MODEL}", pretrained=True), folder / "resnet50.onnx")
    (folder / "labels.txt").write_text("\n".join(labels()) + "\n", encoding="utf-8")
    print(f"wrote resnet50.onnx and labels.txt in {folder}")


if __name__ == "__main__":
    main()
