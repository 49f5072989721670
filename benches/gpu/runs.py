"""Checks warm runs, and tensors that stay on the device, against a session's first run.

That run launches each kernel by itself, on the host's own memory. The kernels are the same and
have no atomics, so every other way has to give the same bits.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import onnx
from cases import INPUT_NAME, Array

import fewmul
from gpu.results import OK, Record, failed
from gpu.settings import Gpu

# Each run has other values, so that no earlier result passes. The larger batch moves the arena.
_BATCHES = (1, 1, 1, 2, 2, 2, 1, 1)

Way = Callable[[fewmul.InferenceSession, Sequence[Array], Gpu], Iterator[Array]]


def on_device(array: Array, gpu: Gpu) -> fewmul.OrtValue:
    return fewmul.OrtValue.ortvalue_from_numpy(array, *gpu.place)


def graph(session: fewmul.InferenceSession, inputs: Sequence[Array], gpu: Gpu) -> Iterator[Array]:
    return (session.run(None, {INPUT_NAME: own})[0] for own in inputs)


def io_binding(
    session: fewmul.InferenceSession, inputs: Sequence[Array], gpu: Gpu
) -> Iterator[Array]:
    binding = session.io_binding()
    binding.bind_output(session.get_outputs()[0].name, *gpu.place)
    for own in inputs:
        value = on_device(own, gpu)
        binding.bind_input(INPUT_NAME, *gpu.place, own.dtype, own.shape, value.data_ptr())
        session.run_with_iobinding(binding)
        yield binding.copy_outputs_to_cpu()[0]


def dlpack(session: fewmul.InferenceSession, inputs: Sequence[Array], gpu: Gpu) -> Iterator[Array]:
    for own in inputs:
        shared = fewmul.OrtValue.from_dlpack(on_device(own, gpu).__dlpack__())
        yield session.run(None, {INPUT_NAME: shared})[0]


def _model() -> bytes:
    text = f"""<ir_version: 10, opset_import: ["": 21]>
    main (float[n, 8, h, w] {INPUT_NAME}) => (float[n, 8, h, w] y) {{
        wide = Conv<pads = [1, 1, 1, 1]>({INPUT_NAME}, first)
        positive = Relu(wide)
        y = Conv(positive, second)
    }}"""
    model = onnx.parser.parse_model(text)
    for name, shape in ("first", (16, 8, 3, 3)), ("second", (8, 16, 1, 1)):
        model.graph.initializer.append(onnx.numpy_helper.from_array(_noise(shape, 0), name))
    content: bytes = model.SerializeToString()
    return content


def _noise(shape: Sequence[int], seed: int) -> Array:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def check(way: Way, gpu: Gpu) -> Record:
    # On a real GPU, a batch of two is staged in several pieces.
    model, side = _model(), 8 if gpu.is_emulated else 224
    inputs = [_noise((batch, 8, side, side), seed) for seed, batch in enumerate(_BATCHES)]

    def opened() -> fewmul.InferenceSession:
        # The search might choose by what an earlier batch has packed.
        return fewmul.InferenceSession(model, device=gpu.device, algorithm="direct")

    expected = [opened().run(None, {INPUT_NAME: own})[0] for own in inputs]
    for number, (found, own) in enumerate(zip(way(opened(), inputs, gpu), expected, strict=True)):
        if not np.array_equal(found, own):
            return failed(f"run {number + 1} differs from the first run of another session")
    return {"status": OK}
