"""The largest or smallest eigenvalues, with their vectors and with bounds on their errors."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Unpack

import numpy as np
import torch
from scipy.linalg import eigh_tridiagonal
from torch import Tensor

from kenian import plotting
from kenian.curvature.driver import finish_estimate
from kenian.curvature.intervals import bound_rounding_error
from kenian.curvature.operators.base import Operator, flatten_vector
from kenian.curvature.operators.factory import open_operator
from kenian.curvature.options import (
    EstimatorOptions,
    OperatorName,
    Progress,
    check_choice,
    check_integer,
)
from kenian.curvature.preconditioner import Preconditioner
from kenian.curvature.problem import ProblemOptions
from kenian.curvature.result import Estimate, get_layer_name
from kenian.curvature.spectrum.krylov import KrylovBasis
from kenian.curvature.spectrum.lanczos import fill_start_vector, iterate_lanczos
from kenian.curvature.spectrum.search import EigenvalueSearch, compute_tolerances, report_progress
from kenian.curvature.spectrum.vector_storage import allocate_offloaded_vectors
from kenian.objective import LossFn

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DEFAULT_CAPACITY = 48
_MIN_SPARE_VECTORS = 5  # with fewer beyond k, restarts cost most of Lanczos's speed


@dataclass(frozen=True, kw_only=True)
class Eigenvalues(Estimate):
    """`values` are the most extreme first, and an eigenvalue lies within `residuals` of each.

    The rows of `vectors` are orthonormal, and run over the parameters in the order of `shapes`.
    They are on the CPU if the Lanczos vectors did not fit in `memory`, and absent if not requested.
    """

    values: Tensor
    residuals: Tensor
    vectors: Tensor = field(repr=False)
    shapes: dict[str, tuple[int, ...]] = field(repr=False)

    @property
    def per_parameter(self) -> dict[str, Tensor]:
        """Each parameter's block of the vectors, with shape (k, *shape)."""
        blocks = self.vectors.split([math.prod(shape) for shape in self.shapes.values()], 1)
        pairs = zip(self.shapes.items(), blocks, strict=True)
        return {name: block.reshape(len(block), *shape) for (name, shape), block in pairs}

    @property
    def per_layer(self) -> dict[str, list[float]]:
        """Each module's fraction of each vector's squared norm."""
        fractions: dict[str, Any] = defaultdict(float)
        for name, block in self.per_parameter.items():
            fractions[get_layer_name(name)] += block[..., None].flatten(1).square().sum(1).cpu()
        return {layer: fraction.tolist() for layer, fraction in fractions.items()}

    def plot(self, axes: "Axes | None" = None) -> "Axes":
        """Draw the values by rank on `axes` or a new figure, and return the axes."""
        values = self.values.tolist()
        return plotting.plot(lambda axes: plotting.draw_eigenvalues(axes, values), axes)


def top_eigenvalues(
    model: Any,
    loss_fn: LossFn | None = None,
    batches: Iterable[Any] | None = None,
    k: int = 1,
    *,
    operator: OperatorName = "hessian",
    preconditioner: Preconditioner | None = None,
    initial_vectors: Any = None,
    which: Literal["largest", "smallest"] = "largest",
    vectors: bool = True,
    rtol: float = 1e-3,
    budget: int = 1000,
    seed: int = 0,
    progress: Callable[[float], None] | None = None,
    **options: Unpack[ProblemOptions],
) -> Eigenvalues:
    """Compute the `k` largest or smallest eigenvalues of the curvature, with multiplicity.

    Args:
        model: The model. Or, without `loss_fn` and `batches`, a symmetric operator of your own: a
            dense or sparse matrix, a SciPy `LinearOperator`, or any object with `shape` and `@`.
        preconditioner: Use P^-½ H P^-½. P is read from an optimizer or a list of them, or given as
            its diagonal (flat or `{name: tensor}`), or as a function that applies P^-½ to
            `{name: tensor}`. The eigenvectors are those of that symmetric matrix.
        initial_vectors: Approximate eigenvectors to start from, such as an earlier result's
            `vectors`: one vector, or a sequence of them.
        which: By signed value, so `smallest` gives the most negative.
        vectors: False omits the eigenvectors. One value then needs only three vectors of memory.
        rtol: Stop once each residual is this fraction of its value, or of 1% of the matrix's norm
            if that is larger.
        budget: The maximum number of products. If they do not suffice, `converged` is false.
        **options: These and the other arguments are those of `estimate_trace`.

    Returns:
        The eigenvalues, their residuals and their vectors.

    Raises:
        UnsupportedModelError: If no second derivative of the model passes the check.
        ValueError: If an argument is out of range, or does not match the parameters' shapes.

    Examples:
        >>> model, batch = torch.nn.Linear(2, 1, bias=False), (torch.eye(2), torch.zeros(2, 1))
        >>> diagonal = torch.tensor([1.0, 0.25])
        >>> top = top_eigenvalues(model, torch.nn.MSELoss(), batch, preconditioner=diagonal)
        >>> round(top.values.item(), 3)
        4.0
    """
    check_integer("k", k, 1)
    check_integer("budget", budget, k)
    check_choice("which", which, ("largest", "smallest"))
    estimator_options = EstimatorOptions(
        budget=budget, rtol=rtol, seed=int(seed), progress=Progress(progress)
    )
    sign = 1 if which == "largest" else -1
    with open_operator(
        model,
        loss_fn,
        batches,
        operator,
        preconditioner,
        options,
        estimator_options.progress.send_heartbeat,
    ) as matrix:
        start = _read_initial_vectors(initial_vectors, matrix)
        return finish_estimate(
            find_eigenvalues(matrix, k, sign, estimator_options, vectors, start), estimator_options
        )


