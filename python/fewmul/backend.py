"""The `onnx.backend` interface, through which ONNX's own tests run.

    outputs = fewmul.backend.run_model(onnx.load("model.onnx"), [array])

A `device` is "CPU" or one of fewmul's own, such as "reference". The keywords `threads`,
`precision`, `algorithm`, `fusion`, `memory_limit`, `tune` and `arch` go to `InferenceSession`.
Any other gives a warning, but for the tolerances that ONNX's test runner passes along. Only
`run_node` imports the onnx package.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from fewmul._native import Error, device_problem, newest_opset
from fewmul._session import InferenceSession

if TYPE_CHECKING:
    from onnx import ModelProto, NodeProto

    Model = ModelProto | bytes | str | PathLike[str]

Inputs = Mapping[str, ArrayLike] | Sequence[ArrayLike] | NDArray[Any]

__all__ = [
    "BackendRep",
    "Outputs",
    "is_compatible",
    "prepare",
    "run",
    "run_model",
    "run_node",
    "supports_device",
]

_SESSION_KEYWORDS = "threads", "precision", "algorithm", "fusion", "memory_limit", "tune", "arch"
_TOLERANCES = "rtol", "atol"


class Outputs(tuple[NDArray[Any], ...]):
    """A model's outputs, by position or by name."""

    names: list[str]

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return dict(zip(self.names, self, strict=True))[key]
        return super().__getitem__(key)


class BackendRep:
    """A model that is ready to run."""

    def __init__(self, session: InferenceSession) -> None:
        self.session = session

    def run(self, inputs: Inputs, **_: Any) -> Outputs:
        """Takes a dict of arrays, a list in the order of the model's inputs, or a lone array."""
        _warn_of_unused(_)
        names = [port.name for port in self.session.get_inputs()]
        outputs = Outputs(self.session.run(None, _by_name(inputs, names)))
        outputs.names = [port.name for port in self.session.get_outputs()]
        return outputs


def supports_device(device: str) -> bool:
    """Whether `prepare` accepts this device."""
    try:
        return device_problem(_device_name(device)) is None
    except Error:
        return False


def is_compatible(model: Model, device: str = "CPU", **keywords: Any) -> bool:
    """Whether the model loads. `prepare` says why one does not."""
    try:
        prepare(model, device, **keywords)
    except Error:
        return False
    return True


def prepare(model: Model, device: str = "CPU", **keywords: Any) -> BackendRep:
    """Loads a `ModelProto`, its bytes, or a file."""
    source: Any = model.SerializeToString() if hasattr(model, "SerializeToString") else model
    options = {key: keywords[key] for key in _SESSION_KEYWORDS if key in keywords}
    _warn_of_unused(key for key in keywords if key not in options)
    return BackendRep(InferenceSession(source, device=_device_name(device), **options))


def run_model(model: Model, inputs: Inputs, device: str = "CPU", **keywords: Any) -> Outputs:
    """Loads a model and runs it once."""
    return prepare(model, device, **keywords).run(inputs)


# ONNX Runtime's name for it.
run = run_model


def run_node(
    node: NodeProto,
    inputs: Inputs,
    device: str = "CPU",
    outputs_info: Sequence[tuple[DTypeLike, Sequence[int]]] | None = None,
    **keywords: Any,
) -> Outputs:
    """Runs one node, in the opset `opset_version` or else the newest.

    `outputs_info` holds each output's type and shape. It is needed where ONNX cannot infer a type.
    """
    import onnx
    from onnx import helper

    def declare(name: str, dtype: DTypeLike, shape: Sequence[int]) -> onnx.ValueInfoProto:
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype).newbyteorder("="))
        return helper.make_tensor_value_info(name, kind, shape)

    opset = keywords.pop("opset_version", min(newest_opset(), onnx.defs.onnx_opset_version()))
    try:
        given = _by_name(inputs, [name for name in node.input if name])
        feed = {name: np.asarray(value) for name, value in given.items()}
        names = [name for name in node.output if name]
        outputs = [helper.make_empty_tensor_value_info(name) for name in names]
        if outputs_info is not None:
            outputs = [declare(name, *info) for name, info in zip(names, outputs_info, strict=True)]
        declared = [declare(name, array.dtype, array.shape) for name, array in feed.items()]
        graph = helper.make_graph([node], "node", declared, outputs)
        opsets = [helper.make_opsetid(*pair) for pair in {node.domain: 1, "": opset}.items()]
        model = onnx.shape_inference.infer_shapes(helper.make_model(graph, opset_imports=opsets))
    except (AttributeError, TypeError, ValueError, onnx.shape_inference.InferenceError) as cause:
        raise Error(f"cannot make a model of the node: {cause}") from cause
    for output in model.graph.output:
        # Loading then names an unknown operator, rather than its output's missing type.
        output.type.tensor_type.elem_type = (
            output.type.tensor_type.elem_type or onnx.TensorProto.FLOAT
        )
    return run_model(model, feed, device, **keywords)


def _warn_of_unused(keywords: Iterable[str]) -> None:
    for key in keywords:
        if key not in _TOLERANCES:
            warnings.warn(f"the keyword '{key}' has no effect in fewmul.backend", stacklevel=3)


def _device_name(device: str) -> str:
    name = str(device).lower()
    return "cpu" if name == "cpu:0" else name


def _by_name(inputs: Inputs, names: list[str]) -> Mapping[str, ArrayLike]:
    if isinstance(inputs, Mapping):
        return inputs
    arrays: list[Any] = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    if len(arrays) != len(names):
        raise Error(f"the inputs are {names}, but {len(arrays)} arrays were given")
    return dict(zip(names, arrays, strict=True))
