"""Models on which autograd's second derivative, or the way to call them, is not the usual one."""

import copy
import os
import random
from functools import partial

import pytest
import torch
from torch import distributed, nn
from torch.jit._script import script  # newer releases no longer export it
from torch.nn import functional

from kenian import estimate_trace, trace_penalty
from kenian.curvature import UnsupportedModelError
from kenian.objective import take_rows
from tests.library.curvature.components import (
    COMPONENTS,
    WIDTH,
    Reversal,
    SavedSwish,
    Wrapped,
    compose_model,
)
from tests.library.curvature.dense import (
    compute_cross_entropy,
    compute_dense_hessian,
    compute_dense_matrix,
    take_snapshot,
)

OPERATORS = ("hessian", "ggn", "fisher", "empirical_fisher")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def create_labelled_batches(*sizes):
    return [(torch.randn(n, WIDTH).double(), torch.randint(WIDTH, (n,))) for n in sizes]


def compute_true_trace(model, batches, loss_fn=compute_cross_entropy):
    return compute_dense_hessian(model, batches, loss_fn).trace().item()


def assert_trace_equals(expected, *args, methods=("exact", "auto"), **options):
    for method in methods:
        trace = estimate_trace(*args, method=method, **options)
        assert abs(trace.value - expected) < 5 * trace.stderr + 1e-4 * abs(expected) + 1e-7, trace
    return trace


@pytest.mark.parametrize("seed", range(len(COMPONENTS) + 8))
@pytest.mark.slow
def test_a_model_of_any_components_gets_its_trace(seed):
    generator = random.Random(seed)
    torch.manual_seed(seed)
    names = list(COMPONENTS)[seed : seed + 1] or generator.sample(list(COMPONENTS), 3)
    model, reference_model = compose_model(names)
    batches = create_labelled_batches(6, 4)
    operator = generator.choice(OPERATORS) if len(names) > 1 else ("hessian")
    expected = compute_dense_matrix(operator, reference_model, batches).trace().item()
    if generator.random() < 0.7:
        model, batches = model.float(), [(inputs.float(), labels) for inputs, labels in batches]
    if "batch norm" in names:  # its statistics depend on the batch, so only the order may vary
        batches = [take_rows(batch, torch.randperm(len(batch[1]))) for batch in batches]
    else:
        samples = tuple(map(torch.cat, zip(*batches, strict=True)))
        boundaries = sorted(generator.sample(range(1, 10), generator.randint(0, 2)))
        batches = [take_rows(samples, rows) for rows in torch.randperm(10).tensor_split(boundaries)]
    before = take_snapshot(model)
    assert_trace_equals(
        expected, model, compute_cross_entropy, batches, operator=operator, budget=16
    )
    assert take_snapshot(model) == before


def test_a_wrong_second_derivative_is_named_and_kept_from_the_structured_estimator():
    model, _ = compose_model(["saved swish"])
    assert "SavedSwish" in str(
        estimate_trace(model, compute_cross_entropy, create_labelled_batches(8)).notes
    )
    with pytest.raises(UnsupportedModelError, match=r"disagrees.*SavedSwish"):
        estimate_trace(
            model, compute_cross_entropy, create_labelled_batches(8), method="structured"
        )


@pytest.mark.slow
def test_a_fault_in_a_small_layer_beside_a_large_one_is_found():
    def call_layer(layers, x):
        return 30 * layers[0](x) + 0.01 * SavedSwish.apply(layers[1](x))

    model = Wrapped(nn.ModuleList([nn.Linear(WIDTH, WIDTH) for _ in range(2)]), call_layer)
    batches = [(torch.randn(8, WIDTH), torch.randn(8, WIDTH))]
    assert "SavedSwish" in estimate_trace(model, nn.MSELoss(), batches).notes[-1]


@pytest.mark.parametrize("name", ["hardsigmoid", "weight norm", "relu", "float32 cast"])
def test_common_layers_keep_the_autograd_route(name):
    model, _ = compose_model([name])
    assert "finite differences" not in str(
        estimate_trace(model, compute_cross_entropy, create_labelled_batches(8)).notes
    )


