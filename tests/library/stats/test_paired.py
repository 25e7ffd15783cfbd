import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from kenian import compare_paired
from kenian.stats import compare_family, describe_verdict, get_min_seeds


def compute_scipy_p_value(differences, resamples=np.inf):
    return stats.permutation_test(
        (differences,), np.mean, permutation_type="samples", n_resamples=resamples, rng=1
    ).pvalue


@pytest.mark.parametrize(("pairs", "p"), [(3, 0.25), (5, 0.0625), (6, 0.03125), (8, 0.0078125)])
def test_winning_every_pair_gives_the_smallest_p(pairs, p):
    result = compare_paired(np.full(pairs, 10.0), 9 - np.arange(pairs) / 10)
    assert (result.p_value, result.wins) == (p, pairs)
    assert result.verdict == ("better" if pairs >= 6 else "inconclusive")
    assert any("too few" in note for note in result.notes) == (pairs < 6)


@given(st.lists(st.integers(-20, 20), min_size=2, max_size=11))
def test_p_equals_scipys_with_ties_and_zeros(tenths):
    result = compare_paired(np.ones(len(tenths)), 1 + np.array(tenths) / 10)
    assert result.p_value == pytest.approx(
        compute_scipy_p_value(np.array(tenths, dtype=float)), abs=1e-12
    )


@pytest.mark.parametrize("pairs", [2, 7, 12, 17])
def test_p_and_interval_equal_scipys(pairs):
    baseline, candidate = np.random.default_rng(pairs).normal([[0], [0.4]], size=(2, pairs))
    result = compare_paired(baseline, candidate)
    assert result.p_value == pytest.approx(compute_scipy_p_value(candidate - baseline), abs=1e-12)
    assert result.interval == pytest.approx(
        stats.ttest_rel(candidate, baseline).confidence_interval()
    )


def test_sampled_p_is_seeded_close_to_scipys_and_never_zero():
    baseline, candidate = np.random.default_rng(0).normal([[0], [0.3]], size=(2, 60))
    p = compare_paired(baseline, candidate).p_value
    assert p == compare_paired(baseline, candidate).p_value
    assert p == pytest.approx(compute_scipy_p_value(candidate - baseline, 100_000), abs=0.01)
    assert compare_paired(baseline, baseline + 1).p_value == 1 / 20_001


@pytest.mark.parametrize("pairs", [6, 8, 10])
def test_the_exact_false_positive_rate_is_at_most_five_percent(pairs):
    # Under the null every sign pattern is equally likely, so this is the exact false positive rate.
    magnitudes = np.random.default_rng(pairs).lognormal(size=pairs)
    signs = 1 - 2 * (np.arange(2**pairs)[:, None] >> np.arange(pairs) & 1)
    verdicts = [compare_paired(np.zeros(pairs), row * magnitudes).verdict for row in signs]
    assert 0.03 < np.mean([verdict in ("better", "worse") for verdict in verdicts]) <= 0.05


@pytest.mark.slow
def test_the_family_wise_error_rate_is_at_most_five_percent():
    rng = np.random.default_rng(0)
    false_positive_count = 0
    for _ in range(1000):
        baseline, *candidates = rng.standard_t(3, size=(4, 8))
        results = compare_family([(baseline, candidate) for candidate in candidates])
        false_positive_count += any(result.verdict in ("better", "worse") for result in results)
    assert false_positive_count <= 50


def test_published_vision_losses_are_inconclusive():
    result = compare_paired([3.1605, 3.1043, 3.1412], [3.0479, 3.0781, 3.0739])
    assert result.mean_difference == pytest.approx(-0.0687, abs=5e-5)
    assert result.interval == pytest.approx((-0.176, 0.039), abs=5e-4)
    assert (result.p_value, result.verdict) == (0.25, "inconclusive")


def test_holm_multiplies_by_rank_and_keeps_the_order():
    def create_winning_pairs(pairs):
        return np.full(pairs, 2.0), np.linspace(1, 1.5, pairs)

    results = compare_family([create_winning_pairs(count) for count in (6, 8, 6, 3)])
    assert [r.adjusted_p_value for r in results] == [3 / 32, 4 / 128, 3 / 32, 1 / 4]
    assert [r.verdict for r in results] == ["inconclusive", "better", *["inconclusive"] * 2]


