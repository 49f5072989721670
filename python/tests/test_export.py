"""The quantiser writes what it leaves in float back as ONNX, with the same meaning."""

import re

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.runner import Runner

import fewmul
from builder import F32
from onnx_cases import arrays
from oracle import expected_outputs
from qdq import checked
from test_onnx_cases import draws

REFUSALS = "quantised already|NaN or infinite|a later opset has|only tensors can|kind of its value"

# It is written as a GridSample, whose coordinates from -1 to 1 miss whole pixels by a rounding.
INEXACT_ZEROS = {"test_basic_deform_conv_with_padding": 1e-6}


def with_layer(model):
    """A copy of `model` with a convolution beside it, so that there is something to quantise."""
    model = onnx.load_from_string(model.SerializeToString())
    graph = model.graph
    graph.node.append(helper.make_node("Conv", ["side x", "side w"], ["side y"], name="side"))
    graph.initializer.append(numpy_helper.from_array(F32([[[2]]]), "side w"))
    graph.input.append(helper.make_tensor_value_info("side x", TensorProto.FLOAT, [1, 1, 2]))
    graph.output.append(helper.make_tensor_value_info("side y", TensorProto.FLOAT, [1, 1, 2]))
    return model


def runs_in_onnx_runtime(model, feeds, expected, case):
    try:
        outputs = expected_outputs(model, feeds)[: len(expected)]
        Runner.assert_similar_outputs(expected, outputs, case.rtol, case.atol)
    except Exception:  # Its errors have no base class of their own.
        return False
    return True


def round_trip(case):
    """Whether `case` could be tried. It fails if the written model differs from the given one."""
    names, model = [port.name for port in case.model.graph.input], with_layer(case.model)
    feeds = dict(zip(names, arrays(case.data_sets[0][0]), strict=True))
    feeds = {name: np.asarray(x) for name, x in feeds.items()} | {"side x": F32([[[1, 2]]])}
    try:
        expected = fewmul.InferenceSession(model.SerializeToString(), threads=1).run(None, feeds)
    except fewmul.Error:
        return False
    try:
        result = fewmul.quantize(model.SerializeToString(), [feeds], threads=1)
    except fewmul.Error as error:
        assert re.search(REFUSALS, str(error))
        return False
    written = checked(result.onnx)
    if len(result.report["layers"]) > 1:
        return False
    found = fewmul.InferenceSession(result.onnx, threads=1).run(None, feeds)
    tolerances = case.rtol, INEXACT_ZEROS.get(case.name, case.atol)
    Runner.assert_similar_outputs(expected[:-1], found[:-1], *tolerances)
    # ONNX Runtime has no QuantizeLinear in opset 28, which shifts of signed integers need.
    has_quantizers = written.opset_import[0].version < 28
    if has_quantizers and runs_in_onnx_runtime(model, feeds, expected[:-1], case):
        found = expected_outputs(written, feeds)
        Runner.assert_similar_outputs(expected[:-1], found[:-1], *tolerances)
    return True


def is_comparable(case):
    has_tensors = all(port.type.HasField("tensor_type") for port in case.model.graph.input)
    return has_tensors and not draws(case)


def test_the_cases_of_onnx_mean_the_same_after_a_round_trip(cases):
    failures, tried = [], 0
    for case in filter(is_comparable, cases):
        try:
            tried += round_trip(case)
        except Exception as error:
            failures.append(f"{case.name}: {' '.join(str(error).split())[:300]}")
    assert not failures, f"{len(failures)} cases fail:\n" + "\n".join(failures)
    assert tried > 700
