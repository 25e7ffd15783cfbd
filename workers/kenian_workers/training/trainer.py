"""Run a task's trials, isolate those that fail, and train single models for other tasks."""

import math
import traceback
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial

from torch import Tensor, nn

from kenian.objective import isolate_model
from kenian_schemas.catalog import Choice
from kenian_schemas.tasks import Curve, Training, TrainingOutcome, Trial, TrialOutcome
from kenian_workers.context import Context
from kenian_workers.errors import InputError, PluginError
from kenian_workers.loading import LoadedWorkload, load_workload
from kenian_workers.plugins.registry import OPTIMIZERS
from kenian_workers.reproducibility.determinism import (
    find_nondeterministic_kernel,
    retry_without_determinism,
)
from kenian_workers.reproducibility.hashes import hash_weights
from kenian_workers.torch_private import COMPILER_MODULES
from kenian_workers.training.batched.equivalence import choose_width, get_pack_width
from kenian_workers.training.batched.packs import FusedPack, MemberPack
from kenian_workers.training.checkpoint import read_checkpoint, write_checkpoint
from kenian_workers.training.distributed import is_equal_on_all_ranks
from kenian_workers.training.evaluation import evaluate_models
from kenian_workers.training.executors import CAPTURE_BY_DEVICE, Capture
from kenian_workers.training.executors.replay import capture_replay
from kenian_workers.training.faults import describe_error, format_traceback, is_machine_fault
from kenian_workers.training.gradients import GradientPass
from kenian_workers.training.inputs import Batches
from kenian_workers.training.learner import Learner, Position, TrialSetup, run_loop
from kenian_workers.training.optimizer_spec import get_optimizer_spec
from kenian_workers.training.profiling import get_peak_memory
from kenian_workers.training.recording import Evaluator, Record
from kenian_workers.training.step import ModelLearner

MIN_REPLAYED_STEPS = 50  # fewer do not repay the recording and its checks
_UNBATCHED_FALLBACK = "The trial ran as a pack of 1: a batched kernel rounds differently by slot."


def run_training(
    task: Training, context: Context, identify: Callable[[], object]
) -> TrainingOutcome:
    """Train the task's trials. `identify` returns a hash of all that the outcome depends on."""
    workload = replace(load_workload(task.workload, context), group=context.group)
    if task.ranks != workload.world_size:
        raise ValueError(f"The task needs {task.ranks} ranks; its group has {workload.world_size}.")
    if workload.world_size == 1:
        workload = replace(workload, group=None)
    elif not is_equal_on_all_ranks(identify(), workload):
        raise InputError("The workers of a trial differ in their code, data, versions or hardware.")
    for trial in task.trials:  # an unknown or missing setting fails the task, not the trial
        OPTIMIZERS[task.optimizer].bind_arguments(trial.settings, {})
    if task.metric not in workload.directions:
        known_metrics = ", ".join(workload.directions)
        raise InputError(f"The workload has no metric {task.metric!r}; it has {known_metrics}.")
    if task.packed and (workload.group is not None or get_pack_width(workload) == 1):
        raise InputError("This workload's trials cannot train in a pack.")
    return TrainingOutcome(trials=_Trainer(task, context, identify, workload).run_trials())


class LearnerFactory:
    """Builds learners for one optimizer's trials, in packs of up to `max_width` if `packed`."""

    def __init__(
        self, workload: LoadedWorkload, optimizer: str, packed: bool, allow_fused: bool = True
    ) -> None:
        self._workload, self._optimizer, self._packed = workload, optimizer, packed
        self._is_fused = allow_fused and OPTIMIZERS[optimizer].capabilities.batched is not None
        self._choose_width = partial(choose_width, workload, optimizer if self._is_fused else None)
        self.max_width = self._choose_width(get_pack_width(workload)) if packed else 1

    def create_setups(self, trials: Sequence[Trial]) -> list[TrialSetup]:
        splits = {split: self._workload.with_split(split) for split in {x.split for x in trials}}
        choices = (Choice(name=self._optimizer, settings=trial.settings) for trial in trials)
        return [
            TrialSetup(splits[x.split], c, x.seed) for x, c in zip(trials, choices, strict=True)
        ]

    def is_packed(self, setup: TrialSetup) -> bool:
        return self._packed and not setup.penalty.trace_penalty

    def create_learner(self, setups: Sequence[TrialSetup]) -> Learner:
        specs = [get_optimizer_spec(setup) for setup in setups]
        if not self.is_packed(setups[0]):
            (setup,), capture = setups, self._select_capture()
            return ModelLearner(setup, setup.build_model(), specs[0], capture)
        if self._is_fused:
            return FusedPack(setups, self._choose_width)
        return MemberPack(setups, self._choose_width, specs)

    def _select_capture(self) -> Capture | None:
        """A CPU replays only packable models: they are small, and never branch on a value."""
        workload = self._workload
        if workload.device.type in CAPTURE_BY_DEVICE:
            return CAPTURE_BY_DEVICE[workload.device.type]
        is_long = workload.recipe.steps >= MIN_REPLAYED_STEPS and workload.group is None
        return capture_replay if is_long and get_pack_width(workload) > 1 else None


