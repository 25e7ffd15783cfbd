"""The loss and metrics of models on a split, and the rule for early stopping."""

import math
from collections.abc import Collection, Sequence
from itertools import pairwise
from statistics import fmean

import torch
from torch import Tensor, nn

from kenian.objective import Objective, Ranks, WeightedSum, collect_tensors, copy_batch, run_model
from kenian_schemas.catalog import SplitName
from kenian_workers.errors import PluginError
from kenian_workers.loading import LoadedWorkload
from kenian_workers.reproducibility.determinism import use_tf32
from kenian_workers.reproducibility.seeding import derive_seed, seed_globally
from kenian_workers.training.distributed import split_batch
from kenian_workers.training.inputs import Batches
from kenian_workers.training.learner import TrialSetup

# Outputs of the widest layer in one chunk: enough to amortize a call, and within a CPU's cache.
CPU_CHUNK_ELEMENTS, GPU_CHUNK_ELEMENTS = 1 << 15, 1 << 22
MIN_SUBSET_CHUNKS = 4
STOP_CHECK_COUNT, MIN_STOPPED_STEPS, SCREENING_STEPS, STOP_RATIO = 8, 64, 4, 2.0

type Scores = dict[str, float]


@torch.no_grad()
def evaluate_models(
    workload: LoadedWorkload,
    models: Sequence[nn.Module],
    split_name: SplitName,
    metric_names: Collection[str],
    max_rows: int | None = None,
) -> list[Scores]:
    """Return the loss and metrics of `models`, on about `max_rows` evenly spaced rows or on all.

    Chunks are weighted by their target counts, and are distributed over the ranks.
    """
    split, ranks = workload.get_split(split_name), Ranks(workload.group)
    metrics = {name: metric for name, metric in workload.metrics.items() if name in metric_names}
    loss_fn, count_fn = workload.definition.loss_fn, workload.definition.count_targets
    objectives = [Objective(model, loss_fn, count_fn) for model in models]
    batch_rows = min(workload.batch_size // ranks.size, workload.recipe.micro_batch_size or 1 << 30)
    chunk_rows = max(1, batch_rows, get_chunk_rows(workload, models[0]))
    stride = max(1, split.size // max(max_rows or split.size, MIN_SUBSET_CHUNKS * chunk_rows))
    key = "chunk weights", workload.split_seed, split_name, chunk_rows, stride, workload.step_key
    weights: dict[int, tuple[Tensor, bool]] = workload.get_or_compute(key, dict)
    totals = torch.zeros(len(models) + 1, dtype=torch.float64, device=workload.device)
    values: list[dict[str, list[Tensor]]] = [{name: [] for name in metrics} for _ in models]
    for start in range(0, split.size, chunk_rows * stride)[ranks.rank :: ranks.size]:
        workload.heartbeat()
        seed_globally(derive_seed(0, "evaluation") + start)
        stop = min(start + chunk_rows * stride, split.size)
        rows = slice(start, stop) if stride == 1 else torch.arange(start, stop, stride)
        (inputs, targets), losses = workload.load_batch(split, rows), []
        for objective, model_values in zip(objectives, values, strict=True):
            copy = inputs.clone() if isinstance(inputs, Tensor) else copy_batch(inputs)  # writable
            with workload.autocast(), use_tf32(workload.recipe.precision == "tf32"):
                if start in weights:
                    outputs = run_model(objective.model, copy)
                    losses.append(objective.apply_loss(outputs, targets))
                else:
                    result = objective.evaluate((copy, targets))
                    outputs, weights[start] = result.outputs, (result.count, result.is_sum)
                    losses.append(result.loss)
            for name, metric in metrics.items():
                chunk_values = metric.values(outputs, inputs if targets is None else targets)
                if not isinstance(chunk_values, Tensor) or not chunk_values.ndim:
                    raise PluginError(f"The metric {name!r} must give a value for each example.")
                model_values[name].append(chunk_values.cpu())
        count, is_sum = weights[start]
        totals[:-1] += (torch.stack(losses).double() * (1 if is_sum else count)).where(count > 0, 0)
        totals[-1] += count
    *loss_sums, total_count = ranks.sum_over_ranks(totals).tolist()
    scores = [{"loss": total / total_count if total_count else math.nan} for total in loss_sums]
    values_by_rank = ranks.gather(values) if metrics else []
    for index, model_scores in enumerate(scores):
        for name, metric in metrics.items():
            chunks = [chunk for rank_values in values_by_rank for chunk in rank_values[index][name]]
            model_scores[name] = float(metric.combine(torch.cat(chunks).double()))
    return scores


def get_chunk_rows(workload: LoadedWorkload, model: nn.Module) -> int:
    """Return how many rows fill a chunk in the widest layer of `model`, in evaluation mode."""

    @torch.no_grad()
    def measure_widest_layer() -> int:
        train, sizes = workload.get_split("train"), [2]
        seed_globally(derive_seed(0, "evaluation"))
        inputs, _ = workload.load_batch(train, slice(0, 2))

        def record_size(module: nn.Module, arguments: object, output: object) -> None:
            sizes.append(output.numel() if isinstance(output, Tensor) else 0)

        with nn.modules.module.register_module_forward_hook(record_size), workload.autocast():
            run_model(model, copy_batch(inputs))
        return max(*sizes, *(x.numel() for x in collect_tensors(inputs))) // min(2, train.size)

    element_count = CPU_CHUNK_ELEMENTS if workload.device.type == "cpu" else GPU_CHUNK_ELEMENTS
    return element_count // workload.get_or_compute("widest layer", measure_widest_layer)


def get_stop_check_steps(step_count: int) -> list[int]:
    indices = range(1, STOP_CHECK_COUNT) if step_count >= MIN_STOPPED_STEPS else ()
    return [step_count * index // STOP_CHECK_COUNT for index in indices]


def should_stop_early(setup: TrialSetup, loss_sums: dict[int, float]) -> bool:
    """Return whether the loss exceeds `STOP_RATIO` times the untrained loss on its batches.

    That must hold in both of the last two check intervals. `loss_sums` maps each pause to the sum
    since the previous one. Other trials are not compared, so a slow start never stops a trial.
    """
    checks = [step for step in get_stop_check_steps(setup.recipe.steps) if step in loss_sums]
    means = {
        (start, stop): sum(x for s, x in loss_sums.items() if start < s <= stop) / (stop - start)
        for start, stop in pairwise([0, *checks][-3:])
    }
    return (
        len(means) == 2
        and min(means.values()) > STOP_RATIO * _get_untrained_loss(setup, 0, SCREENING_STEPS) > 0
        and all(x > STOP_RATIO * _get_untrained_loss(setup, *span) > 0 for span, x in means.items())
    )


def _get_untrained_loss(setup: TrialSetup, start: int, stop: int) -> float:
    """Return the mean loss at the initial weights, on the batches of `range(start, stop)`."""
    workload, losses = setup.workload, list[float]()

    @torch.no_grad()
    def compute_mean_loss() -> float:
        objective = Objective(setup.build_model(), workload.definition.loss_fn)
        batches, local = Batches(workload, setup.seed), workload.without_group()
        max_rows = workload.recipe.micro_batch_size or local.batch_size
        for step in range(start, stop):
            micro_batches = split_batch(batches.load_batch(step), local, max_rows)
            seed_globally(derive_seed(setup.seed, "dropout") + step)
            with workload.autocast():
                total = WeightedSum([torch.zeros((), device=workload.device)])
                for result in map(objective.evaluate, micro_batches):
                    total.add([result.loss], result.count, result.is_sum)
            losses.append(float(total.finish()[0][0]))
            workload.heartbeat()
        return fmean(losses)

    key = "untrained loss", setup.seed, start, stop, workload.split_seed, workload.step_key
    return workload.get_or_compute((key, workload.world_size), compute_mean_loss)
