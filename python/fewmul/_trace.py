"""Records a session's runs in the Chrome trace format, with ONNX Runtime's names for the events."""

import itertools
import json
import os
import threading
import time
from collections.abc import Iterable
from typing import Any

from fewmul._errors import Fail

# As in ONNX Runtime. Later events are dropped, so that a service does not grow without end.
_MOST_EVENTS = 1_000_000

# A step's nodes, operators, algorithm and device, its start within the run and its length in ns.
Step = tuple[list[str], list[str], str, str, int, int]


class Trace:
    """The events since a session began to load."""

    def __init__(self, prefix: str) -> None:
        self.start_time_ns = time.time_ns()
        self._origin, self._process = time.perf_counter_ns(), os.getpid()
        # The current folder may change before the file is written.
        self._stem = os.path.abspath(f"{prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}")
        self._events: list[dict[str, Any]] = []

    def now(self) -> int:
        """The nanoseconds since the trace began."""
        return time.perf_counter_ns() - self._origin

    def room(self) -> int:
        """How many more events are kept."""
        return max(_MOST_EVENTS - len(self._events), 0)

    def _add(self, category: str, name: str, start: int, length: int, **details: Any) -> None:
        event = {"cat": category, "name": name, "ph": "X", "ts": start / 1e3, "dur": length / 1e3}
        if self.room():
            where = {"pid": self._process, "tid": threading.get_native_id()}
            self._events.append(event | where | {"args": details})

    def add_span(self, name: str, start: int, steps: Iterable[Step] = ()) -> None:
        """Adds what has lasted from `start` until now, and the steps within it."""
        length = self.now() - start
        for nodes, operators, algorithm, device, offset, own_length in steps:
            details = {"op_name": "+".join(operators), "algorithm": algorithm, "device": device}
            title = f"{nodes[0] if nodes else algorithm}_kernel_time"
            self._add("Node", title, start + offset, own_length, nodes=nodes, **details)
        self._add("Session", name, start, length)

    def write(self) -> str:
        """Writes a new file, and returns its path. A forked child leaves that to its parent."""
        if os.getpid() != self._process:
            return ""
        for attempt in itertools.count(1):
            path = f"{self._stem}{f'_{attempt}' if attempt > 1 else ''}.json"
            try:
                with open(path, "x", encoding="utf-8") as file:
                    json.dump(self._events, file)
                break
            except FileExistsError:
                continue
            except OSError as cause:
                raise Fail(f"cannot write the profile '{path}': {cause.strerror}") from cause
        return path
