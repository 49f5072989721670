"""A compiled file that is damaged, newer or nonsense is refused, and does no other harm.

`FEWMUL_TEST_MUTATIONS=100000` searches further.
"""

import copy
import random
from collections import defaultdict
from pathlib import Path

import pytest

import fewmul
from command import refusal
from compiled_file import KEPT, join, kept_arrays, saved, split
from isolation import finish, started
from test_mutations import INTEGERS, MUTATIONS

FLOATS = "0", "-1", "1e-30", "3e38", "inf", "-inf", "0x7fc00000"


@pytest.fixture
def content(conv_model):
    session = fewmul.InferenceSession(conv_model[0])
    session.explain()
    return saved(session)


def refused(content, **options):
    with pytest.raises(fewmul.Error) as caught:
        fewmul.InferenceSession(content, **options)
    assert "internal error" not in str(caught.value)
    return str(caught.value)


def test_every_truncation_and_every_flipped_byte_is_noticed(content):
    for at in range(len(content)):
        assert at == 0 or "truncated" in refused(content[:at])
        flipped = content[:at] + bytes([content[at] ^ 1 << at % 8]) + content[at + 1 :]
        assert "damaged" in refused(flipped) or (8 <= at < 12 and "newer" in refused(flipped))
    assert "damaged" in refused(content + b"\0")


def test_the_command_names_the_file_and_the_fault(content):
    newer = join(*split(content), version=4)
    for bad, fault in (content[:-9], "truncated"), (newer, "version 4, which is newer"):
        Path("bad.fewmul").write_bytes(bad)
        message = refusal("explain", "bad.fewmul")
        assert message.startswith("'bad.fewmul'") and fault in message


def node(kind, *inputs):
    return {"names": ["x0"], "kind": kind, "inputs": inputs}


def operator(op, *inputs):
    return node({"Operator": op}, *inputs)


def graph(*nodes):
    """The input, these nodes, and the last of them as the output."""
    return {"nodes": [node("Input"), *nodes], "outputs": [{"name": "relu1", "node": len(nodes)}]}


def nested(depth):
    if depth == 0:
        return graph(operator({"Activation": {"Clamp": {"low": "0", "high": "1"}}}, 0))
    return graph(node({"If": [nested(depth - 1), graph()]}, 0, 0), operator({"Outcome": 0}, 1))


IF = node({"If": [graph(), graph()]}, 0, 0)
ABS = {"Activation": "Abs"}


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("surprise", 1, "unknown field `surprise`"),
        ("inputs", [], "declared inputs"),
        ("outputs", [], "declared outputs"),
        ("tensors", [{"dtype": "float32", "shape": [2**32, 0, 2]}], "over the limit"),
        ("tensors", [{"dtype": "float32", "shape": [2**30]}], "memory limit"),
        ("tensors", [{"dtype": "float32", "shape": [2**15] * 2, "signs": 0}], "memory limit"),
        ("tensors", [{"dtype": "float32", "shape": [2, 8], "signs": 2}], "cannot have signs"),
        ("tensors", [{"dtype": "float32", "shape": [2, 0], "signs": 0}], "cannot have signs"),
        ("tensors", [{"dtype": "int32", "shape": [2, 8], "signs": 0}], "cannot have signs"),
        ("graph", graph(node({"Constant": 9})), "no tensor 9"),
        ("graph", graph(operator("Teleport", 0)), "unknown variant `Teleport`"),
        ("graph", graph(operator(ABS, 1)), "used before it is made"),
        ("graph", graph(operator(ABS)), "at least 1 input"),
        ("graph", graph(operator({"Split": {"axis": 0, "index": 0, "parts": 0}}, 0)), "no part"),
        ("graph", graph(operator({"Outcome": 0}, 0)), "no branch before it"),
        ("graph", graph(IF, operator({"Outcome": 1}, 1)), "no branch before it"),
        ("graph", graph(IF, operator(ABS, 1)), "an operand is a branch"),
        ("graph", graph(IF), "no node produces it"),
        ("graph", graph(IF | {"inputs": [0]}, operator({"Outcome": 0}, 1)), "its branches"),
        ("graph", nested(17), "nesting of branches and loops is over the limit of 16"),
        ("graph", nested(60), "recursion limit"),
    ],
)
def test_nonsense_with_right_checksums_is_named(content, field, value, message):
    header, tensors = split(content)
    assert message in refused(join(header | {field: value}, tensors), memory_limit="16M")


