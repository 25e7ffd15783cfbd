"""From a table's file to scaled splits: Kenian against pandas with scikit-learn.

"Parsing alone" is Arrow reading the file and doing nothing else.
"""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv, parquet
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from kenian_workers.data.tables import ColumnRoles, read_examples
from timing import measure_median_seconds, print_table

CASES = [  # format, rows, columns of numbers, columns of text
    ("CSV", 1000, 10, 2),
    ("CSV", 500_000, 20, 3),
    ("CSV", 5000, 1000, 0),
    ("Parquet", 500_000, 20, 3),
]


def make_table(rows: int, numbers: int, texts: int) -> pa.Table:
    """Every fifth numeric column has missing values, and each text column has 8 categories."""
    random = np.random.default_rng(0)
    columns = {"y": pa.array(random.normal(size=rows).round(4))}
    for index in range(numbers):
        missing = random.random(rows) < 0.02 * (index % 5 == 0)
        columns[f"x{index}"] = pa.array(random.normal(50, 20, rows).round(4), mask=missing)
    for index in range(texts):
        columns[f"t{index}"] = pa.array(random.choice([f"kind {c}" for c in "abcdefgh"], rows))
    return pa.table(columns)


def read_with_kenian(path: Path) -> list[object]:
    """A large split is scaled a batch at a time; here all of it is, as the peer's is."""
    return [
        split.take(slice(None))
        for split in read_examples(path, ColumnRoles("y"), []).create_splits()
    ]


def read_with_pandas(path: Path, **options: str) -> list[np.ndarray]:
    frame = pd.read_csv(path, **options) if path.suffix == ".CSV" else pd.read_parquet(path)
    train, held_out = train_test_split(frame.drop(columns="y"), test_size=0.3, random_state=0)
    numbers = make_pipeline(StandardScaler(), SimpleImputer(add_indicator=True))
    labels = OneHotEncoder(handle_unknown="ignore", sparse_output=False, dtype=np.float32)
    encoder = make_column_transformer(
        (numbers, make_column_selector(dtype_include="number")), remainder=labels
    )
    return [
        x.astype(np.float32) for x in (encoder.fit_transform(train), encoder.transform(held_out))
    ]


def measure_case(directory: str, kind: str, rows: int, numbers: int, texts: int) -> list[str]:
    path = Path(directory, f"table.{kind}")
    (csv.write_csv if kind == "CSV" else parquet.write_table)(
        make_table(rows, numbers, texts), path
    )
    peers = {"pandas": partial(read_with_pandas, path)}
    if kind == "CSV":
        peers["pandas on Arrow"] = partial(read_with_pandas, path, engine="pyarrow")
    readers = {
        "kenian": partial(read_with_kenian, path),
        "parse": partial(csv.read_csv if kind == "CSV" else parquet.read_table, path),
    }
    seconds = measure_median_seconds(readers | peers, rounds=3)
    best = min(seconds[name] for name in peers)
    return [
        f"{kind}, {rows:,} × {1 + numbers + texts:,}",
        f"{path.stat().st_size / 1e6:.1f} MB",
        f"{seconds['kenian']:.3f} s",
        f"{best / seconds['kenian']:.1f}×",
        f"{seconds['parse'] / seconds['kenian']:.2f}×",
    ]


if __name__ == "__main__":
    pa.set_cpu_count(1)
    with tempfile.TemporaryDirectory() as directory:
        print_table(
            ["table", "file", "Kenian", "pandas and scikit-learn", "parsing alone"],
            (measure_case(directory, *case) for case in CASES),
        )
