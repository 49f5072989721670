"""Post-training quantisation to 8 bits."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Real
from os import PathLike
from typing import Any

from numpy.typing import ArrayLike

from fewmul import _native
from fewmul._native import Error
from fewmul._session import InferenceSession


@dataclass(frozen=True)
class Quantized:
    """A quantised model."""

    onnx: bytes = field(repr=False)
    """The content of an ONNX file, with QuantizeLinear and DequantizeLinear around each layer."""
    report: dict[str, Any]
    """The error of each layer and each output, as `fewmul quantize --json` prints it."""


def quantize(
    model: str | PathLike[str] | bytes | bytearray | memoryview,
    calibration: Iterable[Mapping[str, ArrayLike]],
    *,
    activations: str = "uint8",
    keep_float: str | Iterable[str] = (),
    max_error: float | None = None,
    threads: int | None = None,
    memory_limit: int | str | None = None,
) -> Quantized:
    """Quantises a model to 8 bits, as `fewmul quantize` does.

    Args:
        model: An ONNX file, a compiled file, or the content of either.
        calibration: Typical inputs, each as for `InferenceSession.run`. It is read once, so a
            generator will do. Arrays may hold many samples along their first axis.
        activations: "uint8", which ONNX Runtime is fastest with, or "int8". Weights are int8.
        keep_float: The name of a node, or several, whose layers stay in float.
        max_error: Leaves the fewest further layers in float that keep the error of each output's
            worst part within this. 0.02 is 2%.
        threads: As for `InferenceSession`.
        memory_limit: Likewise.
    """
    if not isinstance(activations, str) or activations not in ("int8", "uint8"):
        raise Error(f"activations must be 'int8' or 'uint8', not {activations!r}")
    if isinstance(calibration, Mapping | str | bytes) or not isinstance(calibration, Iterable):
        kind = type(calibration).__name__
        raise Error(f"calibration must be an iterable of dicts of arrays, not {kind}")
    is_one = isinstance(keep_float, str) or not isinstance(keep_float, Iterable)
    names: list[Any] = [keep_float] if is_one else list(keep_float)
    if not all(isinstance(name, str) for name in names):
        raise Error(f"keep_float must be names of nodes, not {keep_float!r}")
    if isinstance(max_error, bool) or not isinstance(max_error, Real | None):
        raise Error(f"max_error must be a number, not {max_error!r}")
    session = InferenceSession(model, threads=threads, memory_limit=memory_limit)
    is_signed = activations == "int8"
    onnx, report = _native.quantize(
        session._fewmul.native, calibration, is_signed, names, max_error
    )
    return Quantized(onnx, json.loads(report))
