"""Find out whether a peer's int8 kernels saturate on this processor.

On x86 without VNNI, the fastest instruction for uint8 by int8 adds two products in 16 bits, and
clips their sum. A peer that uses it gets wrong results from weights that span all eight bits.
"""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
from cases import INPUT_NAME
from engines import Loader, load_onnxruntime, load_openvino
from numpy.typing import NDArray

ONNXRUNTIME_SETTINGS = {"session.x64quantprecision": "1"}
# Without its low-precision transformations, OpenVINO computes the quantised layers in f32.
OPENVINO_SETTINGS = {"LP_TRANSFORMS_MODE": "NO"}
NON_SATURATING: dict[str, Loader] = {
    "onnxruntime": partial(load_onnxruntime, settings=ONNXRUNTIME_SETTINGS),
    "openvino": partial(load_openvino, settings=OPENVINO_SETTINGS),
}

CHANNELS = 64
SHAPE = (1, CHANNELS, 8, 8)
# Each output is 255 * 127 * CHANNELS, or about half of that if pairs of products are clipped.
OUTPUT_SCALE = 2 * 127 * CHANNELS
EXACT_OUTPUT = 255 * 127 * CHANNELS


def extreme_layer() -> onnx.ModelProto:
    """A 1×1 convolution in QDQ form, whose weights are all 127."""
    constants: dict[str, NDArray[Any]] = {
        "one": np.array(1, np.float32),
        "zero": np.array(0, np.uint8),
        "weights": np.full((CHANNELS, CHANNELS, 1, 1), 127, np.int8),
        "weight_zero": np.array(0, np.int8),
        "scale": np.array(OUTPUT_SCALE, np.float32),
    }
    node = onnx.helper.make_node
    nodes = [
        node("QuantizeLinear", [INPUT_NAME, "one", "zero"], ["x_integers"]),
        node("DequantizeLinear", ["x_integers", "one", "zero"], ["x"]),
        node("DequantizeLinear", ["weights", "one", "weight_zero"], ["w"]),
        node("Conv", ["x", "w"], ["y"]),
        node("QuantizeLinear", ["y", "scale", "zero"], ["y_integers"]),
        node("DequantizeLinear", ["y_integers", "scale", "zero"], ["output"]),
    ]
    source, sink = (
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, SHAPE)
        for name in (INPUT_NAME, "output")
    )
    tensors = [onnx.numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = onnx.helper.make_graph(nodes, "extreme_layer", [source], [sink], tensors)
    return onnx.helper.make_model_gen_version(
        graph, opset_imports=[onnx.helper.make_opsetid("", 17)]
    )


def saturates(load: Loader) -> bool:
    with TemporaryDirectory() as folder:
        model = Path(folder) / "extreme_layer.onnx"
        onnx.save(extreme_layer(), model)
        output = load(model, SHAPE, 1)(np.full(SHAPE, 255, np.float32))
        return bool(np.abs(output - EXACT_OUTPUT).max() > OUTPUT_SCALE)
