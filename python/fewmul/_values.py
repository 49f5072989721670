"""`OrtValue`, which holds a tensor in the CPU's memory or in a GPU's."""

from __future__ import annotations

import ctypes
import functools
import math
import operator
import sys
from collections.abc import Sequence
from numbers import Integral
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewmul import _errors, _native
from fewmul._errors import Fail, InvalidType, InvalidValue
from fewmul._native import DeviceTensor
from fewmul._types import CODES, numpy_type, onnx_name

# ONNX Runtime and PyTorch call AMD's GPUs "cuda" too.
_GPU_KINDS = {
    "cuda": ("cuda", "rocm"),
    "gpu": ("cuda", "rocm"),
    "rocm": ("rocm",),
    "gpu-emulator": ("gpu-emulator",),
}


@functools.cache
def _available_kind(device_type: str) -> str:
    problems = []
    for kind in _GPU_KINDS.get(device_type, ()):
        if (problem := _native.device_problem(kind)) is None:
            return kind
        problems.append(problem)
    problems.append(f"choose from cpu, {', '.join(_GPU_KINDS)}")
    raise _errors.NotImplemented(f"there is no memory on the device '{device_type}': {problems[0]}")


def gpu_named(device_type: str, device_id: int) -> str | None:
    """fewmul's name for the GPU that ONNX Runtime describes so, or None for the CPU."""
    if str(device_type).lower() == "cpu":
        return None
    kind = _available_kind(str(device_type).lower())
    if not isinstance(device_id, Integral) or device_id < 0:
        raise InvalidValue(f"a device's number must be 0 or more, not {device_id!r}")
    return kind if kind == "gpu-emulator" else f"{kind}:{device_id}"


def _sizes(shape: Sequence[int] | None) -> tuple[int, ...]:
    problem = InvalidValue(f"a shape must be a list of sizes, not {shape!r}")
    try:
        sizes = tuple(map(operator.index, shape))  # type: ignore[arg-type]
    except TypeError:
        raise problem from None
    if not all(0 <= size <= sys.maxsize for size in sizes):
        raise problem
    return sizes


def _dense(array: NDArray[Any]) -> NDArray[Any]:
    return np.require(array, numpy_type(array.dtype.newbyteorder("=")), ["C", "A"])


