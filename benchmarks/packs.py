"""AdamW against Kenian on one core: the trainer, and a plain PyTorch loop on the same trials.

Times are CPU times, on one thread. Name workloads as arguments to run only those, or
`plug-in` for PyTorch's AdamW as a plug-in, singly and in a pack.
"""

import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence

import torch

from kenian import Kenian
from kenian.objective import Objective, take_rows
from kenian_schemas.catalog import Choice, Settings
from kenian_schemas.tasks import Inspection, Training, Trial
from kenian_workers import register_optimizer
from kenian_workers.context import Context
from kenian_workers.loading import load_workload
from kenian_workers.plugins.workload import Examples
from kenian_workers.runner import run_task
from timing import print_table

ARMS = ("adamw", "kenian")
GRID: list[Settings] = [
    {"lr": lr, "weight_decay": decay} for lr in (3e-3, 1e-2, 3e-2) for decay in (0.0, 0.01, 0.1)
]
TUNING_SEEDS = (1000, 1001)
EVALUATION_SEEDS = tuple(range(8))

Runner = Callable[[Choice, str, Sequence[Trial], bool], list[float]]


def run_plain_trial(workload: Choice, arm: str, settings: Settings, seed: int, test: bool) -> float:
    """Run one trial in plain PyTorch, and return the validation loss or the test loss.

    It follows the workload's recipe: steps, schedule, clipping, probes and evaluations. AdamW is
    PyTorch's fused one, the data is in memory, and no loss is read during training.
    """
    loaded_workload = load_workload(workload, Context())
    data, recipe = loaded_workload.definition, loaded_workload.recipe
    torch.manual_seed(seed)
    model = data.build_model()
    objective = Objective(model, data.loss_fn)
    if arm == "kenian":
        optimizer = Kenian(model.parameters(), **settings)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), fused=True, **settings)
    warmup, probe = round(recipe.warmup * recipe.steps), loaded_workload.probe_size

    def compute_rate_factor(step: int) -> float:
        if step < warmup:
            return (step + 1) / warmup
        cosine = math.cos(math.pi * (step - warmup) / max(1, recipe.steps - warmup - 1))
        return recipe.final_rate + (1 - recipe.final_rate) * (1 + cosine) / 2

    def iterate_rows() -> Iterator[torch.Tensor]:
        size = loaded_workload.batch_size
        while True:
            order = torch.randperm(data.train.size)
            yield from order[: len(order) // size * size].split(size)

    @torch.no_grad()
    def evaluate_split(split: Examples) -> float:
        model.eval()
        total = 0.0
        for rows in torch.arange(split.size).split(256):
            total += len(rows) * objective(loaded_workload.prepare_batch(split, rows)).item()
        model.train()
        return total / split.size

    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, compute_rate_factor)
    pauses = {
        recipe.steps * (index + 1) // recipe.evaluations for index in range(recipe.evaluations)
    }
    curve = []
    for step, rows in zip(range(1, recipe.steps + 1), iterate_rows(), strict=False):
        batch = loaded_workload.prepare_batch(data.train, rows)
        optimizer.zero_grad()
        objective(batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), recipe.clip)
        if arm == "kenian":
            optimizer.probe(model, data.loss_fn, take_rows(batch, slice(probe)))
        optimizer.step()
        scheduler.step()
        if step in pauses and (test or step == recipe.steps):  # tuning needs no curve
            curve.append(evaluate_split(data.validation))
    return evaluate_split(data.test) if test else curve[-1]


def run_plain(workload: Choice, arm: str, trials: Sequence[Trial], test: bool) -> list[float]:
    return [run_plain_trial(workload, arm, trial.settings, trial.seed, test) for trial in trials]


def run_trainer(workload: Choice, arm: str, trials: Sequence[Trial], test: bool) -> list[float]:
    """Run the same trials through `run_task`, in packs as wide as the workload allows."""
    width = run_task(Inspection(workload=workload, optimizers=[arm]), Context()).pack_width
    losses = []
    for start in range(0, len(trials), width):
        task = Training(
            workload=workload,
            optimizer=arm,
            trials=list(trials[start : start + width]),
            phase="evaluation" if test else "tuning",
            packed=width > 1 and len(trials) > 1,
        )
        outcomes = run_task(task, Context()).trials
        losses += [outcome.test_loss if test else outcome.validation_loss for outcome in outcomes]
    return [math.inf if loss is None else loss for loss in losses]


