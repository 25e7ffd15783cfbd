"""`compare` reads run names and curves, and what the trackers' own libraries export."""

import io

import pandas as pd
import pytest

from kenian.stats import TableError, compare_table
from tests.client.test_compare_meaning import (
    ADAMW,
    LION,
    RUNS,
    assert_lion_against_adamw,
    get_requested_setting,
    write_csv,
)

CURVES = [
    (f"{arm}-seed{seed}", step, value + 10 - step if step < 10 else value)
    for arm, seed, value in RUNS
    for step in (5, 10)
]


@pytest.mark.parametrize(
    "pattern",
    ["{0}-seed{1}", "{0}_seed_{1}", "{0}/seed={1}", "Seed{1}-{0}", "{0}-s{1}", "{0} seed 0{1}"],
)
def test_a_run_name_gives_the_arm_and_the_seed(pattern):
    rows = [(pattern.format(arm, seed), value) for arm, seed, value in RUNS]
    for header in ("Name", "tags.mlflow.runName", "optimizer"):
        assert_lion_against_adamw(compare_table(write_csv(f"{header},loss", rows)))


def test_a_diverged_run_with_a_seed_in_its_name_is_not_parsed_as_the_header():
    rows = [(f"{arm}-seed{seed}", "finished", value) for arm, seed, value in RUNS]
    table = write_csv("Name,State,loss", [("adamw-seed0", "finished", "nan"), *rows[1:]])
    assert compare_table(table).comparisons[0].baseline_values == [None, *ADAMW[1:]]


def test_the_rest_of_a_run_name_is_the_arm():
    rows = [(f"{arm}-seed{seed}-lr3e-4", value) for arm, seed, value in RUNS]
    assert compare_table(write_csv("run,loss", rows)).comparisons[0].candidate == "lion-lr3e-4"


def test_a_bare_number_is_a_seed_only_if_the_seed_column_agrees():
    rows = [(f"{arm}-{seed}", seed, value) for arm, seed, value in RUNS]
    assert_lion_against_adamw(compare_table(write_csv("Name,seed,loss", rows)))
    assert get_requested_setting(write_csv("Name,x,loss", rows)) == "seed_column"


def test_a_run_without_a_seed_in_its_name_is_refused_unless_it_is_unfinished():
    rows = [(f"{arm}-seed{seed}", "finished", value) for arm, seed, value in RUNS]
    with pytest.raises(TableError, match="Row 14: the run name 'debug' has no seed"):
        compare_table(write_csv("Name,State,loss", [*rows, ("debug", "finished", 1)]))
    table = write_csv("Name,State,loss", [*rows, ("debug", "killed", 1)])
    assert_lion_against_adamw(compare_table(table))


def export_wandb_chart(points):
    """Mimic a line chart's CSV download, which only W&B's server produces."""
    frame = pd.DataFrame(points, columns=["run", "Step", "value"])
    runs = frame.pivot(index="Step", columns="run", values="value")
    suffixes = ("", "__MIN", "__MAX")
    columns = {f"{run} - val/loss{suffix}": runs[run] for run in runs for suffix in suffixes}
    return pd.DataFrame(columns).to_csv(quoting=1)


@pytest.mark.parametrize(
    "export", [export_wandb_chart, lambda points: write_csv("run,step,val/loss", points[::-1])]
)
def test_a_curve_gives_its_last_value_and_a_short_one_is_unfinished(export):
    result = compare_table(export(CURVES), baseline="adamw")
    assert_lion_against_adamw(result)
    assert result.metric == "val/loss"
    with pytest.raises(TableError, match="'lion' on seed 5, has the state 'ended at 5 of 10'"):
        compare_table(export(CURVES[:-1]))
    (c,) = compare_table(export(CURVES[:-1]), baseline="adamw", unfinished="skip").comparisons
    assert (c.baseline_values, c.candidate_values) == (ADAMW[:5], LION[:5])


def test_two_curves_with_one_name_are_refused():
    with pytest.raises(TableError, match="is repeated for 'adamw'"):
        compare_table(write_csv("run,step,loss", [*CURVES, ("adamw-seed0", 5, 1)]))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_mlflows_search_runs_is_read(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tmp_path.as_uri())
    mlflow = pytest.importorskip("mlflow")
    client = mlflow.MlflowClient()
    experiment = client.create_experiment("study")
    for arm, seed, value in RUNS:
        run_id = client.create_run(experiment, run_name=f"{arm}-seed{seed}").info.run_id
        client.log_param(run_id, "beta", 0.9)
        client.log_metric(run_id, "val_loss", value, step=10)
        client.set_terminated(run_id)
    frame = mlflow.search_runs([experiment])
    for content in (frame.to_csv(), frame.to_csv(index=False), frame.to_parquet()):
        assert_lion_against_adamw(compare_table(content, baseline="adamw"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_tensorboards_scalars_are_read(tmp_path):
    pytest.importorskip("tensorboard")
    from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
    from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
    from tensorboard.context import RequestContext
    from tensorboard.plugins.base_plugin import TBContext
    from tensorboard.plugins.scalar.scalars_plugin import ScalarsPlugin
    from tensorboard.summary import Writer

    for arm, seed, value in RUNS:
        writer = Writer(str(tmp_path / f"{arm}-seed{seed}"))
        writer.add_scalar("val/loss", 9, 5)
        writer.add_scalar("val/loss", value, 10)
        writer.add_scalar("lr", 0.1, 12)
        writer.close()
    multiplexer = EventMultiplexer().AddRunsFromDirectory(str(tmp_path)).Reload()
    plugin = ScalarsPlugin(TBContext(data_provider=MultiplexerDataProvider(multiplexer, tmp_path)))
    downloads = {
        (run, tag): plugin.scalars_impl(RequestContext(), tag, run, "", "csv")[0]
        for run in multiplexer.Runs()
        for tag in ("lr", "val/loss")
    }
    with pytest.raises(TableError, match="TensorBoard's download of one run"):
        compare_table(downloads["adamw-seed0", "val/loss"])
    joined = pd.concat(
        pd.read_csv(io.StringIO(text)).assign(run=run, tag=tag)
        for (run, tag), text in downloads.items()
    ).to_csv(index=False)
    assert get_requested_setting(joined) == "metric"
    (c,) = compare_table(joined, metric="val/loss", baseline="adamw").comparisons
    assert (c.candidate, c.verdict) == ("lion", "worse")
    assert c.baseline_values + c.candidate_values == pytest.approx(ADAMW + LION, rel=1e-6)
