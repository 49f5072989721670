"""Inputs and comparisons for a model that is known only from its ONNX file."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from cases import photographs
from numpy.typing import NDArray

import fewmul

Array = NDArray[Any]
Feeds = dict[str, Array]

FREE_SIDE = 224


class Unsuitable(Exception):
    """The model gives no comparison, through no fault of fewmul's."""


def relative_error(actual: Array, expected: Array) -> float:
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return float("inf")
    difference = np.linalg.norm(actual.astype(np.float64) - expected)
    return float(difference / max(float(np.linalg.norm(expected.astype(np.float64))), 1e-30))


def worst_error(
    actual: list[Array],
    expected: list[Array],
    *,
    error: Callable[[Array, Array], float] = relative_error,
) -> float:
    return float(np.max([error(*pair) for pair in zip(actual, expected, strict=True)]))


def sample(port: fewmul.NodeArg, index: int, batch: int = 1) -> Array:
    """Photographs where they fit, because a global average makes all noise look alike."""
    shape = [
        size if isinstance(size, int) else FREE_SIDE if axis else batch
        for axis, size in enumerate(port.shape)
    ]
    name = port.type.removeprefix("tensor(").removesuffix(")").upper()
    dtype = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.DataType.Value(name))
    if len(shape) == 4 and shape[0] == batch and shape[1] <= 3:
        return photographs(index, batch, shape[2], shape[3])[:, : shape[1]].astype(dtype)
    return np.random.default_rng(index).standard_normal(shape).astype(dtype)


def has_quantised_layers(model: onnx.ModelProto) -> bool:
    operators = {node.op_type for node in model.graph.node}
    return any("QuantizeLinear" in name or "QLinear" in name for name in operators)
