import numpy as np
import pytest
import torch

from kenian.curvature import estimate_matrix_trace
from kenian.curvature.coloring import Coloring, color_chain, color_graph
from kenian.curvature.methods import sweeps
from kenian.curvature.probes import draw_signs
from tests.proofs.lean_values import assert_equals_lean, parametrize_cases, to_floats, to_tensor


def estimate_case_trace(case, draw_count, seed=0):
    coloring = Coloring.from_labels(torch.tensor(case["colors"]))
    return estimate_matrix_trace(
        to_tensor(case["matrix"]),
        method="coloring",
        graph=coloring,
        budget=draw_count * coloring.count,
        seed=seed,
    )


@parametrize_cases("chains")
def test_a_chain_gets_the_colors_that_are_proved_to_differ(case):
    size, distance = len(case["colors"]), case["distance"]
    assert color_chain(size, distance).colors.tolist() == case["colors"]
    assert color_graph(np.eye(size, k=1), distance).colors.tolist() == case["colors"]


@pytest.mark.parametrize("seed", range(3))
@parametrize_cases("sweeps")
def test_an_estimate_equals_the_mean_lean_sweep_on_the_same_signs(case, seed):
    size = len(case["colors"])
    is_negative = draw_signs(seed, range(5), size, torch.empty(0)) < 0
    sign_indices = (is_negative * 2 ** torch.arange(size)).sum(1)
    expected = to_tensor(case["by_signs"])[sign_indices].mean().item()
    assert estimate_case_trace(case, 5, seed).value == pytest.approx(expected, abs=1e-12)


@parametrize_cases("sweeps")
def test_sweeps_over_every_draw_of_signs_have_the_proved_mean_and_variance(case, monkeypatch):
    def enumerate_signs(seed, indices, size, prototype):
        bits = torch.tensor(list(indices))[:, None] >> torch.arange(size) & 1
        return (1 - 2 * bits).to(prototype)

    monkeypatch.setattr(sweeps, "draw_signs", enumerate_signs)
    draw_count = 2 ** len(case["colors"])
    result = estimate_case_trace(case, draw_count)
    assert_equals_lean(result.value, case["trace"])
    assert_equals_lean(result.stderr**2 * (draw_count - 1), case["variance"])


@parametrize_cases("sweeps")
def test_random_signs_give_the_proved_variance(case):
    draw_count = 2000
    variance = estimate_case_trace(case, draw_count).stderr ** 2 * draw_count
    assert variance == pytest.approx(to_floats(case["variance"]), rel=0.15, abs=1e-12)
