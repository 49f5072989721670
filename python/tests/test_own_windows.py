"""What lies outside an output's window stays out of it, under default settings and in training."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import fewmul
import fewmul.torch
from builder import F32, Net, relative_error

SAME = {"pads": [1] * 4}
ODD_VALUES = [np.nan, np.inf, -3.4e38, -9999, 150]


def run(net, *outputs, **options):
    """The outputs, and the algorithms that made them."""
    model, feeds = net.done(*outputs)
    session = fewmul.InferenceSession(model.SerializeToString(), **options)
    results = session.run(None, feeds)
    return results, " ".join(step["algorithm"] for step in session.explain()["steps"])


def conv64(x, w, padding=1):
    """In float64, from each output's own window and nothing else."""
    x, w = (torch.as_tensor(array).double() for array in (x, w))
    sums = w.flatten(1) @ functional.unfold(x, w.shape[2:], padding=padding)
    rows = x.shape[2] + 2 * padding - w.shape[2] + 1
    return sums.unflatten(2, (rows, -1)).numpy()


def holed_mask():
    mask = np.ones((1, 64, 56, 56), F32)
    mask[..., 9:34, 14:46] = 0
    return mask


def assert_unspoiled(found, expected, touched):
    """Those that do not read the odd pixel are right to a thousandth of a typical value."""
    found, expected = found[..., ~touched], expected[..., ~touched]
    assert np.abs(found - expected).max() <= 1e-3 * expected.std()


def test_a_partial_convolution_keeps_its_hole():
    net = Net()
    mask, x, w = holed_mask(), net.normal(1, 64, 56, 56), net.kernel(64, 64, 3, 3)
    fed = net.feed(mask)
    count = net.op("Conv", fed, net.const(np.ones_like(w)), **SAME)
    hole = net.op("Equal", count, net.const(0))
    y = net.op("Conv", net.op("Mul", net.feed(x), fed), net.const(w), **SAME)
    (hole, count, y), algorithms = run(net, hole, count, y)
    assert "winograd" in algorithms
    assert hole[0, 0].sum() == 690
    np.testing.assert_array_equal(count, conv64(mask, np.ones_like(w)))
    assert not y[hole].any() and relative_error(y, conv64(x * mask, w)) <= 2e-5


@pytest.mark.parametrize("operator", ["Sqrt", "Log"])
def test_a_local_energy_is_never_negative(operator):
    net = Net()
    x, w = net.normal(1, 32, 48, 48) ** 2, np.abs(net.kernel(32, 32, 3, 3))
    x[..., 7:22, 5:27] = 0
    # As in a narrow Gaussian, a corner adds next to nothing.
    w[..., ::2, ::2] *= F32(1e-9)
    (y,), _ = run(net, net.op(operator, net.op("Conv", net.feed(x), net.const(w), **SAME)))
    with np.errstate(divide="ignore"):
        expected = getattr(np, operator.lower())(conv64(x, w))
    np.testing.assert_allclose(y, expected, rtol=1e-5, atol=1e-5 * (operator == "Log"))


@pytest.mark.parametrize("value", ODD_VALUES)
@pytest.mark.parametrize(("channels", "kernel"), [(32, 3), (32, 5), (3, 7)])
def test_a_no_data_pixel_stays_in_its_windows(value, channels, kernel):
    net, reach = Net(), kernel // 2
    x, w = net.normal(1, channels, 48, 48), net.kernel(32, channels, kernel, kernel)
    x[..., 23, 30] = value
    touched = np.zeros((48, 48), bool)
    touched[23 - reach : 24 + reach, 30 - reach : 31 + reach] = True
    (y,), algorithms = run(net, net.op("Conv", net.feed(x), net.const(w), pads=[reach] * 4))
    expected = conv64(x, w, reach)
    assert "winograd" in algorithms
    assert_unspoiled(y, expected, touched)
    if not np.isfinite(value):
        np.testing.assert_array_equal(y[..., touched], expected[..., touched])


def in_other_units(net, channels, kernel, gain):
    """A map with a no-data pixel and a hole, but for one channel of pressures in pascals."""
    x, w = net.normal(1, channels, 24, 48), net.kernel(64, channels, kernel, kernel)
    x[..., 11, 30], x[..., 4:20, 2:18] = -9999, 0
    x[:, 0], w[:, 0] = 101_325, w[:, 0] * F32(gain)
    reach, touched = kernel // 2, np.zeros((24, 48), bool)
    touched[11 - reach : 12 + reach, 30 - reach : 31 + reach] = True
    return x, w, touched


