"""Sessions on the fake CUDA and HIP libraries. A process opens a GPU once, so each needs its own.

The fake runs no kernel, so these look at the calls, and `test_gpu_memory.py` at the values.
"""

import contextlib
import os
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import fewmul
from fewmul import OrtValue, _errors, _native
from isolation import in_child

X, Y = np.ones((1, 8, 12, 12), np.float32), np.ones((1, 16, 12, 12), np.float32)
STREAM = 77
AFTER_DEFAULT_STREAM = ["EventRecord", "StreamWaitEvent"]
HOST_TO_HOST = ["MemcpyHtoDAsync", "GraphLaunch", "MemcpyDtoHAsync", "StreamSynchronize"]
ON_DEVICE = [
    *AFTER_DEFAULT_STREAM,
    "MemcpyDtoDAsync",
    "GraphLaunch",
    "MemcpyDtoDAsync",
    "StreamSynchronize",
]

# CUDA's names, where HIP has others.
_RENAMED = {
    "Malloc": "MemAlloc",
    "Free": "MemFree",
    "HostMalloc": "MemHostAlloc",
    "HostFree": "MemFreeHost",
    "ModuleLaunchKernel": "LaunchKernel",
    "DeviceSynchronize": "CtxSynchronize",
}
_SETS_UP_THE_THREAD = "Current|etDevice$|CaptureMode"


def common_names(calls):
    """Without the vendor's spelling, and without the calls that set up and restore the thread."""
    names = (re.sub("^cu|^hip|_v2$", "", own) for own in calls)
    return [_RENAMED.get(own, own) for own in names if not re.search(_SETS_UP_THE_THREAD, own)]


def logged():
    return Path("log").read_text().split()


def calls_of(work):
    before = len(logged())
    work()
    return common_names(logged()[before:])


def opened(kind, model):
    _native.waive_checks(f"{kind}:1")
    return fewmul.InferenceSession(model, device=f"{kind}:1")


def bound(session, kind):
    binding = session.io_binding()
    binding.bind_ortvalue_input("x0", OrtValue.ortvalue_from_numpy(X, kind, 1))
    binding.bind_output("relu1", kind, 1)
    return binding


def assert_all_is_given_back(refused=()):
    made = Counter(common_names(logged()))
    made.subtract(common_names(refused))
    pairs = {
        "MemAlloc": "MemFree",
        "MemHostAlloc": "MemFreeHost",
        "ModuleLoadData": "ModuleUnload",
        "GraphCreate": "GraphDestroy",
        "GraphInstantiateWithFlags": "GraphExecDestroy",
    }
    assert made["MemAlloc"] and all(made[a] == made[b] for a, b in pairs.items()), made


def a_warm_run_is_one_graph_between_pinned_copies(kind, model):
    os.environ["FAKE_CAPTURE"] = "1"
    session = opened(kind, model)

    def run(batch=1):
        return calls_of(lambda: session.run(None, {"x0": X.repeat(batch, 0)}))

    first, second = run(), run()
    assert "pageable" in first and "MemHostAlloc" not in first and "GraphCreate" not in first
    assert second.count("GraphAddKernelNode") > 0 and "LaunchKernel" not in second
    assert run() == HOST_TO_HOST
    # A larger plan moves the arena, and the fake refuses a graph whose memory is gone.
    run(4), run(4)
    assert run().count("GraphExecDestroy") == 1
    assert run() == run(4) == HOST_TO_HOST
    session = None
    assert_all_is_given_back()


def bound_tensors_stay_on_the_device(kind, model):
    session = opened(kind, model)
    binding = bound(session, kind)
    runs = [calls_of(lambda: session.run_with_iobinding(binding)) for _ in range(2)]
    assert "MemHostAlloc" not in runs[1] and not any("DtoH" in own for own in sum(runs, []))
    assert calls_of(lambda: session.run_with_iobinding(binding)) == ON_DEVICE
    assert binding.get_outputs()[0].device_name() == kind

    # ONNX Runtime's callers say "cuda" on AMD's GPUs too.
    x, y = (OrtValue.ortvalue_from_numpy(own, "cuda", 1) for own in (X, Y))
    binding.bind_input("x0", "cuda", 1, np.float32, X.shape, x.data_ptr())
    binding.bind_output("relu1", "cuda", 1, np.float32, Y.shape, y.data_ptr())
    assert calls_of(lambda: session.run_with_iobinding(binding)) == ON_DEVICE
    assert calls_of(binding.synchronize_inputs) == ["CtxSynchronize"]
    assert calls_of(binding.synchronize_outputs) == ["CtxSynchronize"]
    for address, shape in (X.ctypes.data, X.shape), (x.data_ptr(), [1 << 30]):
        with pytest.raises(ValueError, match=f"no address of .* in the memory of {kind}:1"):
            binding.bind_input("x0", kind, 1, np.float32, shape, address)
    with pytest.raises(_errors.EPFail, match=f"there is no {kind}:2"):
        OrtValue.ortvalue_from_numpy(X, kind, 2)
    session = binding = x = y = None
    assert_all_is_given_back()


