"""The table of a comparison's training results and costs."""

from kenian_schemas.averages import compute_mean
from kenian_schemas.display.formatting import (
    DIVERGED,
    format_count,
    format_memory,
    format_number,
    format_numbers,
    format_percentages,
    format_quantities,
)
from kenian_schemas.display.table import Table
from kenian_schemas.results import BenchmarkResult, Comparison


def describe_target(result: BenchmarkResult, comparison: Comparison) -> str:
    """Return the target loss and where it comes from."""
    workloads = (spec for spec in result.spec.suite if spec.title == comparison.workload)
    source = f"the median final one of {comparison.baseline}"
    if any(spec.target_loss is not None for spec in workloads):
        source = "as the spec sets it"
    return f"a validation loss of {format_number(comparison.target_loss)}, {source}"


def build_cost_table(result: BenchmarkResult, comparison: Comparison) -> Table:
    costs = (comparison.baseline_costs, comparison.candidate_costs)
    means = (comparison.baseline_mean, comparison.candidate_mean)
    rows = {f"mean {comparison.metric}": format_numbers(means, 4, DIVERGED)}
    accuracies = (comparison.baseline_accuracy, comparison.candidate_accuracy)
    if any(accuracies) and result.spec.metric != "accuracy":
        rows["mean test accuracy"] = format_percentages(
            (compute_mean(values or [None]) for values in accuracies), 4
        )
    rows["lowest validation loss"] = format_numbers(arm.best_validation_loss for arm in costs)
    rows["final validation loss"] = format_numbers(arm.final_validation_loss for arm in costs)
    rows["training steps"] = [format_count(arm.steps) for arm in costs]
    if comparison.times_compare:
        rows["training time"] = format_quantities((arm.train_seconds for arm in costs), "s")
    rows["compute, in forward and backward passes"] = [
        format_count(arm.gradient_evaluations) for arm in costs
    ]
    rows["peak memory"] = format_memory(arm.peak_memory_bytes for arm in costs)
    caption = "Values for one run: medians over the seeds unless a mean is stated."
    if comparison.target_loss is not None:
        seed_count = len(comparison.seeds)
        rows["seeds that reach the target"] = [f"{x.reached_target} of {seed_count}" for x in costs]
        rows["steps to the target"] = [format_count(arm.steps_to_target) for arm in costs]
        if comparison.times_compare:
            seconds = (arm.seconds_to_target for arm in costs)
            rows["time to the target"] = format_quantities(seconds, "s")
        caption += f" The target is {describe_target(result, comparison)}."
    if comparison.times_compare:
        caption += " Times exclude evaluation."
        if result.arms[comparison.baseline_arm].packed:
            caption += (
                " Several runs trained together as one batched model; each time is the total "
                "divided by their number."
            )
    header = ["", comparison.baseline, comparison.candidate]
    return Table("Costs", header, [[name, *cells] for name, cells in rows.items()], caption)
