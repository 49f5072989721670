"""Arrays, folders, labels and output files of `fewmul run`."""

import contextlib
import os
import pty
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from builder import F32, Net
from command import PROGRAM, call, echo_model, fed, refusal

ARRAY = np.arange(24).reshape(2, 3, 4)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    ("stored", "dtype"),
    [(name, F32) for name in ("<f4", ">f4", "<f8", ">f8", "<f2")]
    + [("<i4", np.int64), (">i8", np.int32), ("u1", np.int64), ("?", bool)],
)
def test_npy_as_people_have_it(stored, dtype, order):
    np.save("in.npy", ARRAY.astype(stored, order=order))
    actual = fed(echo_model(2, 3, 4, dtype=dtype), "in.npy")
    np.testing.assert_array_equal(actual, ARRAY.astype(dtype), strict=True)


def test_arrays_that_do_not_suit():
    np.save("bytes.npy", ARRAY.astype(np.uint8))
    assert "but the array is uint8[2, 3, 4]" in refusal("run", echo_model(2, 3, 4), "bytes.npy")
    np.save("large.npy", [2**40])
    assert "does not fit int32" in refusal("run", echo_model(1, dtype=np.int32), "large.npy")
    np.save("cut.npy", ARRAY.astype(F32))
    assert "but --shape says" in refusal("run", echo_model(None, 3, 4), "cut.npy", "--shape=1,3,4")
    os.truncate("cut.npy", 150)
    assert "cut short" in refusal("run", echo_model(2, 3, 4), "cut.npy")
    assert "cannot read 'none.npy'" in refusal("run", echo_model(2, 3, 4), "none.npy")


def test_a_huge_array_is_refused_by_its_header():
    for size, message in (2**40, "over the limit of"), (2**30, "over the memory limit"):
        with open("huge.npy", "wb") as file:
            header = {"descr": "<f4", "fortran_order": False, "shape": (size,)}
            np.lib.format.write_array_header_1_0(file, header)
        assert message in refusal("run", echo_model(None), "huge.npy", "--memory-limit", "1G")


def test_a_lone_array_in_an_npz_needs_no_name():
    np.savez("in.npz", F32([1, 2]))
    assert fed(echo_model(2), "in.npz").tolist() == [1, 2]


@pytest.fixture
def two_by_two():
    """A model with two inputs and two outputs, and files to feed it."""
    net = Net()
    a, b = net.feed(F32([5, 7])), net.feed(F32([1, 2]))
    np.save("a.npy", net.feeds[a])
    np.save("b.npy", net.feeds[b])
    np.savez_compressed("both.npz", unused=0, x1=net.feeds[b], x0=net.feeds[a])
    return net.save("model.onnx", net.op("Sub", a, b), net.op("Shape", a))


@pytest.mark.parametrize("inputs", ["x1=b.npy x0=a.npy", "a.npy x1=b.npy", "both.npz"])
def test_several_inputs_and_outputs(two_by_two, inputs):
    call("run", two_by_two, *inputs.split(), "-o", "out.npz")
    written = {name: array.tolist() for name, array in np.load("out.npz").items()}
    assert written == {"sub0": [4, 5], "shape1": [2]}


def test_several_inputs_and_outputs_need_names(two_by_two):
    assert "Give NAME=FILE" in refusal("run", two_by_two, "a.npy", "b.npy", status=2)
    assert "'x1' has no file" in refusal("run", two_by_two, "x0=a.npy", status=2)
    assert "must be .npz" in refusal("run", two_by_two, "both.npz", "-o", "out.npy", status=2)
    np.savez("other.npz", x0=F32([5, 7]), y=0)
    assert "no array for input 'x1'" in refusal("run", two_by_two, "other.npz")


def test_outputs_are_summarised(two_by_two):
    assert "shape1: int64[1] = [2]" in call("run", two_by_two, "both.npz").stdout
    np.save("in.npy", ARRAY.astype(F32))
    printed = call("run", echo_model(2, 3, 4), "in.npy").stdout
    assert printed == "identity0: float32[2, 3, 4]  min 0.0  max 23.0  mean 11.5\n"


def top_classes(scores, labels, *flags):
    np.save("scores.npy", F32([scores]))
    Path("labels.txt").write_bytes(labels)
    done = call("run", echo_model(1, len(scores)), "scores.npy", "--labels", "labels.txt", *flags)
    return [line.split(maxsplit=2) for line in done.stdout.splitlines()]


