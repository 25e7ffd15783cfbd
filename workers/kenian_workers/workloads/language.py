"""Next-token prediction: a Llama-style model, two GPTs, and models from Hugging Face."""

import platform
from functools import partial
from pathlib import Path
from typing import Annotated

from torch import Tensor

from kenian_workers.data.bundled import load_python_reference
from kenian_workers.data.shards import load_shards
from kenian_workers.data.splits import Splits
from kenian_workers.data.text import (
    Encoding,
    encode_bytes,
    encode_subwords,
    make_text_splitter,
    make_token_windows,
    normalize_text,
    read_text,
)
from kenian_workers.data.wikitext import VOCABULARY, load_wikitext103
from kenian_workers.errors import InputError
from kenian_workers.models import GPT, Llama
from kenian_workers.models.hub import Checkpoint
from kenian_workers.plugins.registry import register_workload
from kenian_workers.plugins.settings import Artifact, Bounds, HubModel
from kenian_workers.plugins.workload import Workload
from kenian_workers.workloads.objectives import add_seeded_splits, make_language_workload
from kenian_workers.workloads.sizes import (
    Context,
    Depth,
    Dropout,
    Heads,
    SizedModel,
    Width,
    check_parameter_count,
)

BYTE_VOCABULARY = 256
PADDED_GPT2_VOCABULARY = 50_304  # 50,257 rounded up to a multiple of 128, for faster products
TEXT_EVALUATION_TOKENS = (16_384, 65_536)  # validation and test
SHARD_EVALUATION_TOKENS = 1 << 20


@register_workload(
    "llama-lm",
    rates=[1e-3, 3e-3, 1e-2],
    optimizer_defaults={"weight_decay": 0.1, "betas": [0.9, 0.95]},
    steps=600,
    batch_size=32,
    final_rate=0.0,
    precision="auto",
    evaluations=10,
)
def build_llama_lm(
    data: Artifact | None = None,
    dataset: str | None = None,
    encoding: Encoding = "utf-8",
    vocabulary: Annotated[int, Bounds(at_least=2, at_most=65_536)] | None = None,
    context: Context = 64,
    width: Width = 64,
    depth: Depth = 2,
    heads: Heads = 4,
    evaluation_tokens: Annotated[int, Bounds(at_least=1, at_most=1 << 32)] | None = None,
) -> Workload:
    """A Llama-style model on token shards, or on the bytes of a text."""
    if data is not None and dataset is not None:
        raise InputError("Set `data` (an uploaded text) or `dataset` (token shards), not both.")
    vocabulary = vocabulary or (BYTE_VOCABULARY if dataset is None else PADDED_GPT2_VOCABULARY)
    if dataset is None and vocabulary < BYTE_VOCABULARY:
        raise InputError(
            f"`vocabulary` is {vocabulary}, but a text is read as bytes and needs at least 256."
        )
    model = SizedModel(Llama, vocabulary, context=context, width=width, depth=depth, heads=heads)
    notes: list[str] = []
    if dataset is None:
        limits = (evaluation_tokens,) * 2 if evaluation_tokens else TEXT_EVALUATION_TOKENS
        get_splits = make_text_splitter(
            _load_text(data, encoding, notes), encode_bytes, context, limits, notes
        )
        splits = get_splits(0)
    else:
        limit = evaluation_tokens or SHARD_EVALUATION_TOKENS
        splits = load_shards(dataset, vocabulary, context, limit, notes)
    workload = Workload(
        build_model=model.build,
        loss_fn=None,
        **splits._asdict(),
        prepare=_make_keyword_batch,
        count_targets=_count_labels,
        embeddings=["embedding"],
        head=["head"],
        no_decay=["*norm"],
        pack_width=None,
        notes=notes,
    )
    return add_seeded_splits(workload, get_splits) if dataset is None else workload


def _make_keyword_batch(tokens: Tensor, labels: Tensor) -> tuple[dict[str, Tensor], None]:
    return {"tokens": tokens.long().contiguous(), "labels": labels.long().contiguous()}, None


def _count_labels(inputs: dict[str, Tensor]) -> int:
    return inputs["labels"].numel()


@register_workload("text-gpt", rates=[1e-3, 3e-3, 1e-2], steps=600, batch_size=32, evaluations=10)
def build_text_gpt(
    data: Artifact | None = None,
    encoding: Encoding = "utf-8",
    context: Context = 64,
    width: Width = 64,
    depth: Depth = 2,
    heads: Heads = 4,
    dropout: Dropout = 0.0,
) -> Workload:
    """A small GPT on the bytes of a text, by default Python's language reference."""
    model = SizedModel(
        GPT,
        BYTE_VOCABULARY,
        context=context,
        width=width,
        depth=depth,
        heads=heads,
        dropout=dropout,
    )
    notes: list[str] = []
    text = _load_text(data, encoding, notes)
    get_splits = make_text_splitter(text, encode_bytes, context, TEXT_EVALUATION_TOKENS, notes)
    return make_language_workload(model.build, get_splits(0), get_splits, notes)


@register_workload(
    "wikitext103-gpt",
    rates=[3e-4, 1e-3, 3e-3],
    optimizer_defaults={"weight_decay": 0.1},
    steps=40_000,
    batch_size=24,
    warmup=500 / 40_000,
    probe_fraction=8 / 24,
)
def build_wikitext103_gpt(
    context: Context = 512,
    width: Width = 384,
    depth: Depth = 11,
    heads: Heads = 6,
    dropout: Dropout = 0.0,
) -> Workload:
    """WikiText-103 with the 39.0M-parameter GPT of Kenian's published runs."""
    model = SizedModel(
        GPT, VOCABULARY, context=context, width=width, depth=depth, heads=heads, dropout=dropout
    )
    named_tokens = zip(load_wikitext103(), Splits._fields, strict=True)
    return make_language_workload(
        model.build,
        Splits(*(make_token_windows(tokens, context, name) for tokens, name in named_tokens)),
    )


@register_workload("hub-lm", rates=[1e-5, 3e-5, 1e-4, 3e-4], steps=0, batch_size=4, evaluations=5)
def build_hub_lm(
    model: HubModel,
    data: Artifact | None = None,
    encoding: Encoding = "utf-8",
    context: Context = 64,
) -> Workload:
    """A pretrained Hugging Face model on a text, by default Python's language reference."""
    checkpoint = Checkpoint.inspect(model)
    check_parameter_count(checkpoint.parameters, "Choose a smaller model.")
    checkpoint.check_length("context", context)
    notes = [f"The model is {model} at revision {checkpoint.revision}."]
    tokenize = partial(encode_subwords, checkpoint.load_tokenizer())
    get_splits = make_text_splitter(
        _load_text(data, encoding, notes), tokenize, context, (2048, 8192), notes
    )
    checkpoint.fetch_weights()
    return make_language_workload(checkpoint.load, get_splits(0), get_splits, notes, pack_width=1)


def _load_text(data: Path | None, encoding: Encoding, notes: list[str]) -> str:
    if data is not None:
        return normalize_text(read_text(data, encoding))
    notes.append(f"The text is the language reference of Python {platform.python_version()}.")
    return normalize_text(load_python_reference())
