"""ONNX Runtime's option types, so that code written for it runs unchanged."""

import enum
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fewmul._native import Error

CPU_PROVIDER = "CPUExecutionProvider"

Provider = str | tuple[str, Mapping[str, Any]]


class GraphOptimizationLevel(enum.IntEnum):
    """Accepted and ignored. To run the graph as the file has it, use `device="reference"`."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    """Accepted and ignored. Steps run in order, and all the threads share each."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass
class SessionOptions:
    """Only `intra_op_num_threads` has an effect. Any other attribute may be set."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Does nothing: the entries tune parts of ONNX Runtime that fewmul does not have."""


class RunOptions:
    """Accepted and ignored. Any attribute may be set."""


def get_available_providers() -> list[str]:
    """The providers that this machine can run, the preferred one first."""
    return [CPU_PROVIDER]


def choose_provider(providers: Sequence[Provider] | None) -> str:
    """The first available provider, or else the CPU's. Warns of those that it passes over."""
    problem = f"providers must be a list of names or of (name, options) pairs, not {providers!r}"
    if providers is not None and not isinstance(providers, list | tuple):
        raise Error(problem)
    names = [item[0] if isinstance(item, tuple) and item else item for item in providers or []]
    if not all(isinstance(name, str) for name in names):
        raise Error(problem)

    available = get_available_providers()
    for name in names:
        if name in available:
            return str(name)
        # The level points at the code that makes the session.
        warnings.warn(f"provider '{name}' is not available; fewmul has {available}", stacklevel=3)
    return CPU_PROVIDER
