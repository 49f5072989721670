"""Quantised models on the accelerator's simulator, from Python and from the command."""

import functools
import itertools
import json
import os
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import fewmul
from builder import Net, relative_error
from command import ROOT, call, refusal
from int8_networks import (
    SMALL_CORE,
    by_fewmul,
    by_onnxruntime,
    classifier,
    mobile,
    samples,
    segmenter,
)
from oracle import expected_outputs
from qdq import steps_apart

SIM = "--device", "fpga-sim"
QUANTISERS = {
    "fewmul": by_fewmul,
    "onnxruntime": by_onnxruntime,
    "onnxruntime-uint8": functools.partial(by_onnxruntime, unsigned=True, per_channel=True),
}
# `benches/run fpga` makes them.
BENCHMARK_NETWORKS = sorted((ROOT / "target/bench/models-int8").glob("*.onnx"))


def session(model, **options):
    return fewmul.InferenceSession(model.SerializeToString(), device="fpga-sim", **options)


def assert_layers_on_the_accelerator(explanation):
    layers = [step for step in explanation["steps"] if step["macs"]]
    assert layers and all(step["device"] == "fpga-sim" for step in layers)


@pytest.fixture
def int8():
    onnx.save(by_fewmul(*classifier()), "int8.onnx")
    return "int8.onnx"


@pytest.mark.parametrize("network", [classifier, segmenter, mobile])
@pytest.mark.parametrize("quantiser", QUANTISERS)
def test_each_layer_is_within_a_step_of_onnxruntime(network, quantiser):
    model, feeds = network()
    model = QUANTISERS[quantiser](model, feeds)
    assert steps_apart(model, feeds, device="fpga-sim") <= 1

    whole = session(model)
    outputs, others = (whole.run(None, own) for own in (feeds, samples(feeds)[0]))
    assert_layers_on_the_accelerator(whole.explain())
    assert relative_error(outputs[0], others[0]) > 0.1
    for found, expected in zip(outputs, expected_outputs(model, feeds), strict=True):
        assert relative_error(found, expected) < 0.02

    Path("small.toml").write_text(SMALL_CORE)
    for options in {"fusion": "none"}, {"fusion": "greedy", "arch": "zu2"}, {"arch": "small.toml"}:
        assert all(map(np.array_equal, session(model, **options).run(None, feeds), outputs))


@pytest.mark.parametrize("quantiser", QUANTISERS)
def test_a_mobile_network_has_no_step_on_the_cpu_between_its_layers(quantiser):
    model, feeds = mobile()
    own = session(QUANTISERS[quantiser](model, feeds))
    own.run(None, feeds)
    devices = [step["device"] for step in own.explain()["steps"]]
    assert devices == ["cpu", *["fpga-sim"] * (len(devices) - 2), "cpu"]


def on_bytes(dtype, zero, scales, make):
    """Quantises what `make` gives for dequantised inputs, which take every value."""
    net = Net()
    values = np.arange(256).astype(dtype)
    arrays = [np.tile(values, 256), np.repeat(values, 256)][: len(scales) - 1]
    zero = net.const(zero, dtype)
    operands = [
        net.op(
            "DequantizeLinear",
            net.feed(net.rng.permutation(own).reshape(1, 16, 64, 64)),
            net.const(scale),
            zero,
        )
        for own, scale in zip(arrays, scales, strict=False)
    ]
    return net.done(net.op("QuantizeLinear", make(net, *operands), net.const(scales[-1]), zero))


def halving_conv(net, x):
    weights = net.op(
        "DequantizeLinear", net.const(np.eye(16)[..., None, None], np.int8), net.const(0.5)
    )
    return net.op("Conv", x, weights)


# Every factor is a power of two, so no multiplier is rounded, and many results are halves.
EXACT = {
    "mean": ([1, 1], lambda net, x: net.op("AveragePool", x, kernel_shape=[2, 2], strides=[2, 2])),
    "conv": ([1, 1], halving_conv),
    "rescale": ([1, 2], lambda net, x: x),
    "add": ([1, 0.5, 2], lambda net, a, b: net.op("Add", a, b)),
    "product": ([0.25, 0.25, 1], lambda net, a, b: net.op("Mul", a, b)),
    "table": ([1, 1], lambda net, x: net.op("LeakyRelu", x, alpha=0.5)),
}


