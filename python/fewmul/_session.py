"""The inference session."""

import contextlib
import json
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from os import PathLike
from typing import Any

from numpy.typing import ArrayLike

from fewmul import _native
from fewmul._binding import IOBinding
from fewmul._declarations import ModelMetadata, NodeArg, node_arg
from fewmul._engine import Engine
from fewmul._errors import Fail, InvalidType, InvalidValue
from fewmul._native import Error
from fewmul._options import (
    Provider,
    RunOptions,
    SessionOptions,
    allows_tf32,
    choose_device,
    preferences,
    provider_of,
)
from fewmul._session_options import (
    check_requests,
    optimized_model_path,
    profile_prefix,
)
from fewmul._trace import Trace
from fewmul._values import OrtValue, content_of

# A change to the pickled state, or to the keys of its settings, raises this and reads the old too.
_PICKLE_VERSION = 2

# The attributes that a pickle holds in another form, or not at all.
_UNPICKLED = "_fewmul", "_sess_options", "_providers", "_provider_options"

# They concern parts of ONNX Runtime that fewmul does not have.
_ONNX_RUNTIME_KEYWORDS = {"disabled_optimizers", "enable_fallback", "read_config_from_model"}


class InferenceSession:
    """A model that is ready to run, from any number of threads.

    It can be pickled, with its weights and its tuned choices, so the copy needs no file.

    Args:
        path_or_bytes: An ONNX file, a compiled file from `save`, or the content of either.
        sess_options: Its `intra_op_num_threads` is the default for `threads`, and the rewritten
            graph is written to its `optimized_model_filepath`. It may fix free sizes, and ask for a
            profile.
        providers: An order of preference. One that is not available gives a warning.
        provider_options: Only a GPU's `device_id` and CUDA's `use_tf32` have an effect. That is 0
            unless it is given, and `precision` overrides it.
        device: "cpu", "reference", "cuda[:N]", "rocm[:N]", "gpu-emulator", "fpga-sim",
            "fpga-rtl" or "fpga". A demand, which overrides `providers`.
        threads: The number of threads. The default, or 0, is one for each core.
        precision: "fp32", on the CPU "int16", or on a GPU "tf32" or "fp16".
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
        ignored: As in ONNX Runtime, any other keyword is accepted. It gives a warning, unless it is
            `disabled_optimizers`, `enable_fallback` or `read_config_from_model`.
    """

    # Pickles hold this name.
    __module__ = "fewmul"

    # Packages that are written for ONNX Runtime read these.
    _model_path: str | None = None
    _sess_options: SessionOptions | None = None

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
        **ignored: Any,
    ) -> None:
        for name in sorted(ignored.keys() - _ONNX_RUNTIME_KEYWORDS):
            warnings.warn(f"the keyword '{name}' has no effect", stacklevel=2)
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
        preferred = [] if device is not None else preferences(providers, provider_options)
        settings = {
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
        use_tf32 = device is None and allows_tf32(providers, provider_options)
        engine = self._fewmul = Engine(settings, preferred, use_tf32)
        engine.trace = None if prefix is None else Trace(prefix)
        self._sess_options = sess_options
        self.__open(path_or_bytes)
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        if engine.trace is not None:
            engine.trace.add_span("session_initialization", 0)
            # A profile that nobody ends is written when the session goes.
            engine.write_trace = weakref.finalize(self, engine.trace.write)
        if optimized is not None:
            try:
                engine.native.save_onnx(optimized)
            except Error as cause:
                raise Fail(f"optimized_model_filepath: {cause}") from None

    def __open(self, model: str | PathLike[str] | bytes) -> None:
        engine = self._fewmul
        demanded = engine.settings["device"]
        device = choose_device(engine.preferences) if demanded is None else demanded
        engine.load(
            model, device, engine.precision_on(device, engine.allows_tf32), self._sess_options
        )
        self.__publish_providers()

    def __publish_providers(self) -> None:
        """Sets the attributes that packages which are written for ONNX Runtime read."""
        self._providers = InferenceSession.get_providers(self)
        self._provider_options = InferenceSession.get_provider_options(self)

    def __getstate__(self) -> dict[str, Any]:
        attributes = {name: own for name, own in vars(self).items() if name not in _UNPICKLED}
        return {
            "version": _PICKLE_VERSION,
            "model": self._fewmul.native.to_bytes(),
            "preferences": self._fewmul.preferences,
            "allows_tf32": self._fewmul.allows_tf32,
            "settings": self._fewmul.settings,
            "attributes": attributes,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] > _PICKLE_VERSION:
            raise Fail("the session was pickled by a later release; upgrade fewmul")
        vars(self).update(state["attributes"])
        self._fewmul = Engine(
            state["settings"], state["preferences"], state.get("allows_tf32", False)
        )
        self.__open(state["model"])

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, ArrayLike | None],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """Runs the model, and returns the named outputs, or all of them for None.

        A tensor is an array, a sequence is a list, and an optional without content is None.
        An input may also lie on a GPU, as an `OrtValue` or any DLPack producer.

        Other Python threads run meanwhile, and must not write to the input arrays. One that sets
        `run_options.terminate` ends the run with an error.
        """
        return self._fewmul.run(output_names, input_feed, run_options)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, ArrayLike | None],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Queues a run for another thread, which then calls `callback(outputs, user_data, error)`.

        After a failure the outputs are empty, and otherwise the error's text is.
        """
        if not isinstance(input_feed, Mapping) or not callable(callback):
            raise InvalidType("run_async needs a dict of arrays, and a function to call")
        feed = dict(input_feed)

        def run() -> None:
            try:
                outputs, problem = self._fewmul.run(output_names, feed, run_options), ""
            except Error as error:
                outputs, problem = [], str(error)
            callback(outputs, user_data, problem)

        self._fewmul.submit(run)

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
        return [OrtValue(output) for output in self._fewmul.run(output_names, feed, run_options)]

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
        targets = list(buffers.items()), iobinding._placements()
        iobinding._keep(names, self._fewmul.run(names, feed, run_options, *targets))

    def end_profiling(self) -> str:
        """Writes the Chrome trace that `enable_profiling` asks for, and returns its path, or ""."""
        if self._fewmul.write_trace is None:
            return ""
        self._fewmul.trace = None
        return self._fewmul.write_trace() or ""

    def get_profiling_start_time_ns(self) -> int:
        """When the trace that is being recorded began, in nanoseconds since 1970, or else 0."""
        return 0 if self._fewmul.trace is None else self._fewmul.trace.start_time_ns

    def count_cycles(self, input_feed: Mapping[str, ArrayLike]) -> dict[str, Any]:
        """Runs the model on the FPGA accelerator, and returns what `fewmul bench --json` counts."""
        counted: dict[str, Any] = json.loads(self._fewmul.native.count_cycles_json(input_feed))
        return counted

    def get_inputs(self) -> list[NodeArg]:
        """The inputs to feed. Weights that the file lists as inputs are not among them."""
        return [node_arg(*declared) for declared in self._fewmul.native.inputs()]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The weights that the file lists as inputs. `run` may be fed other values for them."""
        return [node_arg(*declared) for declared in self._fewmul.native.overridable_inputs()]

    def get_outputs(self) -> list[NodeArg]:
        """The outputs, in the order that `run` returns them."""
        return [node_arg(*declared) for declared in self._fewmul.native.outputs()]

    def get_providers(self) -> list[str]:
        """The provider that the session runs on."""
        return [provider_of(self._fewmul.device)]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """The options that are in effect for that provider: a GPU's `device_id` and `use_tf32`."""
        kind, _, number = self._fewmul.device.partition(":")
        options = {"device_id": number or "0"} if kind in ("cuda", "rocm") else {}
        if kind == "cuda" and self._fewmul.precision == "tf32":
            options["use_tf32"] = "1"
        return {provider_of(self._fewmul.device): options}

    def set_providers(
        self,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Moves the session to the first of `providers` that is available, despite `device`."""
        preferred = preferences(providers, provider_options)
        device = choose_device(preferred)
        engine = self._fewmul
        use_tf32 = allows_tf32(providers, provider_options)
        precision = engine.precision_on(device, use_tf32)
        if (device, precision) != (engine.device, engine.precision):
            engine.load(engine.native.to_bytes(), device, precision)
            self.__publish_providers()
        engine.preferences, engine.settings = preferred, engine.settings | {"device": None}
        engine.allows_tf32 = use_tf32

    def disable_fallback(self) -> None:
        """Does nothing: a run that fails is never repeated on another provider."""

    def enable_fallback(self) -> None:
        """Does nothing, likewise."""

    def get_session_options(self) -> SessionOptions:
        """The options that the session was made with. A pickle keeps only their threads."""
        return self._sess_options or SessionOptions(self._fewmul.settings["threads"])

    def get_modelmeta(self) -> ModelMetadata:
        """The model's free-form properties, and what its file says of its origin."""
        return ModelMetadata(self._fewmul.native.metadata(), *self._fewmul.native.description())

    def explain(self, shapes: Mapping[str, Sequence[int]] | None = None) -> dict[str, Any]:
        """Describes the plan, as `fewmul explain --json` does.

        It is the plan for `shapes`, which maps input names to sizes, or else the last one run.
        Before any run, a free batch size is 1, and other free sizes leave `steps` empty.
        """
        if shapes is not None:
            self._fewmul.native.prepare(_shape_lists(shapes))
        elif not self.__explanation()["steps"]:
            with contextlib.suppress(Error):
                self._fewmul.native.prepare({})
        return self.__explanation()

    def save(self, path: str | PathLike[str]) -> None:
        """Writes a compiled file, as `fewmul compile` does, which loads wherever a model does.

        It holds the choices for the shapes that have been run or explained. It appears whole or not
        at all, and never replaces a model.
        """
        self._fewmul.native.save(path)

    def __explanation(self) -> dict[str, Any]:
        explanation: dict[str, Any] = json.loads(self._fewmul.native.explain_json())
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
