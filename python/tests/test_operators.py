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


@case()
def activations_of_other_networks(n):
    x = n.same(n.input(*IMAGE), 18, 18)
    kinds = "Tanh", "Erf", "Exp", "Elu", "Selu", "Celu", "HardSigmoid", "HardSwish", "Softplus"
    return [
        *(n.op(kind, x) for kind in kinds),
        n.op("PRelu", x, n.const(n.normal(18, 1, 1))),
        n.op("Pow", x, n.const(2)),
        n.op("Pow", n.op("Abs", x), n.const(0.7)),
        n.op("Where", n.op("Not", n.op("Greater", x, n.const(0.2))), x, n.const(-1)),
        n.op("Mul", x, n.op("Sigmoid", n.op("Mul", x, n.const(1.702)))),
    ]


@case(opset=19)
def resizing(n):
    x = n.same(n.input(*IMAGE), 18, 18)
    scales, sizes = n.const([1, 1, 2, 0.6]), n.ints(2, 18, 4, 25)
    coordinates = "half_pixel", "pytorch_half_pixel", "asymmetric", "half_pixel_symmetric"
    return [
        *(
            n.op("Resize", x, "", *how, mode=mode, coordinate_transformation_mode=coordinate)
            for mode in ("nearest", "linear", "cubic")
            for coordinate in coordinates
            for how in ([scales], ["", sizes])
        ),
        n.op("Resize", x, "", "", sizes, mode="linear", antialias=1, exclude_outside=1),
        n.op("Resize", n.input(1, 4, 30), "", n.const([1, 1, 3]), mode="linear"),
        n.op("Resize", n.input(1, 4, 3, 4, 5), "", n.const([1, 1, 2, 2, 2]), mode="linear"),
    ]


@case(opset=9)
def upsampling(n):
    x = n.input(*IMAGE)
    scales = n.const([1, 1, 2, 1.5])
    return [n.op("Upsample", x, scales, mode=mode) for mode in ("nearest", "linear")]


@case(opset=10)
def resizing_before_coordinate_modes(n):
    x, scales = n.input(*IMAGE), n.const([1, 1, 0.6, 2.5])
    return [n.op("Resize", x, scales, mode=mode) for mode in ("nearest", "linear")]


@case(opset=18)
def normalisation(n):
    x = n.same(n.input(*IMAGE), 18, 18)

    def pair(*shape):
        return n.const(n.normal(*shape)), n.const(n.normal(*shape))

    return [
        n.op("Relu", n.op("InstanceNormalization", x, *pair(18))),
        n.op("GroupNormalization", x, *pair(3), num_groups=3),
        n.op("LayerNormalization", n.op("Transpose", x, perm=[0, 2, 3, 1]), *pair(18)),
        n.op("LayerNormalization", x, *pair(9, 11), axis=2),
        n.op("LRN", x, size=5, alpha=0.3),
        n.op("LogSoftmax", x, axis=1),
    ]


@case(opset=19)
def padding_from_the_edges(n):
    x, border = n.same(n.input(*IMAGE), 18, 18), n.ints(0, 0, 1, 2, 0, 0, 3, 0)
    return [n.op("Pad", x, border, mode=mode) for mode in ("reflect", "edge", "wrap")]


@case()
def attention(n):
    q, k, v = (n.op("Transpose", n.input(2, 10, 3, 8), perm=[0, 2, 1, 3]) for _ in range(3))
    scores = n.op("Softmax", n.op("MatMul", q, n.op("Transpose", k, perm=[0, 1, 3, 2])))
    return [n.op("MatMul", scores, v), n.op("MatMul", n.const(n.kernel(5, 10)), v)]


