"""Time the steps of several optimizers, interleaved, for equal-cost comparisons and cost plans."""

import math
import statistics
import time
from dataclasses import replace
from itertools import count, pairwise
from typing import Any

from kenian.objective import take_rows
from kenian.optim.gate_samples import read_samples
from kenian.optim.gates import OverfittingGate
from kenian_schemas.catalog import Choice
from kenian_schemas.tasks import Calibration, CalibrationOutcome, Trial
from kenian_workers.context import Context
from kenian_workers.errors import InputError
from kenian_workers.loading import LoadedWorkload, load_workload
from kenian_workers.plugins.registry import OPTIMIZERS
from kenian_workers.training.distributed import is_equal_on_all_ranks
from kenian_workers.training.executors import CHECKED_CALLS
from kenian_workers.training.inputs import Batches
from kenian_workers.training.learner import Learner, run_loop
from kenian_workers.training.optimizer_spec import get_period
from kenian_workers.training.trainer import LearnerFactory

MIN_SECONDS, MIN_ROUNDS = 1.0, 3
MIN_ROUND_STEPS, MIN_UNDECLARED_ROUND_STEPS = 10, 100
WARMUP_STEPS = 1_000_000  # keeps the rate so low that nothing diverges; a step costs the same


def run_calibration(task: Calibration, context: Context) -> CalibrationOutcome:
    """Return each optimizer's seconds per step and trial, over rounds of whole periods."""
    workload = load_workload(task.workload, context).with_heartbeat(
        lambda: context.report_progress(0.0)
    )
    step_count = max(1, workload.recipe.steps)
    recipe = replace(workload.recipe, steps=WARMUP_STEPS, warmup=1.0)
    workload = replace(workload, recipe=recipe, group=context.group)
    loops, shares = [], []
    for arm, choice in enumerate(task.optimizers):
        registered, factory = (
            OPTIMIZERS[choice.name],
            LearnerFactory(workload, choice.name, task.packed),
        )
        settings = choice.settings | dict.fromkeys({"warmup"} & registered.trainer_keywords.keys())
        seeds = range(min(task.width, factory.max_width))
        setups = factory.create_setups([Trial(seed=seed, settings=settings) for seed in seeds])
        setups = setups if factory.is_packed(setups[0]) else setups[:1]
        period, is_declared = get_period(choice, step_count), bool(registered.capabilities.period)
        min_steps = MIN_ROUND_STEPS if is_declared else MIN_UNDECLARED_ROUND_STEPS
        round_steps = period * max(1, min(math.ceil(min_steps / period), step_count // period))
        round_steps = min(round_steps, MIN_ROUND_STEPS) if task.quick else round_steps
        learner: Learner | None = factory.create_learner(setups)
        # Kenian's `auto` gate opens during a run, and steps then cost more: time both states.
        open_share = _estimate_open_share(workload, learner, choice, step_count)
        for is_open, share in ((False, 1 - open_share), (True, open_share)):
            if share:
                learner = learner or factory.create_learner(setups)
                for gate in _list_sample_gates(learner):
                    gate.forced_state = is_open
                pauses = count(CHECKED_CALLS + 1, round_steps)
                loops.append(run_loop(learner, pauses, lambda step: workload.heartbeat()))
                shares.append((arm, share / len(setups), is_declared))
                learner = None
    rounds = [[next(loop) for loop in loops]]
    deadline = time.perf_counter() + (0 if task.quick else MIN_SECONDS)

    def has_time() -> bool:  # all ranks must stop together
        is_early = time.perf_counter() < deadline
        return is_equal_on_all_ranks(is_early, workload) and is_early

    while True:
        for (arm, _, _), position in zip(shares, rounds[-1], strict=True):
            if not all(map(math.isfinite, position.loss_sums)):
                name = task.optimizers[arm].name
                raise InputError(f"{name!r} cannot be timed, because it diverges at once.")
        if len(rounds) > (1 if task.quick else MIN_ROUNDS) and not has_time():
            break
        rounds.append([next(loop) for loop in loops])
    seconds = [0.0] * len(task.optimizers)
    for (arm, share, is_declared), positions in zip(shares, zip(*rounds, strict=True), strict=True):
        times = [(b.seconds - a.seconds) / (b.step - a.step) for a, b in pairwise(positions)]
        # With a guessed period the rounds may differ in their work, which a median would drop.
        seconds[arm] += share * (statistics.median if is_declared else statistics.fmean)(times)
    return CalibrationOutcome(seconds_per_step=seconds)


def _estimate_open_share(
    workload: LoadedWorkload, learner: Any, choice: Choice, step_count: int
) -> float:
    """Return the share of probes with the `auto` gate open, if the loss were to fall at once."""
    if not _list_sample_gates(learner):
        return 0.0
    gate, batches, states = OverfittingGate(), Batches(workload, 0), []
    parameter_count = sum(p.numel() for p in learner.models[0].parameters() if p.requires_grad)
    for step in range(0, step_count, period := get_period(choice, step_count)):
        batch = take_rows(batches.load_batch(step), slice(workload.probe_size))
        gate.observe_samples(
            read_samples(batch, batches.get_sample_ids(step))[0], parameter_count, period
        )
        gate.observe_loss(0.0, 1.0)
        states.append(gate.is_open)
        workload.heartbeat()
    return statistics.fmean(states)


def _list_sample_gates(learner: Learner) -> list[Any]:
    components = [component for x in learner.optimizers for component in getattr(x, "parts", [x])]
    return [
        gate
        for component in components
        for gate in getattr(component, "gates", [])
        if gate.reads_samples
    ]
