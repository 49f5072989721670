"""Tensors that stay on a GPU, through `OrtValue`, `io_binding` and DLPack, on the emulator."""

import ctypes
import json
import resource
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import fewmul
from builder import F32
from fewmul import OrtValue
from fewmul._types import CODES
from graphs import normal, parsed
from isolation import isolated

GPU = "gpu-emulator"
X = normal(3, 4)

MODELS = {
    "wholly on the GPU": "(float[n, 4] y, float[n, 4] z) { y = MatMul(x, w) \n z = Sub(y, x) }",
    "the CPU first": "(float[n, 4] y) { a = Sinh(x) \n b = MatMul(a, w) \n y = Sub(b, x) }",
    "the CPU last": """(float[n, 4] y, float[n, 4] z, int64[n, 1] best) {
        y = MatMul(x, w)
        z = Sinh(x)
        best = ArgMax<axis = 1>(z)
    }""",
    "an input and a repeat as outputs": """(float[n, 4] y, float[n, 4] z, float[n, 4] same) {
        y = MatMul(x, w)
        z = Identity(x)
        same = Identity(y)
    }""",
    "several stages": """(float[n, 4] y, int64[2, ?] found, float[n, 4] z) {
        y = MatMul(x, w)
        positive = Relu(x)
        found = NonZero(positive)
        z = Neg(x)
    }""",
}


def opened(name="wholly on the GPU", device=GPU, **options):
    model = parsed(f"(float[n, 4] x) => {MODELS[name]}", w=normal(4, 4))
    return fewmul.InferenceSession(model.SerializeToString(), device=device, **options)


def on_gpu(array):
    return OrtValue.ortvalue_from_numpy(array, GPU)


def binding_of(session, x):
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", x)
    for port in session.get_outputs():
        binding.bind_output(port.name, GPU)
    return binding


class Producer:
    """Another library's tensor on the emulator, whose memory is the host's."""

    def __init__(self, array):
        self.array = array
        self.device = on_gpu(X).__dlpack_device__()

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, **keywords):
        capsule = self.array.__dlpack__(**keywords)
        signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        pointer_of = signature(("PyCapsule_GetPointer", ctypes.pythonapi))
        # The device follows the data's pointer, and with a version, 32 bytes come before that.
        name, offset = (
            (b"dltensor_versioned", 40) if "max_version" in keywords else (b"dltensor", 8)
        )
        (ctypes.c_int32 * 2).from_address(pointer_of(capsule, name) + offset)[:] = self.device
        return capsule


@pytest.mark.parametrize("dtype", CODES)
def test_a_value_of_any_type_goes_there_and_back(dtype):
    array = np.arange(6).reshape(2, 3).astype(dtype)
    value = on_gpu(array.T)
    described = value.device_name(), value.shape(), value.element_type(), value.is_tensor()
    assert described == (GPU, [3, 2], CODES[dtype], True)
    assert value.tensor_size_in_bytes() == array.nbytes
    for own in value, OrtValue.from_dlpack(value), OrtValue.from_dlpack(Producer(array.T)):
        np.testing.assert_array_equal(own.numpy(), array.T, strict=True)
    for shape in [], [0, 2], [2]:
        zeros = OrtValue.ortvalue_from_shape_and_type(shape, CODES[dtype], GPU)
        np.testing.assert_array_equal(zeros.numpy(), np.zeros(shape, dtype), strict=True)


def test_a_value_is_updated_in_place_from_either_side():
    value, host = on_gpu(X), OrtValue.ortvalue_from_numpy(X.copy())
    address = value.data_ptr()
    for factor, wrap in enumerate([np.asfortranarray, on_gpu, Producer, OrtValue.from_dlpack]):
        value.update_inplace(wrap(X * factor))
        host.update_inplace(value)
        np.testing.assert_equal(host.numpy(), X * factor)
    value.update_inplace(value)
    np.testing.assert_equal((np.asarray(value), value.data_ptr()), (X * 3, address))
    for wrong in X[:2], X.astype(float), on_gpu(X[:2]):
        with pytest.raises(ValueError, match="cannot be written"):
            value.update_inplace(wrong)


