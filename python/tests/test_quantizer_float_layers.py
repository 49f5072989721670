"""`keep_float` and `max_error`, in Python and in the command."""

import itertools
import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import fewmul
from builder import F32, Net, relative_error
from command import call, refusal
from oracle import expected_outputs
from qdq import Wiring, checked
from small_networks import unit


class Case:
    """Six layers with float code between them. The third and the fifth lose much to rounding."""

    def __init__(self):
        net = Net()
        x, self.layers = net.input(8, 8, 10, 10), []
        for offset in 0, 0, 60, 0, 100, 0:
            # Rotations pass each error on at its size.
            weights = np.linalg.qr(net.normal(8, 8)).Q[..., None, None]
            x = net.op("Conv", x, net.const(weights), net.const([offset] * 8))
            self.layers.append(f"n_{x}")
            x = net.op("Sub", net.op("Neg", x), net.const(-offset))
        self.model, self.feeds = net.done(x)

    def quantize(self, **options):
        return fewmul.quantize(self.model.SerializeToString(), [self.feeds], threads=1, **options)

    def error(self, result):
        """Of the worst channel, in ONNX Runtime."""
        models = checked(result.onnx), self.model
        found, expected = (expected_outputs(m, self.feeds)[0].swapaxes(0, 1) for m in models)
        return max(map(relative_error, found, expected))

    def arguments(self):
        onnx.save(self.model, "model.onnx")
        np.savez("samples.npz", **self.feeds)
        return "quantize", "model.onnx", "--calibration", "samples.npz", "-o", "out.onnx"


@pytest.fixture
def case():
    return Case()


def reasons(report):
    return {layer["nodes"][0]: layer["reason"] for layer in report["float_layers"]}


def test_a_named_layer_keeps_its_weights(case):
    kept = case.layers[2::2]
    result = case.quantize(keep_float=iter(kept))
    assert reasons(result.report) == dict.fromkeys(kept, "requested")
    assert case.error(result) < case.error(case.quantize()) / 2
    model, original = checked(result.onnx), Wiring(case.model)
    for ours, theirs in zip(
        *([node for node in m.graph.node if node.op_type == "Conv"] for m in (model, case.model)),
        strict=True,
    ):
        weights = Wiring(model).constants.get(ours.input[1])
        assert np.array_equal(weights, original.constants[theirs.input[1]]) == (theirs.name in kept)


@pytest.mark.parametrize("name", ["n_conv0", "n_batchnormalization1", "n_relu2"])
def test_any_node_of_a_layer_names_it(name):
    net = Net()
    x = net.op("Relu", net.norm(net.same(net.input(2, 8, 6, 6), 8, 8), 8))
    model, feeds = net.done(unit(net, x, 8, 4))
    report = fewmul.quantize(model.SerializeToString(), [feeds], keep_float=name).report
    assert reasons(report) == {"n_conv0": "requested"} and len(report["layers"]) == 1


def test_a_node_that_is_in_float_anyway_changes_nothing(case):
    assert case.quantize(keep_float=["n_neg1"]) == case.quantize()


def test_a_named_layer_may_meet_infinities():
    net = Net()
    first = net.op(
        "Conv", net.op("Log", net.feed(np.zeros((1, 1, 4, 4), F32))), net.const([[[[2]]]])
    )
    model, feeds = net.done(unit(net, net.op("Tanh", first), 1, 4))
    result = fewmul.quantize(model.SerializeToString(), [feeds], keep_float=f"n_{first}")
    found, expected = (expected_outputs(m, feeds)[0] for m in (checked(result.onnx), model))
    assert relative_error(found, expected) < 0.02


@pytest.mark.parametrize("limit", [0.5, 0.12, 0.06, 0.03, 0.02])
def test_the_fewest_layers_meet_a_limit(case, limit):
    result = case.quantize(max_error=limit)
    kept = reasons(result.report)
    assert result.report["outputs"][0]["error"] <= limit and case.error(result) < 1.05 * limit
    assert set(kept.values()) <= {"error_limit"}
    assert result.onnx == case.quantize(keep_float=kept).onnx
    for size in range(len(kept)):
        for fewer in itertools.combinations(case.layers, size):
            assert case.quantize(keep_float=fewer).report["outputs"][0]["error"] > limit


