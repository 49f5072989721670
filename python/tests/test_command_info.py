"""What the command says of a model, of results that are no arrays, and of unsuitable sizes."""

import json
from pathlib import Path

import numpy as np
import onnx
from PIL import Image

from builder import F32, Net
from command import call, echo_model, refusal
from graphs import normal, parsed, pieces, refinement


def test_info_lists_ports_and_operators_of_onnx_and_compiled_files():
    onnx.save(refinement(), "model.onnx")
    text = call("info", "model.onnx").stdout
    assert "float32[1, 8, 6, 6]" in text and text.endswith("fewmul runs this model\n")
    call("compile", "model.onnx", "-o", "model.fewmul")
    for path in "model.onnx", "model.fewmul":
        info = json.loads(call("info", path, "--json").stdout)
        assert [port["name"] for port in info["inputs"]] == ["x", "count", "bound"]
        assert (info["runs"], info["operators"]["Loop"], info["operators"]["Conv"]) == (True, 1, 1)


def test_info_describes_a_model_that_is_refused():
    model = parsed("(string[1] x) => (float[1] y) { a = Odd(x) y = Odd(a) }")
    model.graph.node[0].name = "line\nbreak\x1b"
    onnx.save(model, "model.onnx")
    text = call("info", "model.onnx").stdout
    assert "does not run this model" in text and "2 nodes like node 'line\\nbreak\\u{1b}'" in text
    info = json.loads(call("info", "model.onnx", "--json").stdout)
    assert (info["runs"], info["operators"]) == (False, {"Odd": 2})
    Path("text.onnx").write_text("<html>")
    assert "web page" in refusal("info", "text.onnx")


def test_bench_and_check_take_the_inputs_that_decide_the_work():
    onnx.save(refinement(), "model.onnx")
    np.savez("in.npz", x=normal(1, 8, 6, 6), count=3, bound=F32(1e9))
    timings = json.loads(
        call("bench", "model.onnx", "in.npz", "--runs", 2, "--json", "--profile").stdout
    )
    assert timings["runs"] == 2 and any("Conv" in step["operators"] for step in timings["steps"])
    assert "match the reference" in call("check", "model.onnx", "in.npz").stdout
    assert "one run, not of 2" in refusal("bench", "model.onnx", "in.npz", "in.npz", status=2)


def test_check_gives_both_sides_the_same_random_numbers():
    onnx.save(
        parsed("(float[9] x) => (float[9] y) { n = RandomNormalLike(x) y = Add(x, n) }"),
        "model.onnx",
    )
    assert "match the reference" in call("check", "model.onnx").stdout


def test_sequences_and_maps_are_written_as_json_or_as_arrays():
    onnx.save(pieces(), "model.onnx")
    np.save("x.npy", F32([[0.1, np.nan], [-np.inf, 4]]))
    call("run", "model.onnx", "x.npy", "-o", "out.json")
    assert json.loads(Path("out.json").read_text()) == {
        "rows": [[[0.1, "NaN"]], [["-Infinity", 4]]],
        "scores": [{"cat": 0.1, "dog": "NaN"}, {"cat": "-Infinity", "dog": 4}],
    }
    call("run", "model.onnx", "x.npy", "-o", "out.npz")
    assert list(np.load("out.npz")) == ["rows.0", "rows.1", "scores"]


def test_json_keeps_every_digit_of_an_integer():
    np.save("x.npy", np.int64([2**63 - 1, -1]))
    call("run", echo_model(2, dtype=np.int64), "x.npy", "-o", "out.json")
    assert list(json.loads(Path("out.json").read_text()).values()) == [[2**63 - 1, -1]]


def test_a_size_that_does_not_suit_is_answered_with_one_that_does():
    net = Net()
    x = net.input(1, 3, 32, 32, dims=[1, 3, "height", "width"])
    coarse = net.op("MaxPool", x, kernel_shape=[32, 32], strides=[32, 32])
    path = net.save(
        "model.onnx", net.op("Add", x, net.op("Resize", coarse, "", net.const([1, 1, 32, 32])))
    )
    Image.new("RGB", (100, 59)).save("photo.png")
    message = refusal("run", path, "photo.png")
    assert "A picture of 96x64 would suit the model; --shape 1,3,64,96 resizes it" in message
    call("run", path, "photo.png", "--shape", "1,3,64,96")


def test_commands_take_optional_inputs_and_sequences_of_results():
    text = """(float[2, 2] x, optional(float[2]) extra) => (seq(float[1, 2]) rows, bool given) {
        parts = SplitToSequence(x)
        rows = SequenceMap<body = each(float[1, 2] a) => (float[1, 2] b) { b = Neg(a) }>(parts)
        given = OptionalHasElement(extra)
    }"""
    onnx.save(parsed(text), "model.onnx")
    np.save("x.npy", normal(2, 2))
    call("run", "model.onnx", "x=x.npy", "-o", "out.npz")
    assert not np.load("out.npz")["given"]
    assert "no plan" not in call("compile", "model.onnx", "-o", "model.fewmul").stderr
