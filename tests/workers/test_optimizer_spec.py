"""An ordinary optimizer runs unchanged, whatever its calling convention."""

import random

import numpy as np
import pytest
import torch
from torch import nn

from kenian.optim import AdamW, Kenian
from kenian_schemas.catalog import Choice
from kenian_workers import InputError, Split, get_parameter_roles
from kenian_workers.context import Context
from kenian_workers.loading import load_workload
from kenian_workers.training import train_model
from tests.workers.toys import (
    build_mlp,
    build_noisy_mlp,
    get_active_settings,
    get_losses,
    register_plugin,
    register_toy,
    run_trial,
    run_trials,
)

pytestmark = pytest.mark.usefixtures("registry")
FULL_BATCH = {"batch_size": 50, "clip": None, "warmup": 0, "schedule": "constant"}


def train_toy_model(workload, name):
    loaded_workload = load_workload(workload, Context())
    return loaded_workload, train_model(
        loaded_workload, Choice(name=name, settings={}), 0, lambda _: None
    )


def assert_matches_manual_loop(build_optimizer, run_step, steps=4):
    """Assert that training matches a loop over `run_step(optimizer, closure)`."""
    settings = FULL_BATCH | {"steps": steps, "precision": "float64"}
    loaded_workload, model = train_toy_model(
        register_toy(settings=settings), register_plugin(build_optimizer)
    )
    reference_model = loaded_workload.build_model(0)
    optimizer = build_optimizer(reference_model)
    inputs, targets = loaded_workload.definition.train

    def closure():
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(reference_model(inputs.double()), targets)
        loss.backward()
        return loss

    for _ in range(steps):
        run_step(optimizer, closure)
    torch.testing.assert_close(model.state_dict(), reference_model.state_dict())


def test_lbfgs_gets_its_closure():
    assert_matches_manual_loop(
        lambda model: torch.optim.LBFGS(model.parameters(), 0.5, max_iter=3),
        lambda optimizer, closure: optimizer.step(closure),
    )


class Lookahead(torch.optim.SGD):
    """Evaluates its gradient one momentum step ahead."""

    def step(self, closure=None):
        pairs = [(p, state["momentum_buffer"].clone()) for p, state in self.state.items()]
        for p, momentum in pairs:
            p.data.sub_(momentum, alpha=0.1)
        with torch.enable_grad():
            closure()
        for p, momentum in pairs:
            p.data.add_(momentum, alpha=0.1)
        super().step()


def test_an_optimizer_that_updates_before_its_closure_costs_one_gradient():
    def build_optimizer(model):
        return Lookahead(model.parameters(), 0.1, momentum=0.9)

    assert_matches_manual_loop(build_optimizer, lambda optimizer, closure: optimizer.step(closure))
    assert run_trial(register_toy(), register_plugin(build_optimizer)).gradient_evaluations == 24


class Extragradient(torch.optim.SGD):
    """Reads the gradient first, and silently becomes plain SGD without a closure."""

    def step(self, closure=None):
        if closure is not None:
            pairs = [(p, p.grad.clone()) for p in self.param_groups[0]["params"]]
            for p, gradient in pairs:
                p.data.sub_(gradient)
            closure()
            for p, gradient in pairs:
                p.data.add_(gradient)
        super().step()


def test_an_optimizer_that_reads_a_gradient_before_its_closure_gets_both():
    assert_matches_manual_loop(
        lambda model: Extragradient(model.parameters(), 0.1),
        lambda optimizer, closure: (closure(), optimizer.step(closure)),
    )


class IgnoresClosure(torch.optim.SGD):
    def step(self, closure=None):
        super().step()


def test_an_optimizer_that_ignores_its_closure_still_gets_gradients():
    assert_matches_manual_loop(
        lambda model: IgnoresClosure(model.parameters(), 0.1),
        lambda optimizer, closure: (closure(), optimizer.step()),
    )


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Linear(4, 16), nn.Linear(16, 3)

    def forward(self, inputs):
        tokens = self.tokens(inputs).view(-1, 1, 2, 8)
        return self.head(nn.functional.scaled_dot_product_attention(*[tokens] * 3).flatten(1))


