"""`fewmul run --labels` prints the probabilities that the model means."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

from builder import F32, Net
from command import call
from test_structure import branch

CLASSES = 200
LOGITS = np.random.default_rng(0).normal(0, 0.5, CLASSES).astype(F32)
LOGITS[7] = 7
SOFTMAX = np.exp(LOGITS[7]) / np.exp(LOGITS).sum()
SIGMOID = 1 / (1 + np.exp(-LOGITS[7]))


def quantize(net, x, scale=1 / 255, zero=0, dtype=np.uint8):
    return net.op("QuantizeLinear", x, net.const(scale), net.const(zero, dtype))


def round_trip(net, x, *parameters):
    quantized = quantize(net, x, *parameters)
    return net.op("DequantizeLinear", quantized, *net.nodes[-1].input[1:])


def moved(net, x):
    x = net.op("Transpose", net.op("Reshape", net.op("Identity", x), net.ints(-1, 1)))
    return net.op("Cast", net.op("Dropout", x), to=onnx.TensorProto.FLOAT16)


def spelled_softmax(net, x):
    weights = net.op("Exp", x)
    return net.op("Div", weights, net.op("ReduceSum", weights, net.ints(1)))


def spelled_sigmoid(net, x):
    return net.op("Reciprocal", net.op("Add", net.op("Exp", net.op("Neg", x)), net.const(1)))


def in_branches(net, x):
    is_high = net.op("Greater", net.op("ReduceMax", x), net.const(0))
    arms = (lambda: [net.op("Sigmoid", x)]), (lambda: [net.op("Softmax", x)])
    return branch(net, is_high, *arms)[0]


def mean_of_two(net, x):
    both = net.op("Add", net.op("Sigmoid", x), net.op("Softmax", x))
    return net.op("Div", both, net.const(2))


ENDINGS = {
    "logits": (lambda net, x: x, SOFTMAX),
    "softmax": (lambda net, x: net.op("Softmax", x), SOFTMAX),
    "log-softmax": (lambda net, x: net.op("LogSoftmax", x), SOFTMAX),
    "sigmoid": (lambda net, x: net.op("Sigmoid", x), SIGMOID),
    "log-sigmoid": (lambda net, x: net.op("Log", net.op("Sigmoid", x)), SIGMOID),
    "dequantised softmax": (lambda net, x: round_trip(net, net.op("Softmax", x)), SOFTMAX),
    "dequantised logits": (lambda net, x: round_trip(net, x, 7 / 127, 0, np.int8), SOFTMAX),
    "uint8 softmax": (lambda net, x: quantize(net, net.op("Softmax", x)), SOFTMAX),
    "int8 softmax": (
        lambda net, x: quantize(net, net.op("Softmax", x), 1 / 256, -128, np.int8),
        SOFTMAX,
    ),
    "int8 logits": (lambda net, x: quantize(net, x, 7 / 100, 20, np.int8), SOFTMAX),
    "moved sigmoid": (lambda net, x: moved(net, net.op("Sigmoid", x)), SIGMOID),
    "percent": (lambda net, x: net.op("Mul", net.op("Softmax", x), net.const(100)), SOFTMAX),
    "spelled softmax": (lambda net, x: round_trip(net, spelled_softmax(net, x)), SOFTMAX),
    "spelled sigmoid": (spelled_sigmoid, SIGMOID),
    "branches": (in_branches, SIGMOID),
    "weighted sigmoid": (
        lambda net, x: net.op("Mul", net.op("Sigmoid", x), net.const(np.arange(CLASSES) % 2)),
        SIGMOID,
    ),
    "root": (lambda net, x: net.op("Sqrt", net.op("Sigmoid", x)), SIGMOID**0.5),
    "mean": (lambda net, x: net.op("Mean", *[net.op("Sigmoid", x)] * 2), SIGMOID),
    "tanh": (
        lambda net, x: net.op("Div", net.op("Add", net.op("Tanh", x), net.const(1)), net.const(2)),
        (np.tanh(LOGITS[7]) + 1) / 2,
    ),
    "merged": (
        lambda net, x: net.op("MatMul", net.op("Softmax", x), net.const(np.eye(CLASSES))),
        SOFTMAX,
    ),
    "ensemble": (mean_of_two, (SIGMOID + SOFTMAX) / 2),
}


def classifier(scores):
    """A network, and its dense layer that passes these scores on."""
    net = Net()
    np.save("in.npy", F32([scores]))
    Path("labels.txt").write_text("".join(f"class{at}\n" for at in range(len(scores))))
    return net, net.op("MatMul", net.feed(F32([scores])), net.const(np.eye(len(scores))))


def top(model, *flags):
    printed = call("run", model, "in.npy", "--labels", "labels.txt", "--top", 1, *flags).stdout
    percent, _, name = printed.split()
    return float(percent.rstrip("%")) / 100, name


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_last_operators_decide(ending):
    finish, expected = ENDINGS[ending]
    net, logits = classifier(LOGITS)
    net.save("model.onnx", finish(net, logits))
    call("compile", "model.onnx", "-o", "model.fewmul")
    # Eight bits round a probability by up to half of a step.
    tolerance = 2e-3 if "int8" in ending or "quantised" in ending or "spelled" in ending else 5e-4
    for arguments in ["model.onnx"], ["model.fewmul"], ["model.onnx", "--device", "reference"]:
        assert top(*arguments) == (pytest.approx(expected, abs=tolerance), "class7")


def test_logits_that_happen_to_sum_to_one_get_a_softmax():
    net, logits = classifier([0.25, 0.75])
    assert top(net.save("model.onnx", logits)) == (0.6225, "class1")


def test_probabilities_go_before_their_logits():
    net, logits = classifier([1, 2])
    assert top(net.save("model.onnx", logits, net.op("Sigmoid", logits))) == (0.8808, "class1")


def test_a_model_with_overridable_weights_is_read_alike():
    net, logits = classifier([1, 2])
    net.inputs.append(helper.make_tensor_value_info("w0", onnx.TensorProto.FLOAT, [2, 2]))
    assert top(net.save("model.onnx", net.op("Sigmoid", logits))) == (0.8808, "class1")
