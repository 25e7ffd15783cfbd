"""Training time with Kenian at the published probe settings, against PyTorch's fused AdamW.

Copies of a model train in turns, step by step, so that a noisy machine slows all alike. Kenian is
timed over whole cycles of ten steps and one probe, with the published rule and with the default
gate held open. AdamW's steps are all alike, so on the largest models, where a step takes seconds,
it takes only every third turn.
"""

import argparse
import copy
import statistics
from collections.abc import Iterator
from functools import partial

import torch
from torch import nn

from kenian import Kenian
from slice import (
    PROBE_BATCH,
    Batch,
    add_synchronization,
    build_problem,
    format_parameter_count,
    loss_fn,
    parse_options,
)
from timing import measure_median_seconds, print_table

BATCH, PROBE_INTERVAL, RATE = 128, 10, 1e-4
PLANS = {"0.1M": (4, 1), "2M": (1, 1), "10M": (1, 3), "38M": (1, 3)}  # cycles, AdamW's stride
GPU_PLAN = (10, 1)
GATES = ("none", "auto")


def train_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, batch: Batch, mixed: bool
) -> None:
    inputs, targets = batch
    optimizer.zero_grad()
    with torch.autocast(inputs.device.type, torch.bfloat16, enabled=mixed):
        loss = loss_fn(model(inputs), targets)
    loss.backward()
    if isinstance(optimizer, Kenian):
        optimizer.probe(model, loss_fn, (inputs[:PROBE_BATCH], targets[:PROBE_BATCH]))
    optimizer.step()


def measure_row(kind: str, size: str, device: str, mixed: bool) -> list[object]:
    model, batch = build_problem(kind, size, BATCH, device)
    models = {name: copy.deepcopy(model) for name in ("adamw", *GATES)}
    kenians = {
        gate: Kenian(models[gate].parameters(), RATE, probe_interval=PROBE_INTERVAL, gate=gate)
        for gate in GATES
    }
    kenians["auto"].gates[0].forced_state = True
    adamw = torch.optim.AdamW(models["adamw"].parameters(), lr=RATE, fused=True)
    steps = {
        name: add_synchronization(
            partial(train_step, models[name], optimizer, batch, mixed), device
        )
        for name, optimizer in (kenians | {"adamw": adamw}).items()
    }
    for step in steps.values():  # the first step holds the first probe, and compiles the kernel
        step()
    cycles, stride = PLANS[size] if device == "cpu" else GPU_PLAN
    times: dict[str, list[float]] = {name: [] for name in steps}
    for step_index in range(cycles * PROBE_INTERVAL):
        for name in steps if step_index % stride == stride // 2 else GATES:
            times[name].append(
                measure_median_seconds({name: steps[name]}, rounds=1, warmup=0)[name]
            )
    for diagnostics in (kenian.diagnostics() for kenian in kenians.values()):
        if diagnostics.probes != cycles + 1 or not diagnostics.correction_ratio > 0:
            raise RuntimeError(
                f"the timed steps did not probe once a cycle and correct: {diagnostics}"
            )
    baseline = statistics.mean(times["adamw"])
    return [
        kind,
        format_parameter_count(model),
        "mixed" if mixed else "float32",
        f"{baseline * 1e3:,.1f}",
        *(f"{statistics.mean(times[gate]) / baseline:.2f}×" for gate in GATES),
    ]


def measure_all(options: argparse.Namespace) -> Iterator[list[object]]:
    for kind in options.models:
        for size in options.sizes:
            for mixed in (False, True) if options.device == "cuda" else (False,):
                yield measure_row(kind, size, options.device, mixed)


if __name__ == "__main__":
    header = ["model", "parameters", "precision", "AdamW, ms a step", "published", "`auto`, open"]
    print_table(header, measure_all(parse_options(__doc__, ["ViT", "GPT"])))
