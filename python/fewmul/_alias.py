"""Stands in for the `onnxruntime` package, so that other packages use fewmul unedited."""

import importlib
import sys
import warnings
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import numpy as np

from fewmul import _allocators, _errors, _options, backend
from fewmul._binding import IOBinding
from fewmul._declarations import ModelMetadata, NodeArg
from fewmul._errors import InvalidValue
from fewmul._native import VERSION
from fewmul._session import InferenceSession
from fewmul._types import CODES, onnx_name
from fewmul._values import OrtValue

_NAME = "onnxruntime"

# The release whose interface this follows. Packages compare it with the least that they need.
_VERSION = "1.23.0"


def install_as_onnxruntime() -> None:
    """Makes each later `import onnxruntime` in this process give fewmul's classes and functions.

    Call it before importing the packages that are to switch. ONNX Runtime need not be installed. If
    it is, its tools in pure Python, such as `onnxruntime.quantization`, can still be imported.
    """
    present = sys.modules.get(_NAME)
    if getattr(present, "InferenceSession", None) is InferenceSession:
        return
    if present is not None:
        problem = "onnxruntime is imported already, and the modules that have it will keep it"
        warnings.warn(problem, stacklevel=2)
    for name in [name for name in sys.modules if name.partition(".")[0] == _NAME]:
        del sys.modules[name]

    errors = {name: own for name, own in vars(_errors).items() if isinstance(own, type)}
    real = PathFinder.find_spec(_NAME)
    tools = list(real.submodule_search_locations or []) if real and real.origin else []
    _add_module(_NAME, _interface() | {"__version__": _VERSION, "version": _VERSION}, tools)
    _add_module(f"{_NAME}.capi", {})
    for name in "onnxruntime_pybind11_state", "_pybind_state", "onnxruntime_inference_collection":
        _add_module(f"{_NAME}.capi.{name}", _interface() | errors)
    _add_module(f"{_NAME}.backend", {name: getattr(backend, name) for name in backend.__all__})
    if not tools:
        _add_module(f"{_NAME}.transformers", {})
        _add_module(f"{_NAME}.transformers.io_binding_helper", {"TypeHelper": _TypeHelper})
    # Only now, since `importlib.metadata` would slow every `import fewmul`.
    from fewmul._distribution import Finder

    sys.meta_path.append(Finder(_NAME, _VERSION))


def _interface() -> dict[str, Any]:
    classes = InferenceSession, IOBinding, ModelMetadata, NodeArg, OrtValue
    options = [getattr(own, name) for own in (_options, _allocators) for name in own.__all__]
    return {own.__name__: own for own in [*classes, *options]} | {
        "Session": InferenceSession,
        "SessionIOBinding": IOBinding,
        "get_build_info": lambda: f"fewmul {VERSION}",
        "get_version_string": lambda: _VERSION,
        # A package that sees a GPU's provider moves there, which nobody has asked for.
        "get_available_providers": lambda: [_options.CPU_PROVIDER],
        "get_device": lambda: "CPU",
    }


def _add_module(name: str, members: dict[str, Any], folders: list[str] | None = None) -> None:
    module = ModuleType(name, "fewmul, in ONNX Runtime's place.")
    # `importlib.util.find_spec` fails on a module without a spec.
    module.__spec__ = ModuleSpec(name, None, origin=__file__, is_package=True)
    module.__path__ = module.__spec__.submodule_search_locations = folders or []
    vars(module).update(members, __file__=__file__, __package__=name)
    sys.modules[name] = module
    parent, _, own = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], own, module)


class _TypeHelper:
    """The conversions of `onnxruntime.transformers` that callers of `io_binding` need."""

    @staticmethod
    def _name(ort_type: str) -> str:
        for name in CODES:
            if ort_type == f"tensor({onnx_name(name)})":
                return name
        raise InvalidValue(f"{ort_type!r} is no type of tensor that fewmul has")

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        return np.dtype(_TypeHelper._name(ort_type)).type

    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        return CODES[_TypeHelper._name(ort_type)]

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return getattr(importlib.import_module("torch"), _TypeHelper._name(ort_type))
