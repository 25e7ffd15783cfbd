"""Sharpness and preconditioned sharpness along a training run."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, fields
from typing import TYPE_CHECKING, Any, Self, Unpack, get_args

from torch import Tensor, nn

from kenian import plotting
from kenian.curvature.batches import store_batches
from kenian.curvature.operators.base import Operator
from kenian.curvature.operators.factory import apply_preconditioner
from kenian.curvature.operators.model import ModelOperator
from kenian.curvature.operators.preconditioned import PreconditionedOperator
from kenian.curvature.operators.routes import Route, find_route
from kenian.curvature.options import (
    EstimatorOptions,
    OperatorName,
    Progress,
    TraceOptions,
    check_choice,
)
from kenian.curvature.preconditioner import (
    Optimizers,
    Preconditioner,
    UnknownPreconditionerError,
    is_optimizer,
    read_preconditioner,
)
from kenian.curvature.problem import Problem, ProblemOptions
from kenian.curvature.spectrum.eigenvalues import Eigenvalues, find_eigenvalues
from kenian.curvature.trace import estimate_problem_trace
from kenian.objective import LossFn, Objective, get_trainable_parameters

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

_SERIES = ("sharpness", "preconditioned_sharpness")
# A random start can barely overlap the top eigenvector, and the solver then stops at the second
# eigenvalue. The probability of that is proportional to `rtol`: a few percent at 1e-2.
_MAX_COLD_START_RTOL = 1e-3


@dataclass(frozen=True, kw_only=True)
class CurvatureRecord:
    """One measurement of a `CurvatureMonitor`.

    Attributes:
        step: The `step` passed to `measure`, or the measurement's index.
        sharpness: The top eigenvalue of the curvature matrix H.
        preconditioned_sharpness: The top eigenvalue of P^-½ H P^-½, or None without a P.
        stability_threshold: The preconditioned sharpness above which the optimizer's full-batch
            steps diverge at its current learning rate: 2 / lr for gradient descent, and 38 / lr
            for Adam with β₁ = 0.9. None unless P was read from an optimizer.
        trace: The trace of H with `trace=True`, and otherwise None.
        trace_stderr: The standard error of `trace` from probe noise.
        loss: The loss on the monitor's batches.
        products: The Hessian-vector products that this measurement took.
        converged: False if `budget` ran out before `rtol` was reached.
    """

    step: int
    sharpness: float
    preconditioned_sharpness: float | None = None
    stability_threshold: float | None = None
    trace: float | None = None
    trace_stderr: float | None = None
    loss: float | None
    products: float
    seconds: float
    converged: bool
    notes: tuple[str, ...] = ()


class CurvatureMonitor:
    """Measures sharpness repeatedly on fixed batches, starting from the previous eigenvectors.

    The model runs in its current mode. Its weights, gradients and buffers, the optimizer's state
    and the global random state are not changed, so training is the same bit for bit.

    Args:
        batches: Read once, at construction.
        optimizer: An optimizer or a list of them, from which P and the stability threshold are
            read: Adam, AdamW, `Kenian`, RMSprop, Adagrad, SGD, or another with the same state. For
            any other, and before the first step, the record has neither, and `notes` says why.
        preconditioner: P for other optimizers, as in `top_eigenvalues`.
        trace: Also estimate the trace, with 32 more products.
        rtol: The residual at which an eigenvalue has converged, as a fraction of it. The value's
            error is usually about `rtol` squared. The first measurement uses at most 1e-3.
        budget: The maximum number of products for each eigenvalue.
        progress: Called often with the fraction done of the current solve. It may raise to cancel.
        **options: These and the other arguments are those of `estimate_trace`.

    Raises:
        TypeError: If `optimizer` is not one, or is given together with `preconditioner`.

    Examples:
        >>> import torch
        >>> model, batch = nn.Linear(1, 1, bias=False), (torch.ones(4, 1), torch.zeros(4, 1))
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> record = CurvatureMonitor(model, nn.MSELoss(), batch, optimizer=optimizer).measure()
        >>> round(record.sharpness, 3), record.stability_threshold
        (2.0, 20.0)
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFn | None,
        batches: Iterable[Any],
        *,
        optimizer: Optimizers | None = None,
        preconditioner: Preconditioner | None = None,
        trace: bool = False,
        operator: OperatorName = "hessian",
        rtol: float = 1e-2,
        budget: int = 200,
        seed: int = 0,
        progress: Callable[[float], None] | None = None,
        **options: Unpack[ProblemOptions],
    ) -> None:
        check_choice("operator", operator, get_args(OperatorName.__value__))
        if unknown := options.keys() - ProblemOptions.__optional_keys__:
            raise TypeError(f"CurvatureMonitor got an unexpected keyword {min(unknown)!r}")
        if optimizer is not None and preconditioner is not None:
            raise TypeError("pass either `optimizer` or `preconditioner`, not both")
        if optimizer is not None and not is_optimizer(optimizer):
            raise TypeError(f"optimizer must have `param_groups`; got {type(optimizer).__name__}")
        self.records: list[CurvatureRecord] = []
        self._model, self._loss_fn, self._operator = model, loss_fn, operator
        self._preconditioner = preconditioner if optimizer is None else optimizer
        self._estimates_trace, self._rtol, self._budget = trace, rtol, budget
        self._seed, self._progress, self._options = int(seed), progress, options
        self._create_estimator_options(rtol)  # validates `rtol` and `budget`
        if isinstance(subset := options.get("parameters"), Iterator):
            options["parameters"] = list(subset)
        objective = Objective(model, loss_fn)
        device = next(iter(get_trainable_parameters(objective.model).values())).device
        self._batches = store_batches(
            batches, objective.loss_fn, device, options.get("dropout_seed", 0)
        )
        self._route: Route | None = None
        self._eigenvectors: dict[str, Tensor] = {}

    def measure(
        self, step: int | None = None, *, optimizer: Optimizers | None = None
    ) -> CurvatureRecord:
        """Measure at the current weights, append the record to `records`, and return it.

        Args:
            step: The record's position on the run. The default is the measurement's index.
            optimizer: Replaces the constructor's `optimizer` for this measurement.

        Raises:
            UnsupportedModelError: If no second derivative of the model passes the check.
            ValueError: If the loss or its curvature is not finite.
        """
        start_time = time.perf_counter()
        preconditioner = self._preconditioner if optimizer is None else optimizer
        heartbeat = Progress(self._progress).send_heartbeat
        problem = Problem(
            self._model, self._loss_fn, self._batches, heartbeat=heartbeat, **self._options
        )
        with problem, problem.activate():
            self._route = find_route(
                problem, self._operator, try_linearized=True, previous=self._route
            )
            matrix = ModelOperator(problem, self._operator, self._route)
            top = self._find_top_eigenvalue("sharpness", matrix)
            values, notes = {"sharpness": float(top.values[0])}, [*top.notes]
            converged, threshold = top.converged, None
            preconditioned: Operator | None = None
            if is_optimizer(preconditioner):
                try:
                    roots, threshold = read_preconditioner(preconditioner, problem.model_parameters)
                except UnknownPreconditionerError as error:
                    notes.append(f"No preconditioned sharpness: {error}.")
                else:
                    if all(isinstance(root, float) and root == 1 for root in roots.values()):
                        values["preconditioned_sharpness"] = values["sharpness"]
                    else:
                        preconditioned = PreconditionedOperator(matrix, roots)
            elif preconditioner is not None:
                preconditioned = apply_preconditioner(matrix, preconditioner)
            if preconditioned is not None:
                top = self._find_top_eigenvalue("preconditioned_sharpness", preconditioned)
                values["preconditioned_sharpness"] = float(top.values[0])
                converged &= top.converged
            products: float = matrix.products
            del matrix, preconditioned  # frees their graphs
            if self._estimates_trace:
                progress = Progress(self._progress)
                trace_options = TraceOptions(
                    method="auto", budget=None, rtol=None, seed=self._seed, progress=progress
                )
                trace = estimate_problem_trace(problem, self._operator, trace_options, self._route)
                values |= {"trace": trace.value, "trace_stderr": trace.stderr}
                products += trace.products
        record = CurvatureRecord(
            step=len(self.records) if step is None else int(step),
            stability_threshold=threshold,
            loss=top.loss,
            products=products,
            seconds=time.perf_counter() - start_time,
            converged=converged,
            notes=tuple(notes),
            **values,
        )
        self.records.append(record)
        return record

    def to_dataframe(self) -> "pd.DataFrame":
        """Return `records` as a pandas data frame, with one row for each measurement."""
        import pandas as pd

        columns = [field.name for field in fields(CurvatureRecord)]
        return pd.DataFrame([asdict(record) for record in self.records], columns=columns)

    def plot(self, axes: "Axes | None" = None) -> "Axes":
        """Draw both sharpnesses and the stability threshold by step, and return the axes."""
        if not self.records:
            raise ValueError("the monitor has no records; call measure() first")
        steps = [record.step for record in self.records]
        thresholds = [record.stability_threshold for record in self.records]
        series: dict[str, list[float | None]] = {}
        for name in _SERIES:
            values = [getattr(record, name) for record in self.records]
            if any(value is not None for value in values) and values not in series.values():
                series[name.replace("_", " ")] = values
        threshold = thresholds if any(thresholds) else None
        return plotting.plot(
            lambda axes: plotting.draw_sharpness(axes, steps, series, threshold), axes
        )

    def state_dict(self) -> dict[str, Any]:
        """Return the records and the warm start, as tensors and plain values."""
        records = [asdict(record) for record in self.records]
        return {"records": records, "eigenvectors": dict(self._eigenvectors)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore a `state_dict`, so that later measurements repeat those of the saved monitor."""
        self.records = [CurvatureRecord(**record) for record in state["records"]]
        self._eigenvectors = dict(state["eigenvectors"])

    def close(self) -> None:
        """Delete the temporary files of batches that did not fit in memory, and the warm start."""
        self._batches.close()
        self._eigenvectors.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _create_estimator_options(self, rtol: float) -> EstimatorOptions:
        seed, progress = self._seed + len(self.records), Progress(self._progress)
        return EstimatorOptions(budget=self._budget, rtol=rtol, seed=seed, progress=progress)

    def _find_top_eigenvalue(self, series: str, matrix: Operator) -> Eigenvalues:
        previous = self._eigenvectors.get(series, ())
        # Freezing or unfreezing parameters changes the matrix's size.
        start = [vector for vector in previous if len(vector) == matrix.size]
        rtol = self._rtol if start else min(self._rtol, _MAX_COLD_START_RTOL)
        options = self._create_estimator_options(rtol)
        top = find_eigenvalues(matrix, 1, 1, options, initial_vectors=start)
        self._eigenvectors[series] = top.vectors
        return top
