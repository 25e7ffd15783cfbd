"""Find the columns of a table that hold its seeds, arms, workloads and values."""

import re
from collections.abc import Iterable, Sequence
from functools import cache, cached_property, partial
from typing import NamedTuple

from kenian.stats import wide
from kenian.stats.exports import (
    STEP_HEADERS,
    find_state_column,
    normalize_header,
    unpack_dictionaries,
    unpivot_chart,
)
from kenian.stats.headers import (
    ARM_HEADERS,
    METADATA_HEADERS,
    SEED_HEADER,
    SUMMARY_HEADERS,
    WORKLOAD_HEADERS,
    TableOptions,
    extract_run_seeds,
    is_header_row,
)
from kenian.stats.names import find_shared_metrics, split_words
from kenian.tables import TableError, format_list, normalize_name, quote_text, read_table

MAX_TABLE_BYTES = 8 << 20
MAX_CELLS = 1_000_000
MAX_RUNS = 50_000
_NO_RESULT = re.compile(r"|-|n/?a|null|none|nan|diverged|failed|#\S+|.*\d\s*±.*", re.IGNORECASE)


class Entry(NamedTuple):
    """One run, with the row and column index of its value."""

    workload: str | None
    arm: str
    seed: str
    row: int
    column: int


class Layout:
    """A long table has a row for each run. A wide one has a column for each arm, or for each seed.

    Each property is computed lazily, so a form can offer those that are unambiguous.
    """

    def __init__(self, content: bytes | str, choices: TableOptions) -> None:
        if len(content) > MAX_TABLE_BYTES:
            raise TableError(f"The table is over the limit of {MAX_TABLE_BYTES >> 20} MiB.")
        is_header = partial(is_header_row, choices)
        table = read_table(content, is_header, decimal=choices.decimal, max_cells=MAX_CELLS)
        table = unpivot_chart(unpack_dictionaries(table, MAX_CELLS))
        self.table, self._run_name_index = extract_run_seeds(table, choices)
        self.names, self.choices = self.table.names, choices
        self.keys = list(map(normalize_header, self.names))
        self.state = find_state_column(self.table)
        self.read_texts = cache(lambda index: self.table.get_column(index).read_texts())
        # One numeric cell is enough, so that a typo does not exclude an arm's column.
        self._has_numbers = cache(lambda index: self.table.get_column(index).has_numbers())

    @cached_property
    def seed(self) -> int | None:
        """The index of the seed column; None if there is a column for each seed."""
        if (index := self._find_column("seed_column", ("seed", "seeds"))) is not None:
            return index
        seed_indices = [index for index, header in enumerate(self.keys) if "seed" in header.split()]
        if len(self._seed_columns) > 1 or len(seed_indices) == 1:
            return None if len(self._seed_columns) > 1 else seed_indices[0]
        if self.keys == ["wall time", "step", "value"]:
            raise TableError(
                "This is TensorBoard's download of one run. Use the table of its HParams tab, or "
                "join the runs' files and add a 'run' column with names such as 'adamw-seed0'."
            )
        raise TableError(
            "Runs are paired by seed, so one column must be named 'seed', or be chosen as the seed "
            "column, or run names must be like 'adamw-seed0'. The header has "
            f"{format_list(self.names)}.",
            "seed_column",
        )

    @cached_property
    def workload(self) -> int | None:
        return self._find_column("workload_column", WORKLOAD_HEADERS)

    @cached_property
    def metric_column(self) -> int | None:
        """The column that names the metric of each row's value."""
        tracker_headers = ("tag", "key") if "value" in self.keys else ()
        index = self._find_default_column(("metric", "measure", *tracker_headers))
        if self.choices.metric in self.names:
            return None
        return None if index is None or self._has_numbers(index) else index

    @cached_property
    def arm(self) -> int | None:
        """The index of the arm column; None if there is a column for each arm."""
        varying_indices = [
            i
            for i in self._free_indices
            if len(set(map(normalize_name, set(self.read_texts(i)))) - {""}) > 1
        ]
        default_index = self._find_column("arm_column", ARM_HEADERS, varying_indices)
        if default_index is not None and (
            self.choices.arm_column
            or self._has_repeated_seeds
            or not self._has_numbers(default_index)
        ):
            return default_index
        if self.seed is None:
            indices = [i for i in range(len(self.names)) if i not in self._reserved_indices]
            if not indices:
                raise TableError("The table has a column for each seed, but none for the arms.")
            return next((i for i in indices if self.keys[i] in ARM_HEADERS), indices[0])
        if self._has_repeated_seeds and self._run_name_index in varying_indices:
            return self._run_name_index
        if self._has_repeated_seeds:
            label_indices = [
                i
                for i in varying_indices
                if self.keys[i] not in METADATA_HEADERS and self._has_recurring_values(i)
            ]
            text_indices = [i for i in label_indices if not self._has_numbers(i)]
            if len(text_indices) == 1 and self._distinguishes_runs(text_indices[0]):
                return text_indices[0]
            if text_indices or any(self.keys[i] in ("name", "run name") for i in varying_indices):
                names = [self.names[i] for i in text_indices or varying_indices]
                raise TableError(
                    "Several rows have the same seed, and it is not clear which column names their "
                    f"arms. Choose one of {format_list(names)}.",
                    "arm_column",
                )
        return self._find_default_column(
            ARM_HEADERS, [i for i in self._free_indices if not self._has_numbers(i)]
        )

    @cached_property
    def step(self) -> int | None:
        """The step column, if the table holds training curves and not just final values."""
        if self.state is not None or not self._has_repeated_seeds:
            return None
        return self._find_default_column(STEP_HEADERS, self._numeric_indices)

    @cached_property
    def metrics(self) -> list[str]:
        """The names from which a metric can be chosen."""
        if self.metric_column is not None:
            return _deduplicate_names(self.read_texts(self.metric_column))
        names = [
            self.names[i] for i in self._numeric_indices if self.keys[i] not in METADATA_HEADERS
        ]
        if self.arm is None:
            return list(find_shared_metrics(names))
        tracker_names = [name for name in names if name.startswith(("metrics.", "summary."))]
        return [] if self.seed is None else tracker_names or names

    @cached_property
    def arms(self) -> list[str]:
        """The names from which arms can be chosen."""
        return _deduplicate_names(
            self._arm_columns.values() if self.arm is None else self.read_texts(self.arm)
        )

    @cached_property
    def values(self) -> dict[int, str]:
        """The columns of values, each with its arm, its seed or its metric."""
        if self.seed is None:
            return self._seed_columns
        if self.arm is not None:
            index = self._find_value_column()
            return {index: self.names[index]}
        for index, name in enumerate(self.names):
            if index and not name and any(self.read_texts(index)):
                raise TableError(f"Column {index + 1} has values but no name in the header.")
        arms = self._arm_columns
        if self.choices.arms:
            by_name = {
                normalize_name(n): i for i, arm in arms.items() for n in (self.names[i], arm)
            }
            indices = [by_name[normalize_name(arm)] for arm in self._validate_arms(by_name)]
        else:
            indices = [i for i in arms if self.keys[i] not in METADATA_HEADERS | SUMMARY_HEADERS]
            derived = wide.find_derived_columns([self.table.get_column(i) for i in indices])
            indices = [index for position, index in enumerate(indices) if position not in derived]
            is_label = all(arms[i] == self.names[i] for i in indices)
            label = self.choices.metric if is_label else None
            wide.require_one_metric([arms[i] for i in indices], label)
        first_indices: dict[str, int] = {}
        for index in indices:
            if first_indices.setdefault(normalize_name(arms[index]), index) != index:
                raise self.table.create_duplicate_error(
                    first_indices[normalize_name(arms[index])], index
                )
        return {index: arms[index] for index in indices}

    @cached_property
    def value_names(self) -> list[str]:
        """The texts that name the values' metric, the most reliable first."""
        names = [self.choices.metric or ""] * (self.seed is None or self.arm is None)
        if self.metric_column is not None:
            names = [self._selected_metric]
        elif self.arm is None:
            names += find_shared_metrics([self.names[i] for i in self.values]).keys()
        elif self.seed is not None:
            names += self.values.values()
        elif self.keys[self.arm] not in (*ARM_HEADERS, "name") and not self.choices.arm_column:
            names.append(self.names[self.arm])  # the top-left header cell
        return list(filter(None, names))

    def list_entries(self) -> list[Entry]:
        """List every run, including those with an empty value, arm or seed."""
        rows: Sequence[int] = range(len(self.table.rows))
        if self.metric_column is not None:
            rows = [
                r
                for r in rows
                if normalize_name(self.read_texts(self.metric_column)[r])
                == normalize_name(self._selected_metric)
            ]
        if self.arm is not None and self.choices.arms:
            selected_arms = [
                normalize_name(arm) for arm in self._validate_arms(map(normalize_name, self.arms))
            ]
            arms = list(map(normalize_name, self.read_texts(self.arm)))
            rows = [row for arm in dict.fromkeys(selected_arms) for row in rows if arms[row] == arm]
        if self.step is None:
            check_run_count(len(self.values) * len(rows))

        def get_cell(index: int | None, row: int, default: str) -> str:
            return default if index is None else self.read_texts(index)[row]

        return [
            Entry(
                None if self.workload is None else self.read_texts(self.workload)[row],
                get_cell(self.arm, row, label),
                get_cell(self.seed, row, label),
                row,
                index,
            )
            for row in rows
            for index, label in self.values.items()
        ]

    def list_unused_columns(self) -> list[str]:
        return [self.names[i] for i in self._free_indices if i != self.arm and i not in self.values]

    @cached_property
    def _reserved_indices(self) -> set[int | None]:
        seeds = self._seed_columns if self.seed is None else [self.seed]
        return {*seeds, self.workload, self.state, self.metric_column}

    @cached_property
    def _free_indices(self) -> list[int]:
        return [
            index
            for index, name in enumerate(self.names)
            if name and index not in self._reserved_indices
        ]

    @cached_property
    def _numeric_indices(self) -> list[int]:
        return [
            index for index in self._free_indices if index != self.arm and self._has_numbers(index)
        ]

    @cached_property
    def _arm_columns(self) -> dict[int, str]:
        # Include columns without results, or the next arm would silently become the baseline.
        blank_indices = {
            i for i in self._free_indices if all(map(_NO_RESULT.fullmatch, set(self.read_texts(i))))
        }
        indices = sorted(blank_indices.union(self._numeric_indices))
        arms = wide.select_metric_columns([self.names[i] for i in indices], self.choices.metric)
        return {indices[index]: arm for index, arm in arms.items()}

    @cached_property
    def _seed_columns(self) -> dict[int, str]:
        """The per-seed columns: "seed 0", or "0" beside a column of arms."""
        has_arm_column = any(header in ARM_HEADERS for header in self.keys)
        keys = {
            index: header
            for index, header in enumerate(self.keys)
            if has_arm_column or "seed" in header
        }
        return {
            i: match[1] for i, header in keys.items() if (match := SEED_HEADER.fullmatch(header))
        }

    @cached_property
    def _pairing_keys(self) -> list[tuple[str, ...]]:
        """Each row's seed, workload and metric, which identify it within its arm."""
        indices = [i for i in (self.seed, self.workload, self.metric_column) if i is not None]
        return list(zip(*map(self.read_texts, indices), strict=True))

    @cached_property
    def _has_repeated_seeds(self) -> bool:
        return self.seed is not None and len(set(self._pairing_keys)) < len(self._pairing_keys)

    @cached_property
    def _selected_metric(self) -> str:
        metric_words = split_words(self.choices.metric or "")
        matches = [
            name for name in self.metrics if not metric_words or split_words(name) == metric_words
        ]
        if len(matches) != 1:
            raise TableError(
                f"Name one of these as the metric: {format_list(self.metrics)}.", "metric"
            )
        return matches[0]

    def _has_recurring_values(self, index: int) -> bool:
        """Return whether the column's values recur across seeds, as arms do and run names don't."""
        return (
            len(set(self.read_texts(index))) < len(self._pairing_keys)
            or len(set(self._pairing_keys)) == 1
        )

    def _distinguishes_runs(self, index: int) -> bool:
        return len(set(zip(self.read_texts(index), self._pairing_keys, strict=True))) > len(
            set(self._pairing_keys)
        )

    def _validate_arms(self, known_arms: Iterable[str]) -> Sequence[str]:
        normalized_names = set(known_arms)
        for arm in self.choices.arms or ():
            if normalize_name(arm) not in normalized_names:
                message = (
                    f"There is no arm {quote_text(arm)}; the table has {format_list(self.arms)}."
                )
                raise TableError(message, "arms")
        return self.choices.arms or ()

    def _find_value_column(self) -> int:
        if self.choices.metric and self.metric_column is None:
            return self._find_named_column("metric")
        default_names = ("test loss", "value") if self.metric_column is None else ("value",)
        if (
            default_index := self._find_default_column(default_names, self._free_indices)
        ) is not None:
            return default_index
        names = [
            self.names[i] for i in self._numeric_indices if self.keys[i] not in METADATA_HEADERS
        ]
        names = names if self.metric_column is not None else self.metrics
        if len(names) == 1:
            return self.table.find_column(names[0], "metric")
        if names:
            message = (
                f"Several columns hold numbers. Name one as the metric: {format_list(names, 30)}."
            )
        else:
            message = f"No column holds the runs' values. The header has {format_list(self.names)}."
        raise TableError(message, "metric")

    def _find_column(
        self, setting: str, default_names: Sequence[str], candidates: Sequence[int] | None = None
    ) -> int | None:
        return (
            self._find_named_column(setting)
            if getattr(self.choices, setting)
            else self._find_default_column(default_names, candidates)
        )

    def _find_named_column(self, setting: str) -> int:
        """Find the column that `setting` names, exactly or after `normalize_header`."""
        name = getattr(self.choices, setting)
        if (
            normalize_name(name) not in map(normalize_name, self.names)
            and self.keys.count(normalize_header(name)) == 1
        ):
            return self.keys.index(normalize_header(name))
        return self.table.find_column(name, setting)

    def _find_default_column(
        self, default_names: Sequence[str], candidates: Sequence[int] | None = None
    ) -> int | None:
        indices = range(len(self.names)) if candidates is None else candidates
        for name in default_names:
            if matches := [index for index in indices if self.keys[index] == name]:
                first, *others = sorted(matches, key=lambda index: len(self.names[index]))
                duplicates = [
                    i
                    for i in others
                    if normalize_name(self.names[i]) == normalize_name(self.names[first])
                ]
                if duplicates and self.read_texts(duplicates[0]) != self.read_texts(first):
                    raise self.table.create_duplicate_error(first, duplicates[0])
                return first
        return None


def check_run_count(run_count: int) -> None:
    if run_count > MAX_RUNS:
        raise TableError(f"The table has {run_count:,} runs; the limit is {MAX_RUNS:,}.")


def _deduplicate_names(names: Iterable[str]) -> list[str]:
    spellings: dict[str, str] = {}
    return list(
        dict.fromkeys(spellings.setdefault(normalize_name(name), name) for name in names if name)
    )
