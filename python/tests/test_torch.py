"""The drop-in layers for PyTorch."""

import copy
import io
import pickle

import onnx
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fewmul
import fewmul.torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def distance(actual, expected):
    return float((actual.detach().double() - expected.detach()).norm() / expected.detach().norm())


def engines(model):
    return [layer.engine for layer in fewmul.torch.report(model)]


def network():
    return nn.Sequential(nn.Conv2d(32, 48, 3, padding=1), nn.Tanh(), nn.Conv2d(48, 8, 1))


def pictures():
    return torch.randn(2, 32, 40, 44)


def gradients(model, x, dy=None):
    x = x.detach().requires_grad_()
    y = model(x)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)) if dy is None else dy
    return [y, *torch.autograd.grad(y, [x, *model.parameters()], dy.to(y.dtype))]


def assert_like_float64(layer, x):
    expected = gradients(copy.deepcopy(layer).double(), x.double())
    plain = layer(x)
    found = gradients(fewmul.torch.convert(layer), x)
    assert max(map(distance, found, expected)) < 2e-5
    assert found[0].stride() == plain.stride()


LAYERS = {
    "3x3": (lambda: nn.Conv2d(32, 40, 3, padding=1), (2, 32, 41, 43)),
    "no bias": (lambda: nn.Conv2d(32, 40, (5, 3), bias=False), (2, 32, 41, 43)),
    "even same": (lambda: nn.Conv2d(32, 40, (4, 2), padding="same"), (2, 32, 41, 43)),
    "dilated": (lambda: nn.Conv2d(32, 40, 3, padding=7, dilation=3), (2, 32, 41, 43)),
    "no batch": (lambda: nn.Conv2d(32, 40, 3, padding="valid"), (32, 60, 61)),
    "one channel": (lambda: nn.Conv2d(1, 64, 5, padding=2), (4, 1, 90, 91)),
    "strided": (lambda: nn.Conv2d(64, 96, 3, 2, 1), (4, 64, 45, 47)),
    "1x1": (lambda: nn.Conv2d(100, 300, 1), (2, 100, 41, 43)),
    "groups": (lambda: nn.Conv2d(48, 60, 3, groups=3), (2, 48, 45, 47)),
    "depthwise": (lambda: nn.Conv2d(72, 72, 5, 2, 2, groups=72), (4, 72, 75, 77)),
    "1-D": (lambda: nn.Conv1d(32, 40, 9, padding=4), (4, 32, 900)),
    "strided 1x1": (lambda: nn.Conv2d(100, 300, 1, (2, 3)), (4, 100, 41, 43)),
    "wide 1x1": (lambda: nn.Conv2d(400, 384, 1), (4, 400, 41, 43)),
    "transposed": (lambda: nn.ConvTranspose2d(64, 40, 2, 2), (2, 64, 41, 43)),
    "transposed, padded": (
        lambda: nn.ConvTranspose2d(64, 48, (3, 4), (2, 3), (1, 2), (1, 2), 2, dilation=(2, 1)),
        (2, 64, 41, 43),
    ),
    "transposed, stride 1": (lambda: nn.ConvTranspose2d(32, 40, 3, bias=False), (32, 60, 61)),
    "transposed 1x1": (lambda: nn.ConvTranspose2d(99, 80, 1, 2, 0, 1), (2, 99, 41, 43)),
    "transposed, depthwise": (
        lambda: nn.ConvTranspose2d(72, 72, 4, 2, 1, groups=72),
        (2, 72, 41, 43),
    ),
    "transposed 1-D": (lambda: nn.ConvTranspose1d(32, 40, 16, 8, 4), (4, 32, 300)),
    "transposed 3-D": (lambda: nn.ConvTranspose3d(32, 24, 2, 2), (2, 32, 9, 14, 15)),
    "3-D": (lambda: nn.Conv3d(16, 24, 3, padding=1), (2, 16, 9, 14, 15)),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("layout", ["plain", "input last", "weights last", "sliced"])
@pytest.mark.parametrize("name", LAYERS)
def test_output_and_gradients(name, layout):
    build, shape = LAYERS[name]
    layer, x = build(), torch.randn(shape)
    last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(layer.weight.dim())
    if layout == "input last" and last and x.dim() == layer.weight.dim():
        x = x.to(memory_format=last)
    if layout == "weights last" and last:
        layer = layer.to(memory_format=last)
    if layout == "sliced":
        x = torch.randn(*shape[:-1], 2 * shape[-1] + 1)[..., 1::2]
    assert_like_float64(layer, x)
    assert engines(layer) == ["fewmul"]


@pytest.mark.parametrize(("stride", "groups"), [(2, 1), (3, 2), (2, 6)])
def test_the_operator_takes_strides_and_groups(stride, groups):
    layer, x = nn.Conv2d(6, 6, 3, stride, 1, groups=groups), torch.randn(2, 6, 12, 14)
    expected = gradients(copy.deepcopy(layer).double(), x.double())
    attributes = ([stride] * 2, [1] * 4, [1, 1], groups)
    layer.forward = lambda x: torch.ops.fewmul.conv(x, layer.weight, layer.bias, *attributes)
    assert max(map(distance, gradients(layer, x), expected)) < 2e-5


def test_parameters_keys_and_copies_are_kept():
    model = network()
    parameters, keys = list(model.parameters()), list(model.state_dict())
    assert fewmul.torch.convert(model) is model and engines(model) == [None, None]
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert list(model.state_dict()) == keys and isinstance(model[0], nn.Conv2d)
    x = pictures()
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert type(twin[0]) is fewmul.torch.Conv2d and torch.equal(twin(x), model(x))


@pytest.mark.parametrize(
    ("layer", "dtype", "words"),
    [
        (
            fewmul.torch.Conv2d(32, 48, 3, padding=1, padding_mode="reflect"),
            torch.float32,
            "reflect",
        ),
        (fewmul.torch.Conv2d(32, 48, 3).double(), torch.float64, "float64"),
        (fewmul.torch.Conv2d(32, 32, 3, groups=8), torch.float32, "groups"),
        (fewmul.torch.Conv2d(32, 2, 3), torch.float32, "small"),
        (nn.ConvTranspose2d(32, 2, 3), torch.float32, "not converted"),
        (fewmul.torch.ConvTranspose2d(32, 48, 3, 1, 0, 1, dilation=2), torch.float32, "unusual"),
    ],
)
def test_the_report_says_why_pytorch_ran_a_layer(layer, dtype, words):
    layer(pictures().to(dtype)).sum().backward()
    (report,) = fewmul.torch.report(layer)
    engine, reason = report.engine, report.reason
    assert engine == "pytorch" and words in reason


@pytest.mark.parametrize(
    ("x", "words"),
    [
        (torch.zeros(2, 32, 9, 9).double(), ["float64", "float32"]),
        (torch.zeros(2, 31, 9, 9), ["[2, 31, 9, 9]", "[48, 32, 5, 5]"]),
        (torch.zeros(32, 9), ["[32, 9]", "[48, 32, 5, 5]"]),
        (torch.zeros(2, 32, 9, 2), ["[2, 32, 9, 2]", "[48, 32, 5, 5]"]),
    ],
)
def test_a_mismatch_names_both_sides(x, words):
    with pytest.raises(fewmul.Error) as caught:
        fewmul.torch.Conv2d(32, 48, 5, padding=1)(x)
    assert isinstance(caught.value, RuntimeError)
    assert all(word in str(caught.value) for word in words), caught.value


def test_autocast_and_function_transforms_go_to_pytorch():
    model, x = fewmul.torch.convert(network()), pictures()
    with torch.autocast("cpu", torch.bfloat16):
        assert model(x).dtype == torch.bfloat16
    found = torch.func.grad(lambda x: model(x).sum())(x)
    assert distance(found, gradients(model, x, torch.ones(2, 8, 40, 44))[1].double()) < 2e-5


def test_a_gradient_can_be_differentiated_again():
    def penalty_gradient(model, x):
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), model[0].weight)[0]

    model, x = network(), pictures()
    expected = penalty_gradient(copy.deepcopy(model).double(), x.double())
    assert distance(penalty_gradient(fewmul.torch.convert(model), x), expected) < 2e-5
    assert engines(model)[0] == "fewmul"


