"""Matplotlib drawing functions shared by the results' `plot()` methods and the web view.

They take plain numbers. Importing this package imports neither torch nor matplotlib.
"""

from kenian.plotting.curvature import (
    DensityCurve,
    draw_densities,
    draw_diagonal,
    draw_eigenvalues,
    draw_estimates,
    draw_landscape,
    draw_layer_traces,
    draw_sharpness,
    select_largest,
)
from kenian.plotting.figure import plot

__all__ = [
    "DensityCurve",
    "draw_densities",
    "draw_diagonal",
    "draw_eigenvalues",
    "draw_estimates",
    "draw_landscape",
    "draw_layer_traces",
    "draw_sharpness",
    "plot",
    "select_largest",
]