def test_eight_seeds_suffice_for_six_comparisons():
    assert [get_min_seeds(count) for count in (1, 6, 7)] == [6, 8, 9]


def test_an_exact_tie_is_equivalent():
    result = compare_paired([0.0, 0.0], [0.0, 0.0])
    assert (result.verdict, result.p_value, result.interval) == ("equivalent", 1, (0, 0))
    assert result.seeds_needed is None


@pytest.mark.parametrize("noise", [0.002, 0.01, 0.02, 0.1])
def test_equivalence_follows_two_one_sided_tests(noise):
    differences = noise * np.array([1, -1, 0.5, -0.7, 1.2, -0.4, 0.1, -0.3])
    p = max(
        stats.ttest_1samp(differences, -0.01, alternative="greater").pvalue,
        stats.ttest_1samp(differences, 0.01, alternative="less").pvalue,
    )
    verdict = compare_paired(np.ones(8), 1 + differences).verdict
    assert verdict == ("equivalent" if p < 0.05 else "inconclusive")


def test_higher_can_be_better():
    baseline, candidate = np.full(8, 0.8), np.linspace(0.85, 0.9, 8)
    assert compare_paired(baseline, candidate).verdict == "worse"
    result = compare_paired(baseline, candidate, lower_is_better=False)
    assert (result.verdict, result.wins) == ("better", 8)


@pytest.mark.parametrize("diverged", [math.nan, math.inf, -math.inf, None])
@pytest.mark.parametrize("lower_is_better", [True, False])
def test_a_diverged_run_loses_its_pair(diverged, lower_is_better):
    winning_value = 0.5 if lower_is_better else 1.5
    result = compare_paired(
        [1.0] * 8, [winning_value] * 7 + [diverged], lower_is_better=lower_is_better
    )
    assert (result.wins, result.losses, result.test) == (7, 1, "sign")
    assert result.p_value == pytest.approx(stats.binomtest(7, 8).pvalue)
    assert (result.verdict, result.mean_difference) == ("inconclusive", None)


def test_arms_that_both_diverge_are_not_equivalent():
    assert compare_paired([None] * 8, [None] * 8).verdict == "inconclusive"


def test_huge_finite_losses_keep_a_finite_interval():
    assert all(map(math.isfinite, compare_paired([1, 1, 1], [2, 1e200, 3]).interval))


@pytest.mark.parametrize(("baseline", "size"), [(2.0, "50% higher"), (1e-9, "3 higher")])
def test_the_summary_gives_a_percentage_unless_the_baseline_is_near_zero(baseline, size):
    assert size in describe_verdict(compare_paired([baseline] * 6, [3.0] * 6))


def test_reported_power_is_reached_in_simulation():
    rng = np.random.default_rng(0)
    differences = rng.normal(0.3, 1, size=12)
    result = compare_paired(np.zeros(12), differences)

    def simulate_power(effect, seeds):
        draws = rng.normal(effect, differences.std(ddof=1), size=(20_000, seeds))
        return np.mean(stats.ttest_1samp(draws, 0, axis=1).pvalue < 0.05)

    assert simulate_power(result.detectable_effect, 12) == pytest.approx(0.8, abs=0.015)
    assert simulate_power(result.mean_difference, result.seeds_needed) == pytest.approx(
        0.8, abs=0.025
    )


@pytest.mark.parametrize(
    ("baseline", "candidate", "message"),
    [
        ([1, 2], [1], "2 values and the candidate 1"),
        ([], [], "baseline_values is empty"),
        ([1], ["x"], "candidate_values must hold one number"),
        ({0: 1.0}, {0: 2.0}, "not be a dict"),
    ],
)
def test_the_error_for_invalid_values_names_the_problem(baseline, candidate, message):
    with pytest.raises((TypeError, ValueError), match=message):
        compare_paired(baseline, candidate)
