"""A call releases its references on return, without waiting for the garbage collector.

Otherwise graphs pile up, and a process group that outlives the interpreter aborts the process.
"""

import gc
import weakref
from contextlib import suppress
from functools import partial

import pytest

from kenian import estimate_diagonal, estimate_trace, spectral_density, top_eigenvalues
from kenian.curvature import UnsupportedModelError
from tests.library.curvature.dense import compute_cross_entropy, create_small_problem

CALLS = {
    **{
        method: partial(estimate_trace, method=method)
        for method in ("auto", "structured", "hutchinson", "coloring", "xtrace", "exact")
    },
    "diagonal": estimate_diagonal,
    "eigenvalues": partial(top_eigenvalues, k=2),
    "density": partial(spectral_density, steps=4, probes=1),
}


class SingleRankGroup:
    """The minimal interface of a process group with one rank."""

    def rank(self):
        return 0

    def size(self):
        return 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tied", "batchnorm"])
@pytest.mark.parametrize("call", CALLS)
def test_no_reference_cycle_keeps_the_process_group(call, kind):
    model, batches = create_small_problem(kind)
    group = SingleRankGroup()
    group_reference = weakref.ref(group)
    gc.disable()
    try:
        with suppress(UnsupportedModelError):  # an error must release them too
            CALLS[call](model, compute_cross_entropy, batches, process_group=group)
        del group
        assert group_reference() is None
    finally:
        gc.enable()