def find_eigenvalues(
    operator: Operator,
    k: int,
    sign: int,
    estimator_options: EstimatorOptions,
    vectors: bool = True,
    initial_vectors: Iterable[Tensor] = (),
) -> Eigenvalues:
    """Find the `k` largest eigenvalues of `sign` times `operator`, and return them unscaled."""
    if k > operator.size:
        raise ValueError(f"k is {k}, but the matrix has only {operator.size} rows")
    full_capacity = min(max(_DEFAULT_CAPACITY, 4 * k), operator.size + 2)
    capacity = min(
        operator.count_fitting_probes(1) - 1, full_capacity
    )  # a product needs one more vector
    if k == 1 and not vectors and capacity < full_capacity:
        return _find_value_without_basis(operator, sign, estimator_options, initial_vectors)
    notes = []
    if is_offloaded := capacity < min(k + _MIN_SPARE_VECTORS, full_capacity):
        capacity = min(2 * (k + _MIN_SPARE_VECTORS), full_capacity)
        rows, location = allocate_offloaded_vectors(operator, capacity)
        notes.append(f"{capacity} Lanczos vectors exceed half of `memory`, and were {location}.")
    else:
        rows = operator.prototype.new_empty(capacity, operator.size)
    operator.reserve_vectors(3 if is_offloaded else capacity + 1)
    basis = KrylovBasis(operator, sign, rows, estimator_options.seed)
    search = EigenvalueSearch(basis, k, estimator_options)
    converged = search.run(initial_vectors)
    values, _, residuals = basis.compute_ritz_pairs()
    eigenvectors = rows.new_empty(0, operator.size)
    if vectors:
        basis.restart(k)
        eigenvectors = rows[:k].clone()
    rounding = bound_rounding_error(np.array([basis.norm]), operator.epsilon)
    return Eigenvalues(
        values=torch.from_numpy(sign * values[:k]),
        residuals=torch.from_numpy(np.linalg.norm(residuals[:, :k], axis=0) + rounding),
        vectors=eigenvectors,
        shapes=operator.shapes,
        products=operator.products,
        converged=converged,
        loss=operator.loss,
        notes=(*operator.notes, *notes, *search.notes),
    )


def _read_initial_vectors(initial_vectors: Any, operator: Operator) -> list[Tensor]:
    if initial_vectors is None:
        return []
    if isinstance(initial_vectors, Mapping) or getattr(initial_vectors, "ndim", 2) < 2:
        initial_vectors = [initial_vectors]
    return [
        flatten_vector(vector, operator.shapes, f"initial_vectors[{index}]")
        for index, vector in enumerate(initial_vectors)
    ]


def _find_value_without_basis(
    operator: Operator,
    sign: int,
    estimator_options: EstimatorOptions,
    initial_vectors: Iterable[Tensor],
) -> Eigenvalues:
    """Find the extreme value by the three-term recurrence, which never has to restart.

    Its vectors lose orthogonality only along Ritz vectors that have converged (Paige, 1980), so
    until then the tridiagonal matrix gives the first value's true residual.
    """
    prototype, epsilon, seed = operator.prototype, operator.epsilon, estimator_options.seed
    operator.reserve_vectors(4)
    # The start vector has no name here, so that its memory is freed after two steps.
    for [(diagonal, off_diagonal)] in iterate_lanczos(
        operator,
        fill_start_vector(prototype.new_empty(operator.size), seed, 0, initial_vectors)[None],
        estimator_options.max_products,
    ):
        last = len(diagonal) - 1
        value, ritz = eigh_tridiagonal(sign * diagonal, off_diagonal[:-1], False, "i", (last, last))
        norm, residual = np.hypot(diagonal, off_diagonal).max(), off_diagonal[-1] * np.abs(ritz[-1])
        error_ratio = (
            residual / compute_tolerances(value, norm, epsilon, estimator_options)
        ).item()
        if error_ratio <= 1:
            break
        report_progress(error_ratio, epsilon, estimator_options)
    return Eigenvalues(
        values=torch.from_numpy(sign * value),
        residuals=torch.from_numpy(residual + bound_rounding_error(np.array([norm]), epsilon)),
        vectors=prototype.new_empty(0, operator.size),
        shapes=operator.shapes,
        products=operator.products,
        converged=error_ratio <= 1,
        loss=operator.loss,
        notes=tuple(operator.notes),
    )
