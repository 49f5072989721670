"""The stage that checks every kernel and every way to run, each in a process of its own."""

import functools
import importlib
import json
from collections.abc import Callable, Iterator, Sequence

from gpu import processes
from gpu.results import OK, Record, failed, skipped
from gpu.settings import COMMAND, KERNEL_TESTS, Settings

# Overruns of an allocation and misalignment, and races in shared memory.
SANITIZERS = ("memcheck", "racecheck")
# The module of each function that runs a model in one way. The other checks need no package, so
# these are imported late.
WAYS_TO_RUN = {
    "graph": "gpu.runs",
    "io_binding": "gpu.runs",
    "dlpack": "gpu.runs",
    "torch_feeds": "gpu.torch_runs",
    "torch_pointers": "gpu.torch_runs",
}


def _listed(settings: Settings, *line: str) -> list[str]:
    done = processes.run(line, settings.short_patience)
    if done.problem:
        raise processes.Failure(done.problem)
    return done.output.splitlines()


def _self_test_command(settings: Settings, *arguments: str) -> list[str]:
    return [str(COMMAND), "selftest", "--device", settings.gpu.device, *arguments]


def self_test(settings: Settings, algorithm: str) -> Record:
    done = processes.run(_self_test_command(settings, algorithm, "--json"), settings.short_patience)
    trials = [json.loads(line) for line in done.output.splitlines() if line.startswith("{")]
    return {"trials": trials} | (failed(done.problem) if done.problem else {"status": OK})


def kernel_test(settings: Settings, name: str) -> Record:
    gpu = settings.gpu
    for precision in "tf32", "fp16":
        if precision in name and precision not in gpu.precisions:
            return skipped(f"this GPU has no {precision}")
    variables = {
        "FEWMUL_TEST_DEVICE": gpu.target if gpu.is_emulated else gpu.device,
        # Each smaller case would be compiled, and after a fault every one of them fails.
        "PROPTEST_MAX_SHRINK_ITERS": "0",
    }
    done = processes.run([KERNEL_TESTS, "--exact", name], settings.short_patience, variables)
    return failed(done.problem) if done.problem else {"status": OK}


def _check_runs(settings: Settings, way: str) -> Record:
    try:
        runs, module = map(importlib.import_module, ("gpu.runs", WAYS_TO_RUN[way]))
    except ModuleNotFoundError as missing:
        return skipped(f"{missing.name} is not installed")
    if module is not runs and (settings.gpu.is_emulated or not module.torch.cuda.is_available()):
        return skipped("PyTorch has no tensors on this device")
    record: Record = runs.check(getattr(module, way), settings.gpu)
    return record


def way_to_run(settings: Settings, way: str) -> Record:
    return processes.record_of(
        functools.partial(_check_runs, settings, way), settings.short_patience
    )


def sanitize(settings: Settings, tool: str, algorithm: str) -> Record:
    if not settings.gpu.is_nvidia:
        return skipped("compute-sanitizer needs an NVIDIA GPU")
    if not (program := processes.cuda_tool("compute-sanitizer")):
        return skipped("compute-sanitizer is not installed")
    line = [program, "--tool", tool, "--error-exitcode", "9", "--print-limit", "5"]
    # Each instance takes a port, and by default there are only ten to choose from.
    line += ["--max-connections", str(4 * settings.jobs)]
    done = processes.run([*line, *_self_test_command(settings, algorithm)], settings.short_patience)
    if "Device not supported" in done.output:
        return skipped("compute-sanitizer does not support this device")
    return failed(done.problem) if done.problem else {"status": OK}


@functools.cache
def _jobs(settings: Settings) -> dict[str, Callable[[], Record]]:
    algorithms = _listed(settings, *_self_test_command(settings, "--list"))
    tests = _listed(settings, str(KERNEL_TESTS), "--list", "--format=terse", "--skip=emulated::")
    jobs: dict[str, Callable[[], Record]] = {}
    for algorithm in algorithms:
        jobs[f"selftest/{algorithm}"] = functools.partial(self_test, settings, algorithm)
    for name in (line.removesuffix(": test") for line in tests):
        jobs[f"kernels/{name}"] = functools.partial(kernel_test, settings, name)
    for way in WAYS_TO_RUN:
        jobs[f"runs/{way}"] = functools.partial(way_to_run, settings, way)
    # These come last, when their kernels have been compiled.
    for tool, algorithm in ((tool, own) for tool in SANITIZERS for own in algorithms):
        jobs[f"{tool}/{algorithm}"] = functools.partial(sanitize, settings, tool, algorithm)
    return jobs


def cases(settings: Settings) -> list[str]:
    return list(_jobs(settings))


def run(settings: Settings, names: Sequence[str]) -> Iterator[Record]:
    jobs = _jobs(settings)
    for name, record in processes.in_parallel(lambda own: jobs[own](), names, settings.jobs):
        yield {"case": name} | record
