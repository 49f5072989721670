"""The inference session."""

import contextlib
import json
import os
import sys
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from os import PathLike
from typing import Any

from numpy.typing import ArrayLike, NDArray

from fewmul import _native
from fewmul._binding import IOBinding, OrtValue, content_of
from fewmul._declarations import ModelMetadata, NodeArg, node_arg
from fewmul._errors import InvalidType, InvalidValue
from fewmul._native import Error
from fewmul._options import (
    Provider,
    RunOptions,
    SessionOptions,
    choose_device,
    current_seed,
    preferences,
    provider_of,
)
from fewmul._session_options import (
    check_requests,
    fixed_sizes,
    optimized_model_path,
    profile_prefix,
)
from fewmul._trace import Trace

# A change to the pickled state, or to the keys of its settings, raises this and reads the old too.
_PICKLE_VERSION = 1

# The attributes that a pickle holds in another form, or not at all.
_UNPICKLED = (
    "_preferences",
    "_settings",
    "_device",
    "_session",
    "_sess_options",
    "_trace",
    "_write_trace",
    "_providers",
    "_provider_options",
)


class InferenceSession:
    """A model that is ready to run, from any number of threads.

    It can be pickled, with its weights and its tuned choices, so the copy needs no file.

    Args:
        path_or_bytes: An ONNX file, a compiled file from `save`, or the content of either.
        sess_options: Its `intra_op_num_threads` is the default for `threads`, and the rewritten
            graph is written to its `optimized_model_filepath`. It may fix free sizes, and ask for a
            profile.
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
        disabled_optimizers: Ignored, as are `enable_fallback` and `read_config_from_model`: they
            concern parts of ONNX Runtime that fewmul does not have.
    """

    # Pickles hold this name.
    __module__ = "fewmul"

    # Packages that are written for ONNX Runtime read these.
    _model_path: str | None = None
    _model_bytes: bytes | None = None
    _sess_options: SessionOptions | None = None

    _trace: Trace | None = None
    _write_trace: Callable[[], str | None] | None = None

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
        disabled_optimizers: Any = None,
        enable_fallback: Any = None,
        read_config_from_model: Any = None,
    ) -> None:
        if not isinstance(arch, str | PathLike | None):
            raise InvalidType(f"arch must be a name, a path or None, not {arch!r}")
        if not isinstance(tune, bool):
            raise InvalidType(f"tune must be True or False, not {tune!r}")
        names = "device", "precision", "algorithm", "fusion"
        for name, value in zip(names, (device, precision, algorithm, fusion), strict=True):
            if not isinstance(value, str | None):
                raise InvalidType(f"{name} must be str or None, not {value!r}")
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
        prefix = profile_prefix(sess_options)
        self._trace = None if prefix is None else Trace(prefix)
        self._sess_options = sess_options
        self._open(path_or_bytes)
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        if self._trace is not None:
            self._trace.add_span("session_initialization", 0)
            # A profile that nobody ends is written when the session goes.
            self._write_trace = weakref.finalize(self, self._trace.write)
        if optimized is not None:
            try:
                self._session.save_onnx(optimized)
            except Error as cause:
                raise Error(f"optimized_model_filepath: {cause}") from None

    def _open(self, model: str | PathLike[str] | bytes) -> None:
        device = self._settings["device"]
        self._load(model, choose_device(self._preferences) if device is None else device)

    def _load(self, model: str | PathLike[str] | bytes, device: str) -> None:
        keywords: dict[str, Any] = self._settings | fixed_sizes(self._sess_options)
        keywords["device"] = device
        self._session = _native.Session(model, **keywords, seed=current_seed())
        self._device = device
        # Packages that are written for ONNX Runtime read these.
        self._providers = InferenceSession.get_providers(self)
        self._provider_options = InferenceSession.get_provider_options(self)

    def __getstate__(self) -> dict[str, Any]:
        attributes = {name: own for name, own in vars(self).items() if name not in _UNPICKLED}
        return {
            "version": _PICKLE_VERSION,
            "model": self._session.to_bytes(),
            "preferences": self._preferences,
            "settings": self._settings,
            "attributes": attributes,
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
        input_feed: Mapping[str, ArrayLike | None],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """Runs the model, and returns the named outputs, or all of them for None.

        A tensor is an array, a sequence is a list, and an optional without content is None.

        Other Python threads run meanwhile, and must not write to the input arrays. One that sets
        `run_options.terminate` ends the run with an error.
        """
        return self._run(output_names, input_feed, run_options)

    def _run(
        self,
        names: Sequence[str] | None,
        feed: Mapping[str, Any],
        options: RunOptions | None,
        buffers: Sequence[tuple[str, NDArray[Any]]] = (),
    ) -> list[Any]:
        trace = self._trace
        if trace is None:
            return self._session.run(names, feed, options, buffers, 0)[0]
        start = trace.now()
        outputs, steps = self._session.run(names, feed, options, buffers, trace.room())
        trace.add_span("model_run", start, steps)
        return outputs

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, ArrayLike | None],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Starts a run on another thread, which then calls `callback(outputs, user_data, error)`.

        After a failure the outputs are empty, and otherwise the error's text is.
        """
        if not isinstance(input_feed, Mapping) or not callable(callback):
            raise InvalidType("run_async needs a dict of arrays, and a function to call")
        feed = dict(input_feed)

        def run() -> None:
            try:
                outputs, problem = self._run(output_names, feed, run_options), ""
            except Error as error:
                outputs, problem = [], str(error)
            callback(outputs, user_data, problem)

        threading.Thread(target=run, name="fewmul run_async").start()

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """As `run`, with an `OrtValue` for each input and output."""
        if not isinstance(input_dict_ort_values, Mapping):
            raise InvalidType(f"the inputs must be a dict, not {input_dict_ort_values!r}")
        feed = {name: content_of(value) for name, value in input_dict_ort_values.items()}
        return [OrtValue(output) for output in self._run(output_names, feed, run_options)]

    def io_binding(self) -> IOBinding:
        """A new binding, for `run_with_iobinding`."""
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        """Runs the model on the bound inputs. An output that has memory bound is written there."""
        if not isinstance(iobinding, IOBinding):
            raise InvalidType(f"iobinding must be an IOBinding, not {iobinding!r}")
        names, feed, buffers = iobinding._arguments()
        iobinding._keep(names, self._run(names, feed, run_options, list(buffers.items())))

    def end_profiling(self) -> str:
        """Writes the Chrome trace that `enable_profiling` asks for, and returns its path, or ""."""
        if self._write_trace is None:
            return ""
        self._trace = None
        return self._write_trace() or ""

    def get_profiling_start_time_ns(self) -> int:
        """When the trace that is being recorded began, in nanoseconds since 1970, or else 0."""
        return 0 if self._trace is None else self._trace.start_time_ns

    def count_cycles(self, input_feed: Mapping[str, ArrayLike]) -> dict[str, Any]:
        """Runs the model on the FPGA accelerator, and returns what `fewmul bench --json` counts."""
        counted: dict[str, Any] = json.loads(self._session.count_cycles_json(input_feed))
        return counted

    def get_inputs(self) -> list[NodeArg]:
        """The inputs to feed. Weights that the file lists as inputs are not among them."""
        return [node_arg(*declared) for declared in self._session.inputs()]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The weights that the file lists as inputs. `run` may be fed other values for them."""
        return [node_arg(*declared) for declared in self._session.overridable_inputs()]

    def get_outputs(self) -> list[NodeArg]:
        """The outputs, in the order that `run` returns them."""
        return [node_arg(*declared) for declared in self._session.outputs()]

    def get_providers(self) -> list[str]:
        """The provider that the session runs on."""
        return [provider_of(self._device)]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """The options that are in effect for that provider: a GPU's `device_id`, or none."""
        kind, _, number = self._device.partition(":")
        is_gpu = kind in ("cuda", "rocm")
        return {provider_of(self._device): {"device_id": number or "0"} if is_gpu else {}}

    def set_providers(
        self,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Moves the session to the first of `providers` that is available, despite `device`."""
        preferred = preferences(providers, provider_options)
        device = choose_device(preferred)
        if device != self._device:
            self._load(self._session.to_bytes(), device)
        self._preferences, self._settings = preferred, self._settings | {"device": None}

    def disable_fallback(self) -> None:
        """Does nothing: a run that fails is never repeated on another provider."""

    def enable_fallback(self) -> None:
        """Does nothing, likewise."""

    def get_session_options(self) -> SessionOptions:
        """The options that the session was made with. A pickle keeps only their threads."""
        return self._sess_options or SessionOptions(self._settings["threads"])

    def get_modelmeta(self) -> ModelMetadata:
        """The model's free-form properties, and what its file says of its origin."""
        return ModelMetadata(self._session.metadata(), *self._session.description())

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


def _count(subject: str, value: object) -> int:
    if isinstance(value, Integral) and 0 <= int(value) <= sys.maxsize:
        return int(value)
    raise InvalidValue(f"{subject} must be a whole number that is 0 or more, not {value!r}")


def _byte_count(size: object) -> int:
    count = int(size) if isinstance(size, Integral) else 0
    if isinstance(size, str) and size.isascii():
        count = _native.parse_size(size) or 0
    if count <= 0:
        raise InvalidValue(
            f"memory_limit must be a number of bytes or a size like '512M', not {size!r}"
        )
    return min(count, sys.maxsize)


def _thread_count(threads: int | None, options: SessionOptions | None) -> int:
    # The test is for the attribute, so that ONNX Runtime's own SessionOptions passes too.
    if options is not None and not hasattr(options, "intra_op_num_threads"):
        raise InvalidType(f"sess_options must be SessionOptions or None, not {options!r}")
    if threads is not None:
        return _count("threads", threads)
    return 0 if options is None else _count("intra_op_num_threads", options.intra_op_num_threads)


def _shape_lists(shapes: Mapping[str, Sequence[int]]) -> dict[str, list[int]]:
    if not isinstance(shapes, Mapping) or not all(
        isinstance(name, str) and isinstance(shape, Sequence) for name, shape in shapes.items()
    ):
        raise InvalidType(
            f"shapes must be a dict from input names to lists of sizes, not {shapes!r}"
        )
    return {name: [_count("a size", size) for size in shape] for name, shape in shapes.items()}
