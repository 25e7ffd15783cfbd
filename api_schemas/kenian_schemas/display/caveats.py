"""The caveats that accompany a verdict wherever a table or a figure shows it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kenian_schemas.results import Comparison, PairedResult

_PROTOCOL_NOTES = {
    "shared": "One hyperparameter search per optimizer served all seeds. To win, an optimizer "
    "must also overcome the gain that more tuning is estimated to give its rival.",
    "independent": "Every seed had its own hyperparameter search for each optimizer.",
}


class CaveatIndex(NamedTuple):
    """`notes` starts with the notes that apply to every row. The others are numbered, as "[1] ...",
    and `numbers[i]` lists those that apply to row i."""

    notes: list[str]
    numbers: list[list[int]]

    @property
    def references(self) -> list[str]:
        return list(map(format_reference, self.numbers))


def format_reference(numbers: Iterable[int]) -> str:
    """Return a reference to numbered notes, such as "[1,3]", or "" if there are none."""
    text = ",".join(map(str, sorted(numbers)))
    return text and f"[{text}]"


def get_under_tuned(comparison: PairedResult) -> list[str]:
    return comparison.under_tuned if isinstance(comparison, Comparison) else []


def label_comparison(comparison: PairedResult, name: str) -> str:
    """Return `name`, followed by the comparison's under-tuned arms if it has any."""
    labels = get_under_tuned(comparison)
    if labels == [name]:
        return f"{name} (under-tuned)"
    if len(labels) > 1:
        return f"{name} (both under-tuned)"
    return f"{name} ({labels[0]} under-tuned)" if labels else name


def index_caveats(comparisons: Sequence[PairedResult], job_notes: Sequence[str]) -> CaveatIndex:
    """Collect the notes of `comparisons` without repetition, as footnotes for their rows."""
    notes_by_row = [list(dict.fromkeys(_list_notes(comparison))) for comparison in comparisons]
    counts = Counter(note for notes in notes_by_row for note in notes)
    shared_notes = [note for note, count in counts.items() if count == len(comparisons)]
    specific_notes = (note for note, count in counts.items() if count < len(comparisons))
    numbers = {note: number for number, note in enumerate(specific_notes, 1)}
    return CaveatIndex(
        [
            *dict.fromkeys([*job_notes, *shared_notes]),
            *(f"[{number}] {note}" for note, number in numbers.items()),
        ],
        [[numbers[note] for note in notes if note in numbers] for notes in notes_by_row],
    )


def _list_notes(comparison: PairedResult) -> list[str]:
    if isinstance(comparison, Comparison) and comparison.protocol and comparison.tuning_allowance:
        return [*comparison.notes, _PROTOCOL_NOTES[comparison.protocol]]
    return comparison.notes