@pytest.mark.parametrize("scores", [[0.1, 0.7, 0.2], np.log([0.1, 0.7, 0.2]) + 500])
def test_softmax_is_applied_exactly_once(scores):
    printed = top_classes(scores, b"ant\nbee\ncat\n", "--top", 2)
    assert printed == [["70.00%", "1", "bee"], ["20.00%", "2", "cat"]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_labels_as_people_have_them(encoding, end):
    labels = end.join(["crème brûlée ", "tench, Tinca tinca", "", ""]).encode(encoding)
    names = [name for _, _, name in top_classes([2, 1], labels)]
    assert names == ["crème brûlée", "tench, Tinca tinca"]


@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 2), ("utf-16-le", 1), ("utf-32", 1)])
def test_labels_in_another_encoding_are_not_guessed_at(encoding, line):
    np.save("scores.npy", F32([[2, 1]]))
    Path("labels.txt").write_text("tench\ncrème brûlée\n", encoding)
    message = refusal("run", echo_model(1, 2), "scores.npy", "--labels", "labels.txt")
    assert message.endswith(f"not UTF-8 or UTF-16 text at line {line}; save it as UTF-8")


def test_a_refused_size_can_be_given_back_as_the_limit():
    np.save("large.npy", np.zeros((1, 70_000), np.float64))
    arguments = "run", echo_model(1, 70_000), "large.npy", "--memory-limit"
    message = refusal(*arguments, "512K")
    assert message.endswith("needs 546.9 KiB, which is over the memory limit of 512.0 KiB")
    call(*arguments, "546.9 KiB")


def test_scores_without_labels_or_with_too_few():
    np.save("scores.npy", F32([np.arange(10) % 7]))
    model = echo_model(1, 10)
    lines = call("run", model, "scores.npy").stdout.splitlines()
    assert [line.split()[0] for line in lines[1:]] == ["6", "5", "4", "3", "2"]
    Path("labels.txt").write_text("ant\nbee\n")
    message = refusal("run", model, "scores.npy", "--labels", "labels.txt", status=2)
    assert message == "'labels.txt' has 2 labels, but the model scores 10 classes"


@pytest.fixture
def album():
    """A model for pictures, and the folder `album` with three pictures and some stray files."""
    os.makedirs("album/nested.png")
    for shade, name in enumerate(["a.bmp", "a.png", "c.PNG"]):
        Image.new("RGB", (4 + shade, 4), (shade, 0, 0)).save(f"album/{name}")
    for stray in "notes.txt", "Thumbs.db", "._a.png":
        Path("album", stray).write_text("no picture")
    return echo_model(1, 3, None, None, output="picture")


def test_a_folder_gives_a_folder(album):
    done = call("run", album, "album", "-o", "out")
    assert done.stderr == "[1/3] album/a.bmp\n[2/3] album/a.png\n[3/3] album/c.PNG\n"
    assert "album/a.png: wrote out/a-2.png\n" in done.stdout
    shades = {path.name: Image.open(path).getpixel((0, 0))[0] for path in Path("out").iterdir()}
    assert shades == {"a.png": 0, "a-2.png": 1, "c.png": 2}
    call("run", album, "album", "-o", "arrays", "--output-kind", "tensor")
    assert np.load("arrays/c.npy").shape == (1, 3, 4, 6)


def test_one_bad_picture_does_not_stop_the_rest(album):
    Path("album/b.jpg").write_text("no picture")
    errors = call("run", album, "album", "-o", "out", status=1).stderr
    assert "error: cannot read 'album/b.jpg'" in errors
    assert errors.endswith("error: 1 of 4 inputs failed\n")
    assert sorted(os.listdir("out")) == ["a-2.png", "a.png", "c.png"]


def test_a_folder_without_inputs(album):
    assert "holds no pictures" in refusal("run", album, "album/nested.png")


def test_a_terminal_gets_a_bar(album):
    screen, terminal = pty.openpty()
    arguments = [PROGRAM, "run", album, "album", "-o", "out"]
    subprocess.run(arguments, stderr=terminal, env=os.environ | {"TERM": "xterm"}, check=True)
    os.close(terminal)
    shown = b""
    # Linux reports the end of a terminal's output as an error.
    with contextlib.suppress(OSError):
        while chunk := os.read(screen, 4096):
            shown += chunk
    os.close(screen)
    assert b"1/3" in shown and b"[1/3]" not in shown


def test_an_input_is_never_overwritten(album):
    before = Path("album/a.png").read_bytes()
    os.symlink("album", "link")
    for output in "album/a.png", "link/a.png", "album":
        assert "it is one of the inputs" in refusal("run", album, "album/a.png", "-o", output)
    # The result for a.bmp would replace another job's input.
    assert "it is one of the inputs" in call("run", album, "album", "-o", "link", status=1).stderr
    assert Path("album/a.png").read_bytes() == before


def test_a_failed_write_leaves_nothing_behind(album):
    os.makedirs("out/a.png")
    assert "cannot write 'out/a.png'" in refusal("run", album, "album/a.png", "-o", "out")
    assert os.listdir("out") == ["a.png"]
    assert "cannot write 'none/a.png'" in refusal("run", album, "album/a.png", "-o", "none/a.png")
