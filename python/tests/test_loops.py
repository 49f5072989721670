"""Loop, Scan, sequences, optionals and maps."""

import os
import pickle
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper

import fewmul
from builder import F32
from graphs import endless, normal, parsed, pieces, refinement
from isolation import isolated
from oracle import assert_matches, assert_matches_everywhere, assert_same, expected_outputs

FOREVER = np.array(2**63 - 1)


def session_of(model, **options):
    return fewmul.InferenceSession(model.SerializeToString(), **options)


@pytest.mark.parametrize(
    ("count", "bound", "runs"), [(4, 1e9, 4), (9, 400, 3), (0, 1e9, 0), (-3, 1e9, 0)]
)
def test_a_loop_ends_by_its_count_or_its_condition(count, bound, runs):
    feeds = {"x": normal(1, 8, 6, 6), "count": np.array(count), "bound": np.array(bound, F32)}
    session = assert_matches_everywhere(refinement(), feeds)
    assert session.run(["sums"], feeds)[0].shape == (runs,)


def test_nested_loops_see_outer_values_and_change_shapes():
    text = """(float[3] x, int64 n) => (float[?] y) {
        y = Loop(n, , x) <body = outer(int64 i, bool go, float[?] a) => (bool again, float[?] b) {
            again = Identity(go)
            b = Loop(i, , a) <body = inner(int64 j, bool on, float[?] c)
                => (bool more, float[?] d) {
                more = Identity(on)
                sum = Add(i, j)
                factor = CastLike(sum, x)
                part = Mul(x, factor)
                d = Concat<axis = 0>(c, part)
            }>
        }>
    }"""
    assert_matches_everywhere(parsed(text), {"x": normal(3), "n": np.array(4)})


def test_weights_that_a_loop_only_passes_on_are_packed_once_and_stay_overridable():
    text = """(float[1, 16] x, float[16, 16] w) => (float[1, 16] y, float[16, 16] same) {
        n = Constant<value = int64 {3}>()
        y, same = Loop(n, , x, w) <body = step(int64 i, bool go, float[1, 16] a, float[16, 16] v)
            => (bool again, float[1, 16] b, float[16, 16] u) {
            again = Identity(go)
            u = Identity(v)
            b = MatMul(a, v)
        }>
    }"""
    model, x, other = parsed(text, w=normal(16, 16)), normal(1, 16), normal(16, 16, seed=1)
    session = assert_matches(model, {"x": x})
    (step,) = session.explain()["steps"]
    assert len(step["operands"]) == 1
    assert_same(
        session.run(None, {"x": x, "w": other}), expected_outputs(model, {"x": x, "w": other})
    )


@pytest.mark.parametrize(
    "ways",
    [
        "",
        ", scan_input_axes = [-1, 0], scan_input_directions = [1, 0],"
        " scan_output_axes = [1], scan_output_directions = [1]",
    ],
)
def test_scan_goes_along_any_axis_in_either_direction(ways):
    text = f"""(float[4] first, float[4, 4] a, float[4] b) => (float[4] last, float[4, 4] all) {{
        last, all = Scan<num_scan_inputs = 2{ways}, body = step(float[4] s, float[4] p, float q)
            => (float[4] t, float[4] item) {{
            scaled = Mul(s, q)
            t = Add(scaled, p)
            item = Neg(t)
        }}>(first, a, b)
    }}"""
    assert_matches_everywhere(
        parsed(text), {"first": normal(4), "a": normal(4, 4), "b": normal(4, seed=1)}
    )


@pytest.mark.parametrize("position", [0, 1, -1])
@pytest.mark.parametrize("split", [None, 3, [1, 4, 2]])
@pytest.mark.parametrize("is_known", [False, True])
def test_a_part_of_a_split_is_the_same_with_or_without_a_sequence(position, split, is_known):
    # The specification ignores `keepdims` beside a split, but ONNX Runtime does not.
    keeps = int(position == 0 or split == 3)
    text = f"""(float[2, 7] x{"" if is_known else ", int64 at"}) => (float[?] y) {{
        parts = SplitToSequence<axis = -1, keepdims = {keeps}>(x{", split" if split else ""})
        part = SequenceAt(parts, at)
        y = Neg(part)
    }}"""
    at = {"at": np.array(position)}
    model = parsed(text, **at if is_known else {}, **{"split": split} if split else {})
    model.graph.output[0].type.tensor_type.ClearField("shape")
    assert_matches_everywhere(model, {"x": normal(2, 7)} | ({} if is_known else at))


