"""Read each arm's value on each seed from a table's entries. An ambiguous cell is an error."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kenian.stats.exports import FINISHED
from kenian.stats.layout import Entry, Layout, check_run_count
from kenian.tables import Column, TableError, format_list, normalize_name, quote_text

MISSING_RUN_HINT = "Add the run, write nan if it diverged, or remove the seed from every arm."
_MAX_MAGNITUDE = 1e150  # squares and sums of such values stay finite
_DIVERGED = re.compile(r"'?[-+]?(nan|inf|infinity|∞)|diverged", re.IGNORECASE)
_INTEGER = re.compile(r"'?([-+]?\d{1,40})(?:[.,]0+)?")
_INVALID_SEED = re.compile(
    r"[-+.,\de]*\d|.*\b(mean|average|avg|median|total|sum|std|sd|all|overall)\b.*"
)

type Unfinished = Literal["diverged", "skip", "keep"]
# By workload, arm and seed. Seeds are all integers or all names. NaN is a diverged run.
type Runs = dict[str | None, dict[str, dict[Any, float]]]


@dataclass
class _ValueColumn(Column):
    """The cells of all arms, which must agree in unit and decimal mark."""

    names: Sequence[str] = field(default_factory=list)

    def raise_cell_error(
        self, is_invalid: NDArray[np.bool_], problem: str, setting: str | None = None
    ) -> NoReturn:
        self.name = self.names[int(is_invalid.argmax())]
        if setting == "decimal":
            super().raise_cell_error(is_invalid, f"{problem}. Say which it has", "decimal_comma")
        super().raise_cell_error(is_invalid, f"{problem}. Write nan for a run that diverged")


def read_runs(layout: Layout, unfinished: Unfinished | None, notes: list[str]) -> Runs:
    entries = layout.list_entries()
    states = None if layout.state is None else dict(enumerate(layout.read_texts(layout.state)))
    if layout.step is not None:
        entries, states = _select_last_steps(layout, layout.step, entries, notes)
    entries, diverged_entries = _filter_unfinished(layout, entries, states, unfinished, notes)
    rows = layout.table.rows
    for entry in entries:
        if "" in (entry.workload, entry.arm, entry.seed):
            missing_field = "seed" if not entry.seed else "arm" if not entry.arm else "workload"
            raise TableError(
                f"Row {rows[entry.row]} has no {missing_field}. Delete it if it is not a run."
            )
    texts = [
        "nan" if e in diverged_entries else layout.read_texts(e.column)[e.row] for e in entries
    ]
    seeds, values = _read_seeds(layout, entries), _read_values(layout, entries, texts)
    workloads = _choose_spellings(entry.workload for entry in entries if entry.workload)
    arms = _choose_spellings(entry.arm for entry in entries)
    runs: Runs = {}
    first_entries: dict[object, Entry] = {}
    empty_entries = []
    for entry, seed, text, value in zip(entries, seeds, texts, values, strict=True):
        workload, arm = entry.workload and workloads[entry.workload], arms[entry.arm]
        by_seed = runs.setdefault(workload, {}).setdefault(arm, {})
        if not text:  # logs often give each arm's value a row of its own
            empty_entries.append((entry, seed, by_seed))
        elif (other := first_entries.setdefault((workload, arm, seed), entry)) is not entry:
            raise _create_duplicate_error(layout, seed, other, entry)
        else:
            by_seed[seed] = value
    for entry, seed, by_seed in empty_entries:
        if seed not in by_seed:
            raise TableError(
                f"{quote_text(entry.arm)} has no value for seed {format_list([seed])} (row "
                f"{rows[entry.row]}, column {quote_text(layout.names[entry.column])}). "
                f"{MISSING_RUN_HINT}"
            )
    return runs


def format_workload(workload: str | None) -> str:
    return f" on {quote_text(workload)}" if workload else ""


def _select_last_steps(
    layout: Layout, step_index: int, entries: list[Entry], notes: list[str]
) -> tuple[list[Entry], dict[int, str]]:
    """Return each curve's last entry and its row's state, which is unfinished if it ends early."""
    steps = np.nan_to_num(layout.table.get_column(step_index).read_numbers(), nan=-1).tolist()
    curves: dict[tuple[str, ...], dict[float, Entry]] = {}
    for entry in entries:
        curve = curves.setdefault(
            (normalize_name(entry.workload or ""), normalize_name(entry.arm), entry.seed), {}
        )
        if not layout.read_texts(entry.column)[entry.row]:
            curve.setdefault(-np.inf, entry)  # selected only if the run has no value at all
        elif (duplicate := curve.setdefault(steps[entry.row], entry)) is not entry:
            raise _create_duplicate_error(layout, entry.seed, duplicate, entry)
    check_run_count(len(curves))
    last_entries = [curve[max(curve)] for curve in curves.values()]
    final_steps: dict[str | None, float] = {}
    for entry in last_entries:
        final_steps[entry.workload] = max(steps[entry.row], final_steps.get(entry.workload, -1))
    states = {}
    for entry in last_entries:
        step, final_step = steps[entry.row], final_steps[entry.workload]
        ended_early = step < final_step and layout.read_texts(entry.column)[entry.row]
        states[entry.row] = f"ended at {step:g} of {final_step:g}" if ended_early else ""
    notes.append(
        f"Each run counts with its value at its last {quote_text(layout.names[step_index])}."
    )
    return last_entries, states


def _filter_unfinished(
    layout: Layout,
    entries: list[Entry],
    states: dict[int, str] | None,
    unfinished: Unfinished | None,
    notes: list[str],
) -> tuple[list[Entry], set[Entry]]:
    """Return the retained entries, and the subset that is treated as diverged.

    An unfinished run's last logged value is not a final result. `states` is indexed by row.
    """
    if states is None or unfinished == "keep":
        return entries, set()
    rows = layout.table.rows

    def get_pair_key(entry: Entry) -> tuple[str, str]:
        match = _INTEGER.fullmatch(entry.seed)
        return normalize_name(entry.workload or ""), match[1] if match else entry.seed

    unfinished_entries = [
        entry for entry in entries if normalize_name(states[entry.row]) not in FINISHED
    ]
    finished_runs = {
        (get_pair_key(e), normalize_name(e.arm)) for e in set(entries) - set(unfinished_entries)
    }
    missing_runs = {
        (get_pair_key(e), normalize_name(e.arm)): e for e in unfinished_entries if e.arm and e.seed
    }
    missing_runs = {run: entry for run, entry in missing_runs.items() if run not in finished_runs}
    if redundant_entries := set(unfinished_entries) - set(missing_runs.values()):
        formatted = format_list(sorted({int(rows[entry.row]) for entry in redundant_entries}))
        notes.append(
            f"Unfinished runs that ran again or never began were left out: row {formatted}."
        )
    ambiguous_entries = [
        entry for entry in missing_runs.values() if normalize_name(states[entry.row]) != "diverged"
    ]
    if ambiguous_entries and unfinished is None:
        first = ambiguous_entries[0]
        raise TableError(
            f"Row {rows[first.row]}, {quote_text(first.arm)} on seed {first.seed[:40]}, has the "
            f"state {quote_text(states[first.row])}, so its value is no result. Run it again, or "
            "say whether unfinished runs count as diverged, or their seeds are skipped.",
            "unfinished",
        )
    skipped_pairs = {get_pair_key(entry) for entry in ambiguous_entries if unfinished == "skip"}
    if skipped_pairs:
        formatted = format_list(sorted({seed for _, seed in skipped_pairs}))
        notes.append(f"Seeds with an unfinished run were left out of every arm: {formatted}.")
    return [
        e for e in entries if e not in redundant_entries and get_pair_key(e) not in skipped_pairs
    ], set(missing_runs.values())


def _read_values(layout: Layout, entries: list[Entry], texts: list[str]) -> list[float]:
    numbers = ["" if _DIVERGED.fullmatch(text) else text for text in texts]
    column = _ValueColumn(
        "",
        pa.chunked_array([[text or None for text in numbers]], pa.string()),
        layout.table.rows[[entry.row for entry in entries]],
        layout.table.mark,
        [],
        names=[layout.names[entry.column] for entry in entries],
    )
    values = column.read_numbers()
    if (is_missing := np.isnan(values) & np.array(list(map(bool, numbers)), bool)).any():
        column.raise_cell_error(is_missing, "is not a number")
    if (is_too_large := np.abs(values) > _MAX_MAGNITUDE).any():
        column.raise_cell_error(is_too_large, f"is beyond {_MAX_MAGNITUDE:g}")
    return [*values.tolist()]


def _read_seeds(layout: Layout, entries: list[Entry]) -> list[int] | list[str]:
    """Return integers, or else names. A row of means or of units is an error."""
    matches = [_INTEGER.fullmatch(entry.seed) for entry in entries]
    is_numbered = any(matches)
    for entry, match in zip(entries, matches, strict=True):
        if not match and (is_numbered or _INVALID_SEED.fullmatch(normalize_name(entry.seed))):
            raise TableError(
                f"Row {layout.table.rows[entry.row]}: {quote_text(entry.seed)} is not a seed. "
                "Delete the row if it is not a run."
            )
    return (
        [int(match[1]) for match in matches if match] if is_numbered else [e.seed for e in entries]
    )


def _choose_spellings(names: Iterable[str]) -> dict[str, str]:
    """Map each name to its most common spelling, up to case and whitespace."""
    spellings: dict[str, str] = {}
    return {
        name: spellings.setdefault(normalize_name(name), name)
        for name, _ in Counter(names).most_common()
    }


def _create_duplicate_error(
    layout: Layout, seed: object, first: Entry, second: Entry
) -> TableError:
    differing = [
        name
        for index, name in enumerate(layout.names)
        if name
        and index not in layout.values
        and layout.read_texts(index)[first.row] != layout.read_texts(index)[second.row]
    ]
    hint = f", which differ in {format_list(differing)}" if differing else ""
    rows = layout.table.rows
    location = f"rows {rows[first.row]} and {rows[second.row]}{hint}"
    if layout.arm is None:
        return TableError(
            f"Seed {format_list([seed])} is in {location}. If each row is one run, choose the "
            "column that names its arm; else keep one row for each seed.",
            "arm_column" if differing else None,
        )
    return TableError(
        f"Seed {format_list([seed])} is repeated for {quote_text(first.arm)}"
        f"{format_workload(first.workload)}, in {location}. Keep one run for each arm and seed."
    )
