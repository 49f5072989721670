"""What the command says: of idle inputs and flags, of sizes that it refuses, and of names."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from PIL import Image

import fewmul
from builder import F32, Net
from command import PROGRAM, call, echo_model, fed, refusal


def weighted(dtype, ir=8):
    """Saves x0 + w0, where the weight is ones and is listed as an input."""
    net = Net(ir=ir)
    y = net.op("Add", net.feed(np.zeros(2, dtype)), net.const([1, 1], dtype))
    net.inputs.append(helper.make_tensor_value_info("w0", net.weights[0].data_type, [2]))
    return net.save("model.onnx", y)


def test_a_float16_weight_is_overridden():
    model, feeds = weighted(np.float16), {"x0": np.float16([1, 2]), "w0": np.float16([5, 7])}
    (expected,) = onnxruntime.InferenceSession(model).run(None, feeds)
    assert expected.tolist() == [6, 9]
    np.savez("in.npz", **feeds)
    call("compile", model, "-o", "model.fewmul")
    for path in model, "model.fewmul":
        (found,) = fewmul.InferenceSession(path).run(None, feeds)
        for actual in found, fed(path, "in.npz"), fed(path, "in.npz", "--device", "reference"):
            np.testing.assert_array_equal(actual, expected, strict=True)


def test_a_pb_tensor_overrides_the_weight_that_it_names():
    np.save("x.npy", F32([1, 2]))
    onnx.save_tensor(numpy_helper.from_array(F32([5, 7]), "w0"), "w.pb")
    assert fed(weighted(F32), "x.npy", "w.pb").tolist() == [6, 9]


@pytest.mark.parametrize(("ir", "key"), [(3, "w0"), (8, "W0")])
def test_an_array_that_overrides_nothing_is_named(ir, key):
    np.savez("in.npz", x0=F32([1, 2]), **{key: F32([5, 7])})
    done = call("run", weighted(F32, ir), "in.npz", "in.npz")
    assert done.stderr.count(f'arrays ["{key}"] are not used') == 1


@pytest.mark.parametrize(
    ("line", "flag"),
    [
        ("run in.npy --mean 0.5", "--mean"),
        ("run in.png --filter bicubic", "--filter"),
        ("run in.png --shape 1,3,8,8 --fit stretch --crop-fraction 0.5", "--crop-fraction"),
        ("run in.png -o out.npy --stretch", "--stretch"),
        ("run in.png -o out.npy --output-kind picture", "--output-kind"),
        ("run in.png --device reference --precision fp16", "--precision"),
        ("run in.png --device reference --algorithm winograd", "--algorithm"),
        ("run in.png --fusion greedy --tune", "--tune"),
        ("check --shape 1,3,8,8 --std 2", "--std"),
        ("quantize --calibration in.npy --divisor 2 -o out.onnx", "--divisor"),
    ],
)
def test_a_flag_without_effect_is_named(line, flag):
    net = Net()
    net.save("model.onnx", net.same(net.input(1, 3, 8, 8, dims=[1, 3, "h", "w"]), 3, 3))
    np.save("in.npy", net.feeds["x0"])
    Image.new("RGB", (8, 8)).save("in.png")
    command, *rest = line.split()
    notes = call(command, "model.onnx", *rest).stderr
    assert notes.count("has no effect") == 1 and f"note: {flag} has no effect" in notes


def test_misspelt_metadata_and_skipped_pictures_are_named():
    os.mkdir("photos")
    for name in "a.png", "b.gif", "c.gif":
        Image.new("RGB", (8, 8)).save(f"photos/{name}")
    notes = call("run", echo_model(1, 3, 8, 8, means="0.5"), "photos").stderr
    assert "fewmul.means is not used" in notes and "using --divisor 255 --mean 0" in notes
    assert notes.count("the .gif files in 'photos' are skipped") == 1


@pytest.mark.parametrize(
    "line",
    [
        "bench --shape 1,3,10000,10000",
        "bench --shape 1,3,10000,10000 --device reference",
        "check --shape 1,3,10000,10000",
        "check small.png --shape 1,3,10000,10000",
        "check huge.npy",
        "run small.png --shape 1,3,10000,10000",
        "run huge.npy",
        "quantize --calibration small.png --shape 1,3,10000,10000 -o out.onnx",
    ],
)
def test_a_size_is_refused_before_it_is_filled(line):
    net = Net()
    net.save("model.onnx", net.conv(net.input(1, 3, 8, 8, dims=[1, 3, "h", "w"]), 3, 48))
    Image.new("RGB", (8, 8)).save("small.png")
    # A sparse file: the input would take 1.2 GB, and the output is over the limit of elements.
    np.lib.format.open_memmap("huge.npy", "w+", F32, (1, 3, 10_000, 10_000))
    command, *rest = line.split()
    # Under this limit on its data, filling the input would abort the command.
    limited = ["sh", "-c", 'ulimit -d 600000; exec "$@"', "sh", PROGRAM]
    arguments = [*limited, command, "model.onnx", *rest, "--threads", "1"]
    done = subprocess.run(arguments, capture_output=True, text=True)
    assert done.returncode == 1 and "n_conv0" in done.stderr, done.stderr


AWKWARD = "a\x1b[31m\nb\x9b\u202ec"
SPELT = r"a\u{1b}[31m\nb\u{9b}\u{202e}c"


def awkward_model(operator="Relu"):
    """Saves a model for pictures whose node, input, output and free size all have awkward names."""
    net = Net()
    model, _ = net.done(net.op(operator, net.input(1, 3, 8, 8, dims=[AWKWARD, 3, 8, 8])))
    (node,), graph = model.graph.node, model.graph
    node.name = AWKWARD
    node.input[0] = graph.input[0].name = f"{AWKWARD}x"
    node.output[0] = graph.output[0].name = f"{AWKWARD}y"
    onnx.save(model, "model.onnx")
    return "model.onnx"


def assert_text(printed):
    assert SPELT in printed
    assert printed.replace("\n", "").isprintable() and "[31m\n" not in printed


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (["run", "in.npy"], 0),
        (["run", f"{AWKWARD}.npy", "in.npy"], 0),
        (["run", "wrong.npy"], 1),
        (["run", f"{AWKWARD}.none"], 1),
        (["run"], 2),
        (["check", f"{AWKWARD}.npy"], 0),
        (["explain"], 0),
        (["compile", "-o", f"{AWKWARD}.fewmul"], 0),
    ],
)
def test_names_are_printed_as_text(arguments, status):
    for name in "in", AWKWARD:
        np.save(name + ".npy", np.ones((1, 3, 8, 8), F32))
    np.save("wrong.npy", F32([1]))
    done = call(arguments[0], awkward_model(), *arguments[1:], status=status)
    assert_text(done.stdout + done.stderr)


def test_a_list_of_unsupported_nodes_keeps_a_line_for_each():
    message = refusal("explain", awkward_model("Unheard"))
    assert_text(message)
    assert len(message.splitlines()) == 2


def test_json_keeps_names_whole_and_harmless():
    printed = call("explain", awkward_model(), "--json").stdout
    assert printed.isascii() and json.loads(printed)["steps"][0]["nodes"] == [AWKWARD]


def test_labels_and_derived_names_are_text():
    np.save("scores.npy", F32([[0, 1]]))
    Path("labels.txt").write_text("ant\nn01\tbee\x1b[2J\n")
    printed = call("run", echo_model(1, 2), "scores.npy", "--labels", "labels.txt").stdout
    assert r"n01 bee\u{1b}[2J" in printed
    Image.new("RGB", (8, 8)).save("in\x1b\n.png")
    assert call("run", awkward_model(), "in\x1b\n.png").stdout == "wrote in__-a__31m_b__cy.png\n"
