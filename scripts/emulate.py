"""Run the benchmark's networks on the GPU emulator, and count what the Winograd forms use.

    pip install . -r benches/requirements.txt && cargo build --release
    python scripts/emulate.py [networks | binary | memory | traffic]

The exit status is 1 if a network misses its tolerance or leaves a convolution to the CPU.
FEWMUL_EMULATED_GPU names the target, except for the binary networks, which take each bit path.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import nn

import fewmul

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "benches"))

import binary_networks  # noqa: E402
from cases import INPUT_NAME, NETWORKS, photographs  # noqa: E402
from method import LEAST_INPUT_EFFECT, NETWORK_TOLERANCES, distance  # noqa: E402
from networks import build, conv_stack, export_for_any_batch  # noqa: E402
from report import table  # noqa: E402

EMULATOR = "gpu-emulator"
# The search leaves such small maps mostly to the direct kernel, so Winograd is forced as well.
RUNS = [
    ("fp32", "auto"),
    ("fp32", "winograd-f2-lanes"),
    ("fp32", "winograd-f4-unfused"),
    ("tf32", "auto"),
    ("tf32", "winograd-f4-fused"),
    ("fp16", "auto"),
    ("fp16", "winograd-f2-fused"),
    ("fp16", "winograd-f4-fused"),
    ("fp16", "winograd-f4-unfused"),
]
TARGET = "FEWMUL_EMULATED_GPU"
BIT_PATHS = {"sm_75": "binary-xor", "sm_90": "binary-and", "gfx942": "binary-popcount"}
SIDE = 64
CSRNET_WIDTHS = (512, 512, 512, 512, 256, 128, 64)
CSRNET_MAP = (48, 64)


def networks(cases: Sequence[str], path: Path) -> bool:
    passed = True
    for case in cases:
        model: nn.Module = build(case)
        pictures = [photographs(first, 1, SIDE, SIDE) for first in range(2)]
        if case == "vgg16":
            # Its pooling to 7×7 repeats each pixel of so small a map, which ONNX cannot express.
            model.avgpool = nn.Upsample(size=(7, 7))
        export_for_any_batch(model, pictures[0].shape, path)
        reference = fewmul.InferenceSession(path, device="reference")
        expected, other = (reference.run(None, {INPUT_NAME: own})[0] for own in pictures)
        assert distance(other, expected) > LEAST_INPUT_EFFECT, "the input has too little effect"
        for precision, algorithm in RUNS:
            session = fewmul.InferenceSession(
                path, device=EMULATOR, precision=precision, algorithm=algorithm
            )
            error = distance(session.run(None, {INPUT_NAME: pictures[0]})[0], expected)
            elsewhere = [s for s in session.explain()["steps"] if s["device"] != EMULATOR]
            is_right = error <= NETWORK_TOLERANCES[precision] and not any(
                s["macs"] for s in elsewhere
            )
            passed &= is_right
            figures = f"{error:.1e}  {len(elsewhere)} steps elsewhere"
            verdict = "ok" if is_right else "FAILED"
            print(f"{case:13} {precision} {algorithm:20} {figures}  {verdict}", flush=True)
    return passed


def binary(files: Sequence[Path], path: Path) -> bool:
    """CNV and any files have to equal the CPU, and a small Bi-Real Net match the reference."""
    passed, target_before = True, os.environ.get(TARGET, "")
    cases = [(str(file), file.read_bytes(), "cpu", 0.0) for file in files]
    for case, side, judge, tolerance in (
        ("cnv", 32, "cpu", 0.0),
        ("bireal18", SIDE, "reference", 1e-4),
    ):
        onnx.save(binary_networks.build(case, (2, 3, side, side)), path)
        cases.append((case, path.read_bytes(), judge, tolerance))
    for name, model, judge, tolerance in cases:
        session = fewmul.InferenceSession(model, device=judge)
        (port,) = session.get_inputs()
        batch, _, rows, columns = (n if isinstance(n, int) else 2 for n in port.shape)
        pictures = [binary_networks.on_grid(photographs(i, batch, rows, columns)) for i in (0, 2)]
        expected, other = (session.run(None, {port.name: own})[0] for own in pictures)
        assert distance(other, expected) > LEAST_INPUT_EFFECT, "the input has too little effect"
        for target, algorithm in BIT_PATHS.items():
            os.environ[TARGET] = target
            session = fewmul.InferenceSession(model, device=EMULATOR)
            found = session.run(None, {port.name: pictures[0]})[0]
            layers = [step["algorithm"] for step in session.explain()["steps"]].count(algorithm)
            error = 0.0 if np.array_equal(found, expected) else distance(found, expected)
            is_right = layers > 0 and error <= tolerance
            passed &= is_right
            verdict = "ok" if is_right else "FAILED"
            print(f"{name} {target}: {layers} × {algorithm}, {error:.1e}  {verdict}", flush=True)
    os.environ[TARGET] = target_before
    return passed


def memory(path: Path) -> None:
    """Weights and arena in fp16, with the fp32 copies of the first input and the last output."""
    export_for_any_batch(conv_stack(CSRNET_WIDTHS, dilation=2), (1, 512, *CSRNET_MAP), path)

    def megabytes(algorithm: str) -> list[float]:
        session = fewmul.InferenceSession(
            path, device=EMULATOR, precision="fp16", algorithm=algorithm
        )
        plans = [session.explain({INPUT_NAME: [batch, 512, *CSRNET_MAP]}) for batch in (1, 16)]
        return [(plan["weight_bytes"] + plan["arena_bytes"]) / 1e6 for plan in plans]

    rows = []
    for tile in "f2", "f4":
        fused, unfused = (megabytes(f"winograd-{tile}-{form}") for form in ("fused", "unfused"))
        for batch, ours, theirs in zip((1, 16), fused, unfused, strict=True):
            rows.append([tile, str(batch), f"{ours:.0f}", f"{theirs:.0f}", f"{ours / theirs:.0%}"])
    print(table(["tile", "batch", "fused, MB", "unfused, MB", "share"], rows))


def traffic(path: Path, program: Path) -> None:
    """The middle one of three layers, so that no change of layout is counted."""
    layers = nn.Sequential(nn.Conv2d(4, 128, 1), conv_stack([128, 128]), nn.Conv2d(128, 1, 1))
    export_for_any_batch(layers, (1, 4, 32, 32), path)
    keys = "global_read_bytes", "global_written_bytes", "shared_bytes", "lane_bytes"
    rows = []
    for algorithm in (f"winograd-f2-{by}" for by in ("private", "shared", "lanes")):
        flags = ["--device", EMULATOR, "--algorithm", algorithm, "--json"]
        report = json.loads(subprocess.check_output([program, "bench", path, *flags]))
        step: dict[str, Any] = next(s for s in report["steps"] if s["algorithm"] == algorithm)
        sizes = [f"{step[key] / 1e6:.1f}" for key in keys]
        rows.append([algorithm, *sizes, str(step["bank_conflicts"])])
    print(table(["MB", "global, read", "written", "shared", "across lanes", "conflicts"], rows))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", nargs="?", choices=["networks", "binary", "memory", "traffic"])
    parser.add_argument("--cases", nargs="+", choices=NETWORKS, default=NETWORKS)
    parser.add_argument("--files", nargs="+", type=Path, default=[], help="more binary networks")
    parser.add_argument("--fewmul", type=Path, default=ROOT / "target" / "release" / "fewmul")
    args = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.onnx"
        if args.part in (None, "memory"):
            memory(path)
        if args.part in (None, "traffic"):
            traffic(path, args.fewmul)
        passed = args.part not in (None, "binary") or binary(args.files, path)
        passed &= args.part not in (None, "networks") or networks(args.cases, path)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
