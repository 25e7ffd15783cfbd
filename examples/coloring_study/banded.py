"""Coloring on matrices of bandwidth 3: variance by distance, and its fall as 1/M in M sweeps."""

import numpy as np
from study import print_table

from kenian.curvature import estimate_matrix_trace

SIZE, BANDWIDTH, PRODUCTS, SEEDS = 200, 3, 24, 500
DISTANCES = range(BANDWIDTH + 1)


def create_banded_matrix(decay: float) -> np.ndarray:
    """Return a symmetric matrix whose normal entries shrink by `decay` with each diagonal."""
    random = np.random.default_rng(0)
    upper = sum(np.diag(decay**k * random.normal(size=SIZE - k), k) for k in DISTANCES)
    return upper + upper.T


def compute_squared_error(matrix: np.ndarray, distance: int, sweeps: int) -> float:
    options = {"method": "coloring", "distance": distance, "budget": sweeps * (distance + 1)}
    values = [estimate_matrix_trace(matrix, seed=seed, **options).value for seed in range(SEEDS)]
    return float(np.mean(np.square(np.array(values) - matrix.trace())))


def predict_variance(matrix: np.ndarray, distance: int, sweeps: int) -> float:
    """Return 2 Σ A_ij² over ordered pairs of one color, which lie a multiple of d + 1 apart."""
    offsets = range(distance + 1, SIZE, distance + 1)
    return float(4 * sum(np.square(matrix.diagonal(k)).sum() for k in offsets) / sweeps)


def compare_distances(matrix: np.ndarray) -> list[str]:
    """Return the measured variances at equal products, with the predicted ones in brackets."""
    measured, predicted = (
        np.array([variance(matrix, d, PRODUCTS // (d + 1)) for d in DISTANCES])
        for variance in (compute_squared_error, predict_variance)
    )
    return [
        f"{measured[d] / measured[0]:.2f} ({predicted[d] / predicted[0]:.2f})" for d in DISTANCES
    ]


def main() -> None:
    matrices = {
        "equal diagonals": create_banded_matrix(1.0),
        "each diagonal 0.7 of the last": create_banded_matrix(0.7),
    }
    print_table(
        ["variance / Hutchinson's (predicted)", *(f"d = {d}" for d in DISTANCES)],
        [[name, *compare_distances(matrix)] for name, matrix in matrices.items()],
    )
    matrix, counts = create_banded_matrix(0.7), (2, 8, 32)
    print_table(
        ["M × variance / one sweep's predicted variance", *(f"M = {m}" for m in counts)],
        [
            [f"d = {d}"]
            + [
                f"{m * compute_squared_error(matrix, d, m) / predict_variance(matrix, d, 1):.2f}"
                for m in counts
            ]
            for d in range(BANDWIDTH)
        ],
    )


if __name__ == "__main__":
    main()
