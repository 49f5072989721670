"""Makes sessions of the installed ONNX Runtime, with fewmul as its plugin."""

import functools
import re

import pytest

import fewmul
from oracle import onnxruntime

NAME = "FewmulExecutionProvider"
RELEASE = tuple(int(part) for part in onnxruntime.__version__.split(".")[:3])
FATAL, INFO = 4, 1

splits = pytest.mark.skipif(RELEASE < (1, 23, 1), reason="this release cannot split a graph")


@functools.cache
def register():
    onnxruntime.register_execution_provider_library("fewmul", fewmul.execution_provider_library())


def open_session(model, whole=True, intra=2, log=FATAL, profiles=False, entries=(), **options):
    """With `whole`, it fails unless fewmul takes every node. The keywords are the provider's."""
    own = onnxruntime.SessionOptions()
    own.intra_op_num_threads, own.log_severity_level = intra, log
    own.enable_profiling = profiles
    own.add_session_config_entry("session.disable_cpu_ep_fallback", str(int(whole)))
    for key, value in entries:
        own.add_session_config_entry(key, value)
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == NAME]
    own.add_provider_for_devices(devices, {key: str(value) for key, value in options.items()})
    source = model if isinstance(model, str) else model.SerializeToString()
    # Otherwise Python would answer an error by trying again without the plugin.
    return onnxruntime.InferenceSession(source, own, enable_fallback=False)


def plugged(model, **options):
    register()
    return open_session(model, **options)


def split(model, capfd, **options):
    """The session, how many groups fewmul has taken, and its reason for each operator it leaves."""
    capfd.readouterr()
    session = plugged(model, whole=False, log=INFO, **options)
    log = capfd.readouterr().err
    groups = re.findall(r"fewmul takes \d+ of \d+ nodes, in (\d+) group", log)[-1]
    return session, int(groups), dict(re.findall(r"fewmul leaves node .*? \((\w+)\): (.*)", log))


def lacking(net, x):
    """Adds an operator that only ONNX Runtime has, and that keeps the shape."""
    return net.op("Scaler", x, domain="ai.onnx.ml", offset=[0.25], scale=[0.75])


def around_lacking(net, x, channels=32):
    """Two residual layers, with an operator between them that we lack."""
    y = net.op("Relu", net.same(x, channels, channels))
    return net.op("Add", net.same(lacking(net, y), channels, channels), y)
