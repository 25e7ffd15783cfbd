"""Hugging Face's models, from their own loss and with a collator's batches."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from kenian.curvature.errors import UnsupportedModelError
from tests.library.curvature.structured.dense import compute_dense_traces, estimate_structured_trace

transformers = pytest.importorskip("transformers")

DECODER = {
    "vocab_size": 7,
    "hidden_size": 4,
    "intermediate_size": 4,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 2,
}
CONFIGS = {
    "gpt2": {
        "vocab_size": 7,
        "n_positions": 6,
        "n_embd": 4,
        "n_layer": 1,
        "n_head": 2,
        "n_inner": 4,
    },
    "gemma": DECODER,
    "mixtral": DECODER | {"num_local_experts": 3},
    "t5": {"vocab_size": 7, "d_model": 3, "d_kv": 2, "d_ff": 2, "num_layers": 1, "num_heads": 2},
}
CONFIGS["t5"] |= {"relative_attention_num_buckets": 4, "decoder_start_token_id": 0}


def build_problem(name, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **CONFIGS[name], **settings)
    model_class = (
        transformers.AutoModelForSeq2SeqLM if name == "t5" else transformers.AutoModelForCausalLM
    )
    model = model_class.from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(0, 0.5)
    ids, mask = torch.randint(1, 7, (4, 4)), torch.arange(4) < torch.tensor([[4], [3], [2], [4]])
    batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}
    return model, batch


def compute_reference(model, batch, operator):
    if model.config.model_type == "mixtral":
        model.set_experts_implementation("eager")
    with sdpa_kernel(SDPBackend.MATH):
        if operator == "hessian":
            return compute_dense_traces(model, lambda outputs, _: outputs.loss, (batch, None))
        logits_model = torch.nn.Module()
        logits_model.forward = lambda _: model(**batch).logits
        logits_model.named_parameters = model.named_parameters
        labels, shift = batch["labels"], int(not model.config.is_encoder_decoder)

        def loss_fn(outputs, _):
            return torch.nn.functional.cross_entropy(outputs[:, : 4 - shift].mT, labels[:, shift:])

        return compute_dense_traces(logits_model, loss_fn, (None, None), "ggn")


@pytest.mark.parametrize("operator", ["hessian", "fisher"])
@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.slow
def test_every_parameter_has_a_rule_and_its_dense_trace(name, operator, monkeypatch):
    monkeypatch.setattr("kenian.curvature.structured.plan._MAX_ROWS", 2)
    model, batch = build_problem(name)
    batches = [{key: value[rows] for key, value in batch.items()} for rows in ([0, 1, 3], [2])]
    estimate = estimate_structured_trace(
        model, None, map(transformers.BatchEncoding, batches), operator
    )
    assert "in parameter space" not in " ".join(estimate.notes)
    assert estimate.per_parameter == pytest.approx(
        compute_reference(model, batch, operator), rel=1e-3, abs=1e-5
    )


@pytest.mark.slow
def test_a_balancing_loss_that_couples_the_samples_is_rejected():
    model, batch = build_problem("mixtral", output_router_logits=True, router_aux_loss_coef=1.0)
    with pytest.raises(UnsupportedModelError):
        estimate_structured_trace(model, None, [batch])
