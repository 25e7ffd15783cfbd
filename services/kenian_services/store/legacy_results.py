"""The partial result of a job that failed or was cancelled under schema 0002.

That version computed it on each read, with a protocol that the planner no longer has. Its verdict
runs are stored, so the planner compares them as the runs of arms with fixed settings.
"""

import re
from collections import defaultdict
from collections.abc import Mapping

from kenian_schemas.results import BenchmarkResult
from kenian_schemas.specs import Arm, ArmSettings, BenchmarkSpec
from kenian_schemas.tasks import Inspection, Training, TrainingOutcome, Trial, TrialOutcome
from kenian_services.planning import planner
from kenian_services.planning.job_state import FinishedTask

_VERDICT_KEY = re.compile(r"(.*) \| verdict \| (?:pack|trial) \d+ of \d+")
_LEGACY_NOTE = (
    "An earlier version of Kenian ran this job. The verdict is recomputed from its runs, without "
    "checks of its tuning; its tuning trials are in the job's list of trials."
)
_SHARED_TUNING_NOTE = " The seeds share one tuning, so this is about those settings alone."

# By "workload | arm", then by whether they were packed, then by seed.
type _VerdictRuns = dict[str, dict[bool, dict[int, tuple[Training, Trial, TrialOutcome]]]]


def recompute_partial_result(
    spec: BenchmarkSpec, finished: Mapping[str, FinishedTask]
) -> BenchmarkResult | None:
    """Return the comparisons whose arms have a verdict run on every seed, if there are any."""
    if not (runs := _collect_verdict_runs(finished)):
        return None
    baseline, *candidates = (_fix_settings(spec, arm, runs) for arm in spec.arms)
    fixed_spec = spec.model_copy(
        update={"baseline": baseline, "candidates": candidates, "equal": "steps", "speedup": False}
    )
    replayed = {key: item for key, item in finished.items() if isinstance(item.task, Inspection)}
    for key, request in planner.plan_tasks(fixed_spec, replayed).requests.items():
        if isinstance(task := request.task, Training) and (label := request.label):
            by_seed = _select_path(runs, label.workload, label.arm, task.packed)
            if all(trial.seed in by_seed for trial in task.trials):
                outcomes = [by_seed[trial.seed][2] for trial in task.trials]
                replayed[key] = FinishedTask(task, TrainingOutcome(trials=outcomes))
    result = planner.compute_partial_result(fixed_spec, replayed)
    if not isinstance(result, BenchmarkResult):
        return None
    _restore_tuning(result, spec, runs)
    return result


def _collect_verdict_runs(finished: Mapping[str, FinishedTask]) -> _VerdictRuns:
    runs: _VerdictRuns = defaultdict(lambda: defaultdict(dict))
    for key, item in finished.items():
        match, task = _VERDICT_KEY.fullmatch(key), item.task
        if match and isinstance(task, Training) and isinstance(item.outcome, TrainingOutcome):
            for trial, outcome in zip(task.trials, item.outcome.trials, strict=True):
                runs[match[1]][task.packed][trial.seed] = task, trial, outcome
    return dict(runs)


def _select_path(
    runs: _VerdictRuns, workload: str, arm: str | None, packed: bool
) -> dict[int, tuple[Training, Trial, TrialOutcome]]:
    """Return an arm's runs by seed. Only a baseline can have run both packed and unpacked."""
    by_path = runs.get(f"{workload} | {arm}", {})
    return by_path.get(packed) or by_path.get(not packed) or {}


def _fix_settings(spec: BenchmarkSpec, arm: Arm, runs: _VerdictRuns) -> Arm:
    by_workload = {}
    for workload in spec.suite:
        settings = arm.select_workload(workload.title)
        params, steps = settings.params, settings.steps
        if by_seed := _select_path(runs, workload.title, arm.title, packed=True):
            task, trial, _ = next(iter(by_seed.values()))
            params, steps = trial.settings, int(str(task.workload.settings["steps"]))
        by_workload[workload.title] = ArmSettings(params=params, steps=steps)
    return Arm(optimizer=arm.optimizer, label=arm.label, by_workload=by_workload)


def _restore_tuning(result: BenchmarkResult, spec: BenchmarkSpec, runs: _VerdictRuns) -> None:
    """Restore `spec` and the tuned settings in `result`, which was built with fixed settings."""
    result.spec = spec
    result.notes.append(_LEGACY_NOTE)
    arms = {arm.title: arm for arm in spec.arms}
    for arm in result.all_arms:
        by_seed = _select_path(runs, arm.workload, arm.label, arm.packed)
        searched = arms[arm.label].select_workload(arm.workload).search
        for run in arm.runs:
            run.tuned = {name: by_seed[run.seed][1].settings[name] for name in searched}
        arm.tuned, arm.protocol = arm.runs[0].tuned, None
    for comparison in result.comparisons:
        labels = comparison.baseline, comparison.candidate
        comparison.protocol = comparison.tuning_summary = None
        if any(arms[label].select_workload(comparison.workload).search for label in labels):
            comparison.notes = [note for note in comparison.notes if "tuned" not in note]
        comparison.summary += _SHARED_TUNING_NOTE * bool(spec.tuning.shared)
    if len(spec.suite) * len(spec.candidates) == 1:
        result.summary = result.comparisons[0].summary
