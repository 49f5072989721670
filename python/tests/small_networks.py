"""Small relatives of the benchmark's networks. Each takes a Net and a 3×40×48 input."""

import numpy as np


def unit(n, x, cin, cout, k=3, dilation=1, activation="Relu", **attributes):
    """A convolution with He weights and a small bias, which keep the input's effect alive."""
    weights = n.kernel(cout, cin // attributes.get("group", 1), k, k) * np.sqrt(2)
    pads, dilations = [k // 2 * dilation] * 4, [dilation] * 2
    operands = n.const(weights), n.const(n.normal(cout) / 10)
    y = n.op("Conv", x, *operands, pads=pads, dilations=dilations, **attributes)
    if activation == "Relu6":
        return n.op("Clip", y, n.const(0), n.const(6))
    return n.op(activation, y) if activation else y


def halve(n, x):
    return n.op("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])


def classify(n, x, features):
    weights = n.const(n.kernel(10, features))
    return n.op("Gemm", n.op("Flatten", x), weights, n.const(n.normal(10) / 10), transB=1)


def vgg(n, x):
    for cin, cout in (3, 16), (16, 40), (40, 72):
        x = halve(n, unit(n, unit(n, x, cin, cout), cout, cout))
    return classify(n, x, 72 * 5 * 6)


def resnet(n, x):
    x = unit(n, x, 3, 16, k=7, strides=[2, 2])
    x = n.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    x = n.op("Relu", n.op("Add", unit(n, unit(n, x, 16, 16), 16, 16, activation=None), x))
    y = unit(n, unit(n, x, 16, 24, k=1), 24, 24, strides=[2, 2])
    y = unit(n, y, 24, 96, k=1, activation=None)
    x = n.op("Relu", n.op("Add", y, unit(n, x, 16, 96, k=1, activation=None, strides=[2, 2])))
    return classify(n, n.op("GlobalAveragePool", x), 96)


def inception(n, x):
    x, channels = unit(n, x, 3, 24, k=7, strides=[2, 2]), 24
    for _ in range(2):
        pooled = n.op("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4, ceil_mode=1)
        branches = [unit(n, source, channels, 12, k=1) for source in (x, x, x, pooled)]
        branches[1:3] = unit(n, branches[1], 12, 26), unit(n, branches[2], 12, 8, k=5)
        x, channels = n.op("Concat", *branches, axis=1), 58
        x = n.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1)
    return classify(n, n.op("GlobalAveragePool", x), 58)


def mobilenet(n, x):
    x = unit(n, x, 3, 24, strides=[2, 2], activation="Relu6")
    for stride in 2, 1:
        y = unit(n, x, 24, 72, k=1, activation="Relu6")
        y = unit(n, y, 72, 72, group=72, strides=[stride] * 2, activation="Relu6")
        y = unit(n, y, 72, 24, k=1, activation=None)
        x = y if stride == 2 else n.op("Add", x, y)
    return classify(n, n.op("GlobalAveragePool", x), 24)


def dilated_linknet(n, x):
    skip = unit(n, x, 3, 20, strides=[2, 2])
    x = total = unit(n, halve(n, skip), 20, 48)
    for dilation in 1, 2, 4, 8:
        x = unit(n, x, 48, 48, dilation=dilation)
        total = n.op("Add", total, x)
    x = n.deconv(total, 48, 20, strides=[2, 2], pads=[1] * 4, output_padding=[1, 1])
    x = n.op("Add", n.op("Relu", x), skip)
    x = n.op("Relu", n.deconv(x, 20, 16, k=4, strides=[2, 2], pads=[1] * 4))
    return unit(n, x, 16, 1, activation="Sigmoid")


NETWORKS = [vgg, resnet, inception, mobilenet, dilated_linknet]
