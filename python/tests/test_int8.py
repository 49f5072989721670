"""Whole networks in integers on the CPU, from both quantisers, beside ONNX Runtime's own."""

import numpy as np
import onnx
import pytest

import fewmul
from builder import F32, Net, relative_error
from command import call
from compiled_file import reloaded
from int8_layers import S8, U8, Int8Net, Real
from int8_networks import by_fewmul, by_onnxruntime, classifier, samples, segmenter
from oracle import assert_matches, expected_outputs, quantization
from qdq import Wiring, optimised_outputs, quantized, steps_apart

FORMATS = quantization.QuantFormat


def branched():
    """It has only operators that ONNX Runtime's quantiser takes in both of its forms."""
    n = Net("branched")
    x = n.op("Relu", n.conv(n.input(2, 3, 33, 37), 3, 20, 7, strides=[2, 2], pads=[3] * 4))
    x = n.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2])
    x = n.op("Add", x, n.same(n.op("Relu", n.same(x, 20, 24)), 24, 20))
    mean = n.op("AveragePool", x, kernel_shape=[3, 3], pads=[1] * 4)
    x = n.op("Concat", n.same(x, 20, 9, dilation=2), n.conv(mean, 20, 15, 1), axis=1)
    x = n.op("Reshape", n.conv(x, 24, 24, group=24, strides=[2, 2]), n.ints(2, -1))
    return n.done(n.op("Gemm", x, n.const(n.kernel(30, 288)), n.const(n.normal(30)), transB=1))


def gated():
    """SiLU, squeeze and excitation, a split and a resizing, as in EfficientNet and YOLO."""
    n = Net("gated")

    def silu(x):
        return n.op("Mul", x, n.op("Sigmoid", x))

    x = silu(n.same(n.input(2, 3, 16, 20), 3, 24))
    x = n.op("HardSwish", n.conv(x, 24, 24, 5, group=24, pads=[2] * 4))
    squeezed = silu(n.conv(n.op("GlobalAveragePool", x), 24, 6, 1))
    x = n.op("Mul", x, n.op("HardSigmoid", n.conv(squeezed, 6, 24, 1)))
    x = silu(n.conv(x, 24, 32, 1))
    first, second = (n.op("Slice", x, *map(n.ints, (at, at + 16, 1))) for at in (0, 16))
    x = n.op("Concat", first, n.op("Add", second, silu(n.same(second, 16, 16))), axis=1)
    x = n.op("Resize", silu(n.conv(x, 32, 8, 1)), "", n.const([1, 1, 2, 2]), mode="nearest")
    return n.done(n.conv(x, 8, 4))


def transformer():
    n = Net("transformer")

    def linear(x, inputs, outputs):
        product = n.op("MatMul", x, n.const(n.kernel(outputs, inputs).T))
        return n.op("Add", product, n.const(n.normal(outputs)))

    x = n.input(2, 17, 32)
    normal = n.op("LayerNormalization", x, n.const(np.ones(32)), n.const(np.zeros(32)))
    hidden = n.op("Relu", linear(normal, 32, 64))
    return n.done(n.op("Add", x, linear(hidden, 64, 32)))


def steps_of(model, feeds, **options):
    session = fewmul.InferenceSession(model.SerializeToString(), **options)
    return session.run(None, feeds), session.explain()["steps"]


def in_float(steps):
    """The operators of the steps that are not in integers."""
    return {name for step in steps if "int8" not in step["algorithm"] for name in step["operators"]}


QUANTISERS = {
    "ours": by_fewmul,
    "ours, signed": lambda model, feeds: quantized(model, samples(feeds), activations="int8"),
    "QDQ": lambda *case: by_onnxruntime(*case, unsigned=True, per_channel=True),
    "QDQ, signed": by_onnxruntime,
    "QLinear": lambda *case: by_onnxruntime(*case, unsigned=True, quant_format=FORMATS.QOperator),
}


@pytest.mark.parametrize(
    ("build", "quantiser"),
    [(branched, name) for name in QUANTISERS]
    + [(gated, name) for name in QUANTISERS if name != "QLinear"],
)
def test_activations_stay_in_integers(build, quantiser):
    model, feeds = build()
    result = QUANTISERS[quantiser](model, feeds)
    (found,), steps = steps_of(result, feeds)
    assert in_float(steps) == {"QuantizeLinear", "DequantizeLinear"}
    assert sum("int8" not in step["algorithm"] for step in steps) == 2
    assert relative_error(found, expected_outputs(result, feeds)[0]) < 0.02
    for options in {"algorithm": "direct"}, {"algorithm": "winograd", "threads": 3}:
        assert np.array_equal(steps_of(result, feeds, **options)[0][0], found)


