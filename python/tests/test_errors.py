"""Bad input gives one clear message, through both front ends."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import fewmul
from builder import F32, Net
from command import PROGRAM, call, refusal


def missing():
    return "cannot read 'model.onnx': No such file or directory"


def not_onnx():
    Path("model.onnx").write_text("<html>Sign in to download this file</html>\n")
    return "'model.onnx': not an ONNX model"


def unsupported_operator():
    net = Net()
    net.save("model.onnx", net.op("Unheard", net.input(3, 3)))
    return "node 'n_unheard0' (Unheard, opset 17): this operator is not supported"


@pytest.mark.parametrize("make", [missing, not_onnx, unsupported_operator])
def test_a_bad_model_gets_the_same_message_everywhere(make):
    expected = make()
    with pytest.raises(fewmul.Error) as caught:
        fewmul.InferenceSession("model.onnx")
    assert expected in str(caught.value)
    for command in "run", "bench", "explain", "check":
        assert refusal(command, "model.onnx") == str(caught.value)


def test_a_wrong_shape_is_set_beside_the_right_one(conv_model):
    path, _ = conv_model
    wrong = np.zeros((1, 3, 12, 12), F32)
    expected = "input 'x0' must be float32[batch, 8, 12, 12], but is float32[1, 3, 12, 12]"
    with pytest.raises(fewmul.Error) as caught:
        fewmul.InferenceSession(path).run(None, {"x0": wrong})
    assert str(caught.value) == expected
    np.save("wrong.npy", wrong)
    for command in "run", "check":
        assert refusal(command, path, "wrong.npy") == f"'wrong.npy': {expected}"
    assert "but --shape says [1, 3, 12, 12]" in refusal("bench", path, "--shape", "1,3,12,12")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"path_or_bytes": 3}, "must be a path or bytes, not int"),
        ({"path_or_bytes": b""}, "not an ONNX model"),
        ({"path_or_bytes": "a\0b"}, "cannot read"),
        ({"sess_options": ["CPUExecutionProvider"]}, "sess_options must be"),
        ({"providers": 5}, "providers must be a list"),
        ({"providers": [()]}, "providers must be a list"),
        ({"device": 0}, "device must be str"),
        ({"threads": -1}, "threads must be a whole number"),
        ({"threads": "2"}, "threads must be a whole number"),
        ({"threads": 10**30}, "threads must be a whole number"),
        ({"threads": 10**6}, "the most is"),
        ({"memory_limit": 0}, "memory_limit must be"),
        ({"memory_limit": "lots"}, "memory_limit must be"),
        ({"precision": "fp8"}, "unknown precision 'fp8'"),
        ({"algorithm": "fft"}, "unknown algorithm 'fft'"),
    ],
)
def test_wrong_session_arguments(conv_model, arguments, message):
    with pytest.raises(fewmul.Error, match=message):
        fewmul.InferenceSession(**{"path_or_bytes": conv_model[0]} | arguments)


@pytest.mark.parametrize(
    ("names", "feed", "message"),
    [
        ("relu1", {}, "output_names must be a list of str, or None, not str"),
        (["y"], {}, "output 'y' is not in the model, whose outputs are 'relu1'"),
        (None, [1], "input_feed must be a dict of arrays, not list"),
        (None, {}, "input 'x0' is missing"),
        (None, {0: 1}, "name must be str, not int"),
        (None, {"x": 1}, "input 'x' is not in the model, whose inputs are 'x0'"),
        (None, {"x0": np.zeros((1, 8, 12, 12))}, r"but is float64\[1, 8, 12, 12\]"),
        (None, {"x0": np.zeros((1, 8, 12, 12), np.int32)}, "but is int32"),
        (None, {"x0": None}, "but is object"),
        (None, {"x0": [[1], [2, 3]]}, "but is no array"),
    ],
)
def test_wrong_run_arguments(conv_model, names, feed, message):
    with pytest.raises(fewmul.Error, match=message):
        fewmul.InferenceSession(conv_model[0]).run(names, feed)


@pytest.mark.parametrize("shapes", [(1, 8), {"x0": 1}, {"x0": [-1]}, {"x0": [1]}, {"x": [1]}])
def test_wrong_explain_arguments(conv_model, shapes):
    with pytest.raises(fewmul.Error, match="must be|is not in the model"):
        fewmul.InferenceSession(conv_model[0]).explain(shapes)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run"], "input 'x0' has no file"),
        (["run", "y=a.npy"], "there is no input 'y'; the model takes 'x0'"),
        (["run", "a.npy", "-o", "out.txt"], "must be a folder, or end in"),
        (["run", "a.npy", "b.npy", "-o", "out.npy"], "name a folder"),
        (["run", "a.npy", "--mean", "1,2"], "one number, or three"),
        (["run", "a.npy", "--std", "0"], "not above 0"),
        (["bench", "--runs", "0"], "--runs"),
        (["bench", "--threads", "100000"], "the most is"),
        (["bench", "--memory-limit", "2X"], "expected a size such as 512M"),
        (["bench", "--memory-limit", "0"], "expected a size such as 512M"),
        (["explain", "--device", "tpu"], "choose from cpu, reference"),
        (["explain", "--shape", "1,eight"], "expected sizes such as"),
        (["explain", "--shape", "y=1"], "there is no input 'y'"),
    ],
)
def test_wrong_usage_exits_with_2(conv_model, arguments, message):
    assert message in refusal(arguments[0], conv_model[0], *arguments[1:], status=2)


def test_no_arguments_show_the_commands():
    assert "explain" in call(status=2).stderr


@pytest.mark.parametrize("command", ["explain", "check", "run"])
def test_a_closed_pipe_ends_the_command_quietly(conv_model, command):
    path, feeds = conv_model
    np.savez("in.npz", **feeds)
    reader, writer = os.pipe()
    os.close(reader)
    arguments = [PROGRAM, command, path, *["in.npz"] * (command == "run")]
    assert subprocess.run(arguments, stdout=writer, stderr=writer).returncode == 1
    assert b"error" not in subprocess.run(arguments, stdout=writer, stderr=subprocess.PIPE).stderr
    os.close(writer)
