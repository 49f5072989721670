"""The CUDA and HIP layers, against libraries that check each call but run no kernel."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fake_gpu_runs
from command import ROOT, call, refusal
from isolation import isolated

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="GPUs are only found on Linux")

LIBRARIES = {
    "cuda": ["libcuda.so.1", "libnvrtc.so.12"],
    "rocm": ["libamdhip64.so.6", "libhiprtc.so.6"],
}


@pytest.fixture(params=LIBRARIES)
def kind(request, fake_gpu, tmp_path, monkeypatch):
    """A kind of GPU, whose fake libraries are in the current folder."""
    for name in LIBRARIES[request.param]:
        (tmp_path / name).symlink_to(fake_gpu)
    monkeypatch.setenv("FEWMUL_GPU_LIBRARIES", str(tmp_path))
    monkeypatch.setenv("FEWMUL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("FAKE_LOG", str(tmp_path / "log"))
    return request.param


def attempt(kind, model):
    """The error of loading `model`, and the calls that led to it."""
    Path("log").write_text("")
    message = refusal("explain", model, "--device", f"{kind}:1", "--precision", "fp16")
    return message, Path("log").read_text().split()


def in_python(code, *folders):
    """Runs `code` in a new process, whose packages are fewmul's and those in `folders`."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, [ROOT / "python", *folders]))
    }
    return subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )


def listed(kind):
    devices = json.loads(call("devices", "--json").stdout)
    return {own["name"]: own for own in devices if own["name"].startswith(kind)}


def test_kernels_that_compute_nothing_never_answer(kind, conv_model):
    message, calls = attempt(kind, conv_model[0])
    assert "direct kernel gives wrong results in fp16 on the Fake 1" in message

    def count(*parts):
        return sum(any(part in name for part in parts) for name in calls)

    assert count("Launch") > 0 and count("CompileProgram") > 0
    assert count("MemAlloc", "Malloc") == count("Free") > 0
    assert count("LoadData") == count("Unload") and count("CtxPush") == count("CtxPop")
    _, calls = attempt(kind, conv_model[0])
    assert count("Launch") > 0 and count("CompileProgram") == 0


def test_selftest_reports_each_case(kind):
    done = call("selftest", "--device", f"{kind}:1", status=1)
    lines = done.stdout.splitlines()
    assert all(line.endswith("MISMATCH") for line in lines)
    assert f"{len(lines)} of {len(lines)} cases fail on {kind}:1" in done.stderr


def test_every_return_code_is_checked(kind, conv_model, monkeypatch):
    _, calls = attempt(kind, conv_model[0])
    assert len(set(calls)) >= 25
    for name in set(calls) - {"pageable"}:
        shutil.rmtree("cache", ignore_errors=True)
        monkeypatch.setenv("FAKE_FAIL", f"{name}:700")
        if "Free" in name or "Unload" in name:
            # A destructor's failure is reported by the next run.
            message = call("selftest", "--device", f"{kind}:1", status=1).stdout
        else:
            message, _ = attempt(kind, conv_model[0])
        assert f"{name}: a fake fault" in message
        assert "CompileProgram" not in name or message.endswith("its log")


def test_running_out_of_device_memory_is_a_clean_error(kind, conv_model, monkeypatch):
    monkeypatch.setenv("FAKE_FAIL", {"cuda": "cuMemAlloc_v2:2", "rocm": "hipMalloc:2"}[kind])
    message, calls = attempt(kind, conv_model[0])
    assert message.startswith("out of device memory: ")
    # HIP would otherwise report it to the next library that asks.
    assert kind == "cuda" or calls[calls.index("hipMalloc") + 1] == "hipGetLastError"
    monkeypatch.setenv("FAKE_FREE", "1000")
    message, calls = attempt(kind, conv_model[0])
    assert message.startswith("out of device memory: ")
    assert not any("alloc" in name.lower() for name in calls)


def test_devices_are_listed_with_what_is_wrong(kind, conv_model, monkeypatch):
    old, new = listed(kind).values()
    target = {"cuda": "sm_86", "rocm": "gfx942"}[kind]
    assert new["available"] and not old["available"] and "or later" in old["description"]
    others = {"cuda": ["fp32", "tf32"], "rocm": ["fp32"]}[kind]
    assert (new["target"], new["precisions"], old["target"]) == (target, [*others, "fp16"], None)
    precisions = f"{', '.join(others)} and fp16"
    assert new["description"] == f"Fake 1: {target}, 82 multiprocessors, 24 GiB, {precisions}"
    assert f"the last is {kind}:1" in refusal("explain", conv_model[0], "--device", f"{kind}:2")
    monkeypatch.setenv("FAKE_COUNT", "0")
    assert "finds no GPU" in listed(kind)[kind]["description"]


def test_a_missing_library_says_what_to_install(kind, conv_model):
    driver, compiler = LIBRARIES[kind]
    for name in compiler, driver:
        Path(name).unlink()
        report = listed(kind)
        if any(own["available"] for own in report.values()) or "no GPU" in str(report):
            pytest.skip("this machine has the real one")
        message = refusal("explain", conv_model[0], "--device", f"{kind}:1")
        assert name in message and "install" in message
        assert message == list(report.values())[-1]["description"]


