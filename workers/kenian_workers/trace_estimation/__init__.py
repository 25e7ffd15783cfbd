"""Trace jobs: train a model, estimate a trace, and compare the methods."""

from kenian_workers.trace_estimation.run import run_trace_estimation

__all__ = ["run_trace_estimation"]
