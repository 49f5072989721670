"""A weight that the file lists as an input is either replaced by a run, or refused."""

import numpy as np
import pytest
from onnx import helper

import fewmul
from builder import F32, Net


def overridable(net, y):
    model, feeds = net.done(y)
    for weight in model.graph.initializer:
        declared = helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims)
        model.graph.input.append(declared)
    return fewmul.InferenceSession(model.SerializeToString()), feeds


@pytest.mark.parametrize(
    ("kind", "values", "keywords"),
    [
        ("Quant", [F32(0.1), F32(0), F32(8)], {"domain": "qonnx.custom_op.general"}),
        ("Dropout", [F32(0.5), np.bool_(False)], {}),
    ],
)
def test_a_weight_that_decided_the_import_is_refused(kind, values, keywords):
    net = Net()
    *others, last = weights = [net.const(value, value.dtype) for value in values]
    session, feeds = overridable(net, net.op(kind, net.input(4), *weights, **keywords))
    assert [port.name for port in session.get_overridable_initializers()] == others
    with pytest.raises(fewmul.Error, match=f"input '{last}' is not in the model"):
        session.run(None, feeds | {last: np.array(values[-1])})


def test_explain_follows_a_run_that_replaces_a_weight():
    net = Net()
    x, gain = net.input(5, dims=["length"]), net.const(np.ones(1, F32))
    session, feeds = overridable(net, net.op("Mul", x, gain))
    other = {x: np.ones(9, F32), gain: np.full(1, 3, F32)}
    for feed in other, feeds, other:
        session.run(None, feed)
        assert session.explain()["steps"][-1]["shape"] == [len(feed[x])]
    assert session.explain({x: [7]})["steps"][-1]["shape"] == [7]
