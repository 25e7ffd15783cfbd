"""The contract of every fused back end, checked against the reference or the observed step."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

from kenian_kernels import Slot, Statistic, Update
from kenian_kernels.layout import SUM_COUNT, Coefficient, Stage
from tests.kernels.problem import (
    REFERENCE,
    Problem,
    assert_bitwise_equal,
    check_rollback,
    check_staged_steps,
    make_settings,
)

NAN, INF = float("nan"), float("inf")

# Replica 0 is capped, 1 is clipped and not capped, and 2 is AdamW.
TWO_GROUPS = [
    [
        make_settings(cap=0.01),
        make_settings(lr=1e-4, beta1=0.5, cap=5.0, clip=1.0),
        make_settings(cap=0.0, clip=1e3),
    ],
    [
        make_settings(lr=3e-2, eps=1e-3),
        make_settings(lr=2e-4, beta2=0.9, decay=0.0),
        make_settings(beta1=0.0),
    ],
]


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.float64, 1e-13)])
def test_groups_and_replicas_match_the_reference(backend, dtype, tolerance):
    fused, reference = (
        Problem(b, TWO_GROUPS, dtypes=[dtype]).run(steps=2) for b in (backend, REFERENCE)
    )
    assert_close(fused.get_tensors(), reference.get_tensors(), rtol=tolerance, atol=tolerance)
    statistics = reference.update.statistics
    assert_close(fused.update.statistics.cpu(), statistics, rtol=tolerance, atol=0)
    is_capped = statistics[:2, Statistic.SCALE] < statistics[:2, Statistic.BASE] / 2
    assert is_capped.tolist() == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_parameters_mix_with_wider_ones_and_keep_float32_state(backend, dtype):
    mixed = {"sizes": (5, 2048 + 8, 3), "dtypes": (torch.float32, dtype, torch.float64)}
    fused, reference = (
        Problem(b, [[make_settings(lr=0.3, clip=9)]], **mixed).run() for b in (backend, REFERENCE)
    )
    assert fused.slots[1].exp_avg.dtype == torch.float32
    for actual, expected in zip(fused.get_tensors(), reference.get_tensors(), strict=True):
        one_ulp = torch.finfo(actual.dtype).eps
        assert_close(actual, expected, rtol=max(one_ulp, 2e-6), atol=2e-6)
    if backend != ("triton", "cpu"):  # the interpreter truncates where hardware rounds
        assert (fused.slots[1].param.cpu() != reference.slots[1].param).float().mean() < 0.01


def test_a_tensor_of_many_chunks_matches_the_reference(backend):
    size = {"cpu": 3 * 2**14 + 5}.get(backend.name, 2**22 + 5 if backend.device != "cpu" else 4101)
    fused, reference = (
        Problem(b, [[make_settings(clip=1)]], sizes=(0, size, 1)).run()
        for b in (backend, REFERENCE)
    )
    assert_close(fused.get_tensors(), reference.get_tensors(), rtol=2e-6, atol=2e-6)


def test_the_cap_bounds_the_observed_step(backend):
    def make_problem(cap):
        settings = [[make_settings(lr=0.1, cap=cap)], [make_settings(lr=0.3, cap=cap)]]
        return Problem(backend, settings, sizes=(40, 40), dtypes=[torch.float64])

    start = make_problem(0).concatenate()
    base, corrected = make_problem(0).run(), make_problem(0.05).run()
    steps, lr = (torch.tensor(pair, dtype=float).repeat_interleave(40) for pair in ([2, 3], [1, 3]))
    metric = (base.concatenate("exp_avg_sq") / (1 - 0.99**steps)).sqrt() + 1e-8
    base_step = base.concatenate() - start * (1 - 0.01 * lr)
    correction = corrected.concatenate() - base.concatenate()
    ratio = ((correction**2 * metric).sum() / (base_step**2 * metric).sum()).sqrt()
    assert ratio == pytest.approx(0.05, rel=1e-9)
    assert (correction * corrected.concatenate("slice_avg") < 0).all()


def test_a_group_with_zero_lr_is_unchanged_and_excluded_from_the_cap(backend):
    two_groups = Problem(backend, [[make_settings(cap=0.01)], [make_settings(lr=0.0)]], (30, 30))
    initial = two_groups.slots[1].param.clone()
    single = Problem(backend, [[make_settings(cap=0.01)]], sizes=(30,))
    assert_bitwise_equal(two_groups.run().slots[1].param, initial)
    assert_bitwise_equal(two_groups.slots[0].param, single.run().slots[0].param)


@pytest.mark.parametrize(("cap", "value"), [(0.0, NAN), (0.1, NAN), (0.1, INF), (0.1, 0.0)])
def test_without_a_usable_correction_the_step_is_bitwise_equal_to_adamw(backend, cap, value):
    kenian, adamw = (Problem(backend, [[make_settings(cap=c)]]) for c in (cap, 0.0))
    adamw.slots = [slot._replace(slice_avg=None) for slot in adamw.slots]
    for slot in kenian.slots:
        slot.slice_avg.fill_(value)
    assert_bitwise_equal(kenian.run().get_tensors(), adamw.run().get_tensors())


def test_a_replica_is_independent_of_its_index_and_of_a_nan_replica(backend):
    sizes, settings = (2048 + 1, 3), make_settings(clip=1.0)
    single, pack = Problem(backend, [[settings]], sizes), Problem(backend, [[settings] * 3], sizes)
    for source, target in zip(single.slots, pack.slots, strict=True):
        torch._foreach_copy_(target[:4], [tensor.expand(3, -1) for tensor in source[:4]])
    for source, target in zip(single.grads, pack.grads, strict=True):
        target.copy_(source)[1, 0] = NAN
    pack.run()
    assert pack.concatenate()[1].isnan().all()
    assert_bitwise_equal(pack.get_tensors(0), pack.get_tensors(2))
    assert_close(pack.get_tensors(0), single.run().get_tensors(0), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("offset", [1, 4])
def test_only_parameters_and_moments_are_written_at_any_alignment(backend, offset):
    def pad_tensor(tensor):
        padded_buffers.append(torch.full((tensor.numel() + 64,), 7.0, device=tensor.device))
        return padded_buffers[-1][offset : offset + tensor.numel()].view_as(tensor).copy_(tensor)

    padded_buffers = []
    fused, reference = (Problem(b, [[make_settings(clip=1.0)]]) for b in (backend, REFERENCE))
    fused.slots = [Slot(*map(pad_tensor, slot[:4])) for slot in fused.slots]
    fused.grads = [pad_tensor(grad) for grad in fused.grads]
    assert_close(fused.run().get_tensors(), reference.run().get_tensors(), rtol=2e-6, atol=2e-6)
    assert all((m[:offset] == 7).all() and (m[offset - 64 :] == 7).all() for m in padded_buffers)
    initial = Problem(backend, [[make_settings()]])
    assert_bitwise_equal(fused.grads, initial.grads)
    assert_bitwise_equal(fused.concatenate("slice_avg"), initial.concatenate("slice_avg"))


def test_zero_eps_produces_no_nan_in_masked_lanes(backend):
    fused, reference = (
        Problem(b, [[make_settings(eps=0.0)]], sizes=(5,)).run() for b in (backend, REFERENCE)
    )
    assert fused.update.statistics[0, Statistic.SCALE] > 0
    assert_close(fused.get_tensors(), reference.get_tensors())


def test_launch_count_is_independent_of_tensor_count(backend, monkeypatch):
    def record_stages(settings):
        problem, launched = Problem(backend, [[settings] * 2], sizes=[3] * 50), []
        update = Update(problem.slots, 2, backend.name)
        monkeypatch.setattr(
            update._implementation, "launch", lambda stage, *_: launched.append(stage)
        )
        update(problem.grads, [1] * 50, problem.settings)
        return launched

    cases = make_settings(cap=0), make_settings(), make_settings(clip=1)
    assert [len(record_stages(settings)) for settings in cases] == [1, 3, 5]


def test_the_sums_of_thousands_of_chunks_are_all_added(backend):
    # Launch only this stage, because the earlier ones would take minutes in the interpreter.
    empty = torch.zeros(0, device=backend.device)
    fused = Update([Slot(empty, empty, empty, empty)] * 1100, backend=backend.name)._implementation
    _, _, coefficients, partials, statistics = fused.tables
    coefficients[Coefficient.CAP] = 1.0
    partials.copy_(torch.arange(1100 * SUM_COUNT).view(1, -1, SUM_COUNT))
    fused.launch(Stage.CHOOSE_SCALE, torch.float32, 0, 1)
    assert_bitwise_equal(statistics[:, :SUM_COUNT], partials.sum(1))


@pytest.mark.slow
def test_a_capturable_update_matches_eager_steps_as_settings_change(backend):
    check_staged_steps(backend, lambda update, grads: partial(update.execute, grads))


def test_restoring_the_written_tensors_undoes_a_capturable_step(backend):
    check_rollback(backend)
