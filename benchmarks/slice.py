"""Time and peak memory of the exact third-order slice, against nested autograd.

Nested autograd gets PyTorch's math attention, the only kind that it can differentiate twice, and
is timed although its result is wrong through LayerNorm. It needs no part of the service.
"""

import argparse
import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from kenian import third_order_slice
from kenian.taylor import engine_check, matrices
from kenian_workers.models import CNN, GPT, MLP, ViT
from timing import measure_median_seconds, print_table

PROBE_BATCH, TOKENS, IMAGE, CLASSES, VOCABULARY = 32, 64, (3, 32, 32), 100, 256
TRANSFORMERS = {"0.1M": (64, 2, 4), "2M": (200, 4, 5), "10M": (384, 6, 6), "38M": (512, 12, 8)}
MLPS = {"0.1M": (104, 2), "2M": (1024, 2), "10M": (2048, 3), "38M": (4096, 3)}
CNN_WIDTHS = {"0.1M": 16, "2M": 76, "10M": 168, "38M": 328}
Batch = tuple[Tensor, Tensor]


def build_problem(kind: str, size: str, rows: int, device: str) -> tuple[nn.Module, Batch]:
    """Return a model and a random batch. The ViT has 64 patches, and the GPT 64 tokens of bytes."""
    torch.manual_seed(0)
    width, depth, heads = TRANSFORMERS[size]
    inputs, targets = torch.randn(rows, *IMAGE), torch.randint(CLASSES, (rows,))
    model: nn.Module
    if kind == "ViT":
        model = ViT(IMAGE, CLASSES, width=width, depth=depth, heads=heads)
    elif kind == "GPT":
        model = GPT(VOCABULARY, context=TOKENS, width=width, depth=depth, heads=heads)
        inputs, targets = torch.randint(VOCABULARY, (2, rows, TOKENS))
    elif kind == "CNN":
        model = CNN(IMAGE, CLASSES, width=CNN_WIDTHS[size], depth=3)
    else:
        model = MLP(784, CLASSES, width=MLPS[size][0], depth=MLPS[size][1])
        inputs = torch.randn(rows, 784)
    return model.to(device), (inputs.to(device), targets.to(device))


def loss_fn(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, -2), targets.flatten())


def format_parameter_count(model: nn.Module) -> str:
    return f"{sum(parameter.numel() for parameter in model.parameters()) / 1e6:.1f}M"


def parse_options(description: str | None, kinds: list[str]) -> argparse.Namespace:
    """On a GPU the default is the published 38M ViT."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--models", nargs="+", choices=kinds)
    parser.add_argument("--sizes", nargs="+", choices=list(TRANSFORMERS))
    options = parser.parse_args()
    on_cpu = options.device == "cpu"
    options.models = options.models or (kinds if on_cpu else ["ViT"])
    options.sizes = options.sizes or (["0.1M", "2M", "10M"] if on_cpu else ["38M"])
    print(
        f"{torch.get_num_threads()} thread(s)\n" if on_cpu else f"{torch.cuda.get_device_name()}\n"
    )
    return options


def add_synchronization(call: Callable[[], object], device: str) -> Callable[[], None]:
    """Wrap `call` so that it waits for the device."""

    def run_synchronized() -> None:
        call()
        if device == "cuda":
            torch.cuda.synchronize()

    return run_synchronized


def compute_gradient(model: nn.Module, batch: Batch) -> None:
    torch.autograd.grad(loss_fn(model(batch[0]), batch[1]), list(model.parameters()))


def compute_nested_slice(model: nn.Module, batch: Batch, direction: dict[str, Tensor]) -> None:
    parameters = list(model.parameters())
    with sdpa_kernel(SDPBackend.MATH):
        loss = loss_fn(model(batch[0]), batch[1])
    gradients = torch.autograd.grad(loss, parameters, create_graph=True)
    steps = list(direction.values())
    products = torch.autograd.grad(gradients, parameters, steps, create_graph=True)
    torch.autograd.grad(products, parameters, steps, allow_unused=True)


def measure_peak_bytes(call: Callable[[], object], device: str) -> int:
    """Return the peak tensor memory of `call`, above that at its start."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        call()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())))


def measure_row(kind: str, size: str, device: str) -> list[object]:
    model, batch = build_problem(kind, size, PROBE_BATCH, device)
    length = math.sqrt(sum(parameter.numel() for parameter in model.parameters()))
    direction = {name: torch.randn_like(p) / length for name, p in model.named_parameters()}
    taylor = partial(third_order_slice, model, loss_fn, batch, direction)
    taylor()  # the first call on a model includes the check

    def run_first_call() -> None:
        with mock.patch.object(engine_check, "_VERIFIED", {}):
            taylor()

    def run_without_onednn() -> None:
        with mock.patch.object(matrices, "MIN_ONEDNN_MULTIPLICATIONS", math.inf):
            taylor()

    calls = {
        "gradient": partial(compute_gradient, model, batch),
        "nested": partial(compute_nested_slice, model, batch, direction),
        "taylor": taylor,
        "checked": run_first_call,
        "same products": run_without_onednn,
    }
    memory = {
        name: measure_peak_bytes(calls[name], device) for name in ("nested", "taylor")
    }  # warms up
    is_slow = device == "cpu" and kind in ("ViT", "GPT")
    rounds = {"0.1M": 7, "2M": 3}.get(size, 2) if is_slow else 7
    time = measure_median_seconds(
        {k: add_synchronization(call, device) for k, call in calls.items()}, rounds, warmup=0
    )
    return [
        kind,
        format_parameter_count(model),
        f"{time['nested'] * 1e3:,.1f}",
        f"{time['taylor'] * 1e3:,.1f}",
        f"{time['nested'] / time['taylor']:.1f}×",
        f"{time['nested'] / time['same products']:.1f}×",
        f"{time['nested'] / time['checked']:.1f}×",
        f"{time['taylor'] / time['gradient']:.1f}",
        f"{(time['checked'] - time['taylor']) / time['gradient']:.1f}",
        f"{memory['taylor'] / memory['nested']:.2f}×",
    ]


def measure_rows(options: argparse.Namespace) -> Iterator[list[object]]:
    for kind in options.models:
        for size in options.sizes:
            yield measure_row(kind, size, options.device)


if __name__ == "__main__":
    header = ["model", "parameters", "nested, ms", "Taylor, ms", "speed-up", "without oneDNN"]
    table = measure_rows(parse_options(__doc__, ["ViT", "GPT", "CNN", "MLP"]))
    costs = ["slice, in gradients", "check, in gradients", "peak memory"]
    print_table([*header, "first call", *costs], table)
