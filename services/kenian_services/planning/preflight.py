"""Short trials that detect a broken candidate or training function before tuning starts."""

from dataclasses import replace

from kenian_schemas.sections import MAX_SEED
from kenian_schemas.tasks import Trial
from kenian_services.planning.experiment import ArmState, Experiment
from kenian_services.planning.job_state import JobError
from kenian_services.planning.space import RATE

CHECK_RUNS = 2  # at most, for each candidate of a tuned workload
REPEAT_SEEDS = (MAX_SEED + 1, MAX_SEED + 1, MAX_SEED + 2)
_CHECK_STEPS = 2


def check_candidate(experiment: Experiment, arm: ArmState) -> bool:
    """Return whether the check has finished. Raise `JobError` if `arm` fails even at a low `lr`.

    A run of `_CHECK_STEPS` comes first. If it raises, a full run rules out the step count as cause.
    """
    settings = arm.params | arm.space.get_midpoint()
    if scale := arm.space.numeric.get(RATE):
        settings[RATE] = scale.decode(scale.encode(scale.start[0]) - 4)
    trials = [Trial(seed=MAX_SEED + 1, settings=settings)]
    variants = [replace(arm, packed=False)]
    # A custom training loop may ignore `steps`.
    if not experiment.inspected.own_loop and arm.steps > _CHECK_STEPS:
        variants.insert(0, replace(variants[0], steps=_CHECK_STEPS, length_factor=2 / arm.steps))
    for variant in variants:
        trained = experiment.train(variant, "checking", "check", lambda: trials, "tuning")
        if trained is None:
            return False
        if not (error := trained[0].outcome.error):
            return True
    if arm.space.listed:  # another of the listed values may work
        return True
    raise JobError(
        f"{arm.label} raised an exception in its first trial on {experiment.title}: {error}"
    )


def check_repeatability(experiment: Experiment) -> None:
    """Run a custom training loop twice on one seed and once on another, and compare the losses."""
    arm, title = experiment.arms[0], experiment.title
    settings = arm.params | arm.space.get_midpoint()
    # A custom loop ignores `split`; it only gives the repeated run a different cache key.
    trials = [Trial(seed=seed, settings=settings, split=i) for i, seed in enumerate(REPEAT_SEEDS)]
    trained = experiment.train(arm, "checking", "repeats", lambda: trials, "tuning")
    losses = [(outcome.validation_loss, outcome.test_loss) for _, outcome, _ in trained or ()]
    if not losses or losses[0][1] is None:
        return
    first, repeated, other_seed = losses
    if first != repeated:
        experiment.notes.append(
            f"{title} is not repeatable: two runs with the same seed and settings gave test losses "
            f"of {first[1]} and {repeated[1]}. The verdict is valid, but it takes more seeds, and "
            "identical optimizers will not tie."
        )
    elif first == other_seed:
        raise JobError(
            f"{title} gives the same result on every seed, so its seeds would be copies of one "
            "run. Seed its weights, data order or split with `trial.seed`."
        )
