"""Runs convolutional networks with fewer multiplications.

The interface follows ONNX Runtime's:

    session = fewmul.InferenceSession("model.onnx")
    outputs = session.run(None, {"image": array})
"""

from importlib import import_module
from types import ModuleType

from fewmul import backend
from fewmul._native import VERSION, Error
from fewmul._options import (
    ExecutionMode,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    get_available_providers,
    get_device,
    set_default_logger_severity,
)
from fewmul._quantize import Quantized, quantize
from fewmul._session import InferenceSession, ModelMetadata, NodeArg
from fewmul._training import PassReport, conv_backward_filter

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
    "GraphOptimizationLevel",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "PassReport",
    "Quantized",
    "RunOptions",
    "SessionOptions",
    "backend",
    "conv_backward_filter",
    "get_available_providers",
    "get_device",
    "quantize",
    "set_default_logger_severity",
]
