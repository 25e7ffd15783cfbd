"""XTrace's small linear algebra: the leave-one-out estimates, and their true variance.

The estimates share probes, so they are correlated and their spread alone understates the error.
Since an estimate's error has mean zero over its own probe, the covariance of estimates i and j is
the expected product of two changes: of i when j's probe leaves its sketch, and of j when i's does.
"""

from dataclasses import dataclass, replace

import numpy as np

from kenian.curvature.intervals import DEFLATED_SKEWNESS, Floats, Noise, estimate_mean_noise

# Any P that ignores the probe left out is unbiased. A ridge keeps P defined at every rank.
_RIDGE = 1e-9


@dataclass(frozen=True, kw_only=True)
class InnerProducts:
    """For probes Ω with AΩ = QC and Z = AQ: C, and by block each ωᵀAω, QᵀQ, QᵀZ, ΩᵀQ and ΩᵀZ."""

    coefficients: Floats
    forms: Floats
    basis_basis: Floats
    basis_images: Floats
    probes_basis: Floats
    probes_images: Floats


def estimate_leave_one_out(sketch: InnerProducts, width: int) -> tuple[Floats, Floats, Noise]:
    """Return block traces, their variances and the total's noise, from `width` probes."""
    projectors, removals = _compute_projectors(sketch.coefficients[:, :width])
    probes_basis, probes_images = sketch.probes_basis[:, :width], sketch.probes_images[:, :width]
    core = sketch.basis_images.sum(0)
    core = (core + core.T) / 2
    probes, images = probes_basis.sum(0), probes_images.sum(0)

    projected = np.einsum("iab,ib->ia", projectors, probes)
    residual_images = images - projected @ core
    estimates = (
        2 * np.tensordot(projectors, sketch.basis_images, ((1, 2), (1, 2)))
        - np.tensordot(projectors @ core @ projectors, sketch.basis_basis, ((1, 2), (1, 2)))
        + sketch.forms[:, :width].T
        - np.einsum(
            "pia,ia->ip", probes_basis, np.einsum("iab,ib->ia", projectors, residual_images)
        )
        - np.einsum("pia,ia->ip", probes_images, projected)
    )

    removal_images = removals @ core
    curvature = (removal_images * removals).sum(2)
    overlap = np.einsum("ija,ia->ij", removals, probes)
    changes = (
        2 * (removal_images * (removals @ projectors)).sum(2)
        + curvature * (overlap**2 - 2 - np.square(removals).sum(2))
        + 2 * overlap * np.einsum("ija,ia->ij", removals, residual_images)
    )
    covariance = max(0.0, float((changes * changes.T).sum()) / (width * (width - 1)))

    noise = estimate_mean_noise(estimates.sum(1, keepdims=True), DEFLATED_SKEWNESS)
    inflation = 1 + covariance / noise.variance if noise.variance else 1.0
    block_variances = inflation * estimates.var(0, ddof=1) / width
    return estimates.mean(0), block_variances, replace(noise, variance=noise.variance + covariance)


def _compute_projectors(coefficients: Floats) -> tuple[Floats, Floats]:
    """Return in the basis Q the projector Mᵢ without probe i, and uᵢⱼ.

    Mᵢ - uᵢⱼuᵢⱼᵀ is the projector without probes i and j.
    """
    rank, width = coefficients.shape
    scaled = coefficients / (np.linalg.norm(coefficients) or 1.0)
    left, values, right = np.linalg.svd(scaled)
    inverses = 1 / (np.pad(values**2, (0, width - len(values))) + _RIDGE)
    precision = (right.T * inverses) @ right  # K = (CᵀC + ridge)⁻¹
    common_rank = min(rank, width)
    duals = (right[:common_rank].T * (values * inverses[:common_rank])) @ left[
        :, :common_rank
    ].T  # rows of KCᵀ
    diagonal = precision.diagonal()
    projectors = scaled @ duals - duals[:, :, None] * duals[:, None, :] / diagonal[:, None, None]
    regression_weights = precision / diagonal[:, None]
    schur_diagonal = np.maximum(diagonal - regression_weights * precision, 1 / (1 + _RIDGE))
    removals = (duals - regression_weights[:, :, None] * duals[:, None, :]) / np.sqrt(
        schur_diagonal
    )[:, :, None]
    return projectors, removals
