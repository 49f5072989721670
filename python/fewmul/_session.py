"""The inference session, and what it says about its model."""

import contextlib
import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from os import PathLike
from typing import Any

from numpy.typing import ArrayLike, NDArray

from fewmul import _native
from fewmul._native import Error
from fewmul._options import (
    Provider,
    RunOptions,
    SessionOptions,
    choose_device,
    preferences,
    provider_of,
)
from fewmul._session_options import check_requests, optimized_model_path

# A change to the pickled state, or to the keys of its settings, raises this and reads the old too.
_PICKLE_VERSION = 1

# Where ONNX's name for an element type is not NumPy's.
_ONNX_TYPE_NAMES = {"float32": "float", "float64": "double"}


@dataclass(frozen=True)
class NodeArg:
    """An input or an output, as the model declares it."""

    name: str
    type: str
    """In ONNX Runtime's spelling, such as `tensor(float)`."""
    shape: list[int | str | None]
    """A free size is its name, or None. The list is empty if the model declares no shape."""


@dataclass(frozen=True)
class ModelMetadata:
    """What the model's file says about the model."""

    custom_metadata_map: dict[str, str]


class InferenceSession:
    """A model that is ready to run, from any number of threads.

    It can be pickled, with its weights and its tuned choices, so the copy needs no file.

    Args:
        path_or_bytes: An ONNX file, a compiled file from `save`, or the content of either.
        sess_options: Its `intra_op_num_threads` is the default for `threads`, and the rewritten
            graph is written to its `optimized_model_filepath`.
        providers: An order of preference. One that is not available gives a warning.
        provider_options: Only a GPU's `device_id` has an effect.
        device: "cpu", "reference", "cuda[:N]", "rocm[:N]", "gpu-emulator", "fpga-sim",
            "fpga-rtl" or "fpga". A demand, which overrides `providers`.
        threads: The number of threads. The default, or 0, is one for each core.
        precision: "fp32", on the CPU "int16", or on a GPU "fp16".
        algorithm: The convolution algorithm, such as "direct" or "winograd". The default, "auto",
            lets the cost model choose for each layer. A compiled file has its own default.
        fusion: How nodes are grouped into steps: "search", the default, "greedy" or "none". A
            compiled file has its own default.
        memory_limit: Bytes, or a size such as "512M". The plan gives up speed to stay within it,
            and a load or run that cannot is refused. The default is the memory of the machine or
            container.
        tune: Whether to time the promising algorithms, rather than trust the cost model. That takes
            seconds for each of the first four sets of input shapes.
        arch: The FPGA accelerator: "k26", the default, "zu2", "zu9", "ecp5" or a TOML file.
    """

    # Pickles hold this name.
    __module__ = "fewmul"

    def __init__(
        self,
        path_or_bytes: str | PathLike[str] | bytes | bytearray | memoryview,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        device: str | None = None,
        threads: int | None = None,
        precision: str | None = None,
        algorithm: str | None = None,
        fusion: str | None = None,
        memory_limit: int | str | None = None,
        tune: bool = False,
        arch: str | PathLike[str] | None = None,
    ) -> None:
        if not isinstance(arch, str | PathLike | None):
            raise Error(f"arch must be a name, a path or None, not {arch!r}")
        if not isinstance(tune, bool):
            raise Error(f"tune must be True or False, not {tune!r}")
        names = "device", "precision", "algorithm", "fusion"
        for name, value in zip(names, (device, precision, algorithm, fusion), strict=True):
            if not isinstance(value, str | None):
                raise Error(f"{name} must be str or None, not {value!r}")
        if isinstance(path_or_bytes, bytearray | memoryview):
            path_or_bytes = bytes(path_or_bytes)
        self._preferences = [] if device is not None else preferences(providers, provider_options)
        self._settings: dict[str, Any] = {
            "device": device,
            "threads": _thread_count(threads, sess_options),
            "precision": precision,
            "algorithm": algorithm,
            "fusion": fusion,
            "memory_limit": None if memory_limit is None else _byte_count(memory_limit),
            "tune": tune,
            "arch_toml": None if arch is None else _native.architecture_toml(arch),
        }
        check_requests(sess_options)
        optimized = optimized_model_path(sess_options)
        self._open(path_or_bytes)
        if optimized is not None:
            try:
                self._session.save_onnx(optimized)
            except Error as cause:
                raise Error(f"optimized_model_filepath: {cause}") from None

    def _open(self, model: str | PathLike[str] | bytes) -> None:
        device = self._settings["device"]
        if device is None:
            device = choose_device(self._preferences)
        self._provider = provider_of(device)
        self._session = _native.Session(model, **self._settings | {"device": device})

    def __getstate__(self) -> dict[str, Any]:
        own = "_preferences", "_settings", "_provider", "_session"
        return {
            "version": _PICKLE_VERSION,
            "model": self._session.to_bytes(),
            "preferences": self._preferences,
            "settings": self._settings,
            "attributes": {name: value for name, value in vars(self).items() if name not in own},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] > _PICKLE_VERSION:
            raise Error("the session was pickled by a later release; upgrade fewmul")
        vars(self).update(state["attributes"])
        self._preferences, self._settings = state["preferences"], state["settings"]
        self._open(state["model"])

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, ArrayLike],
        run_options: RunOptions | None = None,
    ) -> list[NDArray[Any]]:
        """Runs the model, and returns the named outputs, or all of them for None.

        Other Python threads run meanwhile, and must not write to the input arrays. One that sets
        `run_options.terminate` ends the run with an error.
        """
        return self._session.run(output_names, input_feed, run_options)

    def count_cycles(self, input_feed: Mapping[str, ArrayLike]) -> dict[str, Any]:
        """Runs the model on the FPGA accelerator, and returns what `fewmul bench --json` counts."""
        counted: dict[str, Any] = json.loads(self._session.count_cycles_json(input_feed))
        return counted

    def get_inputs(self) -> list[NodeArg]:
        """The inputs to feed. Weights that the file lists as inputs are not among them."""
        return [_node_arg(*declared) for declared in self._session.inputs()]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The weights that the file lists as inputs. `run` may be fed other values for them."""
        return [_node_arg(*declared) for declared in self._session.overridable_inputs()]

    def get_outputs(self) -> list[NodeArg]:
        """The outputs, in the order that `run` returns them."""
        return [_node_arg(*declared) for declared in self._session.outputs()]

    def get_providers(self) -> list[str]:
        """The provider that the session runs on."""
        return [self._provider]

    def get_modelmeta(self) -> ModelMetadata:
        """The model's free-form properties."""
        return ModelMetadata(self._session.metadata())

    def explain(self, shapes: Mapping[str, Sequence[int]] | None = None) -> dict[str, Any]:
        """Describes the plan, as `fewmul explain --json` does.

        It is the plan for `shapes`, which maps input names to sizes, or else the last one run.
        Before any run, a free batch size is 1, and other free sizes leave `steps` empty.
        """
        if shapes is not None:
            self._session.prepare(_shape_lists(shapes))
        elif not self._explanation()["steps"]:
            with contextlib.suppress(Error):
                self._session.prepare({})
        return self._explanation()

    def save(self, path: str | PathLike[str]) -> None:
        """Writes a compiled file, as `fewmul compile` does, which loads wherever a model does.

        It holds the choices for the shapes that have been run or explained. It appears whole or not
        at all, and never replaces a model.
        """
        self._session.save(path)

    def _explanation(self) -> dict[str, Any]:
        explanation: dict[str, Any] = json.loads(self._session.explain_json())
        return explanation