def test_a_saturated_model_keeps_the_autograd_route():
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False))
    for layer in model:
        layer.weight.data = 5.5 * torch.eye(WIDTH)
    batches = [(torch.eye(WIDTH), torch.arange(WIDTH))]
    assert "finite differences" not in str(
        estimate_trace(model, compute_cross_entropy, batches).notes
    )


@pytest.mark.parametrize("name", ["layer norm", "saved swish"])
def test_a_model_too_large_for_float64_is_checked_in_float32(name, monkeypatch):
    monkeypatch.setattr("kenian.curvature.operators.routes._BYTES_PER_PARAMETER", 2**40)
    model, observed = compose_model([name])[0].float(), set()
    model.register_forward_hook(lambda module, inputs, output: observed.add(output.dtype))
    inputs, labels = create_labelled_batches(8)[0]
    notes = estimate_trace(model, compute_cross_entropy, [(inputs.float(), labels)], budget=8).notes
    assert ("SavedSwish" in str(notes)) == (torch.float64 in observed) == (name == "saved swish")


def test_a_backward_pass_that_is_no_derivative_is_refused_by_name():
    model = Wrapped(nn.Linear(WIDTH, WIDTH).double(), lambda layer, x: Reversal.apply(layer(x)))
    with pytest.raises(UnsupportedModelError, match=r"not the derivative.*Reversal"):
        estimate_trace(model, compute_cross_entropy, create_labelled_batches(8))


def test_a_cast_in_the_loss_does_not_round_the_differences_away():
    model = nn.Sequential(nn.EmbeddingBag(6, 2), nn.Linear(2, 3)).double()
    batches = [(torch.randint(6, (5, 3)), torch.randint(3, (5,)))]
    expected = compute_true_trace(model, batches)
    assert_trace_equals(
        expected,
        model.float(),
        lambda out, y: compute_cross_entropy(out.float(), y),
        batches,
    )


@pytest.mark.parametrize("operator", ["hessian", "ggn"])
def test_a_loss_without_a_second_derivative_is_differenced(operator):
    def compute_ctc_loss(scores, labels):
        lengths = [scores.shape[1]] * len(scores), [2] * len(scores)
        return functional.ctc_loss(scores.log_softmax(2).transpose(0, 1), labels, *lengths)

    model = nn.Linear(2, 3).double()  # linear, so that both matrices are the same
    batches = [(torch.randn(n, 5, 2).double(), torch.randint(1, 3, (n, 2))) for n in (3, 1)]
    assert_trace_equals(
        compute_true_trace(model, batches, compute_ctc_loss),
        model,
        compute_ctc_loss,
        batches,
        operator=operator,
    )


def test_a_detached_value_is_a_constant_for_the_trace_and_the_penalty():
    def apply_quantized(layer, x):
        w = layer.weight
        return x @ (w + (torch.round(128 * w) / 128 - w).detach()).T

    model, inputs = Wrapped(nn.Linear(2, 1, bias=False), apply_quantized), torch.randn(8, 2)
    batch, expected = (inputs, torch.zeros(8, 1)), 2 * inputs.square().sum(1).mean().item()
    assert_trace_equals(expected, model, nn.MSELoss(), [batch])
    assert trace_penalty(model, nn.MSELoss(), batch).item() == pytest.approx(expected)


def compute_residual(values, points):
    (slope,) = torch.autograd.grad(values.sum(), points, create_graph=True)
    return (slope - values).square().mean()


class Physical(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, points):
        return compute_residual(self.inner(points.requires_grad_()), points)


def test_a_loss_may_differentiate_the_outputs_by_the_inputs():
    model = nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1)).double()
    points = torch.randn(7, 1).double()
    combined = Wrapped(Physical(model), lambda inner, x: inner(x)[None])
    expected = compute_true_trace(combined, [(points.clone(), points)], lambda loss, _: loss.sum())
    blocks = [block.clone() for block in points.split([5, 2])]
    assert_trace_equals(
        expected, Physical(model), None, [{"points": block} for block in blocks], budget=12
    )
    batches = [(block.requires_grad_(), block) for block in blocks]
    assert_trace_equals(expected, model, compute_residual, batches, budget=12)
    with pytest.raises(UnsupportedModelError, match="derivative of the outputs"):
        estimate_trace(model, compute_residual, batches, operator="ggn")


