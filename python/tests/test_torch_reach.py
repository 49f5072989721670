"""`convert` reaches the convolutions of subclasses, parametrized layers and plain functions."""

import copy
import io
import pickle

import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint

import fewmul.torch
from test_torch import assert_like_float64, distance, engines, gradients, pictures


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Standardised(nn.Conv2d):
    """As BiT's layers."""

    def forward(self, x):
        weight = functional.layer_norm(self.weight, self.weight.shape[1:]) / 17
        return functional.conv2d(x, weight, self.bias, self.stride, self.padding)


class Causal(nn.Conv2d):
    def forward(self, x):
        return super().forward(functional.pad(x, (2, 0, 2, 0)))


class Doubling(nn.ConvTranspose2d):
    pass


def convolve(x, weight):
    return torch.conv2d(input=x, weight=weight, padding="same")


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(40, 32, 3, 3) / 17)

    def forward(self, x):
        return convolve(x, self.weight)


MODULES = {
    "own forward": lambda: Standardised(32, 40, 3, padding=1),
    "inherited forward": lambda: Causal(32, 40, 3),
    "transposed subclass": lambda: Doubling(32, 40, 4, 2, 1),
    "function": Functional,
    "weight norm": lambda: parametrizations.weight_norm(nn.Conv2d(32, 40, 3)),
    "weight norm, transposed": lambda: parametrizations.weight_norm(nn.ConvTranspose2d(32, 40, 3)),
    "weight norm, subclass": lambda: parametrizations.weight_norm(Causal(32, 40, 3)),
}
each_module = pytest.mark.parametrize("name", MODULES)


def runs_pytorchs_convolution(model):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        gradients(model, pictures())
    return any(event.name.startswith("aten::conv") for event in profile.events())


@each_module
def test_every_pass_is_ours_and_right(name):
    module = MODULES[name]()
    kind, keys, text = type(module), list(module.state_dict()), repr(module)
    assert runs_pytorchs_convolution(module)
    assert_like_float64(module, pictures())
    assert engines(module) == ["fewmul"] and not runs_pytorchs_convolution(module)
    assert isinstance(module, kind.__bases__[0] if "weight norm" in name else kind)
    assert (list(module.state_dict()), repr(module)) == (keys, text)
    converted = type(module)
    assert type(fewmul.torch.convert(module)) is converted


@each_module
def test_copies_stay_converted_and_leave_the_original_alone(name):
    original, x = MODULES[name](), pictures()
    module = fewmul.torch.convert(copy.deepcopy(original))
    assert runs_pytorchs_convolution(original)
    # PyTorch pickles no parametrized module.
    twins = [] if "weight norm" in name else [pickle.loads(pickle.dumps(module))]
    for twin in (copy.deepcopy(module), *twins):
        assert torch.equal(twin(x), module(x)) and not runs_pytorchs_convolution(twin)


