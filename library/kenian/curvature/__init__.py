"""Curvature matrices of a loss: their products, traces and spectra, with error bars."""

from kenian.curvature.diagonal import DiagonalEstimate, estimate_diagonal
from kenian.curvature.errors import UnsupportedModelError
from kenian.curvature.landscape import LossLandscape, compute_loss_landscape
from kenian.curvature.linear_operator import CurvatureOperator, curvature_operator
from kenian.curvature.monitor import CurvatureMonitor, CurvatureRecord
from kenian.curvature.penalty import trace_penalty
from kenian.curvature.result import RunningEstimate, TraceEstimate
from kenian.curvature.spectrum.density import SpectralDensity, spectral_density
from kenian.curvature.spectrum.eigenvalues import Eigenvalues, top_eigenvalues
from kenian.curvature.trace import estimate_matrix_trace, estimate_trace

__all__ = [
    "CurvatureMonitor",
    "CurvatureOperator",
    "CurvatureRecord",
    "DiagonalEstimate",
    "Eigenvalues",
    "LossLandscape",
    "RunningEstimate",
    "SpectralDensity",
    "TraceEstimate",
    "UnsupportedModelError",
    "compute_loss_landscape",
    "curvature_operator",
    "estimate_diagonal",
    "estimate_matrix_trace",
    "estimate_trace",
    "spectral_density",
    "top_eigenvalues",
    "trace_penalty",
]
