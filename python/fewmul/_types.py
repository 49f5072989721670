"""Element types, by NumPy's names and by ONNX's."""

from typing import Any

import numpy as np

from fewmul._errors import InvalidType

# NumPy's name for each of ONNX's codes.
_NAMES = {
    1: "float32",
    2: "uint8",
    3: "int8",
    4: "uint16",
    5: "int16",
    6: "int32",
    7: "int64",
    9: "bool",
    10: "float16",
    11: "float64",
    12: "uint32",
    13: "uint64",
}
# Where ONNX's name is not NumPy's.
_ONNX_NAMES = {"float32": "float", "float64": "double"}

CODES = {name: code for code, name in _NAMES.items()}


def onnx_name(dtype: str) -> str:
    """ONNX's name for the type that NumPy calls `dtype`."""
    return _ONNX_NAMES.get(dtype, dtype)


def numpy_type(element_type: Any) -> np.dtype[Any]:
    """The type that an ONNX code, or anything that NumPy takes for a type, stands for."""
    problem = f"{element_type!r} is no element type that fewmul has"
    try:
        dtype = np.dtype(_NAMES[element_type] if isinstance(element_type, int) else element_type)
    except (KeyError, TypeError):
        raise InvalidType(problem) from None
    if element_type is None or dtype.name not in CODES or not dtype.isnative:
        raise InvalidType(problem)
    return dtype
