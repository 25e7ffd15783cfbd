"""The optimizers' updates, against reference implementations."""

import pytest
import torch
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR
from torch.testing import assert_close

from kenian.optim import AdamW
from tests.kernels.problem import NEEDS_NVCC
from tests.library.optim.training import (
    LOSS,
    assert_same_weights,
    flatten_tensors,
    make_batch,
    make_model,
    make_ungated,
    run_published_rule,
    train_model,
)


def make_two_groups(model):
    overrides = {"lr": 0.05, "betas": (0.5, 0.9), "eps": 1e-3, "weight_decay": 0.0}
    return [{"params": model[:2].parameters()}, {"params": model[2:].parameters(), **overrides}]


@pytest.mark.parametrize("cap", [0.01, 10.0])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"backend": "torch"},
        {"probe_method": "central"},
        pytest.param({"backend": "triton"}, marks=pytest.mark.gpu),
        pytest.param({"backend": "cuda"}, marks=[pytest.mark.gpu, NEEDS_NVCC]),
    ],
    ids=str,
)
def test_training_follows_the_published_rule(cap, options):
    factors = [0, 0.5, 1, 1, 0.9, 0, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2]  # step 6 has no direction
    rates = [0.05 * factor for factor in factors[:-1]]
    expected = run_published_rule(make_model(), rates, cap, interval=3)
    model = make_model().to("cuda" if options.get("backend") in ("triton", "cuda") else "cpu")
    optimizer = make_ungated(
        model.parameters(), 0.05, correction_cap=cap, probe_interval=3, **options
    )
    train_model(
        model, optimizer, range(len(rates)), LambdaLR(optimizer, lambda step: factors[step])
    )
    assert_close(flatten_tensors(model.parameters()).cpu(), expected, rtol=0, atol=1e-7)
    assert (expected - run_published_rule(make_model(), rates, 0.0, interval=3)).abs().max() > 1e-3
    assert optimizer.diagnostics().probes == 3


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-13)])
def test_adamw_matches_pytorchs_with_groups_and_a_schedule_of_rate_and_momentum(dtype, tolerance):
    def run_training(optimizer_type):
        model = make_model(0.2, dtype)
        optimizer = optimizer_type(make_two_groups(model), weight_decay=0.1)
        return train_model(model, optimizer, range(30), OneCycleLR(optimizer, [0.02, 0.05], 31))

    assert_same_weights(run_training(AdamW), run_training(torch.optim.AdamW), tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_cap_of_zero_is_adamw_bit_for_bit_even_with_a_nan_slice(dtype):
    actual, reference = make_model(0.2, dtype), make_model(0.2, dtype)
    kenian = make_ungated(make_two_groups(actual), correction_cap=0, max_grad_norm=0.5)
    train_model(actual, kenian, range(1))
    for state in kenian.state.values():
        state["slice_avg"].fill_(float("nan"))
    train_model(actual, kenian, range(1, 15))
    train_model(reference, AdamW(make_two_groups(reference), max_grad_norm=0.5), range(15))
    assert_same_weights(actual, reference)


@pytest.mark.parametrize(("cap", "binds"), [(0.002, True), (50.0, False)])
def test_the_cap_and_the_diagnostics_describe_the_observed_step(cap, binds):
    model = make_model()
    optimizer = make_ungated(make_two_groups(model), 0.02, correction_cap=cap, probe_interval=2)
    for step in range(8):
        before = {param: param.detach().clone() for param in model.parameters()}
        train_model(model, optimizer, [step])
        base_norm_sq = correction_norm_sq = 0.0
        for group in optimizer.param_groups:
            bias_correction1, bias_correction2 = (1 - beta ** (step + 1) for beta in group["betas"])
            for param in group["params"]:
                state = optimizer.state[param]
                d = (state["exp_avg_sq"] / bias_correction2).sqrt() + group["eps"]
                base = -group["lr"] * state["exp_avg"] / bias_correction1 / d
                observed = param.detach() - before[param] * (
                    1 - group["lr"] * group["weight_decay"]
                )
                base_norm_sq += (base**2 * d).sum()
                correction_norm_sq += ((observed - base) ** 2 * d).sum()
        ratio, diagnostics = (
            float(correction_norm_sq / base_norm_sq) ** 0.5,
            optimizer.diagnostics(),
        )
        assert ratio == pytest.approx(cap, rel=1e-8) if binds else 0 < ratio < cap
        assert diagnostics.correction_ratio == pytest.approx(ratio, rel=1e-8)
        assert diagnostics.cap_binds is binds
        average = flatten_tensors(state["slice_avg"] for state in optimizer.state.values())
        assert diagnostics.slice_norm == pytest.approx(float(average.norm()))


def test_clipping_inside_the_update_equals_clipping_before_it():
    inside, before = make_model(), make_model()
    train_model(inside, make_ungated(inside.parameters(), 0.05, max_grad_norm=0.7), range(12))
    optimizer, norms = make_ungated(before.parameters(), 0.05), []
    clip = torch.nn.utils.clip_grad_norm_
    optimizer.register_step_pre_hook(lambda *_: norms.append(clip(before.parameters(), 0.7)))
    assert_same_weights(inside, train_model(before, optimizer, range(12)), 1e-12)
    assert min(norms) < 0.7 < max(norms)


def test_a_parameter_with_intermittent_gradients_counts_its_own_steps():
    def run_training(optimizer_type):
        model = make_model()
        optimizer = optimizer_type(model.parameters(), lr=0.05)
        for step in range(9):
            model[0].requires_grad_(step % 3 == 1)
            train_model(model, optimizer, [step])
        return model

    assert_same_weights(run_training(AdamW), run_training(torch.optim.AdamW), 1e-13)


def test_frozen_and_unused_parameters_change_nothing_and_get_no_state():
    def run_training(only_used):
        model = make_model()
        model[0].requires_grad_(False)
        model[1].unused = torch.nn.Parameter(torch.ones(2, dtype=torch.float64))
        used = [model[1].weight, model[1].bias, *model[4].parameters()]
        optimizer = make_ungated(used if only_used else model.parameters(), 0.05, probe_interval=2)
        train_model(model, optimizer, range(5))
        assert set(optimizer.state) == set(used)
        return model

    model = run_training(only_used=False)
    assert_same_weights(model, run_training(only_used=True))
    assert_same_weights(model[0], make_model()[0])
    assert model[1].unused.tolist() == [1, 1]


@pytest.mark.parametrize("switch_at", [0, 2])
def test_channels_last_gives_the_same_steps(switch_at):
    def run_training(switch_at):
        torch.manual_seed(0)
        layers = torch.nn.Conv2d(2, 3, 2), torch.nn.Tanh(), torch.nn.Flatten()
        model = torch.nn.Sequential(*layers).double()
        optimizer = make_ungated(model.parameters(), 0.05, probe_interval=2)
        batch = torch.randn(12, 2, 3, 3, dtype=torch.float64), make_batch(0)[1]
        for step in range(5):
            if step == switch_at:
                model.to(memory_format=torch.channels_last)
            optimizer.zero_grad()
            LOSS(model(batch[0]), batch[1]).backward()
            optimizer.probe(model, LOSS, batch)
            optimizer.step()
        return model

    assert_same_weights(run_training(switch_at), run_training(None), 1e-12)


def test_bfloat16_parameters_train_with_float32_state():
    half, single = make_model(dtype=torch.bfloat16), make_model(dtype=torch.bfloat16).float()
    averages = []
    for model in (half, single):
        optimizer = make_ungated(model.parameters(), 0.05, probe_interval=2)
        train_model(model, optimizer, range(3))
        averages.append(flatten_tensors(state["slice_avg"] for state in optimizer.state.values()))
    assert averages[0].dtype == torch.float32
    assert (averages[0] - averages[1]).norm() < 0.1 * averages[1].norm()
    assert_same_weights(half.float(), single, 0.03)
