"""`compare` infers a table's metric direction and arms, and reads trackers' exports."""

import csv
import io

import pytest

from kenian.stats import TableError, compare_table

ADAMW = [0.701, 0.712, 0.693, 0.708, 0.697, 0.704]
LION = [0.803, 0.809, 0.796, 0.818, 0.791, 0.811]
PAIRS = list(zip(ADAMW, LION, strict=True))
RUNS = [
    (arm, seed, value)
    for arm, values in (("adamw", ADAMW), ("lion", LION))
    for seed, value in enumerate(values)
]


def write_csv(header, rows, **style):
    file = io.StringIO()
    csv.writer(file, **style).writerows([header.split(","), *rows])
    return file.getvalue()


def build_wide_table(header="adamw,lion", cells=lambda a, b: (a, b)):
    return write_csv(f"seed,{header}", [(seed, *cells(*pair)) for seed, pair in enumerate(PAIRS)])


def build_named_tables(name):
    """Return the same runs with `name` in each position where a table can name its metric."""
    return [
        write_csv(f"optimizer,seed,{name}", RUNS),
        write_csv("optimizer,seed,metric,value", [(arm, seed, name, x) for arm, seed, x in RUNS]),
        build_wide_table(f"adamw_{name},lion_{name}"),
        f"{name}\n{build_wide_table()}",
        write_csv(
            f"{name},{','.join(f'seed {n}' for n in range(6))}", [["a", *ADAMW], ["b", *LION]]
        ),
        f"# {name}\n\n{write_csv('optimizer,seed,value', RUNS)}",
    ]


def get_requested_setting(table, **options):
    with pytest.raises(TableError) as raised:
        compare_table(table, **options)
    return raised.value.setting


def assert_lion_against_adamw(result):
    (c,) = result.comparisons
    assert (c.baseline, c.candidate) == ("adamw", "lion")
    assert (c.baseline_values, c.candidate_values, c.p_value) == (ADAMW, LION, 2 / 2**6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("top1", "mAP", "R2", "valAcc", "pass@1", "Test accuracy", "Dice", "Genauigkeit"),
        *("neg_log_loss", "loss_reduction", "acc_at_best_loss", "Accuracy (focal loss)", "1-error"),
    ],
)
def test_a_metric_that_is_not_clearly_a_loss_requires_lower_is_better(name):
    for table in build_named_tables(name):
        assert get_requested_setting(table) == "lower_is_better", table
        assert compare_table(table, lower_is_better=False).comparisons[0].verdict == "better"


@pytest.mark.parametrize(
    "name", ["loss", "valLoss", "eval/loss", "RMSE", "top1_error", "test cross-entropy", "WER (%)"]
)
def test_a_loss_metric_implies_lower_is_better(name):
    for table in build_named_tables(name):
        result = compare_table(table)
        assert result.comparisons[0].verdict == "worse"
        assert "assuming" not in result.summary, table


@pytest.mark.parametrize(
    "table",
    [
        build_wide_table(),
        "Results\n" + build_wide_table(),
        write_csv("arm,seed,value", RUNS),
        build_wide_table("adamw,AdamW (ours)"),
        build_wide_table("adamw_warmup_5%_cosine_decay,adamw_warmup_10%_cosine_decay"),
    ],
)
def test_the_summary_of_an_unnamed_metric_states_the_assumed_direction(table):
    assert compare_table(table).summary.endswith("(p = 0.031), assuming that lower is better.")
    assert "assuming" not in compare_table(table, lower_is_better=True).summary


def test_a_title_may_state_the_direction():
    assert not compare_table("Dice (higher is better)\n" + build_wide_table()).lower_is_better


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("Improvement", lambda a, b: round(b - a, 3)),
        ("Δ", lambda a, b: 0.1),
        ("Gain over adamw (%)", lambda a, b: f"{100 * (b - a) / a:.1f}%"),
        ("lion - adamw", lambda a, b: b - a),
        ("Verbesserung", lambda a, b: f"{100 * (a - b) / a:.1f}%"),
        ("factor", lambda a, b: round(b / a, 3)),
    ],
)
def test_a_column_that_is_derived_from_the_arms_is_ignored(name, formula):
    result = compare_table(
        build_wide_table(f"adamw,lion,{name}", lambda a, b: (a, b, formula(a, b)))
    )
    assert_lion_against_adamw(result)
    assert result.notes == [f"Columns that were not used: {name!r}."]


