"""The models on which other engines have failed, with every algorithm and on the reference."""

import functools

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import fewmul
from builder import F32, Net, relative_error
from int8_networks import by_fewmul
from oracle import assert_matches
from pitfalls import CASES, TWINS

ALGORITHMS = "auto", "direct", "winograd", "winograd-f2", "winograd-f4", "winograd-f6"
EVERY_WAY = [*(("cpu", algorithm) for algorithm in ALGORITHMS), ("reference", None)]


@functools.cache
def expected(name):
    model, feeds = TWINS.get(name, CASES[name])()
    return ReferenceEvaluator(model).run(None, feeds)


@pytest.mark.parametrize(("device", "algorithm"), EVERY_WAY)
@pytest.mark.parametrize("name", CASES)
def test_pitfall(name, device, algorithm):
    model, feeds = CASES[name]()
    external = name == "external_weights"
    onnx.save(model, "model.onnx", save_as_external_data=external, size_threshold=0)
    session = fewmul.InferenceSession("model.onnx", device=device, algorithm=algorithm)
    # Winograd's transforms hold fractions, so only the others can keep sums of signs exact.
    exact = name.startswith("binary") and algorithm in ("direct", None)
    for actual, wanted in zip(session.run(None, feeds), expected(name), strict=True):
        assert actual.dtype == wanted.dtype
        tolerance = 0 if exact else 2e-3 if wanted.dtype == np.float16 else 2e-5
        assert relative_error(actual, wanted) <= tolerance


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("binary")])
def test_binary_networks_are_exact_by_default(name):
    model, feeds = CASES[name]()
    outputs = fewmul.InferenceSession(model.SerializeToString()).run(None, feeds)
    for actual, wanted in zip(outputs, expected(name), strict=True):
        np.testing.assert_array_equal(actual, wanted)


def test_weights_listed_as_inputs_take_the_fast_path():
    model, _ = CASES["initializers_listed_as_inputs"]()
    session = fewmul.InferenceSession(model.SerializeToString(), algorithm="winograd")
    assert any(step["algorithm"].startswith("winograd") for step in session.explain()["steps"])


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("pooled", [False, True])
def test_nan_survives_a_fused_relu(algorithm, pooled):
    net = Net()
    x = net.normal(1, 16, 20, 20)
    x[0, 3, 7, 9] = F32("nan")
    y = net.op("Relu", net.same(net.feed(x), 16, 16))
    y = net.op("MaxPool", y, kernel_shape=[2, 2], strides=[2, 2]) if pooled else y
    path = net.save("model.onnx", y)
    wanted = np.isnan(fewmul.InferenceSession(path, device="reference").run(None, net.feeds)[0])
    actual = np.isnan(fewmul.InferenceSession(path, algorithm=algorithm).run(None, net.feeds)[0])
    assert wanted.any() and np.array_equal(actual, wanted)


@pytest.mark.parametrize("kind", ["MaxPool", "AveragePool", "LpPool"])
@pytest.mark.parametrize("sides", [(1, 9), (8, 1), (1, 1), (2, 2)])
@pytest.mark.parametrize(("kernel", "pad"), [(2, 0), (3, 0), (5, 1)])
def test_a_map_that_is_a_little_smaller_than_its_pool_has_one_window(kind, sides, kernel, pad):
    """Text recognisers meet this in narrow crops."""
    net = Net()
    x = net.op("Relu", net.same(net.input(1, 32, *sides), 32, 32))
    window = {"kernel_shape": [kernel] * 2, "strides": [min(kernel, 3)] * 2, "pads": [pad] * 4}
    model, feeds = net.done(net.same(net.op(kind, x, **window), 32, 8))
    for options in {"device": "reference"}, {}, {"algorithm": "winograd"}:
        assert_matches(model, feeds, **options)
    int8 = by_fewmul(model, feeds).SerializeToString()
    cpu, reference = (fewmul.InferenceSession(int8, device=own) for own in ("cpu", "reference"))
    assert relative_error(cpu.run(None, feeds)[0], reference.run(None, feeds)[0]) < 0.02