@pytest.mark.parametrize("device", [GPU, "cpu"])
@pytest.mark.parametrize("name", MODELS)
def test_bound_outputs_equal_those_of_a_plain_run(name, device):
    session, x = opened(name, device), on_gpu(X)
    binding, addresses = binding_of(session, x), set()
    for factor in 1, -2, 3:
        x.update_inplace(X * factor)
        session.run_with_iobinding(binding)
        np.testing.assert_equal(binding.copy_outputs_to_cpu(), session.run(None, {"x": X * factor}))
        assert {own.device_name() for own in binding.get_outputs()} == {GPU}
        addresses.add(binding.get_outputs()[0].data_ptr())
    assert len(addresses) == 1


@pytest.mark.parametrize("name", MODELS)
def test_an_input_may_be_its_own_next_output(name):
    session, state, expected = opened(name), on_gpu(X), [X]
    binding = binding_of(session, state)
    binding.bind_ortvalue_output("y", state)
    for _ in range(3):
        expected = session.run(None, {"x": expected[0]})
        session.run_with_iobinding(binding)
        np.testing.assert_equal(binding.copy_outputs_to_cpu(), expected)


@pytest.mark.parametrize("name", MODELS)
def test_the_callers_buffers_may_lie_on_either_side(name):
    session = opened(name)
    expected = session.run(None, {"x": X})
    for first, x in enumerate([Producer(X), X]):
        binding, buffers = session.io_binding(), [np.ones_like(own) for own in expected]
        binding.bind_cpu_input("x", x)
        for at, (port, own) in enumerate(zip(session.get_outputs(), buffers, strict=True), first):
            device = ["cpu", GPU][at % 2]
            binding.bind_output(port.name, device, 0, own.dtype, own.shape, own.ctypes.data)
        session.run_with_iobinding(binding)
        np.testing.assert_equal(buffers, expected)


def test_an_allocated_output_follows_the_shape_and_outlives_its_session():
    session = opened()
    binding, kept = binding_of(session, on_gpu(X)), []
    for rows in 3, 2:
        binding.bind_ortvalue_input("x", on_gpu(X[:rows]))
        session.run_with_iobinding(binding)
        kept.append((binding.get_outputs()[0], session.run(["y"], {"x": X[:rows]})[0]))
    del session, binding
    np.testing.assert_equal([own.numpy() for own, _ in kept], [expected for _, expected in kept])


def test_a_producer_is_fed_whatever_its_strides_and_is_then_let_go():
    session, wide = opened(), normal(6, 9)
    for view in (
        wide[1:4, 5:],
        wide[::-2, ::-1][:, :4],
        X.T.copy().T,
        np.broadcast_to(X[0], (3, 4)),
        X,
    ):
        expected = session.run(None, {"x": view})
        np.testing.assert_equal(session.run(None, {"x": Producer(view)}), expected)
    array = X.copy()
    is_alive, value = weakref.ref(array), OrtValue.from_dlpack(Producer(array))
    session.run(None, {"x": Producer(array)})
    del array
    np.testing.assert_equal(
        session.run_with_ort_values(["y"], {"x": value})[0].numpy(), expected[0]
    )
    capsule = value.__dlpack__()
    del value
    assert is_alive() is not None
    del capsule
    assert is_alive() is None


def feed_16_gib_with_room_for_one():
    session, endless = opened(), np.broadcast_to(X[0], ((1 << 30) - 1, 4))
    taken = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (taken + (1 << 30),) * 2)
    with pytest.raises(fewmul.Error, match="memory"):
        session.run(None, {"x": Producer(endless)})


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits the address space")
def test_a_broadcast_producer_that_no_memory_holds_is_refused():
    isolated(feed_16_gib_with_room_for_one)


def test_capsules_share_or_copy_as_they_are_asked_to():
    value = on_gpu(X)
    for keywords in (
        {},
        {"max_version": (1, 0)},
        {"copy": True},
        {"copy": True, "max_version": (1, 0)},
    ):
        taken = OrtValue.from_dlpack(value.__dlpack__(**keywords))
        assert (taken.data_ptr() == value.data_ptr()) == ("copy" not in keywords)
        np.testing.assert_equal(taken.numpy(), X)
    np.testing.assert_equal(np.from_dlpack(value, device="cpu"), X)
    with pytest.raises(BufferError, match="only be copied"):
        value.__dlpack__(dl_device=(1, 0), copy=False)
    frozen = OrtValue.from_dlpack(Producer(np.broadcast_to(X, X.shape)))
    with pytest.raises(BufferError, match="read-only"):
        frozen.__dlpack__()
    with pytest.raises(ValueError, match="cannot be written"):
        OrtValue.from_dlpack(frozen).update_inplace(X)