@each_module
def test_checkpoints_and_second_derivatives(name):
    def penalty_gradients(run, parameters, x):
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(run(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(parameters))

    module, x = MODULES[name](), pictures()
    exact = copy.deepcopy(module).double()
    expected = penalty_gradients(exact, exact.parameters(), x.double())
    fewmul.torch.convert(module)
    for run in (module, lambda x: checkpoint(module, x, use_reentrant=False)):
        assert max(map(distance, penalty_gradients(run, module.parameters(), x), expected)) < 2e-5


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("build", [Functional, lambda: nn.ConvTranspose2d(32, 40, 3, 2)])
def test_compiles_and_exports(build):
    module, x, file = fewmul.torch.convert(build()), pictures(), io.BytesIO()
    torch._dynamo.reset()
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    assert max(map(distance, gradients(compiled, x), gradients(module, x))) < 2e-5
    torch.onnx.export(module, (x,), file, dynamo=False)
    (node,) = onnx.load_from_string(file.getvalue()).graph.node
    assert node.op_type.startswith("Conv")


def test_a_parametrization_can_be_removed_afterwards():
    layer = fewmul.torch.convert(parametrizations.weight_norm(nn.Conv2d(32, 40, 3)))
    assert type(parametrize.remove_parametrizations(layer, "weight")) is fewmul.torch.Conv2d


def test_a_lazy_layer_is_converted_when_it_first_runs():
    layer = fewmul.torch.convert(nn.LazyConv2d(40, 3))
    layer(pictures())
    assert type(layer) is fewmul.torch.Conv2d and not runs_pytorchs_convolution(layer)


def test_a_transposed_layer_takes_an_output_size():
    layer, x = nn.ConvTranspose2d(32, 40, 3, 2), pictures()
    expected = layer(x, output_size=[82, 89])
    assert distance(fewmul.torch.convert(layer)(x, output_size=[82, 89]), expected.double()) < 2e-5


def test_other_modules_keep_their_classes():
    model = nn.Sequential(nn.TransformerEncoderLayer(8, 2), nn.BatchNorm2d(3), nn.LSTM(3, 3))
    kinds = [type(module) for module in model.modules()]
    assert [type(module) for module in fewmul.torch.convert(model).modules()] == kinds


def test_a_failure_leaves_no_interception_behind():
    module = fewmul.torch.convert(Functional())
    with pytest.raises(RuntimeError, match="does not suit"):
        module(torch.zeros(2, 31, 9, 9))
    assert runs_pytorchs_convolution(Functional())


def test_a_layer_within_such_a_module_has_its_own_report():
    class Outer(Functional):
        def __init__(self):
            super().__init__()
            self.small = nn.Conv2d(40, 1, 1)

        def forward(self, x):
            return self.small(super().forward(x))

    model = fewmul.torch.convert(Outer())
    model(pictures())
    assert engines(model) == ["fewmul", "pytorch"]


def test_a_converted_subclass_can_still_be_traced_symbolically():
    model, x = fewmul.torch.convert(nn.Sequential(Causal(32, 40, 3))), pictures()
    assert distance(torch.fx.symbolic_trace(model)(x), model(x).double()) < 2e-5


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_a_checkpoint_within_such_a_module():
    class Checkpointed(nn.Conv2d):
        def forward(self, x):
            return checkpoint(convolve, x, self.weight, use_reentrant=False)

    assert_like_float64(Checkpointed(32, 40, 4, bias=False), pictures())
    model = fewmul.torch.convert(Checkpointed(32, 40, 4, bias=False))
    model(pictures())
    [layer] = fewmul.torch.report(model)
    assert layer.engine == "pytorch"
    assert "checkpoint" in layer.reason


def test_classes_that_notice_a_subclass_keep_working():
    registered = []

    class Registering(nn.Conv2d):
        def __init_subclass__(cls):
            registered.append(cls)

    class AsksItsClass(nn.Conv2d):
        def forward(self, x):
            return super(self.__class__, self).forward(x)

    class Static(nn.Module):
        @staticmethod
        def forward(x):
            return convolve(x, torch.linspace(-1, 1, 11520, dtype=x.dtype).sin().view(40, 32, 3, 3))

    x = pictures()
    for module in (Registering(32, 40, 3), AsksItsClass(32, 40, 3), Static()):
        expected = module(x).double()
        assert distance(fewmul.torch.convert(module)(x), expected) < 2e-5
    assert not registered


class Decorated(nn.Conv2d):
    @torch.autocast("cpu", enabled=False)
    def forward(self, x):
        return super(self.__class__, self).forward(x)


class InComprehension(nn.Conv2d):
    def forward(self, x):
        return torch.cat([super(self.__class__, self).forward(part) for part in x.chunk(2)])


class InConstructor(nn.Conv2d):
    def __init__(self, *sizes):
        super(type(self), self).__init__(*sizes)


class ThroughVariable(nn.Conv2d):
    def forward(self, x):
        kind = type(self)
        return super(kind, self).forward(x)


@pytest.mark.parametrize("kind", [Decorated, InComprehension, InConstructor, ThroughVariable])
def test_a_class_that_passes_its_instances_class_to_super_is_left_with_the_reason(kind):
    model = fewmul.torch.convert(kind(32, 40, 3))
    assert type(model) is kind
    assert "super(type(self), self)" in fewmul.torch.report(model)[0].reason


def test_other_uses_of_super_and_type_do_not_keep_a_class_on_pytorch():
    class Casting(nn.Conv2d):
        def forward(self, x):
            return super().forward(x.type(self.weight.dtype))

        def extra_repr(self):
            return super(Casting, self).extra_repr() + self.__class__.__name__  # noqa: UP008

    model = fewmul.torch.convert(Casting(32, 40, 3))
    model(pictures())
    assert engines(model) == ["fewmul"]


@pytest.mark.parametrize("method", [staticmethod, classmethod])
def test_a_forward_without_self_can_be_exported(method):
    weight = torch.randn(40, 32, 3, 3)
    forwards = {
        staticmethod: lambda x: functional.conv2d(x, weight),
        classmethod: lambda cls, x: functional.conv2d(x, weight),
    }
    kind = type("Fixed", (nn.Module,), {"forward": method(forwards[method])})
    model, x = fewmul.torch.convert(kind()), pictures()
    assert type(model) is not kind
    assert distance(torch.export.export(model, (x,)).module()(x), model(x).double()) < 2e-5
