"""The calls that packages written for ONNX Runtime make, besides `run`."""

import gc
import json
import os
import pickle
import queue
import sys
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest

import fewmul
from builder import F32
from fewmul import _errors
from graphs import normal, parsed
from isolation import isolated
from oracle import assert_matches

STEP = """(float[n, 4] state, int64[n] at)
    => (float[n, 4] next, int64[n] best, bool[n, 4] sign, float[n, 4] same) {
    rows = Gather(table, at)
    turned = MatMul(state, table)
    next = Add(turned, rows)
    best = ArgMax<axis = 1, keepdims = 0>(next)
    sign = Less(next, state)
    same = Identity(state)
}"""


@pytest.fixture
def step():
    """A session, its feeds and its outputs."""
    onnx.save(parsed(STEP, table=normal(4, 4)), "step.onnx")
    session, feeds = (
        fewmul.InferenceSession("step.onnx"),
        {"state": normal(3, 4), "at": np.arange(3)},
    )
    return session, feeds, session.run(None, feeds)


def bound(session, feeds):
    binding = session.io_binding()
    for name, array in feeds.items():
        binding.bind_input(name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)
    return binding


def test_outputs_are_written_where_they_are_bound(step):
    session, feeds, expected = step
    binding, buffers = bound(session, feeds), [np.full_like(own, 1) for own in expected]
    for port, own in zip(session.get_outputs(), buffers, strict=True):
        code = onnx.helper.np_dtype_to_tensor_dtype(own.dtype)
        binding.bind_output(port.name, "cpu", 0, code, own.shape, own.ctypes.data)
    session.run_with_iobinding(binding)
    np.testing.assert_equal(buffers, expected)
    assert [own.data_ptr() for own in binding.get_outputs()] == [own.ctypes.data for own in buffers]

    copies = binding.copy_outputs_to_cpu()
    feeds["state"] *= 2
    session.run_with_iobinding(binding)
    np.testing.assert_equal((copies, buffers), (expected, session.run(None, feeds)))


def test_a_state_may_be_its_own_next_output(step):
    session, feeds, expected = step
    binding, state = (
        session.io_binding(),
        fewmul.OrtValue.ortvalue_from_numpy(feeds["state"].copy()),
    )
    binding.bind_ortvalue_input("state", state)
    binding.bind_cpu_input("at", feeds["at"])
    binding.bind_output("sign")
    binding.bind_ortvalue_output("next", state)
    session.run_with_iobinding(binding)
    np.testing.assert_equal(binding.copy_outputs_to_cpu(), [expected[2], expected[0]])


def test_an_allocated_output_stays_bound_and_may_feed_another_binding(step):
    session, feeds, _ = step
    first, second = bound(session, feeds), bound(session, feeds)
    first.bind_output("next")
    session.run_with_iobinding(first)
    second.bind_ortvalue_input("state", first.get_outputs()[0])
    second.bind_output("same")
    feeds["state"] *= 2
    for binding in first, second:
        session.run_with_iobinding(binding)
    np.testing.assert_equal(second.copy_outputs_to_cpu(), session.run(["next"], feeds))


def test_any_buffer_that_an_output_overlaps_is_read_before_it_is_written():
    model = parsed("(float[6] x) => (float[6] y) { y = Gather(x, at) }", at=np.arange(6)[::-1])
    session, x = fewmul.InferenceSession(model.SerializeToString()), np.arange(6, dtype=F32)
    binding = session.io_binding()
    binding.bind_cpu_input("x", memoryview(x))
    binding.bind_ortvalue_output("y", fewmul.OrtValue.from_dlpack(x.__dlpack__()))
    with pytest.raises(fewmul.Error, match="C-contiguous"):
        binding.bind_ortvalue_output("y", fewmul.OrtValue.from_dlpack(normal(12)[::2]))
    binding.bind_ortvalue_output("y", fewmul.OrtValue.ortvalue_from_numpy(x))
    session.run_with_iobinding(binding)
    assert x.tolist() == [5, 4, 3, 2, 1, 0]


def test_scalars_bools_and_empty_arrays_can_be_bound():
    text = """(float[?] x) => (float sum, bool[?] sign) {
        sum = ReduceSum<keepdims = 0>(x)
        sign = Less(sum, x)
    }"""
    session = fewmul.InferenceSession(parsed(text).SerializeToString())
    binding, memory, signs = session.io_binding(), np.ones(4, F32), np.ones(4, bool)
    for name, buffer in ("sum", memory[:1]), ("sign", signs):
        binding.bind_ortvalue_output(name, fewmul.OrtValue.ortvalue_from_numpy(buffer))
    with pytest.raises(RuntimeError, match="'x' is missing"):
        session.run_with_iobinding(binding)
    assert signs.all()
    binding.bind_cpu_input("x", memory[:0])
    binding.bind_ortvalue_output("sign", fewmul.OrtValue.ortvalue_from_numpy(signs[:0]))
    session.run_with_iobinding(binding)
    assert memory.tolist() == [0, 1, 1, 1]


