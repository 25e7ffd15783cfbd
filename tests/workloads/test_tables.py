import csv
import io
import re
from datetime import date, timedelta

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet
from sklearn.datasets import load_wine

from kenian.stats import compare_table
from kenian.tables import Column, TableError, read_table
from kenian_workers.data.tables import read_texts
from kenian_workers.errors import InputError
from tests.workloads.building import assert_same_data, assert_trains, build_workload, read_splits

RANDOM = np.random.default_rng(0)
INCOME = RANDOM.normal(1000, 3000, 60).round(2)
COLUMNS = {
    "city": ["Zürich", "Paris", "Oslo"] * 20,
    "day": [date(2024, 1, 1) + timedelta(7 * n) for n in range(60)],
    "income": INCOME.tolist(),
    "price": (2 * INCOME + 5).round(2).tolist(),
}


def make_csv(separator=",", **changes):
    file, columns = io.StringIO(), COLUMNS | changes
    rows = [columns, *zip(*columns.values(), strict=True)]
    csv.writer(file, delimiter=separator, lineterminator="\n").writerows(rows)
    return file.getvalue()


def replace_cell(column, row, value):
    """Return the CSV with one cell replaced. `row` is 1-based, and row 1 is the header."""
    return make_csv(**{column: [*COLUMNS[column][: row - 2], value, *COLUMNS[column][row - 1 :]]})


def format_german(values):
    return [f"{x:,.2f}".translate(str.maketrans(".,", ",.")) for x in values]


@pytest.fixture
def table(tmp_path):
    def read_upload(contents, target="price", **settings):
        if isinstance(contents, str):
            (tmp_path / "upload").write_bytes(contents.encode())
        else:
            parquet.write_table(pa.table(contents), tmp_path / "upload")
        return build_workload("table-mlp", data=tmp_path / "upload", target=target, **settings)

    return read_upload


def test_rows_stay_aligned_and_scaling_is_fitted_on_training_rows(table):
    workload = table(make_csv())
    inputs, targets = (torch.cat(tensors) for tensors in zip(*read_splits(workload), strict=True))
    row = inputs[:, 3].argsort().argsort().numpy()  # the dates rise with the rows
    train = INCOME[row[: len(workload.train.inputs)]]
    np.testing.assert_allclose(inputs[:, 4], (INCOME[row] - train.mean()) / train.std(), atol=1e-6)
    torch.testing.assert_close(targets[:, 0], inputs[:, 4])
    assert np.array_equal(inputs[:, :3], np.eye(3)[2 - row % 3])
    assert_trains(workload)


EQUIVALENT_TABLES = {
    "parquet": COLUMNS,
    "parquet-categories": COLUMNS | {"city": pa.array(COLUMNS["city"]).dictionary_encode()},
    "parquet-extras": COLUMNS | {"list": [[1]] * 60, "none": [None] * 60, "same": [True] * 60},
    "windows": "\ufeff" + make_csv().replace("\n", "\r\n"),
    "tabs": make_csv("\t"),
    "german": make_csv(";", income=format_german(INCOME), price=format_german(COLUMNS["price"])),
    "title": "Prices,,,\n,,,\n# price\n" + make_csv(),
    "blank-rows": make_csv().replace("\nParis", "\n\n  \n,,,\nParis"),
    "spaces": make_csv().replace(",", ", "),
    "capitals": make_csv().upper(),
    "mixed-case": replace_cell("city", 3, "PARIS."),
    "accents": replace_cell("city", 2, "Zu\u0308rich"),
    "accounting": make_csv(income=[f"${x:,}" if x > 0 else f"(${-x:,})" for x in INCOME]),
    "day-first": make_csv(day=[f"{x:%d/%m/%Y}" for x in COLUMNS["day"]]),
    "month-names": make_csv(day=[f"{x:%b %d, %Y}" for x in COLUMNS["day"]]),
    "total": make_csv() + "Total,,1,2\n",
    "bare-sum": make_csv() + f",,,{sum(COLUMNS['price'])}\n",
    "no-target": make_csv() + "Oslo,2024-01-01,3,n/a\n",
    "identifiers": make_csv(
        n=range(60), userId=range(600, 0, -10), name=[f"a\n{n}" for n in range(60)]
    ),
}


