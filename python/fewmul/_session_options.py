"""Reads a `SessionOptions`, fewmul's or ONNX Runtime's, so that no request is dropped in silence.

ONNX Runtime's cannot list its config entries, so both are asked for the known ones by name.
"""

import os
import warnings

from fewmul._errors import InvalidType, InvalidValue
from fewmul._options import SessionOptions

_ONE_FILE = "the optimised model holds all its weights"
_NO_CONTEXT = "`InferenceSession.save` writes a compiled file"
_NO_LOG = "fewmul writes no such file; `InferenceSession.explain` describes the plan"

# The entries that ask for a file or for other arithmetic, and what fewmul does instead.
_UNMET_ENTRIES = {
    "ep.context_enable": _NO_CONTEXT,
    "session.collect_node_memory_stats_to_file": _NO_LOG,
    "session.compile_only": _NO_CONTEXT,
    "session.debug_layout_transformation": _NO_LOG,
    "session.optimized_model_external_initializers_file_name": _ONE_FILE,
    "session.save_external_prepacked_constant_initializers": _ONE_FILE,
    "session.set_denormal_as_zero": "fewmul flushes subnormals only where no result shows it",
    "mlas.enable_gemm_fastmath_arm64_bfloat16": "`precision=` chooses the number format",
    "optimization.enable_gelu_approximation": "Gelu is computed as the model has it",
}
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"


def check_requests(options: SessionOptions | None) -> None:
    """Warns of each request that the session does not meet. One for other weights is an error."""
    if _entry(options, _WEIGHTS_FOLDER):
        problem = f"'{_WEIGHTS_FOLDER}' is not supported; keep the weights beside the model"
        raise InvalidValue(problem)
    unmet = {
        key: why for key, why in _UNMET_ENTRIES.items() if _entry(options, key) not in ("", "0")
    }
    for name, why in unmet.items():
        # The stack level points at the code that makes the session.
        warnings.warn(f"the option '{name}' has no effect: {why}", stacklevel=3)


def profile_prefix(options: SessionOptions | None) -> str | None:
    """How the name of the trace's file begins, if a trace is asked for."""
    is_asked = _entry(options, "session.enable_profiling") not in ("", "0")
    if not (is_asked or getattr(options, "enable_profiling", False)):
        return None
    return str(getattr(options, "profile_file_prefix", SessionOptions.profile_file_prefix))


def fixed_sizes(options: SessionOptions | None) -> dict[str, list[tuple[str, int]]]:
    """The sizes that free axes are given, as keywords of the native session."""
    return {
        name: list(getattr(options, f"_{name}", {}).items())
        for name in ("sizes_by_name", "sizes_by_denotation")
    }


def optimized_model_path(options: SessionOptions | None) -> str | None:
    """Where the rewritten graph is to be written, if anywhere."""
    path = getattr(options, "optimized_model_filepath", None)
    if not isinstance(path, str | os.PathLike | None):
        raise InvalidType(f"optimized_model_filepath must be a path, not {path!r}")
    name = os.fsdecode(path or _entry(options, "session.optimized_model_filepath"))
    implied = "ORT" if name.lower().endswith(".ort") else "ONNX"
    if name and (_entry(options, "session.save_model_format") or implied) != "ONNX":
        problem = f"optimized_model_filepath: '{name}' can be written only in the ONNX format"
        raise InvalidValue(problem)
    return name or None


def _entry(options: SessionOptions | None, key: str) -> str:
    """A config entry's value, which is empty if it is not set."""
    if options is None or not hasattr(options, "get_session_config_entry"):
        return ""
    try:
        return str(options.get_session_config_entry(key))
    # RuntimeError is ONNX Runtime's error for a missing key.
    except RuntimeError:
        return ""
