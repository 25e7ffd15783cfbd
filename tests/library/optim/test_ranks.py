"""Kenian over gloo, on loopback."""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from tests.library.optim.ranks import SCENARIOS, run_training, train_independently

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[3]


def launch_ranks(arguments, world_size):
    """Run one process per rank, and return each one's stdout."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    shared_env = {
        "WORLD_SIZE": str(world_size),
        "GLOO_SOCKET_IFNAME": loopback,
        "OMP_NUM_THREADS": "1",
    }
    with ExitStack() as stack:
        processes = []
        for rank in range(world_size):
            env = {**os.environ, **shared_env, "RANK": str(rank)}
            command = [sys.executable, *arguments]
            process = subprocess.Popen(
                command, cwd=ROOT, env=env, stdout=subprocess.PIPE, text=True
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        outputs = [process.communicate()[0] for process in processes]
        assert [process.returncode for process in processes] == [0] * world_size
    return outputs


def test_ranks_follow_the_single_run_and_stay_identical(tmp_path):
    world_size = 3
    launch_ranks(["-m", "tests.library.optim.ranks", tmp_path], world_size)
    results = [torch.load(tmp_path / f"{rank}.pt") for rank in range(world_size)]
    for scenario in SCENARIOS:
        actual, expected = [result[scenario] for result in results], run_training(scenario)
        if scenario.startswith(("snr", "auto")):
            assert set(expected[3]) == {0, 1}, scenario
        else:
            assert expected[1:3] == ((7, 1) if scenario == "nan on one rank" else (8, 0))
        assert_close(actual, actual[:1] * world_size, rtol=0, atol=0, msg=scenario)
        assert_close(actual[0], expected, rtol=0, atol=1e-9, msg=scenario)
    for rank, result in enumerate(results):
        assert_close(result["independent"], train_independently(rank))
        assert "sharded" in result["fsdp"]
        kenian_error, clipping_error, adamw_error = result["zero"]
        assert "ZeroRedundancyOptimizer" in kenian_error
        assert "ZeroRedundancyOptimizer" in clipping_error
        assert adamw_error is None
    seeds, slices = zip(*(result["dropout"] for result in results), strict=True)
    assert len(set(seeds)) == world_size
    assert_close(slices, slices[:1] * world_size, rtol=0, atol=0)


def test_the_example_trains_to_the_same_weights_on_each_rank(tmp_path):
    outputs = launch_ranks(["examples/train_ddp.py", (tmp_path / "store").as_uri()], 2)
    first, second = (output.splitlines()[-1] for output in outputs)
    assert first == second
    assert float(first.split()[1].rstrip(",")) < 0.5  # the targets' variance is 1.7
    assert float(first.split()[-1]) > 0
