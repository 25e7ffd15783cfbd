"""Format one or several verdicts as a sentence."""

from collections import Counter
from collections.abc import Sequence

from kenian.stats.paired import PairedComparison

_MAX_RELATIVE_DIFFERENCE = 9.99  # a larger percentage, as for a baseline near 0, is uninformative


def describe_verdict(
    result: PairedComparison,
    baseline: str = "the baseline",
    candidate: str = "the candidate",
    metric: str = "value",
    workload: str | None = None,
) -> str:
    """Return the verdict, the size of the difference, and the evidence."""
    workload_phrase = f" on {workload}" if workload else ""
    if result.verdict == "equivalent" and result.ties == result.pairs:
        return f"{candidate} ties {baseline} exactly{workload_phrase}, on all {result.pairs} seeds."
    claim = {
        "better": f"{candidate} is better than {baseline}",
        "worse": f"{candidate} is worse than {baseline}",
        "equivalent": f"{candidate} is equivalent to {baseline}",
        "inconclusive": f"{candidate} against {baseline} is inconclusive",
    }[result.verdict]
    effect_phrase = ""
    if (difference := result.mean_difference) is not None:
        relative = result.relative_difference
        amount = f"{abs(difference):.3g}"
        if relative is not None and abs(relative) < _MAX_RELATIVE_DIFFERENCE:
            amount = f"{100 * abs(relative):.3g}%"
        effect_phrase = f"its {metric} is {amount} {'lower' if difference < 0 else 'higher'}, and "
    p_value = f"{result.adjusted_p_value:.2g}"
    if p_value == "0.05":  # rounding must not hide whether p < 0.05
        p_value = f"{result.adjusted_p_value:.4g}"
    p_label = "p" if result.adjusted_p_value == result.p_value else "adjusted p"
    return (
        f"{claim}{workload_phrase}: {effect_phrase}it wins {result.wins} of {result.pairs} seeds "
        f"({p_label} = {p_value})."
    )


def describe_family(family: Sequence[PairedComparison], baseline: str) -> str:
    counts = Counter(comparison.verdict for comparison in family)
    counts_text = ", ".join(f"{count} {verdict}" for verdict, count in sorted(counts.items()))
    return f"{len(family)} comparisons with {baseline}: {counts_text}."
