import gc
import itertools
import sys
import weakref
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch

from kenian_schemas.catalog import Choice
from kenian_schemas.tasks import Calibration
from kenian_workers import InputError
from kenian_workers.catalog import load_catalog
from kenian_workers.context import Context
from kenian_workers.loading import load_workload
from kenian_workers.runner import run_task
from kenian_workers.training.learner import TrialSetup
from kenian_workers.training.step import ModelLearner, OptimizerSpec
from tests.workers.rank_processes import RankProcesses
from tests.workers.toys import BUILT_IN, create_task, get_active_settings, get_losses, strip_timing

PLUGIN = Path(__file__).with_name("rank_plugin.py")
_GROUP_REFERENCES = []
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("registry")]


def create_rank_task(optimizer, settings=None, **workload_settings):
    choice = Choice(name="ranks", settings=workload_settings)
    return create_task(
        choice,
        optimizer,
        [(3, {"lr": 0.01} | get_active_settings(optimizer) | (settings or {}))],
        phase="evaluation",
    )


def train_on_group(group, task, resume_path=None, save_at=None):
    load_catalog([PLUGIN])
    paths, step_counter = [], itertools.count()
    context = Context(
        group=group,
        resume_path=resume_path,
        is_checkpoint_due=lambda: next(step_counter) == save_at,
        save_checkpoint=paths.append,
    )
    (outcome,) = run_task(replace(task, ranks=group.size() if group else 1), context).trials
    return outcome, paths


def assert_matches_one_process(processes, size, task):
    single, _ = train_on_group(None, task)
    outcomes = [outcome for outcome, _ in processes.call(size, train_on_group, task)]
    assert all(get_losses(outcome) == get_losses(outcomes[0]) for outcome in outcomes)
    for values, expected in zip(get_losses(outcomes[0]), get_losses(single), strict=True):
        assert values == pytest.approx(expected, rel=1e-9)
    assert outcomes[0].test_accuracy == single.test_accuracy
    assert outcomes[0].gradient_evaluations == pytest.approx(single.gradient_evaluations)
    assert outcomes[0].batch_order_hash == single.batch_order_hash
    assert not single.diverged
    return single


@pytest.mark.parametrize(
    ("size", "has_ignored_targets", "gate"),
    [(2, False, "auto"), (2, True, "none"), (3, False, "none"), (3, True, "auto")],
)
def test_kenian_on_uneven_and_empty_shards_matches_one_process(
    processes, size, has_ignored_targets, gate
):
    step_count = 30 if gate == "auto" else 14  # `auto` opens by step 24; an epoch has 7 steps
    outcome = assert_matches_one_process(
        processes,
        size,
        create_rank_task(
            "kenian", {"gate": gate}, has_ignored_targets=has_ignored_targets, steps=step_count
        ),
    )
    assert outcome.curve.diagnostics["correction_ratio"][-1] > 0


@pytest.mark.parametrize("name", [*BUILT_IN, "lbfgs"])
def test_every_optimizer_matches_one_process(processes, name):
    # SOAP's first eigenvectors span a null space, in which rounding picks their directions.
    steps = 1 if name == "soap" else 12
    assert_matches_one_process(processes, 2, create_rank_task(name, steps=steps))


def test_an_empty_rank_and_the_trace_penalty_match_one_process(processes):
    penalty = {"trace_penalty": 0.05, "trace_penalty_method": "coloring"}
    assert_matches_one_process(
        processes, 3, create_rank_task("kenian", {"gate": "none"}, steps=12, batch_size=2)
    )
    assert_matches_one_process(
        processes, 3, create_rank_task("adamw", penalty, steps=6, probe_fraction=0.6)
    )


@pytest.mark.parametrize("name", ["kenian", "sam", "soap", "schedule-free-adamw"])
def test_rank_0s_checkpoint_resumes_all_exactly_with_dropout_and_batch_norm(processes, name):
    task = create_rank_task(name, noisy=True, steps=16, batch_size=16)
    (expected, [path]), (_, rank_1_paths) = processes.call(2, train_on_group, task, None, 11)
    assert rank_1_paths == []
    outcome, _ = processes.call(2, train_on_group, task, path)[0]
    assert strip_timing(outcome) == strip_timing(expected)
    assert outcome.curve.seconds[0] == expected.curve.seconds[0]


