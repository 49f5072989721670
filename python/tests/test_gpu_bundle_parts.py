"""The parts of the GPU bundle that the emulator's run does not reach."""

import contextlib
import functools
import itertools
import multiprocessing
import os
import sys
import threading
import time
from multiprocessing import forkserver
from multiprocessing.connection import Connection
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
import torch

from command import ROOT

if sys.platform != "linux":
    pytest.skip("GPUs are only found on Linux", allow_module_level=True)
sys.path.append(str(ROOT / "benches"))

from gpu import comparison, inference, largest_batch, ncu, processes, tables, timing  # noqa: E402
from gpu.settings import Gpu  # noqa: E402

H100 = Gpu("cuda:0", "H100", "sm_90", ("fp32", "fp16"))
CONTEXT = {"gpu": "H100", "target": "sm_90", "method": "measured", "commit": "abc", "status": "ok"}


def test_pytorch_is_timed_by_replaying_a_graph_between_events():
    """The stand-ins have PyTorch's own signatures."""
    calls = mock.Mock()
    with contextlib.ExitStack() as patches:
        for name in "Stream", "stream", "current_stream", "synchronize", "CUDAGraph", "Event":
            calls.attach_mock(patches.enter_context(mock.patch(f"torch.cuda.{name}")), name)
        capture = patches.enter_context(mock.patch("torch.cuda.graph", autospec=True)).return_value
        capture.__enter__, capture.__exit__ = calls.begin, calls.end
        calls.end.return_value, calls.Event.return_value.elapsed_time.return_value = False, 8.0
        assert timing.Replayer(calls.work, H100, timing.Repeats(4, 2)).turn() == [2.0, 2.0]
    names = [name.rpartition(".")[2] for name, *_ in calls.mock_calls]
    order = [name for name in names if name in ("work", "begin", "end", "replay", "record")]
    assert order == ["work"] * 3 + ["begin", *["work"] * 4, "end"] + ["replay", "record"] * 4


def test_the_peer_gets_benchmark_mode_and_only_the_precision_that_it_is_named_for():
    def flags():
        cudnn = torch.backends.cudnn
        return [cudnn.benchmark, cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32]

    # The last leaves PyTorch as it was.
    expected = {"fp32": [True, False, False], "tf32": [True, True, True], "default": flags()}
    for mode, wanted in expected.items():
        comparison.MODES[f"torch {mode}"].apply()
        assert flags() == wanted


def test_a_wrong_or_failing_engine_gets_no_ratio_and_hides_no_other():
    def engine(ms, value, tolerance=None):
        answers = {"turn.return_value": [ms], "result.return_value": np.full(4, value)}
        answers["figures.return_value"] = {"workspace_megabytes": 1}
        return lambda: mock.Mock(tolerance=tolerance, **answers)

    loaders = {
        "torch fp32": engine(8, 1),
        "torch fp32 nchw": engine(6, 1),
        "torch tf32": mock.Mock(side_effect=MemoryError("`full` | of it")),
        "torch fp16": engine(1, 1.001),
        "fewmul fp32": engine(4, 1, 2e-5),
        "fewmul fp16": engine(0.1, 1.01, 3e-3),
    }
    record = comparison.as_record(comparison.compare(loaders, np.ones(4), rounds=2))
    assert record["status"] == "failed"
    text = tables.render_one("H100", [CONTEXT | {"stage": "gradients", "case": "layer"} | record])
    assert "| fewmul fp32 | 4.000 | 1.50 |" in text and "| fewmul fp16 |" not in text
    assert "fewmul fp16: ` its error of 1.0e-02 is over 3e-03 `" in text
    assert "torch tf32: `` MemoryError: `full` | of it ``" in text


def test_a_worker_that_crashes_or_hangs_fails_alone():
    works = {"crash": os.abort, "fine": os.getpid, "error": functools.partial(int, "x")}
    failures = processes.try_all(works, jobs=2, patience=120)
    assert failures.keys() == {"crash", "error"} and "status -6" in str(failures["crash"])
    with pytest.raises(processes.Hung):
        processes.isolated(functools.partial(time.sleep, 600), patience=0.1)


def test_a_worker_that_crashes_as_another_starts_keeps_its_status(monkeypatch):
    other = threading.Thread(target=processes.isolated, args=(os.getpid, 120))
    read_signed, reads = forkserver.read_signed, itertools.count()

    def read(pipe):
        # The server sends a worker's id first, and its exit status second.
        if next(reads) == 1:
            other.start()
            other.join(0.5)
        return read_signed(pipe)

    monkeypatch.setattr(forkserver, "read_signed", read)
    with pytest.raises(processes.Failure, match="status -6"):
        processes.isolated(os.abort, patience=120)
    other.join()


