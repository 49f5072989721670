"""Finds the plugin for ONNX Runtime, which the wheel carries beside the native module."""

import sys
from pathlib import Path

from fewmul._native import Error

_NAMES = {"win32": "fewmul_ort.dll", "darwin": "libfewmul_ort.dylib"}


def execution_provider_library() -> str:
    """The path to give ONNX Runtime's `register_execution_provider_library`.

    The provider's name is `FewmulExecutionProvider`. The library needs neither Python nor this
    package, so a program in any language can load it, or a copy of it.

    Raises:
        Error: The package was built by maturin alone, which leaves the library out.
    """
    path = Path(__file__).absolute().with_name(_NAMES.get(sys.platform, "libfewmul_ort.so"))
    if not path.exists():
        raise Error(f"'{path}' is missing; build fewmul with pip or with `python -m build`")
    return str(path)
