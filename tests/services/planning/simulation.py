"""Drive the planner with simulated losses, and check its decisions against closed forms."""

import math
import random
from dataclasses import dataclass, field, replace
from functools import cache

from kenian_schemas.fingerprints import compute_trial_key
from kenian_schemas.specs import JOB_SPEC
from kenian_schemas.tasks import (
    Calibration,
    CalibrationOutcome,
    Curve,
    Environment,
    Inspection,
    InspectionOutcome,
    Training,
    TrainingOutcome,
    TrialOutcome,
)
from kenian_services.planning.job_state import FinishedTask
from kenian_services.planning.planner import estimate_cost, plan_tasks
from kenian_services.planning.resolution import resolve_spec


@cache
def get_catalog():
    from kenian_workers.catalog import load_catalog

    return load_catalog([])


def resolve_document(catalog=None, **fields):
    document = {"kind": "benchmark"} | fields
    if "workloads" not in document:
        document.setdefault("workload", {"name": "friedman-mlp"})
    return resolve_spec(JOB_SPEC.validate_python(document), catalog or get_catalog())


def join_notes(result, index=0):
    return " ".join(result.comparisons[index].notes)


def compute_parabola(rate, best):
    return 1 + math.log10(max(rate, 1e-12) / best) ** 2


def compute_surface(settings, units=(1, 1, 1, 1)):
    """Return 1 at lr 0.02, decay 0.3 and betas (0.8, 0.99), for settings given in `units`.

    A decay of 0 adds 0.2, AdamW's default betas add 0.04, and a learning rate over 1 diverges.
    """
    rate, decay = units[0] * settings["lr"], units[1] * settings["weight_decay"]
    if rate > 1:
        return None
    loss = 1 + math.log2(rate / 0.02) ** 2 / 40 + 0.2 * min(20, (math.sqrt(decay / 0.3) - 1) ** 2)
    for index, (best, weight) in enumerate([(0.8, 0.04), (0.99, 0.01)]):
        beta = settings[f"beta{index + 1}"]
        beta = (settings["betas"][index] if beta is None else beta) ** units[2 + index]
        loss += weight * (math.hypot(1, math.log2((1 - beta) / (1 - best))) - 1)
    return loss


def build_surface(rate=1, decay=1, beta1=1, beta2=1, gain=0):
    """Return a loss: `compute_surface` for AdamW, and for others rescaled and `gain` lower."""

    def compute_loss(optimizer, settings):
        if optimizer == "adamw":
            return compute_surface(settings)
        loss = compute_surface(settings, (rate, decay, beta1, beta2))
        return loss and loss - gain

    return compute_loss


def build_outcome(losses, seconds=None, test_noise=0):
    """Return a trial with the validation losses `losses`, and the last as its test loss."""
    test_loss = losses[-1] and losses[-1] + test_noise
    evaluations = range(1, len(losses) + 1)
    seconds = seconds or [float(number) for number in evaluations]
    curve = Curve(
        steps=[100 * number for number in evaluations],
        seconds=seconds,
        train_loss=losses,
        validation_loss=losses,
        diagnostics={},
    )
    return TrialOutcome(
        diverged=losses[-1] is None,
        validation_loss=losses[-1],
        test_loss=test_loss,
        validation_value=losses[-1],
        test_value=test_loss,
        test_accuracy=None,
        curve=curve,
        train_seconds=seconds[-1],
        gradient_evaluations=100,
        peak_memory_bytes=None,
        initial_weights_hash="",
        batch_order_hash="",
    )


def build_inspection(optimizers=("adamw",), pack_width=16):
    return InspectionOutcome(
        environment=Environment(device="cpu", platform="test", versions={}),
        data_hash="data",
        workload_code_hash="code",
        optimizer_code_hashes=dict.fromkeys(optimizers, "code"),
        optimizers={name: get_catalog().optimizers[name] for name in optimizers},
        description="A simulated loss.",
        parameter_count=1,
        split_sizes={"train": 1},
        pack_width=pack_width,
        packable=[name for name in optimizers if name != "sgd" and pack_width > 1],
        notes=[],
        splits_by_seed=True,
        metrics={"loss": "lower", "accuracy": "higher"},
    )


@dataclass
class Simulation:
    """`loss(optimizer, settings)` returns a final loss, a curve or None (divergence), or raises.

    Each seed adds a constant to its losses. `noise` is the standard deviation per trial and split.
    """

    loss: object = lambda optimizer, settings: compute_parabola(settings["lr"], 0.01)
    step_seconds: dict = field(default_factory=dict)
    shuffle_seed: int = 0
    noise: float = 0
    cached_optimizers: tuple = ()
    finished: dict = field(default_factory=dict)
    labels: dict = field(default_factory=dict)
    plans: list = field(default_factory=list)

    def run(self, spec):
        shuffler = random.Random(self.shuffle_seed)
        while not (plan := plan_tasks(spec, self.finished)).result:
            self.plans.append(plan)
            requested = list(plan.requests.items())
            count = shuffler.randint(1, len(requested)) if self.shuffle_seed else len(requested)
            for key, request in shuffler.sample(requested, count):
                self.finished[key], self.labels[key] = self.finish(request), request.label
        return plan.result

    def estimate(self, spec):
        finished = {}
        while (plan := estimate_cost(spec, finished)).requests:
            finished |= {key: self.finish(request) for key, request in plan.requests.items()}
        return plan.cost

    def list_trainings(self, stage=None, arm=None):
        return [
            finished.task
            for key, finished in self.finished.items()
            if isinstance(finished.task, Training)
            and stage in (None, self.labels[key].stage)
            and arm in (None, self.labels[key].arm)
        ]

    def list_trials(self, stage=None, arm=None):
        return [trial for task in self.list_trainings(stage, arm) for trial in task.trials]

    def list_cache_keys(self):
        """Return the key under which the store would cache each trial."""
        return [
            compute_trial_key(finished.fingerprint, trial)
            for finished in self.finished.values()
            if isinstance(finished.task, Training)
            for trial in finished.task.trials
        ]

    def finish(self, request):
        task = request.task
        if isinstance(task, Inspection):
            return FinishedTask(task, build_inspection(task.optimizers))
        if isinstance(task, Calibration):
            seconds = [self.step_seconds.get(choice.name, 0.001) for choice in task.optimizers]
            return FinishedTask(
                task, CalibrationOutcome(seconds_per_step=seconds), request.fingerprint
            )
        trials = [self.train(task, trial) for trial in task.trials]
        is_cached = task.optimizer in self.cached_optimizers
        return FinishedTask(task, TrainingOutcome(trials=trials), request.fingerprint, is_cached)

    def train(self, task, trial):
        try:
            losses = self.loss(
                task.optimizer, trial.settings | {"steps": task.workload.settings["steps"]}
            )
        except ArithmeticError as error:
            return replace(build_outcome([None]), error=repr(error))
        losses = losses if isinstance(losses, list) else [losses]

        def draw_noise(*source):
            return self.noise and random.Random(repr([source, losses])).gauss(0, self.noise)

        shift = random.Random(trial.seed).random() / 1000 + draw_noise("run", trial.seed)
        # Each seed trains another model, so its test noise is independent even on the same split.
        test_noise = draw_noise("test run", trial.seed) + 2 * draw_noise(trial.seed, trial.split)
        outcome = build_outcome([loss and loss + shift for loss in losses], None, test_noise)
        if task.metric == "accuracy" and not outcome.diverged:  # highest where the loss is 2
            accuracy = 1 / (1 + abs(outcome.validation_loss - 2))
            return replace(outcome, validation_value=accuracy, test_value=accuracy)
        return outcome
