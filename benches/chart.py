"""Draw the README's chart from the JSON of `benches/run --json`."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

NETWORKS = {
    "vgg16": "VGG-16",
    "resnet18": "ResNet-18",
    "resnet50": "ResNet-50",
    "googlenet": "GoogLeNet",
    "mobilenet_v2": "MobileNetV2",
    "csrnet": "CSRNet",
    "dlinknet34": "D-LinkNet34",
}
# Each engine's name and colour.
ENGINES = {
    "fewmul": ("fewmul", "#d1495b"),
    "onnxruntime": ("ONNX Runtime", "#1d3557"),
    "openvino": ("OpenVINO", "#457b9d"),
    "ncnn": ("ncnn", "#8ab6c9"),
    "mnn": ("MNN", "#c5ced3"),
}


def speeds(case: dict[str, Any]) -> dict[str, float]:
    """The speed of each engine that was timed, where the fastest peer's is 1."""
    times = {name: own["median_ms"] for name, own in case["engines"].items() if own["median_ms"]}
    fastest = min(time for name, time in times.items() if name != "fewmul")
    return {name: fastest / time for name, time in times.items()}


def draw(run: dict[str, Any]) -> Figure:
    cases = {NETWORKS[name]: speeds(own) for name, own in run["cases"].items() if name in NETWORKS}
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    axes = figure.subplots()
    width = 1 / (len(ENGINES) + 1)
    for slot, (engine, (label, colour)) in enumerate(ENGINES.items()):
        shift = (slot - (len(ENGINES) - 1) / 2) * width
        bars = {at + shift: own[engine] for at, own in enumerate(cases.values()) if engine in own}
        drawn = axes.bar(list(bars), list(bars.values()), width, label=label, color=colour)
        if engine == "fewmul":
            axes.bar_label(drawn, fmt="%.2f×", padding=2)
    axes.axhline(1, color="grey", linewidth=0.5, zorder=0)
    axes.set_xticks(range(len(cases)), list(cases))
    axes.set_ylabel("Speed; the fastest peer's is 1")
    axes.set_title(f"{run['cpu']}, {run['threads']} threads, batch 1, fp32", fontsize=9)
    axes.margins(x=0.02, y=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(ENGINES), frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("times", type=Path, help="the benchmark's JSON")
    parser.add_argument("chart", type=Path, help="the picture to write, such as docs/speed.svg")
    args = parser.parse_args()
    # Text stays text, and the same times give the same file.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fewmul"})
    draw(json.loads(args.times.read_text())).savefig(args.chart, metadata={"Date": None})


if __name__ == "__main__":
    main()
