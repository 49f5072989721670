"""Small float networks with every kind of layer that the accelerator has, and two quantisers."""

import numpy as np
import onnx

from builder import F32, Net
from qdq import quantized

# The Rust tests build the same core, so the two share that build.
SMALL_CORE = """
cores = 2
array = { pixels = 4, channels = 8, lanes = 16 }
buffers = { feature_bytes = 16384, weight_bytes = 8192, bias_bytes = 1024 }
memory = { bytes_per_cycle = 7, latency = 40 }
"""


def classifier():
    net = Net("classifier")

    def relu(x):
        return net.op("Relu", x)

    x = net.input(3, 3, 37, 41, dims=["batch", 3, 37, 41])
    x = relu(net.norm(net.conv(x, 3, 20, 7, strides=[2, 2], pads=[3] * 4), 20))
    x = net.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1)
    x = relu(net.op("Add", x, net.same(relu(net.same(x, 20, 24)), 24, 20)))
    mean = net.op("AveragePool", x, kernel_shape=[3, 3], pads=[1] * 4)
    branches = net.conv(x, 20, 7, 1), net.same(x, 20, 9, dilation=2), net.conv(mean, 20, 8, 1)
    x = net.op("Concat", *map(relu, branches), axis=1)
    x = net.conv(x, 24, 24, group=24, strides=[2, 2])
    x = net.op("Flatten", net.op("Clip", x, net.const(0), net.const(6)))
    weights, bias = net.const(net.kernel(30, 24 * 4 * 4)), net.const(net.normal(30))
    return net.done(net.op("Gemm", x, weights, bias, transB=1))


def segmenter():
    net = Net("segmenter")
    skip = net.op("Relu", net.same(net.input(1, 4, 18, 22), 4, 16))
    x = net.op("Relu", net.conv(skip, 16, 32, strides=[2, 2], pads=[1] * 4, group=2))
    x = net.deconv(x, 32, 16, strides=[2, 2], pads=[1] * 4, output_padding=[1, 1])
    x = net.op("LeakyRelu", net.op("Add", x, skip))
    x = net.deconv(x, 16, 5, 4, strides=[2, 2], pads=[1] * 4)
    return net.done(net.op("Sigmoid", x), net.op("GlobalAveragePool", skip))


def mobile():
    """Inverted residuals, squeeze and excitation, and the joins of a detector's neck."""
    net = Net("mobile")

    def silu(x):
        return net.op("Mul", x, net.op("Sigmoid", x))

    def block(x, activate, k):
        wide = activate(net.conv(x, 16, 40, 1))
        return activate(net.conv(wide, 40, 40, k, group=40, pads=[k // 2] * 4))

    x = net.input(2, 3, 24, 28, dims=["batch", 3, 24, 28])
    x = net.op("HardSwish", net.conv(x, 3, 16, strides=[2, 2], pads=[1] * 4))
    for k in 3, 5:
        x = net.op("Add", x, net.conv(block(x, lambda x: net.op("Relu", x), k), 40, 16, 1))
    wide = block(x, silu, 5)
    squeezed = silu(net.conv(net.op("GlobalAveragePool", wide), 40, 6, 1))
    gate = net.op("HardSigmoid", net.conv(squeezed, 6, 40, 1))
    skip = silu(net.conv(net.op("Mul", gate, wide), 40, 32, 1))
    kept, passed = (
        net.op("Slice", skip, *map(net.ints, (start, start + 16, 1))) for start in (0, 16)
    )
    x = net.op(
        "Concat", kept, passed, net.op("Add", passed, silu(net.same(passed, 16, 16))), axis=1
    )
    x = silu(net.conv(x, 48, 48, group=48, strides=[2, 2], pads=[1] * 4))
    x = net.op("Resize", x, "", net.const([1, 1, 2, 2]), mode="nearest")
    return net.done(net.conv(net.op("Concat", x, skip, axis=1), 80, 7, 1))


def samples(feeds, count=4):
    rng = np.random.default_rng(1)
    return [
        {name: rng.standard_normal(x.shape).astype(F32) for name, x in feeds.items()}
        for _ in range(count)
    ]


def by_fewmul(model, feeds):
    return quantized(model, samples(feeds))


def by_onnxruntime(model, feeds, **options):
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        left = iter(samples(feeds))

        def get_next(self):
            return next(self.left, None)

    onnx.save(model, "float.onnx")
    if options.pop("unsigned", False):
        options["activation_type"] = quantization.QuantType.QUInt8
    quantization.quantize_static("float.onnx", "theirs.onnx", Reader(), **options)
    return onnx.load("theirs.onnx")
