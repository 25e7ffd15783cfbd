"""The reader of per-seed tables: every valid format gives one result; ambiguity is an error."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from kenian.stats import TableError, compare_table

ADAMW, KENIAN = [3.1605, 3.1043, 3.1412], [3.0479, 3.0781, 3.0739]
WIDE_TABLE = "seed,adamw,kenian\n0,3.1605,3.0479\n1,3.1043,3.0781\n2,3.1412,3.0739\n"
LONG_TABLE = (
    "optimizer,seed,loss\nadamw,0,3.1605\nkenian,2,3.0739\nadamw,2,3.1412\n"
    "kenian,1,3.0781\nkenian,0,3.0479\nadamw,1,3.1043\n"
)


def append_column(table, name, *cells):
    rows = zip(table.splitlines(), itertools.chain([name], itertools.cycle(cells)), strict=False)
    return "".join(f"{row},{cell}\n" for row, cell in rows)


TABLE_FORMATS = {
    "wide": WIDE_TABLE,
    "long, in no order": LONG_TABLE,
    "a column for each seed": "method,seed 2,seed 0,seed 1\nadamw,3.1412,3.1605,3.1043\n"
    "kenian,3.0739,3.0479,3.0781",
    "bare seeds across": "arm,0,1,2\nadamw,3.1605,3.1043,3.1412\nkenian,3.0479,3.0781,3.0739",
    "Windows": b"\xef\xbb\xbf" + WIDE_TABLE.replace("\n", "\r\n").encode(),
    "old Mac": LONG_TABLE.replace("\n", "\r"),
    "decimal commas": WIDE_TABLE.replace(",", ";").replace(".", ","),
    "quoted decimal commas": 'seed,adamw,kenian\n0,"3,1605","3,0479"\n1,"3,1043","3,0781"\n'
    '2,"3,1412","3,0739"',
    "tabs": LONG_TABLE.replace(",", "\t"),
    "spaces": LONG_TABLE.replace(",", " , "),
    "title": "Losses by seed, final\nExported;2027\n\n" + WIDE_TABLE + ",,\n  \n",
    "Markdown": "```\n| seed | adamw | kenian |\n|---|--:|--:|\n"
    + "".join(f"| {row.replace(',', ' | ')} |\n" for row in WIDE_TABLE.splitlines()[1:])
    + "```",
    "pandas": ",seed,adamw,kenian\n0,0.0,3.1605,3.0479\n1,1.0,3.1043,3.0781\n2,2.0,3.1412,3.0739",
    "joined files": LONG_TABLE.replace("kenian,1,", "optimizer,seed,loss\n# second\nkenian,1,"),
    "letter case": LONG_TABLE.replace("adamw,0", "AdamW,0").replace(
        "optimizer,seed", "Arm,Random Seed"
    ),
    "unusual arm column": LONG_TABLE.replace("optimizer", "who"),
    "exponents": WIDE_TABLE.replace("3.1605", "31.605E-1"),
    "remarks": append_column(WIDE_TABLE, "remarks", "checked", "", "ok"),
    "bookkeeping": append_column(append_column(WIDE_TABLE, "step", "40000"), "diff", "-0.1"),
    "rates beside a long table": append_column(LONG_TABLE, "lr", "0.001"),
    "remarks left off": WIDE_TABLE.replace("kenian", "kenian,notes").replace("3.0781", "3.0781,ok"),
    "a row of means": WIDE_TABLE + "mean,3.1353,3.0666\nstd,0.03,0.02\n",
    "a column that names the measure": append_column(LONG_TABLE, "metric", "loss").replace(
        ",loss,", ",value,"
    ),
    "a row for each value": "seed,adamw,kenian\n0,3.1605,\n1,3.1043,\n2,3.1412,\n0,,3.0479\n"
    "1,,3.0781\n2,,3.0739",
}


@pytest.mark.parametrize("table", TABLE_FORMATS.values(), ids=TABLE_FORMATS)
def test_every_table_format_gives_the_published_vision_result(table):
    (c,) = compare_table(table).comparisons
    assert (c.baseline, c.candidate, c.seeds) == ("adamw", "kenian", [0, 1, 2])
    assert (c.baseline_values, c.candidate_values) == (ADAMW, KENIAN)
    assert c.mean_difference == pytest.approx(-0.0687)
    assert c.interval == pytest.approx(stats.ttest_rel(KENIAN, ADAMW).confidence_interval())
    assert (c.p_value, c.verdict) == (0.25, "inconclusive")
    assert "3 seeds are too few" in c.notes[0]


INVALID_TABLES = {
    "'kenian' has no run for seed 1, unlike 'adamw'": LONG_TABLE.replace("kenian,1,3.0781\n", ""),
    r"'kenian' has no value for seed 1 \(row 3": WIDE_TABLE.replace("3.0781", ""),
    "Seed 2 is in rows 4 and 5": WIDE_TABLE + "2,3,3\n",
    "repeated for 'adamw', in rows 2 and 8, which differ in 'lr'": append_column(
        LONG_TABLE + "adamw,0,3.2\n", "lr", *"111111", "2"
    ),
    "one column must be named 'seed'": "adamw,kenian\n3.1,3.0\n3.2,3.1\n",
    "Row 5: 'best' is not a seed": WIDE_TABLE + "best,3.1,3.0\n",
    "'Average' is not a seed": "seed,a,b\nx,1,2\nAverage,1.5,2.5\ny,2,3\n",
    "'a' has no value for seed 0": "seed,a,b,c\n0,,1,2\n1,,1,2\n",
    "'#REF!' is not a number": "seed,a,b,c\n0,#REF!,1,2\n",
    "Row 5 has no seed": WIDE_TABLE + ",3.1,3.0\n",
    "Column 'adamw', row 2: 'n/a' is not a number": WIDE_TABLE.replace("3.1605", "n/a"),
    "'10²' is not a number": WIDE_TABLE.replace("3.1605", "10²"),
    "'3.1605 s' is not a number": WIDE_TABLE.replace("3.1605", "3.1605 s"),
    "'3 ± 1' is not a number": "seed,a,b,c\n0,3 ± 1,2,1\n",
    "is beyond 1e": WIDE_TABLE.replace("3.1605", "1e999"),
    "'3,160' is read differently with a decimal point": "seed;a;b\n0;3,160;3,047\n",
    "'2,5' is not a number like the others": "seed;a;b\n0;3.5;2,5\n",
    "'0.86' is not a number like the others": "seed,a,b\n0,85%,0.86\n",
    "Row 2 has 5 cells and the header has 3": WIDE_TABLE.replace(".", ","),
    "Row 3 has a quotation mark": WIDE_TABLE.replace("3.1043", '"3.1043'),
    "Columns 2 and 3 are both named 'adamw'": WIDE_TABLE.replace("kenian", "AdamW"),
    "Column 2 has values but no name": "seed,,b,c\n0,1,2,3\n",
    "Row 1 holds numbers": "3,3.2,3.1\n" + WIDE_TABLE,
    "the table has only 'adamw'": "optimizer,seed,test_loss,time\nadamw,0,1,9\nadamw,1,2,9\n",
    "Name one as the metric: 'loss', 'error'": append_column(LONG_TABLE, "error", "0.1"),
    "'top-1 acc' does not plainly name a loss": LONG_TABLE.replace("loss", "top-1 acc"),
    "not utf-8 text": WIDE_TABLE.encode("utf-16"),
    "no rows": "seed,adamw,kenian\n",
    "holds no table": " \n\n",
    "over the limit of 8 MiB": "x" * (9 << 20),
    "1,000,000 cells": WIDE_TABLE + "\n" * (1 << 20),
    "10,000 columns": "seed" + ",a" * (1 << 20),
    "over 200 characters": f"seed,a,{'b' * 201}\n0,1,2",
    "1,001 comparisons": "task,seed,a,b\n" + "".join(f"t{i},0,1,2\n" for i in range(1001)),
    "the limit is 50,000": "seed,a,b\n" + "".join(f"{i},1,2\n" for i in range(25_001)),
}


@pytest.mark.parametrize(("message", "table"), INVALID_TABLES.items(), ids=list(INVALID_TABLES))
def test_an_ambiguous_or_invalid_table_is_refused_with_its_cause(message, table):
    with pytest.raises(TableError, match=message):
        compare_table(table)


def test_options_name_the_columns_the_baseline_and_the_direction():
    rows = [
        f"{arm};{fold};9;0,{800 + fold + gain}"
        for arm, gain in (("x", 50), ("y", 0))
        for fold in range(6)
    ]
    table = "\n".join(["team;fold;loss;accuracy", *rows])
    options = {"seed_column": "Fold", "arm_column": "team", "metric": "accuracy", "baseline": "Y"}
    (higher,) = compare_table(table, lower_is_better=False, **options).comparisons
    (lower,) = compare_table(table, lower_is_better=True, **options).comparisons
    assert higher.mean_difference == pytest.approx(0.05)
    assert (higher.candidate, higher.verdict, lower.verdict) == ("x", "better", "worse")
    with pytest.raises(TableError, match="There is no arm 'z'; the table has 'x', 'y'"):
        compare_table(table, **options | {"baseline": "z"})


def test_a_default_baseline_that_looks_like_the_candidate_adds_a_note():
    (note,) = compare_table("kenian,adamw,seed\n1,2,0").notes
    assert "The baseline is 'kenian' only because it comes first" in note
    assert not compare_table("kenian,adamw,seed\n1,2,0", baseline="kenian").notes
    assert not compare_table("seed,sgd,adamw\n0,1,2").notes


def test_the_decimal_mark_is_inferred_or_set_by_decimal_comma():
    def read_values(table, **options):
        (c,) = compare_table(table, **options).comparisons
        return c.baseline_values + c.candidate_values

    assert read_values("seed;a;b\n0;3,160;3,047", decimal_comma=True) == [3.16, 3.047]
    assert read_values("seed;a;b\n0;3,160;3,047", decimal_comma=False) == [3160, 3047]
    assert read_values("seed;a;b\n0;3.160;3.047") == [3.16, 3.047]
    assert read_values("seed;a;b\n0;3,160;947.5") == [3160, 947.5]
    assert read_values("seed;a;b\n0;3.160;−947,5") == [3160, -947.5]


def test_holm_covers_all_candidates_and_workloads():
    rows = [f"{w},{s},{10 + s},{9 + s},{11 + s}" for w in "uv" for s in range(7)]
    result = compare_table("\n".join(["dataset,seed,base,good,bad", *rows]))
    assert [(c.workload, c.candidate) for c in result.comparisons] == [
        (w, c) for w in "uv" for c in ("good", "bad")
    ]
    assert {(c.p_value, c.adjusted_p_value) for c in result.comparisons} == {(2 / 128, 8 / 128)}
    assert (
        result.summary == "4 comparisons with base: 4 inconclusive, assuming that lower is better."
    )


def test_a_diverged_run_is_named_and_loses_its_pair():
    result = compare_table(WIDE_TABLE.replace("3.0781", "NaN").replace("3.0739", "-inf"))
    (c,) = result.comparisons
    assert (c.candidate_values, c.wins, c.losses, c.test) == ([3.0479, None, None], 1, 2, "sign")
    assert result.notes == ["'kenian' diverged for seed 1, 2."]


@given(st.data(), st.integers(1, 40), st.sampled_from(",;\t"))
def test_row_order_changes_nothing(data, seeds, separator):
    values = np.random.default_rng(seeds).normal(size=(2, seeds)).tolist()
    rows = [
        (arm, seed, arm_values[seed])
        for arm, arm_values in zip("ab", values, strict=True)
        for seed in range(seeds)
    ]
    lines = [("arm", "seed", "value"), *data.draw(st.permutations(rows))]
    table = "\n".join(separator.join(map(str, line)) for line in lines)
    (c,) = compare_table(table, baseline="a").comparisons
    assert [c.baseline_values, c.candidate_values] == values


CELLS = ["seed", "seed 1", "seed 2", "arm", "task", "value", "a", "0", "1", "2,5", "1e9", "nan"]


@given(
    st.lists(st.lists(st.sampled_from([*CELLS, "", '"']), min_size=2, max_size=4), max_size=5),
    st.sampled_from(["", "seed;a;b\n", "arm;seed;x\n"]),
)
def test_any_table_gives_a_result_or_a_table_error(rows, header):
    try:
        result = compare_table(header + "\n".join(map(";".join, rows)))
    except TableError:
        return
    assert all(
        0 < c.p_value <= 1 and not math.isnan(c.adjusted_p_value) for c in result.comparisons
    )
