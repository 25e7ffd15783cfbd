"""Models from `transformers`, which take mappings and return output objects."""

import pytest
import torch
from torch.nn import functional as F

from kenian import third_order_slice
from tests.library.taylor.oracle import (
    compute_reference_slice,
    compute_relative_error,
    compute_slice_error,
    compute_taylor_slice,
    draw_direction,
)

transformers = pytest.importorskip("transformers")


def compute_next_token_loss(outputs, tokens):
    return F.cross_entropy(outputs.logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.slow
def test_slice_is_correct_on_a_small_checkpointed_gpt2(attention):
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=11, n_embd=8, n_layer=2, n_head=2, attn_implementation=attention
    )
    model = transformers.GPT2LMHeadModel(config)
    model.gradient_checkpointing_enable()
    tokens = torch.randint(11, (2, 5))
    inputs = {"input_ids": tokens, "attention_mask": torch.tensor([[1] * 5, [1, 1, 1, 0, 0]])}
    assert compute_slice_error(model, compute_next_token_loss, (inputs, tokens), 0.02) < 1e-5


@pytest.mark.slow
def test_grouped_experts_give_the_slice_of_a_loop_over_experts():
    """Mixtral casts to float32 inside, so central differences are accurate to only two digits."""
    torch.manual_seed(0)
    config = transformers.MixtralConfig(
        vocab_size=11,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_local_experts=2,
        initializer_range=0.3,
    )
    model, tokens = transformers.MixtralForCausalLM(config), torch.randint(11, (2, 5))
    arguments = model, compute_next_token_loss, (tokens, tokens), draw_direction(model, 0.1)
    model.set_experts_implementation("grouped_mm")
    grouped = compute_taylor_slice(*arguments)
    assert compute_relative_error(grouped, third_order_slice(*arguments, method="central")) < 2e-2
    model.set_experts_implementation("eager")
    assert compute_relative_error(grouped, compute_taylor_slice(*arguments)) < 1e-5


@pytest.mark.hub
@pytest.mark.slow
def test_slice_is_correct_on_distilgpt2():
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    text = "Third derivatives are easy to get wrong."
    inputs = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")
    batch, direction = (inputs, inputs["input_ids"]), draw_direction(model, 0.01)
    float32_slice = compute_taylor_slice(model, compute_next_token_loss, batch, direction)
    float64_slice = compute_taylor_slice(model.double(), compute_next_token_loss, batch, direction)
    expected = compute_reference_slice(model, compute_next_token_loss, batch, direction, 3e-4)
    errors = (
        compute_relative_error(float64_slice, expected),
        compute_relative_error(float32_slice, expected),
    )
    print(f"relative error: {errors[0]:.1e} in float64, {errors[1]:.1e} in float32")
    assert errors[0] < 1e-5
    assert errors[1] < 5e-5  # its float32 gradient is itself off by 3e-5
