from dataclasses import replace

import pytest
import torch
from torch import distributed

from kenian_schemas.catalog import Choice
from kenian_schemas.trace_tasks import Estimator
from kenian_workers.context import Context
from kenian_workers.trace_estimation import run_trace_estimation
from tests.library.gloo import run_on_ranks
from tests.workers.trace_estimation.test_run_tracing import create_task

TEXT = Choice(name="text-gpt", settings={"steps": 2, "width": 8, "depth": 1, "context": 8})
TASKS = [
    replace(create_task(samples=5, budget=12, diagonal=True), workload=TEXT),
    replace(create_task(samples=5, rtol=0.03), workload=TEXT),
    create_task(
        steps=3, samples=1, checkpoints=2, eigenvalues=2, estimator=Estimator(method="xtrace")
    ),
    create_task(
        budget=8, estimator=Estimator(method="coloring"), compare=[Estimator(method="hutch++")]
    ),
]


def summarize_outcome(outcome):
    numbers = [outcome.value, outcome.stderr, outcome.products, *outcome.per_parameter.values()]
    if outcome.diagonal:
        numbers += [*outcome.diagonal.whole.percentiles, outcome.diagonal.whole.stderr]
    return numbers + (outcome.eigenvalues.values if outcome.eigenvalues else [])


def run_rank(rank, directory):
    context = Context(group=distributed.group.WORLD)
    torch.save(
        [summarize_outcome(run_trace_estimation(task, context)) for task in TASKS],
        directory / str(rank),
    )


@pytest.mark.slow
def test_the_number_of_ranks_does_not_change_an_estimate(tmp_path):
    run_on_ranks(run_rank, tmp_path)
    single_rank = [run_trace_estimation(task, Context()) for task in TASKS]
    for outcome in single_rank[:2]:
        assert (outcome.method, outcome.stderr > 0) == ("structured", True)
    assert len(single_rank[1].convergence) > 1
    low, high = single_rank[1].interval
    assert high - low < 0.061 * abs(single_rank[1].value)
    for rank in range(2):
        for actual, expected in zip(torch.load(tmp_path / str(rank)), single_rank, strict=True):
            assert actual == pytest.approx(summarize_outcome(expected), rel=1e-4, abs=1e-6)
