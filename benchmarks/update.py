"""The time of one optimizer step, against `torch.optim.AdamW(fused=True)`.

With `--device cuda` it also reports the fraction of the GPU's measured copy bandwidth that the
update reaches, both eagerly and as a CUDA graph. It needs only the library and the kernels.
"""

import argparse
import shutil
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from kenian.optim import AdamW, Kenian, PackedKenian, Settings
from timing import measure_median_seconds, print_table

CPU_WIDTHS = (26, 118, 264, 512)  # 0.1M, 2M, 10M and 38M parameters
GPU_WIDTHS = (26, 264, 512, 1024)  # 0.1M, 10M, 38M and 151M
BYTES_PER_PARAMETER = {"AdamW": 28, "Kenian": 44}  # in float32: 7 accesses, and 6 + 5
GPU_REPEATS = 30
NEVER = 10**9
Row = list[object]


def make_parameters(width: int, device: str) -> list[Tensor]:
    """Return the 150 tensors of a 12-block vision transformer, with gradients."""
    norm = [(width,), (width,)]
    linears = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    block = 2 * norm + [shape for weight in linears for shape in (weight, weight[:1])]
    shapes = [(width, 48), (width,), *12 * block, *norm, (100, width), (100,)]
    parameters: list[Tensor] = [nn.Parameter(torch.randn(x, device=device)) for x in shapes]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    return parameters


def make_kenian(
    parameters: list[Tensor], backend: str = "auto", capturable: bool = False
) -> Kenian:
    """Return a Kenian with a random slice and no probe due, so that every step is corrected."""
    optimizer = Kenian(
        parameters, probe_interval=NEVER, gate="none", backend=backend, capturable=capturable
    )
    optimizer.param_groups[0]["last_probe"] = 0
    optimizer.step()
    for state in optimizer.state.values():
        state["slice_avg"].normal_()
    optimizer.step()
    if not optimizer.diagnostics().correction_ratio > 0:
        raise RuntimeError("the timed step would have no correction")
    return optimizer


def measure_cpu() -> Iterator[Row]:
    for width in CPU_WIDTHS:
        parameters = make_parameters(width, "cpu")
        size = sum(parameter.numel() for parameter in parameters)
        steps = {
            "fused": torch.optim.AdamW(parameters, fused=True).step,
            "adamw": AdamW(parameters).step,
            "kenian": make_kenian(parameters).step,
        }
        for threads in (1, 2):
            torch.set_num_threads(threads)
            seconds = measure_median_seconds(steps, rounds=min(101, 10**9 // size), warmup=3)
            ratios = [f"{seconds[name] / seconds['fused']:.2f}×" for name in ("kenian", "adamw")]
            yield [f"{size / 1e6:.1f}M", threads, f"{seconds['fused'] * 1e3:.2f} ms", *ratios]


def measure_packs() -> Iterator[Row]:
    """Time packs of a 10-64-64-1 MLP against one fused AdamW for each replica."""
    torch.set_num_threads(1)
    shapes = [(64, 10), (64,), (64, 64), (64,), (1, 64), (1,)]
    for replicas in (1, 8, 32):
        params = {str(i): torch.randn(replicas, *shape) for i, shape in enumerate(shapes)}
        grads = {name: torch.randn_like(param) for name, param in params.items()}
        pack = PackedKenian(params, [Settings(probe_interval=NEVER, gate="none")] * replicas)
        pack.probe(grads, lambda direction: direction)
        single_steps = []
        for replica in range(replicas):
            copies = [nn.Parameter(param[replica].clone()) for param in params.values()]
            for param, grad in zip(copies, grads.values(), strict=True):
                param.grad = grad[replica].clone()
            single_steps.append(torch.optim.AdamW(copies, fused=True).step)
        steps = {"pack": partial(pack.step, grads), "fused": partial(call_all, *single_steps)}
        seconds = measure_median_seconds(steps, rounds=301, warmup=3)
        yield [replicas, *(f"{seconds[name] * 1e6:.0f} µs" for name in ("pack", "fused"))]


def call_all(*functions: Callable[[], object]) -> None:
    for function in functions:
        function()


def time_on_gpu(function: Callable[[], object]) -> float:
    """Return the seconds per call, host time included, when calls are queued back to back."""
    repeated = partial(call_all, *[function] * GPU_REPEATS, torch.cuda.synchronize)
    return measure_median_seconds({"calls": repeated}, rounds=5)["calls"] / GPU_REPEATS


def time_as_graph(optimizer: AdamW) -> tuple[float, float]:
    """Return the seconds per staged replay, and the median seconds of one on the device alone."""
    optimizer.step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        optimizer.execute_step()
    total_seconds = time_on_gpu(partial(call_all, optimizer.stage_step, graph.replay))
    torch.cuda._sleep(10**8)  # clock cycles, in which the host queues all of the following
    events = []
    for _ in range(GPU_REPEATS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        call_all(optimizer.stage_step, start.record, graph.replay, end.record)
        events.append((start, end))
    torch.cuda.synchronize()
    milliseconds = sorted(start.elapsed_time(end) for start, end in events)
    return total_seconds, milliseconds[GPU_REPEATS // 2] / 1e3


def measure_gpu(bandwidth: float) -> Iterator[Row]:
    for backend in ["triton", "cuda"] if shutil.which("nvcc") else ["triton"]:
        for width in GPU_WIDTHS:
            parameters = make_parameters(width, "cuda")
            size = sum(parameter.numel() for parameter in parameters)
            fused_seconds = time_on_gpu(torch.optim.AdamW(parameters, fused=True).step)
            builders: dict[str, Callable[..., AdamW]] = {"AdamW": AdamW, "Kenian": make_kenian}
            for name, build in builders.items():
                eager_seconds = time_on_gpu(build(parameters, backend=backend).step)
                graph_seconds = time_as_graph(build(parameters, backend=backend, capturable=True))
                floor = BYTES_PER_PARAMETER[name] * size / bandwidth
                cells = [
                    f"{x * 1e3:.3f} ms, {floor / x:.0%}" for x in (eager_seconds, *graph_seconds)
                ]
                yield [f"{size / 1e6:.1f}M", backend, name, f"{fused_seconds * 1e3:.3f} ms", *cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    torch.manual_seed(0)
    if parser.parse_args().device == "cpu":
        header = ["parameters", "threads", "fused AdamW", "`Kenian`", "our `AdamW`"]
        print_table(header, measure_cpu())
        print()
        print_table(["replicas", "`PackedKenian`", "fused AdamW, one by one"], measure_packs())
        return
    source = torch.randn(2**28, device="cuda")
    bandwidth = 2 * source.nbytes / time_on_gpu(partial(torch.empty_like(source).copy_, source))
    print(f"{torch.cuda.get_device_name()}; percentages are of {bandwidth / 1e9:.0f} GB/s\n")
    header = ["parameters", "back end", "optimizer", "fused AdamW", "eager", "graph", "device only"]
    print_table(header, measure_gpu(bandwidth))


if __name__ == "__main__":
    main()
