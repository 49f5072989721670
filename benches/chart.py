"""Draw the README's chart from the JSON of `benches/run --json` and `benches/run int8 --json`."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

NETWORKS = {
    "vgg16": "VGG-16",
    "resnet18": "ResNet-18",
    "resnet50": "ResNet-50",
    "googlenet": "GoogLeNet",
    "mobilenet_v2": "MobileNetV2",
    "efficientnet_b0": "EfficientNet-B0",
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
    """The speed of each engine that was timed and counts, where the fastest such peer's is 1."""
    times = {
        name: own["median_ms"]
        for name, own in case["engines"].items()
        if own["median_ms"] and own.get("counts", True)
    }
    peers = [time for name, time in times.items() if name != "fewmul"]
    return {name: min(peers) / time for name, time in times.items()} if peers else {}


def draw_panel(axes: Axes, run: dict[str, Any]) -> None:
    cases = {
        label: speeds(run["cases"][name])
        for name, label in NETWORKS.items()
        if name in run["cases"]
    }
    engines = [engine for engine in ENGINES if any(engine in own for own in cases.values())]
    width = 1 / (len(engines) + 1)
    for slot, engine in enumerate(engines):
        label, colour = ENGINES[engine]
        shift = (slot - (len(engines) - 1) / 2) * width
        bars = {at + shift: own[engine] for at, own in enumerate(cases.values()) if engine in own}
        drawn = axes.bar(list(bars), list(bars.values()), width, label=label, color=colour)
        if engine == "fewmul":
            axes.bar_label(drawn, fmt="%.2f×", padding=2)
    axes.axhline(1, color="grey", linewidth=0.5, zorder=0)
    axes.set_xticks(range(len(cases)), list(cases))
    axes.set_ylabel("Speed; the fastest peer's is 1")
    precision = run.get("precision", "fp32")
    title = f"{precision}: {run['cpu']}, {run['threads']} threads, batch 1"
    # A peer has a column of its defaults only if those saturate.
    if any(name.endswith(" default") for own in run["cases"].values() for name in own["engines"]):
        title += "; peers set not to saturate"
    axes.set_title(title, fontsize=9)
    axes.margins(x=0.02, y=0.1)
    axes.spines[["top", "right"]].set_visible(False)


def draw(runs: list[dict[str, Any]]) -> Figure:
    """A panel for each run, one above the other, which keeps the networks' names legible."""
    figure = Figure(figsize=(9, 0.4 + 2.8 * len(runs)), layout="constrained")
    legend: dict[str, Any] = {}
    for axes, run in zip(figure.subplots(len(runs), squeeze=False).flat, runs, strict=True):
        draw_panel(axes, run)
        handles, labels = axes.get_legend_handles_labels()
        legend |= dict(zip(labels, handles, strict=True))
    figure.legend(
        legend.values(),
        legend.keys(),
        loc="outside lower center",
        ncols=len(ENGINES),
        frameon=False,
    )
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("times", type=Path, nargs="+", help="a benchmark's JSON for each panel")
    parser.add_argument("chart", type=Path, help="the picture to write, such as docs/speed.svg")
    args = parser.parse_args()
    # Text stays text, and the same times give the same file.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fewmul"})
    runs = [json.loads(path.read_text()) for path in args.times]
    draw(runs).savefig(args.chart, metadata={"Date": None})


if __name__ == "__main__":
    main()
