"""The faults that users of other engines have met in int8, each with the right values."""

import numpy as np
import pytest

import fewmul
from builder import F32
from int8_layers import S8, U8, Int8Net, Real, Rounded, convolve, dequantized

PADDED = {"pads": [1] * 4}


def large_products(n):
    def extreme(*shape):
        sizes = n.rng.integers(110, 128, shape)
        sizes[::2] = -1 - sizes[::2]
        return sizes.astype(S8)

    def bright(*shape):
        return n.activation(n.rng.integers(200, 256, shape).astype(U8), 0.02, 0)

    x = bright(1, 128, 14, 14)
    for k in 1, 3:
        weights = n.parameter(extreme(32, 128, k, k), 0.01)
        yield n.rounded(n.layer(x, weights, pads=[k // 2] * 4), U8)
    row, matrix = bright(1, 512), n.parameter(extreme(40, 512).T.copy(), 0.01)
    yield n.rounded(Real(n.op("MatMul", row.name, matrix.name), row.value @ matrix.value), U8)


def stripes_and_checks(n):
    """They are the worst data for a tile's transforms."""
    rows, columns = np.indices((36, 24))
    noise = n.rng.integers(0, 2, rows.shape)
    pattern = np.choose(rows // 12, [(rows + columns) % 2, columns // 2 % 2, noise])
    taps = n.rng.choice([-127, 127], (32, 1, 3, 3))
    taps[0], taps[1] = 127, 127 - 254 * (np.indices((3, 3)).sum(0) % 2)
    x = n.activation(np.tile(127 - 255 * pattern, (1, 256, 1, 1)).astype(S8), 0.03, 0)
    yield n.rounded(n.layer(x, n.parameter(taps.repeat(256, 1).astype(S8), 0.002), **PADDED), S8)


def padding_is_the_zero_point(n):
    for dtype, zero in (U8, 201), (S8, -128):
        x = n.activation(n.integers(dtype, 1, 24, 9, 11), 0.05, zero)
        pad = n.through(n.op("Pad", x.name, n.ints(0, 0, 2, 0, 0, 0, 1, 1)), 0.05, zero, dtype)
        padded = Real(pad, np.pad(x.value, [(0, 0), (0, 0), (2, 1), (0, 1)]))
        strided, depthwise = {"pads": [0, 0, 1, 1], "strides": [2, 2]}, PADDED | {"group": 24}
        for source, attributes in (x, PADDED), (x, strided), (x, depthwise), (padded, {}):
            weights = n.integers(S8, 24, 24 // attributes.get("group", 1), 3, 3)
            yield n.rounded(n.layer(source, n.parameter(weights, 0.004), **attributes), dtype)


def signed_and_unsigned(n):
    for data, dtype, zero in (U8, S8, 0), (S8, S8, 0), (U8, U8, 119), (S8, U8, 140), (S8, S8, -9):
        x = n.activation(n.integers(data, 1, 19, 10, 10), 0.04, 37)
        weights = (n.rng.choice([-3, -1, 1, 3], (21, 19, 3, 3)) + zero).astype(dtype)
        yield n.rounded(n.layer(x, n.parameter(weights, 0.1, zero), **PADDED), data)


def qlinear_bias_has_its_filters_scale(n):
    x = dequantized(n.integers(U8, 1, 16, 12, 12), 0.03, 90)
    weights, bias = n.integers(S8, 20, 16, 3, 3), n.rng.integers(-200000, 200000, 20)
    scales = np.geomspace(2e-4, 4e-3, 20).astype(F32)
    value = convolve(x, dequantized(weights, scales, 0), **PADDED)
    value += (bias * 0.03 * scales)[:, None, None]
    before, after = (n.const(0.03), n.const(90, U8)), (n.const(0.25), n.const(128, U8))
    y = n.op("QuantizeLinear", n.feed(x.astype(F32)), *before)
    filters = n.const(weights, S8), n.const(scales), n.const(np.zeros(20), S8)
    y = n.op("QLinearConv", y, *before, *filters, *after, n.const(bias, np.int32), **PADDED)
    yield Rounded(n.op("DequantizeLinear", y, *after), np.clip(value / 0.25, -128, 127), 0.25)


def transposed_scales(n, axis=1):
    x, spread = n.activation(n.integers(S8, 1, 16, 7, 8), 0.05, -20), np.zeros((1, 16, 13, 15))
    spread[..., ::2, ::2] = x.value
    weights = n.parameter(n.integers(S8, 16, 16, 3, 3), np.geomspace(1e-3, 1e-2, 16), axis=axis)
    value = convolve(spread, weights.value.swapaxes(0, 1)[..., ::-1, ::-1], [2] * 4)
    yield n.rounded(Real(n.op("ConvTranspose", x.name, weights.name, strides=[2, 2]), value), S8)


def bias_keeps_its_own_scale(n):
    x = n.activation(n.integers(U8, 1, 16, 10, 10), 0.02, 128)
    weights = n.parameter(n.integers(S8, 24, 16, 3, 3), 0.003)
    for dtype in np.int32, S8:
        bias = n.parameter(n.rng.integers(-120, 120, 24).astype(dtype), 0.07)
        yield n.rounded(n.layer(x, weights, bias, **PADDED), U8)


def bias_between_coarse_products(n):
    """A product is worth several steps of the result, so the bias cannot be rounded to one."""
    x = n.activation(n.rng.integers(127, 130, (1, 4, 6, 6)).astype(U8), 0.5, 128)
    weights = n.parameter(n.rng.integers(-1, 2, (8, 4, 1, 1)).astype(S8), 1.0)
    bias = n.normal(8)
    yield n.rounded(n.layer(x, weights, Real(n.const(bias), bias)), U8)


def bias_at_the_limit_of_int32(n):
    x = n.activation(n.integers(U8, 1, 16, 10, 10), 0.5, 100)
    weights = n.parameter(n.integers(S8, 16, 16, 3, 3), 2**-29)
    bias = n.parameter(np.resize([2**31 - 1, 1 - 2**31], 16).astype(np.int32), 2**-30)
    yield n.rounded(n.layer(x, weights, bias, **PADDED), U8, 0.02, 128)


def multiplier_above_one(n):
    x = n.activation(n.rng.integers(126, 131, (1, 16, 10, 10)).astype(U8), 0.6, 128)
    for scale in 0.23, 0.011, 1e-12:
        weights = n.parameter(n.rng.integers(-1, 2, (16, 16, 3, 3)).astype(S8), 1.0)
        y = n.layer(x, weights, **PADDED)
        yield n.rounded(Real(y.name, np.round(y.value / F32(0.6)) * F32(0.6)), U8, scale, 120)


def quantisation_saturates(n):
    sizes = F32([np.inf, 3e38, 1e15, 3e5, 7, 0.0256, 0.0128, 0.0127, 0])
    values = np.resize(np.concatenate([sizes, -sizes]), (1, 17, 5, 7))
    x = Real(n.feed(values), values.astype(float))
    yield from (n.rounded(x, S8, 1e-4, 0), n.rounded(x, U8, 1e-4, 77))


def clamps_within_the_range(n):
    x = n.activation(n.integers(S8, 1, 16, 10, 10), 0.02, 0)
    a, b = (n.layer(x, n.parameter(n.integers(S8, 16, 16, 3, 3), 0.003), **PADDED) for _ in "ab")
    yield n.rounded(Real(n.op("Relu", a.name), a.value.clip(0)), S8, 0.11, 0)
    clipped = n.op("Clip", b.name, n.const(0), n.const(6))
    yield n.rounded(Real(clipped, b.value.clip(0, 6)), S8, 0.07, -30)


def addition_rounds_once(n):
    a = n.activation(n.integers(U8, 2, 20, 9, 9), 0.043, 109)
    for shape, scale in ((2, 20, 9, 9), 0.091), ((2, 20, 9, 9), 0.0002), ((1, 20, 1, 1), 0.017):
        b = n.activation(n.integers(U8, *shape), scale, 131)
        yield n.rounded(Real(n.op("Add", a.name, b.name), a.value + b.value), U8)


def concat_rescales_each_part(n):
    sizes = (5, 0.05, 100), (16, 0.05, 7), (11, 0.013, 100), (3, 0.2, 128)
    parts = (n.activation(n.integers(U8, 1, count, 6, 7), *rest) for count, *rest in sizes)
    names, values = zip(*parts, strict=True)
    yield n.rounded(Real(n.op("Concat", *names, axis=1), np.concatenate(values, 1)), U8, 0.05, 100)


def mean_pads_with_real_zero(n):
    x, ones = n.activation(n.integers(U8, 1, 16, 9, 10), 0.05, 190), np.ones((16, 1, 3, 3))
    total, inside = (convolve(a, ones, group=16, **PADDED) for a in (x.value, 1 + 0 * x.value))
    for counts, count in enumerate([inside, 9]):
        y = n.op("AveragePool", x.name, kernel_shape=[3, 3], count_include_pad=counts, **PADDED)
        yield n.rounded(Real(y, total / count), U8)


def large_means(n):
    levels = np.linspace(120, 240, 16).astype(int)[:, None, None]
    x = n.activation((n.rng.integers(0, 16, (1, 16, 130, 130)) + levels).astype(U8), 0.02, 3)
    whole = n.op("GlobalAveragePool", x.name)
    yield n.rounded(Real(whole, x.value.mean((2, 3), keepdims=True)), U8)
    wide = n.op("AveragePool", x.name, kernel_shape=[65, 65], strides=[65, 65])
    yield n.rounded(Real(wide, x.value.reshape(1, 16, 2, 65, 2, 65).mean((3, 5))), U8)


def maximum_of_real_values(n):
    for before, after in (-0.05, -0.05), (0.05, 0.031):
        x = n.activation(n.integers(S8, 1, 16, 9, 9), before, 60)
        padded = np.pad(x.value, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=-np.inf)
        value = np.lib.stride_tricks.sliding_window_view(padded, (2, 2), (2, 3)).max((4, 5))
        y = n.op("MaxPool", x.name, kernel_shape=[2, 2], **PADDED)
        yield n.rounded(Real(y, value), S8, after, 60)


CASES = [
    *(large_products, stripes_and_checks, padding_is_the_zero_point, signed_and_unsigned),
    *(qlinear_bias_has_its_filters_scale, transposed_scales, bias_keeps_its_own_scale),
    *(bias_between_coarse_products, bias_at_the_limit_of_int32, multiplier_above_one),
    *(quantisation_saturates, clamps_within_the_range, addition_rounds_once),
    *(concat_rescales_each_part, mean_pads_with_real_zero, large_means, maximum_of_real_values),
]
ALGORITHMS = pytest.mark.parametrize("algorithm", ["auto", "direct", "winograd"])


def found_steps(net, outputs, algorithm="auto"):
    """Each output in steps, and the plan's steps that multiply."""
    model, feeds = net.done(*(output.name for output in outputs))
    session = fewmul.InferenceSession(model.SerializeToString(), algorithm=algorithm)
    results = session.run(None, feeds)
    layers = [step for step in session.explain()["steps"] if step["macs"]]
    return [y / F32(own.scale) for y, own in zip(results, outputs, strict=True)], layers


def assert_nearest(found, outputs):
    """Only a value within 0.05 of a half may go to its other neighbour."""
    for steps, output in zip(found, outputs, strict=True):
        assert steps.shape == output.steps.shape and np.abs(steps - output.steps).max() <= 0.55


@ALGORITHMS
@pytest.mark.parametrize("case", CASES)
def test_each_result_is_the_nearest_step(case, algorithm):
    net = Int8Net(case.__name__)
    outputs = list(case(net))
    found, layers = found_steps(net, outputs, algorithm)
    assert_nearest(found, outputs)
    assert all("int8" in step["algorithm"] for step in layers)


def test_scales_along_the_input_channels_leave_the_layer_in_float_and_say_so():
    net = Int8Net()
    outputs = [*transposed_scales(net, axis=0), *transposed_scales(net, axis=1)]
    found, layers = found_steps(net, outputs)
    assert_nearest(found, outputs)
    odd, usual = sorted(layers, key=lambda step: "int8" in step["algorithm"])
    reason = "its weights' scales do not run along the filters"
    assert "int8" in usual["algorithm"]
    assert odd["declined"][0] == {"algorithm": "int8", "reason": reason}


@ALGORITHMS
@pytest.mark.parametrize("zero", [0, 7])
def test_halves_go_to_the_even_step(algorithm, zero):
    """With scales that are powers of two, every value is exact."""
    n = Int8Net()
    x, other = (
        n.activation(n.rng.integers(0, 16, (1, 32, 24, 24)).astype(U8), 2**-3, 8) for _ in "ab"
    )
    weights = n.parameter(n.rng.integers(-7, 8, (32, 32, 3, 3)).astype(S8), 2**-4)
    total = Real(n.op("Add", x.name, other.name), x.value + other.value)
    product = Real(n.op("Mul", x.name, other.name), x.value * other.value)
    mean = n.op("AveragePool", x.name, kernel_shape=[2, 3], strides=[2, 3])
    mean = Real(mean, x.value.reshape(1, 32, 12, 2, 8, 3).sum((3, 5)) / 6)
    results = (
        (n.layer(x, weights, **PADDED), 2**-3),
        (total, 2**-2),
        (product, 2**-4),
        (mean, 2**-3),
    )
    outputs = [n.rounded(y, S8, scale, zero) for y, scale in results]
    for steps, output in zip(found_steps(n, outputs, algorithm)[0], outputs, strict=True):
        assert (output.steps % 1 == 0.5).any() and np.array_equal(steps, np.round(output.steps))
