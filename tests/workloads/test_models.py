import pytest
import torch
from torch import nn

from kenian_workers.errors import InputError
from kenian_workers.models import CNN, GPT, MLP, ViT
from kenian_workers.models.transformer import Block
from kenian_workers.workloads.sizes import SizedModel
from tests.workloads.building import build_workload


def test_the_published_models_have_the_published_parameter_counts():
    vit = SizedModel(ViT, (3, 32, 32), 100, width=512, depth=12, heads=8)
    gpt = SizedModel(GPT, 50_257, context=512, width=384, depth=11, heads=6)
    assert (vit.parameters, gpt.parameters) == (37_938_788, 39_015_168)


@pytest.mark.parametrize("causal", [False, True])
def test_a_block_equals_pytorchs_pre_norm_layer(causal):
    block = Block(8, 2, 0.0, causal=causal)
    layer = nn.TransformerEncoderLayer(8, 2, 32, 0.0, "gelu", batch_first=True, norm_first=True)
    reference_layers = [layer.norm1, layer.self_attn, layer.norm2, layer.linear1, layer.linear2]
    for parameter, reference in zip(
        block.parameters(), nn.ModuleList(reference_layers).parameters(), strict=True
    ):
        parameter.data = reference.data
    x = torch.randn(3, 5, 8)
    mask = nn.Transformer.generate_square_subsequent_mask(5) if causal else None
    torch.testing.assert_close(block(x), layer(x, mask))


def test_a_gpt_is_causal():
    model, tokens = GPT(10, context=6, width=8), torch.tensor([[1, 2, 3, 4], [1, 2, 3, 9]])
    first, second = model(tokens)
    torch.testing.assert_close(first[:3], second[:3])
    assert not torch.allclose(first[3], second[3])


@pytest.mark.parametrize(
    ("model", "arguments", "inputs"),
    [
        (MLP, (5, 3), torch.ones(4, 5)),
        (CNN, ((2, 7, 9), 3), torch.ones(4, 2, 7, 9)),
        (ViT, ((2, 8, 12), 3), torch.ones(4, 2, 8, 12)),
        (GPT, (3,), torch.ones(4, 5, dtype=torch.long)),
    ],
)
def test_dropout_acts_in_training_only_and_keeps_the_weights_names(model, arguments, inputs):
    baseline, with_dropout = model(*arguments), model(*arguments, dropout=0.5)
    with_dropout.load_state_dict(baseline.state_dict())
    assert not torch.equal(with_dropout(inputs), baseline(inputs))
    assert torch.equal(with_dropout.eval()(inputs), baseline(inputs))


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"width": 16_384, "depth": 64}, "limit is 1,000,000,000"), ({"heads": 5}, "heads")],
)
def test_impossible_sizes_are_rejected_before_allocation(settings, message):
    with pytest.raises(InputError, match=message):
        build_workload("text-gpt", **settings)
