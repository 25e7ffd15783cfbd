"""Workloads on which a trial takes a fraction of a second, for studies of many thousand trials."""

import os
from pathlib import Path

from kenian_workers.data.bundled import load_python_reference

DATA_DIR = os.environ.get("KENIAN_DATA_DIR")  # the services that these studies start need it too
WINE = Path(__file__).parents[1] / "examples" / "data" / "wine.csv"


def get_small_workloads(directory: Path) -> dict[str, dict]:
    text = directory / "reference.txt"
    text.write_text(load_python_reference()[:40_000], encoding="utf-8")
    gpt = {"data": str(text), "context": 16, "width": 32, "depth": 1, "heads": 2, "batch_size": 16}
    workloads = {
        "digits": {"name": "digits-mlp"},
        "short digits": {"name": "digits-mlp", "steps": 100},
        "friedman": {"name": "friedman-mlp", "steps": 150},
        "wine": {"name": "table-mlp", "data": str(WINE), "target": "Alcohol", "steps": 100},
        "fashion": {"name": "fashion-mlp", "train_size": 1000, "width": 16, "steps": 100}
        | {"batch_size": 32},
        "gpt": {"name": "text-gpt", "steps": 50} | gpt,
    }
    return {
        label: workload | {"label": label, "evaluations": 2}
        for label, workload in workloads.items()
    }
