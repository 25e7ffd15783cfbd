"""Run the loss once on all samples, and log the operations that it differentiates."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node, saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from kenian.objective import Batch, Evaluation, copy_batch, count_rows, take_rows
from kenian.objective.errors import is_out_of_memory
from kenian.taylor.arguments import find_leaves, normalize_arguments
from kenian.taylor.operation_log import OperationLog
from kenian.taylor.operations import OperationKind, classify_operation
from kenian.taylor.precision import HALF_DTYPES
from kenian.taylor.registry import Op
from kenian.torch_internals import is_under_torch_func

_VIEW_UPDATES = ("CopySlices", "AsStrided")  # nodes that autograd adds after a write to a view


class Survey:
    """`log` covers the batches added so far, and `graph_bytes` has each batch's graph size.

    `needs_autograd` says that the loss itself takes a derivative, so it fails without a graph.
    `has_half_precision` says that the model casts to 16 bits, or turns on autocast itself.
    """

    def __init__(self) -> None:
        self.log = OperationLog()
        self.graph_bytes: list[int] = []
        self.needs_autograd = self.has_half_precision = False
        self.target_count = 0.0

    def add_batch(self, evaluate: Callable[[Batch], Evaluation], batch: Batch) -> None:
        """Run `evaluate` on a batch, or on its halves if the device runs out of memory."""
        self.graph_bytes.append(0)
        pending = [batch] if count_rows(batch) != 0 else []
        while pending:
            chunk = pending.pop()
            try:
                self._add_chunk(evaluate, chunk)
            except RuntimeError as error:
                if is_out_of_memory(error) and (halves := split_batch(chunk)):
                    pending += halves
                elif is_out_of_memory(error) or self.needs_autograd:
                    raise
                else:  # an error of the model's own is raised again with the graph
                    self.needs_autograd = True
                    pending.append(chunk)

    def _add_chunk(self, evaluate: Callable[[Batch], Evaluation], batch: Batch) -> None:
        byte_counts = [0]

        def discard_tensor(tensor: Tensor) -> None:
            if tensor.grad_fn is not None and tensor.layout == torch.strided:
                byte_counts[0] += tensor.nbytes

        hooks = (
            nullcontext()
            if self.needs_autograd
            else saved_tensors_hooks(discard_tensor, _refuse_read)
        )
        batch = copy_batch(batch)
        with hooks, _LoggingMode(self.log) as mode:
            evaluation = evaluate(batch)
        mode.check_origin(evaluation.loss)
        self.has_half_precision |= mode.has_half_precision
        self.graph_bytes[-1] += byte_counts[0]
        if (count := float(evaluation.count)) > 0:
            self.target_count += count
            self.log.add_loss(evaluation.loss / (count if evaluation.is_sum else 1))


def split_batch(batch: Batch) -> list[Batch]:
    """Return the batch's halves, or an empty list if it has fewer than two samples."""
    half = (count_rows(batch) or 0) // 2
    return [take_rows(batch, rows) for rows in (slice(half), slice(half, None))] if half else []


def _refuse_read(_: None) -> Tensor:
    raise RuntimeError("the survey keeps no graph")


class _LoggingMode(TorchFunctionMode):
    """Steps into PyTorch's Python functions, so that it logs the Taylor engine's names.

    A graph node that no logged call made comes from a custom `Function` or from compiled code.
    """

    def __init__(self, log: OperationLog) -> None:
        super().__init__()
        self._log, self.has_half_precision = log, False
        self._known_nodes: set[Node | None] = {None}
        self._call_stack: list[Op] = []

    def check_origin(self, tensor: Tensor) -> None:
        node = tensor.grad_fn
        if node not in self._known_nodes and node is not None:
            self._log.has_opaque_code |= not any(name in node.name() for name in _VIEW_UPDATES)

    def __torch_function__(self, func: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operation, kwargs = classify_operation(func), kwargs or {}
        if operation.kind in (OperationKind.HOOK, OperationKind.BACKWARD) or is_under_torch_func():
            self._log.has_opaque_code = True
            return func(*args, **kwargs)
        if operation.kind is OperationKind.METADATA or not torch.is_grad_enabled():
            return func(*args, **kwargs)
        if operation.kind is OperationKind.PYTHON and self._call_stack[-1:] != [func]:
            self._call_stack.append(func)
            try:
                with self:
                    return operation.call(*args, **kwargs)
            finally:
                self._call_stack.pop()
        for tensor in find_leaves(Tensor, (args, kwargs)):
            self.check_origin(tensor)
        result = func(*args, **kwargs)
        outputs = find_leaves(Tensor, args[:1] if operation.in_place else result)
        if nodes := {tensor.grad_fn for tensor in outputs} - {None}:
            self._known_nodes |= nodes
            self.has_half_precision |= any(tensor.dtype in HALF_DTYPES for tensor in outputs)
            self._log.has_opaque_code |= operation.kind is not OperationKind.RULE
            self._log.add(operation.name, *normalize_arguments(args, kwargs), result)
        return result