@pytest.mark.parametrize("case", EXACT)
@pytest.mark.parametrize(("dtype", "zero"), [(np.uint8, 128), (np.uint8, 101), (np.int8, -3)])
def test_halves_go_to_the_even_number(case, dtype, zero):
    model, feeds = on_bytes(dtype, zero, *EXACT[case])
    own, cpu = session(model), fewmul.InferenceSession(model.SerializeToString())
    (found,) = own.run(None, feeds)
    assert [step["device"] for step in own.explain()["steps"]] == ["fpga-sim"]
    assert np.array_equal(found, expected_outputs(model, feeds)[0])
    assert np.array_equal(found, cpu.run(None, feeds)[0])


@pytest.mark.skipif("FEWMUL_TEST_SWEEP" not in os.environ, reason="set FEWMUL_TEST_SWEEP=1")
@pytest.mark.parametrize("path", BENCHMARK_NETWORKS, ids=lambda path: path.stem)
def test_the_benchmarks_networks_are_exact(path):
    model = onnx.load(path)
    (port,) = session(model).get_inputs()
    x = np.random.default_rng(0).standard_normal(port.shape, np.float32)
    assert steps_apart(model, {port.name: x}, device="fpga-sim") <= 1
    assert "every layer equals the integer reference" in call("check", path, *SIM).stdout


def test_explain_says_why_a_node_is_left_to_the_cpu():
    net = Net()
    x = net.op("Softmax", net.same(net.input(1, 8, 4, 600), 8, 8))
    model, feeds = net.done(net.conv(x, 8, 8, 1, strides=[1, 256]))
    own = session(model := by_fewmul(model, feeds))
    declined = [other for step in own.explain()["steps"] for other in step["declined"]]
    reasons = {other["reason"] for other in declined if other["algorithm"] == "fpga-sim"}
    assert {"there is no integer form of Softmax", "its stride is over 255"} <= reasons
    assert relative_error(own.run(None, feeds)[0], expected_outputs(model, feeds)[0]) < 0.02


def test_a_layer_that_fits_only_in_another_layout_goes_to_the_cpu():
    net = Net()
    joined = net.op("Concat", *[net.conv(net.input(1, 3, 9, 9), 3, 3, 1)] * 6, axis=1)
    # The CPU's step puts the grouped layer into a second program, which gets the parts packed.
    first = net.conv(net.op("Softmax", joined), 18, 3, 1)
    model, feeds = net.done(first, net.conv(joined, 18, 96, 6, group=6))
    Path("tiny.toml").write_text("buffers.feature_bytes = 1024")
    own = session(model := by_fewmul(model, feeds), arch="tiny.toml")
    for found, expected in zip(own.run(None, feeds), expected_outputs(model, feeds), strict=True):
        assert relative_error(found, expected) < 0.02
    assert own.count_cycles(feeds)["cpu_macs"] == 96 * 3 * 36 * 16


def steps_of(net, output, quantiser=by_onnxruntime, **options):
    """The steps of a quantised network, whose result has to be ONNX Runtime's."""
    model, feeds = net.done(output)
    own = session(model := quantiser(model, feeds), **options)
    assert relative_error(own.run(None, feeds)[0], expected_outputs(model, feeds)[0]) < 0.02
    return own.explain()["steps"]