@pytest.mark.parametrize("gain", [1e-5, 0])
@pytest.mark.parametrize(
    ("channels", "kernel", "device"), [(64, 3, "cpu"), (4, 7, "cpu"), (4, 3, "gpu-emulator")]
)
def test_a_channel_in_other_units_hides_nothing(channels, kernel, device, gain):
    net = Net()
    x, w, touched = in_other_units(net, channels, kernel, gain)
    y = net.op("Conv", net.feed(x), net.const(w), pads=[kernel // 2] * 4)
    algorithm = "auto" if device == "cpu" else "winograd-f4"
    (y,), algorithms = run(net, y, device=device, algorithm=algorithm)
    expected = conv64(x, w, kernel // 2)
    assert "winograd" in algorithms
    assert_unspoiled(y, expected, touched)
    assert not y[expected == 0].any()


def test_a_blur_of_each_channel_is_never_negative_behind_another_layer():
    net = Net()
    x, w = net.normal(1, 32, 48, 48) ** 2, np.abs(net.kernel(32, 32, 3, 3))
    x[:, :16, 7:22, 5:27] = 0
    y = net.op("Conv", net.feed(x), net.const(w * np.eye(32)[..., None, None]), **SAME)
    y = net.op("Conv", y, net.const(np.full((32, 1, 3, 3), 1 / 9)), group=32, **SAME)
    (y,), _ = run(net, net.op("Sqrt", y))
    assert np.isfinite(y).all() and np.sum(y == 0) == 16 * 11 * 18


def test_a_patch_of_infinity_stays_infinite():
    net = Net()
    x, w = net.normal(1, 32, 36, 36), np.abs(net.kernel(32, 32, 3, 3)) + F32(0.01)
    x[..., 10:20, 10:20] = np.inf
    (y,), _ = run(net, net.op("Conv", net.feed(x), net.const(w), **SAME))
    assert np.sum(y == np.inf) == 32 * 12 * 12
    assert relative_error(y[y != np.inf], conv64(x, w)[y != np.inf]) <= 2e-5


@pytest.mark.parametrize("weights", ["constant", "masked in the graph", "input"])
def test_a_causal_layer_does_not_see_the_future(weights):
    def outputs(future):
        net = Net()
        x, w, mask = net.normal(1, 64, 32, 32), net.kernel(64, 64, 3, 3), np.ones((3, 3), F32)
        mask[2] = mask[1, 1:] = 0
        x[..., 16:, :] *= future
        if weights == "constant":
            w = net.const(w * mask)
        else:
            w = net.op("Mul", net.feed(w) if weights == "input" else net.const(w), net.const(mask))
        return run(net, net.op("Conv", net.feed(x), w, **SAME))[0][0][..., :16, :]

    np.testing.assert_array_equal(outputs(future=3), outputs(future=1))


def passes(layer, x, dy):
    """The output and the input's gradient."""
    x = torch.tensor(x, dtype=layer.weight.dtype, requires_grad=True)
    y = layer(x)
    (dx,) = torch.autograd.grad(y, x, torch.tensor(dy, dtype=y.dtype))
    return y.detach().numpy(), dx.numpy()


def converted(weights):
    layer = nn.Conv2d(64, 64, 3, padding=1, bias=False)
    layer.weight.data = torch.from_numpy(weights)
    return fewmul.torch.convert(copy.deepcopy(layer))


def expected_passes(w, x, dy):
    return conv64(x, w), conv64(dy, w.swapaxes(0, 1)[..., ::-1, ::-1].copy())


@pytest.mark.parametrize("value", ODD_VALUES)
def test_training_keeps_a_no_data_pixel_and_a_hole_in_their_windows(value):
    net = Net()
    w, (x, dy) = net.kernel(64, 64, 3, 3), net.normal(2, 1, 64, 56, 56) * holed_mask()
    x[..., 40, 7] = dy[..., 40, 7] = value
    touched = np.zeros((56, 56), bool)
    touched[39:42, 6:9] = True
    layer = converted(w)
    for found, expected in zip(passes(layer, x, dy), expected_passes(w, x, dy), strict=True):
        assert_unspoiled(found, expected, touched)
        assert np.sum(found == 0) == 64 * 690
    assert fewmul.torch.report(layer)[0].engine == "fewmul"


def test_training_sees_past_a_channel_in_other_units():
    x, w, touched = in_other_units(Net(), 64, 3, 1e-5)
    assert_unspoiled(passes(converted(w), x, x)[0], conv64(x, w), touched)


def test_training_follows_weights_that_become_masked_or_counting():
    net, mask = Net(), holed_mask()
    w = net.kernel(64, 64, 3, 3)
    layer = converted(w)
    passes(layer, mask, mask)

    layer.weight.data.fill_(1)
    counts = expected_passes(np.ones_like(w), mask, mask)
    np.testing.assert_array_equal(passes(layer, mask, mask), counts)

    w[..., 2, :] = w[..., 1, 1:] = 0
    layer.weight.data.copy_(torch.from_numpy(w))
    for found, expected in zip(
        passes(layer, mask, mask), expected_passes(w, mask, mask), strict=True
    ):
        np.testing.assert_array_equal(found == 0, expected == 0)
