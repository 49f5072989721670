"""The NumPy front end of the filter's gradient. The Rust tests cover the kernels."""

import numpy as np
import pytest

import fewmul
from oracle import relative_error

RNG = np.random.default_rng(0)
X = RNG.standard_normal((3, 20, 17, 19)).astype(np.float32)
DY = RNG.standard_normal((3, 24, 17, 19)).astype(np.float32)


def expected(x, dy):
    padded = np.pad(x.astype(np.float64), [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    return np.einsum("nkhw,nchwij->kcij", dy, windows, optimize=True).astype(np.float32)


def channels_last(array):
    return np.ascontiguousarray(array.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)


VIEWS = {
    "plain": lambda a: a,
    "channels last": channels_last,
    "sliced channels": lambda a: channels_last(a)[:, 1:-2],
    "reversed": lambda a: channels_last(a)[::-1, ::-1, :, ::-1],
    "stepped": lambda a: a[::2, ::3, 1:, ::2],
    "repeated": lambda a: np.broadcast_to(a[:1, :, :1], a.shape),
    "fortran": np.asfortranarray,
    "big-endian": lambda a: a.astype(">f4"),
}


@pytest.mark.parametrize("algorithm", ["auto", "winrs", "direct"])
@pytest.mark.parametrize("view", VIEWS)
def test_any_strides(view, algorithm):
    x, dy = VIEWS[view](X), VIEWS[view](DY)
    found = fewmul.conv_backward_filter(x, dy, (3, 3), padding=1, algorithm=algorithm)
    assert relative_error(found, expected(x, dy)) < 2e-5


def test_the_report_tells_copies_from_the_workspace():
    reports = []
    for view in (VIEWS["plain"], channels_last):
        fewmul.conv_backward_filter(view(X), view(DY), 3, padding=1, on_report=reports.append)
    assert [report.copy_bytes for report in reports] == [X.nbytes + DY.nbytes, 0]
    assert reports[0].workspace_bytes == reports[1].workspace_bytes > 0
    assert reports[0].algorithm.startswith("winograd")


def test_an_empty_batch_gives_zeros():
    found = fewmul.conv_backward_filter(X[:0], DY[:0], 3, padding=1)
    assert found.shape == (24, 20, 3, 3) and not found.any()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"dy": DY.astype(np.float64)}, ["float32", "float64"]),
        ({"dy": DY[:2]}, ["[3, 20, 17, 19]", "[2, 24, 17, 19]"]),
        ({"dy": DY[0]}, ["[3, 20, 17, 19]", "[24, 17, 19]"]),
        ({"padding": 0}, ["[3, 24, 15, 17]", "[3, 24, 17, 19]"]),
        ({"groups": 3}, ["3 groups"]),
        ({"groups": 0}, ["0 groups"]),
        ({"stride": 0}, ["strides"]),
        ({"padding": -1}, ["padding", "-1"]),
        ({"kernel_shape": (3, 3, 3)}, ["kernel_shape"]),
        ({"kernel_shape": 0}, ["[24, 20, 0, 0]"]),
        ({"dilation": 1.5}, ["dilation", "1.5"]),
        ({"device": "tpu"}, ["tpu"]),
        ({"algorithm": "fft"}, ["fft", "winrs"]),
    ],
)
def test_a_mistake_is_named(changes, words):
    with pytest.raises(fewmul.Error) as caught:
        fewmul.conv_backward_filter(**{"x": X, "dy": DY, "kernel_shape": 3, "padding": 1} | changes)
    assert all(word in str(caught.value) for word in words), caught.value