def test_a_sequence_is_edited_without_changing_its_earlier_self():
    text = """(float[2] a, float[2] b, int64 at)
        => (float[?] both, float[?, ?] edited, int64 count) {
        pair = SequenceConstruct(a, b)
        sum = Add(a, b)
        three = SequenceInsert(pair, sum, at)
        two = SequenceErase(three)
        edited = ConcatFromSequence<axis = 1, new_axis = 1>(two)
        both = ConcatFromSequence<axis = 0>(three)
        count = SequenceLength(pair)
    }"""
    for at in 0, 2, -1:
        feeds = {"a": normal(2), "b": normal(2, seed=1), "at": np.array(at)}
        session = assert_matches_everywhere(parsed(text), feeds)
    with pytest.raises(fewmul.Error, match="a sequence of 2 has no position 3"):
        session.run(None, feeds | {"at": np.array(3)})


def test_sequences_and_maps_come_out_as_lists():
    model, feeds = pieces(), {"x": normal(3, 2)}
    session, (rows, scores) = session_of(model), expected_outputs(model, feeds)
    for own in session, pickle.loads(pickle.dumps(session)):
        found = own.run(None, feeds)
        assert_same(found[0], rows)
        assert found[1] == scores
        types = [port.type for port in own.get_outputs()]
        assert types == ["seq(tensor(float))", "seq(map(string,tensor(float)))"]


@pytest.mark.parametrize(("kind", "dtype"), [("float", F32), ("float16", np.float16)])
def test_an_optional_sequence_may_be_given_none_or_left_out(kind, dtype):
    text = f"""(optional(seq({kind}[?])) x) => (bool has, optional(seq({kind}[?])) y) {{
        has = OptionalHasElement(x)
        y = Identity(x)
    }}"""
    session, items = session_of(parsed(text)), [np.ones(n, dtype) for n in (1, 2)]
    assert session.run(None, {}) == session.run(None, {"x": None}) == [False, None]
    has, found = session.run(None, {"x": items})
    assert has
    assert_same(found, items)
    with pytest.raises(fewmul.Error, match="input 'x' .* needs a list of arrays"):
        session.run(None, {"x": items[0]})


def test_an_operator_on_tensors_refuses_a_sequence():
    model = parsed("(float[2] x) => (float[2] y) { s = SequenceConstruct(x) y = Relu(s) }")
    with pytest.raises(fewmul.Error, match="expected a tensor, found a sequence"):
        session_of(model).run(None, {"x": normal(2)})


def stop_an_endless_loop(how):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    session, options = session_of(endless("nothing")), fewmul.RunOptions()
    stop = (
        (os.kill, [os.getpid(), signal.SIGINT])
        if how == "signal"
        else (setattr, [options, "terminate", True])
    )
    threading.Timer(0.2, *stop).start()
    with pytest.raises(KeyboardInterrupt if how == "signal" else fewmul.Error):
        session.run(None, {"x": normal(4), "count": FOREVER}, options)
    print(session.run(None, {"x": normal(4), "count": np.array(3)})[0].shape)


@pytest.mark.parametrize("how", ["signal", "terminate"])
def test_an_endless_loop_can_be_stopped(how):
    assert isolated(stop_an_endless_loop, how) == "(4,)\n"


@pytest.mark.parametrize("kind", ["stack", "sequence"])
def test_an_endless_loop_that_keeps_its_results_meets_the_memory_limit(kind):
    session = session_of(endless(kind), memory_limit="4M")
    with pytest.raises(fewmul.Error, match="needs at least"):
        session.run(None, {"x": normal(4), "count": FOREVER})
    assert session.run(None, {"x": normal(4), "count": np.array(1000)})[0].shape == (4,)


