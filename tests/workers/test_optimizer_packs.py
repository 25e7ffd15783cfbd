"""Any optimizer can train in a pack, on gradients from the batched model."""

import itertools

import pytest
import torch

from kenian.optim import AdamW, Kenian
from kenian_schemas.catalog import Choice
from tests.workers.test_optimizer_spec import Extragradient, Lookahead
from tests.workers.toys import (
    build_mlp,
    build_noisy_mlp,
    get_active_settings,
    get_losses,
    inspect_workload,
    register_plugin,
    register_toy,
    run_trials,
    strip_timing,
)

pytestmark = pytest.mark.usefixtures("registry")
TRIALS = [(0, {"lr": 0.03}, 0), (1, {"lr": 0.01, "schedule": "wsd"}, 1), (0, {"lr": 0.003}, 2)]


class AliasingSGD(torch.optim.SGD):
    """Stores `p.grad` without a copy, flattens it, rebinds `p.data`, and uses random numbers."""

    def step(self):
        for p in self.param_groups[0]["params"]:
            mean = (p.grad.view(-1) + self.state[p].get("last", p.grad).view(-1)) / 2
            p.data = p.data - self.param_groups[0]["lr"] * torch.rand(()) * mean.view_as(p)
            self.state[p]["last"] = p.grad


def build_hooked_sgd(model, lr=0.1):
    """Return an SGD whose weight decay is the mean square of the last layer's inputs."""
    optimizer = torch.optim.SGD(model.parameters(), lr)

    def set_weight_decay(_, inputs):
        if model.training:
            optimizer.param_groups[0]["weight_decay"] = float(inputs[0].detach().square().mean())

    model[-1].register_forward_pre_hook(set_weight_decay)
    return optimizer


def build_freezing_sgd(model, lr=0.1):
    optimizer, steps = torch.optim.SGD(model.parameters(), lr), itertools.count()
    optimizer.register_step_post_hook(lambda *_: model[0].requires_grad_(next(steps) < 15) and None)
    return optimizer


BUILDERS = {
    "PyTorch's AdamW": lambda model, lr=0.1: torch.optim.AdamW(model.parameters(), lr),
    "L-BFGS": lambda model, lr=0.1: torch.optim.LBFGS(
        model.parameters(), lr, max_iter=2, history_size=1
    ),
    "lookahead": lambda model, lr=0.1: Lookahead(model.parameters(), lr, momentum=0.9),
    "extragradient": lambda model, lr=0.1: Extragradient(model.parameters(), lr),
    "unusual": lambda model, lr=0.1: AliasingSGD(model.parameters(), lr),
    "probing": lambda model, lr=0.1: Kenian(
        model.parameters(), lr, **get_active_settings("kenian")
    ),
    "freezing": build_freezing_sgd,
    "hooked": build_hooked_sgd,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", [*BUILDERS, "sam", "schedule-free-adamw", "layer-adaptive", "sgd"])
def test_a_member_matches_the_unpacked_trial(name):
    workload = register_toy(
        build_noisy_mlp, {"precision": "float64", "clip": None if name == "L-BFGS" else 0.5}
    )
    optimizer = register_plugin(BUILDERS[name]) if name in BUILDERS else name
    assert inspect_workload(workload, [optimizer]).packable == (
        [] if name == "hooked" else [optimizer]
    )
    packed, unpacked = (run_trials(workload, optimizer, TRIALS, packed) for packed in (True, False))
    for member, single in zip(packed, unpacked, strict=True):
        for values, expected in zip(get_losses(member), get_losses(single), strict=True):
            assert values == pytest.approx(expected, rel=1e-6)
        assert member.gradient_evaluations == pytest.approx(single.gradient_evaluations)


def test_pytorchs_optimizers_can_be_packed():
    classes = [torch.optim.RAdam, torch.optim.NAdam, torch.optim.ASGD, torch.optim.Adafactor]
    names = [register_plugin(lambda m, *, cls=cls: cls(m.parameters())) for cls in classes]
    assert inspect_workload(register_toy(), names).packable == names


@pytest.mark.slow
@pytest.mark.parametrize("name", ["PyTorch's AdamW", "sam"])
def test_members_never_run_their_own_models_in_training(name):
    calls = []

    def build_model():
        model = build_mlp()
        model.register_forward_hook(lambda model, *_: calls.append(model.training))
        return model

    task = (
        register_toy(build_model),
        register_plugin(BUILDERS[name]) if name in BUILDERS else name,
        TRIALS,
        True,
    )
    run_trials(*task)
    calls.clear()
    run_trials(*task)
    assert sum(calls) < 5  # only to record the pack; the trials take 72 steps in total


def test_optimizers_that_share_state_or_need_the_graph_are_not_packed():
    class SharedCounterSGD(torch.optim.SGD):
        steps = 0

        def step(self):
            SharedCounterSGD.steps += 1
            self.param_groups[0]["weight_decay"] = 1 / SharedCounterSGD.steps
            super().step()

    def build_second_order(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        optimizer.create_graph = True
        return optimizer

    names = [
        register_plugin(lambda model: SharedCounterSGD(model.parameters(), 0.1)),
        register_plugin(build_second_order),
    ]
    assert inspect_workload(register_toy(), ["sgd", *names]).packable == ["sgd"]


@pytest.mark.slow
def test_equal_arms_tie_exactly_whether_their_update_is_fused_or_not():
    workload = Choice(name="digits-mlp", settings={"steps": 20, "dropout": 0.1, "clip": 0.3})
    unfused = register_plugin(lambda model, lr=0.1: AdamW(model.parameters(), lr))
    expected = list(map(get_losses, run_trials(workload, "adamw", TRIALS, True)))
    for name, off in ((unfused, {}), ("sam", {"rho": 0.0}), ("layer-adaptive", {"power": 0.0})):
        trials = [(seed, settings | off, split) for seed, settings, split in TRIALS]
        assert list(map(get_losses, run_trials(workload, name, trials, True))) == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adamw", "kenian", "sam", "muon"])
@pytest.mark.parametrize("workload", ["friedman-mlp", "digits-mlp"])
def test_a_members_result_does_not_depend_on_the_other_members(name, workload):
    workload = Choice(name=workload, settings={"steps": 12, "batch_size": 7, "width": 13})
    other_trials = [(5, {"lr": 1e30}, 5), (6, {"trace_penalty": 0.1 * (name == "sam")}, 6)]
    few, many = (
        run_trials(workload, name, trials, True) for trials in (TRIALS, other_trials + TRIALS[::-1])
    )
    assert list(map(strip_timing, few)) == list(map(strip_timing, many[:1:-1]))
    assert strip_timing(run_trials(workload, name, TRIALS[:1], True)[0]) == strip_timing(few[0])