def test_convolutions_give_the_bytes_of_onnx_runtimes_integer_kernels():
    n = Net()
    x = n.op("Relu", n.conv(n.input(1, 3, 40, 40), 3, 32, strides=[2, 2]))
    x = n.op("Relu", n.same(n.op("MaxPool", x, kernel_shape=[2, 2]), 32, 48))
    model, feeds = n.done(n.conv(n.conv(x, 48, 48, group=48), 48, 20, 1))
    result = QUANTISERS["QDQ"](model, feeds)
    assert np.array_equal(steps_of(result, feeds)[0][0], optimised_outputs(result, feeds)[0])


@pytest.mark.parametrize("build", [classifier, segmenter, gated, transformer])
def test_check_compares_integer_steps_for_equality(build):
    model, feeds = build()
    result = by_fewmul(model, feeds)
    assert steps_apart(result, feeds) <= 1
    onnx.save(result, "int8.onnx")
    printed = call("check", "int8.onnx").stdout
    assert "exactly in int8" in printed and "MISMATCH" not in printed
    assert all("0.0e0" in line for line in printed.splitlines() if "-int8" in line)


def test_the_quantiser_takes_products_with_any_number_of_rows():
    model, feeds = transformer()
    result = by_fewmul(model, feeds)
    wiring = Wiring(result)
    products = [node for node in result.graph.node if node.op_type == "MatMul"]
    assert [wiring.parameter(node.input[1], np.int8)[2] for node in products] == [1, 1]
    assert {wiring.operand(node.input[0])[2] for node in products} == {np.dtype(np.uint8)}
    (found,), steps = steps_of(result, feeds)
    assert "MatMul" not in in_float(steps)
    for outputs in [found], optimised_outputs(result, feeds):
        assert relative_error(outputs[0], expected_outputs(model, feeds)[0]) < 0.03


def test_the_quantiser_rounds_the_glue_between_layers_but_not_after_them():
    model, feeds = gated()
    result = by_fewmul(model, feeds)
    wiring = Wiring(result)
    for node in result.graph.node:
        if node.op_type in ("Sigmoid", "Mul", "Slice", "Resize"):
            assert wiring.operand(node.input[0]) and wiring.result(node)
    assert relative_error(*(expected_outputs(own, feeds)[0] for own in (result, model))) < 0.05

    n = Net()
    x = n.same(n.input(1, 3, 8, 8), 3, 4)
    x = n.op("Resize", n.op("Mul", x, n.op("Tanh", x)), "", n.const([1, 1, 2, 2]), mode="linear")
    kinds = [node.op_type for node in by_fewmul(*n.done(x)).graph.node]
    assert kinds[-3:] == ["Tanh", "Mul", "Resize"]


@pytest.mark.parametrize("weights", ["QUInt8", "QInt8"])
def test_a_dynamically_quantised_file_multiplies_in_integers(weights):
    model, feeds = classifier()
    onnx.save(model, "float.onnx")
    weight_type = quantization.QuantType[weights]
    quantization.quantize_dynamic("float.onnx", "dynamic.onnx", weight_type=weight_type)
    model = onnx.load("dynamic.onnx")
    kinds = {node.op_type for node in model.graph.node}
    assert {"DynamicQuantizeLinear", "ConvInteger", "MatMulInteger"} <= kinds
    reference = fewmul.InferenceSession("dynamic.onnx", device="reference")
    session = fewmul.InferenceSession("dynamic.onnx")
    (found,), steps = session.run(None, feeds), session.explain()["steps"]
    assert relative_error(found, reference.run(None, feeds)[0]) < 5e-3
    if weights == "QUInt8":  # With the other, ONNX Runtime's own sums may saturate.
        assert relative_error(found, expected_outputs(model, feeds)[0]) < 5e-3
    assert all("int8" in step["algorithm"] for step in steps if step["macs"])
    assert {step["device"] for step in steps} == {"cpu"}
    assert np.array_equal(reloaded(session).run(None, feeds)[0], found)