@pytest.mark.parametrize("build_model", [build_mlp, Attention])
def test_an_optimizer_that_differentiates_its_gradient_gets_the_unclipped_hessian(build_model):
    records = []

    class HessianProbe(torch.optim.SGD):
        def step(self):
            params = self.param_groups[0]["params"]
            gradients = [p.grad for p in params]
            products = torch.autograd.grad(sum(g.sum() for g in gradients), params)
            records.append((float(nn.utils.get_total_norm(gradients).detach()), products))

    name = register_plugin(lambda model: HessianProbe(model.parameters()))
    workload = register_toy(
        build_model, FULL_BATCH | {"clip": 0.01, "precision": "float64", "steps": 2}
    )
    assert run_trial(workload, name).gradient_evaluations == 2 * (1 + 2)
    loaded_workload = load_workload(workload, Context())
    inputs, targets = loaded_workload.definition.train

    def compute_gradients(shift):
        model = loaded_workload.build_model(0)
        for parameter in model.parameters():
            parameter.data.add_(shift)
        loss = nn.functional.cross_entropy(model(inputs.double()), targets)
        return torch.autograd.grad(loss, model.parameters())

    expected = [
        (a - b) / 2e-6
        for a, b in zip(compute_gradients(1e-6), compute_gradients(-1e-6), strict=True)
    ]
    assert records[-1][0] == pytest.approx(0.01, rel=1e-4)
    torch.testing.assert_close(list(records[-1][1]), expected, rtol=1e-5, atol=1e-7)


def test_named_parameters_and_groups_keep_their_own_rates():
    def build_optimizer(model):
        named_parameters = list(model.named_parameters())
        groups = [
            {"params": [pair for pair in named_parameters if "bias" in pair[0]], "lr": 0.0},
            {"params": [pair for pair in named_parameters if "bias" not in pair[0]]},
        ]
        return torch.optim.SGD(groups, 0.1)

    loaded_workload, model = train_toy_model(register_toy(), register_plugin(build_optimizer))
    initial_model = loaded_workload.build_model(0)
    assert torch.equal(model[0].bias, initial_model[0].bias)
    assert not torch.equal(model[0].weight, initial_model[0].weight)


def test_the_weights_of_eval_are_evaluated_and_those_of_train_are_trained():
    class ZeroInEvaluation(torch.optim.SGD):
        saved = None

        def eval(self):
            self.saved = {p: p.data for p in self.param_groups[0]["params"]}
            for p in self.saved:
                p.data = torch.zeros_like(p)

        def train(self):
            for p, values in (self.saved or {}).items():
                p.data = values

    workload = register_toy()
    zeroed, baseline = (
        run_trial(workload, register_plugin(lambda model, *, cls=cls: cls(model.parameters(), 0.1)))
        for cls in (ZeroInEvaluation, torch.optim.SGD)
    )
    assert zeroed.curve.validation_loss == pytest.approx([np.log(3)] * 3)
    assert zeroed.curve.train_loss == baseline.curve.train_loss


def test_probe_is_called_after_backward_with_a_fraction_of_the_batch():
    calls = []

    class ProbingSGD(torch.optim.SGD):
        probe_cost = 2

        def probe(self, model, loss_fn, batch):
            calls.append((len(batch[0]), model[0].weight.grad is not None))
            loss_fn(model(batch[0]), batch[1])

        def diagnostics(self):
            return {"answer": 42}

    outcome = run_trial(
        register_toy(), register_plugin(lambda model: ProbingSGD(model.parameters()))
    )
    assert set(calls) == {(4, True)}
    assert outcome.gradient_evaluations == 24 * (1 + 2 / 4)
    assert outcome.curve.diagnostics == {"answer": [42.0] * 3}


def test_an_optimizer_that_draws_global_random_numbers_ties_with_adamw():
    class RandomOptimizer(AdamW):
        def step(self, closure=None):
            torch.rand(5), random.random(), np.random.rand()
            super().step(closure)
            torch.rand(3), random.random(), np.random.rand()

    def build_optimizer(model, lr=0.01):
        torch.rand(11)
        return RandomOptimizer(model.parameters(), lr)

    def augment(inputs, generator):
        jitter = random.random() + np.random.rand() + torch.rand(())
        return inputs + 0.1 * jitter * torch.randn(inputs.shape, generator=generator)

    workload = register_toy(build_noisy_mlp, augment=augment)
    trials = [(seed, {"lr": 0.01}) for seed in range(4)]
    actual, adamw = (
        run_trials(workload, name, trials) for name in (register_plugin(build_optimizer), "adamw")
    )
    assert list(map(get_losses, actual)) == list(map(get_losses, adamw))
    assert len({outcome.validation_loss for outcome in adamw}) == 4


def test_an_optimizers_random_numbers_differ_by_step_and_by_seed():
    draws = []

    class RandomOptimizer(torch.optim.SGD):
        def step(self):
            draws.append(float(torch.rand((), dtype=torch.float64)))

    run_trials(
        register_toy(),
        register_plugin(lambda model: RandomOptimizer(model.parameters())),
        [(1, {}), (2, {})],
    )
    assert len(set(draws[-48:])) == 48


