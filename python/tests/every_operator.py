"""A model that has every operator of the compiled format, and every variant of their attributes.

To keep a file of a new format version or with new operators, add them here and run this module with
the name of the function that builds the model:

    PYTHONPATH=python python python/tests/every_operator.py FUNCTION \\
        crates/fewmul-format/tests/data/NAME

The expected outputs are the reference interpreter's, on the ONNX model.
"""

import sys

import numpy as np
from onnx import TensorProto, helper

import fewmul
from builder import F32, Net
from graphs import normal, parsed
from test_structure import branch

UNARY = """Abs Atan Ceil Celu Cos Elu Erf Exp Floor Gelu HardSigmoid HardSwish LeakyRelu Mish Neg
    Relu Round Selu Sigmoid Sign Sin Softplus Softsign Swish Tan Tanh ThresholdedRelu"""
BINARY = "Add Sub Mul Div Max Min PRelu Equal Less LessOrEqual Greater GreaterOrEqual"
TYPES = "float16 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64 bool"
COORDINATES = """half_pixel half_pixel_symmetric pytorch_half_pixel tf_half_pixel_for_nn
    align_corners asymmetric"""


def with_outputs(net, first, count):
    """Gives the last node `count` outputs, and returns their names."""
    net.nodes[-1].output.extend(f"{first}_{i}" for i in range(1, count))
    return list(net.nodes[-1].output)


def elementwise(net):
    a, b = net.input(6), net.input(6)
    size, less = net.op("Abs", a), net.op("Less", a, b)
    yield from (net.op(kind, a) for kind in UNARY.split())
    yield from (net.op(kind, size) for kind in ("Log", "Reciprocal", "Sqrt"))
    yield from (net.op(kind, a, b) for kind in BINARY.split())
    yield from (net.op(kind, less, net.op("Less", a, size)) for kind in ("And", "Or", "Xor"))
    yield net.op("Gelu", a, approximate="tanh")
    yield net.op("Clip", a, net.const(-0.3), net.const(0.7))
    yield net.op("Pow", a, net.const(2))
    yield net.op("Pow", size, b)
    yield net.op("Mod", a, b, fmod=1)
    yield net.op("Mod", net.feed(np.array([-7, 7])), net.ints(3))
    yield net.op("Where", less, a, b)
    yield net.op("CastLike", less, a)
    yield net.op("Dropout", a, net.const(0.5), net.feed(np.array(False)))
    for name in TYPES.split():
        yield net.op("Cast", size, to=helper.np_dtype_to_tensor_dtype(np.dtype(name)))
        yield net.const([0, 1, 100], name)
    scales, zeros = net.const([0.1, 0.02]), net.const([3, -4], np.int8)
    yield (quantised := net.op("QuantizeLinear", a, scales, zeros, axis=0, block_size=3))
    yield net.op("DequantizeLinear", quantised, scales, zeros, axis=0, block_size=3)


def layers(net, x):
    yield net.op("Relu", net.norm(net.same(x, 4, 4), 4))
    yield net.conv(x, 4, 2, k=2, group=2, strides=[2, 1], dilations=[1, 2], pads=[0, 1, 2, 0])
    yield from (net.conv(x, 4, 1, k=2, auto_pad=mode) for mode in ("SAME_UPPER", "SAME_LOWER"))
    yield net.deconv(x, 4, 1, k=2, strides=[2, 1], output_padding=[1, 0])
    yield net.deconv(x, 4, 1, strides=[2, 2], output_shape=[8, 8])
    window = {"kernel_shape": [2, 3], "strides": [2, 2]}
    yield net.op("AveragePool", x, **window, ceil_mode=1, pads=[1, 0, 0, 0], count_include_pad=1)
    yield net.op("LpPool", x, **window)
    yield from (pooled := with_outputs(net, net.op("MaxPool", x, **window, storage_order=1), 2))
    yield net.op("MaxUnpool", *pooled, net.ints(1, 4, 4, 4), **window)
    yield net.op("Gemm", net.op("Flatten", x, axis=2), net.const(net.normal(3, 16)), transB=1)
    ones = net.const(np.ones(4))
    yield net.norm(x, 4)
    trained = net.op("BatchNormalization", x, *[ones] * 4, training_mode=1)
    yield from with_outputs(net, trained, 3)
    yield net.op("GroupNormalization", x, ones, ones, num_groups=2, epsilon=0.1)
    yield net.op("LRN", x, size=3, alpha=0.3, beta=0.6, bias=2.0)
    yield net.op("Softmax", x, axis=1)
    yield net.op("LogSoftmax", x)

    rows, functions = net.input(3, 1, 2), ["Sigmoid", "ScaledTanh", "Affine"] * 2
    weights = [net.const(net.normal(2, 8, 2)) for _ in range(2)]
    more = {"activation_alpha": [0.9, 0.8, 0.7, 0.6], "activation_beta": [0.5, 0.4, 0.3, 0.2]}
    more |= {"activations": functions, "direction": "bidirectional", "input_forget": 1}
    yield net.op("LSTM", rows, *weights, hidden_size=2, **more)
    weights = [net.const(net.normal(1, 6, 2)) for _ in range(2)]
    yield net.op("GRU", rows, *weights, hidden_size=2, linear_before_reset=1, clip=0.8)


