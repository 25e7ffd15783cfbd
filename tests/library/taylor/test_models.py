"""Whole models, mostly from `torch.nn`, against float64 central differences."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations

from kenian_workers.models import CNN, GPT, MLP, ViT
from tests.library.taylor.oracle import (
    TwoLayerModel,
    compute_nested_slice,
    compute_reference_slice,
    compute_relative_error,
    compute_slice_error,
    compute_taylor_slice,
    create_generator,
    create_small_batch,
    draw_direction,
)

pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def compute_cross_entropy(logits, targets):
    return F.cross_entropy(logits.flatten(0, -2), targets.flatten())


def compute_sinusoidal_loss(outputs, _):
    outputs = outputs[0] if isinstance(outputs, tuple) else outputs
    return (outputs + torch.arange(outputs.numel()).reshape(outputs.shape) % 7).sin().mean()


def draw_normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def measure_errors(model, loss_fn, batch, scale, oracle=compute_reference_slice):
    """Return the float64 and float32 errors from a float64 reference at the same weights."""
    direction = draw_direction(model, scale)
    float64_model = copy.deepcopy(model).double()
    expected = oracle(float64_model, loss_fn, batch, direction)
    inputs = batch[0].float() if getattr(batch[0], "dtype", None) == torch.float64 else batch[0]
    return [
        compute_relative_error(
            compute_taylor_slice(m, loss_fn, b, direction, generator=create_generator()), expected
        )
        for m, b in [(float64_model, batch), (model, (inputs, batch[1]))]
    ]


@pytest.mark.slow
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "norm",
    [
        nn.LayerNorm(5),
        nn.LayerNorm([4, 5, 5], elementwise_affine=False),
        nn.RMSNorm(5),
        nn.GroupNorm(2, 4),
        nn.BatchNorm2d(4),
        nn.BatchNorm2d(4, momentum=None, affine=False),
        nn.SyncBatchNorm(4),
        nn.InstanceNorm2d(4),
        nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
        nn.LocalResponseNorm(3, alpha=1.0),
        parametrizations.weight_norm(nn.Conv2d(4, 4, 1)),
        parametrizations.spectral_norm(nn.Conv2d(4, 4, 1)),
    ],
    ids=lambda norm: type(norm).__name__,
)
def test_slice_is_correct_through_every_normalization(norm, training):
    layers = [nn.Conv2d(2, 4, 2), copy.deepcopy(norm), nn.SiLU(inplace=True), nn.Conv2d(4, 2, 3)]
    model = nn.Sequential(*layers).train(training)
    # Spectral norm detaches the vectors of its power iteration.
    is_spectral = hasattr(norm, "parametrizations") and hasattr(
        norm.parametrizations.weight[0], "_u"
    )
    oracle = compute_nested_slice if is_spectral else compute_reference_slice
    batch = draw_normal(3, 2, 6, 6), None
    assert max(measure_errors(model, compute_sinusoidal_loss, batch, 0.2, oracle)) < 1e-5


@pytest.mark.parametrize(
    ("build", "inputs"),
    [
        (lambda: MLP(6, 5, width=8), lambda: draw_normal(4, 6)),
        (lambda: CNN((1, 8, 8), 5, width=4), lambda: draw_normal(4, 1, 8, 8)),
        (lambda: ViT((1, 8, 8), 5, width=16), lambda: draw_normal(4, 1, 8, 8)),
        (lambda: GPT(5, width=16), lambda: torch.randint(5, (4, 6))),
    ],
    ids=["mlp", "cnn", "vit", "gpt"],
)
def test_slice_is_correct_on_the_workloads(build, inputs):
    model, x = build(), inputs()
    scale = 0.02 if isinstance(model, GPT) else 0.2
    batch = x, torch.randint(5, x.shape if isinstance(model, GPT) else (4,))
    assert max(measure_errors(model, compute_cross_entropy, batch, scale)) < 1e-5


@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e3])
@pytest.mark.parametrize("onednn", [False, True])
def test_large_products_are_accurate_at_any_direction_scale(scale, onednn, monkeypatch):
    """Large float32 layers use the four-product form. One weight has a zero direction."""
    monkeypatch.setattr("kenian.taylor.matrices._ONEDNN_CPU", onednn)
    model = MLP(96, 128, width=128, depth=4)
    nn.init.zeros_(model.linear2.weight)
    batch = draw_normal(256, 96), torch.randint(128, (256,))
    direction = draw_direction(model, 0.1)
    direction["linear3.weight"].zero_()
    expected = compute_reference_slice(
        copy.deepcopy(model).double(), compute_cross_entropy, batch, direction, 1e-3
    )
    scaled = {name: scale * block for name, block in direction.items()}
    actual = compute_taylor_slice(
        model, compute_cross_entropy, (batch[0].float(), batch[1]), scaled
    )
    assert compute_relative_error([x / scale**2 for x in actual.values()], expected) < 1e-5


def test_wide_convolutions_take_the_four_product_form_too():
    layers = [nn.Conv2d(2, 12, 1), nn.Tanh(), nn.Conv2d(12, 12, 3), nn.ConvTranspose2d(12, 12, 3)]
    batch = draw_normal(4, 2, 12, 12), None
    assert max(measure_errors(nn.Sequential(*layers), compute_sinusoidal_loss, batch, 0.1)) < 1e-5


PADDING_MASK = torch.tensor([[False] * 5, [False] * 3 + [True] * 2])
CAUSAL_MASK = torch.ones(5, 5, dtype=torch.bool).triu(1)


@pytest.mark.slow
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("norm_first", [True, False])
@pytest.mark.parametrize(
    "masks", [{}, {"mask": CAUSAL_MASK, "is_causal": True}, {"src_key_padding_mask": PADDING_MASK}]
)
def test_slice_is_correct_on_transformer_encoder(masks, norm_first, training):
    layer = nn.TransformerEncoderLayer(
        8, 2, 16, 0.1, "gelu", batch_first=True, norm_first=norm_first
    )
    model = nn.TransformerEncoder(layer, 2).train(training)
    batch = {"src": draw_normal(2, 5, 8), **masks}, None
    assert compute_slice_error(model, compute_sinusoidal_loss, batch, 0.1) < 1e-5


def test_slice_is_correct_on_a_whole_transformer():
    model = nn.Transformer(8, 2, 1, 1, 16, activation="gelu")
    inputs = {"src": draw_normal(4, 2, 8), "tgt": draw_normal(5, 2, 8), "tgt_mask": CAUSAL_MASK}
    assert compute_slice_error(model, compute_sinusoidal_loss, (inputs, None), 0.1) < 1e-5


@pytest.mark.parametrize("need_weights", [True, False])
@pytest.mark.parametrize("options", [{}, {"kdim": 3, "add_bias_kv": True, "add_zero_attn": True}])
def test_slice_is_correct_on_multihead_attention(options, need_weights):
    model = nn.MultiheadAttention(8, 2, dropout=0.2, **options)
    inputs = {
        "query": draw_normal(5, 2, 8),
        "key": draw_normal(5, 2, model.kdim),
        "value": draw_normal(5, 2, 8),
        "key_padding_mask": PADDING_MASK,
        "attn_mask": CAUSAL_MASK,
        "need_weights": need_weights,
    }
    assert compute_slice_error(model, compute_sinusoidal_loss, (inputs, None)) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN])
def test_slice_is_correct_on_recurrent_layers(layer):
    model = layer(3, 4, num_layers=2, bidirectional=True, batch_first=True)
    batch = draw_normal(2, 5, 3), None
    assert max(measure_errors(model, compute_sinusoidal_loss, batch, 0.3)) < 1e-5


def test_sparse_embeddings_give_a_dense_slice():
    model = nn.Sequential(nn.Embedding(6, 4, sparse=True), nn.Tanh())
    assert (
        compute_slice_error(model, compute_sinusoidal_loss, (torch.tensor([1, 1, 4]), None)) < 1e-5
    )


def test_a_loss_may_capture_the_parameters():
    model = TwoLayerModel(nn.Identity())
    captured = list(model.parameters())

    def compute_penalised_loss(outputs, targets):
        return F.cross_entropy(outputs, targets) + sum(p.pow(4).sum() for p in captured)

    assert compute_slice_error(model, compute_penalised_loss, create_small_batch()) < 1e-5
    assert (
        compute_slice_error(model, compute_penalised_loss, create_small_batch(), method="central")
        < 1e-5
    )
