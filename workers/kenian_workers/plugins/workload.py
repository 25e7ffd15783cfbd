"""A workload: data, a model and a loss, and the recipe by which every arm trains on it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from kenian_workers.plugins.metrics import Metric
from kenian_workers.plugins.settings import Bounds

type Decay = Literal["cosine", "wsd", "constant"]
type Fraction = Annotated[float, Bounds(at_least=0, at_most=1)]


class Split(NamedTuple):
    """Examples along the first dimension, as stored: pixels may be bytes, tokens a strided view.

    Examples:
        >>> Split(torch.zeros(5, 2), torch.ones(5)).take(slice(3)).size
        3
    """

    inputs: Tensor
    targets: Tensor

    @property
    def size(self) -> int:
        return len(self.targets)

    def take(self, rows: slice | Tensor) -> "Split":
        return Split(
            *(x[rows] if isinstance(rows, slice) else x.index_select(0, rows) for x in self)
        )


@dataclass(frozen=True, eq=False)
class Selection:
    """The `rows` of a `stored` split that several splits share. `take` applies `convert`."""

    stored: Split
    rows: Tensor
    convert: Callable[[Tensor, Tensor], Split] = Split

    @property
    def size(self) -> int:
        return len(self.rows)

    def take(self, rows: slice | Tensor) -> Split:
        return self.convert(*self.stored.take(self.rows[rows]))


class Examples(Protocol):
    """A split as the trainer reads it."""

    @property
    def size(self) -> int: ...

    def take(self, rows: slice | Tensor) -> Any: ...


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The result of a workload's builder. It depends on the settings, never on a trial's seed.

    Args:
        build_model: Returns a new model at every call. The trainer seeds the global generators.
        loss_fn: `loss_fn(model(inputs), targets)`, a mean over targets. With None a batch holds
            the model's arguments, and the model returns its loss.
        train: A `Split` of tensors, or a map-style `Dataset`.
        validation: As `train`.
        test: As `train`.
        collate: Joins a Dataset's rows into a batch; by default PyTorch's `default_collate`.
        loaders: The number of processes that prefetch a Dataset, if loading is slow.
        classification: Adds the metric `accuracy`, with classes along the outputs' last dimension.
        metrics: Further metrics by name.
        prepare: Converts stored `(inputs, targets)` to a batch, row by row, for every split.
        augment: `augment(inputs, generator)` transforms training inputs after `prepare`.
        pack_width: The maximum number of trials in one batched model. 1 disables packing, and
            None chooses by the model's size and the device.
        resplit: `resplit(seed)` returns the workload on another split of its data.
        notes: Preprocessing steps to show in the result.
        embeddings: Names of modules or parameters, in which `*` is a wildcard. An optimizer's
            builder reads them with `get_parameter_roles`. With None they are detected.
        head: As `embeddings`, for the output layer.
        no_decay: As `embeddings`, for the parameters that are exempt from weight decay.
        count_targets: Returns the count that the loss is a mean over, given a batch's targets or,
            without targets, its inputs. Detecting it costs a forward pass under `compile`.

    Examples:
        >>> data = Split(torch.randn(8, 4), torch.randint(3, (8,)))
        >>> workload = Workload(
        ...     build_model=lambda: nn.Linear(4, 3),
        ...     loss_fn=nn.CrossEntropyLoss(),
        ...     train=data,
        ...     validation=data,
        ...     test=data,
        ...     classification=True,
        ... )
    """

    build_model: Callable[[], nn.Module]
    loss_fn: Callable[[Any, Any], Tensor] | None
    train: Any
    validation: Any
    test: Any
    collate: Callable[[list[Any]], Any] | None = None
    loaders: int = 1
    classification: bool = False
    metrics: Mapping[str, Metric] = field(default_factory=dict)
    prepare: Callable[[Any, Any], tuple[Any, Any]] | None = None
    augment: Callable[[Any, torch.Generator], Any] | None = None
    pack_width: int | None = 1
    resplit: Callable[[int], "Workload"] | None = None
    notes: list[str] = field(default_factory=list)
    embeddings: Sequence[str] | None = None
    head: Sequence[str] | None = None
    no_decay: Sequence[str] = ()
    count_targets: Callable[[Any], Tensor | float] | None = None


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The settings that every workload has. `warmup` and `probe_fraction` are fractions, of the
    steps and of the batch; a decay ends at `final_rate` times the peak rate.

    Gradients accumulate over at most `micro_batch_size` rows at a time on each rank. `compile`
    applies `torch.compile` to the training loss. "tf32" is float32 with TF32 products on a GPU,
    and "auto" is "bfloat16-mixed" on a GPU that supports it and otherwise "float32".
    """

    steps: Annotated[int, Bounds(at_least=0, at_most=10_000_000)] = 1000
    batch_size: Annotated[int, Bounds(at_least=1, at_most=65_536)] = 64
    micro_batch_size: Annotated[int | None, Bounds(at_least=1, at_most=65_536)] = None
    schedule: Decay = "cosine"
    warmup: Fraction = 0.05
    final_rate: Fraction = 0.1
    clip: Annotated[float | None, Bounds(above=0)] = 1.0
    probe_fraction: Annotated[float, Bounds(above=0, at_most=1)] = 0.25
    precision: Literal["float32", "float64", "tf32", "bfloat16-mixed", "auto"] = "float32"
    compile: bool = False
    evaluations: Annotated[int, Bounds(at_least=1, at_most=1000)] = 20

    def resolve_precision(self, device: torch.device) -> "Recipe":
        """Return this recipe with `precision="auto"` replaced by its value on `device`."""
        if self.precision != "auto":
            return self
        is_native = device.type == "cuda" and torch.cuda.is_bf16_supported(False)
        return replace(self, precision="bfloat16-mixed" if is_native else "float32")