@case()
def recurrent_layers(n):
    x, lengths = n.input(6, 3, 10), n.const([6, 0, 4], np.int32)

    def layer(kind, gates, *rest, **attributes):
        shapes = (2, gates * 7, 10), (2, gates * 7, 7), (2, gates * 14)
        weights = (n.const(n.normal(*shape) / 3) for shape in shapes)
        y = n.op(kind, x, *weights, *rest, hidden_size=7, direction="bidirectional", **attributes)
        states = [f"{y}_h", f"{y}_c"][: gates - 2]
        n.nodes[-1].output.extend(states)
        return [y, *states]

    state = n.input(2, 3, 7)
    functions = ["HardSigmoid", "Softsign", "Sigmoid", "Tanh"]
    return [
        *layer("LSTM", 4),
        *layer("LSTM", 4, lengths, state, state, n.const(n.normal(2, 21)), clip=1.5),
        *layer("LSTM", 4, input_forget=1),
        *layer("GRU", 3, "", state, linear_before_reset=1),
        *layer("GRU", 3, lengths, activations=functions),
    ]


@case(opset=20)
def sampling_at_points(n):
    x, grid = n.input(2, 5, 7, 9), n.input(2, 6, 4, 2)
    regions = n.const([[0.5, 1, 7, 5.2], [-2, 3, 12, 9], [4, 4, 4.2, 4.1]])
    images = n.ints(1, 0, 1)
    return [
        *(
            n.op("GridSample", x, grid, mode=mode, padding_mode=edge, align_corners=corners)
            for mode in ("nearest", "linear", "cubic")
            for edge in ("zeros", "reflection")
            for corners in (0, 1)
        ),
        n.op("GridSample", x, grid, padding_mode="border"),
        n.op("RoiAlign", x, regions, images, output_height=3, output_width=2),
        n.op("RoiAlign", x, regions, images, sampling_ratio=2, spatial_scale=0.7, mode="max"),
    ]


@case()
def detection_head(n):
    boxes, scores = n.input(1, 60, 4), n.input(1, 3, 60)
    kept = n.op("NonMaxSuppression", boxes, scores, n.ints(9), n.const([0.2]), n.const([0.1]))
    numbers = n.op("Gather", kept, n.const(2, np.int64), axis=1)
    positive = n.op("Transpose", n.op("NonZero", n.op("Greater", scores, n.const(1))))
    return [
        kept,
        n.op("Relu", n.op("Gather", boxes, numbers, axis=1)),
        n.op("GatherND", scores, positive),
        n.op("ArgMax", scores, axis=1),
    ]


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize(("build", "opset"), CASES)
def test_matches_onnx_runtime(build, opset, device):
    net = Net(build.__name__, opset)
    session = assert_matches(*net.done(*build(net)), device=device)
    for step in session.explain()["steps"]:
        if {"Conv", "ConvTranspose", "MatMul", "MaxPool", "AveragePool"} & {*step["operators"]}:
            assert step["device"] == device


def window_in_the_padding(n):
    x = n.feed(np.int8([[[5, 7]]]))
    y = n.op("MaxPool", x, kernel_shape=[2], dilations=[3], pads=[1, 1])
    return n.op("Cast", y, to=onnx.TensorProto.FLOAT)


def region_outside_an_infinite_border(n):
    x = n.feed(np.full((1, 1, 3, 3), np.inf, np.float32))
    return n.op("RoiAlign", x, n.const([[10, 10, 12, 12]]), n.ints(0))


def maximum_of_a_region_with_nan(n):
    x = n.feed(np.float32([[[[1, np.nan], [3, 2]]]]))
    return n.op("RoiAlign", x, n.const([[0, 0, 2, 2]]), n.ints(0), mode="max")


def factor_that_would_overflow_the_weights(n):
    y = n.op("Conv", n.feed(np.float32([[[2.0**-100]]])), n.const([[[2.0**70]]]))
    return n.op("Mul", y, n.const(2.0**70))


def resized_minus_zero(n):
    y = n.op("Resize", n.feed(np.float32([[[-0.0]]])), "", n.const([1, 1, 2]))
    return n.op("Reciprocal", y)


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("build", "value"),
    [
        (window_in_the_padding, -128),
        (region_outside_an_infinite_border, 0),
        (maximum_of_a_region_with_nan, np.nan),
        (factor_that_would_overflow_the_weights, 2.0**40),
        (resized_minus_zero, -np.inf),
    ],
)
def test_special_values(build, value, device):
    net = Net()
    model, feeds = net.done(build(net))
    (y,) = fewmul.InferenceSession(model.SerializeToString(), device=device).run(None, feeds)
    np.testing.assert_array_equal(y, np.float32(value))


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
