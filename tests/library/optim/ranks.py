"""One rank of test_ranks.py. Run as a module, with the directory of the ranks' FileStore."""

import os
import sys
import warnings
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed.nn  # imported later, as by any optimizer, it would keep the group alive
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from kenian.objective import UnsupportedModelError
from kenian.optim import GATES, AdamW, Kenian
from tests.library.optim.training import LOSS, flatten_tensors, make_batch, make_model, train_model

SCENARIOS = {
    "unused parameter": {"find_unused_parameters": True},
    "static graph": {"static_graph": True},
    "accumulation": {},
    "summed loss": {},
    "process group": {},
    "plain module": {},
    "nan on one rank": {},
    "snr": {},
    "auto": {},
    "auto with accumulation": {},
}
PROBE_SHARDS = {1: [7], 2: [2, 5], 3: [4, 0, 3]}  # the first two rows' targets are ignored


def run_training(scenario, rank=0, world_size=1):
    """Return the weights after 50 steps, the kept and dropped probe counts, and the gate values."""
    module = make_model()
    if scenario == "unused parameter":
        module[1].unused = nn.Parameter(torch.ones(2, dtype=torch.float64))
    model = DistributedDataParallel(module, **SCENARIOS[scenario]) if world_size > 1 else module
    gate = first if (first := scenario.split()[0]) in GATES else "none"
    cap, interval = (3.0, 7) if gate == "none" else (None, 2)
    optimizer = Kenian(
        model.parameters(),
        0.02,
        correction_cap=cap,
        probe_interval=interval,
        gate=gate,
        fitted_ratio=0.9,
    )
    gate_values = []
    micro_batch_count = 2 if scenario.endswith("accumulation") and world_size > 1 else 1
    probe_loss = partial(LOSS, reduction="sum" if scenario == "summed loss" else "mean")
    probe = partial(optimizer.probe, model)
    if scenario == "process group" and world_size > 1:
        probe = partial(optimizer.probe, module, process_group=distributed.group.WORLD)
    if scenario == "plain module":
        probe = partial(optimizer.probe, module)
    for step in range(50):
        inputs, targets = make_batch(step if gate == "none" else step % 3)
        if gate == "auto":  # a sample recurs on another rank
            inputs, targets = inputs.roll(step, 0), targets.roll(step)
        probe_inputs, probe_targets = inputs.clone(), targets.clone()
        probe_targets[:2] = -100
        if scenario == "nan on one rank" and step == 7:
            probe_inputs[6] = float("nan")
        shard = torch.arange(7).split(PROBE_SHARDS[world_size])[rank]
        optimizer.zero_grad()
        for micro_batch in range(micro_batch_count):
            rows = slice(
                rank * micro_batch_count + micro_batch, None, world_size * micro_batch_count
            )
            with model.no_sync() if micro_batch < micro_batch_count - 1 else nullcontext():
                (LOSS(model(inputs[rows]), targets[rows]) / micro_batch_count).backward()
            rows = shard[micro_batch::micro_batch_count]
            probe(probe_loss, (probe_inputs[rows], probe_targets[rows]))
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            optimizer.step()
        gate_values.append(optimizer.diagnostics().gate)
    weights, diagnostics = flatten_tensors(module.parameters()), optimizer.diagnostics()
    return weights, diagnostics.probes, diagnostics.dropped_probes, gate_values


def probe_with_dropout():
    """Return the dropout seed of this rank's probe, and the resulting slice average."""
    model, batch, seeds = make_model(0.5), make_batch(0), []
    optimizer = Kenian(model.parameters(), gate="none")
    LOSS(model(batch[0]), batch[1]).backward()
    model[3].register_forward_pre_hook(lambda *_: seeds.append(torch.initial_seed()))
    optimizer.probe(model, LOSS, batch, process_group=distributed.group.WORLD)
    optimizer.step()
    return seeds[0], flatten_tensors(state["slice_avg"] for state in optimizer.state.values())


def train_independently(rank):
    """Train a separate model on each rank, for a different number of steps."""
    model = make_model(seed=rank)
    optimizer = Kenian(model.parameters(), gate="none", probe_interval=1)
    return flatten_tensors(train_model(model, optimizer, range(2 + rank)).parameters())


def get_fsdp_error():
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(make_model())
    try:
        Kenian(model.parameters()).probe(model, LOSS, make_batch(0))
    except UnsupportedModelError as error:
        return str(error)


def get_zero_redundancy_errors():
    """Return the first step's error, or None, for each optimizer that is wrapped."""
    from torch.distributed.optim import ZeroRedundancyOptimizer

    errors = []
    for optimizer_type, options in [(Kenian, {}), (AdamW, {"max_grad_norm": 1.0}), (AdamW, {})]:
        model, (inputs, targets) = DistributedDataParallel(make_model()), make_batch(0)
        optimizer = ZeroRedundancyOptimizer(model.parameters(), optimizer_type, **options)
        LOSS(model(inputs), targets).backward()
        if optimizer_type is Kenian:
            optimizer.optim.probe(model, LOSS, (inputs, targets))
        try:
            errors.append(optimizer.step())
        except UnsupportedModelError as error:
            errors.append(str(error))
    return errors


if __name__ == "__main__":
    directory = Path(sys.argv[1])
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = distributed.FileStore(str(directory / "store"), world_size)
    timeout = timedelta(seconds=120)
    distributed.init_process_group("gloo", None, timeout, world_size, rank, store)
    results = {scenario: run_training(scenario, rank, world_size) for scenario in SCENARIOS}
    results |= {"dropout": probe_with_dropout(), "independent": train_independently(rank)}
    results["fsdp"] = get_fsdp_error()
    results["zero"] = get_zero_redundancy_errors()
    torch.save(results, directory / f"{rank}.pt")
    distributed.destroy_process_group()