def movement(net, x):
    small = net.input(2, 3)
    yield net.op("Transpose", small)
    yield net.op("Transpose", x, perm=[0, 2, 3, 1])
    yield net.op("Concat", small, small, axis=-1)
    yield net.op("Slice", small, net.ints(-1), net.ints(0), net.ints(1), net.ints(-1))
    yield from with_outputs(net, net.op("Split", small, axis=1, num_outputs=2), 2)
    yield net.op("DepthToSpace", x, blocksize=2, mode="CRD")
    yield net.op("SpaceToDepth", x, blocksize=2)
    yield net.op("Tile", small, net.ints(1, 2))
    yield net.op("Reshape", small, net.ints(0, -1, 1))
    yield net.op("Squeeze", net.op("Unsqueeze", small, net.ints(1)))
    yield net.op("Expand", small, net.ints(2, 1, 1))
    yield net.op("Shape", x, start=1, end=-1)
    yield net.op("Range", net.const(0), net.feed(F32(2)), net.const(0.5))
    for mode in "constant", "edge", "reflect", "wrap":
        yield net.op("Pad", small, net.ints(0, 2, 1, 0), mode=mode)
    places = net.const([[1, 0], [0, 1]], np.int64)
    yield net.op("Gather", small, places, axis=1)
    yield (picked := net.op("GatherElements", small, places, axis=1))
    yield net.op("ScatterElements", small, places, picked, axis=1, reduction="mul")
    yield net.op("ScatterND", small, places, net.op("Neg", net.op("GatherND", small, places)))
    for kind in "Max", "Min", "Sum", "Mean", "Prod", "LogSumExp":
        yield net.op(f"Reduce{kind}", small, net.ints(1), keepdims=0)
    yield net.op("ReduceSum", small, noop_with_empty_axes=1)
    yield net.op("CumSum", small, net.const(1, np.int64), exclusive=1)
    yield net.op("ArgMin", small, axis=1, select_last_index=1)
    yield from with_outputs(net, net.op("TopK", small, net.ints(2), largest=0), 2)
    yield net.op("NonZero", net.op("Relu", small))


def resampling(net):
    x, scales = net.input(1, 1, 3, 4), net.const([1, 1, 1.5, 0.6])
    for mode in COORDINATES.split():
        yield net.op("Resize", x, "", scales, mode="linear", coordinate_transformation_mode=mode)
    for mode in "round_prefer_floor", "round_prefer_ceil", "floor", "ceil":
        yield net.op("Resize", x, "", scales, nearest_mode=mode)
    for policy in "not_larger", "not_smaller":
        more = {"mode": "cubic", "cubic_coeff_a": -0.5, "antialias": 1, "axes": [2, 3]}
        yield net.op("Resize", x, "", "", net.ints(2, 5), keep_aspect_ratio_policy=policy, **more)
    region = net.const([0, 0, 0.2, 0.1, 1, 1, 1.3, 0.9])
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "exclude_outside": 1}
    yield net.op("Resize", x, region, scales, extrapolation_value=float("nan"), **crop)
    yield net.op("OldResize", x, scales, domain="local")
    yield net.op("GridSample", x, net.input(1, 2, 2, 2), mode="nearest", padding_mode="border")
    boxes = net.const([[0, 0, 2, 2], [1, 0, 3, 2]])
    yield net.op("RoiAlign", x, boxes, net.ints(0, 0), output_height=2, spatial_scale=0.9)
    all_boxes, limits = net.op("Unsqueeze", boxes, net.ints(0)), (net.ints(2), net.const([0.2]))
    yield net.op("NonMaxSuppression", all_boxes, net.input(1, 1, 2), *limits)


def every_operator():
    """The model and its feeds."""
    net = Net("every operator", opset=24, ir=10)
    x = net.input(1, 4, 4, 4, dims=["batch", 4, None, 4])
    outputs = [*layers(net, x), *elementwise(net), *movement(net, x), *resampling(net)]
    arms = (lambda: [net.conv(x, 4, 2)]), (lambda: [x])
    outputs += [*branch(net, net.feed(np.array(True)), *arms)]

    declared = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
    graph = helper.make_graph(net.nodes, net.name, net.inputs, declared, net.weights)
    old, opset = helper.make_node("Resize", ["x", "s"], ["y"]), helper.make_opsetid
    function = helper.make_function("local", "OldResize", ["x", "s"], ["y"], [old], [opset("", 10)])
    opsets = opset("", net.opset), opset("local", 1)
    model = helper.make_model(graph, opset_imports=opsets, functions=[function], ir_version=net.ir)
    return typed(model, net.feeds)


