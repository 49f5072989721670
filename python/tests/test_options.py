"""No option that would change a result or write a file is ignored."""

import copy
import os
import pickle
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import fewmul
from builder import F32, Net, relative_error
from isolation import isolated

either_runtime = pytest.mark.parametrize("runtime", [fewmul, onnxruntime])


@either_runtime
def test_terminate_refuses_runs_until_it_is_cleared(conv_model, runtime):
    path, feeds = conv_model
    session, options = fewmul.InferenceSession(path), runtime.RunOptions()
    (expected,) = session.run(None, feeds, options)
    options.terminate = True
    for _ in range(2):
        with pytest.raises(fewmul.Error, match=r"RunOptions\.terminate"):
            session.run(None, feeds, options)
    options.terminate = False
    assert np.array_equal(session.run(None, feeds, options)[0], expected)


def long_layer(kind):
    """One layer that takes minutes or more at the size 6000, and no time at the size 1."""
    net = Net()
    size = net.feed(np.int64([1]))

    def filled(*shape):
        sizes = [size if n is None else net.ints(n) for n in shape]
        return net.op("Expand", net.const([1e-3]), net.op("Concat", *sizes, axis=0))

    if kind == "Conv":
        y = net.op("Conv", filled(1, 1, None, None), filled(1, 1, 999, 999), pads=[499] * 4)
    else:
        y = net.op("MatMul", filled(None, None), filled(None, None))
    return net.save("model.onnx", y)


def terminate_a_long_layer(kind, device, module):
    session = fewmul.InferenceSession(long_layer(kind), device=device, threads=2)
    options = {"fewmul": fewmul, "onnxruntime": onnxruntime}[module].RunOptions()
    (before,) = session.run(None, {"x0": [1]}, options)
    threading.Timer(1, setattr, [options, "terminate", True]).start()
    with ThreadPoolExecutor() as pool, pytest.raises(fewmul.Error, match="terminate"):
        pool.submit(session.run, None, {"x0": [6000]}, options).result()
    print(np.array_equal(session.run(None, {"x0": [1]})[0], before))


@pytest.mark.parametrize(
    ("kind", "device", "module"),
    [
        ("Conv", "cpu", "fewmul"),
        ("Conv", "cpu", "onnxruntime"),
        ("Conv", "reference", "fewmul"),
        ("MatMul", "reference", "fewmul"),
    ],
)
def test_terminate_ends_another_threads_run_within_one_layer(kind, device, module):
    assert isolated(terminate_a_long_layer, kind, device, module) == "True\n"


@pytest.mark.parametrize("clone", [copy.copy, lambda own: pickle.loads(pickle.dumps(own))])
def test_run_options_take_any_attribute_and_can_be_copied(clone):
    options = fewmul.RunOptions()
    options.terminate, options.logid = True, "first"
    twin = clone(options)
    options.terminate = False
    assert (twin.terminate, twin.logid) == (True, "first")


def test_run_options_of_another_type_are_refused(conv_model):
    path, feeds = conv_model
    with pytest.raises(fewmul.Error, match="run_options must be RunOptions or None, not dict"):
        fewmul.InferenceSession(path).run(None, feeds, {"terminate": True})


@either_runtime
@pytest.mark.parametrize("is_overridable", [False, True])
def test_the_optimized_model_is_written_and_means_the_same(runtime, is_overridable):
    net = Net()
    x = net.input(1, 4, 8, 8, dims=["batch", 4, 8, 8])
    y = net.norm(net.same(x, 4, 6), 6)
    if is_overridable:
        net.inputs.append(onnx.helper.make_tensor_value_info("w1", onnx.TensorProto.FLOAT, [6]))
    path = net.save("model.onnx", net.op("Mul", y, net.op("Sigmoid", y)))
    options = runtime.SessionOptions()
    options.optimized_model_filepath = "optimized.onnx"
    Path("optimized.onnx").write_text("from an earlier run")
    session = fewmul.InferenceSession(path, options)

    written = onnx.load("optimized.onnx")
    assert "BatchNormalization" not in {node.op_type for node in written.graph.node}
    (expected,) = onnxruntime.InferenceSession(path).run(None, net.feeds)
    for engine in fewmul, onnxruntime:
        (actual,) = engine.InferenceSession("optimized.onnx").run(None, net.feeds)
        assert relative_error(actual, expected) < 2e-5
    os.remove("optimized.onnx")
    pickle.loads(pickle.dumps(session))
    assert os.listdir() == ["model.onnx"]


@pytest.mark.parametrize(
    ("target", "reason"),
    [
        ("conv.onnx", "one of the inputs"),
        ("conv.ort", "only in the ONNX format"),
        (".", "a folder"),
        ("missing/conv.onnx", "cannot write"),
        (5, "must be a path"),
    ],
)
def test_an_optimized_model_that_cannot_be_written_is_an_error(conv_model, target, reason):
    path, _ = conv_model
    before = path.read_bytes()
    with pytest.raises(fewmul.Error, match=f"optimized_model_filepath.*{reason}"):
        fewmul.InferenceSession(path, fewmul.SessionOptions(optimized_model_filepath=target))
    assert (os.listdir(), path.read_bytes()) == (["conv.onnx"], before)


@either_runtime
def test_requests_that_are_not_met_are_named(conv_model, runtime):
    path, _ = conv_model
    options = runtime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.set_denormal_as_zero", "0")
    with warnings.catch_warnings(action="error"):
        fewmul.InferenceSession(path, options)

    options.add_session_config_entry("ep.context_enable", "1")
    with pytest.warns(UserWarning, match="has no effect") as caught:
        fewmul.InferenceSession(path, options)
    named = [(str(own.message).split("'")[1], own.filename) for own in caught]
    assert named == [("ep.context_enable", __file__)]

    options.add_session_config_entry("session.model_external_initializers_file_folder_path", "w")
    with pytest.raises(fewmul.Error, match="file_folder_path' is not supported"):
        fewmul.InferenceSession(path, options)


@pytest.mark.parametrize("given", [{"device_id": 1}, ["device_id=1"], [{}, {"device_id": 1}]])
def test_provider_options_that_fit_no_provider_are_refused(conv_model, given):
    with pytest.raises(fewmul.Error, match=r"options .*must be a"):
        fewmul.InferenceSession(conv_model[0], None, ["CPUExecutionProvider"], given)


def test_the_backend_warns_of_keywords_that_it_does_not_use(conv_model):
    path, feeds = conv_model
    with pytest.warns(UserWarning, match="'precison' has no effect"):
        prepared = fewmul.backend.prepare(path, precison="fp16")
    with pytest.warns(UserWarning, match="'terminate' has no effect"):
        prepared.run(feeds, terminate=True)
    node = onnx.helper.make_node("Relu", ["x"], ["y"])
    with warnings.catch_warnings(action="error"):
        fewmul.backend.run_node(node, [F32([1])], opset_version=14, threads=1, rtol=1e-3)
