"""Count the accelerator's cycles and traffic on the quantised networks. All of it is simulated."""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from arguments import check_names
from cases import INPUT_NAME, NETWORKS, SHAPES, Array, photographs
from onnx import numpy_helper
from quantize import quantized_path

import fewmul

# VGG-16's dense layers wait for their weights whatever the array does.
VGG_PART = "vgg16_conv"
MOBILE = ("mobilenet_v3", "efficientnet_b0", "yolov8n_body")
# A case is a network, with its batch after an x unless that is 1.
CASES = (VGG_PART, *NETWORKS, *MOBILE, "resnet50x8", "vgg16x8")
LEAST_UTILISATION = {
    VGG_PART: 0.8,
    "mobilenet_v2": 0.4,
    "resnet50": 0.63,
    "resnet50x8": 0.7,
    "vgg16x8": 0.8,
    "googlenet": 0.69,
}
ON_RTL = ("resnet50", "googlenet", "mobilenet_v2", *MOBILE, "resnet50x8", "vgg16x8")
FUSED = (VGG_PART, "resnet50", "googlenet", "mobilenet_v2", "efficientnet_b0", "dlinknet34")
MOST_DISAGREEMENT = 0.01
BYTES_PER_CYCLE = (8, 16, 32)

Row = dict[str, Any]


def network_and_batch(case: str) -> tuple[str, int]:
    network, _, batch = case.rpartition("x")
    return (network, int(batch)) if batch.isdigit() else (case, 1)


def write_batched(single: Path, batch: int, path: Path) -> None:
    """The exporter has fixed the batch in the ports, and in the shape that flattens a map."""
    model = onnx.load(single)
    for port in *model.graph.input, *model.graph.output:
        port.type.tensor_type.shape.dim[0].dim_value = batch
    shapes = {node.input[1] for node in model.graph.node if node.op_type == "Reshape"}
    for tensor in model.graph.initializer:
        if tensor.name in shapes:
            shape = np.array([batch, *numpy_helper.to_array(tensor)[1:]], np.int64)
            tensor.CopyFrom(numpy_helper.from_array(shape, tensor.name))
    onnx.save(model, path)


def write_convolutions(whole: Path, path: Path) -> None:
    nodes = onnx.load(whole).graph.node
    last = [node for node in nodes if node.op_type == "MaxPool"][-1].output[0]
    rounded = next(node for node in nodes if node.input[0] == last).output[0]
    onnx.utils.extract_model(whole, path, [INPUT_NAME], [rounded])


def model_path(case: str) -> Path:
    network, batch = network_and_batch(case)
    whole = quantized_path("vgg16" if case == VGG_PART else network)
    path = whole.with_stem(case)
    if case == VGG_PART and not path.exists():
        write_convolutions(whole, path)
    elif not path.exists():
        write_batched(whole, batch, path)
    return path


def feeds(case: str, first: int = 0) -> dict[str, Array]:
    network, batch = network_and_batch(case)
    return {INPUT_NAME: photographs(first, batch, *SHAPES.get(network, SHAPES["vgg16"])[2:])}


def count(case: str, **options: Any) -> tuple[fewmul.InferenceSession, Row]:
    path, inputs, start = model_path(case), feeds(case), time.perf_counter()
    session = fewmul.InferenceSession(path, **{"device": "fpga-sim", **options})
    steps = session.explain()["steps"]
    compiled = time.perf_counter()
    row = session.count_cycles(inputs)
    row |= {"compile_seconds": compiled - start, "run_seconds": time.perf_counter() - compiled}
    # The CPU may quantise the input, and finish the outputs after the last layer.
    last = max(index for index, step in enumerate(steps) if step["macs"])
    if left := [step["nodes"] for step in steps[1 : last + 1] if "fpga" not in step["device"]]:
        sys.exit(f"{case}: {left} are not on the accelerator")
    return session, row | {"case": case}


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_titles(*titles: str) -> None:
    print()
    print_row("Network", *titles)
    print(f"|---|{'--:|' * len(titles)}")


def cells(row: Row) -> list[str]:
    megabytes = row["ddr_bytes"] / 1e6
    return [f"{row['cycles'] / 1e6:.2f} M", f"{row['utilisation']:.1%}", f"{megabytes:.1f} MB"]


def networks(cases: Sequence[str]) -> list[Row]:
    print_titles("Cycles", "Array used", "DDR", "At the clock")
    rows = []
    for case in cases or CASES:
        rows.append(row := count(case)[1])
        print_row(f"`{case}`", *cells(row), f"{row['seconds'] * 1e3:.1f} ms")
    return rows


def fusion(cases: Sequence[str]) -> list[Row]:
    print_titles(*(f"{rate} bytes a cycle" for rate in BYTES_PER_CYCLE), "DDR traffic, at 16")
    rows = []
    for case in cases or FUSED:
        gains, traffic = [], {}
        for rate in BYTES_PER_CYCLE:
            with tempfile.TemporaryDirectory() as folder:
                arch = Path(folder, "arch.toml")
                arch.write_text(f"memory.bytes_per_cycle = {rate}")
                pair: list[Row] = [
                    count(case, arch=arch, fusion=way)[1] | {"fusion": way}
                    for way in ("none", "search")
                ]
            gains.append(f"{pair[0]['cycles'] / pair[1]['cycles']:.2f}x")
            traffic[rate] = " to ".join(cells(row)[2] for row in pair)
            rows += pair
        print_row(f"`{case}`", *gains, traffic[16])
    return rows


def rtl(cases: Sequence[str]) -> list[Row]:
    print_titles("Cycles", "Simulator's cycles", "Outputs")
    rows = []
    for case in cases or ON_RTL:
        (real, row), (simulator, modelled) = count(case, device="fpga-rtl"), count(case)
        found, expected = (own.run(None, feeds(case)) for own in (real, simulator))
        other = simulator.run(None, feeds(case, 1))[0].astype(float)
        if np.linalg.norm(other - expected[0]) <= 0.01 * np.linalg.norm(other):
            sys.exit(f"{case} does not depend on its input")
        row["disagreement"] = modelled["cycles"] / row["cycles"] - 1
        row["is_identical"] = all(map(np.array_equal, found, expected))
        verdict = "identical" if row["is_identical"] else "DIFFERENT"
        drift = f"{row['disagreement']:+.2%}"
        print_row(f"`{case}`", cells(row)[0], drift, verdict)
        rows.append(row)
    return rows


def misses(row: Row) -> bool:
    least = 0 if "fusion" in row else LEAST_UTILISATION.get(row["case"], 0)
    drifts = abs(row.get("disagreement", 0)) > MOST_DISAGREEMENT
    return bool(row["utilisation"] < least or drifts or not row.get("is_identical", True))


TABLES: dict[str, Callable[[Sequence[str]], list[Row]]] = {
    "networks": networks,
    "fusion": fusion,
    "rtl": rtl,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", help=f"any of {', '.join(CASES)}")
    add("--table", choices=TABLES, action="append", help="default: all; rtl needs Verilator")
    add("--json", type=Path, metavar="FILE", help="also write every figure here")
    args = parser.parse_args()
    check_names(parser, "network", args.cases, CASES)
    results = {name: TABLES[name](args.cases) for name in args.table or TABLES}
    if args.json:
        args.json.write_text(json.dumps(results, indent=2))
    if bad := {row["case"] for rows in results.values() for row in rows if misses(row)}:
        sys.exit(f"{', '.join(sorted(bad))}: too slow, or the RTL and the simulator disagree")


if __name__ == "__main__":
    main()
