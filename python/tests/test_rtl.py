"""The accelerator's SystemVerilog. These need Verilator, which `scripts/test` installs."""

import gc
import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import fewmul
from command import ROOT, call, refusal
from int8_networks import SMALL_CORE, by_fewmul, classifier
from isolation import in_child, isolated

VERILATOR = shutil.which(os.environ.get("FEWMUL_VERILATOR") or "verilator")
needs_verilator = pytest.mark.skipif(not VERILATOR, reason="needs Verilator 5, or micromamba")

BLOCK = "planes=3 plane_pitch=509 rows=1 words=45"
PROGRAM = f"""
begin version=2 pixels=4 channels=8 lanes=16 feature_words=2048 weight_words=1024 \
    bias_words=128 constant_words=2048 activation_words=2048
load region=constants address=500 {BLOCK}
load region=activations address=100 place=301 {BLOCK} signal=eltwise
eltwise wait=load signal=save target=603 planes=1 rows=1 columns=135 column_pitch=1 pixels=2 \
    low=-128 high=127 a_multiplier=0x40000 b=301 b_multiplier=0x40000
save wait=eltwise region=activations address=495 place=603 {BLOCK}
end
"""


@pytest.fixture
def small():
    Path("small.toml").write_text(SMALL_CORE)
    return "small.toml"


def test_the_command_writes_every_module_and_keeps_an_edit():
    call("rtl", "-o", "core")
    modules = {path.name for path in (ROOT / "crates/fewmul-fpga/rtl").glob("*.sv")}
    assert set(Path("core/files.f").read_text().split()) == modules | {"fewmul_isa.sv"}
    Path("core/fewmul_pool.sv").write_text("mine")
    assert "--force" in refusal("rtl", "-o", "core")
    assert Path("core/fewmul_pool.sv").read_text() == "mine"


def test_a_missing_verilator_is_named(monkeypatch):
    monkeypatch.setenv("FEWMUL_VERILATOR", "no-such-program")
    assert "needs Verilator 5" in refusal("selftest", "--device", "fpga-rtl")


@needs_verilator
@pytest.mark.parametrize("arch", ["k26", "zu2", "ecp5", "least.toml"])
def test_the_linter_has_nothing_to_say(arch):
    Path("least.toml").write_text(
        "array = { pixels = 2, channels = 4, lanes = 8 }\n"
        "buffers = { feature_bytes = 64, weight_bytes = 64, bias_bytes = 128 }"
    )
    call("rtl", "--arch", arch, "-o", ".")
    # The wrapper too, whose ports have to be as many and as wide as the core's.
    flags = "--lint-only -Wall --top-module fewmul_top -f files.f fewmul_top.v"
    done = subprocess.run([VERILATOR, *flags.split()], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@needs_verilator
def test_a_quantised_model_gives_the_simulators_answer(small, monkeypatch):
    model, feeds = classifier()
    Path("int8.onnx").write_bytes(by_fewmul(model, feeds).SerializeToString())
    monkeypatch.setenv("FEWMUL_FPGA_STALLS", "7")
    real, simulated = (
        fewmul.InferenceSession("int8.onnx", device=device, arch=small).run(None, feeds)[0]
        for device in ("fpga-rtl", "fpga-sim")
    )
    assert np.array_equal(real, simulated)

    monkeypatch.delenv("FEWMUL_FPGA_STALLS")
    real, simulated = (
        json.loads(call("bench", "int8.onnx", "--json", "--arch", small, "--device", own).stdout)
        for own in ("fpga-rtl", "fpga-sim")
    )
    assert real["ddr_bytes"] == simulated["ddr_bytes"]
    assert simulated["cycles"] == pytest.approx(real["cycles"], rel=0.05)
    assert "all 42 cases match" in call("selftest", "--device", "fpga-rtl", "--arch", small).stdout


def fork_after_a_run():
    model, feeds = classifier()
    content = by_fewmul(model, feeds).SerializeToString()
    sessions = {
        device: fewmul.InferenceSession(content, device=device, arch="small.toml")
        for device in ("fpga-rtl", "fpga-sim")
    }
    (expected,) = sessions["fpga-rtl"].run(None, feeds)

    def child():
        with pytest.raises(fewmul.Error, match="forked process"):
            sessions["fpga-rtl"].run(None, feeds)
        del sessions["fpga-rtl"]
        gc.collect()
        return np.array_equal(sessions["fpga-sim"].run(None, feeds)[0], expected)

    assert in_child(child) == 0
    assert np.array_equal(sessions["fpga-rtl"].run(None, feeds)[0], expected)


@needs_verilator
def test_a_forked_child_leaves_its_parents_core_alone(small):
    isolated(fork_after_a_run)


@needs_verilator
def test_the_ports_suit_the_bus_models_of_cocotbext_axi(small, monkeypatch):
    from cocotb_tools.runner import get_results, get_runner

    monkeypatch.setenv("PATH", str(Path(VERILATOR).parent), prepend=os.pathsep)
    monkeypatch.setenv("MAKEFLAGS", "-j2 OPT_FAST=-O0 OPT_GLOBAL=-O0")
    call("rtl", "--arch", small, "-o", ".")
    Path("add.s").write_text(PROGRAM)
    call("asm", "add.s", "-o", "add.bin")
    runner, sources = get_runner("verilator"), Path("files.f").read_text().split()
    runner.build(sources=sources, hdl_toplevel="fewmul_core", timescale=("1ns", "1ps"))
    environment = {"PROGRAM": str(Path("add.bin").resolve()), "COCOTB_LOG_LEVEL": "WARNING"}
    assert get_results(runner.test("axi_bench", "fewmul_core", extra_env=environment)) == (5, 0)
