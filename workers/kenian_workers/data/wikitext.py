"""WikiText-103, by Stephen Merity and others at Salesforce (CC BY-SA), in GPT-2's tokens."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from kenian_workers.data.storage import (
    create_once,
    fetch_hub_file,
    find_file,
    get_dataset_directory,
    get_home_directory,
    make_missing_data_error,
)
from kenian_workers.data.text import encode_chunks
from kenian_workers.errors import InputError

REPOSITORY = "Salesforce/wikitext"
TOKENIZER_REPOSITORY = "openai-community/gpt2"
VOCABULARY = 50_257
SHARD_COUNTS = {"train": 2, "validation": 1, "test": 1}
BATCH_LINES = 8192


def load_wikitext103() -> list[Tensor]:
    """Return the tokens of the three splits, cached on disk because tokenizing takes minutes."""
    directory = get_dataset_directory("wikitext103")

    def locate_file(name: str, repository: str, prefix: str, repo_type: str) -> Path:
        return find_file(directory, name) or fetch_hub_file(repository, prefix + name, repo_type)

    try:
        splits = [
            [
                locate_file(
                    f"{split}-{i:05}-of-{count:05}.parquet",
                    REPOSITORY,
                    "wikitext-103-raw-v1/",
                    "dataset",
                )
                for i in range(count)
            ]
            for split, count in SHARD_COUNTS.items()
        ]
        tokenizer = locate_file("tokenizer.json", TOKENIZER_REPOSITORY, "", "model")
    except OSError as error:
        remedy = (
            f"Put there the Parquet files of wikitext-103-raw-v1 from the Hugging Face data set "
            f"{REPOSITORY}, and tokenizer.json from the model {TOKENIZER_REPOSITORY}."
        )
        raise make_missing_data_error("WikiText-103", directory, error, remedy) from error
    return [_load_cached_tokens(shards, tokenizer) for shards in splits]


def _load_cached_tokens(shards: list[Path], tokenizer_file: Path) -> Tensor:
    digest = hashlib.sha256()
    for source in (tokenizer_file, *shards):
        with source.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())

    def tokenize_file(partial_path: Path) -> None:
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(str(tokenizer_file))
        if tokenizer.get_vocab_size() > VOCABULARY:
            raise InputError(f"{tokenizer_file} is not GPT-2's: it has over {VOCABULARY} tokens.")
        with partial_path.open("wb") as file:
            for lines in _read_lines(shards):
                file.write(encode_chunks(tokenizer, lines).astype("<u2").tobytes())

    path = get_home_directory() / "tokens" / digest.hexdigest()
    create_once(path, tokenize_file)
    return torch.from_numpy(np.fromfile(path, "<u2").astype(np.int32))


def _read_lines(shards: Iterable[Path]) -> Iterator[list[str]]:
    from pyarrow import parquet

    for shard in shards:
        try:
            for batch in parquet.ParquetFile(shard).iter_batches(BATCH_LINES, columns=["text"]):
                yield [line for line in batch["text"].to_pylist() if line]
        except (ValueError, LookupError, OSError) as error:
            raise InputError(f"{shard} is damaged or is not WikiText: {error}") from error