def test_an_optimizer_with_delta_or_diff_in_its_name_is_an_arm():
    table = build_wide_table("adamw,AdaDelta,DiffGrad", lambda a, b: (a, b, (a + b) / 2))
    assert [c.candidate for c in compare_table(table).comparisons] == ["AdaDelta", "DiffGrad"]


@pytest.mark.parametrize(
    "header",
    [
        "adamw_loss,adamw_acc,lion_loss,lion_acc",
        "loss/adamw,acc/adamw,loss/lion,acc/lion",
        "adamwLoss,adamwAcc,lionLoss,lionAcc",
        "adamw (loss),adamw (acc),lion (loss),lion (acc)",
    ],
)
def test_the_metric_picks_its_columns_from_a_wide_table(header):
    table = build_wide_table(header, lambda a, b: (2 - a, a, 2 - b, b))
    assert get_requested_setting(table) == get_requested_setting(table, metric="f1") == "metric"
    assert get_requested_setting(table, metric="acc") == "lower_is_better"
    assert_lion_against_adamw(compare_table(table, metric="acc", lower_is_better=False))
    by_column = compare_table(table, metric="loss", baseline=header.split(",")[2])
    assert (by_column.comparisons[0].baseline, by_column.comparisons[0].verdict) == (
        "lion",
        "worse",
    )


def test_a_metric_that_the_columns_contradict_is_refused():
    table = build_wide_table("adamw_loss,lion_loss")
    assert get_requested_setting(table, metric="acc", lower_is_better=False) == "metric"


def test_a_shared_part_of_optimizer_names_is_not_parsed_as_a_metric():
    table = build_wide_table("sam,looksam_k5,looksam_k10", lambda a, b: (a, b, b))
    assert len(compare_table(table).comparisons) == 2
    table = build_wide_table("a_cosine_loss,b_cosine_loss,c_loss", lambda a, b: (a, b, b))
    assert compare_table(table).metric == "loss"


def test_the_caller_chooses_the_arms():
    table = build_wide_table("adamw_loss,flops,lion_loss", lambda a, b: (a, 7, b))
    assert (
        get_requested_setting(table)
        == get_requested_setting(table, arms=["adamw_loss", "sgd"])
        == "arms"
    )
    assert compare_table(table, arms=["adamw_loss", "lion_loss"]).comparisons[0].losses == 6
    long = write_csv("arm,seed,loss", [("sgd", 0, "n/a"), *RUNS[::-1]])
    assert_lion_against_adamw(compare_table(long, arms=["AdamW", "lion"]))


def export_wandb_table(runs):
    """Mimic W&B's CSV export of its runs table, in which nested settings have dotted names."""
    header = "Name,State,Notes,User,Tags,Created,Runtime,Sweep,name,optimizer.lr,optimizer.name,"
    timestamp = "2026-01-01T10:00:00.000Z"
    rows = [
        (f"calm-sea-{n}", state, "-", "", "", timestamp, 60 + n, "", "vit", 0.001, *run, 0.5)
        for n, (*run, state) in enumerate(runs)
    ]
    return write_csv(header + "seed,val/loss,val/acc", rows, quoting=csv.QUOTE_ALL), "val/loss"


def export_wandb_api(runs):
    """Mimic a frame of each W&B run's summary, config and name, saved by pandas as dictionaries."""
    rows = [
        (n, {"loss": x, "grad": float("nan")}, {"seed": seed, "optimizer": {"name": arm}}, n, state)
        for n, (arm, seed, x, state) in enumerate(runs)
    ]
    return write_csv(",summary,config,name,state", rows), "loss"


def export_mlflow_table(runs):
    """Mimic the CSV download of MLflow's experiment page."""
    header = "Start Time,Duration,Run ID,Name,Source Type,Source Name,User,Status,"
    timestamp = "2026-01-01 10:00:00"
    rows = [
        (timestamp, "1.2min", f"{n:032x}", f"owl-{n}", "LOCAL", "a.py", "me", state.upper(), *run)
        for n, (*run, state) in enumerate(runs)
    ]
    return write_csv(header + "optimizer,seed,val_loss", rows, quoting=csv.QUOTE_ALL), None


