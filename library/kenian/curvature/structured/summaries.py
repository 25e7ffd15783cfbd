"""Reference values from one forward pass over each whole batch, which its chunks must match."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kenian.curvature.errors import UnsupportedModelError
from kenian.curvature.problem import Problem
from kenian.objective import Evaluation, collect_tensors, count_rows, get_output_loss, map_tensors

_TOLERANCE = 2e-3  # allows for kernels that round differently at another batch size


@dataclass(frozen=True)
class BatchSummary:
    """Batch number `index`, whose `loss` is a sum over its `count` targets.

    A forward pass creates `floats` elements per sample in `calls` operations. `norms` is from
    `compute_sample_norms`, or None if chunks cannot be verified or would draw other dropout masks.
    """

    index: int
    samples: int
    count: float
    is_sum: bool
    loss: float
    floats: float
    calls: int
    norms: Tensor | None

    @property
    def is_indivisible(self) -> bool:
        return self.norms is None

    def verify_rows(self, rows: Tensor, evaluation: Evaluation) -> None:
        """Raise `UnsupportedModelError` unless `rows` alone give their norms in the whole batch."""
        assert self.norms is not None
        expected, norms = self.norms[:, rows], compute_sample_norms(evaluation, len(rows))
        mismatches = [True, True]
        if norms is not None:
            mismatches = (
                (norms - expected).norm(dim=1) > _TOLERANCE * expected.norm(dim=1)
            ).tolist()
        if mismatches[0]:
            raise UnsupportedModelError(
                "the samples are not independent: the model's outputs for some rows of a batch "
                "change when the other rows are left out"
            )
        if mismatches[1]:
            raise UnsupportedModelError(
                "the loss is not a sum or mean over samples; if it averages over targets that it "
                "selects itself, pass count_fn"
            )


def summarize_batches(problem: Problem) -> Iterator[BatchSummary]:
    """Evaluate each whole batch under `no_grad`, skipping those with a target count of 0."""
    for index, batch in enumerate(problem.batches):
        samples = count_rows(batch)
        if samples is None:
            raise UnsupportedModelError(f"batch {index} has no tensor with a sample dimension")
        if not samples:
            continue
        try:
            with problem.seed_batch(index), torch.no_grad():
                rng_state = _get_random_state(problem.prototype.device)
                with (size_counter := _SizeCounter()):
                    evaluation = problem.evaluate(batch, size_counter.stop)
                is_random = not torch.equal(rng_state, _get_random_state(problem.prototype.device))
        except RuntimeError as error:
            raise UnsupportedModelError(f"the loss fails under no_grad: {error}") from error
        if count := float(evaluation.count):
            norms = None if is_random else compute_sample_norms(evaluation, samples)
            loss, floats = float(evaluation.total), max(1.0, size_counter.floats / samples)
            yield BatchSummary(
                index, samples, count, evaluation.is_sum, loss, floats, size_counter.calls, norms
            )


def compute_sample_norms(evaluation: Evaluation, samples: int) -> Tensor | None:
    """Return the norms of each sample's outputs and loss gradient, as (2, samples).

    The gradient is taken at shifted outputs, so that it is not zero at a perfect fit. That is
    impossible for a loss inside the model, which must therefore be a plain built-in PyTorch loss.
    """
    objective, norms = evaluation.objective, torch.zeros(2, samples, dtype=torch.float64)

    def add_norms(row: int, values: Tensor) -> None:
        norms[row] += values.detach().reshape(samples, -1).norm(dim=1).cpu()

    outputs = [
        output for output in collect_tensors(evaluation.outputs) if output.is_floating_point()
    ]
    if objective.loss_fn is get_output_loss or evaluation.has_scalar_output:
        by_sample = [output for output in outputs if output.ndim > 1 and len(output) == samples]
        if not (by_sample and evaluation.reduction and evaluation.reduction.is_builtin):
            return None
        add_norms(0, by_sample[0])
        return norms
    if not evaluation.count:
        return norms
    leaves = {
        id(output): output.detach().mul(0.5).add_(0.25).requires_grad_() for output in outputs
    }
    shifted = map_tensors(lambda output: leaves.get(id(output), output).clone(), evaluation.outputs)
    loss = objective.apply_loss(shifted, evaluation.batch[1])
    if not leaves or not loss.requires_grad:
        raise UnsupportedModelError("the model must return tensors, or tuples or mappings of them")
    total = loss if evaluation.is_sum else loss * evaluation.count
    gradients = torch.autograd.grad(total, list(leaves.values()), allow_unused=True)
    for values, gradient in zip(outputs, gradients, strict=True):
        if gradient is not None:
            require_samples_first(values, samples)
            add_norms(0, values)
            add_norms(1, gradient)
    return norms


def require_samples_first(output: Tensor, samples: int) -> None:
    if not output.ndim or len(output) % samples:
        raise UnsupportedModelError(
            f"the model's output of shape {tuple(output.shape)} does not start with the batch's "
            f"{samples} samples"
        )


def _get_random_state(device: torch.device) -> Tensor:
    states = [torch.get_rng_state()]
    if device.type == "cuda":
        states.append(torch.cuda.get_rng_state(device))
    return torch.cat(states)


class _SizeCounter(TorchFunctionMode):
    """Counts the elements of new tensors. Like any mode, it disables inference fast paths."""

    floats = calls = 0
    _is_counting = True

    def stop(self, outputs: Any) -> Any:
        self._is_counting = False
        return outputs

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        # A view of a weight does not grow with the samples.
        is_view = isinstance(result, Tensor) and result.requires_grad
        if isinstance(result, Tensor) and self._is_counting and not is_view:
            self.floats += result.numel()
            self.calls += 1
        return result