@pytest.mark.parametrize("compile_mode", ["model", "blocks", "wrapper"])
@pytest.mark.slow
def test_compiled_code_runs_as_it_was_written(compile_mode):
    def fail_compilation(graph, inputs):
        raise AssertionError("compiled")

    model, _ = compose_model(["gelu"])
    batches = create_labelled_batches(6)
    expected = compute_true_trace(model, batches)
    if compile_mode == "wrapper":
        model = torch.compile(model, backend=fail_compilation)
    else:
        (model if compile_mode == "model" else model[1]).compile(backend=fail_compilation)
    assert_trace_equals(expected, model, compute_cross_entropy, batches, budget=16)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
def test_a_scripted_model_gets_its_trace():
    model = nn.Sequential(nn.Linear(WIDTH, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, WIDTH))
    batches = create_labelled_batches(6)
    expected = compute_true_trace(model.double(), batches)
    float32_batches = [(inputs.float(), labels) for inputs, labels in batches]
    assert_trace_equals(
        expected, script(model.float()), compute_cross_entropy, float32_batches, budget=16
    )


def test_a_model_that_changes_between_products_is_refused():
    loss_model = torch.Generator().manual_seed(0)
    layer = nn.Linear(WIDTH, WIDTH).double()
    model = Wrapped(layer, lambda layer, x: layer(x) * torch.rand(WIDTH, generator=loss_model))
    with pytest.raises(UnsupportedModelError, match="a generator of its own"):
        estimate_trace(
            model,
            compute_cross_entropy,
            create_labelled_batches(4),
            method="hutchinson",
            memory=400,
        )


def test_the_row_of_a_padding_token_counts_nothing():
    model = nn.Sequential(nn.Embedding(2, WIDTH, padding_idx=0), nn.Linear(WIDTH, WIDTH)).double()
    batch = torch.tensor([0, 1, 0, 1]), torch.tensor([0, 1, 2, 1])
    expected = compute_dense_hessian(model, [batch]).trace().item()
    assert_trace_equals(expected, model, compute_cross_entropy, [batch], budget=16)


class OwnLoss(nn.Module):
    def __init__(self, inner, loss_fn, returns_logits=True):
        super().__init__()
        self.inner, self.loss_fn, self.returns_logits = inner, loss_fn, returns_logits

    def forward(self, inputs, labels):
        logits = self.inner(inputs)
        loss = self.loss_fn(logits, labels)
        return {"loss": loss, "logits": logits} if self.returns_logits else loss


def convert_to_dicts(batches):
    return [{"inputs": inputs, "labels": labels} for inputs, labels in batches]


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_models_own_loss_gives_the_whole_batchs_trace(reduction):
    model, batches = compose_model(["gelu"])[0], create_labelled_batches(8, 1, 3, 2)
    loss_fn = nn.CrossEntropyLoss(reduction=reduction)
    expected, loss_model = compute_true_trace(model, batches, loss_fn), OwnLoss(model, loss_fn)
    assert_trace_equals(expected, loss_model, None, convert_to_dicts(batches), budget=16)
    pairs = [(named, None) for named in convert_to_dicts(batches)]
    assert_trace_equals(expected, loss_model, lambda out, _: out["loss"], pairs, budget=16)


@pytest.mark.parametrize("returns_logits", [True, False])
@pytest.mark.parametrize("operator", ["ggn", "fisher", "empirical_fisher"])
def test_the_other_matrices_come_from_a_models_own_loss_too(operator, returns_logits):
    model, batches = compose_model(["gelu"])[0], create_labelled_batches(8, 1)
    expected = compute_dense_matrix(operator, model, batches).trace().item()
    loss_model = OwnLoss(model, compute_cross_entropy, returns_logits)
    assert_trace_equals(
        expected, loss_model, None, convert_to_dicts(batches), operator=operator, budget=16
    )