@pytest.mark.parametrize("form", EQUIVALENT_TABLES)
def test_equivalent_tables_give_the_same_data(table, form):
    assert_same_data(table(EQUIVALENT_TABLES[form]), table(make_csv()))


INVALID_TABLES = {
    "'income', row 9: 'about 5'": replace_cell("income", 9, "about 5"),
    "'income', row 11: 'about 5'": replace_cell("income", 9, "about 5").replace("\n", "\n \n\n", 1),
    "'income', row 9: '5 kg'": replace_cell("income", 9, "5 kg"),
    "'price', row 4: 'inf'": replace_cell("price", 4, "inf"),
    "'day', row 30: 'soon'": replace_cell("day", 30, "soon"),
    "'day', row 30: '31/02/2024'": make_csv(
        day=["13/01/2024"] * 28 + ["31/02/2024", "14/01/2024"] * 16
    ),
    "day or the month first": make_csv(day=["01/02/2024", "03/04/2024"] * 30),
    "Set `decimal`": make_csv(";", income=["1.234", "12"] * 30, price=range(5, 600, 10)),
    "Row 62 has 2 cells": make_csv() + "a,b\n",
    "Row 3 has a quotation mark": make_csv().replace("Paris", '"Paris'),
    "Columns 2 and 3 are both named 'income'": make_csv().replace("day", "income"),
    "Did you mean 'prices'": make_csv().replace("price", "prices"),
    "Set `task`": make_csv(price=[3, 4, 5, 9] * 15),
    "one value only": make_csv(price=[1] * 60),
    "too many distinct values": make_csv(price=[f"item {n}" for n in range(60)]),
    "no rows below": "a,price",
    "holds no table": "",
    "limits are 10,000 columns": "price" + ",a" * 10_000 + "\n",
    "100,000,000 cells": "price" + ",a" * 999 + "\n" * 200_000,
}


@pytest.mark.parametrize("message", INVALID_TABLES)
def test_a_faulty_table_is_rejected_with_its_location(table, message):
    with pytest.raises(InputError, match=re.escape(message)):
        table(INVALID_TABLES[message])


def test_a_missing_value_becomes_the_training_mean_with_a_flag_and_a_note(table):
    workload = table(replace_cell("income", 9, "#DIV/0!"))
    inputs = torch.cat([split.inputs for split in read_splits(workload)])
    assert inputs[inputs[:, 5] == 1, 4].tolist() == [0]
    assert any("filled" in note and "'income'" in note for note in workload.notes)


@pytest.mark.parametrize(
    ("values", "settings", "outputs"),
    [
        (["price", "other"], {}, 2),
        ([-1, 1], {}, 2),
        ([1, 2, 3], {}, 3),
        ([1, 2, 3], {"task": "regression"}, 1),
        ([3, 5, 9], {"task": "classification"}, 3),
        ([0.5, 1.5], {}, 1),
        (["AA", "Aa", "NA"], {"categorical": ["price"]}, 3),
    ],
)
def test_the_task_is_inferred_or_stated(table, values, settings, outputs):
    workload = table(make_csv(price=(values * 30)[:60]), **settings)
    assert workload.build_model()[-1].out_features == outputs
    assert workload.classification == (outputs > 1)