@pytest.mark.parametrize("name", ["kenian", "soap"])
@pytest.mark.parametrize("rejects_non_finite", [False, True])
def test_all_ranks_agree_on_divergence(processes, name, rejects_non_finite):
    task = create_rank_task(
        name, {"lr": 1e30}, batch_size=2, rejects_non_finite=rejects_non_finite, precision="float32"
    )
    results = processes.call(3, train_on_group, task)
    assert [outcome.diverged for outcome, _ in results] == [True] * 3


@pytest.mark.parametrize(
    ("name", "reason"), [("second-order", "differentiates"), ("drifting", "uses more")]
)
def test_an_optimizer_that_cannot_be_distributed_is_rejected_by_name(processes, name, reason):
    for future in processes.start(2, train_on_group, create_rank_task(name, steps=2)):
        with pytest.raises(InputError, match=f"'{name}' {reason}"):
            future.result(timeout=60)


def run_calibration(group):
    load_catalog([PLUGIN])
    arms = [Choice(name=name, settings={}) for name in ("adamw", "kenian")]
    workload = Choice(name="ranks", settings={})
    task = Calibration(workload=workload, optimizers=arms, packed=False, width=1)
    return run_task(task, Context(group=group)).seconds_per_step


def test_a_group_calibrates_together(processes):
    assert [len(seconds) for seconds in processes.call(2, run_calibration)] == [2, 2]


def track_group(group):
    torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
    _GROUP_REFERENCES.append(weakref.ref(group))


def count_live_groups():
    gc.collect()
    return sum(reference() is not None for reference in _GROUP_REFERENCES)


def test_a_process_group_is_freed_after_its_task(tmp_path):
    with closing(RankProcesses(1, tmp_path)) as new_processes:
        new_processes.call(1, track_group)
        assert new_processes.processes[0].submit(count_live_groups).result() == 0


def sum_ranks(group):
    total = torch.tensor(group.rank())
    torch.distributed.all_reduce(total, group=group)
    return int(total), sys.excepthook is sys.__excepthook__


def test_ranks_rendezvous_at_a_port_and_then_in_a_file(processes):
    assert processes.call(3, sum_ranks, address="127.0.0.1") == [(3, True)] * 3
    assert processes.call(2, sum_ranks) == [(1, True)] * 2


@pytest.mark.parametrize(
    ("name", "settings"),
    [("kenian", {}), ("sam", {}), ("adamw", {"trace_penalty": 0.05})],
    ids=str,
)
def test_ranks_with_micro_batches_match_one_process_on_whole_batches(processes, name, settings):
    recipe = {"steps": 8, "batch_size": 11, "probe_fraction": 0.7, "has_ignored_targets": True}
    expected, _ = train_on_group(None, create_rank_task(name, settings, **recipe))
    task = create_rank_task(name, settings, micro_batch_size=2, **recipe)
    (outcome, _), _ = processes.call(2, train_on_group, task)
    for values, expected_values in zip(get_losses(outcome), get_losses(expected), strict=True):
        assert values == pytest.approx(expected_values, rel=1e-9)


def record_reduction_events(group, bucket_bytes):
    """Return the sizes of a step's all-reduces, between the backward passes of layer 0."""
    load_catalog([PLUGIN])
    workload = Choice(
        name="ranks", settings={"batch_size": 8, "micro_batch_size": 2, "noisy": True}
    )
    loaded_workload = replace(load_workload(workload, Context()), group=group)
    model, events, all_reduce = loaded_workload.build_model(0), [], torch.distributed.all_reduce
    model[0].weight.register_hook(lambda _: events.append("layer 0"))
    setup = TrialSetup(loaded_workload, Choice(name="adamw", settings={}), 0)

    def record_all_reduce(tensor, **options):
        events.append(tensor.numel())
        return all_reduce(tensor, **options)

    with (
        mock.patch("torch.distributed.all_reduce", record_all_reduce),
        mock.patch("kenian_workers.training.distributed.BUCKET_BYTES", bucket_bytes),
    ):
        ModelLearner(setup, model, OptimizerSpec()).run_step(0)
    return events, [parameter.grad.tolist() for parameter in model.parameters()]


def test_one_all_reduce_follows_the_micro_batches_and_overlaps_the_last_backward_pass(processes):
    (events, gradients), _ = processes.call(2, record_reduction_events, 1 << 20)
    assert events[:-1] == ["layer 0", "layer 0"]
    for bucket_events, bucket_gradients in processes.call(2, record_reduction_events, 256):
        assert bucket_events[0] == "layer 0"
        assert bucket_events.index("layer 0", 1) > 2  # buckets were sent before the pass had ended
        assert sum(size for size in bucket_events if size != "layer 0") == events[-1]
        assert bucket_gradients == gradients