def test_a_rate_that_the_optimizer_adapts_is_scaled_and_not_overwritten():
    rates = []

    class RateDoublingSGD(torch.optim.SGD):
        def step(self):
            rates.append(self.param_groups[0]["lr"])
            self.param_groups[0]["lr"] *= 2

    workload = register_toy(settings={"steps": 4, "warmup": 1.0})
    run_trial(workload, register_plugin(lambda model: RateDoublingSGD(model.parameters(), 1.0)))
    assert rates[-4:] == pytest.approx([1 / 4, 2 * 2 / 4, 4 * 3 / 4, 8])


def test_a_builder_that_returns_nothing_is_rejected():
    with pytest.raises(InputError, match="returned NoneType, not an Optimizer"):
        run_trial(register_toy(), register_plugin(lambda model: None))


@pytest.mark.parametrize("is_written_first", [False, True])
def test_an_absolute_rate_that_the_optimizer_sets_is_multiplied_by_the_schedule(is_written_first):
    weights = []

    class InverseSqrtSGD(torch.optim.SGD):
        step_count = 0

        def step(self):
            group, self.step_count = self.param_groups[0], self.step_count + 1
            if is_written_first:
                group["lr"] = self.step_count**-0.5
            weights.append(group["params"][0].item())
            group["params"][0].data -= group["lr"]
            group["lr"] = (self.step_count + 1) ** -0.5

    name = register_plugin(lambda model: InverseSqrtSGD(model.parameters(), 1.0))
    recipe = {"steps": 20, "warmup": 0.25, "precision": "float64"}
    data = Split(torch.ones(16, 1), torch.ones(16, 1))
    workload = register_toy(lambda: nn.Linear(1, 1), recipe, loss_fn=nn.MSELoss(), train=data)
    _, model = train_toy_model(workload, name)
    updates = -np.diff([*weights[-20:], model.weight.item()])
    assert updates[[0, 1, 4, 19]] == pytest.approx([0.2, 0.4 / 2**0.5, 5**-0.5, 0.1 / 20**0.5])


def test_declared_capabilities_replace_detection():
    calls = []

    class AmbiguousSGD(torch.optim.SGD):
        def step(self, loss_fn=None):
            calls.append(
                (loss_fn is not None, self.param_groups[0]["params"][0].grad.requires_grad)
            )

        def probe(self, *arguments):
            calls.append("probe")

    def record_calls(**capabilities):
        name = register_plugin(lambda model: AmbiguousSGD(model.parameters()), **capabilities)
        run_trial(register_toy(), name)
        return set(calls[-4:])

    assert record_calls() == {(False, False), "probe"}
    assert record_calls(closure="later", create_graph=True, probes="never") == {(True, True)}


@pytest.mark.parametrize(
    "keywords",
    [{"closure": True}, {"create_graph": 1}, {"period": 0}, {"period": "every"}, {"probes": "yes"}],
    ids=str,
)
def test_an_invalid_capability_is_rejected_by_name(keywords):
    with pytest.raises(InputError, match=f"`{next(iter(keywords))}` of the optimizer .* must be"):
        register_plugin(lambda model: None, **keywords)


def test_a_builder_reads_the_parameter_roles_that_the_workload_declares():
    roles = []

    def build_sgd(model):
        names = {parameter: name for name, parameter in model.named_parameters()}
        declared = get_parameter_roles(model)
        roles.extend([names[p] for p in group] for group in (declared.head, declared.no_decay))
        assert (declared.embeddings, declared.get_example_inputs().shape) == (None, (2, 4))
        return torch.optim.SGD(model.parameters())

    name = register_plugin(build_sgd)
    assert run_trial(register_toy(head=["2"], no_decay=["*.bias"]), name).error is None
    assert roles[:2] == [["2.weight", "2.bias"], ["0.bias", "2.bias"]]
    with pytest.raises(InputError, match="`head` of the workload names 'lm_head'"):
        run_trial(register_toy(head=["lm_head"]), name)


def test_kenian_in_a_list_of_optimizers_trains_as_it_does_alone_under_augmentation():
    def build_kenian(model):
        return Kenian([*model.parameters()][:-1], 0.01, **get_active_settings("kenian"))

    def build_list(model):
        return [torch.optim.SGD([model[2].bias], 0.0), build_kenian(model)]

    workload = register_toy(
        augment=lambda x, generator: x + torch.rand(x.shape, generator=generator)
    )
    standalone, combined = (
        run_trial(workload, register_plugin(build)) for build in (build_kenian, build_list)
    )
    assert standalone.curve.diagnostics["gate"][-1] == 1
    assert get_losses(combined) == get_losses(standalone)
    assert combined.gradient_evaluations == standalone.gradient_evaluations
