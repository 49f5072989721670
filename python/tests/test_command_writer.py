"""What the commands replace, and what they leave alone."""

import os
import stat
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import fewmul
from builder import F32, Net
from command import call, echo_model, refusal

# Each command line ends where the name of its file follows.
WRITERS = {
    "out.png": "run model.onnx in.png -o",
    "out.npy": "run model.onnx in.png -o",
    "out.fewmul": "compile model.onnx -o",
    "out.onnx": "quantize model.onnx --calibration in.png -o",
    "out.html": "explain model.onnx --no-run --html",
    "out.bin": "asm program.s -o",
    "files.f": "rtl --force -o",
}
EACH_WRITER = pytest.mark.parametrize("name", WRITERS)


@pytest.fixture
def write(name):
    """Makes a command's inputs, and returns the arguments with which it writes `name`."""
    net = Net()
    net.save("model.onnx", net.same(net.input(1, 3, 8, 8), 3, 3))
    Image.fromarray(net.rng.integers(0, 256, (8, 8, 3), np.uint8)).save("in.png")
    if name == "out.bin":
        call("quantize", "model.onnx", "--calibration", "in.png", "-o", "int8.onnx")
        listing = call("explain", "int8.onnx", "--device", "fpga-sim", "--asm").stdout
        Path("program.s").write_text(listing)
    return [*WRITERS[name].split(), "." if name == "files.f" else name]


@EACH_WRITER
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_an_earlier_result_is_replaced_and_keeps_its_mode(write, name, mode):
    call(*write)
    whole = Path(name).read_bytes()
    Path(name).write_bytes(whole[:64])
    os.chmod(name, mode)
    call(*write)
    assert Path(name).read_bytes() == whole
    assert stat.S_IMODE(os.stat(name).st_mode) == mode


@EACH_WRITER
def test_a_read_only_file_stays(write, name):
    Path(name).touch(0o444)
    assert "it is read-only" in refusal(*write)
    assert Path(name).read_bytes() == b""


@EACH_WRITER
def test_a_pipe_stays(write, name):
    os.mkfifo(name)
    assert "it is a pipe" in refusal(*write)
    assert Path(name).is_fifo()


@EACH_WRITER
def test_another_model_stays_under_any_name(write, name):
    others = [Path("model.onnx").read_bytes()]
    if name != "out.fewmul":
        fewmul.InferenceSession("model.onnx").save("other.fewmul")
        others.append(Path("other.fewmul").read_bytes())
    for other in others:
        Path(name).write_bytes(other)
        assert "it holds a model" in refusal(*write)
        assert Path(name).read_bytes() == other


@EACH_WRITER
def test_a_link_stays_and_its_target_is_written(write, name):
    Path("target").touch()
    Path(name).symlink_to("target")
    call(*write)
    assert Path(name).is_symlink() and Path("target").stat().st_size > 0
    Path("target").unlink()
    assert "link to a missing file" in refusal(*write)


@pytest.mark.parametrize("name", ["out.bin"])
def test_a_program_replaces_no_weights(write, name):
    weights = Net().normal(256).tobytes()
    Path(name).write_bytes(weights)
    assert "is not an assembled program" in refusal(*write)
    assert Path(name).read_bytes() == weights


def test_a_result_replaces_no_external_weights():
    net = Net()
    model, feeds = net.done(net.same(net.input(1, 3, 8, 8), 3, 3))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="w.npy", size_threshold=0)
    np.savez("in.npz", **feeds)
    before = Path("w.npy").read_bytes()
    assert "one of the inputs" in refusal("run", "m.onnx", "in.npz", "-o", "w.npy")
    assert Path("w.npy").read_bytes() == before


def test_a_pipe_is_no_folder_for_results():
    os.mkfifo("pipe")
    np.save("in.npy", F32([1]))
    assert "is not a folder" in refusal("run", echo_model(1), "in.npy", "-o", "pipe")


