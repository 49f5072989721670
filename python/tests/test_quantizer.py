"""`fewmul.quantize`: the layout and the accuracy of what it writes, and what it refuses."""

import os

import numpy as np
import onnx
import pytest

import fewmul
from builder import F32, Net, relative_error
from compiled_file import saved
from oracle import expected_outputs
from qdq import Wiring, assert_layout, checked, optimised_outputs, quantized, steps_apart
from random_graphs import random_graph
from small_networks import classify, dilated_linknet, inception, mobilenet, resnet, unit, vgg

GRAPHS = int(os.environ.get("FEWMUL_TEST_GRAPHS", 200))


def kinds(model):
    return [node.op_type for node in model.graph.node if "uantizeLinear" not in node.op_type]


def error_of(result, model, feeds):
    """Both run in ONNX Runtime, so that a fault of ours cannot cancel out."""
    return relative_error(expected_outputs(result, feeds)[0], expected_outputs(model, feeds)[0])


@pytest.mark.parametrize("activations", ["int8", "uint8"])
@pytest.mark.parametrize("build", [vgg, resnet, inception, mobilenet, dilated_linknet])
def test_a_network(build, activations):
    net = Net(build.__name__)
    model, feeds = net.done(build(net, net.input(2, 3, 40, 48, dims=["batch", 3, 40, 48])))
    result = quantized(model, [{"x0": net.normal(16, 3, 40, 48)}], activations=activations)
    assert_layout(result, activations)
    assert kinds(result) == kinds(model)
    assert steps_apart(result, feeds) <= 1
    assert error_of(result, model, feeds) < 0.06

    (found,), other = expected_outputs(result, feeds), {"x0": net.normal(2, 3, 40, 48)}
    assert relative_error(expected_outputs(result, other)[0], found) > 0.01
    assert relative_error(optimised_outputs(result, feeds)[0], found) < 0.03


def test_onnx_runtime_can_optimise_around_a_transpose():
    net = Net()
    x = net.op("Transpose", net.same(net.input(1, 8, 6, 6), 8, 4), perm=[0, 2, 3, 1])
    model, feeds = net.done(net.op("Softmax", net.op("Reshape", x, net.ints(1, -1, 2))))
    (found,) = optimised_outputs(quantized(model, [feeds]), feeds)
    assert relative_error(found, expected_outputs(model, feeds)[0]) < 0.03


def dense(n, x, bias, swapped=False):
    y = n.op("MatMul", n.op("Flatten", x), n.const(n.kernel(9, 288).T))
    return n.op("Relu", n.op("Add", *(y, n.const(bias))[:: -1 if swapped else 1]))


def pruned(n, x, factor):
    """A filter that is next to nothing beside its bias."""
    weights = n.kernel(4, 8, 3, 3)
    weights[1] *= F32(factor)
    return n.op("Conv", x, n.const(weights), n.const([0.5, 3, 0, -1]))


