"""`InferenceSession`, with ONNX Runtime's as the model for its behaviour."""

import json
import os
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

import fewmul
from builder import F32, Net, relative_error
from command import ROOT, call, echo_model


@pytest.mark.parametrize("source", [str, lambda path: path, lambda path: path.read_bytes()])
def test_code_written_for_onnx_runtime_runs_unchanged(conv_model, source):
    path, feeds = conv_model

    def script(runtime):
        options = runtime.SessionOptions()
        options.intra_op_num_threads = 1
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_ALL
        options.execution_mode = runtime.ExecutionMode.ORT_SEQUENTIAL
        options.log_severity_level = 3
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        session = runtime.InferenceSession(source(path), options, ["CPUExecutionProvider"], [{}])
        assert session.get_providers() == ["CPUExecutionProvider"]
        names = [output.name for output in session.get_outputs()]
        return session.run(output_names=names, input_feed=feeds, run_options=runtime.RunOptions())

    (actual,), (expected,) = script(fewmul), script(onnxruntime)
    assert actual.dtype == expected.dtype
    assert relative_error(actual, expected) < 2e-5


def test_declarations_are_spelled_as_in_onnx_runtime():
    net = Net()
    inputs = [net.input(1, 2, 3, dims=["batch", None, 3])]
    inputs += [net.feed(np.ones(2, dtype)) for dtype in (np.int32, np.int64, bool)]
    path = net.save("model.onnx", *(net.op("Identity", x) for x in inputs), metadata={"a": "b"})

    def declarations(session):
        return (
            [(arg.name, arg.type, arg.shape) for arg in session.get_inputs()],
            [(arg.name, arg.type) for arg in session.get_outputs()],
            session.get_modelmeta().custom_metadata_map,
        )

    ours, theirs = fewmul.InferenceSession(path), onnxruntime.InferenceSession(path)
    assert declarations(ours) == declarations(theirs)
    for output, given in zip(ours.run(None, net.feeds), net.feeds.values(), strict=True):
        np.testing.assert_array_equal(output, given, strict=True)


def test_outputs_come_in_the_order_asked_for_and_share_no_memory():
    net = Net()
    x = net.feed(F32([-1, 2]))
    relu, doubled = net.op("Relu", x), net.op("Add", x, x)
    session = fewmul.InferenceSession(net.save("model.onnx", relu, doubled))
    outputs = session.run([doubled, relu, doubled], net.feeds)
    outputs[0] += 1
    assert [output.tolist() for output in outputs] == [[-1, 5], [0, 2], [-2, 4]]
    assert len(session.run([], net.feeds)) == 2


def test_providers_are_a_preference_and_a_device_is_a_demand(conv_model):
    path, _ = conv_model
    assert fewmul.get_available_providers()[-1] == "CPUExecutionProvider"
    providers = [("CoreMLExecutionProvider", {}), "CPUExecutionProvider", "NeverReached"]
    with pytest.warns(UserWarning, match="CoreMLExecutionProvider") as caught:
        session = fewmul.InferenceSession(path, providers=providers)
    assert [warning.filename for warning in caught] == [__file__]
    assert session.get_providers() == ["CPUExecutionProvider"]
    with pytest.raises(fewmul.Error, match="unknown device 'coreml'; choose from cpu"):
        fewmul.InferenceSession(path, device="coreml")


@pytest.mark.parametrize("runtime", [fewmul, onnxruntime])
def test_threads_override_the_session_options(conv_model, runtime):
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 3
    assert fewmul.InferenceSession(conv_model[0], options).explain()["threads"] == 3
    assert fewmul.InferenceSession(conv_model[0], options, threads=1).explain()["threads"] == 1


def test_the_module_has_onnx_runtimes_common_functions():
    fewmul.set_default_logger_severity(3)
    has_gpu = len(fewmul.get_available_providers()) > 1
    assert fewmul.get_device() == ("GPU" if has_gpu else "CPU")


def test_explain_is_what_the_command_prints(conv_model):
    path, _ = conv_model
    printed = call("explain", path, "--json", "--algorithm", "direct").stdout
    assert fewmul.InferenceSession(path, algorithm="direct").explain() == json.loads(printed)


