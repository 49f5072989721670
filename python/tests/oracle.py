"""Compares fewmul with ONNX Runtime, which knows nothing of our reference interpreter."""

import os
import pickle

import numpy as np
import onnx

import fewmul
from builder import relative_error

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is read when the library loads.

import onnxruntime
from onnxruntime import quantization as quantization


def expected_outputs(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def assert_same(outputs, expected, tolerance=2e-5):
    for actual, wanted in zip(outputs, expected, strict=True):
        assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype == np.float32:
            assert relative_error(actual, wanted) <= tolerance
        else:
            assert np.array_equal(actual, wanted)


def assert_matches(model, feeds, tolerance=2e-5, **options):
    """Returns the session, after it has run."""
    session = fewmul.InferenceSession(model.SerializeToString(), **options)
    assert_same(session.run(None, feeds), expected_outputs(model, feeds), tolerance)
    return session


def assert_matches_everywhere(model, feeds, tolerance=2e-5):
    """On both devices, from a compiled file, and after ONNX Runtime reads what we write."""
    assert_matches(model, feeds, tolerance, device="reference")
    options = fewmul.SessionOptions(optimized_model_filepath="written.onnx")
    session, expected = (
        assert_matches(model, feeds, tolerance, sess_options=options),
        expected_outputs(model, feeds),
    )
    assert_same(pickle.loads(pickle.dumps(session)).run(None, feeds), expected, tolerance)
    assert_same(expected_outputs(onnx.load("written.onnx"), feeds), expected, tolerance)
    return session
