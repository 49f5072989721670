"""The Ray and torchrun examples, for real, in a network namespace that has only loopback."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

import fewmul
from command import DENOISE, ROOT
from isolation import finish

EXAMPLES = ROOT / "examples" / "scale_out"
# The new process namespace takes Ray's daemons with it when it ends.
UNSHARE = "unshare --map-root-user --net --pid --fork --kill-child --mount-proc"
OFFLINE = [*UNSHARE.split(), "sh", "-ec", 'ip link set lo up; "$@"', "sh"]


@pytest.fixture(scope="module", autouse=True)
def needs_namespaces():
    with contextlib.suppress(FileNotFoundError):
        links = subprocess.run([*OFFLINE, "ip", "-o", "link", "show", "up"], capture_output=True)
        if re.findall(rb"^\d+: (\S+):", links.stdout, re.MULTILINE) == [b"lo"]:
            return
    pytest.skip("needs Linux with unshare, ip (iproute2) and unprivileged user namespaces")


@contextlib.contextmanager
def offline(*arguments):
    # Ray's sockets need a shorter path than pytest's.
    with tempfile.TemporaryDirectory() as scratch:
        settings = {"RAY_TMPDIR": scratch, "RAY_USAGE_STATS_ENABLED": "0", "RAY_ADDRESS": "local"}
        settings |= {"GLOO_SOCKET_IFNAME": "lo"}
        # The check of the install routes tries an installed package instead.
        settings["PYTHONPATH"] = str(Path(fewmul.__file__).parents[1])
        with subprocess.Popen(
            [*OFFLINE, sys.executable, *map(str, arguments)],
            env=os.environ | settings,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as process:
            try:
                yield process
            finally:
                process.kill()


def workers(process):
    found = []
    for child in psutil.Process(process.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [child] * " ".join(child.cmdline()).startswith("ray::MapWorker")
    return found


def test_ray_loses_no_picture_when_a_worker_is_killed():
    photograph = np.asarray(Image.open(DENOISE / "noisy.png"))
    pictures = {f"{n}.png": np.roll(photograph, 7 * n, axis=1)[: 300 - n] for n in range(32)}
    Path("in").mkdir()
    for name, pixels in pictures.items():
        Image.fromarray(pixels).save(f"in/{name}", compress_level=0)

    model = DENOISE / "denoiser.onnx"
    with offline(EXAMPLES / "ray_folder.py", model, "in", "out", "--workers", 2) as process:
        deadline = time.monotonic() + 300
        while len(running := workers(process)) < 2 or len(list(Path().glob("out/*.png"))) < 4:
            assert process.poll() is None, process.stdout.read()
            assert time.monotonic() < deadline
            time.sleep(0.01)
        running[0].send_signal(signal.SIGKILL)
        assert len(list(Path().glob("out/*.png"))) < len(pictures), "the kill came too late"
        assert "wrote 32 of 32" in finish(process, 300)

    assert sorted(os.listdir("out")) == sorted(f"{name}.png" for name in pictures)
    session = fewmul.InferenceSession(model)
    for name, pixels in pictures.items():
        (clean,) = session.run(None, {"image": pixels.transpose(2, 0, 1)[None] / np.float32(255)})
        found = np.asarray(Image.open(f"out/{name}.png"))
        assert np.abs(found - 255 * clean[0].transpose(1, 2, 0)).max() < 0.51


# Runs a script, and lists the threads that are alive when it has destroyed its process group.
LIST_THREADS = """
import gc, pathlib, runpy, sys
from torch import distributed

def destroy_and_list(destroy=distributed.destroy_process_group):
    def threads():
        names = (path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm"))
        return sum("gloo" in name for name in names)

    before = threads()
    destroy()
    sys.stdout.write(f"Gloo's threads: {before} before, {threads()} after\\n")

# A reference that only a collection frees would be freed by chance.
gc.disable()
distributed.destroy_process_group = destroy_and_list
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


def train(name, steps, *launcher):
    with offline(*launcher, EXAMPLES / "ddp_train.py", "--steps", steps, "--save", name) as process:
        printed = finish(process, 300)
    weights = torch.cat([tensor.flatten() for tensor in torch.load(name).values()])
    return weights, [float(loss) for loss in re.findall(r"loss (\S+)", printed)], printed


def test_torchrun_matches_one_process():
    torchrun = "-m torch.distributed.run --master-addr 127.0.0.1 --nproc-per-node 2"
    Path("threads.py").write_text(LIST_THREADS)
    start, _, _ = train("start.pt", 0)
    alone, losses, _ = train("alone.pt", 24)
    shared, shared_losses, printed = train("shared.pt", 24, *torchrun.split(), "threads.py")
    # A thread that outlives the group aborts the process if it frees a tensor while Python exits.
    assert re.findall(r"threads: [1-9]\d* before, (\d+) after", printed) == ["0", "0"]
    assert "engines: fewmul fewmul fewmul fewmul" in printed
    assert len(losses) == 24 and losses[-1] < losses[0] / 2
    assert shared_losses == pytest.approx(losses, rel=1e-3)
    assert (shared - alone).norm() < 1e-4 * (alone - start).norm()
