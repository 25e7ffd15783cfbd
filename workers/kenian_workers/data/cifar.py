"""CIFAR-100, by Alex Krizhevsky, Vinod Nair and Geoffrey Hinton."""

import io
from pathlib import Path

import numpy as np
import torch

from kenian_workers.data.pool import ExamplePool, hold_out_validation
from kenian_workers.data.storage import (
    fetch_hub_file,
    find_file,
    get_dataset_directory,
    make_missing_data_error,
)
from kenian_workers.errors import InputError
from kenian_workers.plugins.workload import Split

REPOSITORY = "uoft-cs/cifar100"
SHAPE = (3, 32, 32)
CLASSES = 100
VALIDATION_FRACTION = 0.05


def load_cifar100() -> ExamplePool:
    """Load uint8 images of shape (3, 32, 32); validation uses 2,500 training images."""
    return hold_out_validation(
        _load_split("train"), _load_split("test"), CLASSES, VALIDATION_FRACTION
    )


def _load_split(split: str) -> Split:
    directory, name = get_dataset_directory("cifar100"), f"{split}-00000-of-00001.parquet"
    try:
        path = find_file(directory, f"{split}.bin") or find_file(directory, name)
        path = path or fetch_hub_file(REPOSITORY, f"cifar100/{name}", "dataset")
    except OSError as error:
        remedy = (
            f"Put the Parquet files of the Hugging Face data set {REPOSITORY} there, or train.bin "
            "and test.bin of its binary version. The Python version is a pickle, and is not read."
        )
        raise make_missing_data_error("CIFAR-100", directory, error, remedy) from error
    try:
        images, labels = _read_binary(path) if path.suffix == ".bin" else _read_parquet(path)
        if images.shape[1:] != SHAPE or labels.min() < 0 or labels.max() >= CLASSES:
            raise ValueError("it needs 32×32 color images with labels from 0 to 99")
    except (ValueError, LookupError, OSError) as error:
        raise InputError(f"{path} is damaged or is not CIFAR-100: {error}") from error
    return Split(torch.from_numpy(images.copy()), torch.from_numpy(labels.astype(np.int64)))


def _read_binary(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Read records of a coarse label, a fine label, and the red, green and blue planes."""
    records = np.fromfile(path, np.uint8).reshape(-1, 2 + int(np.prod(SHAPE)))
    return records[:, 2:].reshape(-1, *SHAPE), records[:, 1]


def _read_parquet(path: Path) -> tuple[np.ndarray, np.ndarray]:
    from PIL import Image
    from pyarrow import parquet

    table = parquet.ParquetFile(path).read(["img", "fine_label"])
    files = (io.BytesIO(cell["bytes"]) for cell in table["img"].to_pylist())
    images = [np.asarray(Image.open(file, formats=["PNG"]).convert("RGB")) for file in files]
    return np.stack(images).transpose(0, 3, 1, 2), table["fine_label"].to_numpy()