def test_bad_bindings_are_named(step):
    session, feeds, expected = step
    value, frozen = fewmul.OrtValue.ortvalue_from_numpy, expected[0].copy()
    frozen.flags.writeable = False
    for outputs, message in [
        ({}, "no output is bound"),
        (
            {"next": value(normal(4, 3))},
            r"'next' is float32\[3, 4\], but its buffer is float32\[4, 3\]",
        ),
        ({"next": value(np.zeros((3, 4)))}, "its buffer is float64"),
        ({"next": value(frozen)}, "read-only"),
        (dict.fromkeys(["next", "same"], value(expected[0])), "the same memory"),
        ({"other": value(expected[0])}, "not in the model"),
    ]:
        with pytest.raises(fewmul.Error, match=message):
            binding = bound(session, feeds)
            for name, own in outputs.items():
                binding.bind_ortvalue_output(name, own)
            session.run_with_iobinding(binding)
    with pytest.raises(fewmul.Error, match="device 'cuda'"):
        binding.bind_input("state", "cuda", 0, F32, [3, 4], 4096)
    with pytest.raises(fewmul.Error, match="no address"):
        binding.bind_input("state", "cpu", 0, F32, [3, 4], 0)


def test_values_share_memory_and_can_be_fed(step):
    session, feeds, expected = step
    values = {name: fewmul.OrtValue.from_dlpack(array) for name, array in feeds.items()}
    assert (
        values["state"].data_ptr()
        == np.from_dlpack(values["state"]).ctypes.data
        == feeds["state"].ctypes.data
    )
    (best,) = session.run_with_ort_values(["best"], values)
    assert (best.shape(), best.data_type(), best.element_type()) == ([3], "tensor(int64)", 7)
    np.testing.assert_equal([best.numpy(), session.run(["best"], values)[0]], [expected[1]] * 2)
    best.update_inplace(np.arange(3))
    assert best.numpy().tolist() == [0, 1, 2]


def test_run_async_reports_results_and_errors(step):
    session, feeds, expected = step
    done = queue.Queue()
    session.run_async(None, feeds, lambda *all: done.put(all), "mine")
    np.testing.assert_equal(done.get(timeout=60), (expected, "mine", ""))
    session.run_async(None, {}, lambda *all: done.put(all), None)
    assert done.get(timeout=60) == ([], None, "input 'state' is missing")


def test_run_async_queues_its_runs(step):
    session, feeds, _ = step
    before, go, done = threading.active_count(), threading.Event(), queue.Queue()
    for number in range(20):
        session.run_async(None, feeds, lambda _, own, __: done.put(go.wait(60) and own), number)
    threads = threading.active_count() - before
    go.set()
    assert sorted(done.get(timeout=60) for _ in range(20)) == list(range(20)) and threads <= 2


def test_a_subclass_may_use_any_private_name(step):
    _, feeds, expected = step
    taken = dict.fromkeys(["_run", "_load", "_open", "_session", "_device", "_settings"])
    session = type("Own", (fewmul.InferenceSession,), taken)(
        "step.onnx", None, "CPUExecutionProvider"
    )
    vars(session).update(taken)
    np.testing.assert_equal(session.run(None, feeds), expected)
    assert session.get_providers() == ["CPUExecutionProvider"]


def test_an_output_may_be_listed_by_its_name_alone(step):
    _, feeds, _ = step
    model = onnx.load("step.onnx")
    model.graph.output.add().name = "turned"
    port = assert_matches(model, feeds).get_outputs()[-1]
    assert (port.name, port.type) == ("turned", "tensor(float)")


class Reloading(fewmul.InferenceSession):
    """As insightface's sessions, which load their file again when they are unpickled."""

    def __getstate__(self):
        return {"path": self._model_path}

    def __setstate__(self, state):
        self.__init__(state["path"])


def test_a_subclass_changes_providers_and_pickles_in_its_own_way(step):
    _, feeds, expected = step
    session = pickle.loads(pickle.dumps(Reloading("step.onnx", device="reference")))
    with pytest.warns(UserWarning, match="'OtherProvider' is not available"):
        session.set_providers(["OtherProvider", "CPUExecutionProvider"])
    assert session._providers == ["CPUExecutionProvider"]
    assert (
        session._provider_options == session.get_provider_options() == {"CPUExecutionProvider": {}}
    )
    moved = fewmul.InferenceSession("step.onnx", device="reference")
    os.remove("step.onnx")
    moved.set_providers(["CPUExecutionProvider"])
    for own in session, moved:
        np.testing.assert_equal(own.run(None, feeds), expected)


