"""The weights' gradient on the GPU emulator, from NumPy and from PyTorch."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import fewmul
import fewmul.torch
from builder import relative_error
from fewmul import _training
from fewmul.torch import _gpu

EMULATOR = "gpu-emulator"


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("fp32", 2e-5), ("tf32", 3e-3), ("fp16", 3e-3)]
)
@pytest.mark.parametrize("algorithm", ["auto", "direct"])
def test_numpy_arrays_with_any_strides(precision, tolerance, algorithm):
    random, reports = np.random.default_rng(0), []
    x = random.standard_normal((4, 12, 20, 60), np.float32)[::-1, :, :, ::2]
    dy = random.standard_normal((4, 20, 30, 24), np.float32).transpose(0, 3, 1, 2)
    options = {"precision": precision, "algorithm": algorithm, "on_report": reports.append}
    runs = [
        fewmul.conv_backward_filter(x, dy, 3, padding=1, device=EMULATOR, **options)
        for _ in range(2)
    ]
    x, dy = (torch.from_numpy(own.astype(np.float64)) for own in (x, dy))
    expected = nn.grad.conv2d_weight(x, (24, 12, 3, 3), dy, padding=1).numpy()
    assert relative_error(runs[0], expected) <= tolerance
    assert np.array_equal(*runs)
    assert reports[0].algorithm.startswith("winograd" if algorithm == "auto" else "direct")
    assert reports[0].workspace_bytes > 0 and reports[0].workspace_bytes % runs[0].nbytes == 0


def test_a_million_terms_in_a_sum():
    random = np.random.default_rng(0)
    x, dy = (random.standard_normal((1, 2, (1 << 20) + pad), np.float32) for pad in (2, 0))
    found = fewmul.conv_backward_filter(x, dy, 3, device=EMULATOR)
    windows = np.lib.stride_tricks.sliding_window_view(x[0].astype(np.float64), 1 << 20, axis=1)
    assert relative_error(found, np.einsum("ki,cti->kct", dy[0], windows)) <= 2e-5


@pytest.fixture
def cpu_as_gpu(monkeypatch):
    """The emulator reads PyTorch's CPU tensors in place, as a GPU does its own."""
    monkeypatch.setattr(_gpu, "has_gpu", lambda tensor: tensor.is_cpu)
    monkeypatch.setattr(_gpu, "place_of", lambda tensor: (EMULATOR, 0))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def network():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 24, 3, stride=2, bias=False)]
    layers += [nn.Conv2d(24, 24, 3, groups=24), nn.Conv2d(24, 8, 2, padding="same")]
    return nn.Sequential(*(own for layer in layers for own in (layer, nn.LeakyReLU(0.9, True))))


def gradients(model, x):
    x = x.clone().requires_grad_()
    model(x).float().square().sum().backward()
    return [x.grad, *(parameter.grad for parameter in model.parameters())]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("way", ["plain", "channels-last", "autocast", "compiled"])
def test_converted_layers_take_the_gpu_when_asked(way, cpu_as_gpu):
    layout = torch.contiguous_format if way == "plain" else torch.channels_last
    model, x = network().to(memory_format=layout), torch.randn(2, 3, 18, 26)
    expected = gradients(copy.deepcopy(model).double(), x.double())
    fewmul.torch.convert(model, gpu=True)
    run = torch.compile(model, backend="aot_eager", fullgraph=True) if way == "compiled" else model
    with torch.autocast("cpu", torch.float16, enabled=way == "autocast"):
        found = gradients(run, x.contiguous(memory_format=layout))
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype == torch.float32
        assert relative_error(ours.numpy(), theirs.numpy()) <= (1e-2 if way == "autocast" else 2e-5)
    assert model[2].weight.grad.stride() == model[2].weight.stride()
    if way != "compiled":
        engines = [layer.engine for layer in fewmul.torch.report(model)]
        assert engines == ["fewmul", "fewmul", "pytorch", "pytorch"]