def dlpack_orders_the_streams(kind, model):
    session, x, asked = opened(kind, model), OrtValue.ortvalue_from_numpy(X, kind, 1), []
    assert x.__dlpack_device__() == ({"cuda": 2, "rocm": 10}[kind], 1)

    class Producer:
        __dlpack_device__ = x.__dlpack_device__

        def __dlpack__(self, *, stream):
            asked.append(stream)
            return x.__dlpack__(stream=-1)

    runs = [calls_of(lambda: session.run(None, {"x0": Producer()})) for _ in range(3)]
    assert runs[2] == [*ON_DEVICE[:4], *HOST_TO_HOST[2:]] and asked == [STREAM] * 3
    shared = OrtValue.from_dlpack(Producer())
    assert shared.data_ptr() == x.data_ptr() and asked[3] == STREAM
    waits = [*AFTER_DEFAULT_STREAM, "StreamSynchronize"]
    assert calls_of(shared.__dlpack__) == calls_of(lambda: shared.__dlpack__(stream=5)) == waits
    assert calls_of(lambda: shared.__dlpack__(stream=-1)) == []


def _use_everything(kind, model):
    session = opened(kind, model)
    binding, x = bound(session, kind), OrtValue.ortvalue_from_numpy(X, kind, 1)
    binding.bind_input("x0", kind, 1, np.float32, X.shape, x.data_ptr())
    binding.synchronize_inputs()
    for _ in range(2):
        session.run(None, {"x0": X})
        session.run_with_iobinding(binding)
    binding.copy_outputs_to_cpu()
    del session, binding, x
    # A destructor's failure is reported by the next call.
    OrtValue.ortvalue_from_numpy(X, kind, 1)


def every_status_is_checked(kind, model):
    _use_everything(kind, model)
    before = len(logged())
    _use_everything(kind, model)
    words = "Graph|Host|Memcpy|Wait|Record|Synchronize|Pointer|CaptureMode"
    names = {own for own in logged()[before:] if re.search(words, own)}
    assert len(names) == 17, names
    for name in names:
        Path("log").write_text("")
        os.environ["FAKE_FAIL"] = f"{name}:700"
        with pytest.raises(_errors.EPFail, match=f"{name}: a fake fault"):
            _use_everything(kind, model)
        del os.environ["FAKE_FAIL"]
        if not re.search("CaptureMode|Destroy|Free|StreamSynchronize", name):
            assert_all_is_given_back([own for own in logged() if own == name])
        with contextlib.suppress(_errors.EPFail):
            OrtValue.ortvalue_from_numpy(X, kind, 1)


def a_run_does_without_locked_pages(kind, model):
    os.environ["FAKE_FAIL"] = {"cuda": "cuMemHostAlloc:2", "rocm": "hipHostMalloc:2"}[kind]
    session = opened(kind, model)
    runs = [calls_of(lambda: session.run(None, {"x0": X})) for _ in range(3)]
    assert [own for own in runs[2] if own != "pageable"] == HOST_TO_HOST
    assert runs[2].count("pageable") == 2


def a_forked_child_is_refused_and_frees_nothing(kind, model):
    session = opened(kind, model)
    binding = bound(session, kind)
    for _ in range(2):
        session.run(None, {"x0": X})
        session.run_with_iobinding(binding)
    before = logged()

    def child():
        nonlocal session, binding
        with pytest.raises(_errors.EPFail, match="forked"):
            session.run(None, {"x0": X})
        with pytest.raises(_errors.EPFail, match="forked"):
            binding.copy_outputs_to_cpu()
        session = binding = None
        return True

    assert in_child(child) == 0 and logged() == before
    assert calls_of(lambda: session.run_with_iobinding(binding)) == ON_DEVICE


SCENARIOS = [
    a_warm_run_is_one_graph_between_pinned_copies,
    bound_tensors_stay_on_the_device,
    dlpack_orders_the_streams,
    every_status_is_checked,
    a_run_does_without_locked_pages,
    a_forked_child_is_refused_and_frees_nothing,
]
