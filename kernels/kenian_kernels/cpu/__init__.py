"""The fused update for the CPU, compiled by Numba."""
