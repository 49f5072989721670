"""ONNX Runtime's option types, so that code written for it runs unchanged."""

import enum
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from os import PathLike
from typing import Any

from fewmul import _native
from fewmul._errors import Fail, InvalidValue
from fewmul._native import device_problem

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]

CPU_PROVIDER = "CPUExecutionProvider"
_GPU_PROVIDERS = {"CUDAExecutionProvider": "cuda", "ROCMExecutionProvider": "rocm"}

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


class ExecutionOrder(enum.IntEnum):
    """Accepted and ignored. The search orders the steps."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass
class SessionOptions:
    """The options of a session. Any other attribute of ONNX Runtime's may be set too.

    Those that only tune ONNX Runtime have no effect. One that asks for a file that fewmul does not
    write, or for other arithmetic, gives a warning when the session is made.
    """

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    optimized_model_filepath: str | PathLike[str] = ""
    """Where a new session writes its rewritten graph, as ONNX."""
    enable_profiling: bool = False
    """Whether the session records a trace, which `InferenceSession.end_profiling` writes."""
    profile_file_prefix: str = "onnxruntime_profile_"
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True

    def add_free_dimension_override_by_name(self, dim_name: str, dim_value: int) -> None:
        """Fixes the size of the free axes that have this name."""
        self._fix_size("_sizes_by_name", dim_name, dim_value)

    def add_free_dimension_override_by_denotation(
        self, dim_denotation: str, dim_value: int
    ) -> None:
        """Fixes the size of the inputs' axes that have this denotation, such as "DATA_BATCH"."""
        self._fix_size("_sizes_by_denotation", dim_denotation, dim_value)

    def _fix_size(self, attribute: str, name: str, size: int) -> None:
        if not (isinstance(name, str) and isinstance(size, Integral) and 0 <= size < 2**32):
            raise InvalidValue(f"an axis needs a name and a size, not {name!r} and {size!r}")
        setattr(self, attribute, getattr(self, attribute, {}) | {name: int(size)})

    def register_custom_ops_library(self, library_name: str) -> None:
        """Loads nothing. A model that needs the library's operators is refused, by their names."""

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Keeps an entry. Most tune parts of ONNX Runtime that fewmul does not have."""
        # A new dict each time, so that a shallow copy of the options has entries of its own.
        self._entries: dict[str, str] = getattr(self, "_entries", {}) | {key: value}

    def get_session_config_entry(self, key: str) -> str:
        """The value that `add_session_config_entry` was given."""
        return _config_entry(self, key)


def _config_entry(options: object, key: str) -> str:
    entries: dict[str, str] = getattr(options, "_entries", {})
    if key not in entries:
        raise Fail(f"the options have no config entry '{key}'")
    return entries[key]


class RunOptions(_native.RunOptions):
    """Setting `terminate`, from any thread, ends the runs that use these options with an error.

    It stays set until it is cleared. Any other attribute may be set, and has no effect.
    """

    log_severity_level = -1
    log_verbosity_level = 0
    logid = ""
    only_execute_path_to_fetches = False

    def add_run_config_entry(self, key: str, value: str) -> None:
        """Keeps an entry. They all tune parts of ONNX Runtime that fewmul does not have."""
        self._entries: dict[str, str] = getattr(self, "_entries", {}) | {key: value}

    def get_run_config_entry(self, key: str) -> str:
        """The value that `add_run_config_entry` was given."""
        return _config_entry(self, key)

    def __reduce__(self) -> tuple[Any, ...]:
        # The flag is not in `__dict__`, and so is restored as a slot is.
        return type(self), (), (vars(self), {"terminate": self.terminate})


def get_available_providers() -> list[str]:
    """The providers that this machine can run, the preferred one first."""
    gpus = [name for name, device in _GPU_PROVIDERS.items() if device_problem(device) is None]
    return [*gpus, CPU_PROVIDER]


def get_all_providers() -> list[str]:
    """The providers that fewmul has, whether or not this machine can run them."""
    return [*_GPU_PROVIDERS, CPU_PROVIDER]


def get_device() -> str:
    """Either "GPU", if this machine has one that models can run on, or "CPU"."""
    return "CPU" if get_available_providers() == [CPU_PROVIDER] else "GPU"


def set_default_logger_severity(severity: int) -> None:
    """Does nothing: fewmul keeps no log."""


def set_default_logger_verbosity(verbosity: int) -> None:
    """Does nothing: fewmul keeps no log."""


def disable_telemetry_events() -> None:
    """Does nothing: fewmul has no telemetry."""


def enable_telemetry_events() -> None:
    """Does nothing: fewmul has no telemetry."""


def preload_dlls(*arguments: Any, **keywords: Any) -> None:
    """Does nothing: fewmul finds a GPU's libraries when a session needs them."""


