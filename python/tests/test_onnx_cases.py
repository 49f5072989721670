"""ONNX's own operator tests. What is supported passes, and nothing gives a wrong answer."""

import re

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx.backend.test.runner import Runner

import fewmul
from compiled_file import reloaded
from fewmul import _native
from onnx_cases import arrays, flat
from oracle import expected_outputs

OPERATORS = set(_native.operators())
TYPES = {helper.np_dtype_to_tensor_dtype(np.dtype(name)) for name in _native.element_types()}

# ONNX Runtime gives the expected outputs of these cases, because the stored ones are wrong.
MISSTATED = {
    # Its last windows overhang the input only through ceil_mode, and it counts that as padding.
    # The specification's padding is what `pads` or `auto_pad` adds, which here is nothing.
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    # It was stored with every inner tensor rounded to float16, and we compute in float32.
    "test_attention_4d_causal_fp16_expanded",
}


# These were stored from a transform in float32, whose rounding left 2e-7 where the result is 0.
NOISY_ZEROS = {"test_dft_inverse", "test_dft_inverse_opset19"}


def is_misstated(case, device):
    # These spell out log(1 + tiny), and expect digits that only the fused operator keeps. The
    # reference runs a graph as it is written.
    loses_digits = re.fullmatch(
        "test_logsoftmax_small_log_probability_float(32|64).*_expanded.*", case.name
    )
    return case.name in MISSTATED or (loses_digits and device == "reference")


def is_supported_type(declared):
    kind = declared.WhichOneof("value")
    if kind in ("sequence_type", "optional_type"):
        return is_supported_type(getattr(declared, kind).elem_type)
    return kind is None or (kind == "tensor_type" and declared.tensor_type.elem_type in {0, *TYPES})


def is_supported_node(node, operators):
    def is_supported_attribute(attribute):
        if attribute.HasField("t"):
            return attribute.t.data_type in TYPES
        return not attribute.HasField("g") or is_supported_graph(attribute.g, operators)

    # Scan had a batch axis and other inputs then.
    if node.op_type == "Scan" and not node.input[0]:
        return False
    domain = "" if node.domain == "ai.onnx" else node.domain
    return (domain, node.op_type) in operators and all(map(is_supported_attribute, node.attribute))


def is_supported_graph(graph, operators):
    values = [*graph.input, *graph.output, *graph.value_info]
    return (
        all(is_supported_type(value.type) for value in values)
        and all(weights.data_type in TYPES for weights in graph.initializer)
        and all(is_supported_node(node, operators) for node in graph.node)
    )


def is_supported(model):
    operators = OPERATORS | {(function.domain, function.name) for function in model.functions}
    # Inference gives the inner tensors their types.
    return is_supported_graph(onnx.shape_inference.infer_shapes(model).graph, operators) and all(
        is_supported_node(node, operators) for function in model.functions for node in function.node
    )


def is_random(case):
    """Dropout in training mode draws numbers that no other engine can repeat."""
    node, (inputs, _) = case.model.graph.node[0], case.data_sets[0]
    return node.op_type == "Dropout" and len(inputs) == 3 and inputs[1] > 0 and inputs[2]


def draws(case):
    """Whether the stored results are NumPy's random numbers, of which only the kind can match."""
    return any(node.op_type in ("Bernoulli", "RandomUniformLike") for node in case.model.graph.node)


def run_case(case, device):
    prepared = fewmul.backend.prepare(case.model, device)
    stored = fewmul.backend.BackendRep(reloaded(prepared.session)) if device == "CPU" else None
    for inputs, expected in case.data_sets:
        inputs, expected = arrays(inputs), arrays(expected)
        if is_misstated(case, device):
            names = [declared.name for declared in case.model.graph.input]
            expected = expected_outputs(case.model, dict(zip(names, inputs, strict=True)))
        if case.name in NOISY_ZEROS:
            signal = np.fft.ifft(inputs[0].astype(np.float64) @ [1, 1j], axis=1)
            expected = [np.stack([signal.real, signal.imag], -1).astype(np.float32)]
        for found in (own.run(inputs) for own in (prepared, stored) if own):
            if draws(case):
                assert (found[0].dtype, found[0].shape) == (expected[0].dtype, expected[0].shape)
                assert np.isin(found[0], [0, 1]).all()
            else:
                Runner.assert_similar_outputs(flat(expected), flat(found), case.rtol, case.atol)


@pytest.mark.parametrize("device", ["CPU", "reference"])
def test_every_case_passes_or_is_refused_for_a_reason(cases, device):
    failures, passed = [], set()
    for case in cases:
        try:
            run_case(case, device)
            passed.update((node.domain, node.op_type) for node in case.model.graph.node)
        except fewmul.Error as error:
            if "internal error" in str(error) or (is_supported(case.model) and not is_random(case)):
                failures.append(f"{case.name} is refused: {' '.join(str(error).split())[:300]}")
        except AssertionError as error:
            failures.append(f"{case.name} is WRONG: {' '.join(str(error).split())[:300]}")
    assert not failures, f"{len(failures)} cases fail:\n" + "\n".join(failures)
    # Were `is_supported` ever to say no to everything, refusing everything would pass.
    tested = {(node.domain, node.op_type) for case in cases for node in case.model.graph.node}
    assert passed >= OPERATORS & tested


def test_outputs_without_a_type_get_the_right_one_or_are_refused(cases):
    wrong, right = [], 0
    for case in cases:
        model = onnx.ModelProto.FromString(case.model.SerializeToString())
        for output in model.graph.output:
            output.ClearField("type")
        try:
            declared, inferred = (
                [
                    port.type
                    for port in fewmul.backend.prepare(own, "reference").session.get_outputs()
                ]
                for own in (case.model, model)
            )
        except fewmul.Error:
            continue
        right += declared == inferred
        wrong += [] if declared == inferred else [f"{case.name}: {inferred}, not {declared}"]
    assert not wrong and right > len(cases) / 2