def export_mlflow_search(runs):
    """Mimic the frame of `mlflow.search_runs`, as pandas saves it."""
    header = ",run_id,experiment_id,status,artifact_uri,start_time,end_time,metrics.val_loss,"
    timestamp = "2026-01-01 10:00:00.123000+00:00"
    times = (timestamp, timestamp)
    rows = [
        (n, f"{n:032x}", 7, state.upper(), f"runs/{n}", *times, x, 0.9, arm, seed, f"owl-{n}")
        for n, (arm, seed, x, state) in enumerate(runs)
    ]
    return write_csv(
        header + "params.beta,params.optimizer,params.seed,tags.mlflow.runName", rows
    ), None


@pytest.mark.parametrize(
    "export", [export_wandb_table, export_wandb_api, export_mlflow_table, export_mlflow_search]
)
def test_a_trackers_export_is_read_and_unfinished_runs_follow_the_option(export):
    def compare_export(runs, **options):
        table, metric = export(runs)
        return compare_table(table, metric=metric, **options)

    finished = [(*run, "finished") for run in RUNS]
    assert_lion_against_adamw(compare_export(finished))
    retried = [("lion", 5, 0.1, "killed"), *finished, ("", "", "", "failed")]
    assert_lion_against_adamw(compare_export(retried))

    crashed = [
        *finished[:-1],
        ("lion", 5, 0.1, "crashed" if "wandb" in export.__name__ else "failed"),
    ]
    with pytest.raises(TableError, match="Row 13, 'lion' on seed 5, has the state"):
        compare_export(crashed)
    for unfinished, last in (("diverged", [None]), ("skip", []), ("keep", [0.1])):
        (c,) = compare_export(crashed, unfinished=unfinished).comparisons
        assert c.candidate_values == LION[:5] + last


def test_an_ambiguous_arm_column_requires_the_option():
    table = write_csv("who,seed,loss,host", [(*run, f"gpu-{run[1] % 2}") for run in RUNS])
    assert get_requested_setting(table) == "arm_column"
    assert_lion_against_adamw(compare_table(table, arm_column="who"))
    random_names = write_csv("Name,seed,loss", [(f"owl-{a}-{s + 7}", s, x) for a, s, x in RUNS])
    assert get_requested_setting(random_names) == "arm_column"


@pytest.mark.parametrize(
    "table",
    [
        build_wide_table("AdamW (%),Lion (%)"),
        build_wide_table("AdamW [%],Lion %"),
        build_wide_table("AdamW,AdamW ↑"),
        build_wide_table("AdamW ↓,Lion ↑"),
        build_wide_table(cells=lambda a, b: (f"{a}%", f"{b}%")),
        "Results (%)\n" + build_wide_table(),
        "Results ↑\n" + build_wide_table(),
        write_csv("arm,seed,value (%)", RUNS),
    ],
)
def test_unnamed_values_with_a_percent_sign_or_a_stray_arrow_need_a_direction(table):
    assert get_requested_setting(table) == "lower_is_better"


@pytest.mark.parametrize(("arrow", "verdict"), [("↑", "better"), ("▲", "better"), ("↓", "worse")])
def test_an_arrow_on_the_metric_or_on_every_arm_states_the_direction(arrow, verdict):
    for table in (
        build_wide_table(f"AdamW {arrow},Lion {arrow}"),
        build_wide_table(f"AdamW FID{arrow},Lion FID{arrow}"),
        write_csv(f"arm,seed,FID ({arrow})", RUNS),
    ):
        result = compare_table(table)
        assert result.comparisons[0].verdict == verdict
        assert "assuming" not in result.summary


def test_a_margin_is_a_fraction_or_a_percentage():
    table = build_wide_table()
    for margin, expected in (("1%", 0.01), ("0,5 %", 0.005), ("0.02", 0.02), (0, 0)):
        assert compare_table(table, margin=margin).margin == expected
    for margin in (1, "1", "5", "100%", "-1%", "nan", "%", "one"):
        assert get_requested_setting(table, margin=margin) == "margin"