@pytest.mark.parametrize("coordinates", ["asymmetric", "half_pixel", "align_corners"])
@pytest.mark.parametrize("rounding", ["round_prefer_floor", "floor", "ceil"])
@pytest.mark.parametrize(("side", "factor"), [(9, 2), (9, 3), (1, 40)])
def test_an_enlargement_stays_on_the_accelerator(coordinates, rounding, side, factor):
    net = Net()
    x, scales = net.conv(net.input(2, 20, side, side), 20, 20, 1), net.const([1, 1, factor, factor])
    modes = {"coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
    steps = steps_of(net, net.same(net.op("Resize", x, "", scales, **modes), 20, 4))
    assert {step["device"] for step in steps[1:-1]} == {"fpga-sim"}


def test_a_resize_that_is_declined_gets_a_kernel_of_the_cpu():
    net = Net()
    x = net.conv(net.input(1, 4, 2, 401), 4, 4, 1)
    x = net.op("Resize", x, "", "", net.ints(1, 4, 2, 649))
    algorithms = [step["algorithm"] for step in steps_of(net, net.conv(x, 4, 4, 1))]
    assert "resample" in algorithms and "reference" not in algorithms


@pytest.mark.parametrize("quantiser", [by_fewmul, by_onnxruntime])
def test_the_stem_is_folded_after_a_change_of_colours(quantiser):
    net = Net()
    x = net.op("Slice", net.input(1, 3, 40, 40), *map(net.ints, (2, -4, 1, -1)))
    x = net.op("Add", net.op("Mul", x, net.const(2)), net.const(-1))
    steps = steps_of(net, net.conv(x, 3, 32, 7, strides=[2, 2]), quantiser)
    assert [step["algorithm"] for step in steps if step["device"] != "cpu"] == ["conv-folded"]


def test_shuffles_of_channels_do_not_pile_gaps_up():
    net = Net()
    x = net.conv(net.input(1, 32, 4, 4), 32, 32, 1)
    for _ in range(20):
        halves = (net.op("Slice", x, *map(net.ints, (first, 32, 1, 2))) for first in (0, 1))
        x = net.op("Concat", *halves, axis=1)
    steps = steps_of(net, net.conv(x, 32, 32, 1), by_fewmul)
    assert max(step["weight_bytes"] for step in steps) < 4 * 32 * 32


def test_the_programs_of_a_batch_share_a_memory_limit():
    net = Net()
    x = net.input(16, 2, 16, 16)
    for _ in range(8):
        x = net.conv(net.conv(net.op("Softmax", x), 2, 512, 1), 512, 2, 1)
    model, feeds = net.done(x)
    model = by_fewmul(model, feeds)
    (expected,) = session(model).run(None, feeds)
    # Without fusion, each program needs an eighth of a MiB for each image.
    tight = session(model, memory_limit=10 << 20, fusion="none")
    assert np.array_equal(tight.run(None, feeds)[0], expected)


def test_several_outputs_do_not_cut_the_program():
    net = Net()
    first = net.same(net.input(1, 8, 8, 8), 8, 8)
    model, feeds = net.done(net.op("Softmax", first), net.same(first, 8, 8))
    own = session(model := by_fewmul(model, feeds))
    devices = [step["device"] for step in own.explain()["steps"]]
    assert [device for device, _ in itertools.groupby(devices)] == ["cpu", "fpga-sim", "cpu"]
    for found, expected in zip(own.run(None, feeds), expected_outputs(model, feeds), strict=True):
        assert relative_error(found, expected) < 0.02


def test_each_program_has_a_batch_of_its_own():
    net = Net()
    x = net.op("Reshape", net.same(net.input(1, 8, 8, 8), 8, 8), net.ints(2, 4, 8, 8))
    model, feeds = net.done(net.same(x, 4, 8))
    own = session(model := by_fewmul(model, feeds))
    assert relative_error(own.run(None, feeds)[0], expected_outputs(model, feeds)[0]) < 0.02
    assert_layers_on_the_accelerator(own.explain())


def test_a_model_that_stays_on_the_cpu_does_not_pass_for_an_accelerated_one():
    net = Net()
    model, feeds = net.done(net.conv(net.input(1, 8, 4, 600), 8, 8, 1, strides=[1, 256]))
    onnx.save(by_fewmul(model, feeds), "int8.onnx")
    np.savez("x.npz", **feeds)
    for command, status in (["run", "x.npz"], 0), (["bench"], 0), (["check"], 1):
        done = call(command[0], "int8.onnx", *command[1:], *SIM, status=status)
        assert re.search("768 of 768 multiply-adds run on the CPU.*stride is over", done.stderr)
    assert "no layer runs on the accelerator" in done.stdout


def test_an_architecture_gets_no_more_lanes_than_its_array_can_have(int8):
    Path("narrow.toml").write_text("array.pixels = 2")
    assert "32 lanes" in session(onnx.load(int8), arch="narrow.toml").explain()["accelerator"]


def test_a_float_model_is_refused_with_the_command_to_run(conv_model):
    message = refusal("run", conv_model[0], "x.npy", *SIM, status=2)
    assert "`fewmul quantize conv.onnx --calibration PICTURES -o int8.onnx`" in message


def test_bad_options_are_named(int8):
    Path("odd.toml").write_text("[array]\nchannels = 12")
    for flags, status, message in [
        ([*SIM, "--arch", "zu3"], 2, "choose from k26, zu2, zu9, ecp5"),
        ([*SIM, "--arch", "none.toml"], 1, "cannot read 'none.toml'"),
        ([*SIM, "--arch", "odd.toml"], 2, "array.channels is 12"),
        ([*SIM, "--precision", "fp16"], 2, "needs a GPU"),
        ([*SIM, "--memory-limit", "100K"], 1, "memory limit"),
        (["--arch", "zu2"], 2, "but the device is cpu"),
        (["--asm"], 2, "--asm needs"),
    ]:
        assert message in refusal("explain", int8, *flags, status=status)
    with pytest.raises(fewmul.Error, match="count cycles"):
        fewmul.InferenceSession(int8).count_cycles(classifier()[1])


def test_bench_counts_cycles_and_traffic(int8):
    def bench(*flags):
        return json.loads(call("bench", int8, *SIM, "--json", *flags).stdout)

    Path("slow.toml").write_text("memory.bytes_per_cycle = 2")
    usual, slow = bench("--profile"), bench("--arch", "slow.toml")
    assert usual["macs"] == sum(step["macs"] for step in usual["steps"]) > 0
    assert usual["utilisation"] == usual["macs"] / usual["cycles"] / usual["macs_per_cycle"]
    assert usual["utilisation"] < usual["busy"]["conv"] < 1
    assert usual["cycles"] < slow["ddr_bytes"] / 2 <= slow["cycles"]
    assert bench("--fusion", "none")["ddr_bytes"] > bench("--fusion", "greedy")["ddr_bytes"]
    assert "simulated, at an assumed 300 MHz" in call("bench", int8, *SIM).stdout

    feeds = {"x0": classifier()[1]["x0"][:1]}
    assert session(onnx.load(int8)).count_cycles(feeds)["cycles"] == usual["cycles"]


def test_check_compares_with_the_integer_reference(int8, monkeypatch):
    monkeypatch.setenv("FEWMUL_FPGA_STALLS", "1")
    assert "every layer equals the integer reference" in call("check", int8, *SIM).stdout


def test_a_compiled_file_follows_its_choices_only_on_its_architecture(int8):
    call("compile", int8, *SIM, "-o", "int8.fewmul")
    feeds = classifier()[1]
    expected = session(onnx.load(int8)).run(None, feeds)[0]
    for arch, is_followed in ("k26", True), ("zu2", False):
        compiled = fewmul.InferenceSession("int8.fewmul", device="fpga-sim", arch=arch)
        assert (compiled.explain()["saved_choices"]["reason"] is None) == is_followed
        assert np.array_equal(compiled.run(None, feeds)[0], expected)


def test_the_page_has_a_timeline(int8):
    call("explain", int8, *SIM, "--html", "plan.html")
    page = Path("plan.html").read_text()
    rows = re.findall(r"<span>(\w+)</span><svg[^>]*><rect", page)
    assert rows == ["load", "conv", "pool", "eltwise", "save"]
    assert re.search("Where the time goes: [^<]*simulated", page)
    assert page.count(" simulated, ") > page.count(" measured, ") > 0
    # A bar's tooltip has the number of the card that names the same node.
    cards = dict(re.findall(r'id="step-(\d+)">(.*?)</section>', page, re.DOTALL))
    bars = set(re.findall(r"<title>step (\d+), (.*?)(?: \(\+\d+\))?: cycles", page))
    assert bars
    for number, node in bars:
        assert node in cards[number].split("</dd>")[0]


def test_assembly_round_trips_and_errors_name_their_line(int8):
    text = call("explain", int8, *SIM, "--asm").stdout
    Path("a.s").write_text(text)
    call("asm", "a.s", "-o", "a.bin")
    Path("b.s").write_text(call("disasm", "a.bin").stdout)
    call("asm", "b.s", "-o", "b.bin")
    assert Path("a.bin").read_bytes() == Path("b.bin").read_bytes()
    assert Path("a.bin").stat().st_size == 64 * len(text.splitlines())

    line = next(n for n, own in enumerate(text.splitlines(), 1) if own.startswith("conv wait="))
    Path("a.s").write_text(re.sub(r"conv wait=\S+", "conv", text, count=1))
    assert f"line {line}, instruction {line - 1}: no token orders it" in refusal("asm", "a.s")
    Path("a.s").write_text(text.replace("conv wait=", "conv wiat=", 1))
    assert f"line {line}, column 6" in refusal("asm", "a.s", "-o", "a.bin")
    assert Path("a.bin").read_bytes() == Path("b.bin").read_bytes()
    assert "one of the inputs" in refusal("asm", "b.s", "-o", "b.s")
    Path("a.bin").write_bytes(Path("b.bin").read_bytes()[:100])
    assert "instruction 1, at byte 64" in refusal("disasm", "a.bin")


def test_a_program_of_the_first_version_is_translated():
    data = ROOT / "crates/fewmul-fpga/tests/data"
    text = call("disasm", data / "version1.bin").stdout
    assert text.startswith("begin version=2 ") and text.count("halves_up=1") == 5
    call("asm", data / "version1.s", "-o", "a.bin")
    assert call("disasm", "a.bin").stdout == text


def test_the_self_test_passes():
    assert "all 42 cases match" in call("selftest", *SIM, "--arch", "zu2").stdout