LAYERS = {
    "no bias": lambda n, x: n.op("Conv", x, n.const(n.kernel(4, 8, 3, 3))),
    "batch norm": lambda n, x: n.op("Relu", n.norm(n.same(x, 8, 8), 8)),
    "padded": lambda n, x: n.conv(n.op("Pad", x, n.ints(0, 0, 1, 1, 0, 0, 1, 1)), 8, 4),
    "grouped": lambda n, x: n.conv(x, 8, 6, group=2),
    "transposed": lambda n, x: n.deconv(x, 8, 5, strides=[2, 2]),
    "transposed, grouped": lambda n, x: n.deconv(x, 8, 6, group=2, strides=[2, 2]),
    "transposed, depthwise": lambda n, x: n.deconv(x, 8, 8, group=8),
    "one axis": lambda n, x: n.op(
        "Conv", n.op("Reshape", x, n.ints(0, 8, 36)), n.const(n.kernel(4, 8, 3))
    ),
    "zero filter": lambda n, x: pruned(n, x, 0),
    "tiny filter": lambda n, x: pruned(n, x, 1e-12),
    "matmul": lambda n, x: n.op("MatMul", n.op("Flatten", x), n.const(n.kernel(288, 9))),
    "matmul, bias": lambda n, x: dense(n, x, n.normal(9)),
    "matmul, row first": lambda n, x: dense(n, x, n.normal(1, 9), swapped=True),
    "matmul, scalar": lambda n, x: dense(n, x, 0.5),
    "gemm": lambda n, x: n.op(
        "Gemm", n.op("Flatten", x), n.const(n.kernel(288, 9)), n.const(n.normal(9)), beta=2.0
    ),
    "average": lambda n, x: n.op("AveragePool", x, kernel_shape=[3, 3], pads=[1] * 4),
    "mean": lambda n, x: n.op("ReduceMean", n.op("Abs", x), axes=[-1, -2], keepdims=0),
    "doubled": lambda n, x: n.op("Add", x, x),
    "concat of the input": lambda n, x: n.op("Concat", x, n.same(x, 8, 4), axis=1),
    "clamp after pooling": lambda n, x: n.op(
        "Relu", n.op("MaxPool", n.same(x, 8, 4), kernel_shape=[2, 2])
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer(name):
    net = Net(name)
    model, feeds = net.done(LAYERS[name](net, net.input(4, 8, 6, 6)))
    result = quantized(model, [{"x0": net.normal(32, 8, 6, 6)}, feeds])
    assert_layout(result)
    assert not {"Mul", "Pad", "BatchNormalization"} & set(kinds(result))
    assert steps_apart(result, feeds) <= 1
    assert error_of(result, model, feeds) < 0.03


def uneven_pair(n, x, between):
    """Two layers, with channels between them whose sizes differ by up to a hundred times."""
    sizes = np.geomspace(0.1, 10, 8)
    x = n.op("Conv", x, n.const(n.kernel(8, 8, 3, 3) * sizes[:, None, None, None]))
    return x, n.op("Conv", between(x), n.const(n.kernel(8, 8, 1, 1) / sizes[:, None, None]))


def test_small_channels_with_large_weights_are_not_lost():
    net = Net()
    pool = lambda x: net.op("MaxPool", net.op("Relu", x), kernel_shape=[2, 2])  # noqa: E731
    model, feeds = net.done(uneven_pair(net, net.input(4, 8, 16, 16), pool)[1])
    assert error_of(quantized(model, [feeds]), model, feeds) < 0.03


@pytest.mark.parametrize("reader", [None, "Tanh"])
def test_a_tensor_that_float_code_reads_keeps_its_values(reader):
    net = Net()
    inner, last = uneven_pair(net, net.input(4, 8, 16, 16), lambda x: x)
    model, feeds = net.done(net.op(reader, inner) if reader else inner, last)
    assert error_of(quantized(model, [feeds]), model, feeds) < (0.15 if reader else 0.04)


@pytest.mark.parametrize("is_output", [False, True])
def test_a_branch_has_no_range_for_what_the_relu_after_its_addition_erases(is_output):
    net = Net()
    x = net.input(4, 8, 8, 8)
    # An output keeps its whole range, so with -200 it would stay in float.
    bias = net.const([-10 if is_output else -200] + [0] * 7)
    branch = net.op("Conv", x, net.const(net.kernel(8, 8, 1, 1)), bias)
    y = net.op("Relu", net.op("Add", branch, x))
    model, feeds = net.done(*(branch,) * is_output, y)
    result = fewmul.quantize(model.SerializeToString(), [feeds])
    assert error_of(checked(result.onnx), model, feeds) < 0.03
    assert result.report["layers"][0]["error"] < 0.03


def test_the_rounding_errors_of_a_kernel_cancel():
    net = Net()
    weights = net.kernel(4, 8, 5, 5)
    model, feeds = net.done(net.op("Conv", net.input(1, 8, 6, 6), net.const(weights)))
    result = quantized(model, [feeds])
    (conv,) = (node for node in result.graph.node if node.op_type == "Conv")
    steps, scales, _ = Wiring(result).parameter(conv.input[1], np.int8)
    errors = steps - weights / scales[:, None, None, None]
    assert np.abs(errors).max() < 1 and np.abs(errors.sum((2, 3))).max() < 0.501


@pytest.mark.parametrize("activation", ["Relu", "Relu6"])
def test_few_samples_leave_room_for_larger_values_up_to_a_clip(activation):
    net = Net()
    x = unit(net, net.feed(net.normal(2, 8, 6, 6) * 3), 8, 8, activation=activation)
    model, feeds = net.done(net.conv(x, 8, 4), x)
    scale, _, _ = Wiring(quantized(model, [feeds])).operand(x)
    largest = expected_outputs(model, feeds)[1].max()
    assert scale * 255 == pytest.approx(6 if activation == "Relu6" else 2 * largest, rel=0.02)


def test_random_graphs():
    refused = 0
    for seed in range(GRAPHS):
        model, feeds = random_graph(seed)
        source = model.SerializeToString()
        try:
            result = fewmul.quantize(source, [feeds], threads=1)
        except fewmul.Error as error:
            assert "nothing to quantise" in str(error), seed
            refused += 1
            continue
        checked(result.onnx)
        expected = fewmul.InferenceSession(source, threads=1).run(None, feeds)
        found = fewmul.InferenceSession(result.onnx, threads=1).run(None, feeds)
        errors = list(map(relative_error, found, expected))
        assert max(errors) < 0.2, seed
        # Some graphs reduce over their batch, so that its samples alone give other results.
        if result.report["samples"] == 1:
            reported = [output["whole_error"] for output in result.report["outputs"]]
            assert reported == pytest.approx(errors, 0.1, 1e-4), seed
    assert refused < GRAPHS / 4


@pytest.fixture
def classifier():
    """The content of a small model with a free batch, and sixteen samples."""
    net = Net()
    x = unit(net, net.input(16, 3, 8, 8, dims=["batch", 3, 8, 8]), 3, 8)
    model, feeds = net.done(classify(net, x, 512), metadata={"fewmul.mean": "0.5"})
    return model.SerializeToString(), feeds["x0"]


def test_the_report_has_each_layer_and_each_output(classifier):
    source, samples = classifier
    result = fewmul.quantize(source, [{"x0": samples}])
    report, model = result.report, checked(result.onnx)
    assert (report["samples"], report["measured_samples"]) == (16, 8)
    conv, flatten, gemm = report["layers"]
    assert (conv["nodes"], conv["operators"]) == (["n_conv0", "n_relu1"], ["Conv", "Relu"])
    assert (gemm["nodes"], gemm["operators"]) == (["n_gemm3"], ["Gemm"])
    assert flatten["weight_error"] is None and 0 < conv["weight_error"] < 0.01
    assert 0 < gemm["rounding_error"] < gemm["error"] == report["outputs"][0]["whole_error"]
    assert Wiring(model).operand("gemm3")[:2] == (F32(gemm["scale"]), gemm["zero_point"])
    measured = error_of(model, onnx.load_from_string(source), {"x0": samples[::2]})
    assert gemm["error"] == pytest.approx(measured, rel=0.05)


def test_ports_and_metadata_are_kept(classifier):
    source, samples = classifier
    session = fewmul.InferenceSession(fewmul.quantize(source, [{"x0": samples}]).onnx)
    assert session.get_inputs() == fewmul.InferenceSession(source).get_inputs()
    assert session.get_modelmeta().custom_metadata_map == {"fewmul.mean": "0.5"}
    assert session.run(["gemm3"], {"x0": samples[:3]})[0].shape == (3, 10)


def test_the_file_depends_only_on_the_model_and_the_samples(classifier):
    source, samples = classifier
    expected = fewmul.quantize(source, [{"x0": samples}]).onnx
    assert fewmul.quantize(source, ({"x0": x[None]} for x in samples)).onnx == expected
    assert fewmul.quantize(source, [{"x0": samples[:, None]}]).onnx == expected
    compiled = saved(fewmul.InferenceSession(source))
    assert fewmul.quantize(compiled, [{"x0": samples}]).onnx == expected


@pytest.mark.parametrize("size", [0, 1e-30, 1e30])
def test_extreme_samples_give_finite_scales(classifier, size):
    source, samples = classifier
    feeds = {"x0": samples * F32(size)}
    model, result = onnx.load_from_string(source), fewmul.quantize(source, [feeds])
    assert_layout(checked(result.onnx))
    assert error_of(checked(result.onnx), model, feeds) < 0.05


def test_a_mask_of_infinities_stays_in_float():
    net = Net()
    scores, mask = classify(net, net.input(1, 8), 8), net.op("Log", net.feed(F32([[1, 0] * 5])))
    model, feeds = net.done(net.op("Softmax", net.op("Add", scores, mask)))
    (found,) = expected_outputs(quantized(model, [feeds]), feeds)
    assert not found[0, 1::2].any() and found.sum() == pytest.approx(1)


def test_weights_that_are_listed_as_inputs_become_constants():
    net = Net()
    model, feeds = net.done(net.same(net.input(1, 8, 6, 6), 8, 4))
    model.graph.input.append(onnx.helper.make_tensor_value_info("w1", onnx.TensorProto.FLOAT, [4]))
    result = quantized(model, [feeds])
    assert [port.name for port in result.graph.input] == ["x0"]
    assert error_of(result, model, feeds) < 0.03
    with pytest.raises(fewmul.Error, match="input 'w1' is not one that calibration feeds"):
        quantized(model, [feeds | {"w1": net.normal(4)}])


GOOD = np.ones((2, 3, 8, 8), F32)


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        ([], "there are no calibration samples"),
        ([{"x0": GOOD[:0]}], "there are no calibration samples"),
        ({"x0": GOOD}, "must be an iterable of dicts of arrays, not dict"),
        ("photos", "must be an iterable of dicts of arrays, not str"),
        (None, "must be an iterable of dicts of arrays, not NoneType"),
        ([GOOD], "each calibration sample"),
        ([{}], "input 'x0' is missing"),
        ([{"x0": GOOD, "x1": GOOD}], "'x1'"),
        ([{"x0": GOOD[:, :2]}], r"input 'x0' must be .* but is float32\[2, 2, 8, 8\]"),
        ([{"x0": GOOD.astype(np.uint8)}], "input 'x0' .*uint8"),
        ([{"x0": GOOD}, {"x0": GOOD * np.nan}], "input 'x0' has a calibration value that is NaN"),
        ([{"x0": GOOD * F32(3e38)}], "node 'n_conv0' cannot be quantised: its results are"),
    ],
)
def test_bad_samples_are_refused(classifier, calibration, message):
    with pytest.raises(fewmul.Error, match=message):
        fewmul.quantize(classifier[0], calibration)


