"""Propagate jets through a user's `torch.autograd.Function`.

Both methods run under `JetMode`: `forward` on the jets of the inputs, and `backward` on the jet of
the gradient. So the slice uses the same derivative as training, even if that is not the derivative
of `forward`, as in a straight-through estimator.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, FunctionCtx

from kenian.taylor.arguments import is_continuous
from kenian.taylor.errors import UnsupportedOperationError
from kenian.taylor.foreign import ForeignCodeObserver
from kenian.taylor.fusion import check_no_create_graph, flatten_series, unflatten_series
from kenian.taylor.jet import ZERO, Series, Untracked, as_jet, lift_to_jet
from kenian.taylor.mode import JetMode
from kenian.taylor.registry import Op
from kenian.torch_internals import (
    BackwardHookFunction,
    function_modes,
    replace_custom_forwards,
    without_top_mode,
)


def intercept_custom_functions(mode: JetMode) -> AbstractContextManager[None]:
    """Route custom Functions through `mode`. PyTorch does not dispatch `apply` to modes."""

    def select_forward(function: Any) -> Op | None:
        return partial(_run_forward, mode, function) if mode in function_modes() else None

    return replace_custom_forwards(select_forward)


def _run_forward(mode: JetMode, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Replace `function.forward`, and return detached aliases of its outputs.

    PyTorch attaches its autograd node to the aliases. `mode` substitutes the real outputs for them,
    which keeps that node out of the graph.
    """
    user_args = args if _has_setup_context(function) else args[1:]
    if not any(isinstance(x, Tensor) and x.requires_grad for x in (*user_args, *kwargs.values())):
        return function.forward(*args, **kwargs)
    if any(isinstance(x, Tensor) for x in kwargs.values()):
        raise UnsupportedOperationError(f"`{function.__name__}` with tensors passed by keyword")

    def create_alias(output: Any) -> Any:
        if not is_continuous(output):
            return output
        mode.jets.substitute(alias := mode.jets.resolve(output).detach(), output)
        if not (output.requires_grad or _has_setup_context(function)):
            constants.append(alias)
        return alias

    constants: list[Tensor] = []
    with ExitStack() as stack:
        while stack.enter_context(without_top_mode()) is not mode:
            pass
        stack.enter_context(torch.enable_grad())
        is_hook = function is BackwardHookFunction
        result = user_args if is_hook else _FunctionCall(mode, function, user_args, kwargs).run()
        result = (
            tuple(map(create_alias, result)) if isinstance(result, tuple) else create_alias(result)
        )
    if constants:
        args[0].mark_non_differentiable(*constants)
    return result


def _has_setup_context(function: Any) -> bool:
    return function.setup_context is not Function.setup_context


class _Context(FunctionCtx):
    """The `ctx` of a user's Function. It saves tensors by identity, so they keep their jets."""

    to_save: Any = ()
    dirty_tensors: Any = ()
    non_differentiable: Any = ()
    output_grad_dtypes: Any = None
    needs_input_grad: tuple[bool, ...] = ()

    @property
    def saved_tensors(self) -> Any:
        return self.to_save


class _FunctionCall:
    """One application of a user's Function."""

    def __init__(self, mode: JetMode, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.mode, self.function, self.kwargs = mode, function, kwargs
        self.args = tuple(map(self._freeze_if_detached, args))
        self.context = _Context()
        self.context.needs_input_grad = tuple(getattr(x, "requires_grad", False) for x in args)
        self.outputs: tuple[Any, ...] = ()

    def run(self) -> Any:
        inputs = [self._get_series(x) for x in self.args]
        with self._trace_calls():
            if not _has_setup_context(self.function):
                result = self.function.forward(self.context, *self.args, **self.kwargs)
            else:
                result = self.function.forward(*self.args, **self.kwargs)
                self.function.setup_context(self.context, self.args, result)
        if self.context.dirty_tensors:
            raise self._create_error("`mark_dirty`")
        self.outputs = result if isinstance(result, tuple) else (result,)
        jets = iter(unflatten_series(_JetFunction.apply(self, *flatten_series(inputs))))
        results = []
        for output in self.outputs:
            if self._has_gradient(output):
                self.mode.jets.record(jet := as_jet(next(jets)))
                output = jet.value
            results.append(output)
        return tuple(results) if isinstance(result, tuple) else results[0]

    def compute_coefficients(self) -> list[Tensor]:
        """Return the output coefficients, even zeros: `backward` alone may depend on t."""
        return [
            torch.zeros_like(output) if x is None else x.detach().clone()
            for output in filter(self._has_gradient, self.outputs)
            for x in self._get_series(output)
        ]

    def run_backward(self, gradients: list[Series]) -> list[Series]:
        """Run the user's `backward` on series."""
        pending = iter(gradients)
        grad_outputs: list[Tensor | None] = []
        for output in self.outputs:
            if self._has_gradient(output):
                jet = as_jet(next(pending))
                jet = jet._replace(value=jet.value.clone())  # `backward` may write to it
                self.mode.jets.record(jet)
                grad_outputs.append(jet.value)
            else:
                zeros = torch.zeros_like(output) if isinstance(output, Tensor) else None
                grad_outputs.append(zeros)
        with self._trace_calls():
            results = self.function.backward(self.context, *grad_outputs)
        results = results if isinstance(results, tuple) else (results,)
        return [self._get_series(x) for x in results[: len(self.args)]]

    @contextmanager
    def _trace_calls(self) -> Iterator[None]:
        observer, count = ForeignCodeObserver(self.mode), len(self.mode.python_conversions)
        with torch.no_grad(), observer, self.mode:
            yield
        if len(self.mode.python_conversions) > count:
            raise self._create_error(f"`{self.mode.python_conversions[-1]}`")
        if observer.has_foreign_calls():
            raise self._create_error("the compiled code")

    def _create_error(self, cause: str) -> UnsupportedOperationError:
        return UnsupportedOperationError(f"{cause} in `{self.function.__name__}`")

    def _freeze_if_detached(self, x: Any) -> Any:
        jets = self.mode.jets
        if not is_continuous(x) or isinstance(operand := jets.read(x), Tensor):
            return x
        return operand.value.detach() if jets.is_detached(operand.value) else x

    def _has_gradient(self, output: Any) -> bool:
        return is_continuous(output) and all(
            output is not x for x in self.context.non_differentiable
        )

    def _get_series(self, x: Any) -> Series:
        if not is_continuous(x):
            return ZERO
        operand = self.mode.jets.read(x)
        if isinstance(operand, Untracked):
            raise self._create_error(operand.cause)
        return lift_to_jet(operand)


class _JetFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _FunctionCall, *_: Tensor | None) -> tuple[Tensor, ...]:
        ctx.call = call
        return tuple(call.compute_coefficients())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        check_no_create_graph()
        results = ctx.call.run_backward([series[::-1] for series in unflatten_series(gradients)])
        flat = flatten_series([series[::-1] for series in results])
        pairs = zip(flat, ctx.needs_input_grad[1:], strict=True)
        return None, *(x if needs_grad else None for x, needs_grad in pairs)
