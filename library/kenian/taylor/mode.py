"""The `TorchFunctionMode` that propagates jets through a model's code."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kenian.introspection import read_signature
from kenian.taylor.arguments import (
    get_values,
    is_continuous,
    is_recorded_by_autograd,
    map_leaves,
    normalize_arguments,
)
from kenian.taylor.contexts import is_plain_autograd, use_plain_autograd
from kenian.taylor.errors import UnsupportedOperationError
from kenian.taylor.jet import Jet, Untracked, has_derivatives
from kenian.taylor.jet_table import JetTable
from kenian.taylor.operation_log import OperationLog
from kenian.taylor.operations import Operation, OperationKind, classify_operation
from kenian.taylor.precision import upcast_tensor
from kenian.taylor.registry import Op, Rule
from kenian.torch_internals import get_view_base, tree_leaves

_METADATA_WRITES = frozenset({"squeeze_", "unsqueeze_", "transpose_", "t_", "detach_"})
_UNTRACKED_VIEWS = frozenset({"detach", "data"})


class _Call(NamedTuple):
    """A call's `args` and `kwargs`, and the same with jets substituted: `operands`, `options`."""

    args: Any
    kwargs: dict[str, Any]
    operands: Any
    options: dict[str, Any]
    perturbed: list[Jet | Untracked]


