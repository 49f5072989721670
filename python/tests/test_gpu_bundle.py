"""A short form of the GPU bundle's run, from a copy of it, with no network and no Rust."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from command import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="GPUs are only found on Linux")

EMULATOR = ["--device", "gpu-emulator"]
RUNS = ["runs/graph", "runs/io_binding", "runs/dlpack", "runs/torch_feeds"]
SHORT_FORM = {
    "check": ["selftest/winrs-direct", "kernels/launches::each_replayed*", "memcheck/pool", *RUNS],
    "layers": ["csrnet_64", "dlinknet_d4"],
    "networks": ["csrnet"],
    "gradients": ["gradient_512x14_3x3"],
    "binary": ["cnv", "bit_strides"],
    "profile": ["between-layers/fp32", "winrs/fp16"],
}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    built = subprocess.check_output([ROOT / "scripts/gpu_bundle", "--debug"], text=True).strip()
    return shutil.copytree(built, tmp_path_factory.mktemp("elsewhere") / "a bundle")


def environment(*folders):
    path = os.pathsep.join(map(str, [*folders, Path(sys.executable).parent, "/usr/bin", "/bin"]))
    kept = {
        name: value for name, value in os.environ.items() if name.startswith(("FAKE", "FEWMUL"))
    }
    return kept | {"PATH": path}


def run(bundle, *arguments, status=0, prefix=(), tools=()):
    line = [*prefix, bundle / "run", *map(str, arguments)]
    done = subprocess.run(line, env=environment(*tools), capture_output=True, encoding="utf-8")
    assert done.returncode == status and "Traceback" not in done.stderr, done
    return done


def records(folder, stage):
    return [json.loads(line) for line in Path(folder, f"{stage}.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def results(bundle, tmp_path_factory):
    offline = ["unshare", "--map-root-user", "--net"]
    if not shutil.which("unshare") or subprocess.run([*offline, "true"]).returncode:
        pytest.skip("needs unshare and user namespaces")
    folder, cases = tmp_path_factory.mktemp("out"), sum(SHORT_FORM.values(), [])
    run(bundle, "all", *cases, *EMULATOR, "--out", folder, prefix=offline)
    return folder


def test_every_stage_passes_and_marks_its_figures(results):
    assert {path.name for path in results.iterdir()} == {f"{own}.jsonl" for own in SHORT_FORM}
    for stage, cases in SHORT_FORM.items():
        found = records(results, stage)
        assert len(found) == len(cases) and all(own["method"] == "emulated" for own in found)
        skipped = [own["case"] for own in found if own["status"] != "ok"]
        assert set(skipped) <= {"memcheck/pool", "runs/torch_feeds", "winrs/fp16"}


def test_each_algorithm_is_timed_beside_each_mode_of_the_peer(results):
    engines = records(results, "layers")[0]["engines"]
    assert {"torch fp32", "torch tf32", "torch fp16", "torch default"} < engines.keys()
    assert all(own["ms"] > 0 and 0 < own["error"] < 5e-3 for own in engines.values())
    ours = {name: own["algorithm"] for name, own in engines.items() if "algorithm" in own}
    assert len(ours) == 19 and all(name.endswith((own, "auto")) for name, own in ours.items())


def test_the_tables_and_the_fit_come_from_the_files(bundle, results):
    tables = run(bundle, "tables", "--out", results).stdout
    assert all(f"### {stage}, emulated" in tables for stage in SHORT_FORM)
    time_of_peer = records(results, "networks")[0]["engines"]["torch tf32"]["ms"]
    assert f"| torch tf32 | {time_of_peer:.3f} |" in tables
    for own in records(results, "networks")[0]["engines"].values():
        assert f"| {own['call_ms']:.3f} |" in tables

    # As if a GPU had taken three times as long as the model says.
    layers = records(results, "layers")
    for own in (own for record in layers for own in record["engines"].values()):
        own["ms"] = 3 * own.get("estimated_ms", 1)
    Path("layers.jsonl").write_text("".join(json.dumps(record) + "\n" for record in layers))
    rows = [line.split(" | ") for line in run(bundle, "fit", "--out", ".").stdout.splitlines()]
    worst_miss = {row[0]: float(row[2]) for row in rows if row[0] in ("| current", "| fitted")}
    assert worst_miss["| current"] == 3 and worst_miss["| fitted"] < 1.1


def test_a_killed_stage_leaves_its_results_so_far(bundle):
    line = [bundle / "run", "check", "selftest/*", *EMULATOR, "--out", "out", "--jobs", "1"]
    file = Path("out/check.jsonl")
    with subprocess.Popen(line, env=environment(), start_new_session=True) as process:
        while process.poll() is None and not (file.exists() and file.read_bytes().endswith(b"\n")):
            time.sleep(0.01)
        os.killpg(process.pid, signal.SIGKILL)
    before = records("out", "check")
    assert 0 < len(before) < 18 and before[0]["trials"][0]["passed"]

    file.write_text(file.read_text() + '{"stage": "che')
    run(bundle, "check", "selftest/winrs", *EMULATOR, "--out", "out")
    done = run(bundle, "tables", "--out", "out")
    assert f"| selftest | {len(before) + 1} | 0 | 0 |" in done.stdout
    assert f"line {len(before) + 1} of" in done.stderr


@pytest.fixture
def fake_cuda(fake_gpu, monkeypatch):
    """A GPU whose kernels compute nothing."""
    for name in "libcuda.so.1", "libnvrtc.so.12":
        Path(name).symlink_to(fake_gpu)
    monkeypatch.setenv("FEWMUL_GPU_LIBRARIES", os.getcwd())
    monkeypatch.setenv("FEWMUL_CACHE_DIR", os.getcwd())
    monkeypatch.setenv("FAKE_LOG", os.path.abspath("log"))


def test_each_family_runs_on_the_device_and_fails_alone(bundle, fake_cuda):
    tool = Path("compute-sanitizer")
    tool.write_text('#!/bin/sh\necho "$2 has found a race"; exit $4\n')
    tool.chmod(0o755)
    cases = "selftest/pool", "selftest/dense", "kernels/glue::statistics", "racecheck/pool"
    done = run(bundle, "check", *cases, "--out", "out", status=1, tools=[os.getcwd()])
    found = {own["case"]: own for own in records("out", "check")}
    assert [(own["status"], own["method"]) for own in found.values()] == [
        ("failed", "measured")
    ] * 4
    assert not any(trial["passed"] for trial in found["selftest/dense"]["trials"])
    assert "wrong results" in found["kernels/glue::statistics"]["problem"]
    assert "racecheck has found a race" in done.stdout and "Fake 1: sm_86" in done.stdout


def test_an_algorithm_that_fails_is_recorded_with_its_cause(bundle, fake_cuda):
    done = run(bundle, "binary", "cnv", "--batches", 1, "--out", "out", status=1)
    engines = records("out", "binary")[0]["engines"]
    assert len(engines) == 3 and all("wrong results" in own["problem"] for own in engines.values())
    assert "**Failed:** cnv, batch 1, fewmul fp32 binary-popcount" in done.stdout


def test_a_stage_that_is_told_to_end_takes_its_processes_along(bundle):
    line = [bundle / "run", "check", "kernels/own_windows::tiles", *EMULATOR, "--out", "out"]
    with subprocess.Popen(line, env=environment()) as process:
        tests, stage = [], psutil.Process(process.pid)
        while not tests and process.poll() is None:
            with contextlib.suppress(psutil.Error):
                tests = [own for own in stage.children() if "--exact" in own.cmdline()]
        tests[0].suspend()
        process.terminate()
        assert process.wait(timeout=60) == 143 and not tests[0].is_running()


def test_reports_gather_several_runs_and_a_narrower_one_replaces_nothing(bundle, results):
    shutil.copytree(results, "calls/first")
    narrower = "csrnet_64", "--algorithm", "winograd-fused", *EMULATOR
    run(bundle, "layers", *narrower, "--out", "calls/second")
    older = records(results, "gradients")[0] | {"time": "2000-01-01", "sizes": "outdated"}
    Path("calls/z (1).jsonl").write_text(f"{json.dumps(older)}\r\n", "utf-8-sig")
    Path("calls/other.jsonl").write_text(json.dumps(older | {"gpu": "another", "sizes": ""}))
    done = run(bundle, "tables", "--out", "calls")
    assert (
        "| csrnet_64, batch 1 |" in done.stdout and "batch 1, only winograd-fused |" in done.stdout
    )
    assert "outdated" not in done.stdout and done.stderr == ""
    fitted = run(bundle, "fit", "--out", "calls").stdout
    assert "only 0 times" in fitted and "| fitted |" in fitted


def test_what_cannot_run_is_refused_with_its_cause(bundle):
    def refusal(*arguments):
        return run(bundle, *arguments, "--out", "out", status=1).stderr

    assert "no usable GPU named cuda:9" in refusal("check", "--device", "cuda:9")
    assert "choose from selftest/direct" in refusal("check", "nothing", *EMULATOR)
    assert "has no results" in refusal("tables")
    run(bundle, "layers", "--algorithm", "winograd-fuzed", *EMULATOR, "--out", "out", status=2)
    assert not Path("out").exists()
