"""Measure how often the pretrained ResNets keep their top class in int8, or in int16."""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import skimage.data
from arguments import check_names, positive
from cases import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    INPUT_NAME,
    OUTPUT,
    PRETRAINED,
    SHAPES,
    Array,
    export_missing,
    model_path,
)
from PIL import Image
from sklearn.datasets import load_sample_image

import fewmul

# All ship inside the wheels of scikit-image and scikit-learn. No photograph is in both lists.
CALIBRATION = (
    *("astronaut", "rocket", "china.jpg", "camera"),
    *("hubble_deep_field", "immunohistochemistry", "grass", "brick"),
)
HELD_OUT = (
    *("chelsea", "coffee", "stereo_motorcycle", "flower.jpg"),
    *("coins", "retina", "gravel", "clock"),
)
CALIBRATION_CROPS = 64
# A crop counts if the float model gives its top class more than this probability.
SURE = 0.5
# The share of those on which the top class has to be kept.
TARGETS = {"int8": 0.9, "int16": 1.0}


def picture(name: str) -> Image.Image:
    pixels = load_sample_image(name) if name.endswith(".jpg") else getattr(skimage.data, name)()
    # A stereo pair comes with its second view and its disparities.
    return Image.fromarray(pixels[0] if isinstance(pixels, tuple) else pixels).convert("RGB")


def crops(names: Sequence[str], count: int, case: str) -> Iterator[Array]:
    """Seeded crops of each photograph in turn, from half of its short side to all of it."""
    height, width = SHAPES[case][2:]
    rng, pictures = np.random.default_rng(0), [picture(name) for name in names]
    for index in range(count):
        whole = pictures[index % len(pictures)]
        scale = rng.uniform(0.5, 1) * min(whole.width / width, whole.height / height)
        left = rng.uniform(0, whole.width - scale * width)
        top = rng.uniform(0, whole.height - scale * height)
        box = left, top, left + scale * width, top + scale * height
        pixels = np.array(whole.resize((width, height), Image.Resampling.BICUBIC, box))
        values = (pixels / 255 - IMAGENET_MEAN) / IMAGENET_STD
        yield np.ascontiguousarray(values.transpose(2, 0, 1)[None], dtype=np.float32)


def quantized_path(case: str) -> Path:
    """The int8 file of one of the benchmark's networks, which is made if it is missing."""
    path = OUTPUT / "models-int8" / f"{case}.onnx"
    if not path.exists():
        export_missing([case])
        feeds = ({INPUT_NAME: crop} for crop in crops(CALIBRATION, CALIBRATION_CROPS, case))
        path.parent.mkdir(parents=True, exist_ok=True)
        # Renamed once whole, so that an interrupted run leaves nothing that looks finished.
        partial = path.with_suffix(".partial")
        partial.write_bytes(fewmul.quantize(model_path(case), feeds).onnx)
        partial.replace(path)
    return path


def measure(case: str, count: int, device: str, threads: int, is_int16: bool) -> dict[str, float]:
    export_missing([case])
    path, precision = (model_path(case), "int16") if is_int16 else (quantized_path(case), None)
    sessions = (
        fewmul.InferenceSession(model_path(case), threads=threads),
        fewmul.InferenceSession(path, device=device, threads=threads, precision=precision),
    )
    scores = [
        [session.run(None, {INPUT_NAME: crop})[0][0] for session in sessions]
        for crop in crops(HELD_OUT, count, case)
    ]
    both = np.array(scores, np.float64).transpose(1, 0, 2)
    # What all the classes share has no effect on the probabilities, and would hide the error.
    expected, actual = both - both.mean(2, keepdims=True)
    is_sure = 1 / np.exp(expected - expected.max(1, keepdims=True)).sum(1) > SURE
    is_kept = actual.argmax(1) == expected.argmax(1)
    return {
        "crops": count,
        "kept": int(is_kept.sum()),
        "sure": int(is_sure.sum()),
        "sure_and_kept": int((is_sure & is_kept).sum()),
        "error": float(np.linalg.norm(actual - expected) / np.linalg.norm(expected)),
    }


def share(part: float, whole: float) -> str:
    return f"{part} of {whole} ({part / max(whole, 1):.1%})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", help=f"default: {', '.join(PRETRAINED)}")
    add("--device", default="cpu", help="where the quantised networks run (default: cpu)")
    add("--int16", action="store_true", help="run the float networks in int16 instead")
    add("--crops", type=positive, default=320, help="default: 320")
    add("--threads", type=positive, default=2, help="default: 2")
    add("--json", type=Path, metavar="FILE", help="also write every figure here")
    args = parser.parse_args()
    check_names(parser, "pretrained network", args.cases, PRETRAINED)

    print("| Network | Top class kept, sure crops | Top class kept, all crops | Scores' error |")
    print("|---|--:|--:|--:|")
    results = {}
    for case in args.cases or PRETRAINED:
        results[case] = row = measure(case, args.crops, args.device, args.threads, args.int16)
        shares = share(row["sure_and_kept"], row["sure"]), share(row["kept"], row["crops"])
        print(f"| `{case}` | {' | '.join(shares)} | {100 * row['error']:.2g}% |", flush=True)
    if args.json:
        args.json.write_text(json.dumps(results, indent=2))
    target = TARGETS["int16" if args.int16 else "int8"]
    if low := [
        case for case, row in results.items() if row["sure_and_kept"] < target * row["sure"]
    ]:
        sys.exit(f"{', '.join(low)}: the top class is kept on under {target:.0%} of the sure crops")


if __name__ == "__main__":
    main()
