"""A damaged model is run or refused; it never panics, aborts or hangs.

`FEWMUL_TEST_MUTATIONS=100000` searches further.
"""

import os
import random

import numpy as np
import pytest
from onnx import AttributeProto, numpy_helper

import fewmul
from builder import F32, Net
from fewmul import _native
from isolation import finish, started
from random_graphs import random_graph

MUTATIONS = int(os.environ.get("FEWMUL_TEST_MUTATIONS", 4000))
INTEGERS = -(2**63), -(2**31), -5, -1, 0, 1, 2, 3, 7, 33, 2**16, 2**31, 2**32, 2**62, 2**63 - 1
FLOATS = 0.0, -1.0, 1e-30, 0.3, 1e9, 3e38, float("inf"), float("nan")
OPERATORS = [name for domain, name in _native.operators() if not domain]


def rare_operators():
    """What the random graphs lack: operators that index by their operands, or are quantised."""
    net = Net("rare", opset=20, ir=9)
    x, rows = net.input(1, 4, 6, 6), net.input(5, 1, 3)
    scale, zero = net.const(0.1), net.const(128, np.uint8)
    places = net.const([[0, 1], [0, 3]], np.int64)
    boxes = net.const([[0, 0, 3, 3], [1, 1, 4, 5]])
    quantised = net.op("QuantizeLinear", x, scale, zero)
    filters = net.const(net.rng.integers(0, 255, (2, 4, 3, 3)), np.uint8)
    recurrent = [net.const(net.normal(1, 8, size)) for size in (3, 2)]
    top = net.op("TopK", x, net.ints(2), axis=1)
    net.nodes[-1].output.append("places")
    all_boxes, scores = net.op("Unsqueeze", boxes, net.ints(0)), net.input(1, 1, 2)
    layer = quantised, scale, zero, filters, scale, zero, scale, zero
    return net.done(
        top,
        net.op("GatherElements", x, "places", axis=1),
        net.op("ScatterND", x, places, net.op("GatherND", x, places)),
        net.op("Gather", x, net.ints(0, -1), axis=2),
        net.op("NonZero", x),
        net.op("ArgMax", x, axis=1),
        net.op("NonMaxSuppression", all_boxes, scores, net.ints(2), net.const([0.5])),
        net.op("RoiAlign", x, boxes, net.ints(0, 0), output_height=2, sampling_ratio=2),
        net.op("GridSample", x, net.input(1, 3, 3, 2), padding_mode="reflection"),
        net.op("Resize", x, "", net.const([1, 1, 0.5, 1.5]), mode="linear", antialias=1),
        net.op("LSTM", rows, *recurrent, hidden_size=2),
        net.op("LRN", x, size=3),
        net.op("Range", net.const(0), net.const(5), net.const(0.5)),
        net.op("Expand", net.op("ConstantOfShape", net.ints(2, 1)), net.ints(2, 3)),
        net.op("DequantizeLinear", net.op("QLinearConv", *layer, pads=[1] * 4), scale, zero),
    )


def change_list(values, choices, rng):
    action = rng.random()
    if action < 0.1 or not values:
        values.append(rng.choice(choices))
    elif action < 0.2:
        del values[rng.randrange(len(values)) :]
    else:
        values[rng.randrange(len(values))] = rng.choice(choices)


def change_attribute(model, rng):
    if attributes := [attribute for node in model.graph.node for attribute in node.attribute]:
        attribute = rng.choice(attributes)
        if attribute.type == AttributeProto.INTS:
            change_list(attribute.ints, INTEGERS, rng)
        else:
            attribute.i, attribute.f = rng.choice(INTEGERS), rng.choice(FLOATS)


def change_operand(model, rng):
    """Small constants hold sizes, axes, indices and scales."""
    if small := [stored for stored in model.graph.initializer if 0 < len(stored.raw_data) <= 64]:
        stored = rng.choice(small)
        array = numpy_helper.to_array(stored).copy()
        value = np.array(rng.choice(FLOATS if array.dtype == F32 else INTEGERS))
        array.flat[rng.randrange(array.size)] = value.astype(array.dtype)
        stored.raw_data = array.tobytes()


def change_declaration(model, rng):
    action, sizes = rng.random(), rng.choice(model.graph.input).type.tensor_type.shape.dim
    if action < 0.3 and sizes:
        rng.choice(sizes).dim_value = rng.choice(INTEGERS)
    elif action < 0.4:
        model.opset_import[0].version = rng.randrange(30)
    elif model.graph.initializer:
        stored = rng.choice(model.graph.initializer)
        if action < 0.55:
            stored.data_type = rng.randrange(25)
        elif action < 0.7:
            stored.dims[:], stored.raw_data = [*stored.dims[1:], 0], b""
        else:
            change_list(stored.dims, INTEGERS, rng)


def change_wiring(model, rng):
    node = rng.choice(model.graph.node)
    names = [name for other in model.graph.node for name in (*other.input, *other.output)]
    if rng.random() < 0.3:
        node.op_type = rng.choice(OPERATORS)
    else:
        change_list(rng.choice([node.input] * 4 + [node.output]), ["", *names], rng)


def with_changed_fields(model, rng):
    changes = change_attribute, change_declaration, change_wiring
    # The operand comes first, while its bytes still match its declaration.
    if rng.random() < 0.3:
        change_operand(model, rng)
    for change in rng.choices(changes, k=rng.choice([0, 1, 1, 2])):
        change(model, rng)
    return model.SerializeToString()


def with_changed_bytes(model, rng):
    content = bytearray(model.SerializeToString())
    for _ in range(rng.randint(1, 3)):
        # The nodes are at the start and the declarations at the end, with weights between.
        at = rng.randrange(-min(200, len(content)), min(1000, len(content))) % len(content)
        if rng.random() < 0.8:
            content[at] = rng.choice([0, 0x7F, 0xFF, content[at] ^ 1 << rng.randrange(8)])
        else:
            content[at : at + rng.randrange(4)] = rng.randbytes(rng.randrange(1, 9))
    return bytes(content)


def mutant(kind, seed):
    """The bytes and the feeds of a damaged model."""
    model, feeds = rare_operators() if seed % 4 == 0 else random_graph(seed % 500)
    change = with_changed_bytes if kind == "bytes" else with_changed_fields
    return change(model, random.Random(seed)), feeds


def try_mutants(kind, first, last):
    for seed in range(first, last):
        # After a crash or a hang, the last line names the culprit.
        print(seed, end=" ")
        content, feeds = mutant(kind, seed)
        try:
            device = "reference" if seed % 5 == 0 else "cpu"
            session = fewmul.InferenceSession(content, device=device, threads=2, memory_limit="16M")
            session.run(None, feeds)
            session.explain()
            print("ran")
        except fewmul.Error as error:
            print(error if "internal error" in str(error) else "refused")


@pytest.mark.parametrize("kind", ["bytes", "fields"])
def test_mutants_are_run_or_refused(kind):
    with started(try_mutants, kind, 0, MUTATIONS) as process:
        lines = finish(process, seconds=120 + MUTATIONS / 20).splitlines()
    assert not [line for line in lines if "internal error" in line or "panicked" in line]
    # Mutants that all fail to parse, or are all harmless, would prove nothing.
    for outcome in "ran", "refused":
        assert sum(line.endswith(outcome) for line in lines) > MUTATIONS / 20


def test_the_rare_operators_run_unchanged():
    model, feeds = rare_operators()
    outputs = fewmul.InferenceSession(model.SerializeToString()).run(None, feeds)
    assert len(outputs) == len(model.graph.output)
