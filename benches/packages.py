"""Runs published packages unedited, on ONNX Runtime and then with fewmul in its place."""

import importlib.metadata
import subprocess
import sys
import tempfile
from argparse import ArgumentParser
from pathlib import Path

import numpy as np
import torchvision
from any_model import Array, relative_error, worst_error
from cases import BENCHES, OUTPUT, photographs
from export_models import Composed, exported, lively, save
from host import cpu_name
from package_jobs import JOBS, VOICE
from report import table, take_standard_output

FOLDER = OUTPUT / "packages"
# Piper's waveform and rembg's levels of grey pass on the network's last digits enlarged.
TOLERANCE = 1e-3
ENGINES = "onnxruntime", "fewmul"


def gather_models() -> None:
    """Downloads or exports what the packages do not bring, so that they need no network."""
    from huggingface_hub import hf_hub_download

    for name in VOICE, f"{VOICE}.json":
        hf_hub_download("rhasspy/piper-voices", name, local_dir=FOLDER / "voice")
    texts = "config", "special_tokens_map", "tokenizer", "tokenizer_config"
    for name in "onnx/model.onnx", *(f"{own}.json" for own in texts):
        hf_hub_download("Xenova/all-MiniLM-L6-v2", name, local_dir=FOLDER / "encoder")
    exported("yolo11n", FOLDER)
    if not (FOLDER / "matting.npz").exists():
        faces = lively(torchvision.models.resnet18(num_classes=512))
        save(FOLDER / "faces.onnx", faces, photographs(0, 1, 112, 112))
        segmenter = torchvision.models.segmentation.deeplabv3_mobilenet_v3_large(
            weights_backbone=None, num_classes=1
        )
        matting = Composed(lambda x, own: own(x)["out"].sigmoid(), lively(segmenter))
        save(FOLDER / "matting.onnx", matting, photographs(0, 1, 320, 320))


def run(name: str, engine: str) -> list[Array]:
    """The seconds that the job takes, and then its results."""
    with tempfile.TemporaryDirectory() as scratch:
        result = Path(scratch, "result.npz")
        command = [sys.executable, BENCHES / "package_jobs.py", name, engine, FOLDER, result]
        subprocess.run(list(map(str, command)), cwd=scratch, check=True)
        return list(np.load(result).values())


def error(found: Array, expected: Array) -> float:
    if expected.size == 0:
        return float("inf")
    if expected.dtype.kind == "U":
        return 0.0 if np.array_equal(found, expected) else float("inf")
    return relative_error(found, expected)


def compare(name: str, rounds: int) -> tuple[list[str], bool]:
    """The cells of the package's row, and whether its results are the same."""
    title = f"{name.replace('_', '-')} {importlib.metadata.version(name)}"
    try:
        turns = [[run(name, engine) for engine in ENGINES] for _ in range(rounds)]
    except subprocess.CalledProcessError:
        return [title, "failed", "", "", ""], False
    (_, *expected), (_, *found) = turns[0]
    worst = worst_error(found, expected, error=error)
    theirs, ours = np.median([[own[0] for own in turn] for turn in turns], axis=0)
    times = [f"{theirs * 1e3:.3g}", f"{ours * 1e3:.3g}", f"{theirs / ours:.2f}"]
    return [title, f"{worst:.0e}", *times], worst <= TOLERANCE


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("packages", nargs="*", help=f"any of {', '.join(JOBS)}")
    parser.add_argument("--rounds", type=int, default=3, help="the engines' turns")
    arguments, report = parser.parse_args(), take_standard_output()
    names = arguments.packages or list(JOBS)
    if unknown := set(names) - set(JOBS):
        parser.error(f"there is no job for {', '.join(unknown)}")
    gather_models()
    rows, verdicts = zip(*(compare(name, arguments.rounds) for name in names), strict=True)
    print(f"{cpu_name()}. Median milliseconds of the package's whole call.\n", file=report)
    columns = ["Package", "Error", "ONNX Runtime", "fewmul", "Ratio"]
    print(table(columns, rows), file=report, flush=True)
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
