"""Runs convolutional networks with fewer multiplications.

The interface follows ONNX Runtime's:

    session = fewmul.InferenceSession("model.onnx")
    outputs = session.run(None, {"image": array})
"""

from importlib import import_module
from types import ModuleType

from fewmul import backend
from fewmul._alias import install_as_onnxruntime
from fewmul._binding import IOBinding
from fewmul._declarations import ModelMetadata, NodeArg
from fewmul._native import VERSION, Error
from fewmul._options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    disable_telemetry_events,
    enable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_device,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_seed,
)
from fewmul._plugin import execution_provider_library
from fewmul._quantize import Quantized, quantize
from fewmul._session import InferenceSession
from fewmul._training import PassReport, conv_backward_filter
from fewmul._values import OrtValue

__version__ = VERSION


def __getattr__(name: str) -> ModuleType:
    """Imports `fewmul.torch` on first use, since nothing else needs PyTorch."""
    if name == "torch":
        try:
            return import_module("fewmul.torch")
        except ModuleNotFoundError as cause:
            raise AttributeError(f"fewmul.torch needs PyTorch: {cause}") from cause
    raise AttributeError(f"module 'fewmul' has no attribute '{name}'")


__all__ = [
    "Error",
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "PassReport",
    "Quantized",
    "RunOptions",
    "SessionOptions",
    "backend",
    "conv_backward_filter",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "execution_provider_library",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "install_as_onnxruntime",
    "preload_dlls",
    "quantize",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]
