"""Checks the files that the quantiser writes."""

from collections import defaultdict

import numpy as np
import onnx
from onnx import helper, numpy_helper

import fewmul
from oracle import expected_outputs, onnxruntime

WEIGHTED = {"Conv", "ConvTranspose", "Gemm"}
SUMS = {"Add", "AveragePool", "GlobalAveragePool", "ReduceMean"}
SAME_SCALE = {"MaxPool", "Concat", "Reshape", "Flatten"}


def checked(content):
    """The model in the bytes of a file, which ONNX's checker has passed."""
    model = onnx.load_from_string(content)
    onnx.checker.check_model(model, full_check=True)
    return model


def quantized(model, samples, **options):
    return checked(fewmul.quantize(model.SerializeToString(), samples, threads=1, **options).onnx)


def optimised_outputs(model, feeds):
    """With its rewrites, ONNX Runtime takes its integer kernels."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    # Without VNNI, their sums of full-range products would saturate.
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


class Wiring:
    """Follows the tensors of a model."""

    def __init__(self, model):
        self.constants = {w.name: numpy_helper.to_array(w) for w in model.graph.initializer}
        self.sources = {name: node for node in model.graph.node for name in node.output}
        self.readers = defaultdict(list)
        for node in model.graph.node:
            for name in node.input:
                self.readers[name].append(node)

    def grid(self, node):
        scale, zero = (self.constants[name] for name in node.input[1:])
        assert scale.shape == zero.shape == () and scale > 0
        return scale, zero, zero.dtype

    def operand(self, name):
        """The grid of an activation, which comes through a QuantizeLinear and its inverse."""
        last = self.sources[name]
        first = self.sources[last.input[0]]
        assert (first.op_type, last.op_type) == ("QuantizeLinear", "DequantizeLinear")
        assert self.grid(first) == self.grid(last)
        return self.grid(last)

    def result(self, node):
        """The grid of a layer's result, which nothing reads unrounded but one clamp."""
        (reader,) = self.readers[node.output[0]]
        if reader.op_type in ("Relu", "Clip"):
            (reader,) = self.readers[reader.output[0]]
        assert reader.op_type == "QuantizeLinear"
        return self.grid(reader)

    def parameter(self, name, dtype):
        """The integers, the scales and the scales' axis of symmetric weights."""
        node = self.sources[name]
        steps, scales, zeros = (self.constants[name] for name in node.input)
        assert node.op_type == "DequantizeLinear" and steps.dtype == zeros.dtype == dtype
        axis = helper.get_node_attr_value(node, "axis")
        assert scales.shape == (steps.shape[axis],) and (scales > 0).all() and not zeros.any()
        return steps, scales, axis


def assert_layout(model, dtype=np.uint8):
    """Every layer of `model` is in the form that the manual gives."""
    wiring = Wiring(model)
    for node in model.graph.node:
        kind = node.op_type
        assert kind != "MatMul"
        if kind in ("Relu", "Clip"):
            assert wiring.sources[node.input[0]].op_type in WEIGHTED | SUMS | SAME_SCALE
        if kind not in WEIGHTED | SUMS | SAME_SCALE:
            continue
        activations = node.input if kind in ("Add", "Concat") else node.input[:1]
        operands, result = [wiring.operand(name) for name in activations], wiring.result(node)
        assert {grid[2] for grid in (*operands, result)} == {np.dtype(dtype)}
        if kind in SAME_SCALE:
            assert all(grid == result for grid in operands), node.name
        if kind in WEIGHTED:
            steps, scales, axis = wiring.parameter(node.input[1], np.int8)
            bias, bias_scales, _ = wiring.parameter(node.input[2], np.int32)
            assert steps.min() >= -127 and (axis == 0 or kind == "ConvTranspose")
            assert np.array_equal(bias_scales, np.resize(scales, bias.shape) * operands[0][0])


def steps_apart(model, feeds, **options):
    """How far fewmul is from ONNX Runtime at most, if each layer gets the same integers in both."""
    cut = onnx.shape_inference.infer_shapes(model)
    names = [node.output[0] for node in cut.graph.node if node.op_type == "QuantizeLinear"]
    del cut.graph.output[:]
    cut.graph.output.extend(value for value in cut.graph.value_info if value.name in names)
    expected, feeds = expected_outputs(cut, feeds), dict(feeds)
    for output, integers in zip(cut.graph.output, expected, strict=True):
        cut.graph.input.append(helper.make_value_info(f"{output.name} given", output.type))
        feeds[f"{output.name} given"] = integers
    for node in cut.graph.node:
        if node.input[0] in names:
            node.input[0] += " given"
    found = fewmul.InferenceSession(cut.SerializeToString(), threads=1, **options).run(None, feeds)
    assert len(found) == len(names) > 0
    return max(np.abs(a.astype(int) - b).max() for a, b in zip(found, expected, strict=True))
