import numpy as np
import pytest
import torch
from torch.testing import assert_close

from kenian_kernels import Slot, Update, create_state_buffer
from tests.kernels.problem import REFERENCE, check_rollback, check_staged_steps, make_settings


@pytest.mark.parametrize(("cap", "scale"), [(1.0, 0.01), (0.01, 0.001)])
def test_one_step_matches_its_closed_form(cap, scale):
    # At step 1, D = |g| = (1, 4) and Δ0 = -0.1 sign(g), so ½|Δ0|² = 0.01 and |Δ0|_D² = 0.05.
    # With κ̂ = (1, 4), κ̂/D = (1, 1) and its squared D-norm is 5, so the cap allows s = cap / 10.
    param, grad, kappa = torch.tensor([[1, 2], [1, -4], [1, 4]], dtype=torch.float64)
    update = Update(
        [Slot(param, create_state_buffer(param), create_state_buffer(param), kappa)],
        backend="torch",
    )
    update([grad], [1], np.array([[make_settings(lr=0.1, eps=0.0, decay=0.5, cap=cap)]]))
    assert param.tolist() == pytest.approx([0.95 - 0.1 - scale, 1.9 + 0.1 - scale], rel=1e-12)


def test_zero_cap_matches_pytorchs_clipping_and_adamw():
    generator = torch.Generator().manual_seed(0)
    actual = [torch.randn(size, generator=generator, dtype=torch.float64) for size in ((3, 4), ())]
    expected = [param.clone().requires_grad_() for param in actual]
    update = Update(
        [Slot(p, create_state_buffer(p), create_state_buffer(p)) for p in actual], backend="torch"
    )
    optimizer = torch.optim.AdamW(expected, lr=1e-2, betas=(0.9, 0.99), weight_decay=0.1)
    for step in range(1, 20):
        grads = [torch.randn(p.shape, generator=generator, dtype=p.dtype) for p in actual]
        update(grads, [step, step], np.array([[make_settings(cap=0.0, clip=3.5)]]))
        expected[0].grad, expected[1].grad = grads
        torch.nn.utils.clip_grad_norm_(expected, 3.5)
        optimizer.step()
    assert_close(actual, expected, rtol=1e-13, atol=1e-13)


def test_the_reference_satisfies_the_staging_contract():
    check_staged_steps(REFERENCE, lambda update, grads: lambda: update.execute(grads))
    check_rollback(REFERENCE)
