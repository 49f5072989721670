"""Every element type, `.pb` tensors and overridden weights, through both front ends."""

import os
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import fewmul
from builder import F32, Net
from command import call, echo_model, fed, refusal
from fewmul import _native


def extremes(dtype):
    if dtype == "bool":
        return np.array([True, False, True])
    limits = np.finfo(dtype) if "float" in dtype else np.iinfo(dtype)
    return np.array([limits.min, 1, limits.max], dtype)


def save_pb(path, array, name=""):
    onnx.save_tensor(numpy_helper.from_array(array, name), path)


@pytest.mark.parametrize("dtype", _native.element_types())
def test_every_type_goes_in_and_comes_out(dtype):
    array, model = extremes(dtype), echo_model(3, dtype=dtype)
    swapped = array.astype(array.dtype.newbyteorder())
    session = fewmul.InferenceSession(model)
    assert session.get_inputs()[0].type == onnxruntime.InferenceSession(model).get_inputs()[0].type
    for given in array, swapped, array.repeat(2)[::2], array.tolist():
        np.testing.assert_array_equal(session.run(None, {"x0": given})[0], array, strict=True)
    np.save("in.npy", swapped)
    save_pb("in.PB", array)
    for path in "in.npy", "in.PB":
        np.testing.assert_array_equal(fed(model, path), array, strict=True)
    assert call("run", model, "in.npy").stdout.startswith(f"identity0: {dtype}[3] = [")
    assert "match the reference" in call("check", model).stdout


@pytest.mark.parametrize(
    ("value", "dtype"), [(-1, "uint64"), (2**63, "int64"), (256, "uint8"), (-129, "int8")]
)
def test_an_integer_that_does_not_fit(value, dtype):
    np.save("in.npy", [value])
    assert f"does not fit {dtype}" in refusal("run", echo_model(1, dtype=dtype), "in.npy")


def test_pb_tensors_are_converted_or_refused_as_arrays_are():
    save_pb("wide.pb", np.array([0.5, 2]))
    assert fed(echo_model(2, dtype=np.float16), "wide.pb").tolist() == [0.5, 2]
    assert "is float64[2]" in refusal("run", echo_model(2, dtype=np.int32), "wide.pb")
    os.truncate("wide.pb", 10)
    assert refusal("run", echo_model(2), "wide.pb").startswith("cannot read 'wide.pb'")


@pytest.mark.parametrize("inputs", ["set", "set/input_1.pb set/input_0.pb"])
def test_pb_tensors_find_their_inputs_by_name(inputs):
    net = Net()
    model = net.save("model.onnx", net.op("Sub", net.feed(F32([5, 7])), net.feed(F32([1, 2]))))
    os.mkdir("set")
    for index, (name, array) in enumerate(net.feeds.items()):
        save_pb(f"set/input_{index}.pb", array, name)
    save_pb("set/output_0.pb", F32([4, 5]), "sub0")
    assert fed(model, *inputs.split()).tolist() == [4, 5]


@pytest.fixture
def listed_weights():
    """A model of x0 * w0 + w1, which lists w0 as an input."""
    net = Net()
    y = net.op("Conv", net.feed(F32([[[1, 2]]])), net.const([[[10]]]), net.const([5]))
    net.inputs.append(helper.make_tensor_value_info("w0", onnx.TensorProto.FLOAT, [1, 1, 1]))
    return net.save("model.onnx", y), net.feeds


def test_python_overrides_weights_for_one_run(listed_weights):
    path, feeds = listed_weights

    def script(runtime):
        session = runtime.InferenceSession(path)
        listed = [(arg.name, arg.type, arg.shape) for arg in session.get_overridable_initializers()]
        overrides = {}, {"w0": F32([[[2]]])}, {"w0": F32([[[3]]])}, {}
        results = [session.run(None, feeds | extra)[0].tolist() for extra in overrides]
        return [arg.name for arg in session.get_inputs()], listed, results

    assert script(fewmul) == script(onnxruntime)
    for name, message in ("w0", "must be float32"), ("w1", "is not in the model"):
        with pytest.raises(fewmul.Error, match=f"input '{name}' {message}"):
            fewmul.InferenceSession(path).run(None, feeds | {name: F32([1, 2])})


def test_the_command_overrides_weights(listed_weights):
    path, feeds = listed_weights
    np.save("x.npy", feeds["x0"])
    np.save("w.npy", F32([[[2]]]))
    np.savez("both.npz", w0=F32([[[3]]]), **feeds)
    assert fed(path, "x.npy").tolist() == [[[15, 25]]]
    assert fed(path, "x.npy", "w0=w.npy").tolist() == [[[7, 9]]]
    assert fed(path, "both.npz").tolist() == [[[8, 11]]]
    assert "match the reference" in call("check", path, "both.npz").stdout
    assert "more than one file" in refusal("run", path, "x.npy", "w0=w.npy", "w0=w.npy", status=2)


def test_half_precision_scores_get_labels():
    np.save("scores.npy", F32([[0.25, 0.75]]))
    Path("labels.txt").write_text("ant\nbee\n")
    model = echo_model(1, 2, dtype=np.float16)
    printed = call("run", model, "scores.npy", "--labels", "labels.txt", "--top", 1).stdout
    assert printed.split() == ["75.00%", "1", "bee"]
