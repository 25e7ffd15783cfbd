"""Uploaded arrays, in NPZ or safetensors. Nothing is ever unpickled."""

import re
import zipfile
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from kenian_workers.data.pool import ExamplePool
from kenian_workers.data.splits import (
    Indices,
    Rows,
    check_example_count,
    group_duplicates,
    split_rows,
)
from kenian_workers.data.targets import (
    Targets,
    Task,
    infer_numeric_targets,
    make_class_targets,
    make_regression_targets,
)
from kenian_workers.data.text import check_file_size
from kenian_workers.errors import InputError
from kenian_workers.plugins.workload import Split

MAX_ARRAY_BYTES = 1 << 31
MAX_ARRAYS = 100
MAX_CHANNELS = 4

Array = NDArray[Any]
Channels = Literal["auto", "first", "last"]

_STEMS = {
    "inputs": ("x", "inputs", "input", "features", "images", "data"),
    "targets": ("y", "targets", "target", "labels", "label"),
}
_SPLIT_INDICES = {"train": 0, "training": 0, "val": 1, "valid": 1, "validation": 1, "test": 2}


def read_arrays(
    path: Path,
    notes: list[str],
    *,
    inputs: str | None = None,
    targets: str | None = None,
    task: Task = "auto",
) -> ExamplePool:
    """Read the examples of an NPZ or safetensors file, keeping the inputs' dtype and shape.

    Names such as `x_train` and `test_labels` define the file's own splits, which are kept.

    Raises:
        InputError: If the file is unreadable, or an array is ambiguous, mismatched or not finite.
    """
    arrays = _load_arrays(path)
    x_names = _find_array_names(arrays, "inputs", inputs)
    y_names = _find_array_names(arrays, "targets", targets)
    if x_names.keys() != y_names.keys() or x_names == y_names:
        raise InputError(
            f"The inputs {list(x_names.values())} and the targets {list(y_names.values())} do not "
            "pair up: each split needs one array of each."
        )
    for split, x_name in x_names.items():
        x, y = arrays[x_name], arrays[y_names[split]]
        if x.shape[:1] != y.shape[:1]:
            raise InputError(
                f"{x_name!r} has the shape {x.shape} and {y_names[split]!r} has {y.shape}. Both "
                "need one example for each index along their first dimension."
            )
    x = _concatenate_splits(arrays, x_names, "biuf")
    y = _concatenate_splits(arrays, y_names, "biufU")
    check_example_count(len(x))
    parsed_targets = _read_targets(y, task, repr(y_names[0]), notes)
    groups = group_duplicates([x], len(x), notes)
    if len(x_names) == 1:
        get_split_rows: Callable[[int], Rows] = partial(split_rows, groups, parsed_targets.strata)
    else:
        split_indices = np.repeat(list(x_names), [len(arrays[name]) for name in x_names.values()])
        get_split_rows = _make_predefined_splitter(split_indices, groups, parsed_targets, notes)
    notes.append(get_split_rows(0).describe_sizes())
    if x.dtype.kind == "u" and x.itemsize > 1:  # torch cannot index these
        x = x.astype(np.float32 if x.itemsize == 2 else np.float64)
    stored = torch.from_numpy(x if x.ndim > 1 else x[:, None])
    return ExamplePool(
        Split(stored, parsed_targets.to_tensor()),
        get_split_rows,
        parsed_targets.classes,
        splits_by_seed=len(x_names) < 3,
    )


def convert_to_images(pool: ExamplePool, channels: Channels) -> ExamplePool:
    """Return `pool` with inputs of shape (examples, channels, rows, columns)."""
    shape = tuple(pool.stored.inputs.shape[1:])
    if len(shape) not in (2, 3):
        raise InputError(
            f"Each input has the shape {shape}. An image needs rows and columns, and may have "
            "channels; use array-mlp for vectors."
        )
    if len(shape) == 2:
        return pool.with_inputs(pool.stored.inputs.unsqueeze(1))
    if channels == "auto":
        if (shape[0] <= MAX_CHANNELS) == (shape[2] <= MAX_CHANNELS):
            raise InputError(
                f'Each input has the shape {shape}. Set `channels` to "first" or "last".'
            )
        channels = "first" if shape[0] <= MAX_CHANNELS else "last"
    if channels == "first":
        return pool
    return pool.with_inputs(pool.stored.inputs.movedim(3, 1).contiguous())


