"""Figures show the right numbers, for ordinary results and for extreme ones."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest

from kenian_schemas.results import TuningPoint
from kenian_services.web.figures.curves import compute_percentiles
from kenian_services.web.figures.render import render_chart
from tests.web.charts import compare_csv, draw_axes, get_charts, get_legend, get_lines


def test_the_effect_shows_the_differences_their_mean_and_its_interval():
    lines = get_lines(get_charts(compare_csv("seed,a,b\n0,5,4\n1,5,2\n2,5,6"))["effect"])
    _, wins, losses, _, ends, mean = (list(line[:, 0]) for line in lines)
    assert (wins, losses, mean) == ([-1, -3], [1], [-1])
    assert ends == pytest.approx([-1 - 4.302653 * 2 / 3**0.5, -1 + 4.302653 * 2 / 3**0.5])


def test_small_effects_stay_apart_beside_a_huge_one():
    rows = (f"{n},{100 + n},{99 + n + n / 100},{102 + n + n / 100},{1e6 + n}" for n in range(8))
    chart = get_charts(compare_csv("\n".join(["seed,a,b,c,d", *rows])))["effects"]
    axes = draw_axes(chart)
    means = [line.get_xdata()[0] for line in axes.lines if line.get_marker() == "D"]
    assert means[:2] == pytest.approx([-0.965 / 1.035, 2.035 / 1.035])
    to_fraction = axes.transData + axes.transAxes.inverted()
    better, zero, worse, huge = (to_fraction.transform((x, 0))[0] for x in sorted([0, *means]))
    assert min(zero - better, worse - zero) > 0.1
    assert min(better, 1 - huge) > 0
    assert get_legend(axes) == ["better", "worse"]
    assert "log scale" in axes.get_xlabel()


@pytest.mark.parametrize("lower_is_better", [True, False])
def test_a_diverged_run_is_drawn_as_the_worst(lower_is_better):
    table = "seed,a,b,c\n0,1,nan,2\n1,2,3,1\n2,3,nan,2"
    charts = get_charts(compare_csv(table, lower_is_better=lower_is_better))
    axes = draw_axes(charts["effects"])
    (text,) = axes.texts
    assert (text.get_window_extent().x0 > axes.transData.transform((0, 0))[0]) == lower_is_better
    axes = draw_axes(charts["1-seeds"])
    (cross,) = (line for line in axes.lines if line.get_marker() == "x")
    pixels = cross.get_transform().transform(cross.get_xydata())
    height = axes.transData.inverted().transform(pixels)[0, 1]
    assert height > 3 if lower_is_better else height < 1


def test_curves_are_the_medians_of_the_right_arm_along_steps_and_time(markup_job):
    result = markup_job[1].model_copy(deep=True)
    result.comparisons[0].times_compare = True
    charts = get_charts(result)
    for name, x_field in (("validation-by-step", "steps"), ("validation-by-time", "seconds")):
        for line, arm in zip(get_lines(charts[name])[:2], result.arms, strict=True):
            curves = [run.outcome.curve for run in arm.runs]
            points = [[getattr(curve, x_field), curve.validation_loss] for curve in curves]
            assert line == pytest.approx(np.median(points, axis=0).T)


def test_a_cap_that_the_gate_chose_is_drawn(markup_job):
    result = markup_job[1].model_copy(deep=True)
    arm = result.arms[1]
    for run in arm.runs:
        run.tuned["correction_cap"] = 0.1 * run.seed
    assert len(get_lines(get_charts(result)["correction-ratio"])) == 1  # no cap serves all seeds
    arm.tuned, arm.settings, arm.tuning = {}, {}, []
    for run in arm.runs:
        run.tuned = {}
        run.outcome.curve.diagnostics.update(
            correction_ratio=[0, 0.2, 0.75, 0.75, 0.4], cap_binds=[0, 0, 1, 1, 0]
        )
    assert list(get_lines(get_charts(result)["correction-ratio"])[-1][:, 1]) == [0.75, 0.75]


def test_sharpness_is_drawn_against_each_arms_stability_threshold(markup_job):
    result = markup_job[1].model_copy(deep=True)
    assert "sharpness-candidate" not in get_charts(result)
    for run in result.arms[1].runs:
        run.outcome.curve.curvature.update(
            sharpness=[run.seed] * 5,
            preconditioned_sharpness=[10, 20, 37, 39, 38 + run.seed],
            stability_threshold=[38, 38, 38, 76, None],
        )
    axes = draw_axes(get_charts(result)["sharpness-candidate"])
    assert get_legend(axes) == ["sharpness", "preconditioned sharpness", "stability threshold"]
    expected = [[2.5] * 5, [10, 20, 37, 39, 40.5], [38, 38, 38, 76, np.nan]]
    np.testing.assert_allclose([line.get_ydata() for line in axes.lines], expected)


def test_a_diverged_run_counts_as_the_highest_loss():
    values = np.random.default_rng(0).normal(size=(9, 4))
    expected = np.percentile(values, [10, 50, 90], axis=0)
    assert np.array(compute_percentiles(values)) == pytest.approx(expected)
    low, median, high = compute_percentiles(np.array([[np.nan], [1.0], [2.0]]))
    assert (low[0], median[0]) == pytest.approx((1.2, 2))
    assert np.isnan(high[0])


@pytest.mark.slow
@pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:Glyph")
@pytest.mark.parametrize(
    "rows",
    ["0,1,1", "0,0,0,0\n1,0,0,nan", "0,nan,nan", "0,1e-300,1e150\n1,-1e150,2", "0,1e-320,1,1e150"],
)
def test_extreme_values_still_draw(rows):
    header = "seed,a,b,c" if rows.split("\n")[0].count(",") == 3 else 'seed,"a\x01\uffff",剿迭'
    for chart in get_charts(compare_csv(f"{header}\n{rows}")).values():
        assert ElementTree.fromstring(render_chart(chart, "svg")).get("aria-label") == chart.title


def test_any_searched_setting_and_any_diagnostic_is_drawn(markup_job):
    result = markup_job[1].model_copy(deep=True)
    result.arms[0].tuning = []
    arm = result.arms[1]
    arm.tuning = [
        TuningPoint(settings={"lr": 0, "betas": betas}, validation_loss=loss, widening=0)
        for betas, loss in (([0.9, 0.99], 1e300), (None, None))
    ]
    for run in arm.runs[1:]:
        curve = replace(run.outcome.curve, diagnostics={"$x/..": [None] * 5, "gate": [0.5] * 5})
        run.outcome = replace(run.outcome, curve=curve)
    charts = get_charts(result)
    (custom_chart,) = (chart for chart in charts.values() if chart.title == "$x/..")
    assert custom_chart.name.startswith("diagnostic-")
    assert b">$x/..<" in render_chart(custom_chart, "svg")
    assert b">[0.9, 0.99]<" in render_chart(charts["tuning-2"], "svg")
    assert b">correction on (1) or off (0)<" in render_chart(charts["gate"], "svg")
    assert render_chart(charts["tuning"], "pdf").startswith(b"%PDF")


@pytest.mark.slow
def test_rendering_is_independent_of_threads_and_the_users_rc_params():
    charts = get_charts(compare_csv("seed,$a$,b\n0,5,4\n1,5,2")).values()
    arguments = [(chart, file_format) for chart in charts for file_format in ("svg", "pdf")]
    expected = [render_chart(*pair) for pair in arguments]
    with matplotlib.rc_context({"text.usetex": True}), ThreadPoolExecutor(4) as threads:
        assert list(threads.map(render_chart, *zip(*arguments * 2, strict=True))) == expected * 2
        assert matplotlib.rcParams["text.usetex"]
