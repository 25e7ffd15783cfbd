"""The worker and its task processes, without a scheduler."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from kenian_schemas.catalog import Choice
from kenian_schemas.tasks import Training, Trial
from kenian_workers.actor import (
    CHUNK_BYTES,
    TaskFailure,
    TaskRequest,
    TaskResult,
    Worker,
    WorkerInfo,
)
from kenian_workers.process.channel import MAX_BUFFERED_CHARACTERS, TaskChannel

GPU_PLUGIN = """
import torch
from kenian_workers import register_optimizer

torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False

@register_optimizer("on-gpu")
def build(model, lr=1e-3):
    assert next(model.parameters()).is_cuda
    return torch.optim.AdamW(model.parameters(), lr=lr)
"""


def create_task(steps, optimizer="kenian", ranks=1):
    return Training(
        workload=Choice(name="friedman-mlp", settings={"steps": steps, "evaluations": 1}),
        optimizer=optimizer,
        trials=[Trial(seed=0, settings={})],
        phase="evaluation",
        packed=False,
        ranks=ranks,
    )


@pytest.fixture
def start_worker(tmp_path):
    workers = []

    def start_worker(rank, gpus=0):
        workers.append(worker := Worker("worker", rank, tmp_path))
        started = worker.start(gpus, 2, {"KENIAN_HOME": str(tmp_path)})
        assert isinstance(started, WorkerInfo), started
        assert started.gpu_error is None
        return worker

    yield start_worker
    for worker in workers:
        worker.close()


@pytest.mark.slow
def test_a_stopped_rank_unblocks_its_peer_and_both_run_the_next_task(start_worker):
    def start_task(run_id, steps):
        address = workers[0].open_group(None)
        request = TaskRequest("job", create_task(steps, ranks=2), address=address)
        return [threads.submit(worker.run_task, run_id, request) for worker in workers]

    with ThreadPoolExecutor() as threads:
        workers = list(threads.map(start_worker, range(2)))
        futures = start_task(1, steps=1_000_000)
        while not (workers[0].take_heartbeat(1, False, False).progress or futures[0].done()):
            time.sleep(0.05)
        workers[0].take_heartbeat(1, False, True)
        stopped, peer = (future.result(timeout=120)[0] for future in futures)
        assert (stopped, type(peer)) == (None, TaskFailure)
        first, second = (future.result(timeout=120)[0] for future in start_task(2, steps=3))
    assert type(first) is type(second) is TaskResult
    assert first.fingerprint == second.fingerprint
    assert first.outcome.trials[0].validation_loss == second.outcome.trials[0].validation_loss


@pytest.mark.gpu
def test_forks_of_the_template_can_each_initialize_cuda(start_worker, tmp_path):
    (path := tmp_path / "plugin.py").write_text(GPU_PLUGIN)
    worker = start_worker(0, gpus=1)
    (scan,) = worker.scan_plugins([str(path)])
    worker.receive_chunk("plugin", scan.plugin.document)
    request = TaskRequest("", create_task(5, "on-gpu"), plugin_files={"optimizer on-gpu": "plugin"})
    results = [worker.run_task(n, replace(request, job=f"job-{n}"))[0] for n in (1, 2)]
    assert [type(result) for result in results] == [TaskResult, TaskResult], results
    first, second = (result.outcome.trials[0] for result in results)
    assert first.error is None
    assert first.validation_loss == second.validation_loss


@pytest.mark.parametrize("seed", range(5))
def test_buffered_output_keeps_its_head_and_tail_and_counts_the_rest(seed):
    generator, channel = random.Random(seed), TaskChannel()
    chunks = [generator.randbytes(generator.randrange(4000 * seed + 9)).hex() for _ in range(12)]
    for chunk in chunks:
        channel.append_output(chunk)
    expected, half = "".join(chunks), MAX_BUFFERED_CHARACTERS // 2
    if (omitted_count := len(expected) - 2 * half) > 0:
        expected = f"{expected[:half]}\n[{omitted_count:,} characters omitted]\n{expected[-half:]}"
    assert channel.take_heartbeat().output == expected
    assert channel.take_heartbeat().output == ""


def test_artifacts_are_sent_completely_before_the_checkpoint(tmp_path):
    channel, contents = TaskChannel(), [b"a" * CHUNK_BYTES, b"b" * 10, b"c" * (CHUNK_BYTES + 1)]
    channel.take_heartbeat(request_checkpoint=True)
    assert channel.is_checkpoint_due()
    savers = [channel.save_artifact, channel.save_artifact, channel.save_checkpoint]
    for save, content in zip(savers, contents, strict=True):
        (path := tmp_path / "file").write_bytes(content)
        save(path)
    heartbeats = [channel.take_heartbeat(request_checkpoint=True) for _ in range(5)]
    artifact_chunks = [heartbeat.artifact_chunk for heartbeat in heartbeats]
    assert artifact_chunks == [contents[0], b"", contents[1], None, None]
    assert b"".join(heartbeat.checkpoint_chunk for heartbeat in heartbeats[3:]) == contents[2]
    assert not channel.is_checkpoint_due()
    assert not list(tmp_path.iterdir())