def test_values_that_decide_shapes_and_weights_may_lie_on_the_gpu():
    text = """(float[3, 4] x, int64[2] shape, float[4] b) => (float[?, ?] y) {
        a = Add(x, b)
        y = Reshape(a, shape)
    }"""
    session = fewmul.InferenceSession(parsed(text, b=normal(4)).SerializeToString(), device=GPU)
    assert [own.name for own in session.get_overridable_initializers()] == ["b"]
    for shape in [2, 6], [6, 2]:
        feed = {"x": on_gpu(X), "shape": on_gpu(np.array(shape)), "b": on_gpu(X[0])}
        np.testing.assert_equal(session.run(None, feed), [(X + X[0]).reshape(shape)])


def test_a_sequence_takes_tensors_from_the_gpu_and_stays_on_the_host():
    text = "(seq(float[3, 4]) xs) => (seq(float[3, 4]) ys) { ys = Identity(xs) }"
    session = fewmul.InferenceSession(parsed(text).SerializeToString(), device=GPU)
    binding = session.io_binding()
    binding.bind_cpu_input("xs", [on_gpu(X), X])
    binding.bind_output("ys", GPU)
    session.run_with_iobinding(binding)
    np.testing.assert_equal(binding.copy_outputs_to_cpu(), [[X, X]])
    binding.bind_ortvalue_output("ys", on_gpu(X))
    with pytest.raises(fewmul.Error, match="'ys' is no tensor"):
        session.run_with_iobinding(binding)


def test_a_bound_run_is_profiled_and_can_be_ended():
    options, ended = fewmul.SessionOptions(), fewmul.RunOptions()
    options.enable_profiling = ended.terminate = True
    session = opened(sess_options=options)
    binding = binding_of(session, on_gpu(X))
    with pytest.raises(fewmul.Error, match="terminate"):
        session.run_with_iobinding(binding, ended)
    for _ in range(3):
        session.run_with_iobinding(binding)
    events = json.loads(Path(session.end_profiling()).read_text())
    assert sum(own["cat"] == "Node" for own in events) == 3 * len(session.explain()["steps"])
    np.testing.assert_equal(binding.copy_outputs_to_cpu(), session.run(None, {"x": X}))


def test_threads_have_bindings_of_their_own():
    session = opened()

    def run(factor):
        binding = binding_of(session, on_gpu(X * factor))
        session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(run, range(24)))
    np.testing.assert_equal(found, [session.run(None, {"x": X * own}) for own in range(24)])


def test_what_does_not_suit_is_named():
    session, y = opened(), on_gpu(X)
    frozen = OrtValue.from_dlpack(Producer(np.broadcast_to(X, X.shape)))
    for outputs, message in [
        ({"y": on_gpu(X.T)}, r"'y' is float32\[3, 4\], but its buffer is float32\[4, 3\]"),
        ({"y": on_gpu(X.astype(np.int32))}, "its buffer is int32"),
        ({"y": y, "z": y}, "the same memory"),
        ({"y": frozen}, "read-only"),
        ({"y": OrtValue.from_dlpack(Producer(X.T))}, "C-contiguous"),
    ]:
        with pytest.raises(fewmul.Error, match=message):
            binding = binding_of(session, on_gpu(X))
            for name, value in outputs.items():
                binding.bind_ortvalue_output(name, value)
            session.run_with_iobinding(binding)
    for x, message in [
        (on_gpu(X.astype(np.float16)), r"'x' must be float32.*but is float16\[3, 4\]"),
        (on_gpu(X.T), r"but is float32\[4, 3\]"),
        (Producer(torch.ones(3, 4, dtype=torch.bfloat16)), "'x' .* element type, bfloat16"),
        (Producer(torch.ones(3, 4, requires_grad=True)), "'x' .* require gradient"),
    ]:
        with pytest.raises(ValueError, match=message):
            session.run(None, {"x": x})
    for arguments, message in [
        (("npu", 0, F32, [3, 4], 64), "device 'npu': choose from"),
        ((GPU, -1, F32, [3, 4], 64), "0 or more"),
        ((GPU, 0, F32, [3, 4], 0), "no address"),
        ((GPU, 0, F32, [3, 4], 2**64 - 4), "no address"),
        ((GPU, 0, F32, [2**40, 2**40], 64), "over the limit"),
        ((GPU, 0, F32, [2**70], 64), "list of sizes"),
    ]:
        with pytest.raises(fewmul.Error, match=message):
            binding.bind_input("x", *arguments)
