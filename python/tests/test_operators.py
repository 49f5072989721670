"""Each operator and attribute, on the CPU and on the reference, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import fewmul
from builder import Net
from oracle import assert_matches, assert_same, expected_outputs

CASES = []
IMAGE = (2, 18, 9, 11)


def case(opset=17):
    """Registers a function that adds nodes to a net and returns the outputs' names."""

    def register(build):
        CASES.append(pytest.param(build, opset, id=build.__name__))
        return build

    return register


@case()
def conv_geometry(n):
    x = n.input(*IMAGE)
    return [
        n.conv(x, 18, 20, pads=[0, 3, 2, 1]),
        n.conv(x, 18, 20, dilations=[2, 3], pads=[2, 1, 0, 4]),
        n.conv(x, 18, 20, k=5, strides=[2, 3], pads=[2] * 4),
        n.conv(x, 18, 12, group=3),
        n.conv(x, 18, 36, group=18),
        n.conv(x, 18, 18, group=18, strides=[2, 2], pads=[1] * 4),
        n.conv(x, 18, 7, k=1, strides=[2, 2]),
    ]


@case()
def conv_automatic_padding(n):
    x = n.input(1, 6, 10, 12)
    modes = "SAME_UPPER", "SAME_LOWER", "VALID"
    return [n.conv(x, 6, 8, k, strides=[2, 1], auto_pad=mode) for mode in modes for k in (3, 4)]


@case()
def conv_in_one_and_three_dimensions(n):
    line = n.op("Conv", n.input(2, 5, 40), n.const(n.kernel(9, 5, 7)), strides=[3], pads=[4, 1])
    volume = n.input(1, 4, 5, 6, 7)
    return [line, n.op("Conv", volume, n.const(n.kernel(6, 4, 3, 3, 3)), pads=[1, 0, 1, 1, 2, 0])]


@case()
def conv_with_weights_as_inputs(n):
    return [n.op("Conv", n.input(*IMAGE), n.input(20, 18, 3, 3), n.input(20), pads=[1] * 4)]


@case()
def conv_transpose(n):
    x = n.input(2, 12, 6, 7)
    return [
        n.deconv(x, 12, 16, strides=[2, 2], pads=[1] * 4, output_padding=[1, 0]),
        n.deconv(x, 12, 16, k=4, strides=[2, 2], pads=[1] * 4),
        n.deconv(x, 12, 9, k=2, strides=[3, 2], group=3, dilations=[1, 2]),
        n.deconv(x, 12, 8, strides=[2, 2], auto_pad="SAME_UPPER"),
        n.deconv(x, 12, 8, strides=[2, 2], auto_pad="SAME_LOWER"),
        n.deconv(x, 12, 8, k=4, strides=[2, 2], output_shape=[11, 14]),
        n.deconv(x, 12, 8, strides=[3, 3], output_shape=[20, 22]),
    ]