def test_other_activations_are_refused(classifier):
    with pytest.raises(fewmul.Error, match="activations must be 'int8' or 'uint8', not 'int4'"):
        fewmul.quantize(classifier[0], [{"x0": GOOD}], activations="int4")


def test_an_error_of_the_generator_comes_through(classifier):
    with pytest.raises(ZeroDivisionError):
        fewmul.quantize(classifier[0], ({"x0": GOOD * (1 / count)} for count in (1, 0)))


def with_weights(values):
    return lambda n, x: n.op("Conv", x, n.const(values))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda n, x: n.op("Tanh", n.op("Flatten", x)), "nothing to quantise"),
        (lambda n, x: n.op("Conv", x, n.input(4, 8, 3, 3)), "nothing to quantise"),
        (with_weights(np.ones((0, 8, 3, 3))), "nothing to quantise"),
        (with_weights(np.full((4, 8, 3, 3), np.nan)), "'n_conv0' .* its weights are NaN"),
        (with_weights(np.ones((4, 5, 3, 3))), "n_conv0"),
        (with_weights(Net().signs(4, 8, 3, 3)), "quantised already, at node 'n_conv0'"),
        (lambda n, x: n.op("QuantizeLinear", x, n.const(1)), "quantised already"),
    ],
)
def test_an_unsuitable_model_is_refused(build, message):
    net = Net()
    model, feeds = net.done(build(net, net.input(1, 8, 6, 6, dims=[1, "c", "h", "w"])))
    with pytest.raises(fewmul.Error, match=message) as caught:
        quantized(model, [feeds])
    assert "internal error" not in str(caught.value)