def _load_arrays(path: Path) -> dict[str, Array]:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    check_file_size(path, MAX_ARRAY_BYTES)
    with path.open("rb") as file:
        is_zip = file.read(4) == b"PK\x03\x04"
    try:
        if is_zip:
            return _load_npz(path)
        return {
            name: (x.float() if x.is_floating_point() and x.itemsize < 4 else x).numpy()
            for name, x in load_file(path).items()
        }
    except (
        SafetensorError,
        ValueError,
        EOFError,
        MemoryError,
        RuntimeError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise InputError(
            f"The file is no readable NPZ or safetensors file ({error}). Save arrays of numbers "
            "with numpy.savez(file, x=..., y=...); pickles, as from torch.save, are never read."
        ) from error


def _load_npz(path: Path) -> dict[str, Array]:
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        byte_count = sum(member.file_size for member in members)
        if len(members) > MAX_ARRAYS or byte_count > MAX_ARRAY_BYTES:
            raise InputError(
                f"The file unpacks to more than the limits: {MAX_ARRAYS} arrays and "
                f"{MAX_ARRAY_BYTES:,} bytes."
            )
        # For other compression methods, zipfile's output is not bounded by the declared size.
        methods = {member.compress_type for member in members}
        if methods - {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}:
            raise ValueError("its compression method is neither ZIP_STORED nor ZIP_DEFLATED")
        return {
            member.filename.removesuffix(".npy"): np.lib.format.read_array(
                archive.open(member), allow_pickle=False
            )
            for member in members
        }


def _find_array_names(arrays: dict[str, Array], role: str, requested: str | None) -> dict[int, str]:
    """Return the names of the arrays for `role`, keyed by split index."""
    by_stem: dict[str, dict[int, str]] = {}
    for name in arrays:
        words = re.split(r"[\W_]+", name.casefold())
        split = next((_SPLIT_INDICES[word] for word in words if word in _SPLIT_INDICES), 0)
        stem = "_".join(word for word in words if word not in _SPLIT_INDICES)
        other = by_stem.setdefault(stem, {}).setdefault(split, name)
        if other != name and not requested:
            raise InputError(
                f"The arrays {other!r} and {name!r} match the same role and split. Set `{role}`."
            )
    if requested in arrays:
        return {0: requested}
    stems = ["_".join(re.split(r"[\W_]+", requested.casefold()))] if requested else _STEMS[role]
    matches = [by_stem[stem] for stem in stems if stem in by_stem]
    if len(matches) != 1 or 0 not in matches[0]:
        listing = ", ".join(f"{name!r} {x.shape}" for name, x in list(arrays.items())[:20])
        raise InputError(
            f"Set `{role}` to the name of the array of {role}. The file has {listing}."
        )
    return dict(sorted(matches[0].items()))


def _concatenate_splits(arrays: dict[str, Array], names: dict[int, str], dtype_kinds: str) -> Array:
    split_arrays = [arrays[name] for name in names.values()]
    for name, array in zip(names.values(), split_arrays, strict=True):
        if array.dtype.kind not in dtype_kinds or (array.itemsize > 8 and array.dtype.kind != "U"):
            raise InputError(f"The array {name!r} has dtype {array.dtype}, and needs real numbers.")
        if not array.ndim or not array.nbytes or array.shape[1:] != split_arrays[0].shape[1:]:
            raise InputError(
                f"The array {name!r} has the shape {array.shape}. It needs at least one example, "
                "of one shape in all splits."
            )
        if array.dtype.kind == "f" and not np.isfinite([array.min(), array.max()]).all():
            index = np.unravel_index(np.isfinite(array).argmin(), array.shape)
            raise InputError(f"{name}[{', '.join(map(str, index))}] is {array[index]}. Replace it.")
    combined = split_arrays[0] if len(split_arrays) == 1 else np.concatenate(split_arrays)
    return combined.astype(combined.dtype.newbyteorder("="), order="C", copy=False)


def _read_targets(y: Array, task: Task, name: str, notes: list[str]) -> Targets:
    y = y.reshape(len(y), -1)
    if y.dtype.kind == "U":
        if task == "regression" or y.shape[1] > 1:
            raise InputError(f"The target {name} is text, so it needs one class per example.")
        names, codes = np.unique(y[:, 0], return_inverse=True)
        return make_class_targets(codes, names.tolist(), name, notes)
    y = y.astype(np.float64)
    if y.shape[1] == 1:
        return infer_numeric_targets(y[:, 0], task, name, notes)
    if task != "regression" and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all():
        return make_class_targets(y.argmax(1), list(map(str, range(y.shape[1]))), name, notes)
    if task == "classification":
        raise InputError(
            f"The target {name} has {y.shape[1]} values per example, and is not one-hot."
        )
    return make_regression_targets(y, name, notes)


def _make_predefined_splitter(
    split_indices: Indices, groups: Indices, targets: Targets, notes: list[str]
) -> Callable[[int], Rows]:
    """Drop rows that a later split duplicates, and take a missing split from the training rows."""
    last_split = np.zeros(len(split_indices), split_indices.dtype)
    np.maximum.at(last_split, groups, split_indices)
    if duplicate_count := int((split_indices < last_split[groups]).sum()):
        notes.append(
            f"Examples that a later split of the file has too ({duplicate_count:,}) were left out."
        )
    order = np.random.RandomState(0).permutation(len(split_indices))
    unique_rows = order[(split_indices == last_split[groups])[order]]
    train, validation, test = (
        unique_rows[split_indices[unique_rows] == split] for split in range(3)
    )
    check_example_count(len(train))
    if len(validation) and len(test):
        return lambda seed: Rows(train, validation, test)
    _, first_indices, inverse = np.unique(groups[train], return_index=True, return_inverse=True)
    strata = None if targets.strata is None else targets.strata[train]

    def get_split_rows(seed: int) -> Rows:
        held_out_indices = split_rows(first_indices[inverse], strata, seed).validation
        held_out, remaining = train[held_out_indices], np.delete(train, held_out_indices)
        return (
            Rows(remaining, validation, held_out)
            if len(validation)
            else Rows(remaining, held_out, test)
        )

    return get_split_rows
