"""Cost plans, budgets, and the reuse of runs when a job is extended."""

import random
import re
from dataclasses import replace

import pytest

from kenian_services.planning.checks import SpecError
from kenian_services.planning.job_state import JobError
from kenian_services.planning.planner import estimate_cost
from tests.services.planning.simulation import Simulation, compute_parabola, resolve_document

FIXED_LR = {"params": {"lr": 0.01}}
SWEPT = {"optimizer": "sam", "sweep": {"rho": [0.1, 0.2]}}
GRID_ARM = {"params": {"lr": 0.01}, "search": {"eps": [1e-8, 1e-6, 1e-4]}}
FIELD_CHOICES = {
    "baseline": ["adamw", "adamw", FIXED_LR, GRID_ARM],
    "candidates": [["kenian"], ["soap"], [SWEPT], ["sgd", "soap"], ["soap", {"against": "soap"}]],
    "seeds": [None, None, 2, 7, [9, 4, 1]],
    "tuning": [{}, {"trials": 6}, {"shared": True, "seeds": 2}, {"shared": False, "trials": 5}],
    "speedup": [False, False, False, True],
    "save_weights": [False, True],
    "budget": [None, {"runs": 150}, {"runs": 400}, {"runs": 1500}],
}


def compute_loss(optimizer, settings):
    gain = {"soap": 0.004, "sam": 0.3}.get(optimizer, 0)
    best_rate = 5 if optimizer == "sgd" else 0.01
    return compute_parabola(settings["lr"], best_rate) + 100 / settings["steps"] - gain


class TimedSimulation(Simulation):
    """A step takes `slowdown` milliseconds, while the calibration reports 1."""

    slowdown = 1

    def train(self, task, trial):
        seconds = self.slowdown * task.workload.settings["steps"] / 1000
        return replace(super().train(task, trial), train_seconds=seconds)


def count_runs(simulation):
    """Return the total number of trained steps, in runs of 1,000 steps."""
    tasks = simulation.list_trainings()
    return sum(len(task.trials) * task.workload.settings["steps"] for task in tasks) / 1000


@pytest.mark.slow
def test_50_varied_jobs_stay_within_their_plans_and_budgets():
    generator, job_count = random.Random(0), 0
    while job_count < 50:
        fields = {name: generator.choice(values) for name, values in FIELD_CHOICES.items()}
        simulation = TimedSimulation(compute_loss, noise=0.01)
        try:
            spec = resolve_document(**fields)
            costs = [estimate_cost(spec, {}).cost, simulation.estimate(spec)]
        except (SpecError, JobError) as error:
            if "least useful budget" not in str(error):
                raise
            continue
        result = simulation.run(spec)
        runs, job_count = count_runs(simulation), job_count + 1
        assert result.provenance.runs == pytest.approx(runs, abs=0.1)
        for cost in (*costs, *(plan.cost for plan in simulation.plans)):
            assert cost.min_runs <= runs <= cost.max_runs, fields
        assert costs[1].min_worker_hours <= runs / 3600 * 1.0001 <= costs[1].max_worker_hours
        assert costs[0].max_runs <= (fields["budget"] or {"runs": 1e9})["runs"]
        assert all(p.max_trials >= result.provenance.trials for p in simulation.plans), fields


@pytest.mark.parametrize("candidate", ["kenian", "sam", "muon", "sgd"])
def test_no_default_job_of_two_arms_can_take_over_500_runs(candidate):
    cost = estimate_cost(resolve_document(candidates=[candidate]), {}).cost
    assert cost.min_runs <= 2 * (24 + 3 * 7)
    assert cost.max_runs <= 500
    assert (cost.min_worker_hours, cost.max_worker_hours) == (None, None)


def test_the_minimum_budget_is_reported_and_gives_a_verdict():
    with pytest.raises(SpecError, match=r"budget\.runs: 20 is too small") as error_info:
        resolve_document(budget={"runs": 20}, candidates=["sam"])
    runs = int(re.search(r"is (\d+) runs", str(error_info.value))[1])
    with pytest.raises(SpecError):
        resolve_document(budget={"runs": runs - 1}, candidates=["sam"])
    simulation = Simulation(compute_loss)
    result = simulation.run(resolve_document(budget={"runs": runs}, candidates=["sam"]))
    assert len(simulation.list_trials()) <= runs == 2 * (8 + 3 * 6) + 2
    assert result.comparisons[0].verdict == "better"
    assert "at most 8 trials" in result.notes[0]


def test_a_budget_in_hours_is_met_or_rejected_before_any_training():
    simulation = TimedSimulation(compute_loss, noise=0.02)
    simulation.run(resolve_document(budget={"worker_hours": 200 / 3600}, candidates=["soap"]))
    assert 80 < count_runs(simulation) <= 200
    rejected = TimedSimulation()
    with pytest.raises(JobError, match=r"budget.worker_hours: .* about 0.0197 worker hours"):
        rejected.run(resolve_document(budget={"worker_hours": 0.01}))
    assert rejected.list_trials() == []


def test_runs_slower_than_their_calibration_end_the_job_with_its_finished_looks():
    simulation = TimedSimulation(compute_loss, noise=0.05)
    simulation.slowdown = 5
    result = simulation.run(
        resolve_document(budget={"worker_hours": 700 / 3600}, candidates=["soap"])
    )
    assert result.comparisons[0].protocol == "shared"
    assert "used up the budget" in result.notes[0]


EXTRA_SETTINGS = {"optimizer": "sam", "search": {"eps": {"low": 1e-9, "high": 1e-3, "log": True}}}


@pytest.mark.slow
@pytest.mark.parametrize("packs", [True, False])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"seeds": 6}, {"seeds": 8}),
        ({"seeds": 3, "tuning": {"shared": False, "trials": 8}}, {"seeds": 5}),
        ({}, {"candidates": ["soap", EXTRA_SETTINGS]}),
        ({"budget": {"runs": 120}}, {"budget": {"runs": 400}}),
    ],
)
def test_an_extended_job_repeats_every_earlier_trial_exactly(before, after, packs):
    keys = []
    for fields in (before, before | after):
        simulation = Simulation(compute_loss, noise=0.02)
        simulation.run(resolve_document(**{"candidates": ["soap"], "packs": packs} | fields))
        keys.append(set(simulation.list_cache_keys()))
    assert keys[0] < keys[1]
