"""Fixtures that all the tests share. `scripts/test python` builds what they run."""

import os
import subprocess
import warnings
from pathlib import Path

import pytest
from onnx.backend.test.case.node import collect_testcases

from builder import Net

pytest.register_assert_rewrite("command", "isolation")

# Compiled kernels stay with the build, and out of the user's own cache.
_TARGET = Path(__file__).resolve().parents[2] / os.environ.get("CARGO_TARGET_DIR", "target")
os.environ["FEWMUL_CACHE_DIR"] = str(_TARGET / "tmp")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Under CI, a test that lacks a tool fails. Its reason for skipping starts with "needs"."""
    report = yield
    if os.environ.get("CI") == "true" and report.skipped and "needs " in str(report.longrepr):
        report.outcome = "failed"
        report.longrepr = f"CI=true allows no missing tool. {report.longrepr[2]}"
    return report


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    """Each test has an empty current folder."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def fake_gpu(tmp_path_factory):
    """The path of a library that stands in for those of CUDA and HIP."""
    path = tmp_path_factory.mktemp("fake") / "fake.so"
    source = Path(__file__).with_name("fake_gpu.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", path], check=True)
    return path


@pytest.fixture(scope="session")
def cases():
    """ONNX's own operator tests."""
    # Some cases overflow or divide by zero on purpose.
    with warnings.catch_warnings(action="ignore"):
        return collect_testcases(None)


@pytest.fixture
def conv_model(tmp_path):
    """The path of a convolution and a ReLU, from x0[batch, 8, 12, 12] to relu1, and its feeds."""
    net = Net()
    x = net.input(1, 8, 12, 12, dims=["batch", 8, 12, 12])
    return net.save(tmp_path / "conv.onnx", net.op("Relu", net.same(x, 8, 16))), net.feeds
