"""Steps of several layers, and the memory limit, at sizes where the search picks them."""

import numpy as np
import pytest

import fewmul
from builder import Net
from oracle import relative_error


def load(net, output, **options):
    model, feeds = net.done(output)
    return fewmul.InferenceSession(model.SerializeToString(), **options), model, feeds


@pytest.mark.parametrize("fusion", ["search", "greedy"])
@pytest.mark.parametrize("shape", [(1, 16, 1, 112, 112), (2, 5, 1, 9, 9), (1, 8, 1, 1, 40)])
def test_a_volume_of_depth_one_is_not_taken_for_a_map(shape, fusion):
    net = Net()
    y = net.op("Conv", net.input(*shape), net.const(net.kernel(96, shape[1], 1, 1, 1)))
    y = net.op("Conv", y, net.const(net.kernel(96, 1, 1, 3, 3)), group=96, pads=[0, 1, 1] * 2)
    session, model, feeds = load(net, y, fusion=fusion, threads=2)
    reference = fewmul.InferenceSession(model.SerializeToString(), device="reference")
    assert relative_error(session.run(None, feeds)[0], reference.run(None, feeds)[0]) < 2e-5


def test_strips_that_skip_the_padding_repeat_bit_for_bit():
    net = Net()
    y = net.conv(net.input(1, 128, 14, 40), 128, 64, dilations=[6, 6], pads=[6] * 4)
    y = net.op("Conv", y, net.const(net.kernel(64, 1, 5, 5)), group=64, pads=[2] * 4)
    session, _, feeds = load(net, y, fusion="greedy", algorithm="direct", threads=4)
    assert len({session.run(None, feeds)[0].tobytes() for _ in range(200)}) == 1


def test_the_limit_may_be_below_a_map_that_strips_never_store():
    net = Net()
    y = net.op("Relu", net.same(net.input(1, 3, 384, 512), 3, 64))
    session, _, feeds = load(net, net.conv(y, 64, 4, 1), memory_limit="24M", threads=2)
    plan = session.explain()
    assert plan["arena_bytes"] + plan["weight_bytes"] < 24 << 20 < 64 * 384 * 512 * 4
    assert session.run(None, feeds)[0].shape == (1, 4, 384, 512)


def test_an_early_segment_leaves_memory_for_a_later_one():
    net = Net()
    y = net.input(1, 128, 48, 48)
    for layer in range(8):
        y = net.same(y, 128, 128)
        if layer == 3:
            y = net.op("CumSum", y, net.const(2, np.int64))
    for limit in range(20, 40, 2):
        session, _, _ = load(net, y, memory_limit=f"{limit}M", threads=2)
        assert session.explain()["weight_bytes"] < limit << 20


def test_the_limit_covers_the_forms_of_all_the_sizes_that_were_run():
    net = Net()
    y = net.input(1, 128, 8, 8, dims=[1, 128, "height", "width"])
    for _ in range(6):
        y = net.same(y, 128, 128)
    session, _, _ = load(net, y, memory_limit="32M", threads=2)
    for size in (36, 120, 36, 4, 120):
        session.run(None, {"x0": net.normal(1, 128, size, size)})
        plan = session.explain()
        assert plan["arena_bytes"] + plan["weight_bytes"] < 32 << 20
