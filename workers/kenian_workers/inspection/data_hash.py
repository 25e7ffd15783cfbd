"""The hash of a workload's data, for the trial cache's key."""

from collections.abc import Iterator

import torch
from torch import Tensor

from kenian.objective import Objective, collect_tensors
from kenian_workers.loading import SPLIT_NAMES, LoadedWorkload
from kenian_workers.plugins.datasets import DatasetRows
from kenian_workers.plugins.workload import Examples, Selection
from kenian_workers.reproducibility.hashes import hash_tensors, hash_text
from kenian_workers.reproducibility.seeding import derive_seed, seed_globally

MAX_LOADED_ROWS = 20_000
MAX_HASHED_VALUES = 1 << 25
CHUNK_ROWS = 64


def hash_stored_data(workload: LoadedWorkload) -> str:
    """Hash a built-in workload, whose batches depend only on its stored data and its code.

    A split that is too large to read supplies its own `data_version`.
    """
    splits = [workload.get_split(name) for name in SPLIT_NAMES]
    versions = [split.data_version for split in splits if hasattr(split, "data_version")]
    tensors = [
        (split.stored, split.rows) if isinstance(split, Selection) else split
        for split in splits
        if not hasattr(split, "data_version")
    ]
    return hash_text(hash_tensors(collect_tensors(tensors)), *versions)


def hash_model_inputs(workload: LoadedWorkload) -> str:
    """Hash a plug-in workload's batches, and its loss on the first one.

    If the data is large, only `CHUNK_ROWS` evenly spaced rows of each split are loaded. A trial's
    input record covers the files that contain the other rows.
    """
    definition, splits = workload.definition, [workload.get_split(name) for name in SPLIT_NAMES]
    has_dataset = any(isinstance(split, DatasetRows) for split in splits)
    is_in_memory = not (definition.prepare or has_dataset)
    seed_globally(derive_seed(0, "evaluation"))
    first_batch = workload.load_batch(splits[0], slice(workload.batch_size))
    row_count = sum(split.size for split in splits)
    batch_value_count = sum(tensor.numel() for tensor in collect_tensors(first_batch))
    is_small = row_count * batch_value_count // workload.batch_size <= MAX_HASHED_VALUES and (
        is_in_memory or row_count <= MAX_LOADED_ROWS
    )

    def select_chunks(split: Examples) -> list[slice | Tensor]:
        if not is_small:
            return [(torch.arange(CHUNK_ROWS) * (split.size - 1) // (CHUNK_ROWS - 1)).unique()]
        size = split.size if is_in_memory else CHUNK_ROWS
        return [slice(start, start + size) for start in range(0, split.size, size)]

    def iterate_tensors() -> Iterator[Tensor]:
        for split in splits:
            for index, rows in enumerate(select_chunks(split)):
                workload.heartbeat()
                seed_globally(derive_seed(0, "evaluation") + index)
                yield from collect_tensors(workload.prepare_batch(split, rows))
        model = workload.build_model(0).eval()
        with torch.no_grad():
            yield Objective(model, definition.loss_fn)(first_batch)

    versions = [f"{split.size} {getattr(split, 'data_version', '')}" for split in splits]
    return hash_text(hash_tensors(iterate_tensors()), *versions)
