"""A probe runs in at least float32, regardless of the training precision."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from kenian import third_order_slice
from kenian_workers.models import GPT, ViT
from tests.library.taylor.oracle import (
    TwoLayerModel,
    compute_reference_slice,
    compute_relative_error,
    create_small_batch,
    draw_direction,
)

TOLERANCE = {"taylor": 1e-5, "central": 1e-5}


class AutocastLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        with torch.autocast("cpu"):
            y = self.layer(x).sin()
        return y.to(x.dtype)


def measure_error(model, batch, reference_model=None, scale=0.3, method="taylor"):
    """Return the relative error from the same weights and inputs in float64."""
    reference_model = (
        copy.deepcopy(model).double().cpu() if reference_model is None else reference_model
    )
    prototype, direction = next(model.parameters()), draw_direction(reference_model, scale)
    inputs = (
        batch[0].to(prototype) if batch[0].is_floating_point() else batch[0].to(prototype.device)
    )

    def loss_fn(logits, targets):
        return F.cross_entropy(logits.flatten(0, -2), targets.flatten().to(logits.device))

    actual = third_order_slice(model, loss_fn, (inputs, batch[1]), direction, method=method)
    assert all(x.dtype == torch.float32 for x in actual.values())
    upcast = inputs.cpu().to(torch.promote_types(batch[0].dtype, torch.long))
    expected = compute_reference_slice(reference_model, loss_fn, (upcast, batch[1]), direction)
    return compute_relative_error([x.cpu() for x in actual.values()], expected)


@pytest.mark.parametrize("method", TOLERANCE)
def test_autocast_is_disabled_outside_and_inside_the_model(method):
    with torch.autocast("cpu"):
        model = TwoLayerModel(AutocastLayer()).float()
        assert measure_error(model, create_small_batch(), method=method) < TOLERANCE[method]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_weights_are_probed_in_float32(dtype):
    frozen = nn.Linear(4, 4).requires_grad_(False)
    model = TwoLayerModel(nn.Sequential(frozen, nn.LayerNorm(4), nn.BatchNorm1d(4).eval())).to(
        dtype
    )
    assert measure_error(model, create_small_batch()) < 1e-5
    assert measure_error(model, create_small_batch(), method="central") < 1e-5


@pytest.mark.parametrize("cast", [torch.Tensor.half, torch.Tensor.bfloat16, torch.Tensor.float])
def test_casts_inside_the_model_do_not_round_below_float32(cast):
    model = TwoLayerModel(lambda x: cast(x).sin().float()).float()
    assert measure_error(model, create_small_batch(), TwoLayerModel(torch.sin)) < 1e-5


@pytest.mark.parametrize("scale", [1e-4, 1.0, 1e3])
def test_central_differences_choose_their_step_in_float32(scale, monkeypatch):
    monkeypatch.setattr("kenian.taylor.engine_check._MAX_FLOAT64_PARAMETERS", 0)
    torch.manual_seed(0)
    model, batch = ViT((1, 8, 8), 5, width=32), (torch.randn(4, 1, 8, 8), torch.arange(4))
    direction = draw_direction(model, 0.1)
    reference_model = copy.deepcopy(model).double()
    expected = compute_reference_slice(
        reference_model, F.cross_entropy, (batch[0].double(), batch[1]), direction
    )
    direction = {name: scale * block for name, block in direction.items()}
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    try:
        actual = third_order_slice(model, F.cross_entropy, batch, direction, method="central")
        assert torch.backends.mkldnn.matmul.fp32_precision == "bf16"
    finally:
        torch.backends.mkldnn.matmul.fp32_precision = "none"
    assert compute_relative_error([x / scale**2 for x in actual.values()], expected) < 1e-2


def test_reduced_precision_products_are_off_in_both_passes_of_a_slice():
    observed = []

    def record_settings(*_):
        settings = torch.backends.cuda.matmul, torch.backends.cudnn.conv
        assert not torch.backends.cudnn.allow_tf32
        assert not torch.backends.cuda.matmul.allow_tf32
        observed.extend(setting.fp32_precision for setting in settings)

    def transform_hidden(x):
        record_settings()
        x.register_hook(record_settings)
        return x.sin()

    torch.set_float32_matmul_precision("high")
    try:
        measure_error(
            TwoLayerModel(transform_hidden).float(), create_small_batch(), TwoLayerModel(torch.sin)
        )
        assert torch.get_float32_matmul_precision() == "high"
        assert torch.backends.cudnn.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")
    assert observed
    assert "tf32" not in observed


def test_central_differences_stay_on_one_linear_piece():
    """`taylor` is the reference, because with this many units any step crosses a breakpoint."""
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 3), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Conv2d(16, 16, 3)),
        *(nn.BatchNorm2d(16), nn.LeakyReLU(), nn.Flatten(), nn.Linear(400, 8), nn.ReLU6()),
    )
    batch = torch.randn(8, 3, 16, 16), torch.arange(8)
    arguments = model, F.cross_entropy, batch, draw_direction(model)
    central = third_order_slice(*arguments, method="central")
    assert compute_relative_error(central, third_order_slice(*arguments, method="taylor")) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("method", TOLERANCE)
def test_slice_is_correct_on_a_gpu(method):
    torch.manual_seed(0)
    model, tokens = GPT(32, width=128).cuda(), torch.randint(32, (8, 64))
    assert measure_error(model, (tokens, tokens), scale=0.02, method=method) < TOLERANCE[method]
    cross_device_model = TwoLayerModel(lambda x: x.cpu().sin().cuda()).float().cuda()
    arguments = cross_device_model, create_small_batch(), TwoLayerModel(torch.sin)
    assert measure_error(*arguments, method=method) < TOLERANCE[method]
