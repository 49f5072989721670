"""Runs convolutional networks with fewer multiplications.

The interface follows ONNX Runtime's:

    session = fewmul.InferenceSession("model.onnx")
    outputs = session.run(None, {"image": array})
"""

from fewmul import backend
from fewmul._native import VERSION, Error
from fewmul._options import (
    ExecutionMode,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    get_available_providers,
)
from fewmul._session import InferenceSession, ModelMetadata, NodeArg

__version__ = VERSION

__all__ = [
    "Error",
    "ExecutionMode",
    "GraphOptimizationLevel",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "RunOptions",
    "SessionOptions",
    "backend",
    "get_available_providers",
]