def test_a_worker_that_is_killed_as_it_sends_its_result_fails_alone(monkeypatch):
    poll, others = Connection.poll, set(multiprocessing.active_children())

    def kill_when_ready(receiver, patience):
        ready = poll(receiver, patience)
        (worker,) = set(multiprocessing.active_children()) - others
        # The length comes in a write of its own. Then it blocks, as the result outgrows the pipe.
        time.sleep(0.1)
        worker.kill()
        return ready

    monkeypatch.setattr(Connection, "poll", kill_when_ready)
    with pytest.raises(processes.Failure, match="status -9"):
        processes.isolated(functools.partial(bytes, 1 << 24), patience=120)


def test_an_algorithm_that_has_hung_is_not_waited_for_again(monkeypatch):
    settings = mock.Mock(gpu=H100, tune=False, scratch=Path(), largest_batch=0)
    variants, tried = (
        inference.variants_of(settings, ["winograd-f2-lanes", "winograd-f2-fused"]),
        [],
    )

    def try_all(works, *_):
        tried.extend(variant for _, variant in works)
        return {key: processes.Hung("stopped") for key in works if key[1] == variants[0]}

    monkeypatch.setattr(processes, "try_all", try_all)
    answers = [mock.Mock(), {"status": "ok"}, mock.Mock(), {"status": "ok"}]
    monkeypatch.setattr(processes, "isolated", mock.Mock(side_effect=answers))
    bench = inference.Bench(settings, [1], None)
    _, second = (record for name in "ab" for record in bench.run(name, print, variants))
    assert tried == [*variants, variants[1]] and second["status"] == "failed"
    assert "earlier case" in second["engines"][str(variants[0])]["problem"]


@pytest.mark.parametrize(("limit", "found"), [(0, None), (5, 5), (1000, 992), (9999, 4096)])
def test_the_search_for_the_largest_batch(limit, found, monkeypatch):
    def isolated(work, _):
        if work.args[-1] > limit:
            raise processes.Failure("out of memory")

    monkeypatch.setattr(processes, "isolated", isolated)
    record = largest_batch.largest_batches(None, mock.Mock(largest_batch=4096), ["engine"])
    assert record.get("largest_batches", {}).get("engine") == found


def test_a_tool_that_hangs_is_stopped_with_its_target():
    done = processes.run(["sh", "-c", "sleep 600 & echo $!; wait"], patience=2)
    assert done.problem.startswith("stopped after 2 s")
    with contextlib.suppress(psutil.NoSuchProcess):
        target = psutil.Process(int(done.output))
        deadline = time.monotonic() + 60
        while target.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.01)


# In the form of Nsight Compute 2025.3, with a row of units first.
NCU_OUTPUT = """==PROF== Connected to process 7
{
  "device": "cuda"
}
"ID","Kernel Name","gpu__time_duration.sum","launch__registers_per_thread",\
"sm__warps_active.avg.pct_of_peak_sustained_active",\
"sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_active",\
"smsp__average_warps_issue_stalled_barrier_per_issue_active.ratio",\
"smsp__average_warps_issue_stalled_selected_per_issue_active.ratio"
"","","ns","register/thread","%","%","inst","inst"
"0","fewmul_pack","9000","32","50","0","0","1"
"1","fewmul_product","1,250,400","228","12.4","61.2","2.53","1"
"2","fewmul_product","8000","64","6","n/a","0.1","1"
"""


def profile_with(output, status, monkeypatch):
    Path("output").write_text(output)
    Path("ncu").write_text(f'#!/bin/sh\necho "$@" >arguments; cat output; exit {status}\n')
    Path("ncu").chmod(0o755)
    monkeypatch.setenv("PATH", os.getcwd(), prepend=os.pathsep)
    return ncu.profile(["fewmul", "bench"], patience=60)


def test_ncu_gives_the_longest_launch_and_leaves_the_clocks_alone(monkeypatch):
    record = profile_with(NCU_OUTPUT, 0, monkeypatch)
    assert "--clock-control none" in Path("arguments").read_text()
    text = tables.render_one("H100", [CONTEXT | {"stage": "profile", "case": "direct"} | record])
    assert "| direct | product | 1250.4 | 228 | 12 | - | - | - | tensor 61 | barrier 2.5 |" in text
    assert "pack" not in text


def test_a_machine_that_hides_its_counters_is_no_failure(monkeypatch):
    assert profile_with("==ERROR== ERR_NVGPUCTRPERM", 1, monkeypatch)["status"] == "skipped"
    assert profile_with("==ERROR== LaunchFailed", 9, monkeypatch)["status"] == "failed"
    assert profile_with("==WARNING== No kernels", 0, monkeypatch)["status"] == "failed"