def test_explain_follows_the_shapes():
    net = Net()
    x = net.input(2, 3, 5, 6, dims=["batch", 3, "height", "width"])
    session = fewmul.InferenceSession(net.save("model.onnx", net.same(x, 3, 4)))
    assert session.explain()["unplanned_nodes"] == ["n_conv0"]
    assert session.explain({x: (1, 3, 8, 9)})["steps"][-1]["shape"] == [1, 4, 8, 9]
    session.run(None, net.feeds)
    assert session.explain()["steps"][-1]["shape"] == [2, 4, 5, 6]


VIEWS = {
    "fortran": np.asfortranarray,
    "reversed": lambda x: x[::-1, :, ::-1],
    "strided": lambda x: x[:, ::2],
    "transposed": lambda x: x.transpose(1, 2, 0),
    "broadcast": lambda x: np.broadcast_to(x[:1], x.shape),
    "other byte order": lambda x: x.astype(x.dtype.newbyteorder()),
    "unaligned": lambda x: np.frombuffer(b"?" + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
    "read-only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "empty": lambda x: x[:0],
    "list": lambda x: x.tolist(),
}


@pytest.mark.parametrize("dtype", [F32, np.int64, bool])
@pytest.mark.parametrize("view", VIEWS)
def test_any_memory_layout_is_read_rightly(view, dtype):
    session = fewmul.InferenceSession(echo_model(None, None, None, dtype=dtype))
    given = VIEWS[view]((np.arange(24).reshape(2, 3, 4) % 5).astype(dtype))
    (output,) = session.run(None, {"x0": given})
    np.testing.assert_array_equal(output, np.asarray(given, dtype), strict=True)


def test_a_scalar_stays_a_scalar():
    (output,) = fewmul.InferenceSession(echo_model()).run(None, {"x0": F32(2.5)})
    np.testing.assert_array_equal(output, F32(2.5), strict=True)


def test_numpy_copies_neither_a_dense_input_nor_an_output():
    session = fewmul.InferenceSession(echo_model(512, 512))
    array = np.ones((512, 512), F32)

    def numpy_peak(given):
        tracemalloc.start()
        session.run(None, {"x0": given})
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert numpy_peak(array.T) >= array.nbytes
    assert numpy_peak(array) < array.nbytes / 10


def test_writing_to_an_output_changes_nothing_else():
    net = Net()
    x = net.feed(F32([1, 2]))
    outputs = net.op("Identity", x), net.op("Identity", net.const([3, 4])), net.op("Relu", x)
    session = fewmul.InferenceSession(net.save("model.onnx", *outputs))
    first = session.run(None, net.feeds)
    for output in first:
        output[:] = 0
    assert [output.tolist() for output in session.run(None, net.feeds)] == [[1, 2], [3, 4], [1, 2]]
    assert not np.any(first)


def test_threads_share_a_session(conv_model):
    path, feeds = conv_model
    session = fewmul.InferenceSession(path)
    inputs = [{"x0": np.repeat(feeds["x0"] * F32(n), 1 + n % 3, axis=0)} for n in range(32)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda feed: session.run(None, feed)[0], inputs))
    for feed, output in zip(inputs, together, strict=True):
        assert relative_error(output, session.run(None, feed)[0]) < 2e-5


def test_running_releases_the_gil(conv_model):
    path, feeds = conv_model
    session = fewmul.InferenceSession(path)
    session.run(None, feeds)
    events = []

    def work():
        for _ in range(10_000):
            if not events:
                session.run(None, feeds)
        events.append("worker")

    # Python now takes the GIL from no thread, so this one goes on only if `run` lets go of it.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        worker = threading.Thread(target=work)
        worker.start()
        events.append("main")
        worker.join()
    finally:
        sys.setswitchinterval(interval)
    assert events == ["main", "worker"]


def test_loading_releases_the_gil(conv_model):
    # The model comes through a pipe from another thread, so holding the GIL is a deadlock.
    os.mkfifo("pipe")
    script = (
        "import pathlib, threading, fewmul\n"
        "model = pathlib.Path('conv.onnx').read_bytes()\n"
        "threading.Thread(target=pathlib.Path('pipe').write_bytes, args=[model]).start()\n"
        "print(fewmul.InferenceSession('pipe').get_inputs()[0].name)\n"
    )
    environment = os.environ | {"PYTHONPATH": str(ROOT / "python")}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, timeout=120)
    assert printed == b"x0\n"