def test_rtl_writes_nothing_if_one_file_is_refused():
    os.mkdir("core")
    Path("core/kria.tcl").touch(0o444)
    assert "it is read-only" in refusal("rtl", "--force", "-o", "core")
    assert os.listdir("core") == ["kria.tcl"]


def test_a_session_saves_by_the_same_rules(conv_model):
    session = fewmul.InferenceSession(conv_model[0])
    Path("private.fewmul").touch(0o600)
    session.save("private.fewmul")
    assert stat.S_IMODE(os.stat("private.fewmul").st_mode) == 0o600
    Path("locked.fewmul").touch(0o444)
    os.mkfifo("pipe.fewmul")
    Path("onnx.fewmul").write_bytes(conv_model[0].read_bytes())
    for stem, reason in ("locked", "read-only"), ("pipe", "a pipe"), ("onnx", "holds a model"):
        with pytest.raises(fewmul.Error, match=reason):
            session.save(f"{stem}.fewmul")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may give a file away")
def test_a_replaced_file_keeps_its_owner(conv_model):
    Path("theirs.fewmul").touch(0o600)
    os.chown("theirs.fewmul", 1234, 5678)
    call("compile", conv_model[0], "-o", "theirs.fewmul")
    replaced = os.stat("theirs.fewmul")
    assert (replaced.st_uid, replaced.st_gid) == (1234, 5678) and replaced.st_size > 0


def shade(path):
    return Image.open(path).getpixel((0, 0))[0]


@pytest.fixture
def photos():
    """A model for pictures, and photos/a.bmp of shade 1 beside an unrelated a.png of shade 2."""
    os.mkdir("photos")
    for level, name in (1, "a.bmp"), (2, "a.png"):
        Image.new("RGB", (4, 4), (level, 0, 0)).save(f"photos/{name}")
    return echo_model(1, 3, None, None)


@pytest.mark.parametrize("source", ["photos/a.bmp", "links/a.bmp"])
@pytest.mark.parametrize("folder", ["photos/", "alias"])
def test_a_derived_name_spares_the_neighbours(photos, source, folder):
    os.mkdir("links")
    os.symlink("../photos/a.bmp", "links/a.bmp")
    os.symlink("photos", "alias")
    assert call("run", photos, source, "-o", folder).stdout.endswith("a-2.png\n")
    assert (shade("photos/a.png"), shade("photos/a-2.png")) == (2, 1)


def test_a_derived_name_spares_an_array_beside_its_input(photos):
    np.save("photos/a.npy", F32([7]))
    call("run", photos, "photos/a.bmp", "-o", "photos", "--output-kind", "tensor")
    assert (np.load("photos/a.npy").shape, np.load("photos/a-2.npy").shape) == ((1,), (1, 3, 4, 4))


def test_a_derived_name_spares_the_current_folder(photos):
    os.rename("photos/a.png", "a.png")
    for _ in range(2):
        assert call("run", photos, "photos/a.bmp", "-o", ".").stdout.endswith("a-2.png\n")
    assert (shade("a.png"), shade("a-2.png")) == (2, 1)


def test_a_derived_name_follows_no_link(photos):
    os.mkdir("out")
    os.symlink("../photos/a.png", "out/a.png")
    call("run", photos, "photos/a.bmp", "-o", "out")
    assert (shade("photos/a.png"), shade("out/a-2.png")) == (2, 1)


def test_a_folder_of_results_is_written_again(photos):
    for source, level in ("photos/a.bmp", 1), ("photos/a.png", 2):
        call("run", photos, source, "-o", "out")
        assert (os.listdir("out"), shade("out/a.png")) == (["a.png"], level)


def test_the_default_name_replaces_only_an_earlier_result(photos):
    Image.new("RGB", (4, 4), (9, 0, 0)).save("a-identity0.png")
    for source, level in ("photos/a.bmp", 1), ("photos/a.png", 2):
        assert call("run", photos, source).stdout == "wrote a-identity0-2.png\n"
        assert (shade("a-identity0.png"), shade("a-identity0-2.png")) == (9, level)