@case(opset=22)
def pooling(n):
    x = n.input(1, 18, 10, 13)
    window = {"kernel_shape": [3, 3], "strides": [2, 2]}
    return [
        n.op("MaxPool", x, pads=[1] * 4, **window),
        n.op("MaxPool", x, ceil_mode=1, **window),
        n.op("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2], pads=[1] * 4, ceil_mode=1),
        n.op("MaxPool", x, kernel_shape=[2, 3], dilations=[3, 2]),
        n.op("MaxPool", x, auto_pad="SAME_LOWER", **window),
        n.op("AveragePool", x, pads=[1, 0, 2, 1], **window),
        n.op("AveragePool", x, pads=[1, 0, 2, 1], count_include_pad=1, **window),
        n.op("AveragePool", x, ceil_mode=1, **window),
        n.op("GlobalAveragePool", x),
        n.op("GlobalMaxPool", x),
    ]


@case(opset=18)
def reductions(n):
    x = n.input(*IMAGE)
    return [
        n.op("ReduceMean", x, n.ints(-1, -2)),
        n.op("ReduceMean", x, n.ints(2, 3), keepdims=0),
        n.op("ReduceMax", x, n.ints(1)),
        n.op("ReduceMax", x, keepdims=0),
        n.op("ReduceMean", x, noop_with_empty_axes=1),
    ]


@case()
def matrix_products(n):
    a = n.input(5, 33)
    return [
        n.op("Gemm", a, n.const(n.kernel(21, 33)), n.const(n.normal(21)), transB=1),
        n.op("Gemm", a, n.input(5, 4), n.input(33, 1), transA=1, alpha=0.5, beta=-2.0),
        n.op("Gemm", a, n.const(n.kernel(33, 70))),
        n.op("MatMul", n.input(*IMAGE), n.const(n.kernel(11, 19))),
    ]


@case()
def activations(n):
    x = n.input(*IMAGE)
    low, high = n.const(-0.5), n.const(1.5)
    bounds = [(low, high), ("", high), (low,), (high, low), (n.op("Squeeze", n.input(1)),), ()]
    return [
        *(n.op(kind, x) for kind in ("Relu", "Sigmoid", "LeakyRelu", "Identity", "Dropout")),
        n.op("LeakyRelu", x, alpha=0.3),
        n.op("Softmax", x),
        n.op("Softmax", x, axis=1),
        *(n.op("Clip", x, *pair) for pair in bounds),
    ]


@case()
def arithmetic(n):
    x = n.same(n.input(*IMAGE), 18, 18)
    others = n.input(*IMAGE), n.const(n.normal(18, 1, 1)), n.input(2, 1, 9, 1), n.const(3.0)
    kinds = "Add", "Sub", "Mul", "Div", "Max", "Min"
    return [*(n.op(kind, x, y) for kind in kinds for y in others), n.op("Sum", x, *others)]


@case()
def batch_norm_wherever_it_stands(n):
    x = n.input(*IMAGE)
    after_relu = n.norm(n.op("Relu", n.same(x, 18, 24)), 24)
    grouped = n.deconv(x, 18, 12, group=3, strides=[2, 2])
    return [n.norm(x, 18), n.norm(n.same(x, 18, 24), 24), after_relu, n.norm(grouped, 12)]


@case(opset=18)
def padding(n):
    x = n.input(*IMAGE)
    border = n.ints(0, 0, 1, 2, 0, 0, 3, 0)
    return [
        n.conv(n.op("Pad", x, border), 18, 8),
        n.conv(n.op("Pad", x, border, n.const(1.5)), 18, 8),
        n.conv(n.op("Pad", x, n.ints(-1, 2), "", n.ints(-1)), 18, 8),
        n.conv(n.op("Pad", x, n.ints(1, 1), "", n.ints(1)), 20, 8),
        n.op("MaxPool", n.op("Pad", x, border), kernel_shape=[3, 3]),
    ]


@case()
def movement(n):
    x = n.same(n.input(*IMAGE), 18, 18)
    return [
        n.op("Concat", x, n.input(2, 5, 9, 11), x, axis=1),
        n.op("Concat", x, x, axis=-1),
        n.op("Transpose", x, perm=[0, 2, 3, 1]),
        n.op("Transpose", x),
        n.op("Reshape", x, n.ints(0, 3, -1, 11)),
        n.op("Flatten", x, axis=2),
        n.op("Squeeze", n.op("Unsqueeze", x, n.ints(-1, 1)), n.ints(1)),
        n.op("Slice", x, n.ints(1, -2), n.ints(99, -99), n.ints(1, 3), n.ints(2, -3)),
        n.op("Slice", x, n.ints(1), n.ints(1)),
        n.op("Gather", x, n.const(-1, np.int64), axis=1),
        n.op("Gather", x, n.const([[0, 3], [-2, 3]], np.int32), axis=2),
        n.op("Expand", n.input(18, 1, 1), n.op("Shape", x)),
    ]


@case()
def shape_arithmetic(n):
    x = n.input(*IMAGE, dims=["n", 18, "h", "w"])
    sizes = n.op("Shape", x, start=-2)
    half = n.op("Div", n.op("Add", sizes, n.ints(1)), n.ints(2))
    seven = numpy_helper.from_array(np.array([7], np.int32))
    return [
        n.op("Slice", x, n.op("Constant", value_ints=[0, 0]), half, n.ints(2, 3)),
        n.op("Cast", half, to=onnx.TensorProto.FLOAT),
        n.op("Cast", n.op("Mul", x, n.const(9)), to=onnx.TensorProto.INT64),
        n.op("ConstantOfShape", sizes, value=seven),
    ]


@case(opset=9)
def attributes_that_later_became_inputs(n):
    x = n.input(*IMAGE)
    pooled = n.op("ReduceMean", x, axes=[2, 3])
    return [
        n.op("Clip", x, min=0.0, max=1.0),
        n.op("Pad", x, pads=[0, 0, 1, 1, 0, 0, 1, 1], value=2.0),
        n.op("Slice", x, starts=[1], ends=[-1], axes=[2]),
        n.op("Unsqueeze", n.op("Squeeze", pooled, axes=[2, 3]), axes=[1]),
        n.op("Softmax", x, axis=2),
    ]


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize(("build", "opset"), CASES)
def test_matches_onnx_runtime(build, opset, device):
    net = Net(build.__name__, opset)
    session = assert_matches(*net.done(*build(net)), device=device)
    for step in session.explain()["steps"]:
        if {"Conv", "ConvTranspose", "MatMul", "MaxPool", "AveragePool"} & {*step["operators"]}:
            assert step["device"] == device


def test_weights_in_a_file_beside_the_model():
    net = Net()
    model, feeds = net.done(net.same(net.same(net.input(*IMAGE), 18, 24), 24, 8))
    expected = expected_outputs(model, feeds)
    onnx.save(model, "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    assert_same(fewmul.InferenceSession("m.onnx").run(None, feeds), expected)


@pytest.mark.parametrize(
    ("location", "message"),
    [("gone.data", "cannot read the weights file"), ("../m.data", "not a file in the model's")],
)
def test_a_bad_weights_path_is_named(location, message, tmp_path):
    net = Net()
    model, _ = net.done(net.same(net.input(*IMAGE), 18, 8))
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location)
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(fewmul.Error, match=message):
        fewmul.InferenceSession("m.onnx")