def test_providers_name_the_gpu_and_its_number(kind, conv_model):
    provider = {"cuda": "CUDAExecutionProvider", "rocm": "ROCMExecutionProvider"}[kind]
    code = f"""
import fewmul
assert {provider!r} in fewmul.get_available_providers()
providers = [({provider!r}, {{"device_id": 1}}), "CPUExecutionProvider"]
session = fewmul.InferenceSession({str(conv_model[0])!r}, providers=providers)
assert session.get_providers() == [{provider!r}]
session.explain({{"x0": [1, 8, 12, 12]}})
"""
    assert "kernel gives wrong results in fp32 on the Fake 1" in in_python(code).stderr


def test_use_tf32_is_followed_only_where_it_is_given_and_can_be_had(kind, conv_model):
    provider = {"cuda": "CUDAExecutionProvider", "rocm": "ROCMExecutionProvider"}[kind]
    code = f"""
import pickle, fewmul
def providers(**options):
    return [({provider!r}, {{"device_id": 1, **options}})]
def open_with(providers, **keywords):
    return fewmul.InferenceSession({str(conv_model[0])!r}, providers=providers, **keywords)
def is_tf32(session):
    return session.get_provider_options()[{provider!r}].get("use_tf32") == "1"
session = open_with(providers(use_tf32=1))
assert is_tf32(session) == is_tf32(pickle.loads(pickle.dumps(session))) == {kind == "cuda"}
assert not is_tf32(open_with(providers())) and not is_tf32(open_with(providers(use_tf32="0")))
assert not is_tf32(open_with(providers(use_tf32=1), precision="fp32"))
assert not is_tf32(open_with(providers(use_tf32=1), algorithm="winograd-f2-lanes"))
session.set_providers(providers())
assert not is_tf32(session)
session.set_providers(["CPUExecutionProvider"])
session.set_providers(providers(use_tf32="1"))
session.explain({{"x0": [1, 8, 12, 12]}})
"""
    precision = {"cuda": "tf32", "rocm": "fp32"}[kind]
    assert f"kernel gives wrong results in {precision} on the Fake 1" in in_python(code).stderr


def replay(kind):
    """The error of timing some kernels by graph replay, and the calls that led to it."""
    Path("log").write_text("")
    done = in_python(f"from fewmul import _native; _native.bit_rates_json('{kind}:1', 2)")
    return done.stderr, Path("log").read_text().split()


def test_a_graph_is_replayed_between_events(kind):
    error, calls = replay(kind)
    assert error == ""
    found = [
        own for own in fake_gpu_runs.common_names(calls) if re.search("Graph|Launch|Record", own)
    ]
    one = ["GraphCreate", "GraphAddKernelNode", "GraphInstantiateWithFlags", "GraphDestroy"]
    one += ["GraphLaunch", "EventRecord", "GraphLaunch", "EventRecord"] * 5 + ["GraphExecDestroy"]
    assert found and found == one * (len(found) // len(one))


@pytest.mark.parametrize("scenario", fake_gpu_runs.SCENARIOS)
def test_runs(scenario, kind, conv_model):
    isolated(scenario, kind, str(conv_model[0]))


def only(name):
    return pytest.mark.parametrize("kind", [name], indirect=True)


@only("rocm")
def test_an_image_outlives_its_module(kind):
    """The fake reads each image again at every launch and unloading, as HIP may."""
    lines = call("selftest", "direct", "--device", "rocm:1", status=1).stdout.splitlines()
    assert lines and all(line.endswith("MISMATCH") for line in lines)


@only("cuda")
def test_a_gpu_that_is_newer_than_nvrtc_gets_ptx(kind, conv_model, monkeypatch):
    assert not any("PTX" in name for name in attempt(kind, conv_model[0])[1])
    shutil.rmtree("cache")
    monkeypatch.setenv("FAKE_NEWEST", "80")
    message, calls = attempt(kind, conv_model[0])
    assert "direct kernel gives wrong results" in message
    assert {"nvrtcGetPTX", "cuLaunchKernel"} <= set(calls) and "nvrtcGetCUBIN" not in calls
    assert "through PTX" in listed(kind)["cuda:1"]["description"]


def rocm_in(folder, fake_gpu):
    Path(folder).mkdir(parents=True)
    return {
        str(Path(shutil.copy(fake_gpu, Path(folder, name))).resolve()) for name in LIBRARIES["rocm"]
    }


def libraries_mapped(prelude, *folders):
    """The fake libraries that a process has after `prelude`, once it has listed AMD's GPUs."""
    code = f"""
import ctypes, fewmul
{prelude}
assert "ROCMExecutionProvider" in fewmul.get_available_providers()
print(open("/proc/self/maps").read())
"""
    done = in_python(code, *folders)
    assert done.returncode == 0, done.stderr
    return set(re.findall(r"/.*(?:fake|hip64|hiprtc)\.so.*", done.stdout))


@only("rocm")
def test_the_hip_runtime_that_is_loaded_is_taken_with_its_own_compiler(kind, fake_gpu):
    assert libraries_mapped("") == {str(fake_gpu)}
    others = rocm_in("another framework/lib", fake_gpu)
    assert libraries_mapped(f"ctypes.CDLL({min(others)!r})") == others


@only("rocm")
def test_the_runtime_in_pytorchs_wheels_comes_before_the_systems(kind, fake_gpu, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", os.environ["FEWMUL_GPU_LIBRARIES"])
    monkeypatch.delenv("FEWMUL_GPU_LIBRARIES")
    wheel = rocm_in("packages/_rocm_sdk_core/lib", fake_gpu)
    assert libraries_mapped("", Path("packages").resolve()) == wheel
