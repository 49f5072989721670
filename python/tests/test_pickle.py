"""A pickled session is whole: it needs no file, and keeps its options and its choices."""

import copy
import multiprocessing
import pickle
import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest

import fewmul
from builder import Net
from int8_networks import SMALL_CORE, by_fewmul, classifier


def copied(session):
    return pickle.loads(pickle.dumps(session))


def choices(session):
    return [(step["algorithm"], step["schedule"]) for step in session.explain()["steps"]]


def test_another_process_needs_neither_the_model_nor_its_weights():
    net = Net()
    model, feeds = net.done(net.op("Relu", net.same(net.input(1, 8, 12, 12), 8, 16)))
    onnx.save(model, "model.onnx", save_as_external_data=True, location="weights.bin")
    session = fewmul.InferenceSession("model.onnx")
    for name in "model.onnx", "weights.bin":
        Path(name).unlink()
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        (found,) = pool.apply(session.run, (None, feeds))
        with pytest.raises(fewmul.Error, match="is missing"):
            pool.apply(session.run, (None, {}))
    assert found.any() and np.array_equal(found, session.run(None, feeds)[0])


@pytest.mark.parametrize(
    "options",
    [
        {"threads": 3, "algorithm": "winograd-f2", "fusion": "none", "memory_limit": "64M"},
        {"tune": True},
        {"device": "reference"},
    ],
)
def test_the_copy_has_the_same_plan(conv_model, options):
    path, feeds = conv_model
    session = fewmul.InferenceSession(path, **options)
    session.note = "mine"
    expected = session.run(None, feeds)[0]
    for other in copied(copied(session)), copy.deepcopy(session):
        assert np.array_equal(other.run(None, feeds)[0], expected)
        assert choices(other) == choices(session)
        assert other.explain()["threads"] == session.explain()["threads"]
        assert other.explain()["saved_choices"]["followed"] == ("device" not in options)
        assert (other.get_inputs(), other.note) == (session.get_inputs(), "mine")


def test_an_architecture_travels_without_its_file():
    model, feeds = classifier()
    Path("small.toml").write_text(SMALL_CORE)
    content = by_fewmul(model, feeds).SerializeToString()
    session = fewmul.InferenceSession(content, device="fpga-sim", arch="small.toml")
    Path("small.toml").unlink()
    assert copied(session).count_cycles(feeds) == session.count_cycles(feeds)


def test_the_copy_chooses_among_the_providers_again(conv_model):
    with warnings.catch_warnings(action="ignore"):
        session = fewmul.InferenceSession(conv_model[0], providers=[("Other", {"device_id": 1})])
    with pytest.warns(UserWarning, match="'Other' is not available"):
        assert copied(session).get_providers() == ["CPUExecutionProvider"]


def test_a_pickle_of_the_first_release_opens():
    """Its model doubles x0 and adds 1. Never make the file again: users have such files."""
    session = pickle.loads((Path(__file__).with_name("data") / "version1.pickle").read_bytes())
    assert session.run(None, {"x0": np.float32([1, -2, 3])})[0].tolist() == [3, -3, 7]
    assert session.explain()["threads"] == 3


def test_a_pickle_of_a_later_release_is_refused(conv_model):
    state = fewmul.InferenceSession(conv_model[0]).__getstate__() | {"version": 3}
    with pytest.raises(fewmul.Error, match="later release"):
        object.__new__(fewmul.InferenceSession).__setstate__(state)


def test_pickles_name_only_public_modules(conv_model):
    for item in fewmul.InferenceSession(conv_model[0]), fewmul.torch.Conv2d(1, 1, 1):
        assert not re.search(rb"fewmul[.\w]*\._", pickle.dumps(item))
