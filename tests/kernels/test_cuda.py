import pytest
import torch

from kenian_kernels.gpu import cuda_launch
from tests.kernels.problem import (
    NEEDS_NVCC,
    Backend,
    Problem,
    assert_bitwise_equal,
    check_staged_steps,
    make_settings,
)

parametrize_gpu_backends = pytest.mark.parametrize(
    "name", ["triton", pytest.param("cuda", marks=NEEDS_NVCC)]
)


@pytest.mark.slow
def test_the_library_builds_for_both_architectures_and_reaches_the_cuda_runtime(nvcc, tmp_path):
    target = tmp_path / "update.so"
    cuda_launch.build_library(target, [(8, 0), (9, 0)])
    assert b"sm_80" in target.read_bytes()
    assert b"sm_90" in target.read_bytes()
    invalid_device = 9999
    error = cuda_launch.load_library(target).kenian_launch(
        0, 0, *[None] * 5, 0, 1, 1, 1, invalid_device, 0
    )
    assert b"driver" in error or b"device" in error


def test_a_missing_nvcc_raises(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(RuntimeError, match="needs nvcc"):
        cuda_launch.build_library(tmp_path / "update.so", [(9, 0)])


def make_large_problem(name):
    return Problem(Backend(name, "cuda"), [[make_settings(clip=1.0)] * 2], sizes=(2**22, 5, 70_001))


@pytest.mark.gpu
def test_auto_selects_triton_on_a_gpu():
    assert make_large_problem("auto").run().update.backend == "triton"


@pytest.mark.gpu
@parametrize_gpu_backends
def test_runs_give_the_same_bits_also_on_another_stream(name):
    expected, problem = make_large_problem(name).run(20).get_tensors(), make_large_problem(name)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_bitwise_equal(problem.run(20).get_tensors(), expected)


@pytest.mark.gpu
@parametrize_gpu_backends
def test_steps_are_asynchronous_and_give_the_same_result(name):
    expected, problem = make_large_problem(name).run(5), make_large_problem(name).run(1)
    torch.cuda.synchronize()
    torch.cuda._sleep(2 * 10**9)  # clock cycles: about a second
    sleep_event = torch.cuda.current_stream().record_event()
    for step in range(1, 5):
        problem.update(problem.grads, [step + 2, step + 3, step + 4], problem.settings)
    assert not sleep_event.query()
    assert_bitwise_equal(problem.get_tensors(), expected.get_tensors())


@pytest.mark.gpu
@parametrize_gpu_backends
def test_graph_replays_give_the_same_bits_as_eager_steps(name):
    def capture_graph(update, grads):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            update.execute(grads)
        return graph.replay

    check_staged_steps(Backend(name, "cuda"), capture_graph)