class JetMode(TorchFunctionMode):
    """Applies a rule to every operation on a perturbed tensor, which is one that depends on t.

    An operation without a rule runs as usual, and its result is marked as `Untracked`. That is an
    error only if the loss depends on the result, so a model may log any value.
    """

    def __init__(self, log: OperationLog | None = None) -> None:
        super().__init__()
        self.jets, self._log = JetTable(), log
        self.python_conversions: list[str] = []  # calls such as `item` on perturbed tensors
        self._call_stack: list[Op] = []

    def __torch_function__(
        self, func: Op, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        operation, kwargs = classify_operation(func), kwargs or {}
        if operation.kind is OperationKind.METADATA:
            return func(*args, **kwargs)
        if not is_plain_autograd():
            with use_plain_autograd():
                return self._dispatch_call(func, operation, args, kwargs)
        return self._dispatch_call(func, operation, args, kwargs)

    def _dispatch_call(
        self, func: Op, operation: Operation, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        kind = operation.kind
        if kind is OperationKind.BACKWARD:
            raise UnsupportedOperationError(f"`{operation.name}` called inside the model")
        if kwargs and kind is OperationKind.RULE:
            args, kwargs = normalize_arguments(args, kwargs)
        call = self._read_arguments(args, kwargs)
        if not call.perturbed:
            return func(*call.operands, **call.options)
        if kind is OperationKind.FACTORY:
            return func(*get_values(call.operands), **get_values(call.options))
        if kind is OperationKind.PYTHON and self._call_stack[-1:] != [func]:
            return self._run_python_body(func, operation.call, call)
        if kind is OperationKind.HOOK:
            return func(call.perturbed[0].value, _wrap_read_only_hook(*args[1:], **kwargs))
        if kind is OperationKind.ASSIGN and args[0].shape == args[1].shape:
            with torch.no_grad():
                return self.jets.overwrite(self.jets.resolve(args[0]), args[1])
        if kind is OperationKind.TO_PYTHON:
            self.python_conversions.append(operation.name)
        elif kind is OperationKind.RULE:
            is_write = operation.in_place or "out" in kwargs
            result = (
                self._write_in_place(func, operation, call)
                if is_write
                else self._evaluate_operation(operation, call)
            )
            if result is not NotImplemented:
                if self._log is not None:
                    self._log.add(operation.name, args, kwargs, result)
                return result
        return self._run_untracked(func, operation, call)

    def _read_arguments(self, args: Any, kwargs: dict[str, Any]) -> _Call:
        """Look up the arguments' jets. A detached one is a constant if autograd records the call.

        Otherwise it keeps its jet, because it may later be written into a perturbed tensor.
        """
        perturbed: list[Jet | Untracked] = []

        def read_leaf(tensor: Tensor) -> Tensor | Jet | Untracked:
            operand = self.jets.read(tensor)
            if isinstance(operand, Tensor):
                return operand
            if self.jets.is_detached(operand.value) and is_recorded_by_autograd(args, kwargs):
                return operand.value
            perturbed.append(operand)
            return operand

        return _Call(
            args,
            kwargs,
            map_leaves(Tensor, read_leaf, args),
            map_leaves(Tensor, read_leaf, kwargs),
            perturbed,
        )

    def _run_python_body(self, func: Op, body: Op, call: _Call) -> Any:
        self._call_stack.append(func)
        try:
            with self:
                return body(*call.args, **call.kwargs)
        finally:
            self._call_stack.pop()

    def _evaluate_operation(self, operation: Operation, call: _Call) -> Any:
        """Return the operation's result out of place, or `NotImplemented`."""
        rule = operation.rule
        assert rule is not None
        for jet in call.perturbed:
            if isinstance(jet, Untracked) or (jet.value.is_complex() and not rule.supports_complex):
                return NotImplemented
        try:
            if rule.is_composite:
                return self._run_python_body(rule.run, rule.run, call)
            # Jets are never in half precision, so neither may be the constants that they meet.
            operands, options = map_leaves(Tensor, upcast_tensor, (call.operands, call.options))
            result = rule.run(operation.call, *operands, **options)
        except TypeError:
            if _accepts_arguments(rule, call):
                raise
            return NotImplemented
        return self._record_result(
            result, call.perturbed[0].value, operation.name in _UNTRACKED_VIEWS
        )

    def _record_result(self, result: Any, source: Tensor, is_alias: bool) -> Any:
        """Store the jets in `result` in the table, and return their values."""
        if isinstance(result, Jet):
            if result.value is not source and (has_derivatives(result) or result.value.grad_fn):
                is_view = is_alias or _is_view(result.value, source)
                self.jets.record(result, source if is_view else None)
            return result.value
        if isinstance(result, (tuple, list)):
            return type(result)([self._record_result(item, source, is_alias) for item in result])
        return result

    def _write_in_place(self, func: Op, operation: Operation, call: _Call) -> Any:
        """Compute out of place and then write, because a rule may save the overwritten tensor."""
        args, kwargs, jets = call.args, dict(call.kwargs), self.jets
        written = args[0] if operation.in_place else kwargs.pop("out")
        if not isinstance(written, Tensor):
            call = self._read_arguments(args, kwargs)
            return self._evaluate_operation(operation, call) if written is None else NotImplemented
        target = jets.resolve(written)
        is_replaceable = jets.is_replaceable(target) and operation.name not in _METADATA_WRITES
        if not is_replaceable:
            old = self._clone_tensor(written)
            args = tuple(old if item is written else item for item in args)
        call = self._read_arguments(args, kwargs)
        if call.perturbed:
            result = self._evaluate_operation(operation, call)
        else:
            result = operation.call(*call.operands, **call.options)
        if result is NotImplemented:
            return result
        if operation.name in _METADATA_WRITES:
            jets.update_metadata(func(target, *args[1:], **kwargs), result)
        elif not is_replaceable:
            jets.overwrite(target, result)
        else:
            if _get_layout(result) != _get_layout(target):
                jets.overwrite(converted := self._clone_tensor(target), result)
                result = converted
            jets.substitute(target, result)
            jets.substitute(written, result)
        return written

    def _clone_tensor(self, tensor: Tensor) -> Tensor:
        with self:
            return tensor.clone()

    def _run_untracked(self, func: Op, operation: Operation, call: _Call) -> Any:
        """Run `func` on the plain values, and mark its outputs and written tensors as untracked."""
        operands, options = get_values(call.operands), get_values(call.options)
        cause = f"`{operation.name}`"
        if operands and isinstance(operands[0], type):  # a custom Function under torch.func
            cause = f"`{operands[0].__name__}` under torch.func"
        cause = next((x.cause for x in call.perturbed if isinstance(x, Untracked)), cause)
        result = func(*operands, **options)
        written = operands[0] if operation.in_place else options.get("out")
        for target in filter(is_continuous, tree_leaves(written)):
            self.jets.mark_untracked(target, cause)
        source = call.perturbed[0].value
        for output in filter(is_continuous, tree_leaves(result) if written is None else ()):
            if isinstance(output, Tensor) and all(output is not x.value for x in call.perturbed):
                base = source if _is_view(output, source) else None
                self.jets.record(Untracked(output, cause), base)
        return result


def _accepts_arguments(rule: Rule, call: _Call) -> bool:
    """Return False for an overload of the operation that the rule's signature does not cover."""
    op_argument = () if rule.is_composite else (None,)
    try:
        read_signature(rule.run).bind(*op_argument, *call.args, **call.kwargs)
    except TypeError:
        return False
    return True


def _get_layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, tensor.stride()


def _is_view(result: Tensor, source: Tensor) -> bool:
    base = get_view_base(result)
    return base is not None and (base is source or base is get_view_base(source))


def _wrap_read_only_hook(hook: Op) -> Op:
    def observe_gradient(gradient: Tensor) -> None:
        if hook(gradient.clone()) is not None:
            raise UnsupportedOperationError("a register_hook() hook that replaces a gradient")

    return observe_gradient
