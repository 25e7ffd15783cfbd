import numpy as np
import pytest
import torch

from kenian_kernels import Setting, Slot, Statistic, Update
from tests.proofs.lean_values import assert_equals_lean, parametrize_cases, to_floats, to_tensor

BETA1, BETA2, EPS, STEP = 0.9, 0.999, 0.01, 7


@pytest.mark.parametrize("backend", ["torch", "cpu"])
@parametrize_cases("updates")
def test_the_update_takes_the_step_that_the_cap_theorems_describe(case, backend):
    # A zero gradient turns these moments into the case's m̂ and D.
    exp_avg = to_tensor(case["momentum"]) * (1 - BETA1**STEP) / BETA1
    exp_avg_sq = (to_tensor(case["denominator"]) - EPS) ** 2 * (1 - BETA2**STEP) / BETA2
    param = torch.zeros_like(exp_avg)
    learning_rates, sizes = to_tensor(case["lr"]).unique_consecutive(return_counts=True)
    tensors = (param, exp_avg, exp_avg_sq, to_tensor(case["slice_average"]))
    by_group = zip(*(flat.split(sizes.tolist()) for flat in tensors), strict=True)
    slots = [Slot(*group_tensors, group=group) for group, group_tensors in enumerate(by_group)]
    settings = np.zeros((len(slots), 1, len(Setting)))
    settings[:, 0, Setting.LR] = learning_rates.numpy()
    settings[..., [Setting.BETA1, Setting.BETA2, Setting.EPS]] = BETA1, BETA2, EPS
    settings[..., Setting.CAP] = to_floats(case["cap"])

    update = Update(slots, backend=backend)
    update([torch.zeros_like(slot.param) for slot in slots], [STEP] * len(slots), settings)

    assert_equals_lean(param, case["step"])
    assert_equals_lean(update.statistics[0, Statistic.SCALE], case["scale"])