class _Trainer:
    def __init__(
        self,
        task: Training,
        context: Context,
        identify: Callable[[], object],
        workload: LoadedWorkload,
    ) -> None:
        self._task, self._context, self._identify = task, context, identify
        self._resumed = read_checkpoint(context.resume_path, identify)
        self._outcomes = {
            index: TrialOutcome(**fields | {"curve": Curve(**fields["curve"])})
            for index, fields in self._resumed.get("outcomes", {}).items()
        }
        self._step, self._step_count, self._fraction = 0, max(1, workload.recipe.steps), 0.0
        self._group: list[int] = self._resumed.get("indices", [])
        self._report_step(self._resumed["position"]["step"] if self._resumed else 0)
        proxy = weakref.proxy(self)  # a cycle would keep the process group alive
        workload = workload.with_heartbeat(lambda: context.report_progress(proxy._fraction))
        # The curvature monitor reads the state of a member's own optimizer.
        self._factory = LearnerFactory(
            workload, task.optimizer, task.packed, not task.track_curvature
        )
        self._setups = self._factory.create_setups(task.trials)
        is_unbatched = task.packed and self._factory.max_width == 1
        self._fallbacks = [_UNBATCHED_FALLBACK] if is_unbatched else []

    def run_trials(self) -> list[TrialOutcome]:
        while pending := [i for i in range(len(self._setups)) if i not in self._outcomes]:
            packed = [index for index in pending if self._factory.is_packed(self._setups[index])]
            self._group = (
                self._resumed.get("indices") or packed[: self._factory.max_width] or pending[:1]
            )
            self._isolate_failures(self._group)
        return [self._outcomes[index] for index in range(len(self._setups))]

    def _report_step(self, step: int) -> None:
        running_count = len(set(self._group) - self._outcomes.keys())
        completed = len(self._outcomes) + running_count * step / self._step_count
        self._step, self._fraction = step, max(self._fraction, completed / len(self._task.trials))
        self._context.report_progress(self._fraction)

    def _isolate_failures(self, indices: list[int]) -> None:
        """Train. After an error, bisect the pack until each failing trial is alone."""
        setups = [self._setups[index] for index in indices]
        if (error := self._attempt_training(indices, setups)) is None:
            return
        self._resumed = {}
        if half := len(indices) // 2:
            self._isolate_failures(indices[:half])
            self._isolate_failures(indices[half:])
            return
        # A rank retries without the others, which may not have raised.
        local = replace(setups[0], workload=replace(setups[0].workload, group=None))
        second_error = self._attempt_training(indices, [local])
        if second_error is None and self._task.ranks == 1:
            return
        if type(second_error) is not type(error):
            raise error
        self._check_workload(local)
        outcome = Record().build_outcome([local.recipe.steps], self._task.metric, None)
        message, text = describe_error(error), format_traceback(error)
        self._outcomes[indices[0]] = replace(outcome, error=message, traceback=text)

    def _check_workload(self, setup: TrialSetup) -> None:
        """Repeat the failed step and the evaluation without an optimizer. An error is fatal."""
        workload, model = setup.workload, setup.build_model()
        gradient_pass = GradientPass(
            replace(setup, choice=replace(setup.choice, settings={})), model, False, None
        )
        gradient_pass.stage_step(min(self._step, self._step_count - 1))
        gradient_pass.execute_step(is_repeat=False, copy_gradients=False)
        for split in ("validation", "test"):
            names = self._task.metric, "accuracy"
            evaluate = partial(evaluate_models, workload, [model.eval()], split, names)
            workload.get_or_compute(("checked", split, workload.split_seed, names), evaluate)

    def _attempt_training(self, indices: list[int], setups: list[TrialSetup]) -> Exception | None:
        fallbacks = list(self._fallbacks)
        try:
            train = partial(self._train_group, indices, setups, fallbacks)
            if len(indices) > 1:
                train()
            else:
                retry_without_determinism(train, fallbacks.append)
        except Exception as error:
            is_fatal = is_machine_fault(error) and not find_nondeterministic_kernel(error)
            if type(error).__module__.startswith(COMPILER_MODULES):
                raise InputError(
                    f"`compile` failed; set it to false. {describe_error(error)}"
                ) from error
            if is_fatal or isinstance(error, PluginError):
                raise
            traceback.clear_frames(error.__traceback__)  # they reference the models
            return error
        return None

    def _train_group(
        self, indices: list[int], setups: list[TrialSetup], fallbacks: list[str]
    ) -> None:
        task, context = self._task, self._context
        peak_memory = [get_peak_memory(setup) for setup in setups]
        create_learner = partial(self._factory.create_learner, setups)
        learner, resumed, self._resumed = create_learner(), self._resumed, {}
        start = Position(**resumed["position"]) if resumed else None
        if resumed:
            records = [Record(**fields) for fields in resumed["records"]]
            learner.load_state_dict(resumed.pop("learner"))
        else:
            records = [
                Record(
                    hash_weights(model),
                    Batches(setup.workload, setup.seed).hash_order(),
                    fallbacks=[*fallbacks],
                )
                for setup, model in zip(setups, learner.models, strict=True)
            ]
        self._step = start.step if start else 0
        can_save = setups[0].workload.rank == 0 and setups[0].workload.world_size == task.ranks

        def save_checkpoint(position: Position) -> None:
            nonlocal can_save
            progress = {
                "identity": self._identify(),
                "outcomes": {index: asdict(outcome) for index, outcome in self._outcomes.items()},
                "indices": indices,
                "records": [*map(vars, records)],
                "position": asdict(position),
            }
            can_save = write_checkpoint(context, progress, learner, create_learner)

        evaluator = Evaluator(task, context, setups, records)
        pauses = [step for step in evaluator.pauses if not start or step > start.step]
        learner.drop_members([record.has_ended for record in records], 0.0)
        for position in run_loop(
            learner,
            pauses,
            self._report_step,
            start,
            lambda: can_save and context.is_checkpoint_due(),
            save_checkpoint,
        ):
            evaluator.record_pause(learner, position)
            for index, record in zip(indices, records, strict=True):
                if position.step in evaluator.curve_steps and position.step in record.loss_sums:
                    steps = evaluator.curve_steps[: len(record.points)]
                    context.report_curve(index, record.build_curve(steps))
            if all(ended_flags := [record.has_ended for record in records]):
                break
            remaining_ratio = self._step_count / max(1, position.step) - 1
            learner.drop_members(ended_flags, position.seconds * remaining_ratio)
        for index, record, peak in zip(indices, records, peak_memory, strict=True):
            self._outcomes[index] = record.build_outcome(evaluator.curve_steps, task.metric, peak)


