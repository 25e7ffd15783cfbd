"""Fashion-MNIST, by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando (MIT licence)."""

import gzip
import hashlib
import math
import zlib
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from kenian_workers.data.pool import ExamplePool, hold_out_validation
from kenian_workers.data.storage import (
    create_once,
    download_file,
    get_dataset_directory,
    make_missing_data_error,
)
from kenian_workers.errors import InputError
from kenian_workers.plugins.workload import Split

URL = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion"
CLASSES = 10
VALIDATION_FRACTION = 1 / 30


class IdxFile(NamedTuple):
    """A gzipped IDX file. The checksum is of its contents, because Debian recompresses it."""

    name: str
    shape: tuple[int, ...]
    sha256: str

    @property
    def header_bytes(self) -> int:
        return 4 * (1 + len(self.shape))

    @property
    def size(self) -> int:
        return self.header_bytes + math.prod(self.shape)


FILES = (
    IdxFile(
        "train-images-idx3-ubyte.gz",
        (60_000, 28, 28),
        "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    ),
    IdxFile(
        "train-labels-idx1-ubyte.gz",
        (60_000,),
        "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    ),
    IdxFile(
        "t10k-images-idx3-ubyte.gz",
        (10_000, 28, 28),
        "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    ),
    IdxFile(
        "t10k-labels-idx1-ubyte.gz",
        (10_000,),
        "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
    ),
)


def load_fashion(train_size: int | None = None) -> ExamplePool:
    """Load uint8 images of shape (1, 28, 28); validation uses 2,000 training images."""
    directory = get_dataset_directory("fashion-mnist")
    train_images, train_labels, test_images, test_labels = (
        _load_idx_file(directory, file) for file in FILES
    )
    return hold_out_validation(
        Split(train_images.unsqueeze(1), train_labels.long()),
        Split(test_images.unsqueeze(1), test_labels.long()),
        CLASSES,
        VALIDATION_FRACTION,
        train_size,
    )


def _load_idx_file(directory: Path, file: IdxFile) -> Tensor:
    def fetch_file(partial_path: Path) -> None:
        download_file(f"{URL}/{file.name}", partial_path, max_bytes=file.size + 1024)
        if _read_verified_idx(partial_path, file) is None:
            raise OSError(f"the download of {file.name} has the wrong checksum")

    path = directory / file.name
    try:
        create_once(path, fetch_file)
    except OSError as error:
        remedy = (
            f"Put these files from {URL} there: {', '.join(idx_file.name for idx_file in FILES)}. "
            "Debian's package dataset-fashion-mnist has them too."
        )
        raise make_missing_data_error("Fashion-MNIST", directory, error, remedy) from error
    array = _read_verified_idx(path, file)
    if array is None:
        raise InputError(
            f"{path} is damaged or is not Fashion-MNIST: its checksum is wrong. "
            "Delete it to download it again."
        )
    return array


def _read_verified_idx(path: Path, file: IdxFile) -> Tensor | None:
    try:
        with gzip.open(path) as stream:
            contents = bytearray(stream.read(file.size + 1))
    except (gzip.BadGzipFile, EOFError, zlib.error):
        return None
    if hashlib.sha256(contents).hexdigest() != file.sha256:
        return None
    return torch.frombuffer(contents, dtype=torch.uint8)[file.header_bytes :].view(file.shape)