def test_the_deepest_nesting_loads(content):
    header, tensors = split(content)
    fewmul.InferenceSession(join(header | {"graph": nested(16)}, tensors))


def test_a_huge_header_is_not_parsed():
    assert "memory limit" in refused(join(b"[" + b'"",' * 2**20, []), memory_limit="16M")


def places(value):
    """Each list or dict inside `value`, with each of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def cone(header, tensors, output):
    """The file with one output, and only what that needs. One fault then hides no other."""
    nodes, kept = header["graph"]["nodes"], {header["graph"]["outputs"][output]["node"]}
    for at in reversed(range(len(nodes))):
        kept.update(nodes[at]["inputs"] if at in kept else [at] * (nodes[at]["kind"] == "Input"))
    numbers, used = {old: new for new, old in enumerate(sorted(kept))}, []
    nodes = copy.deepcopy([nodes[old] for old in numbers])
    for own in nodes:
        own["inputs"] = [numbers[old] for old in own["inputs"]]
    for holder, key in places(nodes):
        if key == "Constant":
            used.append(holder[key])
            holder[key] = len(used) - 1
    last = header["graph"]["outputs"][output]
    parts = {
        "graph": {"nodes": nodes, "outputs": [last | {"node": numbers[last["node"]]}]},
        "outputs": [header["outputs"][output]],
        "tensors": [header["tensors"][number] for number in used],
        "choices": None,
    }
    return header | parts, [tensors[number] for number in used]


def mutate(part, others, rng):
    """Changes one value to an extreme, or to what a field of the same name holds elsewhere."""
    holder, key = rng.choice(list(places(part)))
    match old := holder[key]:
        case _ if isinstance(key, str) and rng.random() < 0.4:
            holder[key] = copy.deepcopy(rng.choice(others[key]))
        case bool():
            holder[key] = not old
        case int():
            holder[key] = rng.choice([*INTEGERS, 2**64 - 1, *[old - 1, old + 1] * 4])
        case str():
            holder[key] = rng.choice(FLOATS)
        case list():
            holder[key] = rng.choice([old[1:], old + old[-1:], old[::-1], [rng.choice(INTEGERS)]])
        case _:
            holder[key] = copy.deepcopy(rng.choice(others[key] or [None]))


def try_mutants(first, last):
    (whole, values), arrays = split(KEPT[0].read_bytes()), kept_arrays(KEPT[0])
    feeds, others = (
        {port["name"]: arrays[port["name"]] for port in whole["inputs"]},
        defaultdict(list),
    )
    for holder, key in places(whole):
        others[key] += [holder[key]] * isinstance(key, str)
    # With this machine's hardware in it, the choices are looked at.
    session = fewmul.InferenceSession(KEPT[0], threads=2)
    session.run(None, feeds)
    own = saved(session)
    for seed in range(first, last):
        # After a crash or a hang, the last line names the culprit.
        print(seed, end=" ")
        rng = random.Random(seed)
        if seed % 50 == 0:
            header, tensors = split(own)
            parts = [header["choices"]["plans"][:2]]
        else:
            header, tensors = cone(whole, values, rng.randrange(len(whole["outputs"])))
            parts = [node for node in header["graph"]["nodes"] if node["inputs"]]
        for _ in range(rng.choice([1, 1, 2])):
            mutate(rng.choice(parts or [header["graph"]]), others, rng)
        try:
            options = {"device": "reference" if seed % 5 == 1 else "cpu", "memory_limit": "16M"}
            session = fewmul.InferenceSession(join(header, tensors), threads=2, **options)
            session.run(None, feeds)
            session.explain()
            print("ran")
        except fewmul.Error as error:
            print(error if "internal error" in str(error) else "refused")


def test_mutants_are_run_or_refused():
    with started(try_mutants, 0, MUTATIONS) as process:
        lines = finish(process, seconds=120 + MUTATIONS / 20).splitlines()
    assert not [line for line in lines if "internal error" in line or "panicked" in line]
    for outcome in "ran", "refused":
        assert sum(line.endswith(outcome) for line in lines) > MUTATIONS / 20
