"""Models with loops and sequences, written in ONNX's text format."""

import numpy as np
import onnx

from builder import F32


def parsed(text, opset=21, **weights):
    """The model of one graph. The keywords are its weights."""
    imports = f'"": {opset}, "com.microsoft": 1, "ai.onnx.ml": 1'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> main {text}")
    arrays = (onnx.numpy_helper.from_array(np.asarray(own), name) for name, own in weights.items())
    model.graph.initializer.extend(arrays)
    return model


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(F32)


def refinement():
    """A loop that runs until `count`, or until its map's sum passes `bound`. It keeps each sum."""
    text = """(float[1, 8, 6, 6] x, int64 count, float bound)
        => (float[1, 8, 6, 6] y, float[?] sums) {
        y, sums = Loop(count, , x) <body = step(int64 i, bool go, float[1, 8, 6, 6] state)
            => (bool again, float[1, 8, 6, 6] next, float sum) {
            change = Conv<pads = [1, 1, 1, 1]>(state, w)
            gate = Sigmoid(change)
            next = Add(state, gate)
            sum = ReduceSum<keepdims = 0>(next)
            again = Less(sum, bound)
        }>
    }"""
    return parsed(text, w=normal(8, 8, 3, 3) / 8)


def endless(kind):
    """A loop whose `count` may be beyond reach, and that keeps nothing, a stack or a sequence."""
    outputs, carried, results, nodes = {
        "nothing": ("y", "", "", ""),
        "stack": ("y, kept", "", ", float[4] item", "item = Identity(next)"),
        "sequence": (
            "y, kept",
            ", seq(float) list",
            ", seq(float) longer",
            "longer = SequenceInsert(list, next)",
        ),
    }[kind]
    return parsed(f"""(float[4] x, int64 count) => (float[4] y) {{
        empty = SequenceEmpty()
        {outputs} = Loop(count, , x{", empty" if carried else ""}) <body = step(
            int64 i, bool go, float[4] state{carried}) => (bool again, float[4] next{results}) {{
            again = Identity(go)
            next = Cos(state)
            {nodes}
        }}>
    }}""")


def pieces():
    """Cuts x into a sequence of rows, and also gives maps from two labels to its columns."""
    text = """(float[n, 2] x) => (seq(float[1, 2]) rows, seq(map(string, float)) scores) {
        rows = SplitToSequence(x)
        scores = ai.onnx.ml.ZipMap<classlabels_strings = ["cat", "dog"]>(x)
    }"""
    return parsed(text)
