"""The public functions' side effects, argument validation and special cases."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

from kenian import third_order_slice
from kenian.taylor import directional_curvature, functional_curvature, functional_slice
from tests.library.taylor.oracle import (
    TwoLayerModel,
    compute_reference_slice,
    compute_relative_error,
    compute_slice_error,
    create_generator,
    create_small_batch,
    draw_direction,
)

parametrize_methods = pytest.mark.parametrize("method", ["taylor", "central"])


def build_noisy_model():
    return TwoLayerModel(nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.3), nn.GELU()))


def compute_slice(model, direction=None, **options):
    direction = draw_direction(model) if direction is None else direction
    return third_order_slice(model, F.cross_entropy, create_small_batch(), direction, **options)


@parametrize_methods
def test_a_probe_has_no_side_effects(method):
    model, (inputs, targets) = build_noisy_model(), create_small_batch()
    F.cross_entropy(model(inputs), targets).backward()
    pending_loss = F.cross_entropy(model(inputs), targets)
    state, gradients = copy.deepcopy((model.state_dict(), [p.grad for p in model.parameters()]))
    random_states = torch.get_rng_state(), random.getstate()
    compute_slice(model, method=method)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    torch.testing.assert_close([p.grad for p in model.parameters()], gradients, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_states[0])
    assert random.getstate() == random_states[1]
    assert all(module.training for module in model.modules())
    pending_loss.backward()  # raises if anything that it saved was written


@parametrize_methods
def test_the_generator_seeds_the_dropout_mask_and_advances(method):
    model, generator = build_noisy_model(), create_generator()
    first, second = (compute_slice(model, method=method, generator=generator) for _ in range(2))
    repeated = compute_slice(model, method=method, generator=create_generator())
    assert compute_relative_error(repeated, first) == 0
    assert compute_relative_error(second, first) > 0.01
    assert compute_slice_error(model, F.cross_entropy, create_small_batch(), method=method) < 1e-5


@parametrize_methods
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_a_probe_works_with_gradients_disabled(context, method):
    model, batch = TwoLayerModel(nn.LayerNorm(4)), create_small_batch()
    direction = draw_direction(model)
    with context():
        actual = third_order_slice(model, F.cross_entropy, batch, direction, method=method)
    expected = compute_reference_slice(model, F.cross_entropy, batch, direction)
    assert compute_relative_error(actual, expected) < 1e-5


@parametrize_methods
def test_tied_frozen_and_unused_parameters(method):
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = first.weight
    model = TwoLayerModel(nn.Sequential(first, nn.Tanh(), second))
    model.unused = nn.Linear(2, 2).double()
    direction = draw_direction(model)
    model.before.weight.requires_grad_(False)
    del direction["after.bias"]
    actual = compute_slice(model, direction, method=method)
    expected = compute_reference_slice(model, F.cross_entropy, create_small_batch(), direction)
    assert list(actual) == list(expected)
    assert {"before.weight", "middle.2.weight"}.isdisjoint(actual)
    assert not actual["unused.weight"].any()
    assert compute_relative_error(actual, expected) < 1e-5
    with pytest.raises(ValueError, match=r"tied to 'middle\.0\.weight'"):
        compute_slice(model, {"middle.2.weight": first.weight}, method=method)


@parametrize_methods
def test_a_zero_direction_and_a_quadratic_loss_give_zeros(method):
    assert not any(x.any() for x in compute_slice(build_noisy_model(), {}, method=method).values())
    model, inputs = nn.Linear(3, 2).double(), create_small_batch()[0]
    batch = inputs, inputs[:, :2]
    slices = third_order_slice(model, F.mse_loss, batch, draw_direction(model), method=method)
    assert max(x.abs().max() for x in slices.values()) < 1e-6


def test_a_probe_does_not_disturb_distributed_data_parallel(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        model = nn.parallel.DistributedDataParallel(TwoLayerModel(torch.sin))
        inputs, targets = create_small_batch()
        for _ in range(2):
            slices = compute_slice(model)
            F.cross_entropy(model(inputs), targets).backward()
    finally:
        torch.distributed.destroy_process_group()
    assert "module.before.weight" in slices
    assert compute_relative_error(slices, compute_slice(TwoLayerModel(torch.sin))) == 0


def test_gradient_hooks_on_parameters_do_not_change_the_slice():
    model = TwoLayerModel(torch.sin)
    expected = compute_slice(model)
    model.before.weight.register_hook(lambda gradient: gradient.clamp(-1e-6, 1e-6))
    assert compute_relative_error(compute_slice(model), expected) == 0


def test_curvature_is_the_hessians_quadratic_form_and_its_gradient_is_the_slice():
    model, (inputs, targets) = TwoLayerModel(torch.sin), create_small_batch()
    direction, parameters = draw_direction(model), dict(model.named_parameters())
    hessian = torch.func.hessian(
        lambda p: F.cross_entropy(torch.func.functional_call(model, p, inputs), targets)
    )(parameters)
    expected = sum(
        u.flatten() @ hessian[a][b].reshape(u.numel(), -1) @ v.flatten()
        for a, u in direction.items()
        for b, v in direction.items()
    )
    curvature = directional_curvature(model, F.cross_entropy, (inputs, targets), direction)
    torch.testing.assert_close(curvature, expected)
    expected_slice = compute_reference_slice(model, F.cross_entropy, (inputs, targets), direction)
    (3 * curvature).backward()
    assert compute_relative_error([p.grad / 3 for p in model.parameters()], expected_slice) < 1e-5
    with torch.no_grad():
        detached_curvature = directional_curvature(
            model, F.cross_entropy, (inputs, targets), direction
        )
    assert not detached_curvature.requires_grad
    torch.testing.assert_close(detached_curvature, expected)


def test_differentiating_the_curvature_twice_raises():
    model = TwoLayerModel(torch.sin)
    curvature = directional_curvature(
        model, F.cross_entropy, create_small_batch(), draw_direction(model)
    )
    with pytest.raises(RuntimeError, match="differentiated once"):
        torch.autograd.grad(curvature, list(model.parameters()), create_graph=True)


@pytest.mark.slow
def test_a_traced_pack_gives_each_member_its_own_slice():
    model = TwoLayerModel(nn.Sequential(nn.LayerNorm(4), nn.GELU()))
    inputs, targets = create_small_batch()
    parameters, direction = dict(model.named_parameters()), draw_direction(model)

    def compute_loss(p):
        return F.cross_entropy(torch.func.functional_call(model, p, inputs), targets)

    def stack_scaled(tensors, *scales):
        return {name: torch.stack([s * x.detach() for s in scales]) for name, x in tensors.items()}

    def compute_both(p, u):
        return functional_slice(compute_loss, p, u), functional_curvature(compute_loss, p, u)

    traced = make_fx(torch.vmap(compute_both))(
        stack_scaled(parameters, 2, 3), stack_scaled(direction, 0, 5)
    )
    slices, curvatures = traced(stack_scaled(parameters, 1, 1), stack_scaled(direction, 1, 2))
    expected = compute_reference_slice(model, F.cross_entropy, (inputs, targets), direction)
    assert compute_relative_error([x[0] for x in slices.values()], expected) < 1e-5
    assert compute_relative_error([x[1] / 4 for x in slices.values()], expected) < 1e-5
    single = directional_curvature(model, F.cross_entropy, (inputs, targets), direction)
    torch.testing.assert_close(curvatures, torch.stack([single, 4 * single]))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"direction": {"befor.bias": torch.ones(4)}}, ValueError, "did you mean 'before.bias'"),
        ({"direction": {"before.bias": torch.ones(1)}}, ValueError, r"\(1,\).*has \(4,\)"),
        ({"direction": {"before.bias": 1.0}}, TypeError, "must be a tensor"),
        ({"direction": [torch.ones(4)]}, TypeError, "must map parameter names"),
        ({"method": "nested"}, ValueError, "'taylor', 'central'.*not 'nested'"),
        ({"batch": torch.ones(2, 3)}, TypeError, "pair"),
        ({"loss_fn": lambda y, _: y}, ValueError, r"one element.*\(5, 2\)"),
        ({"loss_fn": lambda y, _: 1.0}, TypeError, "must return a tensor"),
        ({"model": nn.Tanh()}, ValueError, "no trainable parameters"),
    ],
)
def test_invalid_arguments_raise_with_their_names(change, error, message):
    model = TwoLayerModel(torch.sin)
    arguments = {"model": model, "loss_fn": F.cross_entropy, "batch": create_small_batch()}
    with pytest.raises(error, match=message):
        third_order_slice(**(arguments | {"direction": draw_direction(model)} | change))
