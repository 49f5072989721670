"""Runs the manual's examples, each page's in order, and follows its links."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

from builder import F32, Net
from command import DENOISE, PROGRAM, ROOT
from int8_networks import by_fewmul
from oracle import onnxruntime

MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [*MANUAL, ROOT / "benches/README.md", *sorted(ROOT.glob("examples/*/README.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("cargo run --release -- ", "fewmul ").splitlines()
    return [line for line in lines if line.startswith("fewmul ")]


def for_each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


@pytest.fixture
def readers_files():
    """Stand-ins for the files that the manual expects its reader to have."""
    Path("examples").symlink_to(ROOT / "examples")
    Path("photos").mkdir()
    for name in "photo.png", "photo.jpg", "mask.png", "photos/cat.png":
        Image.open(DENOISE / "original.png").resize((32, 32)).save(name)

    net = Net()
    model, feeds = net.done(net.same(net.input(1, 3, 32, 32), 3, 8))
    onnx.save(by_fewmul(model, feeds), "int8.onnx")
    model.graph.input[0].name = model.graph.node[0].input[0] = "input"
    for name in "model.onnx", "resnet50.onnx":
        onnx.save(model, name)

    net = Net()
    model, _ = net.done(net.op("Mul", net.input(1, 3, 32, 32), net.input(1, 3, 32, 32)))
    model.graph.input[1].name = model.graph.node[0].input[1] = "mask"
    onnx.save(model, "inpaint.onnx")


@for_each([page for page in MANUAL if commands(page)])
def test_the_commands_work(page, readers_files):
    path = os.pathsep.join([str(PROGRAM.parent), os.environ["PATH"]])
    # Other tests cover these devices. Here they are missing, and only the usage is checked.
    hidden = {"FEWMUL_VERILATOR": "none", "CUDA_VISIBLE_DEVICES": "", "HOME": os.getcwd()}
    for line in commands(page):
        environment = os.environ | hidden | {"PATH": path}
        done = subprocess.run(line, shell=True, env=environment, capture_output=True, text=True)
        assert done.returncode == bool(re.search("--device (cuda|fpga-rtl)", line)), done


@pytest.fixture
def stock_onnxruntime(monkeypatch):
    """Undoes what a page does to ONNX Runtime: one replaces it, and one gives it the plugin."""
    monkeypatch.setattr(sys, "meta_path", sys.meta_path.copy())
    before, devices = sys.modules.copy(), len(onnxruntime.get_ep_devices())
    yield
    if sys.modules["onnxruntime"] is not onnxruntime:
        for name in [own for own in {*before, *sys.modules} if own.startswith("onnxruntime")]:
            sys.modules.pop(name, None)
            sys.modules.update({name: before[name]} if name in before else {})
    if len(onnxruntime.get_ep_devices()) > devices:
        onnxruntime.unregister_execution_provider_library("fewmul")


@for_each([page for page in MANUAL if blocks(page, "python")])
def test_the_python_works(page, readers_files, stock_onnxruntime):
    maps = np.ones((1, 3, 32, 32), F32)
    is_for_torch = "fewmul.torch" in blocks(page, "python")[0]
    model = torch.nn.Conv2d(3, 8, 3) if is_for_torch else onnx.load("model.onnx")
    names = {"onnx": onnx, "torch": torch, "model": model, "array": maps, "x": maps, "dy": maps}
    for block in blocks(page, "python"):
        exec(compile(block, page, "exec"), names)


@for_each(PAGES)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", own.lower()).replace(" ", "-") for own in headings]
            assert anchor in anchors, name
