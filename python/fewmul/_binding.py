"""`OrtValue` and `IOBinding`, which let a run read and write the caller's own memory."""

from __future__ import annotations

import ctypes
import itertools
import math
import operator
from collections.abc import Sequence
from numbers import Integral
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fewmul import _errors
from fewmul._declarations import NodeArg
from fewmul._errors import Fail, InvalidType, InvalidValue
from fewmul._types import CODES, numpy_type, onnx_name


def _check_device(device_type: str) -> None:
    if str(device_type).lower() != "cpu":
        problem = f"arrays on the device '{device_type}' cannot be bound; use the CPU's memory"
        raise _errors.NotImplemented(problem)


def _sizes(shape: Sequence[int] | None) -> tuple[int, ...]:
    problem = InvalidValue(f"a shape must be a list of sizes, not {shape!r}")
    try:
        sizes = tuple(map(operator.index, shape))  # type: ignore[arg-type]
    except TypeError:
        raise problem from None
    if any(size < 0 for size in sizes):
        raise problem
    return sizes


class OrtValue:
    """A tensor in the CPU's memory, or any other result of a run."""

    def __init__(self, content: Any, *, is_copy: bool = False) -> None:
        self._content, self._is_copy = content, is_copy

    @staticmethod
    def ortvalue_from_numpy(
        numpy_obj: NDArray[Any], device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """Shares the array's memory if that is aligned and C-contiguous, and copies it if not.

        A copy cannot be bound to an output, since the result would never reach the array.
        """
        _check_device(device_type)
        if not isinstance(numpy_obj, np.ndarray):
            raise InvalidType(f"an OrtValue is made from an array, not {type(numpy_obj).__name__}")
        dtype = numpy_type(numpy_obj.dtype.newbyteorder("="))
        dense = np.require(numpy_obj, dtype, ["C", "A"])
        return OrtValue(dense, is_copy=dense.size > 0 and not np.may_share_memory(dense, numpy_obj))

    @staticmethod
    def ortvalue_from_shape_and_type(
        shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        """Zeros. `element_type` is a NumPy type, or ONNX's code for one."""
        _check_device(device_type)
        return OrtValue(np.zeros(_sizes(shape), numpy_type(element_type)))

    @staticmethod
    def from_dlpack(data: Any) -> OrtValue:
        """As `ortvalue_from_numpy`, for another library's tensor or for a DLPack capsule."""
        if not hasattr(data, "__dlpack__"):
            capsule = data
            data = SimpleNamespace(__dlpack__=lambda **_: capsule)
        try:
            array = np.from_dlpack(data)
        except (BufferError, RuntimeError, TypeError, ValueError) as cause:
            raise InvalidValue(f"no tensor in the CPU's memory was given: {cause}") from cause
        return OrtValue.ortvalue_from_numpy(array)

    def numpy(self) -> NDArray[Any]:
        """The tensor, without a copy."""
        if not isinstance(self._content, np.ndarray):
            raise Fail("the value is no tensor")
        return self._content

    def shape(self) -> list[int]:
        """The size of each axis."""
        return list(self.numpy().shape)

    def data_type(self) -> str:
        """The type in ONNX Runtime's spelling, such as `tensor(float)`."""
        return f"tensor({onnx_name(self.numpy().dtype.name)})"

    def element_type(self) -> int:
        """ONNX's code for the element type."""
        return CODES[self.numpy().dtype.name]

    def data_ptr(self) -> int:
        """The address of the first element."""
        return self.numpy().ctypes.data

    def tensor_size_in_bytes(self) -> int:
        """The size of all the elements."""
        return self.numpy().nbytes

    def device_name(self) -> str:
        """Always "cpu"."""
        return "cpu"

    def has_value(self) -> bool:
        """False for an optional output without content."""
        return self._content is not None

    def is_tensor(self) -> bool:
        """Whether `numpy` has something to give."""
        return isinstance(self._content, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        """Whether it is a sequence."""
        return isinstance(self._content, list)

    def is_sparse_tensor(self) -> bool:
        """Always false."""
        return False

    def update_inplace(self, data: NDArray[Any] | OrtValue) -> None:
        """Copies in as many values of the same type."""
        own, new = self.numpy(), np.asarray(data)
        if (new.dtype, new.size) != (own.dtype, own.size) or not own.flags.writeable:
            raise InvalidValue(f"{new.dtype}{list(new.shape)} cannot be written to {self!r}")
        own[...] = new.reshape(own.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.numpy(), dtype) if copy else np.asarray(self.numpy(), dtype)

    def __dlpack__(self, **keywords: Any) -> Any:
        return self.numpy().__dlpack__(**keywords)

    def __dlpack_device__(self) -> Any:
        return self.numpy().__dlpack_device__()

    def __repr__(self) -> str:
        return f"OrtValue({self.data_type()}, {self.shape()})" if self.is_tensor() else "OrtValue"


def content_of(value: Any) -> Any:
    """What an `OrtValue` holds. Anything else stands for itself."""
    return value._content if isinstance(value, OrtValue) else value


def _array_at(address: int, element_type: Any, shape: Sequence[int] | None) -> NDArray[Any]:
    """The caller's memory as an array. The caller vouches that it is there, as in ONNX Runtime."""
    dtype, sizes = numpy_type(element_type), _sizes(shape)
    if math.prod(sizes) == 0:
        return np.empty(sizes, dtype)
    if not isinstance(address, Integral) or address <= 0 or address % dtype.alignment:
        raise InvalidValue(f"{address!r} is no address of {dtype} values")
    memory = (ctypes.c_char * (math.prod(sizes) * dtype.itemsize)).from_address(int(address))
    return np.frombuffer(memory, dtype).reshape(sizes)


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
        _check_device(device_type)
        self.bind_cpu_input(name, _array_at(buffer_ptr, element_type, shape))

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
        _check_device(device_type)
        buffer = (
            None if buffer_ptr is None else OrtValue(_array_at(buffer_ptr, element_type, shape))
        )
        self._outputs[self._known("output", name)] = buffer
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
        contents = map(content_of, self.get_outputs())
        return [own.copy() if isinstance(own, np.ndarray) else own for own in contents]

    def clear_binding_inputs(self) -> None:
        """Forgets the inputs."""
        self._inputs = {}

    def clear_binding_outputs(self) -> None:
        """Forgets the outputs."""
        self._outputs, self._results = {}, {}

    def synchronize_inputs(self) -> None:
        """Does nothing: a run reads its inputs only once it is called."""

    def synchronize_outputs(self) -> None:
        """Does nothing: a run has written its outputs when it returns."""

    def _arguments(self) -> tuple[list[str], dict[str, Any], dict[str, NDArray[Any]]]:
        """The outputs' names, the feed and the buffers for one run."""
        if not self._outputs:
            raise Fail("no output is bound")
        bound = {name: own.numpy() for name, own in self._outputs.items() if own is not None}
        # An empty array needs no memory, and would be taken to overlap whatever it was cut from.
        buffers = {name: own if own.size else own.copy() for name, own in bound.items()}
        for (first, a), (second, b) in itertools.combinations(buffers.items(), 2):
            if np.may_share_memory(a, b):
                raise InvalidValue(f"outputs '{first}' and '{second}' are bound to the same memory")

        def apart(value: Any) -> Any:
            """A recurrent state may be bound as an input and as an output at once."""
            is_array = not isinstance(value, list | tuple | None)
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
