"""What the plugin does to its process: threads and memory. Each case has a process of its own."""

import ctypes
import gc
import platform
import threading
from pathlib import Path

import psutil
import pytest

import fewmul
from builder import Net
from isolation import isolated
from oracle import assert_same, expected_outputs, onnxruntime
from plugin import around_lacking, open_session, plugged

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="they ask glibc")


def allocated():
    """The bytes that `malloc` has handed out. It is exact, unlike the resident size."""

    class Statistics(ctypes.Structure):
        _fields_ = [("sizes", ctypes.c_size_t * 10)]

    ask = ctypes.CDLL(None).mallinfo2
    ask.restype = Statistics
    gc.collect()
    sizes = ask().sizes
    mapped, in_heaps = sizes[4], sizes[7]
    return mapped + in_heaps


def our_threads():
    names = (task.read_text() for task in Path("/proc/self/task").glob("*/comm"))
    return sum(name.startswith("fewmul") for name in names)


def two_groups():
    net = Net()
    return net.done(around_lacking(net, net.input(1, 32, 24, 24)))


def one_group():
    net = Net()
    return net.done(net.same(net.input(1, 32, 24, 24), 32, 32))


def cycles():
    models, process, seen = [one_group(), two_groups()], psutil.Process(), []
    expected = [expected_outputs(*own) for own in models]
    for cycle in range(220):
        onnxruntime.register_execution_provider_library("own", fewmul.execution_provider_library())
        model, feeds = models[cycle % 2]
        # Half of the sessions start threads of ours.
        session = open_session(model, whole=False, intra=1 + cycle // 2 % 2, threads=2)
        assert_same(session.run(None, feeds), expected[cycle % 2])
        del session
        onnxruntime.unregister_execution_provider_library("own")
        assert our_threads() == 0
        if cycle in (19, 219):
            seen.append((allocated(), process.memory_info().rss, process.num_threads()))
    (heap, resident, threads), (heap_after, resident_after, threads_after) = seen
    assert threads_after == threads
    assert heap_after - heap < 12 << 10 and resident_after - resident < 4 << 20, seen


def test_200_cycles_leak_no_memory_and_no_thread(monkeypatch):
    # Freed blocks in a thread's cache count as allocated, and it takes hundreds of cycles to fill.
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0")
    isolated(cycles)


def thread_choice():
    model, feeds = two_groups() if onnxruntime.__version__ != "1.23.0" else one_group()
    # ONNX Runtime's threads, the option, and how many we then start, for all groups together.
    for intra, threads, started in (1, 0, 0), (2, 0, 0), (2, 1, 0), (1, 3, 2), (2, 4, 3):
        session = plugged(model, whole=False, intra=intra, threads=threads)
        assert our_threads() == 0
        assert_same(session.run(None, feeds), expected_outputs(model, feeds))
        # A thread names itself once it runs.
        for _ in range(500):
            if our_threads() < started:
                threading.Event().wait(0.01)
        assert our_threads() == started, (intra, threads)
        del session


def test_threads_of_ours_start_only_if_onnx_runtime_has_too_few():
    isolated(thread_choice)


def weights_are_freed():
    net = Net()
    x = net.input(1, 512, 4, 4)
    for _ in range(8):
        x = net.conv(x, 512, 512, k=1)
    path, weights = str(net.save(Path("model.onnx"), x)), 8 << 20
    plugged(one_group()[0])
    start = allocated()
    own = fewmul.InferenceSession(path)
    middle = allocated()
    session = plugged(path)
    assert allocated() - middle < middle - start + weights / 4
    assert_same(session.run(None, net.feeds), own.run(None, net.feeds))


def test_onnx_runtime_frees_the_weights_that_we_have_copied():
    isolated(weights_are_freed)


def unregistered_early():
    model, feeds = one_group()
    onnxruntime.register_execution_provider_library("own", fewmul.execution_provider_library())
    session = open_session(model, intra=1, threads=2)
    session.run(None, feeds)
    onnxruntime.unregister_execution_provider_library("own")
    assert_same(session.run(None, feeds), expected_outputs(model, feeds))
    del session
    assert our_threads() == 0


def test_a_session_survives_the_unregistering_of_the_library():
    isolated(unregistered_early)
