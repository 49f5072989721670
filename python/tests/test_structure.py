"""Branches, functions and nodes that are out of order."""

import numpy as np
import onnx
import pytest
from onnx import helper

import fewmul
from builder import Net
from oracle import assert_matches, assert_same, expected_outputs

DEVICES = pytest.mark.parametrize("device", ["cpu", "reference"])


def branch(net, condition, *arms):
    """Adds an If. Each arm is a function that adds nodes and returns its outputs' names."""
    graphs = []
    for arm in arms:
        first = len(net.nodes)
        outputs = [net.op("Identity", name) for name in arm()]
        declared = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graphs.append(helper.make_graph(net.nodes[first:], "arm", [], declared))
        # Placeholders keep the builder's names unique.
        net.nodes[first:] = [
            helper.make_node("Identity", ["x0"], [f"unused_{node.output[0]}_{len(net.nodes)}"])
            for node in net.nodes[first:]
        ]
    first = net.op("If", condition, then_branch=graphs[0], else_branch=graphs[1])
    further = [f"{first}_{i}" for i in range(1, len(outputs))]
    net.nodes[-1].output.extend(further)
    return [first, *further]


@DEVICES
def test_the_data_picks_a_branch(device):
    net = Net()
    x = net.op("Relu", net.input(1, 8, 10, 10))
    flags = [net.feed(np.array(True)) for _ in range(2)]
    y, z = branch(
        net,
        flags[0],
        lambda: [net.same(x, 8, 4), x],
        lambda: [*branch(net, flags[1], lambda: [net.conv(x, 8, 4)], lambda: [x]), net.const([2])],
    )
    model, feeds = net.done(net.op("Neg", y), z)
    session = fewmul.InferenceSession(model.SerializeToString(), device=device)
    for outer, inner in (True, True), (False, True), (False, False), (True, False):
        feed = feeds | {"x1": np.array(outer), "x2": np.array(inner)}
        assert_same(session.run(None, feed), expected_outputs(model, feed))
        convolutions = [s["shape"] for s in session.explain()["steps"] if "Conv" in s["operators"]]
        assert convolutions == ([[1, 4, 10, 10]] if outer else [[1, 4, 8, 8]] if inner else [])


@DEVICES
def test_a_branch_that_is_not_taken_may_not_suit_the_shapes(device):
    net = Net()
    x = net.input(3, 1, dims=[3, "n"])
    is_one = net.op("Equal", net.op("Shape", x, start=1), net.ints(1))
    (y,) = branch(net, is_one, lambda: [net.op("Squeeze", x, net.ints(1))], lambda: [x])
    session = fewmul.InferenceSession(net.done(y)[0].SerializeToString(), device=device)
    for shape, expected in ((3, 1), (3,)), ((3, 2), (3, 2)):
        assert session.run(None, {"x0": net.normal(*shape)})[0].shape == expected


@DEVICES
def test_functions_take_attributes_and_call_each_other(device):
    def function(name, inputs, nodes, **more):
        opsets = [helper.make_opsetid("", 17), helper.make_opsetid("local", 1)]
        return helper.make_function("local", name, inputs, ["y"], nodes, opsets, **more)

    def forwarding(node, name, source):
        kind = onnx.AttributeProto.FLOAT
        node.attribute.append(onnx.AttributeProto(name=name, ref_attr_name=source, type=kind))
        return node

    leaky = forwarding(helper.make_node("LeakyRelu", ["x"], ["y"]), "alpha", "slope")
    call = forwarding(helper.make_node("Leaky", ["c"], ["y"], domain="local"), "slope", "leak")
    convolution = helper.make_node("Conv", ["x", "w", "b"], ["c"])
    default = [helper.make_attribute("leak", 0.3)]
    functions = [
        function("Leaky", ["x"], [leaky], attributes=["slope"]),
        function("Unit", ["x", "w", "b"], [convolution, call], attribute_protos=default),
    ]

    net = Net(ir=9)
    x, weights = net.input(1, 6, 9, 9), net.const(net.kernel(6, 6, 3, 3))
    y = net.op("Unit", x, weights, net.const(net.normal(6)), domain="local", leak=0.7)
    y = net.op("Unit", y, weights, domain="local")
    output = helper.make_tensor_value_info(y, onnx.TensorProto.FLOAT, None)
    graph = helper.make_graph(net.nodes, "net", net.inputs, [output], net.weights)
    opsets = functions[0].opset_import
    model = helper.make_model(graph, opset_imports=opsets, functions=functions, ir_version=9)
    assert_matches(model, net.feeds, device=device)


def test_nodes_may_come_in_any_order():
    net = Net()
    x = net.input(1, 4, 6, 6)
    model, feeds = net.done(net.op("Add", net.op("Relu", net.same(x, 4, 4)), x))
    expected = expected_outputs(model, feeds)
    model.graph.node.reverse()
    assert_same(fewmul.InferenceSession(model.SerializeToString()).run(None, feeds), expected)
