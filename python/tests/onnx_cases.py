"""Reads and compares the values of ONNX's own operator tests."""

import numpy as np
import onnx
from onnx import numpy_helper


def flat(values):
    """ONNX's comparison fails on a sequence's tensors that have no axes, so they get one."""
    return [
        [np.ravel(item) if item.ndim == 0 else item for item in v] if isinstance(v, list) else v
        for v in values
    ]


def arrays(values):
    return [numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else v for v in values]