def run_arm(
    runner: Runner, workload: Choice, arm: str, grid: Sequence[Settings], seeds: Sequence[int]
) -> float:
    """Tune over the grid, unless it has one point, and return the mean test loss on the seeds."""
    best = grid[0]
    if len(grid) > 1:
        trials = [Trial(seed=seed, settings=point) for point in grid for seed in TUNING_SEEDS]
        losses = torch.tensor(runner(workload, arm, trials, False)).view(len(grid), -1)
        best = grid[int(losses.mean(1).nan_to_num(math.inf).argmin())]
    trials = [Trial(seed=seed, settings=best) for seed in seeds]
    return statistics.mean(runner(workload, arm, trials, True))


def compare_runners(
    workload: Choice, grid: Sequence[Settings], seeds: Sequence[int], rounds: int
) -> list[object]:
    """Time both runners alternately, arm by arm, after a short warm-up run of each."""
    runners = (run_plain, run_trainer)
    short = Choice(name=workload.name, settings=workload.settings | {"steps": 12, "evaluations": 1})
    seconds = {(runner, arm): [] for arm in ARMS for runner in runners}
    losses = {}
    for runner, arm in seconds:
        run_arm(runner, short, arm, grid[:1], seeds[:1])
    for _ in range(rounds):
        for (runner, arm), times in seconds.items():
            start = time.process_time()
            losses[runner, arm] = run_arm(runner, workload, arm, grid, seeds)
            times.append(time.process_time() - start)
    baseline, trainer = (
        sum(statistics.median(seconds[runner, arm]) for arm in ARMS) for runner in runners
    )
    trials = len(ARMS) * (len(seeds) + (len(grid) > 1) * len(grid) * len(TUNING_SEEDS))
    steps = load_workload(workload, Context()).recipe.steps
    adamw = " / ".join(f"{losses[runner, 'adamw']:.4f}" for runner in runners)
    timings = [f"{baseline:.1f} s", f"{trainer:.1f} s", f"{baseline / trainer:.2f}×"]
    width = f" {workload.settings['width']} wide" if "width" in workload.settings else ""
    return [f"`{workload.name}`{width}", f"{trials} × {steps}", *timings, adamw]


def compare_plugin() -> list[object]:
    """Return the CPU seconds of a `friedman-mlp` trial, in a pack of 32 and singly."""

    @register_optimizer("torch-adamw")
    def build_adamw(model: torch.nn.Module, lr: float = 1e-2) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), lr)

    def measure_seconds(count: int, phase: str, **settings: int) -> float:
        task = Training(
            workload=Choice(name="friedman-mlp", settings=settings),
            optimizer="torch-adamw",
            trials=[Trial(seed=seed, split=seed, settings={}) for seed in range(count)],
            phase=phase,
            packed=count > 1,
        )
        start = time.process_time()
        run_task(task, Context())
        return (time.process_time() - start) / count

    measure_seconds(1, "evaluation", steps=64)  # warm-up
    measure_seconds(2, "tuning", steps=64)
    before = [measure_seconds(1, "evaluation") for _ in range(3)]
    packed = measure_seconds(32, "tuning")
    singly = statistics.mean(before + [measure_seconds(1, "evaluation") for _ in range(3)])
    return [f"{singly:.2f} s", f"{packed:.2f} s", f"{singly / packed:.2f}×"]


LLAMA = {"depth": 2, "heads": 2, "context": 32, "batch_size": 16, "evaluations": 1}
CASES = {
    "friedman-mlp": ({}, GRID, EVALUATION_SEEDS, 1),
    "digits-mlp": ({}, GRID, EVALUATION_SEEDS, 1),
    "fashion-mlp": ({"steps": 300, "evaluations": 3}, GRID[:1], EVALUATION_SEEDS, 1),
    "fashion-vit": ({"steps": 100, "evaluations": 1}, GRID[:1], EVALUATION_SEEDS[:1], 2),
    "llama-lm/32": (LLAMA | {"width": 32, "steps": 60}, GRID[:1], EVALUATION_SEEDS[:1], 3),
    "llama-lm/128": (LLAMA | {"width": 128, "steps": 20}, GRID[:1], EVALUATION_SEEDS[:1], 3),
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1:] == ["plug-in"]:
        print_table(["singly, with its curve", "tuning in a pack", "speed-up"], [compare_plugin()])
        sys.exit()
    print_table(
        [
            "workload",
            "trials × steps",
            "plain loop",
            "trainer",
            "speed-up",
            "AdamW's test loss, each",
        ],
        (
            compare_runners(
                Choice(name=name.partition("/")[0], settings=CASES[name][0]), *CASES[name][1:]
            )
            for name in sys.argv[1:] or CASES
        ),
    )
