"""What an `InferenceSession` runs on. It is kept apart so that subclasses may use any names."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from os import PathLike
from typing import Any

from numpy.typing import NDArray

from fewmul import _native
from fewmul._options import RunOptions, SessionOptions, current_seed
from fewmul._session_options import fixed_sizes
from fewmul._trace import Trace

# Each run at a time has activations of its own. With two, one runs while the other calls back.
_ASYNC_RUNS = 2

# An output's name and its tensor on a GPU. With that GPU's name too, a run allocates the tensor if
# there is none yet, or if the output has another shape.
Placement = tuple[str, _native.DeviceTensor | None, str | None]


class Engine:
    """A native session, and what it takes to load the model again on another device."""

    native: _native.Session
    device: str
    precision: str | None

    def __init__(
        self, settings: dict[str, Any], preferences: list[tuple[str, str]], allows_tf32: bool
    ) -> None:
        self.settings, self.preferences, self.allows_tf32 = settings, preferences, allows_tf32
        self.trace: Trace | None = None
        self.write_trace: Callable[[], str | None] | None = None
        # By process, since a forked child has none of its parent's threads.
        self._workers: dict[int, ThreadPoolExecutor] = {}

    def precision_on(self, device: str, allows_tf32: bool) -> str | None:
        """The `precision` keyword, or else TF32 if the providers allow it and it can be had."""
        precision: str | None = self.settings["precision"]
        if precision is not None or not allows_tf32 or not device.startswith("cuda"):
            return precision
        needs_fp32 = (self.settings["algorithm"] or "").endswith(("lanes", "shared", "private"))
        return "tf32" if not needs_fp32 and "tf32" in _native.gpu_precisions(device) else None

    def load(
        self,
        model: str | PathLike[str] | bytes,
        device: str,
        precision: str | None,
        options: SessionOptions | None = None,
    ) -> None:
        keywords: dict[str, Any] = self.settings | fixed_sizes(options)
        keywords |= {"device": device, "precision": precision}
        self.native = _native.Session(model, **keywords, seed=current_seed())
        self.device, self.precision = device, precision

    def run(
        self,
        names: Sequence[str] | None,
        feed: Mapping[str, Any],
        options: RunOptions | None,
        buffers: Sequence[tuple[str, NDArray[Any]]] = (),
        placements: Sequence[Placement] = (),
    ) -> list[Any]:
        trace = self.trace
        if trace is None:
            return self.native.run(names, feed, options, buffers, placements, 0)[0]
        start = trace.now()
        outputs, steps = self.native.run(names, feed, options, buffers, placements, trace.room())
        trace.add_span("model_run", start, steps)
        return outputs

    def submit(self, job: Callable[[], None]) -> None:
        """Queues a job for another thread. An exception in it is logged."""
        workers = self._workers.setdefault(os.getpid(), ThreadPoolExecutor(_ASYNC_RUNS, "fewmul"))
        workers.submit(job).add_done_callback(Future.result)
