"""A model's subnormal constants keep their value, and flush-to-zero never leaves a kernel."""

import signal
import threading

import numpy as np
import onnxruntime
import pytest

import fewmul
from builder import F32, Net
from isolation import isolated

EPSILON = F32(1e-38)
SHAPE = 1, 16, 24, 24
CASES = {}


def case(function):
    """It takes a net and an input that is zero or positive, and returns the output."""
    CASES[function.__name__] = function
    return function


def positive_conv(net, x, scale=1.0, bias=None, k=3, group=1):
    """`scale` and `bias` are numbers, or have one for each filter."""
    weights = net.rng.uniform(0.5, 1, (16, 16 // group, k, k)) * np.reshape(scale, (-1, 1, 1, 1))
    biases = [] if bias is None else [net.const(np.broadcast_to(bias, 16))]
    return net.op("Conv", x, net.const(weights), *biases, pads=[k // 2] * 4, group=group)


def shifted(net, x):
    return net.op("Add", x, net.const(EPSILON))


@case
def plain_sum(net, x):
    return shifted(net, x)


@case
def quotient(net, x):
    return net.op("Div", x, net.op("Max", x, net.const(EPSILON)))


for name in "Log", "Sqrt", "Reciprocal", "Sign", "Ceil", "Tanh", "Erf", "Neg":
    CASES[name] = lambda net, x, name=name: net.op(name, shifted(net, x))
for name in "MaxPool", "AveragePool":
    CASES[name] = lambda net, x, name=name: net.op(
        "Log", net.op(name, shifted(net, x), kernel_shape=[2, 2], strides=[2, 2])
    )
for name in "Greater", "Equal", "LessOrEqual":
    CASES[name] = lambda net, x, name=name: net.op(name, shifted(net, x), net.const(0))


@case
def folded_into_a_bias(net, x):
    return net.op("Log", shifted(net, positive_conv(net, x, k=1)))


@case
def folded_into_a_clamp(net, x):
    return net.op("Log", net.op("Clip", positive_conv(net, x, k=1), net.const(EPSILON)))


@case
def folded_into_weights(net, x):
    return net.op("Mul", positive_conv(net, net.op("Mul", x, net.const(1e30))), net.const(1e-44))


@case
def through_two_layers(net, x):
    return net.op("Log", positive_conv(net, positive_conv(net, shifted(net, x), k=1), k=1))


@case
def one_channel_through_an_identity(net, x):
    x = net.op("Add", x, net.const(np.reshape([EPSILON] + [1] * 15, (16, 1, 1))))
    return net.op("Log", net.op("Conv", x, net.const(np.eye(16)[..., None, None])))


@case
def one_channel_times_huge_weights(net, x):
    zeros = net.op("Mul", x, net.const(0))
    x = net.op("Add", zeros, net.const(np.reshape([EPSILON] + [1] * 15, (16, 1, 1))))
    weights = np.diag([1e38] + [1] * 15)[..., None, None]
    return net.op("Conv", x, net.const(weights), net.const(np.ones(16)))


@case
def through_the_reference(net, x):
    return net.op("Log", net.op("CumSum", shifted(net, x), net.const(1, np.int64)))


@case
def through_a_mean(net, x):
    return net.op("Log", net.op("ReduceMean", shifted(net, x), axes=[1]))


@case
def before_an_ordinary_layer(net, x):
    return positive_conv(net, net.op("Neg", net.op("Log", shifted(net, x))), bias=1e4)


@case
def normalisation(net, x):
    flat = net.op("Mul", x, net.const(0))
    scale, bias = net.const(np.ones(16)), net.const(np.ones(16))
    return net.op("InstanceNormalization", flat, scale, bias, epsilon=float(EPSILON))


@case
def padding(net, x):
    return net.op("Log", net.op("Pad", x, net.ints(0, 0, 1, 1, 0, 0, 1, 1), net.const(EPSILON)))


@case
def choice(net, x):
    return net.op("Log", net.op("Where", net.op("Greater", x, net.const(0)), x, net.const(EPSILON)))


@case
def power(net, x):
    return net.op("Pow", shifted(net, x), net.const(0.25))


@case
def slope(net, x):
    return net.op("LeakyRelu", net.op("Neg", positive_conv(net, x, k=1)), alpha=float(EPSILON))


@case
def one_of_several_constants(net, x):
    return net.op("Log", net.op("Add", x, net.const(np.resize([1, EPSILON], (16, 1, 1)))))


@case
def all_weights(net, x):
    return positive_conv(net, net.op("Mul", x, net.const(1e30)), scale=1e-40, bias=1e-9)


@case
def depthwise_weights(net, x):
    return net.op("Log", positive_conv(net, x, scale=np.resize([1, 1e-39], 16), group=16))


@case
def some_filters(net, x):
    return net.op("Log", positive_conv(net, x, scale=np.resize([1, 1e-39], 16)))


@case
def matrix(net, x):
    return net.op("MatMul", x, net.const(net.rng.uniform(0.5, 1, (24, 8)) * 1e-39))


@case
def subnormal_input(net, x):
    net.feeds[x] *= EPSILON
    return net.op("Log", x)


@pytest.mark.parametrize("level", ["portable", None])
@pytest.mark.parametrize("name", CASES)
def test_subnormal_constants_keep_their_value(name, level, monkeypatch):
    if level:
        monkeypatch.setenv("FEWMUL_VECTOR_LEVEL", level)
    net = Net(name)
    values = net.rng.uniform(0.25, 0.75, SHAPE).astype(F32)
    values[:, :, :12] = 0
    path = net.save("model.onnx", CASES[name](net, net.feed(values)))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    (expected,) = onnxruntime.InferenceSession(path, options).run(None, net.feeds)
    (actual,) = fewmul.InferenceSession(path, threads=2).run(None, net.feeds)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=0)


def flushes():
    return (F32(1e-30) * F32(1e-10)).tobytes() == bytes(4)


def handle_signals_during_a_run(threads):
    net = Net()
    y = net.input(1, 32, 200, 200)
    weights = net.const(net.kernel(32, 32, 3, 3))
    for _ in range(2000):
        y = net.op("Sigmoid", net.op("Conv", y, weights, pads=[1] * 4))
    session = fewmul.InferenceSession(net.save("model.onnx", y), threads=threads)
    options, seen = fewmul.RunOptions(), []

    def handler(*_):
        thread = threading.Thread(target=lambda: seen.append(flushes()))
        seen.append(flushes())
        thread.start()
        thread.join()
        options.terminate = len(seen) >= 10
        signal.setitimer(signal.ITIMER_REAL, 0 if options.terminate else 0.01)

    signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    with pytest.raises(fewmul.Error, match="terminate"):
        while True:
            session.run(None, net.feeds, options)
    print(set(seen))


@pytest.mark.parametrize("threads", [1, 2])
def test_signal_handlers_and_their_threads_do_not_flush(threads):
    assert isolated(handle_signals_during_a_run, threads) == "{False}\n"


def start_openmp_from_a_converted_layer():
    import torch

    torch.set_num_threads(2)
    x = torch.from_numpy(np.ones((2, 32, 32, 32), F32)).permute(0, 3, 1, 2)
    fewmul.torch.convert(torch.nn.Conv2d(32, 32, 3, padding=1))(x).sum().backward()
    tiny = np.full(1 << 20, 1e-40, F32)
    print((torch.from_numpy(tiny) * 1).numpy().tobytes() == tiny.tobytes())


def test_pytorchs_threads_do_not_flush_if_a_kernel_started_them():
    assert isolated(start_openmp_from_a_converted_layer) == "True\n"
