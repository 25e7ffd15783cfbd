"""The trainer on a GPU against plain PyTorch loops, on a 0.1M GPT and on the 38M ViT.

Each contender runs in its own process, so one failure does not affect the others. All warm up
(and compile) at the same time, and are then timed one after another. The data is random.
`--device cpu` runs tiny sizes, which only checks that the script works.
"""

import argparse
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial

import torch
from torch.nn import functional as F

from kenian_schemas.catalog import Choice
from kenian_schemas.tasks import Inspection, Training, Trial
from kenian_workers import Split, Workload, register_workload
from kenian_workers.context import Context
from kenian_workers.models import GPT, ViT
from kenian_workers.runner import run_task
from timing import print_table

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cuda")
parser.add_argument("--no-compile", action="store_true", help="skip the torch.compile contenders")
parser.add_argument("--timeout", type=float, default=110, help="seconds for all warm-ups")
ARGUMENTS = parser.parse_args()
DEVICE, IS_SMOKE_TEST = ARGUMENTS.device, ARGUMENTS.device == "cpu"
BATCH_SIZES = {"gpt": 2, "vit": 4} if IS_SMOKE_TEST else {"gpt": 32, "vit": 128}
STEP_COUNTS = {"gpt": 12, "vit": 12} if IS_SMOKE_TEST else {"gpt": 600, "vit": 100}
PROCESS_COUNTS = (1, 2) if IS_SMOKE_TEST else (1, 4, 12)
PLAIN_SECONDS = 0.2 if IS_SMOKE_TEST else 2.0
BFLOAT16 = "bfloat16-mixed"


@register_workload("benchmark", evaluations=10)
def build_workload(model: str) -> Workload:
    """`text-gpt` or `cifar100-vit` at their default sizes."""
    if model == "gpt":
        tokens = torch.randint(256, (4096, 65))
        data, build_model = Split(tokens[:, :-1], tokens[:, 1:]), partial(GPT, 256)
    else:
        data = Split(torch.randn(4096, 3, 32, 32), torch.randint(100, (4096,)))
        width, depth = (8, 1) if IS_SMOKE_TEST else (512, 12)
        build_model = partial(ViT, (3, 32, 32), 100, width=width, depth=depth, heads=8)
    return Workload(
        build_model=build_model,
        loss_fn=lambda logits, targets: F.cross_entropy(logits.flatten(0, -2), targets.flatten()),
        train=data,
        validation=data.take(slice(8 * BATCH_SIZES[model])),
        test=data.take(slice(8 * BATCH_SIZES[model])),
        pack_width=None,
    )


@cache
def create_plain_step(model_name: str, precision: str, is_compiled: bool) -> Callable[[], None]:
    """Return a step with the data on the device, fused AdamW, clipping and no synchronization."""
    torch.set_num_threads(1)
    workload = build_workload(model_name)
    model = workload.build_model().to(DEVICE)
    inputs, targets = (tensor.to(DEVICE) for tensor in workload.train)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def compute_loss(batch_inputs: torch.Tensor, batch_targets: torch.Tensor) -> torch.Tensor:
        return workload.loss_fn(model(batch_inputs), batch_targets)

    loss_fn = torch.compile(compute_loss) if is_compiled else compute_loss

    def run_step() -> None:
        rows = torch.randint(len(targets), (BATCH_SIZES[model_name],), device=DEVICE)
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=precision == BFLOAT16):
            loss = loss_fn(inputs[rows], targets[rows])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return run_step


def time_plain_loop(
    model: str, precision: str, is_compiled: bool = False, is_warmup: bool = False
) -> tuple[float, str]:
    """Return steps per second, and an empty note."""
    run_step, step_count = create_plain_step(model, precision, is_compiled), 0
    start_time = time.perf_counter()
    while step_count < 3 or (time.perf_counter() - start_time < PLAIN_SECONDS and not is_warmup):
        run_step()
        step_count += 1
    if DEVICE != "cpu":
        torch.cuda.synchronize()
    return step_count / (time.perf_counter() - start_time), ""


def time_trainer(
    model: str,
    precision: str,
    optimizer: str = "adamw",
    packed: bool = False,
    is_warmup: bool = False,
    gate: str | None = None,
    **recipe: object,
) -> tuple[float, str]:
    """Return training steps per second, summed over a pack's trials, and what else was seen."""
    step_count, context = 12 if is_warmup else STEP_COUNTS[model], Context(DEVICE)
    recipe |= {"precision": precision, "steps": step_count, "batch_size": BATCH_SIZES[model]}
    workload, width = Choice(name="benchmark", settings=recipe | {"model": model}), 1
    if packed:
        width = run_task(Inspection(workload=workload, optimizers=[]), context).pack_width
    settings = {"lr": 1e-4} | ({"gate": gate} if gate else {})
    trials = [Trial(seed=seed, settings=settings) for seed in range(width)]
    task = Training(
        workload=workload, optimizer=optimizer, trials=trials, phase="evaluation", packed=packed
    )
    start_time = time.perf_counter()
    outcomes = run_task(task, context).trials
    wall_rate = width * step_count / (time.perf_counter() - start_time)
    if outcomes[0].diverged:
        raise RuntimeError(f"the trial diverged: {outcomes[0].traceback}")
    notes = [f"{width} trials, {wall_rate:.1f} steps/s with set-up and evaluation"]
    rate = width * step_count / sum(outcome.train_seconds for outcome in outcomes)
    return rate, "; ".join(notes + outcomes[0].fallbacks)