_seed: int | None = None


def set_seed(seed: int) -> None:
    """Makes later sessions' random operators repeatable, where the model gives them no seed."""
    global _seed
    if not isinstance(seed, Integral):
        raise InvalidValue(f"the seed must be a whole number, not {seed!r}")
    _seed = int(seed) % 2**64


def current_seed() -> int | None:
    """What `set_seed` was given last."""
    return _seed


def provider_of(device: str) -> str:
    """ONNX Runtime's name for a device. All that run on the host count as the CPU's."""
    kind = device.partition(":")[0]
    return next((name for name, own in _GPU_PROVIDERS.items() if own == kind), CPU_PROVIDER)


def _with_options(
    providers: Sequence[Provider] | None, provider_options: Sequence[Mapping[str, Any]] | None
) -> list[tuple[str, dict[str, Any]]]:
    """The name and the options of each provider."""
    problem = f"providers must be a list of names or of (name, options) pairs, not {providers!r}"
    # ONNX Runtime gets by with one name or a set, so programs pass them.
    if isinstance(providers, str):
        providers = [providers]
    elif isinstance(providers, set):
        providers = sorted(providers, key=lambda name: name == CPU_PROVIDER)
    if providers is not None and not isinstance(providers, list | tuple):
        raise InvalidValue(problem)
    apart = provider_options or []
    if not isinstance(apart, list | tuple) or any(apart[len(providers or []) :]):
        raise InvalidValue(
            f"provider_options must be a list with a dict for each provider, not {apart!r}"
        )
    found = []
    for at, item in enumerate(providers or []):
        name, *given = item if isinstance(item, tuple) and item else [item]
        if not isinstance(name, str):
            raise InvalidValue(problem)
        options: dict[str, Any] = {}
        for own in [*apart[at : at + 1], *given]:
            if not isinstance(own, Mapping | None):
                raise InvalidValue(f"the options of provider '{name}' must be a dict, not {own!r}")
            options.update(own or {})
        found.append((name, options))
    return found


def preferences(
    providers: Sequence[Provider] | None, provider_options: Sequence[Mapping[str, Any]] | None
) -> list[tuple[str, str]]:
    """The name and the `device_id` of each provider."""
    found = _with_options(providers, provider_options)
    return [(name, str(options.get("device_id", 0))) for name, options in found]


def allows_tf32(
    providers: Sequence[Provider] | None, provider_options: Sequence[Mapping[str, Any]] | None
) -> bool:
    """Whether the CUDA provider is given `use_tf32`. Unlike in ONNX Runtime, no is the default."""
    found = _with_options(providers, provider_options)
    cuda = next((options for name, options in found if _GPU_PROVIDERS.get(name) == "cuda"), {})
    return str(cuda.get("use_tf32")) in ("1", "True", "true")


def choose_device(preferred: Sequence[tuple[str, str]]) -> str:
    """The first available provider's device, or else the CPU. Warns of those it passes over."""
    for name, number in preferred:
        if name == CPU_PROVIDER:
            break
        kind = _GPU_PROVIDERS.get(name)
        reason = device_problem(kind) if kind else "fewmul has no such provider"
        if reason is None:
            return f"{kind}:{number}"
        # The stack level points at the code that makes the session.
        warnings.warn(f"provider '{name}' is not available: {reason}", stacklevel=4)
    return "cpu"
