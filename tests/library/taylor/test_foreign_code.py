"""Custom Functions, hooks and compiled code: each is traced, or raises an error that names it."""

import ctypes
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.autograd.function import once_differentiable
from torch.jit._script import script  # newer releases no longer export it
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from kenian import third_order_slice
from kenian.taylor import UnsupportedOperationError, functional_slice
from tests.library.taylor.oracle import (
    TwoLayerModel,
    compute_slice_error,
    compute_taylor_slice,
    create_small_batch,
    draw_direction,
)

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit", "ignore:Converting a tensor")


def create_function(forward, backward):
    """Return a Function that saves an intermediate, which nested autograd treats as a constant."""

    class CustomFunction(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.slope = backward(x)
            return forward(x)

        @staticmethod
        @once_differentiable
        def backward(ctx, gradient):
            return gradient * ctx.slope

    return CustomFunction.apply


class ScaledExponential(torch.autograd.Function):
    @staticmethod
    def forward(x, rate):
        return (rate * x).exp(), x.argmax()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.rate = inputs[1]
        ctx.save_for_backward(output[0])
        ctx.mark_non_differentiable(output[1])

    @staticmethod
    def backward(ctx, gradient, _):
        return ctx.rate * gradient * ctx.saved_tensors[0], None


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Dropout(0.2), nn.GELU())
        self.reentrant = reentrant

    def forward(self, x):
        return checkpoint(self.block, x, use_reentrant=self.reentrant)


def branch_on_value(x):
    branch_on_value.statistics = [
        x.mean().item(),
        x.detach().numpy().std(),
        x.quantile(0.5),
        float(x.sum()),
    ]
    return x.sin() if x.abs().max() > 0 else x


def observe_with_hook(x):
    x.register_hook(lambda gradient: None)
    return x.sin()


def build_hooked_module():
    module = nn.Tanh()
    module.register_full_backward_hook(lambda *_: None)
    return module


def call_scripted_sine(x):
    return torch.jit.CompilationUnit("def f(x):\n  return x.sin()\n").f(x)


def call_scripted_write(x):
    return torch.jit.CompilationUnit("def f(x):\n  return x.sin_()\n").f(x)


def call_raw_kernel(x):
    source, result = x.sin().contiguous(), torch.empty_like(x)
    ctypes.memmove(result.data_ptr(), source.data_ptr(), source.nbytes)
    return result


def reverse_by_hook(x):
    x.register_hook(torch.neg)
    return x.sin()


def apply_unknown_in_place(x):
    x[:, :2].renorm_(2, 0, 0.5)
    return x


SUPPORTED = {
    "once differentiable": lambda: create_function(torch.sin, torch.cos),
    "gradient reversal": lambda: create_function(torch.clone, lambda x: -1.0),
    "surrogate gradient": lambda: create_function(lambda x: (x > 0).double(), torch.cos),
    "setup_context": lambda: lambda x: ScaledExponential.apply(x, 0.5)[0],
    "checkpoint": lambda: Checkpointed(reentrant=False),
    "reentrant checkpoint": lambda: Checkpointed(reentrant=True),
    "logging": lambda: branch_on_value,
    "observing hook": lambda: observe_with_hook,
    "module hook": build_hooked_module,
}
UNSUPPORTED = {
    "`special_i0e`": lambda: torch.special.i0e,
    "`renorm_`": lambda: apply_unknown_in_place,
    "`grid_sampler`": lambda: (
        lambda x: (
            x
            + F.grid_sample(
                x[None, None], x[None, None, :1, :2].sin() / 2, align_corners=True
            ).sum()
        )
    ),
    "TorchScript": lambda: script(nn.Sequential(nn.LayerNorm(4))),
    "outside Python": lambda: lambda x: x * call_scripted_sine(x),
    "compiled code in `CustomFunction`": lambda: create_function(
        lambda x: call_scripted_sine(x) + x, lambda x: x.cos() + 1
    ),
    "a write by code": lambda: call_scripted_write,
    "a write by": lambda: lambda x: call_scripted_write(x.mul_(2)),
    "the compiled code": lambda: create_function(call_raw_kernel, torch.cos),
    "`numpy` in `CustomFunction`": lambda: create_function(
        lambda x: torch.from_numpy(x.detach().numpy() ** 3), lambda x: 3 * x**2
    ),
    "register_hook": lambda: reverse_by_hook,
    "torch.autograd.grad": lambda: (
        lambda x: torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0]
    ),
}


@pytest.mark.parametrize("name", SUPPORTED)
def test_slice_is_correct_through_supported_code(name):
    assert (
        compute_slice_error(TwoLayerModel(SUPPORTED[name]()), F.cross_entropy, create_small_batch())
        < 1e-5
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
@pytest.mark.parametrize("cause", UNSUPPORTED)
def test_unsupported_code_is_named_and_auto_falls_back_to_differences(cause):
    model = TwoLayerModel(UNSUPPORTED[cause]())
    with pytest.raises(UnsupportedOperationError, match=cause) as error:
        compute_taylor_slice(model, F.cross_entropy, create_small_batch(), draw_direction(model))
    assert 'method="central"' in str(error.value)
    assert compute_slice_error(model, F.cross_entropy, create_small_batch(), method="auto") < 1e-5


@pytest.mark.parametrize("reentrant", [False, True])
def test_central_differences_run_through_a_checkpoint(reentrant):
    model = TwoLayerModel(Checkpointed(reentrant))
    assert (
        compute_slice_error(model, F.cross_entropy, create_small_batch(), method="central") < 1e-5
    )


def test_a_compiled_model_runs_eagerly():
    compilations = []
    model = torch.compile(
        TwoLayerModel(nn.LayerNorm(4)), backend=lambda g, _: compilations.append(g) or g
    )
    third_order_slice(model, F.cross_entropy, create_small_batch(), draw_direction(model))
    assert not compilations
    assert compute_slice_error(model, F.cross_entropy, create_small_batch()) < 1e-5
    assert compilations


def test_a_custom_function_raises_under_transforms():
    def compute_loss(parameters):
        return ScaledExponential.apply(parameters["x"], 0.5)[0].sum()

    with pytest.raises(UnsupportedOperationError, match="ScaledExponential"):
        functional_slice(compute_loss, {"x": torch.ones(2)}, {"x": torch.ones(2)})


def test_backward_inside_the_model_raises_before_it_writes_a_gradient():
    model = TwoLayerModel(lambda x: x.sum().backward(retain_graph=True) or x)
    with pytest.raises(UnsupportedOperationError, match="backward"):
        compute_taylor_slice(model, F.cross_entropy, create_small_batch(), draw_direction(model))
    assert model.before.weight.grad is None
    assert "__getattribute__" not in vars(type(torch.autograd.Function))


@pytest.mark.parametrize("function", [torch.sin, create_function(torch.sin, torch.cos)])
def test_activations_are_freed_without_the_garbage_collector(function):
    observed = []

    def transform_hidden(x):
        observed.append(weakref.ref(x))
        y = function(x)
        return function(y + y.floor())

    model = TwoLayerModel(transform_hidden)
    gc.disable()
    try:
        third_order_slice(model, F.cross_entropy, create_small_batch(), draw_direction(model))
        assert observed[0]() is None
    finally:
        gc.enable()
