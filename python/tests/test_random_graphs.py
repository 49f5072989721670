"""Optimising never changes the answer. `FEWMUL_TEST_GRAPHS=20000` searches further."""

import os

import pytest

import fewmul
from builder import relative_error
from random_graphs import random_graph

GRAPHS = int(os.environ.get("FEWMUL_TEST_GRAPHS", 800))


@pytest.mark.parametrize("seed", range(GRAPHS))
def test_the_plan_agrees_with_the_reference(seed):
    model, feeds = random_graph(seed)
    source = model.SerializeToString()
    expected = fewmul.InferenceSession(source, device="reference").run(None, feeds)
    for algorithm in "auto", ("direct", "winograd")[seed % 2]:
        session = fewmul.InferenceSession(source, algorithm=algorithm, threads=1 + seed % 3)
        # The second run starts with what the first left in the plan's memory.
        for outputs in session.run(None, feeds), session.run(None, feeds):
            for port, actual, wanted in zip(model.graph.output, outputs, expected, strict=True):
                assert relative_error(actual, wanted) <= 1e-4, f"{port.name} with {algorithm}"
