"""Seeded random graphs with branches, shared weights, and inner tensors among the outputs.

Every layer is continuous, so a rounding difference cannot flip a result. The batch and the
picture's sizes are declared free, as they are in many exported models.
"""

import math
import random
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from builder import Net

CHANNELS = 1, 2, 3, 4, 7, 8, 16, 17, 24, 32, 33, 48
SIDES = 1, 2, 3, 5, 8, 12, 13, 20, 27
MOST_ELEMENTS = 40_000


class Value(NamedTuple):
    name: str
    shape: tuple[int, int, int, int]


def random_graph(seed):
    """Returns the model and its feeds."""
    return Grower(seed).grow()


class Grower:
    """Each layer takes a value of four axes and returns another, or None if it does not fit."""

    def __init__(self, seed):
        self.net, self.random = Net(f"graph {seed}", opset=21, ir=10), random.Random(seed)
        self.op, self.const, self.ints = self.net.op, self.net.const, self.net.ints
        self.values, self.weights = [], {}

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability):
        return self.random.random() < probability

    def grow(self):
        shape = self.pick(1, 1, 2, 3), self.pick(*CHANNELS), self.pick(*SIDES), self.pick(*SIDES)
        self.values.append(Value(self.net.input(*shape, dims=["n", shape[1], "h", "w"]), shape))
        layers = [self.conv] * 6 + [self.activation, self.spelled_out, self.arithmetic] * 3
        layers += [self.concat, self.pool, self.normalise] * 2
        layers += [self.deconv, self.resize, self.excite, self.shuffle, self.transpose, self.pad]
        layers += [self.slice, self.split, self.rearrange, self.reduce, self.dense, self.softmax]
        wanted = self.random.randint(3, 14)
        while len(self.values) < wanted:
            x = self.values[-1] if self.chance(0.7) else self.pick(*self.values)
            # A result that is too large stays in the graph as a dead end.
            if (y := self.pick(*layers)(x)) and 0 < math.prod(y.shape) <= MOST_ELEMENTS:
                self.values.append(y)
        used = {name for node in self.net.nodes for name in node.input}
        outputs = [x.name for x in self.values[1:] if x.name not in used or self.chance(0.15)]
        return self.net.done(*outputs)

    def weight(self, *shape, fan_in=1):
        """Often one that another layer uses too, and sometimes an input."""
        key = shape, fan_in
        if key not in self.weights or self.chance(0.4):
            values = np.asarray(self.net.normal(*shape) / np.float32(math.sqrt(fan_in)))
            self.weights[key] = self.net.feed(values) if self.chance(0.1) else self.const(values)
        return self.weights[key]

    def window(self):
        kernel = self.pick([3, 3], [3, 3], [3, 3], [1, 1], [1, 1], [2, 2], [5, 5], [1, 4])
        dilations = self.pick([1, 1], [1, 1], [1, 1], [2, 2], [3, 1])
        same = [(size - 1) * rate // 2 for size, rate in zip(kernel, dilations, strict=True)] * 2
        pads = self.pick(same, same, [0] * 4, [self.pick(0, 1, 2) for _ in range(4)])
        strides = self.pick([1, 1], [1, 1], [1, 1], [2, 2], [1, 3])
        return {"kernel_shape": kernel, "dilations": dilations, "pads": pads, "strides": strides}

    def filters(self, channels):
        group = self.pick(1, 1, 1, channels, 2 - channels % 2)
        outputs = self.pick(*CHANNELS) if group == 1 else group * self.pick(1, 2)
        return group, self.pick(outputs, channels)

    def conv(self, x):
        window, (group, outputs) = self.window(), self.filters(x.shape[1])
        if min(sides := slide(x.shape[2:], **window)) < 1:
            return None
        taps = x.shape[1] // group, *window["kernel_shape"]
        weights = self.weight(outputs, *taps, fan_in=math.prod(taps))
        bias = [self.weight(outputs)] if self.chance(0.7) else []
        y = self.op("Conv", x.name, weights, *bias, group=group, **window)
        return Value(y, (x.shape[0], outputs, *sides))

    def deconv(self, x):
        (n, c, h, w), (group, outputs) = x.shape, self.filters(x.shape[1])
        size, pad, extra = self.pick((2, 0, 0), (3, 1, 1), (4, 1, 0))
        weights = self.weight(c, outputs // group, size, size, fan_in=c // group * size)
        geometry = {"strides": [2, 2], "pads": [pad] * 4, "output_padding": [extra] * 2}
        y = self.op("ConvTranspose", x.name, weights, self.weight(outputs), group=group, **geometry)
        return Value(y, (n, outputs, 2 * h, 2 * w))

    def pool(self, x):
        size, stride, pad = self.pick((2, 2, 0), (2, 2, 0), (3, 2, 1), (3, 1, 1))
        window = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [pad] * 4}
        if min(sides := slide(x.shape[2:], dilations=[1, 1], **window)) < 1:
            return None
        average = {"count_include_pad": self.pick(0, 1)} if self.chance(0.4) else {}
        y = self.op("AveragePool" if average else "MaxPool", x.name, **window, **average)
        return Value(y, (*x.shape[:2], *sides))

    def activation(self, x):
        plain = "Sigmoid Tanh HardSwish HardSigmoid Gelu Mish Elu Softplus Abs Neg Erf Identity"
        kind, operands, attributes = self.pick(
            *[("Relu", [], {})] * 3,
            *[(self.pick(*plain.split()), [], {})] * 4,
            ("Gelu", [], {"approximate": "tanh"}),
            ("LeakyRelu", [], {"alpha": self.pick(0.1, -0.5, 2.0)}),
            ("Clip", [self.pick(-1, 0), self.pick(0.7, 6)], {}),
            ("PRelu", [self.net.normal(x.shape[1], 1, 1)], {}),
        )
        return x._replace(name=self.op(kind, x.name, *map(self.const, operands), **attributes))

    def either_order(self, kind, *operands):
        return self.op(kind, *self.random.sample(operands, len(operands)))

    def spelled_out(self, x):
        """An activation as exporters spell it, or a near miss that must not be taken for one."""

        def inner(kind, *operands, **attributes):
            name = self.op(kind, *operands, **attributes)
            if self.chance(0.1):
                self.values.append(x._replace(name=name))
            return name

        def number(value):
            return self.const(value * (1.25 if self.chance(0.1) else 1))

        def times_x(gate):
            return self.either_order("Mul", self.like(x) if self.chance(0.1) else x.name, gate)

        def hard_swish():
            clipped = inner("Clip", inner("Add", x.name, number(3)), self.const(0), number(6))
            if self.chance(0.5):
                return self.op("Div", times_x(clipped), number(6))
            return times_x(inner("Mul", clipped, number(1 / 6)))

        def gelu():
            gate = inner("Add", inner("Erf", inner("Div", x.name, number(2**0.5))), number(1))
            if self.chance(0.5):
                return self.either_order("Mul", times_x(gate), number(0.5))
            return times_x(inner("Mul", number(0.5), gate))

        def leaky():
            positive = self.op("Greater", x.name, self.const(0))
            return self.op("Where", positive, x.name, inner("Mul", x.name, number(0.1)))

        spelling = self.pick(
            lambda: times_x(inner("Sigmoid", x.name)),
            lambda: times_x(inner("HardSigmoid", x.name, alpha=self.pick(1 / 6, 1 / 6, 0.2))),
            lambda: times_x(inner("Tanh", inner("Softplus", x.name))),
            lambda: self.op("Min", inner("Max", x.name, self.const(0)), number(6)),
            lambda: self.op("Cast", self.op("Cast", x.name, to=TensorProto.DOUBLE), to=1),
            hard_swish,
            gelu,
            leaky,
        )
        return x._replace(name=spelling())

    def like(self, x):
        return self.pick(*(other.name for other in self.values if other.shape == x.shape))

    def arithmetic(self, x):
        shape = self.pick((), (x.shape[1], 1, 1), [self.pick(1, size) for size in x.shape])
        other = self.like(x) if self.chance(0.6) else self.weight(*shape)
        kind = self.pick("Add", "Add", "Add", "Mul", "Sub", "Max", "Min", "Sum")
        return x._replace(name=self.either_order(kind, x.name, other))

    def excite(self, x):
        channels, narrow = x.shape[1], self.pick(2, 8)
        y = self.op("GlobalAveragePool", x.name)
        y = self.net.conv(
            self.op("Relu", self.net.conv(y, channels, narrow, 1)), narrow, channels, 1
        )
        gate = self.op(self.pick("Sigmoid", "HardSigmoid"), y)
        return x._replace(name=self.either_order("Mul", x.name, gate))

    def normalise(self, x):
        _, channels, h, w = x.shape
        # Normalising a few values would only magnify their rounding errors.
        if self.chance(0.5) or min(h, w) < 5:
            return x._replace(name=self.net.norm(x.name, channels))
        kind, shape, attributes = self.pick(
            ("InstanceNormalization", [channels], {}),
            ("GroupNormalization", [channels], {"num_groups": 2 - channels % 2}),
            ("LayerNormalization", [w], {}),
            ("LayerNormalization", [channels, h, w], {"axis": 1}),
        )
        scale, bias = self.weight(*shape), self.weight(*shape)
        return x._replace(name=self.op(kind, x.name, scale, bias, epsilon=1e-2, **attributes))

    def softmax(self, x):
        kind = self.pick("Softmax", "Softmax", "LogSoftmax")
        return x._replace(name=self.op(kind, x.name, axis=self.pick(1, 2, -1)))

    def resize(self, x):
        shape = *x.shape[:2], *(self.pick(2 * size, 2 * size, 7) for size in x.shape[2:])
        origin = self.pick("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel")
        mode = self.pick("nearest", "linear", "linear", "cubic")
        attributes = {"mode": mode, "coordinate_transformation_mode": origin}
        return Value(self.op("Resize", x.name, "", "", self.ints(*shape), **attributes), shape)

    def concat(self, x):
        axis = self.pick(1, 1, 1, 0, 2, 3)
        alike = [y for y in self.values if resized(y, axis, 0) == resized(x, axis, 0)]
        parts = [x, *self.random.choices(alike, k=self.pick(1, 1, 2, 3))]
        self.random.shuffle(parts)
        y = self.op("Concat", *(part.name for part in parts), axis=axis)
        return Value(y, resized(x, axis, sum(part.shape[axis] for part in parts)))

    def split(self, x):
        if (channels := x.shape[1]) < 2:
            return None
        first = self.random.randrange(1, channels)
        y = self.op("Split", x.name, self.ints(first, channels - first), axis=1)
        self.net.nodes[-1].output.append(f"{y}_rest")
        self.values.append(Value(f"{y}_rest", resized(x, 1, channels - first)))
        return Value(y, resized(x, 1, first))

    def slice(self, x):
        axis, step = self.pick(1, 1, 2, 3), self.pick(1, 1, 2, -1)
        start, end = self.random.randrange(x.shape[axis]), 9999 * step
        y = self.op("Slice", x.name, *map(self.ints, (start, end, axis, step)))
        return Value(y, resized(x, axis, len(range(x.shape[axis])[start:end:step])))

    def pad(self, x):
        n, c, h, w = x.shape
        top, left, bottom, right = (self.pick(0, 1, 1, 2) for _ in range(4))
        mode = self.pick("constant", "constant", "edge", "reflect" if min(h, w) > 2 else "edge")
        pads, value = self.ints(0, 0, top, left, 0, 0, bottom, right), self.pick(0, 0, 1.5)
        y = self.op("Pad", x.name, pads, self.const(value), mode=mode)
        return Value(y, (n, c, top + h + bottom, left + w + right))

    def transpose(self, x):
        order = self.pick([0, 2, 3, 1], [0, 3, 1, 2], self.random.sample(range(4), 4))
        return Value(self.op("Transpose", x.name, perm=order), tuple(x.shape[i] for i in order))

    def shuffle(self, x):
        n, c, h, w = x.shape
        if c % 2:
            return None
        y = self.op("Reshape", x.name, self.ints(n, 2, -1, h, w))
        y = self.op("Transpose", y, perm=[0, 2, 1, 3, 4])
        return x._replace(name=self.op("Reshape", y, self.op("Shape", x.name)))

    def rearrange(self, x):
        n, c, h, w = x.shape
        if c % 4 == 0:
            y = self.op("DepthToSpace", x.name, blocksize=2, mode=self.pick("DCR", "CRD"))
            return Value(y, (n, c // 4, 2 * h, 2 * w))
        if h % 2 == w % 2 == 0:
            return Value(self.op("SpaceToDepth", x.name, blocksize=2), (n, 4 * c, h // 2, w // 2))
        return Value(self.op("Tile", x.name, self.ints(1, 2, 1, 1)), (n, 2 * c, h, w))

    def reduce(self, x):
        axes = self.pick([2, 3], [2, 3], [1], [3], [0, 2])
        y = self.op(self.pick("ReduceMean", "ReduceMax", "ReduceL2"), x.name, self.ints(*axes))
        return Value(y, tuple(1 if axis in axes else size for axis, size in enumerate(x.shape)))

    def dense(self, x):
        """A matrix product over the channels, as ConvNeXt has it."""
        channels, outputs = x.shape[1], self.pick(*CHANNELS)
        y = self.op("Transpose", x.name, perm=[0, 2, 3, 1])
        y = self.op("MatMul", y, self.weight(channels, outputs, fan_in=channels))
        y = self.op("Transpose", self.op("Add", y, self.weight(outputs)), perm=[0, 3, 1, 2])
        return Value(y, resized(x, 1, outputs))


def resized(x, axis, size):
    return *x.shape[:axis], size, *x.shape[axis + 1 :]


def slide(sides, kernel_shape, dilations, pads, strides):
    """The sides of a sliding window's result."""
    return [
        (side + pads[i] + pads[i + 2] - (kernel_shape[i] - 1) * dilations[i] - 1) // strides[i] + 1
        for i, side in enumerate(sides)
    ]