@pytest.mark.parametrize("is_compiled", [False, True])
def test_fp32_gradients_follow_pytorchs_tf32_setting_at_each_call(is_compiled, cpu_as_gpu):
    layer, x, cudnn = network()[0], torch.randn(2, 3, 18, 26), torch.backends.cudnn
    expected = gradients(copy.deepcopy(layer).double(), x.double())[1].numpy()
    fewmul.torch.convert(layer, gpu=True)
    run = torch.compile(layer, backend="aot_eager", fullgraph=True) if is_compiled else layer

    def takes_tf32():
        layer.zero_grad()
        error = relative_error(gradients(run, x)[1].numpy(), expected)
        assert error <= 3e-3
        return error > 2e-5

    for is_allowed in False, True, False:
        cudnn.allow_tf32 = is_allowed
        assert takes_tf32() == is_allowed
    for setting in "tf32", "ieee":
        cudnn.conv.fp32_precision = setting
        assert takes_tf32() == (setting == "tf32")


@pytest.mark.parametrize("target", ["sm_75", "gfx90a"])
def test_a_gpu_without_tf32_refuses_it_only_where_it_is_demanded(target, cpu_as_gpu, monkeypatch):
    monkeypatch.setenv("FEWMUL_EMULATED_GPU", target)
    # Both remember the emulator by its name, which stands for another GPU here.
    monkeypatch.setattr(_training, "trainer", _training.trainer.__wrapped__)
    monkeypatch.setattr(_gpu, "_has_tf32", _gpu._has_tf32.__wrapped__)
    torch.backends.cudnn.allow_tf32, x = True, torch.ones(1, 3, 8, 8)
    assert _gpu.precision_of(x, EMULATOR) == "fp32"
    with pytest.raises(fewmul.Error, match=f"tf32 needs the tensor cores .* {target}"):
        fewmul.conv_backward_filter(x, x, 3, padding=1, device=EMULATOR, precision="tf32")


def test_a_gradient_of_a_gradient_goes_to_pytorch(cpu_as_gpu):
    def penalty(model):
        x = torch.linspace(-1, 1, 3 * 64).reshape(1, 3, 8, 8).requires_grad_()
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), model.weight)[0].numpy()

    plain = network()[0]
    converted = fewmul.torch.convert(copy.deepcopy(plain), gpu=True)
    assert relative_error(penalty(converted), penalty(plain)) <= 2e-5


def test_a_filter_that_is_wider_than_its_map_in_fp16():
    random = np.random.default_rng(0)
    x, dy = (random.standard_normal((8, 16, 2, 2), np.float32) for _ in range(2))
    found = fewmul.conv_backward_filter(x, dy, 7, padding=3, device=EMULATOR, precision="fp16")
    expected = fewmul.conv_backward_filter(x, dy, 7, padding=3, algorithm="direct")
    assert relative_error(found, expected) <= 1e-3
    assert not found[..., :2].any()


@pytest.mark.parametrize("odd_one", ["uint8 input", "complex input", "float64 bias"])
def test_types_that_pytorch_refuses_stay_refused(odd_one, cpu_as_gpu):
    layer, x = fewmul.torch.convert(network()[0], gpu=True), torch.ones(1, 3, 8, 8)
    if odd_one == "float64 bias":
        layer.bias = nn.Parameter(layer.bias.double())
    else:
        x = x.to(torch.uint8 if odd_one == "uint8 input" else torch.complex64)
    with torch.autocast("cpu", torch.float16), pytest.raises(RuntimeError):
        layer(x)


def test_the_operator_refuses_maps_that_it_would_misread(cpu_as_gpu):
    x, dy, weight = torch.ones(1, 3, 8, 8), torch.ones(1, 4, 6, 6), torch.ones(4, 3, 3, 3)
    with pytest.raises(fewmul.Error, match="float64"):
        _gpu.backward_filter(dy, x.double(), weight, [1, 1], [0, 0], [1, 1], 1)
