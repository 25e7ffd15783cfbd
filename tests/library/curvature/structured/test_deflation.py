"""Deflated probing, on matrices whose traces and spectra are known."""

import pytest
import torch

from kenian.curvature.structured.deflation import Deflation
from kenian.curvature.structured.draws import RandomSource

SIZE, SAMPLES = 200, 40


def create_symmetric_matrix(eigenvalues):
    torch.manual_seed(0)
    eigenvectors = torch.linalg.qr(torch.randn(SIZE, SIZE)).Q
    return eigenvectors * eigenvalues @ eigenvectors.T


def estimate_traces(matrix, products, memory=1 << 30):
    """Return a trace estimate and its variance for each of `SAMPLES` copies of `matrix`."""
    prototype = torch.empty(SAMPLES, SIZE)
    deflation = Deflation(
        lambda vectors: vectors @ matrix, prototype, products, RandomSource(0, matrix), memory
    )
    exact = [(vectors * images).sum(2).double() for vectors, images in deflation.iterate_basis()]
    probed = torch.cat(
        [(vectors * images).sum(2) for vectors, images in deflation.iterate_probes()], 1
    )
    assert sum(block.shape[1] for block in [*exact, probed]) == products
    return sum(block.sum(1) for block in exact) + probed.mean(1), probed.var(1) / probed.shape[1]


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
@pytest.mark.parametrize("products", [20, 150])
def test_a_low_rank_trace_is_exact_when_the_basis_exceeds_the_rank(products, scale):
    eigenvalues = torch.zeros(SIZE)
    eigenvalues[:3] = torch.tensor([5.0, -2.0, 1.0]) * scale
    values, _ = estimate_traces(create_symmetric_matrix(eigenvalues), products)
    assert (values / scale).tolist() == pytest.approx([4.0] * SAMPLES, rel=1e-4)


@pytest.mark.parametrize("skew", [0.0, 0.02])
def test_deflation_is_unbiased_and_reduces_variance_on_a_decaying_spectrum(skew):
    matrix = create_symmetric_matrix((-1.0) ** torch.arange(SIZE) / torch.arange(1, SIZE + 1))
    hutchinson_variance = 2 * float(matrix.square().sum() - matrix.diagonal().square().sum()) / 100
    perturbation = skew * torch.randn(SIZE, SIZE) / SIZE**0.5
    values, variances = estimate_traces(matrix + perturbation - perturbation.T, 100)
    assert abs(values.mean() - matrix.trace()) < 4 * (variances.mean() / SAMPLES).sqrt()
    assert variances.mean() < hutchinson_variance / 8


def test_without_memory_for_a_basis_the_variance_is_that_of_plain_probes():
    matrix = create_symmetric_matrix(torch.linspace(-1, 2, SIZE))
    hutchinson_variance = 2 * float(matrix.square().sum() - matrix.diagonal().square().sum()) / 50
    assert estimate_traces(matrix, 50, memory=1)[1].mean().item() == pytest.approx(
        hutchinson_variance, rel=0.1
    )
