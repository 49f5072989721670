"""Narrow networks with the structure of the benchmark's, under every algorithm."""

import pytest

from builder import Net, relative_error
from oracle import assert_matches
from small_networks import NETWORKS, mobilenet


@pytest.mark.parametrize(
    "algorithm", ["auto", "direct", "winograd-f2", "winograd-f4", "winograd-f6"]
)
@pytest.mark.parametrize("build", NETWORKS)
def test_matches_onnx_runtime(build, algorithm):
    net = Net(build.__name__)
    model, feeds = net.done(build(net, net.input(2, 3, 40, 48)))
    session = assert_matches(model, feeds, tolerance=1e-4, algorithm=algorithm, threads=2)

    other = {"x0": net.normal(2, 3, 40, 48)}
    assert relative_error(session.run(None, other)[0], session.run(None, feeds)[0]) > 0.01
    steps = session.explain()["steps"]
    assert {step["device"] for step in steps} == {"cpu"}
    kernels = {kernel for step in steps for kernel in step["algorithm"].split("+")}
    if algorithm == "direct":
        assert not any(kernel.startswith("winograd") for kernel in kernels)
    elif algorithm != "auto" and build is not mobilenet:
        # A layer has another kernel only if that tile does not exist for it.
        others = [step for step in steps if step["algorithm"] != f"{algorithm}+pool"]
        declined = {other["algorithm"] for step in others for other in step["declined"]}
        assert algorithm in kernels - declined