@pytest.mark.parametrize("values", [[0, 0, 0], [-3, -1, -0.5], [1, 2, 7.5], [-2.5, 0.1, 1]])
def test_dynamic_quantisation_finds_onnx_runtimes_parameters(values):
    n = Net()
    outputs = ["bytes", "scale", "zero"]
    n.nodes.append(onnx.helper.make_node("DynamicQuantizeLinear", [n.feed(F32(values))], outputs))
    assert_matches(*n.done(*outputs), tolerance=0)


def test_a_layer_whose_result_is_needed_in_floats_runs_once():
    n = Int8Net()
    x = n.activation(n.integers(U8, 1, 16, 8, 8), 0.02, 100)
    y = n.layer(x, n.parameter(n.integers(S8, 16, 16, 3, 3), 0.003))
    outputs = y.name, n.rounded(y, U8).name, n.rounded(y, S8, 0.5, 0).name
    found, steps = steps_of(*n.done(*outputs))
    (layer,) = (step for step in steps if step["macs"])
    assert "int8" in layer["algorithm"] and relative_error(found[0], y.value) < 1e-6


def test_weights_that_are_transposed_after_dequantisation_stay_integers():
    n = Int8Net()
    x = n.activation(n.integers(U8, 3, 5, 40), 0.02, 100)
    weights = n.parameter(n.integers(S8, 24, 40), np.linspace(0.001, 0.003, 24))
    y = n.op("MatMul", x.name, n.op("Transpose", weights.name))
    (found,), steps = steps_of(*n.done(y))
    assert relative_error(found, x.value @ weights.value.T) < 1e-6
    assert steps[-1]["algorithm"] == "dense-int8"


def test_a_constant_joins_bytes_as_bytes():
    n = Int8Net()
    x, token = n.activation(n.integers(U8, 1, 4, 8), 0.02, 100), n.normal(1, 1, 8)
    joined = Real(n.op("Concat", n.const(token), x.name, axis=1), np.hstack([token, x.value]))
    y = n.rounded(joined, U8)
    (found,), steps = steps_of(*n.done(y.name))
    assert np.abs(found / y.scale - y.steps).max() <= 0.51 and "Concat" not in in_float(steps)


@pytest.mark.parametrize("shape", [(1, 2, 512, 512), (1, 2, 2, 3, 2, 2)])
def test_a_mean_may_be_large_or_have_many_axes(shape):
    n = Int8Net()
    x = n.activation(n.integers(U8, *shape), 0.02, 0)
    mean = x.value.mean(tuple(range(2, len(shape))), keepdims=True)
    y = n.rounded(Real(n.op("GlobalAveragePool", x.name), mean), U8)
    (found,), steps = steps_of(*n.done(y.name))
    assert np.abs(found / y.scale - y.steps).max() <= 0.51
    assert ("ReduceMean" in in_float(steps)) == (len(shape) > 5)


def test_sums_that_could_overflow_are_left_to_floats():
    n = Int8Net()
    x = n.activation(np.full((1, 70000), 255, U8), 0.02, 0)
    weights = n.parameter(np.tile(S8([-128, 3]), (70000, 1)), 0.003)
    (found,), steps = steps_of(*n.done(n.op("MatMul", x.name, weights.name)))
    assert relative_error(found, x.value @ weights.value) < 1e-4
    assert steps[-1]["declined"][0]["reason"] == "its sums could overflow 32 bits"


def test_a_compiled_file_and_other_instructions_give_the_same_bytes(monkeypatch):
    model, feeds = gated()
    result = by_fewmul(model, feeds)
    session = fewmul.InferenceSession(result.SerializeToString())
    (expected,) = session.run(None, feeds)
    assert np.array_equal(reloaded(session).run(None, feeds)[0], expected)
    for name, value in ("FEWMUL_DOT_PRODUCTS", "0"), ("FEWMUL_VECTOR_LEVEL", "portable"):
        monkeypatch.setenv(name, value)
        assert np.array_equal(steps_of(result, feeds)[0][0], expected)
    monkeypatch.setenv("FEWMUL_DOT_PRODUCTS", "no")
    with pytest.raises(fewmul.Error, match="FEWMUL_DOT_PRODUCTS is 'no', but must be 0 or 1"):
        steps_of(result, feeds)