def list_contenders() -> dict[str, Callable[..., tuple[float, str]]]:
    contenders = {
        "GPT float32, trainer, single": partial(time_trainer, "gpt", "float32"),
        "GPT float32, trainer, pack": partial(time_trainer, "gpt", "float32", packed=True),
        "GPT bfloat16, trainer, pack": partial(time_trainer, "gpt", BFLOAT16, packed=True),
        "ViT, eager loop": partial(time_plain_loop, "vit", BFLOAT16),
        "ViT, trainer": partial(time_trainer, "vit", BFLOAT16),
        "ViT, trainer, Kenian": partial(time_trainer, "vit", BFLOAT16, "kenian"),
        "ViT, trainer, Kenian, no gate": partial(
            time_trainer, "vit", BFLOAT16, "kenian", gate="none"
        ),
    }
    if not ARGUMENTS.no_compile:
        contenders["ViT, compiled loop"] = partial(time_plain_loop, "vit", BFLOAT16, True)
        contenders["ViT, trainer, compile"] = partial(time_trainer, "vit", BFLOAT16, compile=True)
    return contenders


def measure_rates() -> dict[str, tuple[float, str]]:
    """Return steps per second and a note for each contender that did not fail."""
    contenders, fork = list_contenders(), multiprocessing.get_context("fork")
    loops = {
        f"loop {i}": partial(time_plain_loop, "gpt", "float32") for i in range(PROCESS_COUNTS[-1])
    }
    pools = {name: ProcessPoolExecutor(1, fork) for name in contenders | loops}
    process_ids = {name: pool.submit(os.getpid).result() for name, pool in pools.items()}
    warmups = {
        name: pools[name].submit(f, is_warmup=True) for name, f in (contenders | loops).items()
    }
    deadline, results = time.monotonic() + ARGUMENTS.timeout, {}
    for name, warmup in warmups.items():
        try:
            warmup.result(max(0.0, deadline - time.monotonic()))
        except Exception:
            print(f"{name} failed in its warm-up:\n{traceback.format_exc()}", flush=True)
            pools.pop(name)
            if not warmup.done():
                os.kill(process_ids[name], signal.SIGKILL)
    runs = {name: [name] for name in contenders}
    for precision in ("float32", BFLOAT16):
        for count in PROCESS_COUNTS:
            runs[f"GPT {precision.partition('-')[0]}, {count} eager loops"] = [*loops][:count]
    for name, pool_names in runs.items():
        if not all(pool_name in pools for pool_name in pool_names):
            continue
        precision = "float32" if "float32" in name else BFLOAT16
        function = contenders.get(name, partial(time_plain_loop, "gpt", precision))
        try:
            if name not in contenders:
                _ = [
                    x.result(60)
                    for x in [pools[p].submit(function, is_warmup=True) for p in pool_names]
                ]
            values = [x.result(60) for x in [pools[p].submit(function) for p in pool_names]]
            results[name] = sum(rate for rate, _ in values), values[0][1]
            print(f"{name}: {results[name][0]:.1f} steps/s. {results[name][1]}", flush=True)
        except Exception:
            print(f"{name} failed:\n{traceback.format_exc()}", flush=True)
    for child in multiprocessing.active_children():
        child.kill()
    return results


def compare_with_targets(rates: dict[str, float]) -> list[list[str]]:
    for precision in ("float32", "bfloat16"):
        shared = [rates.get(f"GPT {precision}, {n} eager loops", 0.0) for n in PROCESS_COUNTS]
        rates[f"GPT {precision}, best count of eager loops"] = max(shared)
    comparisons = [
        ("GPT float32, trainer, pack", "GPT float32, best count of eager loops", 10),
        ("GPT bfloat16, trainer, pack", "GPT bfloat16, best count of eager loops", 10),
        ("ViT, trainer", "ViT, eager loop", 2),
        ("ViT, trainer, compile", "ViT, eager loop", 2),
        ("ViT, trainer, compile", "ViT, compiled loop", 1 / 1.1),
        ("ViT, trainer, Kenian", "ViT, trainer", 1 / 1.2),
        ("ViT, trainer, Kenian, no gate", "ViT, trainer", 1 / 1.2),
    ]
    return [
        [
            a,
            b,
            f"{rates[a] / rates[b]:.2f}×" if rates.get(a) and rates.get(b) else "not measured",
            f"{target:.2f}×",
        ]
        for a, b, target in comparisons
    ]


if __name__ == "__main__":
    rates = {name: rate for name, (rate, _) in measure_rates().items()}
    print_table(["contender", "reference", "throughput", "target"], compare_with_targets(rates))
