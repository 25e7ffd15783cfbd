"""Build the operator that a solver's arguments describe."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from kenian.curvature.operators.base import Operator
from kenian.curvature.operators.matrix import wrap_matrix
from kenian.curvature.operators.model import ModelOperator
from kenian.curvature.operators.preconditioned import PreconditionedOperator, invert_diagonal
from kenian.curvature.options import DEFAULT_MEMORY, OperatorName, check_integer
from kenian.curvature.preconditioner import is_optimizer, read_preconditioner
from kenian.curvature.problem import Problem, ProblemOptions
from kenian.objective import LossFn


@contextmanager
def open_operator(
    model: Any,
    loss_fn: LossFn | None,
    batches: Iterable[Any] | None,
    name: OperatorName,
    preconditioner: Any,
    options: ProblemOptions,
    heartbeat: Callable[[], None],
) -> Iterator[Operator]:
    """Yield a model's curvature matrix, or the user's own operator if `model` is no module."""
    if isinstance(model, nn.Module):
        if batches is None:
            raise TypeError("a model needs `loss_fn` and `batches`")
        problem = Problem(model, loss_fn, batches, heartbeat=heartbeat, **options)
        with problem, problem.activate():
            yield apply_preconditioner(ModelOperator(problem, name), preconditioner)
        return
    memory = options.get("memory") or DEFAULT_MEMORY
    check_integer("memory", memory, 1)
    matrix = wrap_matrix(model, None, memory)
    unused = {"loss_fn": loss_fn, "batches": batches, **options, "memory": None}
    unused["operator"] = None if name == "hessian" else name
    if names := [key for key, value in unused.items() if value is not None]:
        raise TypeError(
            f"{', '.join(names)} cannot be given with a {type(model).__name__}, only with a "
            "model; pass the other arguments, such as k, by keyword"
        )
    yield apply_preconditioner(matrix, preconditioner)


def apply_preconditioner(operator: Operator, preconditioner: Any) -> Operator:
    """Return P^-½ A P^-½ for any form of `Preconditioner`, or `operator` itself for None."""
    if preconditioner is None:
        return operator
    if is_optimizer(preconditioner):
        if not isinstance(operator, ModelOperator):
            raise TypeError("an optimizer as preconditioner needs a model; pass the diagonal of P")
        parameters = operator.problem.model_parameters
        inverse_roots = read_preconditioner(preconditioner, parameters).inverse_roots
        return PreconditionedOperator(operator, inverse_roots)
    if callable(preconditioner):
        return PreconditionedOperator(operator, preconditioner)
    return PreconditionedOperator(operator, invert_diagonal(operator, preconditioner))
