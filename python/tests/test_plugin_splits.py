"""Graphs of which the plugin takes a part, and ONNX Runtime runs the rest."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from onnx import helper
from onnx.backend.test.runner import Runner

from builder import Net, relative_error
from graphs import normal, parsed
from int8_networks import by_onnxruntime
from onnx_cases import arrays, flat
from oracle import assert_same, expected_outputs, onnxruntime
from plugin import FATAL, NAME, RELEASE, around_lacking, lacking, plugged, split, splits
from random_graphs import random_graph

WIDE = normal(32, 32, 3, 3) / 16


def test_the_layers_around_an_operator_that_we_lack_are_taken(capfd):
    net = Net()
    x = net.input(1, 32, 12, 12, dims=["batch", 32, "height", 12])
    model, feeds = net.done(around_lacking(net, x))
    session, groups, reasons = split(model, capfd)
    assert groups == (2 if RELEASE >= (1, 23, 1) else 0)
    assert reasons == {"Scaler": "this operator is not supported"}
    for own in feeds, {"x0": normal(3, 32, 5, 12)}:
        assert_same(session.run(None, own), expected_outputs(model, own))


@splits
@pytest.mark.parametrize(("layers", "groups"), [(3, 0), (4, 1)])
def test_a_few_light_layers_are_not_worth_a_group(layers, groups, capfd):
    net = Net()
    x = lacking(net, net.input(1, 8, 6, 6))
    for _ in range(layers):
        x = net.conv(x, 8, 8, k=1)
    assert split(net.done(x)[0], capfd)[1] == groups


@splits
def test_layers_that_nothing_needs_make_no_group(capfd):
    net = Net()
    y = net.same(net.input(1, 32, 6, 6), 32, 32)
    net.same(lacking(net, y), 32, 32)
    for output, groups in (y, 1), ("x0", 0):
        model, feeds = net.done(output)
        session, found, _ = split(model, capfd)
        assert found == groups
        assert_same(session.run(None, feeds), expected_outputs(model, feeds))
    unread = parsed("(float[2] x) => (float[2] x) { y = Relu(x) }")
    assert split(unread, capfd)[1] == 0


@splits
def test_a_stale_annotation_does_not_count_against_the_memory_limit():
    net = Net()
    x = lacking(net, net.input(1, 32, 6, 6, dims=[1, 32, "height", "width"]))
    model, feeds = net.done(net.same(x, 32, 32))
    model.graph.value_info.append(helper.make_tensor_value_info(x, 1, [1, 32, 2000, 2000]))
    session = plugged(model, whole=False, memory_limit="20M")
    assert_same(session.run(None, feeds), expected_outputs(model, feeds))


@splits
def test_the_memory_limit_is_for_all_groups_together():
    net = Net()
    model, feeds = net.done(around_lacking(net, net.input(1, 256, 4, 4), 256))
    # Each of the two layers has 2.25 MiB of weights, and as much again once they are packed.
    with pytest.raises(Exception, match="over the memory limit"):
        plugged(model, whole=False, memory_limit="8M").run(None, feeds)
    session = plugged(model, whole=False, memory_limit="10M")
    assert_same(session.run(None, feeds), expected_outputs(model, feeds))


@splits
def test_quantised_layers_stay_whole_on_both_sides():
    net = Net()
    model, feeds = net.done(around_lacking(net, net.input(1, 32, 12, 12)))
    # The quantiser goes by annotations, and ONNX infers none after a Scaler.
    results = [node.output[0] for node in model.graph.node[:-1]]
    model.graph.value_info.extend(helper.make_tensor_value_info(own, 1, None) for own in results)
    model = by_onnxruntime(model, feeds, unsigned=True)
    session = plugged(model, whole=False, profiles=True)
    assert relative_error(session.run(None, feeds)[0], expected_outputs(model, feeds)[0]) < 0.01

    events = json.loads(Path(session.end_profiling()).read_text())
    nodes = [own["args"] for own in events if own["name"].endswith("_kernel_time")]
    first, *theirs, last = nodes
    assert [own["op_name"] for own in theirs] == ["DequantizeLinear", "Scaler", "QuantizeLinear"]
    assert [first["provider"], last["provider"]] == [NAME, NAME]
    passed = first["output_type_shape"] + last["input_type_shape"]
    assert passed == [{"uint8": [1, 32, 12, 12]}] * 3


@splits
@pytest.mark.parametrize("name", ["main", "branch"])
def test_a_branch_that_captures_its_operands(name, capfd):
    text = f"""(float[1, 32, 6, 6] x, bool wide) => (float[1, 32, 6, 6] y) {{
        a = ai.onnx.ml.Scaler<offset = [0.5], scale = [2.0]>(x)
        y = If(wide) <then_branch = {name}() => (float[1, 32, 6, 6] b) {{
            b = Conv<pads = [1, 1, 1, 1]>(a, w)
        }}, else_branch = {name}() => (float[1, 32, 6, 6] c) {{ c = Neg(x) }}>
    }}"""
    model = parsed(text, w=WIDE)
    session, groups, _ = split(model, capfd)
    # Release 1.23 does not tell a branch from the main graph if they have one name.
    assert groups == (RELEASE >= (1, 27, 0)) or (name, RELEASE[1]) == ("main", 23)
    for wide in True, False:
        feeds = {"x": normal(1, 32, 6, 6), "wide": np.array(wide)}
        assert_same(session.run(None, feeds), expected_outputs(model, feeds))


@splits
def test_sequences_stay_with_onnx_runtime(capfd):
    text = """(float[2, 32, 6, 6] x) => (seq(float[1, 32, 4, 4]) y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, w)
        parts = SplitToSequence(a)
        y = SequenceMap(parts) <body = each(float[1, 32, 6, 6] b) => (float[1, 32, 4, 4] c) {
            c = Conv(b, w)
        }>
    }"""
    model, feeds = parsed(text, w=WIDE), {"x": normal(2, 32, 6, 6)}
    session, _, reasons = split(model, capfd)
    assert reasons["SplitToSequence"] == "only tensors can pass between providers"
    assert_same(session.run(None, feeds)[0], expected_outputs(model, feeds)[0])


@pytest.mark.parametrize(
    ("node", "x", "weights", "reason"),
    [
        (
            "BatchNormalization(x, w, w, w, w)",
            normal(2, 3, 4).astype(np.float64),
            np.ones(3),
            "expected float32 elements, found float64",
        ),
        ("Conv(x, w)", normal(1, 2, 3, 3, 3, 3), normal(2, 2, 2, 2, 2, 2), "4 spatial axes"),
        ("Dropout<seed = 1>(x, , w)", normal(64), np.array(True), "it may drop at random"),
    ],
)
@pytest.mark.parametrize("form", ["free sizes", "unknown rank", "in a branch"])
def test_what_only_planning_or_a_run_would_refuse_is_left(node, x, weights, reason, form, capfd):
    kind = "double" if x.dtype == np.float64 else "float"
    kind += "[]" if form == "unknown rank" else f"[{', '.join('?' * x.ndim)}]"
    if form == "in a branch":
        branches = f"then_branch = a() => ({kind} t) {{ t = {node} }}"
        node = f"If(go) <{branches}, else_branch = b() => ({kind} e) {{ e = Neg(x) }}>"
    model = parsed(f"({kind} x, bool go) => ({kind} y) {{ y = {node} }}", w=weights)
    session, groups, reasons = split(model, capfd)
    assert groups == 0 and reason in reasons[re.match(r"\w+", node)[0]]
    feeds = {"x": x, "go": np.array(True)}
    assert_same(session.run(None, feeds), expected_outputs(model, feeds))


@splits
def test_random_graphs_with_operators_that_we_lack(capfd):
    taken = 0
    for seed in range(150):
        (model, feeds), rng = random_graph(seed), np.random.default_rng(seed)
        expected, nodes = expected_outputs(model, feeds), list(model.graph.node)
        layers = [node for node in nodes if node.op_type in ("Conv", "Add", "Relu", "Concat")]
        # Each value that is picked goes through an operator that changes nothing.
        for node in (own for own in layers if rng.random() < 0.15):
            result, node.output[0] = node.output[0], f"{node.output[0]}_before"
            same = {"domain": "ai.onnx.ml", "offset": [0.0], "scale": [1.0]}
            model.graph.node.append(helper.make_node("Scaler", node.output[:1], [result], **same))
        model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
        session, groups, reasons = split(model, capfd)
        taken += bool(groups and reasons)
        assert_same(session.run(None, feeds), expected, tolerance=1e-4)
    assert taken >= 10


def test_onnxs_cases_pass_wherever_they_pass_without_the_plugin(cases):
    alone = onnxruntime.SessionOptions()
    alone.intra_op_num_threads, alone.log_severity_level = 1, FATAL
    passing, whole, failures = 0, 0, []

    def check(session, case):
        for inputs, expected in case.data_sets:
            values = (np.asarray(v) if isinstance(v, np.generic) else v for v in arrays(inputs))
            feeds = dict(zip((own.name for own in case.model.graph.input), values, strict=True))
            found = session.run(None, feeds)
            Runner.assert_similar_outputs(flat(arrays(expected)), flat(found), case.rtol, case.atol)

    for case in cases:
        # Early releases refuse the number of a later format, even if nothing in the file is new.
        model = type(case.model).FromString(case.model.SerializeToString())
        model.ir_version = min(model.ir_version, 10)
        try:
            check(onnxruntime.InferenceSession(model.SerializeToString(), alone), case)
        except Exception:
            continue
        passing += 1
        try:
            try:
                session = plugged(model, intra=1)
                whole += 1
            except Exception:
                session = plugged(model, intra=1, whole=False)
            check(session, case)
        except Exception as error:
            failures.append(f"{case.name}: {' '.join(str(error).split())[:300]}")
    assert not failures, "\n".join(failures)
    assert passing > 1000 and whole > 0.95 * passing
