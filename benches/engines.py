"""One adapter for each engine, set up for its best speed without rounding to 16 bits unasked.

An adapter loads a model and returns a function from an NCHW array to an NCHW array, so every
engine pays for its own changes of layout. The result may be a view that the next call overwrites.
Imports are lazy, so that a missing engine does not stop the others.
"""

import importlib
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from cases import INPUT_NAME, Array
from convert import to_mnn, to_ncnn

if TYPE_CHECKING:
    import onnxruntime

# ONNX Runtime reports usage unless this is set before it loads.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

Shape = tuple[int, ...]
Runner = Callable[[Array], Array]
# From a model, its input's shape and a number of threads.
Loader = Callable[[Path, Shape, int], Runner]


def load_fewmul(model: Path, shape: Shape, threads: int, **options: Any) -> Runner:
    import fewmul

    session = fewmul.InferenceSession(str(model), threads=threads, **options)
    return lambda array: cast(Array, session.run(None, {INPUT_NAME: array})[0])


def onnxruntime_session(
    model: Path | bytes, threads: int, settings: Mapping[str, str] | None = None
) -> "onnxruntime.InferenceSession":
    """Its defaults, which include all graph optimisations, but for the threads and `settings`."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3  # Errors only. Some models draw a warning for each weight.
    for key, value in (settings or {}).items():
        options.add_session_config_entry(key, value)
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def load_onnxruntime(
    model: Path, shape: Shape, threads: int, settings: Mapping[str, str] | None = None
) -> Runner:
    session = onnxruntime_session(model, threads, settings)
    return lambda array: cast(Array, session.run(None, {INPUT_NAME: array})[0])


def openvino_request(
    model: Path, threads: int, settings: Mapping[str, str] | None = None, in_f32: bool = True
) -> Any:
    import openvino

    config = {
        "PERFORMANCE_HINT": "LATENCY",
        # The default is bf16 wherever the CPU has it.
        **({"INFERENCE_PRECISION_HINT": "f32"} if in_f32 else {}),
        "INFERENCE_NUM_THREADS": threads,
        **(settings or {}),
    }
    return openvino.Core().compile_model(model, "CPU", config).create_infer_request()


def load_openvino(
    model: Path,
    shape: Shape,
    threads: int,
    settings: Mapping[str, str] | None = None,
    in_f32: bool = True,
) -> Runner:
    request = openvino_request(model, threads, settings, in_f32)
    return lambda array: cast(Array, request.infer(array, share_inputs=True, share_outputs=True)[0])


def load_ncnn(model: Path, shape: Shape, threads: int) -> Runner:
    import ncnn

    param, weights = to_ncnn(model, shape)
    net = ncnn.Net()
    # Set before loading, because weights are packed for one thread count and precision.
    net.opt.num_threads = threads
    net.opt.use_vulkan_compute = False
    for option in dir(net.opt):
        if option.startswith(("use_fp16", "use_bf16")):
            setattr(net.opt, option, False)
    if net.load_param(str(param)) or net.load_model(str(weights)):
        raise RuntimeError(f"ncnn cannot load {param}")
    # Such a layer crashes on memory that ncnn does not own. The first is the input itself.
    starts_in_place = net.layers()[1].support_inplace

    def run_one(array: Array) -> Array:
        view = ncnn.Mat(array[0])
        with net.create_extractor() as extractor:
            extractor.input("in0", view.clone() if starts_in_place else view)
            status, output = extractor.extract("out0")
        if status:
            raise RuntimeError(f"ncnn returned {status}")
        result = np.asarray(output)
        # pnnx drops the batch axis, but puts it back after a product of matrices.
        return result if result.ndim == array.ndim == 3 else result[None]

    def run_each(batch: Array) -> Array:
        return np.concatenate([run_one(array[None]) for array in batch])

    return run_one if shape[0] == 1 else run_each


def load_mnn(model: Path, shape: Shape, threads: int) -> Runner:
    return load_mnn_file(to_mnn(model), shape, threads)


def load_mnn_file(converted: Path, shape: Shape, threads: int) -> Runner:
    import MNN

    interpreter = MNN.Interpreter(str(converted))
    config = {"backend": "CPU", "numThread": threads, "precision": "high"}
    session = interpreter.createSession(config)
    source, sink = interpreter.getSessionInput(session), interpreter.getSessionOutput(session)
    nchw = MNN.Tensor_DimensionType_Caffe
    result = MNN.Tensor(sink.getShape(), MNN.Halide_Type_Float, nchw)

    def run(array: Array) -> Array:
        source.copyFrom(MNN.Tensor(shape, MNN.Halide_Type_Float, array, nchw))
        if status := interpreter.runSession(session):
            raise RuntimeError(f"MNN returned {status}")
        sink.copyToHostTensor(result)
        return cast(Array, result.getNumpyData())

    return run


# Each key is also the name of the engine's Python distribution.
ENGINES: dict[str, Loader] = {
    "fewmul": load_fewmul,
    "onnxruntime": load_onnxruntime,
    "openvino": load_openvino,
    "ncnn": load_ncnn,
    "mnn": load_mnn,
}
PEERS = ENGINES.keys() - {"fewmul"}

INT16, OPENVINO_DEFAULT = "fewmul int16", "openvino default"
# The settings that may multiply in 16 bits. Each name starts with its engine's.
IN_16_BITS: dict[str, Loader] = {
    INT16: partial(load_fewmul, precision="int16"),
    OPENVINO_DEFAULT: partial(load_openvino, in_f32=False),
}


def import_engine(engine: str) -> None:
    """Import it now, so that a timed load does not."""
    importlib.import_module("MNN" if engine == "mnn" else engine)
