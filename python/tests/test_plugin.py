"""Whole graphs through the plugin for ONNX Runtime: answers, options, buffers and errors."""

import os
import re
import subprocess
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

import fewmul
from builder import F32, Net, relative_error
from command import DENOISE, ROOT
from graphs import normal, parsed, refinement
from int8_networks import by_fewmul, by_onnxruntime
from oracle import assert_same, expected_outputs, onnxruntime
from plugin import NAME, plugged, register
from small_networks import NETWORKS, resnet, vgg


def network(build=resnet, dims=None):
    net = Net(build.__name__)
    return net.done(build(net, net.input(2, 3, 40, 48, dims=dims)))


def own_outputs(model, feeds, **options):
    return fewmul.InferenceSession(model.SerializeToString(), **options).run(None, feeds)


def test_it_offers_the_cpu_under_its_name_and_version():
    register()
    (device,) = [own for own in onnxruntime.get_ep_devices() if own.ep_name == NAME]
    assert (device.ep_vendor, device.device.type.name) == ("fewmul", "CPU")
    assert device.ep_metadata["version"] == fewmul.__version__


@pytest.mark.parametrize("quantize", [None, by_fewmul, by_onnxruntime])
@pytest.mark.parametrize("build", NETWORKS)
def test_a_network_gives_our_own_answer(build, quantize):
    model, feeds = network(build)
    model = quantize(model, feeds) if quantize else model
    session = plugged(model)
    found = session.run(None, feeds)
    assert_same(found, own_outputs(model, feeds), tolerance=0)
    assert relative_error(session.run(None, {"x0": -feeds["x0"]})[0], found[0]) > 0.01


@pytest.mark.parametrize("option", [{"precision": "int16"}, {"algorithm": "direct"}])
def test_an_option_has_the_effect_that_it_has_in_our_own_sessions(option):
    model, feeds = network(vgg)
    found = plugged(model, **option).run(None, feeds)
    assert_same(found, own_outputs(model, feeds, **option), tolerance=0)
    assert not np.array_equal(found[0], own_outputs(model, feeds)[0])


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"thread": 2}, "unknown option 'thread'; choose from threads, precision, algorithm"),
        ({"threads": -1}, "the option threads is '-1'; expected a whole number"),
        ({"threads": 5000}, "5000 threads; the most is 1024"),
        ({"precision": "fp8"}, "unknown precision 'fp8'"),
        ({"precision": "fp16"}, "fp16 needs a GPU"),
        ({"algorithm": "fft"}, "unknown algorithm 'fft'"),
        ({"memory_limit": "lots"}, "the option memory_limit is 'lots'; expected a size"),
        ({"entries": [("ep.context_enable", "1")]}, "cannot write a compiled model"),
        ({"memory_limit": "100K"}, "over the memory limit of 100.0 KiB"),
    ],
)
def test_an_impossible_option_is_named(option, message):
    with pytest.raises(Exception, match=f"fewmul: .*{message}"):
        plugged(network()[0], **option)


def test_free_sizes_and_concurrent_runs():
    model, _ = network(dims=["batch", 3, "height", "width"])
    shapes = [(1, 3, 24, 24), (3, 3, 17, 40), (2, 3, 64, 31), (0, 3, 24, 24)]
    feeds = [{"x0": normal(*shapes[seed % 4], seed=seed)} for seed in range(12)]
    expected = [own_outputs(model, own) for own in feeds]
    for options in {}, {"intra": 1, "threads": 2}, {"intra": 4, "threads": 3}:
        session = plugged(model, **options)
        with ThreadPoolExecutor(4) as pool:
            results = pool.map(lambda own, session=session: session.run(None, own), feeds * 10)
            for found, wanted in zip(results, expected * 10, strict=True):
                assert_same(found, wanted)


def test_a_run_that_fails_names_its_node_and_spares_the_session():
    text = "(float[N] x, int64[2] at) => (float[2] y) { y = Gather(x, at) }"
    session, x = plugged(parsed(text)), normal(4)
    with pytest.raises(Exception, match=r"INVALID_ARGUMENT.*fewmul: node 'y' \(Gather\)"):
        session.run(None, {"x": x, "at": np.array([0, 4])})
    assert_same(session.run(None, {"x": x, "at": np.array([3, 0])}), [x[[3, 0]]], tolerance=0)