def typed(model, feeds):
    """Gives the model's outputs the types that they have in a run."""
    helper.set_model_props(model, {"purpose": "a test of the format ✓"})
    results = fewmul.backend.run_model(model, feeds, "reference")
    for output, result in zip(model.graph.output, results, strict=True):
        output.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(result.dtype)
    return model, feeds


def signs():
    """Weights that are stored as bits, with their magnitudes on either axis."""
    net = Net("signs")
    x = net.op("Sign", net.input(1, 4, 4, 4, dims=["batch", 4, None, 4]))
    filters = net.const(net.signs(5, 4, 3, 3) * net.normal(5, 1, 1, 1))
    x = net.op("Sign", net.norm(net.op("Conv", x, filters), 5))
    y = net.op("MatMul", net.op("Flatten", x), net.const(net.signs(20, 3) * net.normal(3)))
    return net.done(y, metadata={"purpose": "a test of the format ✓"})


def integer_sums():
    net = Net("integer sums")
    weights, matrix = (net.rng.integers(0, 256, shape) for shape in ((3, 4, 3, 3), (4, 5)))
    x, zero = net.input(1, 4, 4, 4, dims=["batch", 4, None, 4]), net.const(9, np.uint8)
    x = net.op("QuantizeLinear", x, net.const(0.03), net.const(128, np.uint8))
    sums = net.op("ConvInteger", x, net.const(weights, np.uint8), zero, zero, pads=[1] * 4)
    product = net.op("MatMulInteger", x, net.const(matrix, np.uint8), zero)
    return net.done(sums, product, metadata={"purpose": "a test of the format ✓"})


def loops_and_signals():
    """What version 3 of the format adds, but for ports that are no tensors."""
    unary = ["Acos", "Asin", "Asinh", "Atanh", "Cosh", "Sinh"]
    text = f"""(float[batch, 4, ?, 4] x, int64 at) => () {{
        small = Tanh(x)
        {" ".join(f"y_{name} = {name}(small)" for name in unary)}
        y_acosh = Acosh(y_Cosh)
        y_bits = BitCast<to = 12>(x)
        three = Constant<value = uint32 {{3}}>()
        y_left = BitShift<direction = "LEFT">(y_bits, three)
        y_right = BitShift<direction = "RIGHT">(y_bits, three)
        y_product = CumProd(x, at)
        whole = Round(x)
        y_unique = Unique<sorted = 0>(whole)
        rows = Squeeze(x)
        all, y_state = RNN<hidden_size = 4>(rows, square, square)
        signal = Reshape(x, column)
        y_frames = STFT(signal, step, , step)
        y_bytes = com.microsoft.DynamicQuantizeLSTM<hidden_size = 1>(
            rows, w, r, "", "", "", "", "", scale, zero, scale, zero)
        y_deformed = DeformConv(x, filters, offsets)
        y_normal = RandomNormalLike<seed = 1.0>(x)
        y_uniform = RandomUniformLike<seed = 2.0, low = -1.0>(x)
        parts = SplitToSequence<axis = 1>(x)
        fewer = SequenceErase(parts, at)
        pair = SequenceConstruct(x, small)
        more = SequenceInsert(pair, x, at)
        y_item = SequenceAt(more, at)
        negated = SequenceMap<body = each(float[] a) => (float[] b) {{ b = Neg(a) }}>(fewer)
        y_joined = ConcatFromSequence<axis = 1>(negated)
        nothing = Optional()
        y_has = OptionalHasElement(nothing)
        y_content = OptionalGetElement(small)
        y_scan = Scan<num_scan_inputs = 1, scan_output_axes = [1], scan_output_directions = [1],
            body = each(float[4, 4] a) => (float[4, 4] b) {{ b = Sin(a) }}>(rows)
    }}"""
    weights = {"square": normal(1, 4, 4), "column": np.array([1, -1, 1]), "step": np.array(4)}
    weights |= {"w": np.arange(16, dtype="i1").reshape(1, 4, 4), "r": np.ones((1, 1, 4), "i1")}
    weights |= {"scale": F32([0.1]), "zero": np.zeros(1, "i1")}
    model = parsed(text, 26, **weights, filters=normal(2, 4, 2, 2), offsets=normal(1, 8, 3, 3))
    names = [name for node in model.graph.node for name in node.output if name.startswith("y_")]
    model.graph.output.extend(
        helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names
    )
    return typed(model, {"x": normal(1, 4, 4, 4), "at": np.array(1)})


def keep(name, model, feeds):
    expected = fewmul.backend.run_model(model, feeds, "reference")
    arrays = feeds | dict(zip(expected.names, expected, strict=True))
    # One array takes far less room than hundreds.
    record = np.dtype([(key, array.dtype, array.shape) for key, array in arrays.items()])
    np.save(f"{name}.npy", np.array(tuple(arrays.values()), record))
    session = fewmul.InferenceSession(model.SerializeToString(), threads=1)
    session.run(None, feeds)
    session.save(f"{name}.fewmul")


if __name__ == "__main__":
    keep(sys.argv[2], *globals()[sys.argv[1]]())
