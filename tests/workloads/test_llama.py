"""The model of `llama-lm`, its chunked loss, and curvature on it."""

import pytest
import torch
from torch.func import functional_call, grad, vmap
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import kenian
from kenian_workers.models import Llama, chunked_loss
from kenian_workers.workloads.sizes import SizedModel
from tests.workloads.building import build_workload

VOCABULARY = 23
every_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


def make_problem(width=8, depth=2, heads=2, dtype=torch.float64, device="cpu"):
    torch.manual_seed(0)
    model = Llama(VOCABULARY, context=6, width=width, depth=depth, heads=heads).to(device, dtype)
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)  # so that no gain is 1
    tokens = torch.randint(VOCABULARY, (5, 7), device=device)
    return model, {"tokens": tokens[:, :-1], "labels": tokens[:, 1:]}


def compute_plain_loss(model, batch):
    logits = model.head(model.encode(batch["tokens"]))
    return F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())


@pytest.fixture
def small_chunks(monkeypatch):
    """Chunks of 7 rows, which do not divide a batch's 30."""
    for name in ("MAX_CPU_LOGITS", "MAX_GPU_LOGITS"):
        monkeypatch.setattr(chunked_loss, name, 7 * VOCABULARY)


@pytest.mark.slow
def test_the_model_equals_qwen3_in_transformers():
    """Qwen3 is Llama's architecture with QK-norm."""
    transformers = pytest.importorskip("transformers")
    model, batch = make_problem(width=16, dtype=torch.float32)
    config = transformers.Qwen3Config(
        vocab_size=VOCABULARY,
        hidden_size=16,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=8,
    )
    names = {
        "embedding": "model.embed_tokens",
        "blocks": "model.layers",
        "attention_norm": "input_layernorm",
        "mlp_norm": "post_attention_layernorm",
        "norm": "model.norm",
        "head": "lm_head",
        **{name: f"self_attn.{name[0]}_proj" for name in ("query", "key", "value", "out")},
        **{f"{name}_norm": f"self_attn.{name[0]}_norm" for name in ("query", "key")},
        **{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    }
    reference = transformers.Qwen3ForCausalLM(config)
    reference.load_state_dict(
        {
            ".".join(names.get(word, word) for word in name.split(".")): weight
            for name, weight in model.state_dict().items()
        }
    )
    sequences = torch.cat([batch["tokens"], batch["labels"][:, -1:]], dim=1)
    expected = reference(sequences, labels=sequences)
    assert_close(model.head(model.encode(batch["tokens"])), expected.logits[:, :-1])
    assert_close(model(**batch), expected.loss)


def test_the_optimizer_track_shapes_have_twelve_width_squared_weights_in_a_block():
    model = SizedModel(Llama, 50_304, context=1024, width=768, depth=12, heads=6)
    gains = 12 * (2 * 768 + 2 * 128) + 768
    assert model.parameters == 12 * 12 * 768**2 + 2 * 50_304 * 768 + gains


@every_device
@pytest.mark.usefixtures("small_chunks")
def test_the_chunked_loss_has_the_plain_value_gradient_and_hessian(device):
    model, batch = make_problem(device=device)
    parameters = list(model.parameters())

    def differentiate_loss(loss):
        gradients = torch.autograd.grad(3 * loss, parameters, retain_graph=True)
        differentiable = torch.autograd.grad(3 * loss, parameters, create_graph=True)
        total = sum(gradient.square().sum() for gradient in differentiable)
        return loss, gradients, torch.autograd.grad(total, parameters)

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        actual, expected = model(**batch), compute_plain_loss(model, batch)
    assert_close(differentiate_loss(actual), differentiate_loss(expected), rtol=1e-10, atol=1e-11)
    with torch.no_grad():
        assert_close(model(**batch), expected, rtol=1e-12, atol=0)


@every_device
@pytest.mark.usefixtures("small_chunks")
def test_the_chunked_loss_is_as_accurate_as_the_plain_one_under_autocast(device):
    model, batch = make_problem(width=16, dtype=torch.float32, device=device)

    def compute_gradient(loss):
        return torch.cat([g.flatten() for g in torch.autograd.grad(loss, [*model.parameters()])])

    exact = compute_gradient(compute_plain_loss(model, batch))
    with torch.autocast(device, torch.bfloat16):
        chunked, unchunked = model(**batch), compute_plain_loss(model, batch)
    assert_close(chunked, unchunked, rtol=1e-3, atol=0)
    errors = [(compute_gradient(loss) - exact).norm() for loss in (chunked, unchunked)]
    assert errors[0] < 1.5 * errors[1]


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("is_training", [False, True])
def test_no_tensor_holds_more_than_one_chunk_of_logits(is_training):
    class RecordLogitRows(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and VOCABULARY in result.shape:
                row_counts.add(result.numel() // VOCABULARY)
            return result

    (model, batch), row_counts = make_problem(), set()
    with RecordLogitRows(), torch.set_grad_enabled(is_training):
        loss = model(**batch)
        if is_training:
            loss.backward()
    assert row_counts == {7, 2, 8}  # a full chunk, the last one, and weights of width 8


@pytest.mark.slow
@pytest.mark.usefixtures("small_chunks")
def test_the_chunked_loss_compiles_as_one_graph():
    model, batch = make_problem(depth=1)
    losses = torch.compile(model, backend="aot_eager", fullgraph=True)(**batch), model(**batch)
    assert_close(*(torch.autograd.grad(loss, [*model.parameters()]) for loss in losses))


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_a_stack_of_models_runs_under_vmap():
    model, batch = make_problem(depth=1)
    stacked = {name: torch.stack([p.detach()] * 2) for name, p in model.named_parameters()}
    gradients = vmap(grad(lambda weights: functional_call(model, weights, (), batch)))(stacked)
    expected = torch.autograd.grad(model(**batch), [*model.parameters()])
    assert_close([gradient[1] for gradient in gradients.values()], list(expected))


def make_gradient_function(model, batch):
    """Return the gradient as a function of the flat parameters, and their current values."""
    parameters = list(model.parameters())
    center = torch.nn.utils.parameters_to_vector(parameters).detach()

    def compute_gradient(point):
        torch.nn.utils.vector_to_parameters(point, parameters)
        gradients = torch.autograd.grad(compute_plain_loss(model, batch), parameters)
        torch.nn.utils.vector_to_parameters(center, parameters)
        return torch.cat([gradient.flatten() for gradient in gradients])

    return compute_gradient, center


@pytest.mark.usefixtures("small_chunks")
def test_kenians_slice_is_exact_and_matches_finite_differences():
    model, batch = make_problem(depth=1)
    compute_gradient, center = make_gradient_function(model, batch)
    step = 3e-4 * F.normalize(compute_gradient(center), dim=0)
    plus, baseline, minus = (compute_gradient(center + sign * step) for sign in (1, 0, -1))
    optimizer = kenian.Kenian(model.parameters(), gate="none", slice_beta=0.0)
    model(**batch).backward()
    optimizer.probe(model, None, batch)
    optimizer.step()
    actual = torch.cat([optimizer.state[p]["slice_avg"].flatten() for p in model.parameters()])
    expected = (plus - 2 * baseline + minus) / 3e-4**2
    assert optimizer.probe_route == "taylor"
    assert (actual - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.slow
@pytest.mark.usefixtures("small_chunks")
def test_the_hessian_trace_matches_finite_differences():
    model, batch = make_problem(width=4, depth=1, heads=1)
    compute_gradient, center = make_gradient_function(model, batch)
    baseline, offsets = compute_gradient(center), 1e-7 * torch.eye(len(center), dtype=center.dtype)
    expected = sum(
        float(compute_gradient(center + offset)[index] - baseline[index]) / 1e-7
        for index, offset in enumerate(offsets)
    )
    estimate = kenian.estimate_trace(model, None, [batch], budget=100)
    assert abs(estimate.value - expected) <= 4 * estimate.stderr + 1e-4 * abs(expected)
    assert estimate.stderr < 0.1 * abs(expected)


def test_an_uploaded_text_is_read_as_bytes_with_the_next_as_labels(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text("\n".join(f"línea {number}" for number in range(400)), encoding="utf-8")
    workload = build_workload("llama-lm", data=path, context=8, width=8)
    inputs, targets = workload.prepare(*workload.train.take(slice(2)))
    assert bytes(inputs["tokens"].flatten().tolist()) == path.read_bytes()[:16]
    assert bytes(inputs["labels"].flatten().tolist()) == path.read_bytes()[1:17]
    assert (targets, workload.count_targets(inputs)) == (None, 16)
    assert workload.resplit(1).no_decay == workload.no_decay
