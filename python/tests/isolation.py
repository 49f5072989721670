"""Runs a function in a fresh interpreter, where a crash, a hang or a signal harms no other test."""

import contextlib
import os
import signal
import subprocess
import sys

from command import ROOT


@contextlib.contextmanager
def started(function, *arguments):
    """Yields the process that runs a module's function, and ends it and its children after."""
    module = function.__module__
    script = f"import {module}; {module}.{function.__name__}(*{arguments!r})"
    folders = [str(ROOT / "python"), str(ROOT / "python/tests"), os.environ.get("PYTHONPATH")]
    path = os.pathsep.join(filter(None, folders))
    with subprocess.Popen(
        [sys.executable, "-u", "-c", script],
        env=os.environ | {"PYTHONPATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def finish(process, seconds=180):
    """What the process printed. It must succeed; the time limit only catches a hang."""
    try:
        printed, _ = process.communicate(timeout=seconds)
    except subprocess.TimeoutExpired as expired:
        raise AssertionError(f"it hangs after {(expired.output or b'')[-500:]}") from None
    assert process.returncode == 0, f"exit status {process.returncode} after {printed[-2000:]}"
    return printed


def isolated(function, *arguments):
    with started(function, *arguments) as process:
        return finish(process)


def in_child(work):
    """Forks, and returns the exit status of a child that succeeds if `work` returns true."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    try:
        os._exit(0 if work() else 1)
    finally:
        os._exit(2)