def test_gauss_newton_drops_no_term_of_the_loss():
    def with_term(logits, labels):
        return compute_cross_entropy(logits, labels) + 0.01 * logits.square().mean()

    model, batches = nn.Linear(WIDTH, WIDTH).double(), create_labelled_batches(8)
    pairs = [(named, None) for named in convert_to_dicts(batches)]
    loss_model = OwnLoss(model, compute_cross_entropy)

    def loss_fn(out, _):
        return out["loss"] + 0.01 * out["logits"].square().mean()

    assert_trace_equals(
        compute_true_trace(model, batches, with_term), loss_model, loss_fn, pairs, operator="ggn"
    )
    hidden = OwnLoss(model, lambda logits, _: logits.exp().mean(), returns_logits=False)
    with pytest.raises(UnsupportedModelError, match="already the loss"):
        estimate_trace(hidden, None, convert_to_dicts(batches), operator="ggn")
    with pytest.raises(UnsupportedModelError, match="auxiliary loss"):
        estimate_trace(
            model,
            lambda o, y: compute_cross_entropy(o, y) + model.bias.norm(),
            batches,
            operator="ggn",
        )


@pytest.mark.slow
def test_a_llama_with_checkpoints_is_weighed_by_its_shifted_labels():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 4, "intermediate_size": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=5, num_hidden_layers=1, initializer_range=0.5, **sizes
    )
    model = transformers.LlamaForCausalLM(config).train()
    tokens = [torch.randint(5, (1, length)) for length in (12, 2)]
    batches = [transformers.BatchEncoding({"input_ids": t, "labels": t}) for t in tokens]
    options = {"parameters": ["model.layers.0.mlp", "model.norm"], "method": "exact"}
    baseline = copy.deepcopy(model)
    batch_traces = [estimate_trace(baseline, None, [batch], **options).value for batch in batches]
    model.gradient_checkpointing_enable()
    joint_trace = estimate_trace(model, None, batches, **options)
    assert joint_trace.value == pytest.approx(
        (11 * batch_traces[0] + batch_traces[1]) / 12, rel=1e-4
    )
    assert "finite differences" not in str(joint_trace.notes)


@pytest.mark.slow
def test_sharded_parameters_are_refused(tmp_path):
    from torch.distributed.fsdp import fully_shard

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = distributed.FileStore(str(tmp_path / "store"), 1)
    distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        model, [batch] = fully_shard(compose_model(["gelu"])[0]), create_labelled_batches(4)
        for function in (estimate_trace, trace_penalty):
            with pytest.raises(UnsupportedModelError, match="sharded"):
                function(model, compute_cross_entropy, batch)
    finally:
        distributed.destroy_process_group()


def test_tf32_is_disabled_during_a_trace_and_restored(request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    model, observed = compose_model(["gru"])[0], set()

    def read_settings():
        return matmul.fp32_precision, torch.backends.cudnn.enabled

    model.register_forward_hook(lambda *_: observed.add(read_settings()))
    estimate_trace(model, compute_cross_entropy, create_labelled_batches(4), budget=8)
    assert (observed, read_settings()) == ({("ieee", False)}, ("tf32", True))


def test_an_out_of_memory_error_splits_the_batch_or_is_raised():
    def build_limited(max_rows):
        def call_layer(layer, x):
            if len(x) > max_rows:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return layer(x)

        return Wrapped(inner, call_layer)

    inner, batches = nn.Linear(WIDTH, WIDTH).double(), create_labelled_batches(16)
    assert_trace_equals(
        compute_true_trace(inner, batches),
        build_limited(4),
        compute_cross_entropy,
        batches,
        methods=["exact"],
    )
    with pytest.raises(torch.OutOfMemoryError):
        estimate_trace(build_limited(1), compute_cross_entropy, take_rows(batches[0], slice(4)))
