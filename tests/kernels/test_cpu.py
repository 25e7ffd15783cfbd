from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from kenian_kernels.cpu import launch
from tests.kernels.problem import REFERENCE, Backend, Problem, assert_bitwise_equal, make_settings

CPU = Backend("cpu")


@pytest.fixture
def set_threads():
    original_count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(original_count)


def run_large_problem():
    problem = Problem(
        CPU, [[make_settings(clip=1.0), make_settings(cap=0.0)]], sizes=(70_001, 13, 30_000)
    ).run(3)
    return [*problem.get_tensors(), problem.update.statistics]


def test_results_are_bitwise_equal_for_any_thread_count(set_threads):
    set_threads(1)
    expected = run_large_problem()
    for threads in (2, 3, 5):
        set_threads(threads)
        assert_bitwise_equal(run_large_problem(), expected)


@pytest.mark.skipif(launch._find_gomp_parallel() is None, reason="this PyTorch has no OpenMP")
def test_openmp_uses_pytorchs_thread_count(set_threads, monkeypatch):
    gomp_parallel, thread_counts = launch._find_gomp_parallel(), set()

    def record_launch(worker, job, threads, flags):
        thread_counts.add(threads)
        gomp_parallel(worker, job, threads, flags)

    monkeypatch.setattr(launch, "_find_gomp_parallel", lambda: record_launch)
    for threads in (1, 3):
        set_threads(threads)
        Problem(CPU, [[make_settings()]], sizes=(200_000,)).run()
    assert thread_counts == {3}


def test_concurrent_python_threads_give_the_same_bits(set_threads):
    def run_job(_):
        torch.ones(200_000).exp().sum()
        return run_large_problem()

    set_threads(2)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(run_job, range(6)))
    assert_bitwise_equal(results, [run_large_problem()] * 6)


def test_bfloat16_rounding_matches_pytorch_including_ties_and_special_values():
    problem = Problem(
        CPU, [[make_settings(lr=0.5, decay=0.5, cap=0.0)]], (2**16,), [torch.bfloat16]
    )
    all_values = torch.arange(2**16).to(torch.int16).view(torch.bfloat16)
    problem.slots[0].param.copy_(all_values)
    problem.slots[0].exp_avg.zero_()
    problem.grads[0].zero_()
    expected = (all_values.float() * 0.75).bfloat16()
    assert_close(problem.run().slots[0].param[0], expected, rtol=0, atol=0, equal_nan=True)


setting_rows = st.builds(
    make_settings,
    lr=st.sampled_from([0.0, 1e-4, 0.3]),
    beta1=st.floats(0, 0.99),
    beta2=st.floats(0.5, 0.9999),
    eps=st.sampled_from([0.0, 1e-8, 0.1]),
    decay=st.floats(0, 1),
    cap=st.sampled_from([0.0, 0.01, 2.0]),
    clip=st.sampled_from([0.0, 0.5, 100.0]),
)
setting_tables = st.integers(1, 3).flatmap(
    lambda replicas: st.lists(
        st.lists(setting_rows, min_size=replicas, max_size=replicas), min_size=1, max_size=3
    )
)


@given(setting_tables, st.lists(st.integers(0, 70), min_size=1, max_size=5), st.integers(0, 99))
def test_any_sizes_and_settings_match_the_reference(settings, sizes, seed):
    fused, reference = (
        Problem(b, settings, sizes, [torch.float64], seed).run(2) for b in (CPU, REFERENCE)
    )
    assert_close(fused.get_tensors(), reference.get_tensors(), rtol=1e-11, atol=1e-11)