def test_a_checkpointed_gradient_can_be_differentiated_again():
    model, x = fewmul.torch.convert(network()), pictures().requires_grad_()
    slopes = [
        torch.autograd.grad(y.square().sum(), x, create_graph=True)[0]
        for y in (checkpoint(model, x, use_reentrant=False), model(x))
    ]
    assert torch.equal(*slopes)


def test_a_batch_of_gradients_goes_to_pytorch():
    model, x = fewmul.torch.convert(network()), pictures().requires_grad_()
    dy = torch.randn(3, 2, 8, 40, 44)
    (found,) = torch.autograd.grad(model(x), x, dy, is_grads_batched=True)
    assert distance(found[2], gradients(model, x, dy[2])[1].double()) < 2e-5


def test_tensors_stay_resizable():
    model, x = fewmul.torch.convert(network()[:1]), pictures()
    y = model(x)
    assert all(tensor.untyped_storage().resizable() for tensor in (x, y, model[0].weight))


@pytest.mark.parametrize(
    "changes", [{"padding": "valid"}, {"stride": 2}, {"padding": 2, "dilation": (2,)}]
)
def test_attributes_may_be_set_afterwards(changes):
    layer = nn.Conv2d(32, 48, 3, padding=1)
    vars(layer).update(changes)
    assert_like_float64(layer, pictures())
    assert engines(layer) == ["fewmul"]


def test_a_huge_stride_goes_to_pytorch():
    layer = nn.Conv2d(8, 16, 160, stride=160)
    assert_like_float64(layer, torch.randn(1, 8, 320, 320))
    assert engines(layer) == ["pytorch"]


def test_compiles_to_one_graph_with_our_operator():
    model, x, graphs = fewmul.torch.convert(network()), pictures(), []
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert max(map(distance, gradients(compiled, x), gradients(model, x))) < 1e-6
    torch._dynamo.reset()
    torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)(x)
    assert "fewmul.conv" in graphs[0].code
    arguments = (x.requires_grad_(), model[0].weight, model[0].bias, [1, 1], [1] * 4, [1, 1], 1)
    torch.library.opcheck(
        torch.ops.fewmul.conv, arguments, test_utils=["test_schema", "test_faketensor"]
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
def test_exports_the_standard_operator(dynamo):
    model, x, file = fewmul.torch.convert(network()).eval(), pictures(), io.BytesIO()
    if dynamo:
        program = torch.onnx.export(model, (x,), input_names=["x"], verbose=False)
        file.write(program.model_proto.SerializeToString())
    else:
        torch.onnx.export(model, (x,), file, input_names=["x"], dynamo=False)
    operators = [node.op_type for node in onnx.load_from_string(file.getvalue()).graph.node]
    assert operators == ["Conv", "Tanh", "Conv"]
    (y,) = fewmul.InferenceSession(file.getvalue()).run(None, {"x": x.numpy()})
    assert distance(torch.from_numpy(y), model(x).double()) < 2e-5


def test_results_repeat_on_any_number_of_threads():
    model, x, threads = fewmul.torch.convert(network()[:1]), pictures(), torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            assert all(map(torch.equal, gradients(model, x), gradients(model, x)))
    finally:
        torch.set_num_threads(threads)