def test_outputs_that_the_data_sizes_or_that_repeat_an_input():
    text = """(float[N] x) => (int64[1, M] at, float[N] same, float[N] twice, bool[N] above,
        int64[1] size, float16[N] half, float total) {
        twice = Add(x, x)
        above = Greater(twice, zero)
        at = NonZero(above)
        same = Identity(x)
        size = Shape(x)
        half = Cast<to = 10>(x)
        total = ReduceSum<keepdims = 0>(twice)
    }"""
    model = parsed(text, zero=F32(0))
    session = plugged(model)
    for x in normal(9), normal(9, seed=1), -np.ones(3, F32), normal(0):
        assert_same(session.run(None, {"x": x}), expected_outputs(model, {"x": x}))
    lone = plugged(parsed("(float[N] x) => (int64[1, M] at) { at = NonZero(x) }"))
    assert lone.run(None, {"x": F32([0, 2, 3])})[0].tolist() == [[1, 2]]


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("in_place", [False, True])
def test_bound_memory_may_be_unaligned_or_shared_with_the_input(in_place, offset):
    net = Net()
    model, feeds = net.done(net.same(net.input(1, 16, 40, 40), 16, 16))
    session, x = plugged(model), feeds["x0"]
    source, target = (np.zeros(x.nbytes + 1, np.uint8)[offset:][: x.nbytes] for _ in range(2))
    source[:], target = x.ravel().view(np.uint8), source if in_place else target
    binding = session.io_binding()
    binding.bind_input("x0", "cpu", 0, F32, x.shape, source.ctypes.data)
    binding.bind_output(model.graph.output[0].name, "cpu", 0, F32, x.shape, target.ctypes.data)
    session.run_with_iobinding(binding)
    assert_same([target.copy().view(F32).reshape(x.shape)], expected_outputs(model, feeds))


def test_a_bool_of_any_byte_is_true():
    session = plugged(parsed("(bool[4] x) => (float[4] y) { y = Cast<to = 1>(x) }"))
    assert session.run(None, {"x": np.uint8([0, 1, 2, 255]).view(bool)})[0].tolist() == [0, 1, 1, 1]


def test_a_weight_that_is_an_input_can_be_replaced():
    model, feeds = network()
    weights = model.graph.initializer[0]
    model.graph.input.append(helper.make_tensor_value_info(weights.name, 1, weights.dims))
    session = plugged(model)
    for own in feeds, feeds | {weights.name: normal(*weights.dims) / 8}, feeds:
        assert_same(session.run(None, own), expected_outputs(model, own))


def test_external_weights_outlive_their_file():
    model, feeds = network()
    expected = expected_outputs(model, feeds)
    onnx.save(model, "model.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    session = plugged("model.onnx")
    Path("weights").write_bytes(b"")
    assert_same(session.run(None, feeds), expected)


def test_a_loop_and_a_function_of_the_models_own_are_taken_whole():
    model = refinement()
    model.graph.node.append(helper.make_node("Twice", ["bound"], ["doubled"], domain="own"))
    model.graph.output.append(helper.make_tensor_value_info("doubled", 1, []))
    body, opsets = [helper.make_node("Add", ["a", "a"], ["b"])], [helper.make_opsetid("", 21)]
    model.functions.append(helper.make_function("own", "Twice", ["a"], ["b"], body, opsets))
    model.opset_import.append(helper.make_opsetid("own", 1))
    session = plugged(model)
    for count, bound in (5, 1e9), (9, 400), (1, 0):
        feeds = {"x": normal(1, 8, 6, 6), "count": np.array(count), "bound": np.array(bound, F32)}
        assert_same(session.run(None, feeds), expected_outputs(model, feeds))


def test_a_wrong_annotation_of_an_output_does_no_harm():
    model = parsed("(float[N, 4] x) => (float[1, 4] y) { y = Relu(x) }")
    x = normal(3, 4)
    assert_same(plugged(model).run(None, {"x": x}), [np.maximum(x, 0)])


def test_the_manual_quotes_the_example_in_cpp():
    (quoted,) = re.findall(r"```cpp\n(.*?)```", (ROOT / "docs/plugin.md").read_text(), re.DOTALL)
    assert textwrap.indent(quoted, "    ") in (ROOT / "examples/plugin/denoise.cpp").read_text()


def test_the_example_in_cpp_runs_on_the_published_library():
    if not (headers := os.environ.get("FEWMUL_TEST_ORT_HEADERS")):
        pytest.skip("`scripts/test plugin` runs it, with ONNX Runtime's headers")
    (library,) = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*")
    Path("libonnxruntime.so").symlink_to(library)
    Path("libonnxruntime.so.1").symlink_to(library)
    source = ROOT / "examples/plugin/denoise.cpp"
    flags = ["-std=c++17", "-Wall", "-Werror", f"-I{headers}", "-L.", "-lonnxruntime"]
    subprocess.run(["c++", source, *flags, "-Wl,-rpath,$ORIGIN", "-o", "denoise"], check=True)
    command = ["./denoise", fewmul.execution_provider_library(), DENOISE / "denoiser.onnx"]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    before, after = (float(line.split(": ")[1]) for line in printed.splitlines())
    assert 0.09 < before < 0.11 and 0 < after < before / 3