def _node_arg(name: str, dtype: str, shape: list[int | str | None] | None) -> NodeArg:
    return NodeArg(name, f"tensor({_ONNX_TYPE_NAMES.get(dtype, dtype)})", shape or [])


def _count(subject: str, value: object) -> int:
    if isinstance(value, Integral) and 0 <= int(value) <= sys.maxsize:
        return int(value)
    raise Error(f"{subject} must be a whole number that is 0 or more, not {value!r}")


def _byte_count(size: object) -> int:
    count = int(size) if isinstance(size, Integral) else 0
    if isinstance(size, str) and size.isascii():
        count = _native.parse_size(size) or 0
    if count <= 0:
        raise Error(f"memory_limit must be a number of bytes or a size like '512M', not {size!r}")
    return min(count, sys.maxsize)


def _thread_count(threads: int | None, options: SessionOptions | None) -> int:
    # The test is for the attribute, so that ONNX Runtime's own SessionOptions passes too.
    if options is not None and not hasattr(options, "intra_op_num_threads"):
        raise Error(f"sess_options must be SessionOptions or None, not {options!r}")
    if threads is not None:
        return _count("threads", threads)
    return 0 if options is None else _count("intra_op_num_threads", options.intra_op_num_threads)


def _shape_lists(shapes: Mapping[str, Sequence[int]]) -> dict[str, list[int]]:
    if not isinstance(shapes, Mapping) or not all(
        isinstance(name, str) and isinstance(shape, Sequence) for name, shape in shapes.items()
    ):
        raise Error(f"shapes must be a dict from input names to lists of sizes, not {shapes!r}")
    return {name: [_count("a size", size) for size in shape] for name, shape in shapes.items()}
