"""Compiled files: what they keep, and when their choices are followed."""

import json
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

import fewmul
from builder import Net
from command import DENOISE, PROGRAM, call, refusal, untouched_model
from compiled_file import KEPT, join, kept_arrays, reloaded, saved, split
from every_operator import every_operator
from oracle import assert_same, expected_outputs
from random_graphs import random_graph
from test_structure import branch

FOLLOWED = {"followed": True, "reason": None}


def choices(explanation):
    return [(step["nodes"], step["algorithm"], step["schedule"]) for step in explanation["steps"]]


def explain(*arguments):
    return json.loads(call("explain", *arguments, "--json").stdout)


def assert_identical(outputs, expected):
    for actual, wanted in zip(outputs, expected, strict=True):
        np.testing.assert_array_equal(actual, wanted, strict=True)


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize("path", KEPT, ids=lambda path: path.name)
def test_the_files_of_every_release_still_run(path, device):
    arrays, session = kept_arrays(path), fewmul.InferenceSession(path, device=device)
    outputs = session.run(None, {port.name: arrays.pop(port.name) for port in session.get_inputs()})
    assert [port.name for port in session.get_outputs()] == list(arrays)
    for actual, (name, wanted) in zip(outputs, arrays.items(), strict=True):
        np.testing.assert_allclose(actual, wanted, 2e-5, 2e-6, err_msg=name, strict=True)
    assert session.get_inputs()[0].shape == ["batch", 4, None, 4]
    assert session.get_modelmeta().custom_metadata_map == {"purpose": "a test of the format ✓"}


def test_the_manual_describes_the_bytes():
    assert KEPT[0].name == "version1.fewmul"
    content = saved(fewmul.InferenceSession(KEPT[0]))
    assert join(*split(content)) == content


@pytest.mark.parametrize("seed", [None, *range(150)])
def test_a_saved_session_is_the_same_session(seed):
    model, feeds = every_operator() if seed is None else random_graph(seed)
    session = fewmul.InferenceSession(model.SerializeToString(), threads=2)
    expected = session.run(None, feeds)
    again = reloaded(session, threads=2)
    assert_identical(again.run(None, feeds), expected)
    assert (again.get_inputs(), again.get_outputs()) == (
        session.get_inputs(),
        session.get_outputs(),
    )
    explanation = again.explain()
    assert choices(explanation) == choices(session.explain())
    assert explanation["saved_choices"] == FOLLOWED or not explanation["steps"]
    results = [name for step in explanation["steps"] for name in step["results"]]
    assert len(set(results)) == len(results)


def test_every_command_takes_the_file_under_any_name(conv_model):
    path, feeds = conv_model
    done = call("compile", path, "-o", "model.bin")
    assert (done.stdout, done.stderr) == ("", "wrote model.bin\n")
    np.savez("in.npz", **feeds)
    for model, output in (path, "expected.npy"), ("model.bin", "found.npy"):
        call("run", model, "in.npz", "-o", output)
    assert_identical([np.load("found.npy")], [np.load("expected.npy")])
    call("bench", "model.bin", "--runs", 1)
    call("check", "model.bin")
    assert "followed from the compiled file" in call("explain", "model.bin").stdout
    assert explain(path)["saved_choices"] is None
    call("compile", "model.bin", "-o", "again.fewmul")
    assert Path("again.fewmul").read_bytes() == Path("model.bin").read_bytes()
    assert os.system(f"cat model.bin | '{PROGRAM}' explain /dev/stdin > /dev/null") == 0


def test_the_saved_choice_is_followed_even_if_it_is_not_the_cheapest(conv_model):
    path, feeds = conv_model
    session = fewmul.InferenceSession(path, fusion="none")
    separate = choices(session.explain())
    header, tensors = split(saved(session))
    header["choices"]["fusion"] = "search"
    again = fewmul.InferenceSession(join(header, tensors))
    assert choices(again.explain()) == separate != choices(fewmul.InferenceSession(path).explain())

    header["choices"]["plans"][0]["segments"][0][0]["algorithm"] = "from a later release"
    again = fewmul.InferenceSession(join(header, tensors))
    assert "does not offer" in again.explain()["saved_choices"]["reason"]
    assert_same(again.run(None, feeds), session.run(None, feeds))


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ([], None),
        (["--algorithm", "direct", "--fusion", "none", "--memory-limit", "10M"], None),
        (["--algorithm", "auto"], "algorithm 'direct'"),
        (["--fusion", "search"], "fusion 'none'"),
        (["--memory-limit", "2G"], "lower memory limit"),
        (["--shape", "2,8,12,12"], "none for these shapes"),
        (["--device", "reference"], "reference device"),
    ],
)
def test_options_that_differ_plan_again(conv_model, flags, reason):
    own = "--algorithm", "direct", "--fusion", "none", "--memory-limit", "1G"
    call("compile", conv_model[0], "-o", "m.fewmul", *own)
    explanation = explain("m.fewmul", *flags)
    assert explanation["saved_choices"]["followed"] == (reason is None)
    assert len(explanation["steps"]) == (1 if "search" in flags else 2)
    assert reason is None or reason in explanation["saved_choices"]["reason"]
    assert reason is None or reason in call("explain", "m.fewmul", *flags).stdout


