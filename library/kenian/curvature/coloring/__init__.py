"""Colorings in which coordinates within a distance of each other in a graph differ."""

from kenian.curvature.coloring.architecture import color_architecture
from kenian.curvature.coloring.choice import build_named_coloring, build_user_coloring
from kenian.curvature.coloring.greedy import Coloring, color_graph
from kenian.curvature.coloring.lattice import color_chain, color_grid
from kenian.curvature.coloring.pilot import color_pilot

__all__ = [
    "Coloring",
    "build_named_coloring",
    "build_user_coloring",
    "color_architecture",
    "color_chain",
    "color_graph",
    "color_grid",
    "color_pilot",
]
