"""The ways to run for `gpu.runs` in which PyTorch's own tensors are fed and taken."""

from collections.abc import Iterator, Sequence

import torch
from cases import INPUT_NAME, Array

import fewmul
from gpu.settings import Gpu
from gpu.timing import torch_device

# About a tenth of a second, by which a producer is behind the run that has to wait for it.
_DELAY_CYCLES = 200_000_000


def _late(array: Array, gpu: Gpu) -> torch.Tensor:
    """A tensor that holds zeros until PyTorch's current stream gets round to filling it."""
    values = torch.from_numpy(array).to(torch_device(gpu))
    tensor = torch.zeros_like(values)
    torch.cuda._sleep(_DELAY_CYCLES)
    return tensor.copy_(values)


def torch_feeds(
    session: fewmul.InferenceSession, inputs: Sequence[Array], gpu: Gpu
) -> Iterator[Array]:
    """On a side stream, which only DLPack makes a run wait for. Half the tensors are strided."""
    with torch.cuda.stream(torch.cuda.Stream(torch_device(gpu))):
        for number, own in enumerate(inputs):
            layout = torch.channels_last if number % 2 else torch.contiguous_format
            yield session.run(None, {INPUT_NAME: _late(own, gpu).contiguous(memory_format=layout)})[
                0
            ]


def torch_pointers(
    session: fewmul.InferenceSession, inputs: Sequence[Array], gpu: Gpu
) -> Iterator[Array]:
    """On the default stream, which a run waits for unasked. PyTorch takes the output by DLPack."""
    binding = session.io_binding()
    binding.bind_output(session.get_outputs()[0].name, *gpu.place)
    for own in inputs:
        tensor = _late(own, gpu)
        binding.bind_input(INPUT_NAME, *gpu.place, own.dtype, own.shape, tensor.data_ptr())
        session.run_with_iobinding(binding)
        yield torch.from_dlpack(binding.get_outputs()[0]).cpu().numpy()
