"""Float models with `precision="int16"`, through each front end."""

import json
import pickle

import numpy as np
import onnx
import pytest

import fewmul
from builder import Net, relative_error
from command import call, refusal
from compiled_file import reloaded, saved
from int8_networks import by_fewmul
from oracle import assert_matches, assert_same, expected_outputs
from small_networks import dilated_linknet, inception, mobilenet, resnet, vgg


def algorithms(session):
    return [step["algorithm"] for step in session.explain()["steps"]]


def has_int16(session):
    return any("int16" in name for name in algorithms(session))


def classifier():
    """Its dense layer waits for its weights, so int16 is the faster on any processor."""
    n = Net("classifier")
    x = n.op("Relu", n.same(n.input(1, 64, 8, 8), 64, 32))
    weights, bias = n.const(n.kernel(300, 32 * 64)), n.const(n.normal(300))
    return n.done(n.op("Gemm", n.op("Flatten", x), weights, bias, transB=1))


@pytest.fixture
def model_and_feeds():
    model, feeds = classifier()
    onnx.save(model, "model.onnx")
    return "model.onnx", feeds


@pytest.mark.parametrize("algorithm", ["auto", "direct", "winograd-f4"])
@pytest.mark.parametrize("build", [vgg, resnet, inception, mobilenet, dilated_linknet])
def test_networks(build, algorithm):
    n = Net()
    shape = (1, 3, 64, 72) if build is dilated_linknet else (2, 3, 40, 48)
    model, feeds = n.done(build(n, n.input(*shape)))
    assert_matches(model, feeds, 1e-3, precision="int16", algorithm=algorithm)


def test_it_is_used_only_if_it_is_asked_for(model_and_feeds):
    path, feeds = model_and_feeds
    (expected,) = expected_outputs(onnx.load(path), feeds)
    default, asked = (fewmul.InferenceSession(path, precision=own) for own in (None, "int16"))
    assert relative_error(default.run(None, feeds)[0], expected) < 2e-5
    assert 2e-5 < relative_error(asked.run(None, feeds)[0], expected) < 1e-3
    assert not has_int16(default)
    assert "dense-int16" in algorithms(asked)


def test_each_row_has_its_own_scales_whatever_the_batch_and_the_threads():
    n = Net()
    x = n.feed(n.normal(4, 600), ["batch", 600])
    model, feeds = n.done(n.op("MatMul", x, n.const(n.kernel(600, 500))))
    ((name, rows),) = feeds.items()
    rows *= np.float32([[1e6], [1], [0], [1e-6]])
    many, one = (
        fewmul.InferenceSession(model.SerializeToString(), precision="int16", threads=threads)
        for threads in (3, 1)
    )
    (together,) = many.run(None, feeds)
    apart = np.concatenate([one.run(None, {name: row[None]})[0] for row in rows])
    assert has_int16(many) and has_int16(one)
    np.testing.assert_array_equal(together, apart)
    assert not together[2].any()


def test_a_compiled_file_keeps_its_choices_but_never_lowers_the_precision(model_and_feeds):
    path, feeds = model_and_feeds
    session = fewmul.InferenceSession(path, precision="int16")
    outputs = session.run(None, feeds)
    again = reloaded(session, precision="int16")
    assert_same(again.run(None, feeds), outputs, 0)
    assert again.explain()["saved_choices"]["followed"]

    unasked = fewmul.InferenceSession(saved(session))
    assert_same(unasked.run(None, feeds), fewmul.InferenceSession(path).run(None, feeds), 0)
    assert "int16" in unasked.explain()["saved_choices"]["reason"]
    assert has_int16(reloaded(unasked, precision="int16"))


def test_a_pickle_keeps_the_precision(model_and_feeds):
    path, feeds = model_and_feeds
    session = fewmul.InferenceSession(path, precision="int16")
    copy = pickle.loads(pickle.dumps(session))
    assert_same(copy.run(None, feeds), session.run(None, feeds), 0)
    assert has_int16(copy)


def test_quantised_layers_stay_as_they_are():
    model, feeds = classifier()
    content = by_fewmul(model, feeds).SerializeToString()
    default, asked = (fewmul.InferenceSession(content, precision=own) for own in (None, "int16"))
    assert_same(asked.run(None, feeds), default.run(None, feeds), 0)
    assert algorithms(asked) == algorithms(default)


def test_the_commands_take_it(model_and_feeds):
    path, _ = model_and_feeds
    flags = "--precision", "int16"
    call("compile", path, *flags, "--tune", "-o", "model.fewmul")
    plan = json.loads(call("explain", "model.fewmul", *flags, "--json").stdout)
    assert plan["saved_choices"]["followed"]
    verdicts = call("check", path, *flags).stdout
    assert "dense-int16" in verdicts
    assert "1e-3 in int16, 2e-5 for other steps, 1e-2 for an output" in verdicts


def test_what_has_no_int16_says_so(model_and_feeds):
    path, _ = model_and_feeds
    flags = "explain", path, "--precision", "int16"
    for device in "cuda", "gpu-emulator":
        assert "int16 needs the cpu" in refusal(*flags, "--device", device, status=2)
    assert "only on a GPU" in refusal(*flags, "--algorithm", "winograd-fused", status=2)
    x = np.ones((1, 2, 5, 5), np.float32)
    with pytest.raises(fewmul.Error, match="int16 is for inference"):
        fewmul.conv_backward_filter(x, x, 3, padding=1, precision="int16")