class OrtValue:
    """A tensor in the CPU's memory or in a GPU's, or any other result of a run."""

    def __init__(self, content: Any, *, is_copy: bool = False) -> None:
        self._content, self._is_copy = content, is_copy

    @staticmethod
    def ortvalue_from_numpy(
        numpy_obj: NDArray[Any], device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """Shares the array's memory if that is aligned and C-contiguous, and copies it if not.

        A copy cannot be bound to an output, since the result would never reach the array.
        On a GPU, the value has memory of its own, which can be bound to one.
        """
        gpu = gpu_named(device_type, device_id)
        if not isinstance(numpy_obj, np.ndarray):
            raise InvalidType(f"an OrtValue is made from an array, not {type(numpy_obj).__name__}")
        dense = _dense(numpy_obj)
        if gpu is not None:
            tensor = DeviceTensor(gpu, dense.dtype.name, dense.shape)
            tensor.write(dense)
            return OrtValue(tensor)
        return OrtValue(dense, is_copy=dense.size > 0 and not np.may_share_memory(dense, numpy_obj))

    @staticmethod
    def ortvalue_from_shape_and_type(
        shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        """Zeros. `element_type` is a NumPy type, or ONNX's code for one."""
        zeros = np.zeros(_sizes(shape), numpy_type(element_type))
        return OrtValue.ortvalue_from_numpy(zeros, device_type, device_id)

    @staticmethod
    def from_dlpack(data: Any) -> OrtValue:
        """As `ortvalue_from_numpy`, for another library's tensor or for a DLPack capsule.

        A tensor on a GPU stays there, and is shared likewise.
        """
        if _native.is_on_gpu(data):
            try:
                tensor, is_copy = DeviceTensor.from_dlpack(data)
            except (BufferError, TypeError, ValueError) as cause:
                raise InvalidValue(f"the tensor cannot be shared: {cause}") from cause
            return OrtValue(tensor, is_copy=is_copy)
        if not hasattr(data, "__dlpack__"):
            capsule = data
            data = SimpleNamespace(__dlpack__=lambda **_: capsule)
        try:
            array = np.from_dlpack(data)
        except (BufferError, RuntimeError, TypeError, ValueError) as cause:
            raise InvalidValue(f"no tensor on the CPU or a GPU was given: {cause}") from cause
        return OrtValue.ortvalue_from_numpy(array)

    def _tensor(self) -> NDArray[Any] | DeviceTensor:
        if not isinstance(self._content, np.ndarray | DeviceTensor):
            raise Fail("the value is no tensor")
        return self._content

    def numpy(self) -> NDArray[Any]:
        """The tensor: itself on the CPU, and a copy if it is on a GPU."""
        tensor = self._tensor()
        return tensor.numpy() if isinstance(tensor, DeviceTensor) else tensor

    def shape(self) -> list[int]:
        """The size of each axis."""
        return list(self._tensor().shape)

    def data_type(self) -> str:
        """The type in ONNX Runtime's spelling, such as `tensor(float)`."""
        return f"tensor({onnx_name(self._tensor().dtype.name)})"

    def element_type(self) -> int:
        """ONNX's code for the element type."""
        return CODES[self._tensor().dtype.name]

    def data_ptr(self) -> int:
        """The address of the first element, in its device's memory."""
        tensor = self._tensor()
        return tensor.address if isinstance(tensor, DeviceTensor) else tensor.ctypes.data

    def tensor_size_in_bytes(self) -> int:
        """The size of all the elements."""
        return math.prod(self.shape()) * self._tensor().dtype.itemsize

    def device_name(self) -> str:
        """Where it lies: "cpu", "cuda", "rocm" or "gpu-emulator"."""
        is_on_gpu = isinstance(self._content, DeviceTensor)
        return self._content.device.partition(":")[0] if is_on_gpu else "cpu"

    def has_value(self) -> bool:
        """False for an optional output without content."""
        return self._content is not None

    def is_tensor(self) -> bool:
        """Whether `numpy` has something to give."""
        return isinstance(self._content, np.ndarray | DeviceTensor)

    def is_tensor_sequence(self) -> bool:
        """Whether it is a sequence."""
        return isinstance(self._content, list)

    def is_sparse_tensor(self) -> bool:
        """Always false."""
        return False

    def update_inplace(self, data: NDArray[Any] | OrtValue) -> None:
        """Copies in as many values of the same type, from the CPU or from any GPU."""
        own, new = self._tensor(), content_of(data)
        new = OrtValue.from_dlpack(new)._tensor() if _native.is_on_gpu(new) else np.asarray(new)
        is_writable = own.is_writable if isinstance(own, DeviceTensor) else own.flags.writeable
        suits = (new.dtype, math.prod(new.shape)) == (own.dtype, math.prod(own.shape))
        if not suits or not is_writable:
            raise InvalidValue(f"{new.dtype}{list(new.shape)} cannot be written to {self!r}")
        if isinstance(own, DeviceTensor):
            own.write(new if isinstance(new, DeviceTensor) else _dense(new))
        else:
            own[...] = OrtValue(new).numpy().reshape(own.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False and isinstance(self._content, DeviceTensor):
            raise InvalidValue("a tensor on a GPU becomes an array only by a copy")
        return np.array(self.numpy(), dtype) if copy else np.asarray(self.numpy(), dtype)

    def __dlpack__(self, **keywords: Any) -> Any:
        return self._tensor().__dlpack__(**keywords)

    def __dlpack_device__(self) -> Any:
        return self._tensor().__dlpack_device__()

    def __repr__(self) -> str:
        return f"OrtValue({self.data_type()}, {self.shape()})" if self.is_tensor() else "OrtValue"


def content_of(value: Any) -> Any:
    """What an `OrtValue` holds. Anything else stands for itself."""
    return value._content if isinstance(value, OrtValue) else value


def value_at(
    gpu: str | None, address: int, element_type: Any, shape: Sequence[int] | None
) -> OrtValue:
    """The caller's memory as a value. The caller vouches that it is there, as in ONNX Runtime."""
    dtype, sizes = numpy_type(element_type), _sizes(shape)
    if math.prod(sizes) == 0:
        return OrtValue(
            np.empty(sizes, dtype) if gpu is None else DeviceTensor(gpu, dtype.name, sizes)
        )
    if not isinstance(address, Integral) or not 0 < address < 1 << 64 or address % dtype.alignment:
        raise InvalidValue(f"{address!r} is no address of {dtype} values")
    if gpu is not None:
        return OrtValue(DeviceTensor.at(gpu, dtype.name, sizes, int(address)))
    memory = (ctypes.c_char * (math.prod(sizes) * dtype.itemsize)).from_address(int(address))
    return OrtValue(np.frombuffer(memory, dtype).reshape(sizes))
