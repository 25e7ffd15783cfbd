"""Fingerprints of training samples, and a count of how many recur."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kenian.objective import Arguments, Batch, collect_tensors
from kenian.torch_internals import tree_leaves
from kenian_kernels.layout import Integers

MAX_FINGERPRINTS = 2048
"""A `RepeatCounter` keeps the smallest fingerprints, which are a uniform sample of all."""


class Samples(NamedTuple):
    """Each sample's fingerprint, from 0 to 2⁶³, and how many targets the samples have in all."""

    fingerprints: Integers
    targets: int


def read_samples(batch: Batch, sample_ids: Tensor | None, replicas: int = 0) -> list[Samples]:
    """Return the samples of `batch`, per replica if its tensors are `[replica, ...]`.

    A sample is a row of the first tensor, with that row of every other tensor of its length.
    """
    batch_dims = 2 if replicas else 1
    inputs, targets = batch
    keywords = inputs.kwargs if isinstance(inputs, Arguments) else inputs
    if targets is None and isinstance(keywords, Mapping) and not replicas:
        targets, batch = keywords.get("labels"), (_strip_padding(batch, keywords), None)
    tensors = _get_dense_tensors(batch if sample_ids is None else sample_ids, batch_dims)
    batch_shape = tensors[0].shape[:batch_dims] if tensors else torch.Size([0])
    replica_count = max(1, replicas)
    if not batch_shape.numel():
        return [Samples(np.empty(0, np.int64), 0)] * replica_count
    fingerprints = _compute_fingerprints(
        [x for x in tensors if x.shape[:batch_dims] == batch_shape], batch_shape.numel()
    )
    target_sizes = [tensor.numel() for tensor in _get_dense_tensors(targets, batch_dims)[:1]]
    target_count = max([batch_shape.numel(), *target_sizes]) // replica_count
    return [Samples(row, target_count) for row in fingerprints.reshape(replica_count, -1)]


def join_samples(batches: Sequence[Samples]) -> Samples:
    """Concatenate the samples of several batches."""
    fingerprints = np.concatenate([batch.fingerprints for batch in batches])
    return Samples(fingerprints, sum(batch.targets for batch in batches))


class RepeatCounter:
    """Counts, in fixed memory, the distinct samples and those seen in more than one probe.

    A sample counts as repeated once however often it occurs, so that a few common rows, such as
    blank lines, are not mistaken for a second epoch.
    """

    def __init__(self, fingerprints: Sequence[int] = ()) -> None:
        self.fingerprints = np.array(fingerprints, np.int64)  # sorted; a repeated one occurs twice

    def add(self, fingerprints: Integers) -> None:
        """Add the fingerprints of one probe."""
        merged = np.sort(np.concatenate([self.fingerprints, np.unique(fingerprints)]))
        at_most_twice = np.concatenate([merged[:2], merged[2:][merged[2:] != merged[:-2]]])
        self.fingerprints = at_most_twice[:MAX_FINGERPRINTS]

    def get_counts(self) -> tuple[int, int, float]:
        """Return the distinct and repeated counts, and the fraction of all samples retained."""
        repeated = int(np.count_nonzero(self.fingerprints[1:] == self.fingerprints[:-1]))
        is_complete = len(self.fingerprints) < MAX_FINGERPRINTS
        retained_fraction = 1.0 if is_complete else float(self.fingerprints[-1]) / 2**63
        return len(self.fingerprints) - repeated, repeated, retained_fraction


def _get_dense_tensors(tree: object, min_ndim: int) -> list[Tensor]:
    # A tensor that occurs twice counts twice, as it did in the fingerprints that were saved.
    leaves = [tensor for leaf in tree_leaves(tree) for tensor in collect_tensors(leaf)]
    return [x for x in leaves if x.ndim >= min_ndim and x.layout == torch.strided]


def _strip_padding(batch: Batch, keywords: Mapping[str, object]) -> object:
    """Return a collated batch in a form that does not depend on its padding.

    The tokens move to the front and zeros follow, which add nothing to a fingerprint. Other
    integer sequences, such as labels, have padding of their own and are left out.
    """
    mask, tokens = keywords.get("attention_mask"), keywords.get("input_ids")
    if not (isinstance(mask, Tensor) and isinstance(tokens, Tensor) and mask.shape == tokens.shape):
        return batch
    order = (mask == 0).byte().argsort(dim=-1, stable=True)
    others = [x for x in collect_tensors(batch) if x.is_floating_point() and x is not mask]
    return [((tokens + 1) * (mask != 0)).gather(-1, order), *others]


def _compute_fingerprints(tensors: Sequence[Tensor], row_count: int) -> Integers:
    """Hash each row: its words times fixed random factors, summed modulo 2⁶⁴ on the device."""
    sums = []
    for index, tensor in enumerate(tensors):
        # `contiguous` would leave the stride of a single element as it is, which `view` rejects.
        dense = tensor.detach().clone(memory_format=torch.contiguous_format)
        words = dense.view(-1).view(torch.uint8)
        words = (words.view(torch.int32) if tensor.itemsize >= 4 else words).view(row_count, -1)
        sums.append((words * _get_hash_factors(index, words.shape[1], words.device)).sum(1))
    device = next((row_sums.device for row_sums in sums if not row_sums.is_cpu), sums[0].device)
    total = torch.stack([row_sums.to(device, non_blocking=True) for row_sums in sums]).sum(0)
    # Consecutive ids give evenly spaced sums, so mix the bits: `RepeatCounter` needs uniformity.
    mixed = total.cpu().numpy().view(np.uint64)
    mixed = (mixed ^ mixed >> 32) * np.uint64(0x9E3779B97F4A7C15)
    return (mixed >> 1).astype(np.int64)


@lru_cache(maxsize=16)
def _get_hash_factors(index: int, length: int, device: torch.device) -> Tensor:
    factors = torch.from_numpy(np.random.PCG64(index).random_raw(length).view(np.int64))
    return factors.to(device, non_blocking=True)