def test_all_the_metadata_is_kept():
    model = parsed("(float[1] x) => (float[1] y) { y = Neg(x) }")
    model.producer_name, model.domain, model.model_version = "maker", "org.example", 7
    model.doc_string, model.graph.doc_string = "about ✓", "about the graph"
    onnx.helper.set_model_props(model, {"key": "value"})
    session = fewmul.InferenceSession(model.SerializeToString())
    expected = fewmul.ModelMetadata(
        {"key": "value"}, "maker", "org.example", 7, "about ✓", "main", "about the graph"
    )
    assert (
        session.get_modelmeta() == pickle.loads(pickle.dumps(session)).get_modelmeta() == expected
    )


def test_free_sizes_are_fixed_by_name_and_by_denotation():
    model = parsed("(float[n, ?] x) => (float[n, ?] y) { y = Neg(x) }")
    model.graph.input[0].type.tensor_type.shape.dim[1].denotation = "DATA_FEATURE"
    options = fewmul.SessionOptions()
    options.add_free_dimension_override_by_name("n", 2)
    options.add_free_dimension_override_by_denotation("data_feature", 5)
    session = pickle.loads(
        pickle.dumps(fewmul.InferenceSession(model.SerializeToString(), options))
    )
    assert (session.get_inputs()[0].shape, session.get_outputs()[0].shape) == ([2, 5], [2, 5])
    with pytest.raises(fewmul.Error, match=r"must be float32\[2, 5\]"):
        session.run(None, {"x": normal(3, 5)})


def test_a_profile_is_a_chrome_trace_of_each_run_and_step(step):
    session, feeds, _ = step
    assert session.end_profiling() == ""
    options = fewmul.SessionOptions(enable_profiling=True, profile_file_prefix="trace")
    first, second = (fewmul.InferenceSession("step.onnx", options) for _ in range(2))
    for _ in range(2):
        first.run(None, feeds)
    events = json.loads(Path(first.end_profiling()).read_text())
    runs = [event for event in events if event["name"] == "model_run"]
    steps = [event for event in events if event["cat"] == "Node"]
    assert len(runs) == 2 and len(steps) == 2 * len(first.explain()["steps"])
    assert all(
        runs[0]["ts"] <= own["ts"] <= runs[1]["ts"] + runs[1]["dur"] and own["ph"] == "X"
        for own in steps
    )
    del second
    gc.collect()
    assert len(list(Path().glob("trace_*.json"))) == 2


def test_errors_have_onnx_runtimes_kinds(step):
    session, feeds, _ = step
    unknown = parsed("(float[1] x) => (float[1] y) { y = Unknown(x) }").SerializeToString()
    unwired = parsed("(float[1] x) => (float[1] y) { y = Neg(z) }").SerializeToString()
    for kind, call in [
        (_errors.NoSuchFile, lambda: fewmul.InferenceSession("missing.onnx")),
        (_errors.InvalidProtobuf, lambda: fewmul.InferenceSession(b"text")),
        (_errors.NotImplemented, lambda: fewmul.InferenceSession(unknown)),
        (_errors.InvalidGraph, lambda: fewmul.InferenceSession(unwired)),
        (TypeError, lambda: fewmul.InferenceSession(5)),
        (ValueError, lambda: session.run(None, {})),
        (_errors.InvalidArgument, lambda: session.run(None, feeds | {"state": normal(3, 5)})),
        (_errors.InvalidArgument, lambda: session.run(None, feeds | {"at": np.arange(7, 10)})),
    ]:
        with pytest.raises(kind) as caught:
            call()
        assert isinstance(pickle.loads(pickle.dumps(caught.value)), fewmul.Error)


def import_in_its_place(is_installed):
    import importlib.metadata
    import importlib.util

    if not is_installed:
        sys.path[:] = [path for path in sys.path if not Path(path, "onnxruntime").exists()]
    for _ in range(2):
        fewmul.install_as_onnxruntime()
    import onnxruntime
    from onnxruntime.capi.onnxruntime_pybind11_state import NoSuchFile

    assert onnxruntime.InferenceSession is fewmul.InferenceSession
    assert importlib.util.find_spec("onnxruntime") and importlib.metadata.version("onnxruntime")
    assert tuple(map(int, onnxruntime.__version__.split("."))) >= (1, 23)
    onnxruntime.disable_telemetry_events()
    with pytest.raises(NoSuchFile):
        onnxruntime.InferenceSession("missing.onnx", onnxruntime.SessionOptions())
    if is_installed:
        from onnxruntime.quantization import quantize_dynamic

        quantize_dynamic("step.onnx", "quantized.onnx")
        onnxruntime.InferenceSession("quantized.onnx")
    else:
        from onnxruntime.transformers.io_binding_helper import TypeHelper

        assert TypeHelper.ort_type_to_numpy_type("tensor(float)") is F32
    libraries = [getattr(module, "__file__", None) or "" for module in list(sys.modules.values())]
    print("loaded" if any("onnxruntime_pybind11_state" in path for path in libraries) else "apart")


@pytest.mark.parametrize("is_installed", [False, True])
def test_a_later_import_of_onnxruntime_gives_fewmul(step, is_installed):
    assert isolated(import_in_its_place, is_installed).splitlines()[-1] == "apart"
