"""Quantised models, as ONNX Runtime's quantiser writes them."""

import numpy as np
import onnx
import pytest

import fewmul
from builder import Net, relative_error
from oracle import expected_outputs, quantization


def convolution(n, x):
    return n.op("Relu", n.same(x, 8, 16))


def depthwise(n, x):
    return n.conv(x, 8, 8, group=8, strides=[2, 2])


def dense(n, x):
    return n.op(
        "Gemm", n.op("Flatten", x), n.const(n.kernel(9, 800)), n.const(n.normal(9)), transB=1
    )


LAYERS = {
    "conv": convolution,
    "depthwise": depthwise,
    "gemm": dense,
    "matmul": lambda n, x: n.op("MatMul", x, n.const(n.kernel(10, 12))),
    "add": lambda n, x: n.op("Add", x, n.const(n.normal(8, 1, 1))),
    "mul": lambda n, x: n.op("Mul", x, x),
    "sigmoid": lambda n, x: n.op("Sigmoid", x),
    "leaky": lambda n, x: n.op("LeakyRelu", x, alpha=0.2),
    # The quantiser passes over a pooling whose input is not quantised anyway.
    "average": lambda n, x: n.op(
        "AveragePool", n.op("Add", x, x), kernel_shape=[3, 3], pads=[1] * 4
    ),
    "global": lambda n, x: n.op("GlobalAveragePool", n.op("Mul", x, x)),
    "softmax": lambda n, x: n.op("Softmax", x, axis=1),
    "pooled": lambda n, x: n.op("MaxPool", convolution(n, x), kernel_shape=[2, 2]),
}


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.remaining = [feeds]

    def get_next(self):
        return self.remaining.pop() if self.remaining else None


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_within_one_step(name, form, per_channel):
    net = Net(name)
    original, feeds = net.done(LAYERS[name](net, net.input(2, 8, 10, 10)))
    onnx.save(onnx.shape_inference.infer_shapes(original), "float.onnx")
    quantization.quantize_static(
        "float.onnx",
        "int8.onnx",
        Calibration(feeds),
        quant_format=quantization.QuantFormat[form],
        per_channel=per_channel,
        activation_type=quantization.QuantType.QInt8
        if form == "QDQ"
        else quantization.QuantType.QUInt8,
        # Without VNNI, ONNX Runtime's sums of full-range products saturate.
        reduce_range=True,
    )
    model = onnx.load("int8.onnx")
    (last,) = (node for node in model.graph.node if node.output[0] == model.graph.output[0].name)
    assert last.op_type == "DequantizeLinear"
    (step,) = (
        onnx.numpy_helper.to_array(w) for w in model.graph.initializer if w.name == last.input[1]
    )

    session = fewmul.InferenceSession("int8.onnx")
    (found,), (expected,) = session.run(None, feeds), expected_outputs(model, feeds)
    assert np.abs(found - expected).max() <= step * 1.001
    assert relative_error(found, expected_outputs(original, feeds)[0]) < 0.1
    assert {step["device"] for step in session.explain()["steps"]} == {"cpu"}
