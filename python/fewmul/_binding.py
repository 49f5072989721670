"""`IOBinding`, which lets a run read and write the caller's own memory, on the CPU or a GPU."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fewmul import _native
from fewmul._declarations import NodeArg
from fewmul._engine import Placement
from fewmul._errors import Fail, InvalidType, InvalidValue
from fewmul._native import DeviceTensor
from fewmul._values import OrtValue, content_of, gpu_named, value_at


class _Session(Protocol):
    def get_inputs(self) -> Sequence[NodeArg]: ...
    def get_overridable_initializers(self) -> Sequence[NodeArg]: ...
    def get_outputs(self) -> Sequence[NodeArg]: ...


class IOBinding:
    """The inputs and outputs of `InferenceSession.run_with_iobinding`, which stay from run to run.

    Memory that is bound by its address must outlive those runs.
    """

    def __init__(self, session: _Session) -> None:
        inputs = *session.get_inputs(), *session.get_overridable_initializers()
        self._names = {
            "input": [port.name for port in inputs],
            "output": [port.name for port in session.get_outputs()],
        }
        self._inputs: dict[str, Any] = {}
        # None stands for an output that a run allocates.
        self._outputs: dict[str, OrtValue | None] = {}
        # The GPU that such an output is allocated on, if it is.
        self._gpus: dict[str, str | None] = {}
        self._results: dict[str, OrtValue] = {}

    def _known(self, role: str, name: str) -> str:
        if name not in self._names[role]:
            known = ", ".join(map(repr, self._names[role]))
            raise InvalidValue(f"{role} {name!r} is not in the model, whose {role}s are {known}")
        return name

    def bind_cpu_input(self, name: str, arr_on_cpu: ArrayLike) -> None:
        """Has each run read this array."""
        self._inputs[self._known("input", name)] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        """Has each run read this value."""
        self.bind_cpu_input(name, content_of(ortvalue))

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """Has each run read the row-major tensor at an address."""
        gpu = gpu_named(device_type, device_id)
        self.bind_ortvalue_input(name, value_at(gpu, buffer_ptr, element_type, shape))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """Has each run write an output into this value, which must have its type and shape."""
        if not isinstance(ortvalue, OrtValue):
            raise InvalidType(f"an output is bound to an OrtValue, not {type(ortvalue).__name__}")
        if ortvalue._is_copy:
            raise InvalidValue(f"output {name!r} needs an array that is aligned and C-contiguous")
        self._outputs[self._known("output", name)] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Has each run write an output to an address. Without one, the first run allocates it.

        Later runs write to the same memory, until the shape changes or this is called again.
        """
        gpu = gpu_named(device_type, device_id)
        buffer = None if buffer_ptr is None else value_at(gpu, buffer_ptr, element_type, shape)
        self._outputs[self._known("output", name)], self._gpus[name] = buffer, gpu
        self._results.pop(name, None)

    def get_outputs(self) -> list[OrtValue]:
        """The outputs of the last run, in the order in which they were bound."""
        if not self._outputs:
            raise Fail("no output is bound")
        return [
            buffer or self._results.get(name, OrtValue(None))
            for name, buffer in self._outputs.items()
        ]

    def copy_outputs_to_cpu(self) -> list[Any]:
        """Copies of the outputs, which no later run changes."""
        return [_copy_on_cpu(content_of(own)) for own in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        """Forgets the inputs."""
        self._inputs = {}

    def clear_binding_outputs(self) -> None:
        """Forgets the outputs."""
        self._outputs, self._gpus, self._results = {}, {}, {}

    def synchronize_inputs(self) -> None:
        """Waits for all the work of the GPUs that inputs lie on, on whichever stream.

        A run waits by itself only for the default stream, and for a DLPack producer's.
        """
        _synchronize(self._inputs.values())

    def synchronize_outputs(self) -> None:
        """Does the same for the outputs. A run's own work is over when it returns."""
        _synchronize(map(content_of, [*self._outputs.values(), *self._results.values()]))

    def _placements(self) -> list[Placement]:
        """The outputs that go to a GPU."""
        placements: list[Placement] = []
        for name, value in self._outputs.items():
            if isinstance(bound := content_of(value), DeviceTensor):
                placements.append((name, bound, None))
            elif value is None and self._gpus[name] is not None:
                last = content_of(self._results.get(name))
                placements.append(
                    (name, last if isinstance(last, DeviceTensor) else None, self._gpus[name])
                )
        return placements

    def _arguments(self) -> tuple[list[str], dict[str, Any], dict[str, NDArray[Any]]]:
        """The outputs' names, the feed and the CPU's buffers for one run."""
        if not self._outputs:
            raise Fail("no output is bound")
        bound = {
            name: own.numpy()
            for name, own in self._outputs.items()
            if own is not None and own.device_name() == "cpu"
        }
        # An empty array needs no memory, and would be taken to overlap whatever it was cut from.
        buffers = {name: own if own.size else own.copy() for name, own in bound.items()}
        for (first, a), (second, b) in itertools.combinations(buffers.items(), 2):
            if np.may_share_memory(a, b):
                raise InvalidValue(f"outputs '{first}' and '{second}' are bound to the same memory")

        def apart(value: Any) -> Any:
            """A recurrent state may be bound as an input and as an output at once."""
            if not buffers:
                return value
            is_array = not isinstance(value, list | tuple | None) and not _native.is_on_gpu(value)
            overlaps = is_array and any(np.may_share_memory(value, own) for own in buffers.values())
            return np.asarray(value).copy() if overlaps else value

        return (
            list(self._outputs),
            {name: apart(own) for name, own in self._inputs.items()},
            buffers,
        )

    def _keep(self, names: list[str], results: list[Any]) -> None:
        for name, new in zip(names, results, strict=True):
            # Another binding may have the last result as its input, by its address.
            old = content_of(self._results.get(name))
            both = isinstance(old, np.ndarray) and isinstance(new, np.ndarray)
            if both and (old.dtype, old.shape) == (new.dtype, new.shape):
                old[...] = new
            else:
                self._results[name] = OrtValue(new)


def _copy_on_cpu(content: Any) -> Any:
    if isinstance(content, DeviceTensor):
        return content.numpy()
    return content.copy() if isinstance(content, np.ndarray) else content


def _synchronize(contents: Iterable[Any]) -> None:
    for gpu in {own.device for own in contents if isinstance(own, DeviceTensor)}:
        _native.synchronize(gpu)
