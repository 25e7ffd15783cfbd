import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from kenian.stats.allowance import AllowanceTest


def compute_scipy_p(differences, alternative, resamples=np.inf):
    return stats.permutation_test(
        (differences,),
        np.mean,
        permutation_type="samples",
        alternative=alternative,
        n_resamples=resamples,
        rng=1,
    ).pvalue


@given(st.lists(st.integers(-20, 20), min_size=2, max_size=9), st.integers(0, 5), st.integers(0, 5))
def test_p_equals_scipys_once_each_rival_is_credited(differences, baseline, candidate):
    test = AllowanceTest((0,) * len(differences), tuple(differences), baseline, candidate)
    values = np.array(differences, dtype=float)
    better = compute_scipy_p(values + baseline, "less")
    worse = compute_scipy_p(values - candidate, "greater")
    assert test.p_value == pytest.approx(min(1, 2 * better, 2 * worse))


@given(st.integers(0, 999), st.sampled_from([7, 12, 25]), st.booleans(), st.floats(0.02, 0.2))
def test_the_interval_excludes_0_exactly_if_p_is_significant(seed, count, lower_is_better, level):
    generator = np.random.default_rng(seed)
    differences = generator.normal(generator.normal(), size=count)
    allowances = generator.uniform(0, 0.3, 2)
    test = AllowanceTest((0,) * count, tuple(differences), *allowances, lower_is_better)
    low, high = test.compute_interval(level)
    assert (test.p_value < level) == (not low <= 0 <= high)
    assert (test.get_verdict(level) == "better") == (high < 0 if lower_is_better else low > 0)


def test_the_interval_covers_the_true_difference_at_its_level():
    samples = np.random.default_rng(0).standard_t(3, size=(2000, 8)) + 1
    intervals = [AllowanceTest((0,) * 8, tuple(row)).compute_interval(0.05) for row in samples]
    assert np.mean([low <= 1 <= high for low, high in intervals]) == pytest.approx(
        244 / 256, abs=0.012
    )


def test_sampled_p_is_close_to_scipys():
    differences = np.random.default_rng(0).normal(0.3, size=60)
    expected = 2 * compute_scipy_p(differences, "greater", 50_000)
    assert AllowanceTest((0,) * 60, tuple(differences)).p_value == pytest.approx(
        expected, abs=0.005
    )


def test_with_a_diverged_run_a_win_must_exceed_the_allowance():
    baseline, candidate = (None, *[2.0] * 7), (1.0,) * 8
    assert AllowanceTest(baseline, candidate, 0.5).p_value == pytest.approx(2 / 2**8)
    assert AllowanceTest(baseline, candidate, 0.5).get_verdict(0.05) == "better"
    assert AllowanceTest(baseline, candidate, 1.5).get_verdict(0.05) == "inconclusive"


def test_equivalence_needs_the_allowances_within_the_margin_too():
    baseline, candidate = (1.0,) * 6, (1.001, 0.999) * 3
    verdicts = [AllowanceTest(baseline, candidate, a).get_verdict(0.05) for a in (0.005, 0.02)]
    assert verdicts == ["equivalent", "inconclusive"]
