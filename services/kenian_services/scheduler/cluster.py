"""The resources that a worker group requires, and those of the cluster's nodes."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

_TOLERANCE = 1e-6
_WORKER_BYTES = 1 << 30  # importing torch uses half of this
_CPU_SHARES = (0.25, 0.5)


class ResourceShape(NamedTuple):
    """The CPUs and GPUs of each worker of a group, and the number of workers."""

    cpus: float
    gpus: float
    ranks: int

    def __str__(self) -> str:
        gpus = f" and {self.gpus:g} GPU" if self.gpus else ""
        return f"{self.ranks} × {self.cpus:g} CPU{gpus}"


class Node(NamedTuple):
    cpus: float
    gpus: float
    memory_bytes: float = math.inf


@dataclass(frozen=True)
class Cluster:
    nodes: tuple[Node, ...]
    max_group_count: float = math.inf

    def __str__(self) -> str:
        nodes = [f"{node.cpus:g} CPU and {node.gpus:g} GPU" for node in self.nodes if node.cpus]
        return f"nodes with {'; '.join(nodes[:8])}" if nodes else "no worker nodes"

    @property
    def default_gpus(self) -> float:
        return float(any(node.gpus and node.cpus for node in self.nodes))

    @property
    def min_cpus(self) -> float:
        """The smallest CPU fraction per worker at which every node has `_WORKER_BYTES` for each."""
        shares = [node.cpus * _WORKER_BYTES / max(node.memory_bytes, 1) for node in self.nodes]
        return next((share for share in _CPU_SHARES if share >= max(shares, default=0)), 1)

    def compute_gpu_share(self, cpus: float, max_workers: int) -> float:
        """Return the GPU fraction per worker that uses all GPUs when each worker has `cpus`."""
        counts = [_count_shares(n.cpus / n.gpus, cpus) for n in self.nodes if n.gpus and n.cpus]
        workers_per_gpu = max(1, min([max_workers, self.max_group_count, *counts])) if counts else 1
        return math.floor(1e4 / workers_per_gpu) / 1e4  # Ray counts in ten-thousandths

    def compute_capacity(self, shape: ResourceShape) -> int:
        """Return how many groups of this shape the empty cluster holds."""
        worker_count = 0
        for node in self.nodes:
            count = _count_shares(node.cpus, shape.cpus)
            if shape.gpus > 1:
                count = min(count, _count_shares(node.gpus, shape.gpus))
            elif shape.gpus:  # a fraction never spans two GPUs
                count = min(count, int(node.gpus) * _count_shares(1, shape.gpus))
            worker_count += count
        return int(min(worker_count // shape.ranks, self.max_group_count))

    def count_free_slots(self, shape: ResourceShape, occupied: Iterable[ResourceShape]) -> int:
        """Return an upper bound on how many more groups fit; placement on nodes may allow fewer."""
        others = list(occupied)
        cpus = sum(node.cpus for node in self.nodes) - sum(o.cpus * o.ranks for o in others)
        gpus = sum(node.gpus for node in self.nodes) - sum(o.gpus * o.ranks for o in others)
        count = min(
            self.compute_capacity(shape) - others.count(shape),
            self.max_group_count - len(others),
            _count_shares(cpus, shape.cpus * shape.ranks),
            _count_shares(gpus, shape.gpus * shape.ranks) if shape.gpus else math.inf,
        )
        return max(0, int(count))


def _count_shares(total: float, share: float) -> int:
    return math.floor(total / share + _TOLERANCE)
