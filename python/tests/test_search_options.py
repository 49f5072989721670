"""Tuning, the kinds of fusion and the memory limit. Nothing here depends on a timing."""

import json
import os
import pty
import re
import signal
import subprocess
import threading

import pytest

import fewmul
from builder import Net
from command import PROGRAM, call, refusal
from compiled_file import reloaded
from isolation import isolated
from oracle import assert_matches, assert_same, expected_outputs
from test_compiled import FOLLOWED, choices, explain


def chain(layers, channels, size):
    """Saves convolutions with ReLUs as chain.onnx, and returns the model and its feeds."""
    net = Net()
    y = net.input(1, channels, size, size)
    for _ in range(layers):
        y = net.op("Relu", net.same(y, channels, channels))
    net.save("chain.onnx", y)
    return net.done(y)


def test_each_kind_of_fusion_gives_the_answer():
    model, feeds = chain(2, 8, 12)
    for fusion in "none", "greedy", "search":
        explanation = assert_matches(model, feeds, fusion=fusion).explain()
        assert choices(explanation) == choices(explain("chain.onnx", "--fusion", fusion))
        assert (len(explanation["steps"]) == 4) == (fusion == "none")
    assert "search" in refusal("explain", "chain.onnx", "--fusion", "best", status=2)


@pytest.mark.parametrize("keywords", [{"fusion": "best"}, {"fusion": 1}, {"tune": "yes"}])
def test_wrong_keywords_are_named(conv_model, keywords):
    with pytest.raises(fewmul.Error, match=next(iter(keywords))):
        fewmul.InferenceSession(conv_model[0], **keywords)


def test_a_tuned_file_is_followed_and_not_timed_again():
    model, feeds = chain(2, 32, 24)
    call("compile", "chain.onnx", "-o", "plain.fewmul")
    done = call("compile", "plain.fewmul", "-o", "tuned.fewmul", "--tune")
    counts = re.findall(r"^tuning: (\d+) of (\d+) candidates$", done.stderr, re.MULTILINE)
    assert 2 <= len(counts) <= 5 and counts[0][0] == "0" and counts[-1][0] == counts[-1][1]
    assert len(set(counts)) == len(counts)
    assert done.stdout == "" and not explain("plain.fewmul")["tuned"]

    done = call("explain", "tuned.fewmul", "--json", "--tune")
    session = fewmul.InferenceSession("tuned.fewmul")
    for explanation in json.loads(done.stdout), session.explain():
        assert explanation["tuned"] and explanation["saved_choices"] == FOLLOWED
    assert done.stderr == ""
    assert_same(session.run(None, feeds), expected_outputs(model, feeds))


def memory_of(explanation):
    return explanation["weight_bytes"] + explanation["arena_bytes"]


def winograd_weights(explanation):
    return sum(s["weight_bytes"] for s in explanation["steps"] if "winograd" in s["algorithm"])


def test_a_tight_limit_trades_winograd_weights():
    model, feeds = chain(4, 64, 48)
    free, lean = explain("chain.onnx"), explain("chain.onnx", "--algorithm", "direct")
    # The limit also covers the model's own weights, the input and the output.
    others = model.ByteSize() + 2 * feeds["x0"].nbytes
    limit = others + (memory_of(free) + memory_of(lean)) // 2 - feeds["x0"].nbytes // 2
    tight = explain("chain.onnx", "--memory-limit", limit)
    assert 0 < winograd_weights(tight) < winograd_weights(free)
    assert memory_of(tight) + model.ByteSize() <= limit
    assert choices(assert_matches(model, feeds, memory_limit=limit).explain()) == choices(tight)

    again = reloaded(fewmul.InferenceSession("chain.onnx"), memory_limit=limit).explain()
    assert choices(again) == choices(tight)
    assert "over the memory limit" in again["saved_choices"]["reason"]

    session = assert_matches(model, feeds, memory_limit=limit, tune=True)
    assert memory_of(session.explain()) + model.ByteSize() <= limit
    assert choices(reloaded(session, memory_limit=limit).explain()) == choices(session.explain())
    assert "memory limit" in refusal(
        "explain", "chain.onnx", "--tune", "--memory-limit", others // 2
    )


def test_ctrl_c_while_the_bar_shows_leaves_no_file():
    chain(8, 32, 256)
    screen, terminal = pty.openpty()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    arguments = [PROGRAM, "compile", "chain.onnx", "-o", "m.fewmul", "--tune"]
    with subprocess.Popen(
        arguments, stderr=terminal, env=os.environ | {"TERM": "xterm"}
    ) as process:
        signal.signal(signal.SIGINT, previous)
        os.close(terminal)
        shown = b""
        while b"tuning" not in shown:
            shown += os.read(screen, 1024)
        process.send_signal(signal.SIGINT)
    os.close(screen)
    assert process.returncode == -signal.SIGINT and os.listdir() == ["chain.onnx"]
    assert re.search(rb"\d+/\d+ .* left", shown)


def interrupt_tuning():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    net = Net()
    y = net.input(1, 32, 8, 8, dims=[1, 32, "h", "w"])
    for _ in range(200):
        y = net.same(y, 32, 32)
    session = fewmul.InferenceSession(net.save("model.onnx", y), tune=True)
    threading.Timer(1, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        session.explain({"x0": (1, 32, 1000, 1000)})
    print(session.explain()["steps"])


def test_ctrl_c_stops_tuning_in_python():
    assert isolated(interrupt_tuning) == "[]\n"