def train_model(
    workload: LoadedWorkload,
    optimizer: Choice,
    seed: int,
    report: Callable[[float], None],
    *,
    weights: Mapping[str, Tensor] | None = None,
    visit_steps: Collection[int] = (),
    visit: Callable[[int, nn.Module], None] | None = None,
) -> nn.Module:
    """Train one model from `weights` or from the seed's, and return it in evaluation mode.

    `visit(step, model)` runs in evaluation mode after each step count in `visit_steps`, and its
    random draws do not affect training.
    """
    model, step_count = workload.build_model(seed), workload.recipe.steps
    if weights is not None:  # a tied weight may appear under only one of its names
        tensors = model.state_dict(keep_vars=True)
        by_id = {id(tensors[name]): values for name, values in weights.items() if name in tensors}
        tied = {name: by_id[id(tensor)] for name, tensor in tensors.items() if id(tensor) in by_id}
        try:
            model.load_state_dict(tied | dict(weights))
        except RuntimeError as error:
            raise InputError(f"The weights do not fit the workload's model. {error}") from error

    def visit_model(step: int) -> None:
        if visit is not None and step in visit_steps:
            with isolate_model(model):
                visit(step, model)

    if step_count:  # otherwise no optimizer state is allocated, which a large model may not afford
        setup = TrialSetup(
            replace(workload, group=None).with_heartbeat(lambda: report(0.0)), optimizer, seed
        )
        learner = ModelLearner(setup, model, get_optimizer_spec(setup))
        pauses = sorted({step_count, *(step for step in visit_steps if step < step_count)})
        for position in run_loop(learner, pauses, lambda step: report(step / step_count)):
            if not math.isfinite(position.loss_sums[0]):
                raise InputError(f"Training diverged by step {position.step}. Try a lower `lr`.")
            if position.step < step_count:
                with learner.use_evaluation_mode():
                    visit_model(position.step)
        learner.enter_evaluation_mode()
    model.eval()
    visit_model(step_count)
    return model
