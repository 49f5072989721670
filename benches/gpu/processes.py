"""Runs each piece of work in a process of its own.

A fault in a kernel leaves a process's GPU context unusable, and a hung kernel never returns.
A layer has only a few kernels, so it also takes processes side by side to compile on all cores.
"""

import contextlib
import multiprocessing
import os
import re
import shutil
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import TypeVar

from report import one_line

from gpu.results import FAILED, Record, failed

Item = TypeVar("Item")
Result = TypeVar("Result")

# The server imports PyTorch once and never opens a GPU, so its children start quickly and each can.
_WORKERS = multiprocessing.get_context("forkserver")
_WORKERS.set_forkserver_preload(["gpu.gradients", "gpu.inference"])
# A worker's exit status can be read only once, and starting a process reads that of every worker
# that has ended. Of two threads that read it together, one gets 255.
_EXIT_STATUSES = threading.Lock()
_TAIL = 4000


class Failure(Exception):
    """A worker has raised an exception or died."""


class Hung(Failure):
    pass


def _serve(sender: Connection, work: Callable[[], object]) -> None:
    try:
        sender.send((work(), None))
    except Exception as failure:  # Each engine has exception types of its own.
        sender.send((None, one_line(failure)))


def _join(process: BaseProcess) -> None:
    # A worker that is stuck in the driver may take long to end, and must not hold up the others.
    wait([process.sentinel])
    with _EXIT_STATUSES:
        process.join()


def isolated(work: Callable[[], Result], patience: float) -> Result:
    """The result of `work`, which has to be picklable."""
    receiver, sender = _WORKERS.Pipe(duplex=False)
    process = _WORKERS.Process(target=_serve, args=(sender, work), daemon=True)
    with _EXIT_STATUSES:
        process.start()
    sender.close()
    result: Result
    try:
        if not receiver.poll(patience):
            raise Hung(f"stopped after {patience:g} s")
        result, problem = receiver.recv()
    except (EOFError, OSError):  # The second, if it died partway through sending its result.
        _join(process)
        raise Failure(f"the process ended with status {process.exitcode}") from None
    finally:
        process.kill()
        _join(process)
    if problem:
        raise Failure(problem)
    return result


def record_of(
    work: Callable[[], Record], patience: float, left_out: Mapping[str, object] = {}
) -> Record:
    """What `work` measures in a process of its own, and the engines that have failed before it."""
    try:
        record = isolated(work, patience)
    except Failure as failure:
        record = failed(failure)
    for engine, cause in left_out.items():
        record.setdefault("engines", {})[engine] = failed(cause)
        record["status"] = FAILED
    return record


@dataclass(frozen=True)
class Finished:
    output: str
    """Standard output."""
    problem: str | None
    """Unless it has succeeded: how it ended, and the last that it printed."""


def kill_descendants(pid: int) -> None:
    """One that is stuck in a kernel would keep the GPU from whatever comes next."""
    for thread in Path(f"/proc/{pid}/task").glob("*"):
        # Any of these may end by itself meanwhile.
        with contextlib.suppress(OSError):
            for child in map(int, (thread / "children").read_text().split()):
                kill_descendants(child)
                with contextlib.suppress(ProcessLookupError):
                    os.kill(child, signal.SIGKILL)


def run(line: Sequence[str | Path], patience: float, variables: Mapping[str, str] = {}) -> Finished:
    # Files, because a pipe stays open for as long as anything lives that a tool has started.
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        environment = os.environ | dict(variables)
        with subprocess.Popen(line, stdout=stdout, stderr=stderr, env=environment) as process:
            try:
                status = process.wait(patience)
                ending = f"the process ended with status {status}" if status else None
            except subprocess.TimeoutExpired:
                kill_descendants(process.pid)
                process.kill()
                ending = f"stopped after {patience:g} s"
        stdout.seek(0)
        stderr.seek(0)
        output, errors = (file.read().decode(errors="replace") for file in (stdout, stderr))
    return Finished(output, ending and f"{ending}\n{(output + errors)[-_TAIL:]}".strip())


def in_parallel(
    work: Callable[[Item], Result], items: Iterable[Item], jobs: int
) -> Iterator[tuple[Item, Result]]:
    """Each item with its result, as soon as that is known."""
    pool = ThreadPoolExecutor(jobs)
    try:
        futures = {pool.submit(work, item): item for item in items}
        yield from ((futures[future], future.result()) for future in as_completed(futures))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def try_all(
    works: Mapping[Item, Callable[[], object]], jobs: int, patience: float
) -> dict[Item, Failure]:
    """Does these at the same time, and tells which have failed."""

    def attempt(item: Item) -> Failure | None:
        try:
            isolated(works[item], patience)
        except Failure as failure:
            return failure
        return None

    failures = dict(in_parallel(attempt, works, jobs))
    # One may only have lacked the memory that the others held, so it gets a turn alone.
    for item, failure in failures.items():
        if re.search("out of (device )?memory|memory limit|status -9", str(failure), re.IGNORECASE):
            failures[item] = attempt(item)
    return {item: failure for item, failure in failures.items() if failure}


def cuda_tool(name: str) -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return shutil.which(name) or shutil.which(name, path=toolkit)