def test_a_group_stays_in_one_split(table):
    text = make_csv(patient=[n // 3 for n in range(60)], price=[n // 3 + 0.5 for n in range(60)])
    assert sum(len(x.targets.unique()) for x in read_splits(table(text, group="patient"))) == 20


def test_repeated_text_cannot_unpack_past_the_limit():
    parquet.write_table(pa.table(COLUMNS | {"city": ["x" * 10_000] * 60}), file := io.BytesIO())
    with pytest.raises(TableError, match="unpacks to over"):
        read_table(file.getvalue(), max_cells=5000)


NOISE = RANDOM.normal(size=300).round(3)
NUMBERINGS = {
    "from 1001": range(1001, 1301),
    "less one": [n for n in range(1, 302) if n != 77],
    "an empty cell": [*range(5, 304), ""],
    "backwards in tens": range(3000, 0, -10),
    "a block for each class": [1000 * (n // 100) + n % 100 for n in range(300)],
}


def make_class_sorted_csv(order=range(300), **columns):
    columns = {"price": np.repeat(["a", "b", "c"], 100), "noise": NOISE} | columns
    rows = list(zip(*columns.values(), strict=True))
    return "\n".join(",".join(map(str, row)) for row in [columns, *(rows[n] for n in order)])


@pytest.mark.parametrize("order", [range(300), RANDOM.permutation(300)])
@pytest.mark.parametrize("form", NUMBERINGS)
def test_row_numbers_do_not_leak_a_sorted_target(table, form, order):
    workload = table(make_class_sorted_csv(order, Sample=NUMBERINGS[form]))
    assert_same_data(workload, table(make_class_sorted_csv(order)))
    assert any("row numbers" in note and "'Sample'" in note for note in workload.notes)


def test_distinct_integers_are_kept_unless_sorted_like_the_target(table):
    weights = RANDOM.choice(100_000, 300, replace=False)
    assert table(make_class_sorted_csv(weight=weights)).train.inputs.shape[1] == 2
    with pytest.raises(InputError, match="'weight', whose whole numbers all differ"):
        table(make_class_sorted_csv(weight=np.sort(weights)))
    numeric_workload = table(make_class_sorted_csv(weight=np.sort(weights)), numeric=["weight"])
    assert numeric_workload.train.inputs.shape[1] == 2


def test_duplicate_rows_stay_in_one_split_even_with_few_distinct_rows(table):
    workload = table(make_class_sorted_csv(noise=NOISE[np.arange(300) // 10]))
    assert sum(len(split.inputs.unique()) for split in read_splits(workload)) == 30


def test_texts_are_read_verbatim_and_duplicates_stay_in_one_split(tmp_path):
    texts = [f'Review {n // 2}, "fine"\n1,5' for n in range(58)] + ["", "NA"]
    texts[1] = texts[1].upper()
    (path := tmp_path / "t.csv").write_text(make_csv(text=texts), "utf-8")
    (column,), targets, get_split_rows = read_texts(path, ["Text"], "city", [])
    assert column == [*texts[:58], "NA"]
    assert targets.values.tolist() == [2 - n % 3 for n in range(60) if n != 58]
    assert sum(len(set(rows // 2)) for rows in get_split_rows(3)) == 30


RUNS = "seed,a,b\n" + "".join(f"{n},{n * n}.5,{n + 1}.25\n" for n in range(30))


@pytest.mark.parametrize(
    "text",
    [
        re.sub(r"\.\d+", r"\g<0>%", RUNS),
        RUNS.replace("\n3,", "\n# note\n3,"),
        RUNS.replace("\n3,", "\n# one, two, three, four\n3,").replace("\n4,", "\n# five,,\n4,"),
        RUNS.replace("\n3,", "\n\ufeffseed,a,b\n3,"),
        RUNS.replace("\n", ",\n").replace("b,", "b"),
        RUNS + "Mean,1,2\nSD,3,4\n",
    ],
    ids=["percentages", "note", "notes with commas", "joined", "trailing commas", "means"],
)
def test_compare_and_an_upload_read_the_same_values(table, text):
    actual, expected = (compare_table(content, lower_is_better=True) for content in (text, RUNS))
    assert actual.comparisons == expected.comparisons
    assert_same_data(table(text, target="b"), table(RUNS, target="b"))


@given(
    st.lists(st.integers(-(10**11), 10**11), min_size=1), st.sampled_from([",.", ".,", " ,", "'."])
)
def test_grouped_numbers_are_read_back(cents, separators):
    texts = [f"{x / 100:,.2f}".translate(str.maketrans(",.", separators)) for x in cents]
    column = Column("a", pa.chunked_array([texts]), np.arange(len(texts)), None, [])
    assert column.read().tolist() == [x / 100 for x in cents]


def test_the_example_table_holds_scikit_learns_wines(table):
    with open("examples/data/wine.csv", encoding="utf-8", newline="") as file:
        workload = table(file.read(), target="cultivar")
    wine = load_wine()
    columns = dict(zip(wine.feature_names, wine.data.T, strict=True)) | {"cultivar": wine.target}
    assert_same_data(workload, table(columns, target="cultivar"))
