"""`llama-lm` through the service, and the example specs that use it."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.workloads.shard_files import write_shard

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.slow
def test_two_ranks_with_accumulation_equal_one_process_on_whole_batches(service):
    random = np.random.default_rng(0)
    for name in ("train_000001", "train_000002", "val_000000"):
        tokens = random.integers(3, size=900).cumsum() % 31  # each token has three successors
        write_shard(service.home / "data/walk" / f"walk_{name}.bin", tokens)
    sizes = {"vocabulary": 31, "context": 8, "width": 8, "depth": 1, "heads": 2}
    recipe = {"steps": 12, "batch_size": 11, "probe_fraction": 0.5, "precision": "float64"}
    kenian = {"lr": 0.05, "gate": "none", "probe_interval": 3, "correction_cap": 1.0}

    def run_job(rank_count, **accumulation):
        spec = {
            "kind": "benchmark",
            "workload": {"name": "llama-lm", "dataset": "walk", **sizes, **recipe, **accumulation},
            "baseline": {"optimizer": "adamw", "params": {"lr": 0.05, "weight_decay": 0.1}},
            "candidates": [{"optimizer": "kenian", "params": {**kenian, "weight_decay": 0.1}}],
            "seeds": 1,
            "workers_per_trial": rank_count,
        }
        result = service.client.run(spec, progress=False)
        return [run.outcome.test_loss for arm in result.all_arms for run in arm.runs]

    adamw_loss, kenian_loss = expected = run_job(1)
    assert run_job(2, micro_batch_size=2) == pytest.approx(expected, rel=1e-10)
    assert adamw_loss < np.log(31) - 0.3
    assert abs(kenian_loss - adamw_loss) > 1e-4


@pytest.mark.parametrize("name", ["ladder.json", "optimizer_track.json"])
def test_an_example_spec_has_a_plan(service, name):
    spec = json.loads((EXAMPLES / name).read_text())
    response = service.http.post("/v1/plans", params={"timing": False}, json=spec)
    assert response.status_code == 200, response.text
    assert 0 < response.json()["min_runs"] <= response.json()["max_runs"]
