"""The real planner on the real store, with simulated training: how much an extension reuses."""

import json
import math
import random
from dataclasses import replace
from functools import cache

import pytest

from kenian_schemas.fingerprints import compute_fingerprint, get_inspection_task
from kenian_schemas.jobs import Extension
from kenian_schemas.results import RESULT
from kenian_schemas.specs import JOB_SPEC
from kenian_schemas.tasks import Calibration, CalibrationOutcome, Inspection
from kenian_services.api.extension import extend_spec
from kenian_services.planning.planner import estimate_cost
from kenian_services.planning.resolution import resolve_spec
from kenian_services.settings import SHARED_QUEUE, ServiceSettings
from kenian_services.store import Store
from kenian_services.store.jobs import Submission
from tests.services.store.scripted_jobs import INSPECTED, claim_task, make_outcome

pytestmark = pytest.mark.slow

SCALES = {"adamw": 1, "muon": 0.8, "sgd": 1.3, "kenian": 0.99}
CODE = dict.fromkeys(["Kenian", "workload friedman-mlp", *(f"optimizer {o}" for o in SCALES)], "")
SMALL_TUNING = {"trials": 6, "widenings": 0}


@cache
def get_catalog():
    from kenian_workers.catalog import load_catalog

    return load_catalog([])


def inspect_workload(task):
    return replace(
        INSPECTED,
        optimizer_code_hashes=dict.fromkeys(task.optimizers, ""),
        optimizers={name: get_catalog().optimizers[name] for name in task.optimizers},
        packable=task.optimizers,
        pack_width=16,
        splits_by_seed=True,
    )


def serialize_trial(task, trial):
    return json.dumps([task.optimizer, task.workload, task.packed, trial], default=vars)


def compute_loss(task, trial):
    """Return a parabola in log `lr`, times a power law in steps and noise seeded by the trial."""
    parabola = 1 + 0.1 * math.log10(trial.settings["lr"] / 0.01) ** 2
    noise = random.Random(serialize_trial(task, trial)).gauss(1, 0.01)
    return SCALES[task.optimizer] * parabola * noise * task.workload.settings["steps"] ** -0.3


def run_job(store, spec, submitted=None):
    """Return the ended job, the trials that were trained, and each (fraction, trials done)."""
    resolved = resolve_spec(spec, get_catalog())
    fields = {"name": "job", "queue": SHARED_QUEUE, "warnings": [], "submitted": submitted or spec}
    submission = Submission(spec=resolved, cost=estimate_cost(resolved, {}).cost, **fields)
    job_id, trained, states = store.jobs.submit(submission, 9).id, [], []
    while store.jobs.is_active(job_id):
        assert store.plans.list_due(SHARED_QUEUE) == [job_id]
        history = store.plans.load_history(job_id)
        store.plans.apply(history, history.compute_plan())
        while claimed := claim_task(store, job_id, CODE):
            lease, task = claimed
            if isinstance(task, Inspection):
                store.leases.finish(lease, inspect_workload(task), None)
                continue
            if isinstance(task, Calibration):
                seconds = [random.Random(f"{job_id}{o}").uniform(1, 2) for o in task.optimizers]
                outcome = CalibrationOutcome(seconds_per_step=seconds)
            else:
                outcome = make_outcome(*(compute_loss(task, trial) for trial in task.trials))
                trained += [serialize_trial(task, trial) for trial in task.trials]
            inspected = inspect_workload(get_inspection_task(task))
            store.leases.finish(lease, outcome, compute_fingerprint(task, inspected))
        progress = store.jobs.get_summary(job_id).progress
        states.append((progress.fraction, progress.trials_done))
    return store.jobs.get(job_id), trained, states


def load_values(store, job):
    result = RESULT.validate_json(store.jobs.get_result(job.id))
    return [(c.baseline_values, c.candidate_values, c.p_value) for c in result.comparisons]


@pytest.mark.parametrize(
    ("fields", "extension"),
    [
        ({"seeds": 6}, {"seeds": 8}),
        ({"seeds": 6, "packs": False, "tuning": SMALL_TUNING}, {"seeds": 8}),
        ({"seeds": 6, "tuning": SMALL_TUNING | {"shared": False}}, {"seeds": 8}),
        ({"seeds": 6, "tuning": SMALL_TUNING, "equal": "cost"}, {"seeds": 8}),
        ({"seeds": 6, "tuning": SMALL_TUNING, "speedup": True}, {"seeds": 8}),
        ({}, {"candidates": ["sgd"]}),
        ({"seeds": 6}, {"candidates": ["kenian"]}),
        (
            {"budget": {"runs": 60}, "candidates": ["kenian"], "tuning": SMALL_TUNING},
            {"budget": {"runs": 250}},
        ),
    ],
    ids=["shared", "single", "independent", "cost", "speedup", "arm", "larger arm", "budget"],
)
def test_an_extension_reuses_the_earlier_runs_and_equals_a_fresh_job(tmp_path, fields, extension):
    document = {"kind": "benchmark", "workload": "friedman-mlp", "candidates": ["muon"]} | fields
    store, fresh_store = (
        Store(ServiceSettings(home=tmp_path / name, database_url=None)) for name in "ab"
    )
    first, first_trials, states = run_job(store, JOB_SPEC.validate_python(document))
    specs = extend_spec(first, store.jobs.get_result(first.id), Extension(**extension))
    second, second_trials, _ = run_job(store, *specs)
    fresh, fresh_trials, _ = run_job(fresh_store, *specs)

    assert second_trials
    assert len({*first_trials, *second_trials}) == len(first_trials) + len(second_trials)
    assert set(second_trials) == set(fresh_trials) - set(first_trials)
    assert load_values(store, second) == load_values(fresh_store, fresh)
    reused_count = len(fresh_trials) - len(second_trials)
    print(f"reused {reused_count} of {len(first_trials)}; {len(second_trials)} new")
    assert reused_count >= 0.9 * len(first_trials)

    assert states == sorted(states)
    assert all(fraction <= done / first.progress.trials_total for fraction, done in states)
    assert states[-2][1] == first.progress.trials_total
    assert sum(arm.runs for arm in first.progress.arms) >= 0.9 * first.progress.trials_total
