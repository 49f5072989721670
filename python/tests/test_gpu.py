"""Whole networks on the GPU emulator, and both front ends. The kernels have their own tests."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import fewmul
from builder import Net, relative_error
from command import call, refusal
from compiled_file import reloaded, saved
from oracle import assert_matches, assert_same, expected_outputs
from pitfalls import CASES
from small_networks import dilated_linknet, inception, mobilenet, resnet, vgg
from test_binary import classifier, sign
from test_pitfalls import expected

EMULATOR = "gpu-emulator"
TOLERANCES = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 1e-2}
ALGORITHMS = {
    "fp32": ["direct", *(f"winograd-f2-{by}" for by in ("lanes", "shared", "private"))],
    "fp16": ["direct", "winograd-f2-fused", "winograd-f4-fused"],
}
FORCED = [
    (precision, algorithm)
    for precision, own in ALGORITHMS.items()
    for algorithm in (*own, "winograd-f2-unfused", "winograd-f4-unfused")
]


def emulate(build, shape, precision, algorithm):
    """Returns the steps, once the network has matched ONNX Runtime with all of them on the GPU."""
    net = Net(build.__name__)
    model, feeds = net.done(build(net, net.input(*shape)))
    options = {"device": EMULATOR, "precision": precision, "algorithm": algorithm}
    session = assert_matches(model, feeds, TOLERANCES[precision], **options)
    outputs = [expected_outputs(model, own)[0] for own in (feeds, {"x0": net.normal(*shape)})]
    assert relative_error(*outputs) > 0.01
    steps = session.explain()["steps"]
    assert {step["device"] for step in steps} == {EMULATOR}
    return steps


@pytest.mark.parametrize(("precision", "algorithm"), FORCED)
def test_dilated_layers_under_each_algorithm(precision, algorithm):
    """The map is 16×18 where the dilation is 8."""
    steps = emulate(dilated_linknet, (1, 3, 64, 72), precision, algorithm)
    assert [step["algorithm"] for step in steps].count(algorithm) >= 5


@pytest.mark.parametrize(
    ("build", "target", "precision", "algorithm"),
    [
        (resnet, "sm_80", "tf32", "winograd-fused"),
        (vgg, "sm_90", "fp16", "winograd-f4-fused"),
        (vgg, "gfx942", "fp32", "winograd-f2-lanes"),
        (resnet, "gfx942", "fp16", "winograd-unfused"),
        (resnet, "sm_75", "fp32", "auto"),
        (inception, "gfx1100", "fp16", "winograd-fused"),
        (inception, "sm_90", "fp32", "winograd-f4"),
        (mobilenet, "sm_75", "fp16", "auto"),
        (mobilenet, "gfx90a", "fp32", "auto"),
    ],
)
def test_classifiers(build, target, precision, algorithm, monkeypatch):
    monkeypatch.setenv("FEWMUL_EMULATED_GPU", target)
    steps = emulate(build, (2, 3, 40, 48), precision, algorithm)
    if build is vgg:
        assert sum("MaxPool" in s["operators"] and s["algorithm"] == algorithm for s in steps) == 3


@pytest.mark.parametrize(("precision", "algorithm"), FORCED)
def test_fp16_large_activations(precision, algorithm):
    model, feeds = CASES["fp16_large_activations"]()
    options = {"device": EMULATOR, "precision": precision, "algorithm": algorithm}
    session = fewmul.InferenceSession(model.SerializeToString(), **options)
    (actual,) = session.run(None, feeds)
    assert algorithm in [step["algorithm"] for step in session.explain()["steps"]]
    assert relative_error(actual, expected("fp16_large_activations")[0]) <= 2e-3


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_resize_with_a_shortcut(mode, target, monkeypatch):
    monkeypatch.setenv("FEWMUL_EMULATED_GPU", target)
    net = Net()
    y = net.op("Resize", net.input(2, 12, 5, 7), "", net.const([1, 1, 2, 1.5]), mode=mode)
    model, feeds = net.done(net.op("Relu", net.op("Add", y, net.input(2, 12, 10, 10))))
    (step,) = assert_matches(model, feeds, device=EMULATOR).explain()["steps"]
    assert (step["algorithm"], step["device"]) == ("resample", EMULATOR)


def mixed(net):
    x = net.same(net.input(1, 8, 6, 6, dims=["batch", 8, 6, 6]), 8, 8)
    x = net.op("Where", net.op("Greater", x, net.const(0.25)), net.const(3), x)
    return net.op("Pad", net.same(x, 8, 8), net.ints(0, 1, 0, 0, 0, 1, 0, 0), mode="reflect")


def test_other_nodes_run_on_the_cpu_and_explain_says_why():
    net = Net()
    model, feeds = net.done(mixed(net))
    steps = assert_matches(model, feeds, device=EMULATOR).explain()["steps"]
    assert [step["device"] for step in steps] == [EMULATOR, "cpu", "cpu", EMULATOR, "reference"]
    assert steps[1]["declined"][0] == {"algorithm": EMULATOR, "reason": "no kernel for bool data"}
    assert [other["algorithm"] for other in steps[4]["declined"]] == [EMULATOR, "cpu"]

    lines = call("explain", net.save("mixed.onnx", mixed(net)), "--device", EMULATOR, "--brief")
    assert "device" in lines.stdout.splitlines()[0] and "emulated sm_90" in lines.stdout


def test_shapes_and_threads_share_a_session(conv_model):
    path, feeds = conv_model
    session = fewmul.InferenceSession(path, device=EMULATOR)
    batches = [{"x0": np.repeat(feeds["x0"], n, 0) * (i + 1)} for i, n in enumerate([1, 3] * 4)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda own: session.run(None, own), batches))
    for own, found in zip(batches, outputs, strict=True):
        assert_same(found, fewmul.InferenceSession(path).run(None, own))


def test_a_compiled_file_keeps_its_choices_for_the_same_gpu_and_precision(conv_model):
    path, feeds = conv_model
    options = {"device": EMULATOR, "precision": "fp16"}
    session = fewmul.InferenceSession(path, algorithm="winograd-f4-fused", **options)
    outputs = session.run(None, feeds)
    again = reloaded(session, **options)
    assert_same(again.run(None, feeds), outputs, 0)
    assert again.explain()["saved_choices"]["followed"]
    for device in "cpu", EMULATOR:
        other = fewmul.InferenceSession(saved(session), device=device)
        assert_same(other.run(None, feeds), fewmul.InferenceSession(path).run(None, feeds))
        assert "fp16" in other.explain()["saved_choices"]["reason"]


def test_the_commands_take_the_emulator(conv_model):
    path, _ = conv_model
    flags = "--device", EMULATOR, "--precision", "fp16", "--algorithm", "winograd-fused"
    assert "5e-3 for a step, 1e-2 for an output" in call("check", path, *flags).stdout
    counts = json.loads(call("bench", path, *flags, "--json").stdout)
    assert not any("seconds" in key for key in counts)
    # Rounding the input, the layer, each pixel's energy, and mending, which finds nothing to store.
    assert (counts["launches"], counts["bank_conflicts"]) == (4, 0)
    assert counts["global_written_bytes"] == 12 * 12 * (8 * 2 + 16 * 4 + 4)
    assert "no timings" in call("bench", path, *flags).stdout
    call("explain", path, *flags, "--html", "plan.html")
    assert "emulated sm_90" in Path("plan.html").read_text()
    assert "over the memory limit" in refusal("explain", path, *flags, "--memory-limit", "20K")


@pytest.mark.parametrize("device", ["cpu", EMULATOR])
def test_selftest(device):
    *cases, summary = call("selftest", "--device", device).stdout.splitlines()
    assert all(line.endswith(" ok") for line in cases)
    assert summary == f"all {len(cases)} cases match the reference on {device}"


@pytest.mark.parametrize("device", ["cpu", EMULATOR, "fpga-sim"])
def test_selftest_of_one_algorithm(device):
    *others, name = call("selftest", "--device", device, "--list").stdout.split()
    lines = call("selftest", name, "--device", device, "--json").stdout.splitlines()
    trials = [json.loads(line) for line in lines]
    assert {own["algorithm"] for own in trials} == {name} and name not in others
    assert all(own["passed"] and own["error"] <= own["tolerance"] for own in trials)
    assert others[0] in refusal("selftest", name, "no-such", "--device", device, status=2)


def test_tf32_has_the_range_of_fp32_and_limits_of_its_own(conv_model):
    path, _ = conv_model
    feeds = {"x0": np.random.default_rng(0).standard_normal((1, 8, 12, 12), np.float32) * 1e20}
    full, reduced = (
        fewmul.InferenceSession(path, device=EMULATOR, precision=own).run(None, feeds)[0] / 1e20
        for own in (None, "tf32")
    )
    assert 2e-5 < relative_error(reduced, full) <= 5e-3
    flags = "--device", EMULATOR, "--precision", "tf32", "--shape", "1,8,12,12"
    assert "5e-3" in call("check", path, *flags).stdout


def test_what_cannot_be_had_is_refused(conv_model, monkeypatch):
    path, _ = conv_model
    assert "needs a GPU" in refusal("explain", path, "--precision", "fp16", status=2)
    assert "tf32 needs a GPU" in refusal("explain", path, "--precision", "tf32", status=2)
    assert "unknown device 'cuda:x'" in refusal("explain", path, "--device", "cuda:x", status=2)
    flags = "explain", path, "--device", EMULATOR
    assert "needs the precision fp16" in refusal(*flags, "--algorithm", "winograd-fused", status=2)
    lanes = "--algorithm", "winograd-f2-lanes"
    assert "needs the precision fp32" in refusal(*flags, *lanes, "--precision", "tf32", status=2)
    monkeypatch.setenv("FEWMUL_EMULATED_GPU", "sm_75")
    assert "tf32 needs the tensor cores" in refusal(*flags, "--precision", "tf32")
    monkeypatch.setenv("FEWMUL_EMULATED_GPU", "gfx1030")
    assert "fp16 needs the matrix units" in refusal(*flags, "--precision", "fp16")
    monkeypatch.setenv("FEWMUL_EMULATED_GPU", "h100")
    assert "name a target" in refusal(*flags, status=2)
    monkeypatch.delenv("FEWMUL_EMULATED_GPU")
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "install g++" in refusal(*flags)


@pytest.mark.parametrize(
    ("target", "algorithm", "path"),
    [("sm_75", "auto", "xor"), ("sm_90", "auto", "and"), ("sm_90", "binary-popcount", "popcount")],
)
def test_a_binary_network_gives_the_cpus_outputs_on_each_path(target, algorithm, path, monkeypatch):
    monkeypatch.setenv("FEWMUL_EMULATED_GPU", target)
    model, feeds = classifier(sign)
    session = fewmul.InferenceSession(
        model.SerializeToString(), device=EMULATOR, algorithm=algorithm
    )
    outputs = session.run(None, feeds)
    assert_same(outputs, fewmul.InferenceSession(model.SerializeToString()).run(None, feeds), 0)
    assert relative_error(outputs[0][0], outputs[0][1]) > 0.01
    steps = session.explain()["steps"]
    assert [step["algorithm"] for step in steps].count(f"binary-{path}") == 3
    assert {step["device"] for step in steps} == {EMULATOR}
    onnx.save(model, "binary.onnx")
    call("check", "binary.onnx", "--device", EMULATOR, "--algorithm", algorithm)