def nested(depth):
    def value(name, kind=TensorProto.FLOAT):
        return helper.make_tensor_value_info(name, kind, [])

    nodes = [helper.make_node("Neg", [f"x{depth}"], [f"y{depth}"])]
    for level in range(depth, 0, -1):
        go = value(f"go{level}", TensorProto.BOOL)
        inputs = [value(f"i{level}", TensorProto.INT64), go, value(f"x{level}")]
        body = helper.make_graph(nodes, "body", inputs, [go, value(f"y{level}")])
        nodes = [helper.make_node("Loop", ["n", "", f"x{level - 1}"], [f"y{level - 1}"], body=body)]
    inputs = [value("x0"), value("n", TensorProto.INT64)]
    return helper.make_model(helper.make_graph(nodes, "main", inputs, [value("y0")]))


def test_loops_nest_up_to_the_stated_limit():
    session = pickle.loads(pickle.dumps(session_of(nested(16))))
    assert session.run(None, {"x0": np.array(2, F32), "n": np.array(1)}) == [-2]
    with pytest.raises(fewmul.Error, match="nesting .* over the limit of 16"):
        session_of(nested(17))


def test_a_slice_by_the_counter_is_no_part_of_a_plans_key():
    text = """(float[?, 4] x, int64 n) => (float[?, 2, 4] y) {
        y = Loop(n, "") <body = step(int64[1] i, bool[1] go) => (bool[1] again, float[2, 4] item) {
            again = Identity(go)
            end = Add(i, two)
            rows = Slice(x, i, end)
            item = MatMul(rows, w)
        }>
    }"""
    model = parsed(text, two=[2], w=normal(4, 4))
    session = assert_matches(model, {"x": normal(41, 4), "n": np.array(40)})
    session.save("loop.fewmul")
    # The file has this key for each plan, and the body's few stages need one each.
    assert 0 < Path("loop.fewmul").read_bytes().count(b'"tuned"') <= 3


def test_a_loop_that_never_runs_gives_stacks_of_the_bodys_types():
    text = """(float[3] x, int64 n) => (int64[?] a, float[?, 3] b) {
        a, b = Loop(n, "") <body = step(int64 i, bool go) => (bool again, number, row) {
            again = Identity(go)
            number = Identity(i)
            row = Neg(x)
        }>
    }"""
    assert_matches_everywhere(parsed(text), {"x": normal(3), "n": np.array(0)})


def test_sequences_that_are_alive_together_share_the_memory_limit():
    loop = """{} = Loop(n, "", empty) <body = step(int64 i, bool go, seq(float) list)
        => (bool go, seq(float) longer) {{ item = Neg(x) longer = SequenceInsert(list, item) }}>"""
    text = f"""(float[?] x, int64 n) => (seq(float) a, seq(float) b, seq(float) c) {{
        empty = SequenceEmpty()
        {" ".join(map(loop.format, "abc"))}
    }}"""
    session = fewmul.InferenceSession(parsed(text).SerializeToString(), memory_limit="8M")
    assert len(session.run(None, {"x": normal(25_000), "n": np.array(10)})[2]) == 10
    with pytest.raises(fewmul.Error, match="limit"):
        session.run(None, {"x": normal(25_000), "n": np.array(40)})


def test_a_carried_value_keeps_its_type_and_is_no_packed_integer():
    text = """(float[3] x, int64 n) => (float[3] y) {
        y = Loop(n, "", x) <body = step(int64 i, bool go, a) => (go, b) { b = Cast<to = 7>(a) }>
    }"""
    model = parsed(text)
    with pytest.raises(fewmul.Error, match="expected float32 elements, found int64"):
        fewmul.backend.run_model(model, [normal(3), np.array(1)])
    model.graph.initializer.append(helper.make_tensor("x", TensorProto.INT4, [], [1]))
    with pytest.raises(fewmul.Error, match="under 8 bits"):
        fewmul.backend.prepare(model)
