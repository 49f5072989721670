"""Builds quantised layers, and works out in float64 what they stand for."""

from typing import NamedTuple

import numpy as np

from builder import F32, Net

U8, S8 = np.uint8, np.int8


class Real(NamedTuple):
    """A tensor's name in the model, and its exact value."""

    name: str
    value: np.ndarray


class Rounded(NamedTuple):
    """A quantised output: its name, its exact value in steps, and the size of a step."""

    name: str
    steps: np.ndarray
    scale: float


def convolve(x, w, pads=(0, 0, 0, 0), strides=(1, 1), group=1):
    x = np.pad(np.asarray(x, float), [(0, 0), (0, 0), pads[::2], pads[1::2]])
    windows = np.lib.stride_tricks.sliding_window_view(x, w.shape[2:], (2, 3))
    windows = windows[:, :, :: strides[0], :: strides[1]]
    windows = windows.reshape(len(x), group, -1, *windows.shape[2:])
    filters = np.asarray(w, float).reshape(group, -1, *w.shape[1:])
    y = np.einsum("ngcyxrs,gkcrs->ngkyx", windows, filters, optimize=True)
    return y.reshape(len(y), -1, *y.shape[3:])


def dequantized(integers, scale, zero, axis=0):
    along = [-1 if own == axis else 1 for own in range(integers.ndim)]
    return (integers.astype(float) - np.reshape(zero, along)) * np.reshape(F32(scale), along)


class Int8Net(Net):
    def integers(self, dtype, *shape):
        limits = np.iinfo(dtype)
        return self.rng.integers(limits.min, limits.max + 1, shape).astype(dtype)

    def through(self, x, scale, zero, dtype):
        """Quantises `x`, and dequantises it."""
        parameters = self.const(scale), self.const(zero, dtype)
        return self.op("DequantizeLinear", self.op("QuantizeLinear", x, *parameters), *parameters)

    def activation(self, integers, scale, zero):
        value = dequantized(integers, scale, zero)
        return Real(self.through(self.feed(value.astype(F32)), scale, zero, integers.dtype), value)

    def parameter(self, integers, scale, zero=0, axis=0):
        zero, dtype = np.broadcast_to(zero, np.shape(scale)), integers.dtype
        operands = self.const(integers, dtype), self.const(scale), self.const(zero, dtype)
        name = self.op("DequantizeLinear", *operands, axis=axis)
        return Real(name, dequantized(integers, scale, zero, axis))

    def layer(self, x, weights, bias=None, **attributes):
        value = convolve(x.value, weights.value, **attributes)
        if bias is None:
            return Real(self.op("Conv", x.name, weights.name, **attributes), value)
        name = self.op("Conv", x.name, weights.name, bias.name, **attributes)
        return Real(name, value + bias.value[:, None, None])

    def rounded(self, y, dtype, scale=None, zero=None):
        """Quantises a result, by default over its own range."""
        limits = np.iinfo(dtype)
        if scale is None:
            low, high = min(y.value.min(), 0), max(y.value.max(), 0)
            scale = (high - low) / 254
            zero = limits.min - round(low / scale)
        scale = float(F32(scale))
        steps = np.clip(y.value / scale, limits.min - zero, limits.max - zero)
        return Rounded(self.through(y.name, scale, zero, dtype), steps, scale)