def test_a_limit_finds_both_sides_of_a_coarse_tensor():
    """A tensor is rounded as long as the layer before it or the one after it is quantised."""
    net = Net()
    x = unit(net, net.input(8, 8, 10, 10), 8, 8)
    before = net.op("Conv", x, net.const(net.kernel(8, 8, 1, 1)), net.const([100] * 8))
    weights = net.kernel(8, 8, 1, 1)
    after = net.op("Conv", before, net.const(weights), net.const(-100 * weights.sum((1, 2, 3))))
    model, feeds = net.done(unit(net, after, 8, 4, activation=None))
    report = fewmul.quantize(model.SerializeToString(), [feeds], max_error=0.05).report
    assert list(reasons(report)) == [f"n_{before}", f"n_{after}"]


def test_a_limit_adds_to_the_named_layers(case):
    result = case.quantize(keep_float=case.layers[:1], max_error=0.06)
    assert reasons(result.report) == {
        case.layers[0]: "requested",
        case.layers[2]: "error_limit",
        case.layers[4]: "error_limit",
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep_float": ["n_conv0", "other"]}, "the model has no node 'other' to keep in float"),
        ({"keep_float": ""}, "the model has no node ''"),
        ({"keep_float": [3]}, r"keep_float must be names of nodes, not \[3\]"),
        ({"keep_float": None}, "keep_float must be names of nodes, not None"),
        ({"keep_float": Case().layers}, "every layer would stay in float"),
        ({"max_error": 1e-6}, "met only if every layer stays in float"),
        ({"max_error": 0}, "must be a finite number above 0, not 0"),
        ({"max_error": np.nan}, "must be a finite number above 0, not NaN"),
        ({"max_error": "2%"}, "max_error must be a number, not '2%'"),
    ],
)
def test_bad_options_are_refused(case, options, message):
    with pytest.raises(fewmul.Error, match=message):
        case.quantize(**options)


@pytest.mark.parametrize(
    "names", [["n_conv0,n_conv3"], ["n_conv0", "n_conv3"], ["n_conv0", "--keep-float", "n_conv3"]]
)
@pytest.mark.parametrize("limit", ["0.06", "6%"])
def test_the_command_gives_what_python_gives(case, names, limit):
    flags = "--keep-float", *names, "--max-error", limit, "--threads", 1, "--json"
    done = call(*case.arguments(), *flags)
    expected = case.quantize(keep_float=["n_conv0", "n_conv3"], max_error=0.06)
    assert Path("out.onnx").read_bytes() == expected.onnx
    assert json.loads(done.stdout) == expected.report


def test_the_command_says_what_stays_in_float_and_which_part_is_worst(case):
    case.model.graph.node[0].name = "a,b"
    lines = call(*case.arguments(), "--keep-float", "a,b", "--max-error", "6%").stdout.splitlines()
    words = [" ".join(line.split()) for line in lines]
    assert "Conv - --keep-float names it a,b" in words
    assert f"Conv - --max-error needs it {case.layers[4]}" in words
    row = words[words.index("output error whole worst part") + 1]
    assert row.endswith(f", :, :] from {case.layers[5]}")


@pytest.mark.parametrize(
    ("flags", "message", "status"),
    [
        (["--keep-float", "n_conv0,other"], "the model has no node 'other'", 1),
        (["--max-error", "1e-6"], "met only if every layer stays in float", 1),
        (["--max-error", "0"], "it must be a number above 0", 2),
        (["--max-error", "nan%"], "it must be a number above 0", 2),
    ],
)
def test_the_command_refuses_bad_options_and_writes_nothing(case, flags, message, status):
    assert message in refusal(*case.arguments(), *flags, status=status)
    assert not Path("out.onnx").exists()
