"""`fewmul explain`, `bench` and `check`."""

import json

import numpy as np
import pytest

from builder import Net
from command import DENOISE, call, refusal


def nodes_of(report):
    return [node for step in report["steps"] for node in step["nodes"]]


def test_explain_shows_in_its_table_what_its_json_holds(conv_model):
    path, _ = conv_model
    explanation = json.loads(call("explain", path, "--json", "--shape", "x0=2,8,12,12").stdout)
    assert nodes_of(explanation) == ["n_conv0", "n_relu1"]
    assert explanation["weight_bytes"] >= 16 * 8 * 9 * 4
    table = call("explain", path, "--shape", "2,8,12,12").stdout
    assert "2x16x12x12" in table
    for step in explanation["steps"]:
        assert step["algorithm"] in table and step["device"] in table
        for declined in step["declined"]:
            assert f"not {declined['algorithm']}: {declined['reason']}" in table


def test_explain_sums_up_a_longer_network():
    net = Net()
    y = net.input(1, 8, 8, 8)
    for _ in range(12):
        y = net.same(y, 8, 8)
    net.save("chain.onnx", y)
    count = len(json.loads(call("explain", "chain.onnx", "--json").stdout)["steps"])
    full, brief = (call("explain", "chain.onnx", *flags).stdout for flags in ([], ["--brief"]))
    assert all(node.name in full for node in net.nodes)
    assert len(brief.split("\n\n")[0].splitlines()) == 1 + count
    for part in "by algorithm", "multiply-adds", "arena", "estimates":
        assert part in full and part in brief


@pytest.mark.parametrize("command", [["explain"], ["bench", "--profile", "--runs", 1]])
def test_names_cannot_drive_the_terminal(command):
    net = Net()
    y = net.op("Relu", net.input(4))
    net.nodes[0].name = "red\x1b[31m\nline" + "g" * 70_000
    printed = call(*command, net.save("model.onnx", y)).stdout
    assert r"red\u{1b}[31m\nline" in printed and "\x1b" not in printed


@pytest.mark.parametrize("command", ["explain", "bench", "check"])
def test_free_sizes_need_a_shape(command):
    assert "add --shape image=" in refusal(command, DENOISE / "denoiser.onnx", status=2)


def test_a_shape_needs_a_name_among_several_inputs():
    net = Net()
    net.save("add.onnx", net.op("Add", net.input(2), net.input(2)))
    assert "needs NAME=" in refusal("explain", "add.onnx", "--shape", "2", status=2)


def test_bench_as_json(conv_model):
    flags = "--json", "--runs", 3, "--threads", 1, "--device", "reference"
    timings = json.loads(call("bench", conv_model[0], *flags).stdout)
    assert (timings["runs"], timings["threads"], timings["device"]) == (3, 1, "reference")
    assert 0 < timings["min_seconds"] <= timings["median_seconds"] <= timings["p90_seconds"]
    assert "steps" not in timings
    profile = json.loads(call("bench", conv_model[0], *flags, "--profile").stdout)
    assert nodes_of(profile) == ["n_conv0", "n_relu1"]
    assert all(step["median_seconds"] > 0 for step in profile["steps"])
    assert profile["peak"] is profile["steps"][0]["compute_share"] is None


def test_a_profile_compares_each_step_with_the_peak():
    net = Net()
    net.save("model.onnx", net.op("Softmax", net.same(net.input(1, 32, 24, 24), 32, 32), axis=1))
    profile = json.loads(call("bench", "model.onnx", "--profile", "--json", "--runs", 1).stdout)
    peak, (conv, softmax) = profile["peak"], profile["steps"]
    seconds = conv["median_seconds"]
    assert conv["macs"] == 32 * 32 * 9 * 24 * 24
    assert conv["gflops"] == pytest.approx(2 * conv["macs"] / seconds / 1e9)
    compute = conv["multiplications"] / seconds / peak["macs_per_second"]
    assert conv["compute_share"] == pytest.approx(compute)
    bandwidth = conv["weight_bytes"] / seconds / peak["bytes_per_second"]
    assert conv["bandwidth_share"] == pytest.approx(bandwidth)
    assert softmax["gflops"] is softmax["compute_share"] is softmax["bandwidth_share"] is None


def test_bench_as_text(conv_model):
    printed = call("bench", conv_model[0], "--runs", 2, "--profile").stdout
    for part in "n_conv0", "1x16x12x12", "estimate", "GFLOP/s", "GB/s", "load", "median", "p90":
        assert part in printed


@pytest.mark.parametrize("inputs", [[], ["in.npz"]])
def test_check_passes_a_sound_model(conv_model, inputs):
    path, feeds = conv_model
    np.savez("in.npz", **feeds)
    done = call("check", path, *inputs)
    assert "n_conv0" in done.stdout and "results match the reference" in done.stdout
    assert "reference n_relu1" in done.stderr


def test_check_fails_on_a_mismatch():
    # The reference rounds the convolution's sum to float32, which loses it beside this bias.
    # Folding the batch norm cancels the bias first, and so keeps the sum.
    net = Net()
    ones, huge = net.const(np.ones(4)), net.const(np.full(4, 1e9))
    conv = net.op("Conv", net.input(1, 4, 6, 6), net.const(net.kernel(4, 4, 3, 3)), huge)
    net.save("model.onnx", net.op("BatchNormalization", conv, ones, ones, huge, ones))
    done = call("check", "model.onnx", status=1)
    assert "MISMATCH" in done.stdout
    assert "results differ from the reference" in done.stderr
