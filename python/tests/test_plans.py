"""Plans follow the shapes, and the values that decide shapes."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import fewmul
from builder import Net
from oracle import assert_same, expected_outputs


def free_size_model():
    net = Net()
    x = net.input(1, 16, 8, 8, dims=["n", 16, "h", "w"])
    y = net.op("GlobalAveragePool", net.op("Relu", net.same(x, 16, 40, dilation=2)))
    batch = net.op("Shape", y, end=1)
    return net, net.done(net.op("Reshape", y, net.op("Concat", batch, net.ints(-1), axis=0)))[0]


def assert_runs(session, model, feeds):
    assert_same(session.run(None, feeds), expected_outputs(model, feeds))


def test_more_sizes_than_the_cache_holds():
    net, model = free_size_model()
    session = fewmul.InferenceSession(model.SerializeToString())
    for size in [*range(1, 41), 1, 20, 40]:
        assert_runs(session, model, {"x0": net.normal(1 + size % 3, 16, size, 50 - size)})
    assert {step["device"] for step in session.explain()["steps"]} == {"cpu"}


def test_threads_share_a_session():
    net, model = free_size_model()
    session = fewmul.InferenceSession(model.SerializeToString(), threads=2)
    feeds = [{"x0": net.normal(1, 16, 20 + i % 7 * 9, 31)} for i in range(60)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda feed: session.run(None, feed), feeds))
    for feed, result in zip(feeds, results, strict=True):
        assert_same(result, expected_outputs(model, feed))


def test_an_input_that_gives_a_shape_is_part_of_the_key():
    net = Net()
    y = net.op("Reshape", net.input(192), net.feed(np.array([1, 4, 6, 8])))
    model, feeds = net.done(net.same(y, 4, 8))
    session = fewmul.InferenceSession(model.SerializeToString())
    for shape in [1, 4, 6, 8], [1, 4, 8, 6], [2, 4, -1, 3], [1, 4, 6, 8]:
        assert_runs(session, model, feeds | {"x1": np.array(shape)})


def test_a_shape_that_depends_on_a_result_starts_a_new_stage():
    net = Net()
    y = net.op("Relu", net.same(net.input(1, 8, 20, 20), 8, 8))
    ends = net.op("Cast", net.op("Mul", net.input(2), net.const(2)), to=onnx.TensorProto.INT64)
    crop = net.op("Slice", y, net.ints(0, 0), ends, net.ints(2, 3))
    model, feeds = net.done(net.same(crop, 8, 8), y)
    session = fewmul.InferenceSession(model.SerializeToString())
    assert session.explain()["unplanned_nodes"] == ["n_slice4", "n_conv5"]
    for half_sizes in [3, 4.5], [8, 1], [3, 4.5]:
        assert_runs(session, model, feeds | {"x1": np.float32(half_sizes)})
    assert session.explain()["unplanned_nodes"] == []


def test_outputs_may_be_inputs_constants_or_repeats():
    net = Net()
    x = net.input(1, 4, 5, 5)
    y = net.same(x, 4, 4)
    constant = net.op("Relu", net.const(net.normal(3)))
    model, feeds = net.done(net.op("Identity", x), constant, y, net.op("Identity", y))
    assert_runs(fewmul.InferenceSession(model.SerializeToString()), model, feeds)


def test_a_map_too_small_for_a_layer_names_it():
    net = Net()
    model, _ = net.done(net.conv(net.input(1, 4, 9, 9, dims=[1, 4, "h", "w"]), 4, 4, k=5))
    session = fewmul.InferenceSession(model.SerializeToString())
    with pytest.raises(fewmul.Error, match=r"n_conv0.*\[3, 9\] is too small"):
        session.run(None, {"x0": net.normal(1, 4, 3, 9)})


def test_the_vector_level_can_be_lowered(conv_model, monkeypatch):
    monkeypatch.setenv("FEWMUL_VECTOR_LEVEL", "portable")
    assert fewmul.InferenceSession(conv_model[0]).explain()["vector_level"] == "portable"
    monkeypatch.setenv("FEWMUL_VECTOR_LEVEL", "mmx")
    with pytest.raises(fewmul.Error, match="'mmx', but this machine runs only"):
        fewmul.InferenceSession(conv_model[0])


def test_the_callers_subnormal_numbers_survive_a_run(conv_model):
    path, feeds = conv_model
    fewmul.InferenceSession(path).run(None, feeds)
    assert (np.float32(1e-30) * np.float32(1e-10)).tobytes() != bytes(4)


def test_a_convolution_on_a_mask_made_from_the_shape_runs_on_the_cpu():
    net = Net()
    x = net.input(1, 8, 30, 30, dims=[1, 8, "h", "w"])
    mask = net.op("Expand", net.const(1), net.op("Shape", x))
    model, feeds = net.done(net.op("Mul", x, net.same(mask, 8, 8)))
    session = fewmul.InferenceSession(model.SerializeToString())
    assert_runs(session, model, feeds)
    assert any("n_conv2" in step["nodes"] for step in session.explain()["steps"])


def test_weights_that_segments_share_count_once():
    net = Net()
    weights = net.const(net.kernel(16, 16, 1, 1))
    y = net.op("Conv", net.input(1, 16, 4, 4), weights)
    y = net.op("Cast", net.op("Cast", y, to=onnx.TensorProto.INT64), to=onnx.TensorProto.FLOAT)
    model, _ = net.done(net.op("Conv", y, weights))
    assert fewmul.InferenceSession(model.SerializeToString()).explain()["weight_bytes"] == 1024
