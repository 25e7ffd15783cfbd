"""Make a loss smooth near θ for finite differences, by freezing autograd's constants."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from kenian.taylor.arguments import (
    find_leaves,
    is_recorded_by_autograd,
    map_leaves,
    normalize_arguments,
)
from kenian.taylor.operations import Operation, OperationKind, classify_operation
from kenian.taylor.piecewise_operations import (
    DECOMPOSITIONS,
    PIECEWISE_LINEAR,
    STEP_FUNCTIONS,
    evaluate_linear_piece,
)
from kenian.taylor.registry import Op
from kenian.torch_internals import (
    is_inside_custom_forward,
    is_under_torch_func,
    without_function_modes,
)

_NO_ARITHMETIC = (
    OperationKind.METADATA,
    OperationKind.FACTORY,
    OperationKind.HOOK,
    OperationKind.BACKWARD,
    OperationKind.TO_PYTHON,
    OperationKind.ASSIGN,
)
_CDIST_WITHOUT_MATMUL = 2


class FrozenOperations(TorchFunctionMode):
    """A mode that records values in its first pass, and replays them in later passes.

    It records the constants that enter each differentiable operation, such as detached values,
    masks and indices, and the active piece of each piecewise linear operation.
    """

    def __init__(self) -> None:
        super().__init__()
        self._records: list[tuple[object, list[Any]]] = []
        self._pending: list[tuple[object, list[Any]]] | None = None  # not yet replayed, reversed
        self._call_stack: list[Op] = []
        self.leaf_ids: set[int] = set()
        """The ids of this pass's leaves."""

    def end_pass(self) -> None:
        """End a pass, so that the next one replays from the first record."""
        self._pending = self._records[::-1]

    def select_forward(self, function: Any) -> Op:
        """Return a custom Function's forward, with the constants among its arguments frozen."""

        def forward(*args: Any, **kwargs: Any) -> Any:
            with without_function_modes():
                if any(x.requires_grad for x in find_leaves(Tensor, args)):
                    args = self._freeze_constants(function, args)
            return function.forward(*args, **kwargs)

        return forward

    def __torch_function__(self, func: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operation, kwargs = classify_operation(func), kwargs or {}
        if operation.kind in _NO_ARITHMETIC or is_under_torch_func():
            return func(*args, **kwargs)
        if operation.kind is OperationKind.PYTHON and self._call_stack[-1:] != [func]:
            return self._run_python_body(func, operation.call, args, kwargs)
        name = operation.name.removesuffix("_")
        with without_function_modes():
            is_recorded = is_recorded_by_autograd(args, kwargs)
        if name == "cdist" and len(args) == 4 and self._pending is not None:
            args = (*args[:3], _CDIST_WITHOUT_MATMUL)  # matmul rounds a tiny distance to 0
        if is_recorded and name in DECOMPOSITIONS:
            result = self._run_decomposition(
                operation, DECOMPOSITIONS[name], *normalize_arguments(args, kwargs)
            )
        elif is_recorded:
            with without_function_modes():
                args, kwargs = self._freeze_constants(
                    func, (args, kwargs), args[: operation.in_place]
                )
            if not PIECEWISE_LINEAR.fullmatch(name):
                return func(*args, **kwargs)
            result = self._run_on_recorded_piece(operation, (args, kwargs))
        elif name in STEP_FUNCTIONS and is_inside_custom_forward():
            [result] = self._record_or_replay(func, [operation.call(*args, **kwargs)])
            result = result.clone()
        else:
            return func(*args, **kwargs)
        return args[0].copy_(result) if operation.in_place else result

    def _run_python_body(self, func: Op, body: Op, args: Any, kwargs: dict[str, Any]) -> Any:
        self._call_stack.append(func)
        try:
            with self:
                return body(*args, **kwargs)
        finally:
            self._call_stack.pop()

    def _run_decomposition(
        self, operation: Operation, body: Op, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        first = args[0].clone() if operation.in_place else args[0]
        return self._run_python_body(body, body, (first, *args[1:]), kwargs)

    def _freeze_constants(self, key: object, arguments: Any, written: Sequence[Any] = ()) -> Any:
        """Return the arguments, with each constant as it was in the first pass."""
        constants = list(filter(self._is_constant, find_leaves((Tensor, float), arguments)))
        if not constants or (recorded := self._record_or_replay(key, constants)) is constants:
            return arguments
        pending = iter(recorded)

        def replace_value(x: Any) -> Any:
            if not self._is_constant(x):
                return x
            frozen_value = next(pending)
            if any(x is target for target in written):
                return x.copy_(frozen_value) if x.shape == frozen_value.shape else x
            if isinstance(x, Tensor) and x.requires_grad:  # the model may differentiate by it
                x.data = x.data if torch.equal(x, frozen_value) else frozen_value.clone()
                return x
            return frozen_value

        return map_leaves((Tensor, float), replace_value, arguments)

    def _run_on_recorded_piece(self, operation: Operation, arguments: Any) -> Any:
        def call_operation(tensors: Sequence[Tensor]) -> Any:
            pending = iter(tensors)
            args, kwargs = map_leaves(
                Tensor, lambda x: next(pending) if x.requires_grad else x, arguments
            )
            return operation.call(*args, **kwargs)

        inputs = [x for x in find_leaves(Tensor, arguments) if x.requires_grad]
        if any(x.is_complex() for x in inputs):  # a complex modulus is not piecewise linear
            return call_operation(inputs)
        points = self._record_or_replay(operation.name, inputs)
        if points is inputs or [x.shape for x in points] != [x.shape for x in inputs]:
            return call_operation(inputs)
        return evaluate_linear_piece(call_operation, points, inputs)

    def _record_or_replay(self, key: object, values: list[Any]) -> list[Any]:
        """Return the first pass's values for this call, or `values` itself if it has none."""
        if self._pending is None:
            self._records.append((key, map_leaves(Tensor, lambda x: x.detach().clone(), values)))
        elif self._pending:
            recorded_key, recorded_values = self._pending.pop()
            if recorded_key == key and len(recorded_values) == len(values):
                return recorded_values
            self._pending.clear()  # the model has taken another branch
        return values

    def _is_constant(self, x: Tensor | float) -> bool:
        """Return whether a value is a constant to record.

        Frozen parameters are left out, since they are large and never change.
        """
        if not isinstance(x, Tensor):
            return True
        is_frozen = isinstance(x, nn.Parameter) and not x.requires_grad
        return x.grad_fn is None and not is_frozen and id(x) not in self.leaf_ids