@pytest.mark.parametrize(("threads", "level"), [(3, "portable"), (2, "")])
def test_other_hardware_plans_again(conv_model, monkeypatch, threads, level):
    path, feeds = conv_model
    session = fewmul.InferenceSession(path, threads=3)
    expected = session.run(None, feeds)
    monkeypatch.setenv("FEWMUL_VECTOR_LEVEL", level)
    again = reloaded(session, threads=threads)
    assert_same(again.run(None, feeds), expected)
    assert "hardware" in again.explain()["saved_choices"]["reason"]


def test_choices_are_kept_for_each_shape():
    model, small, large = DENOISE / "denoiser.onnx", "1,3,8,8", "1,3,40,24"
    assert "no plan is made" in call("compile", model, "-o", "none.fewmul").stderr
    assert "add --shape" in refusal("compile", model, "-o", "none.fewmul", "--tune", status=2)
    call("compile", "none.fewmul", "-o", "one.fewmul", "--shape", small)
    call("compile", "one.fewmul", "-o", "two.fewmul", "--shape", large)
    followed = [
        explain(f"{name}.fewmul", "--shape", shape)["saved_choices"]["followed"]
        for name in ("none", "one", "two")
        for shape in (small, large)
    ]
    assert followed == [False, False, True, False, True, True]


def test_both_arms_of_a_branch_are_kept_and_share_their_weights():
    net = Net()
    x, weights = net.op("Relu", net.input(1, 32, 6, 6)), net.const(net.kernel(32, 32, 3, 3))
    arms = (lambda: [net.op("Conv", x, weights)]), (lambda: [net.op("ConvTranspose", x, weights)])
    model, feeds = net.done(*branch(net, net.feed(np.array(True)), *arms))
    onnx.save(model, "if.onnx")
    call("compile", "if.onnx", "-o", "if.fewmul")
    assert Path("if.fewmul").stat().st_size < 1.2 * 32 * 32 * 9 * 4
    session = fewmul.InferenceSession("if.fewmul")
    # The sample condition is false.
    for condition, reason in (False, None), (True, "in 1 of 2 stages"):
        feed = feeds | {"x1": np.array(condition)}
        assert_same(session.run(None, feed), expected_outputs(model, feed))
        explanation = session.explain()
        assert (explanation["saved_choices"]["reason"] or "")[:16] == (reason or "")
        assert explanation["steps"][1]["operands"] == explanation["steps"][0]["results"]


def test_weights_stay_overridable_and_are_stored_once():
    net = Net()
    model, feeds = net.done(net.norm(net.same(net.input(1, 32, 6, 6), 32, 32), 32))
    model.graph.input.append(helper.make_tensor_value_info("w1", onnx.TensorProto.FLOAT, [32]))
    content = saved(fewmul.InferenceSession(model.SerializeToString()))
    assert len(content) < 1.2 * model.ByteSize()
    session = fewmul.InferenceSession(content)
    assert session.explain()["saved_choices"] == FOLLOWED
    assert [port.name for port in session.get_overridable_initializers()] == ["w1"]
    replaced = feeds | {"w1": net.normal(32)}, "the run has replaced weights"
    for feed, reason in (feeds, None), replaced, (feeds, None):
        assert_same(session.run(None, feed), expected_outputs(model, feed))
        assert session.explain()["saved_choices"]["reason"] == reason


def test_a_file_from_the_reference_is_optimised_on_loading():
    net = Net()
    model, _ = net.done(net.norm(net.same(net.input(1, 4, 6, 6), 4, 4), 4))
    session = reloaded(fewmul.InferenceSession(model.SerializeToString(), device="reference"))
    assert [step["operators"] for step in session.explain()["steps"]] == [["Conv"]]
    assert session.explain()["saved_choices"]["reason"] == "the file has none"


@pytest.mark.parametrize(
    "target", ["model.fewmul", "link.fewmul", "weights.bin", "folder", "no/m.fewmul"]
)
def test_saving_replaces_no_input(target):
    with untouched_model("fewmul") as model:
        assert "cannot write" in refusal("compile", model, "-o", target)
        with pytest.raises(fewmul.Error, match="cannot write"):
            fewmul.InferenceSession(model).save(target)


def test_a_failed_write_leaves_the_old_file():
    model = DENOISE / "denoiser.onnx"
    Path("old.fewmul").write_bytes(b"old")
    limited = f"trap '' XFSZ; ulimit -f 8; '{PROGRAM}' compile '{model}' -o old.fewmul 2> log"
    assert os.waitstatus_to_exitcode(os.system(limited)) == 1
    assert "cannot write 'old.fewmul'" in Path("log").read_text()
    assert sorted(os.listdir()) == ["log", "old.fewmul"]
    assert Path("old.fewmul").read_bytes() == b"old"
