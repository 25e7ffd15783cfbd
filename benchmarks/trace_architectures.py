"""`auto` against XTrace on tiny Hugging Face models, as 1 / (variance × time).

    python benchmarks/trace_architectures.py [--seeds 12] [--sequences 16] [--steps 0 100] [MODEL]

The models read the bytes of a Python source file, and the trace is that of their own loss. The two
methods take turns on each seed at the default budget, and times are the whole call's.
"""

import argparse
import inspect
import statistics
import time
from dataclasses import replace

import torch
import transformers
from torch import Tensor, nn

from kenian import estimate_trace
from timing import print_table

LENGTH = 24
DECODER = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
}
CONFIGS = {
    "gemma": DECODER,
    "t5": {"d_model": 32, "d_ff": 64, "d_kv": 8, "num_layers": 2, "num_heads": 4},
    "mixtral": DECODER | {"num_local_experts": 4},
}
TEXT = torch.tensor(list(inspect.getsource(argparse).encode("ascii", "replace")))


def draw_batch(name: str, sequences: int = 16) -> dict[str, Tensor]:
    """A decoder predicts its own input, and T5 what follows it."""
    positions = torch.randint(len(TEXT) - 2 * LENGTH, (sequences, 1)) + torch.arange(LENGTH)
    return {"input_ids": TEXT[positions], "labels": TEXT[positions + LENGTH * (name == "t5")]}


def train_model(name: str, steps: int) -> nn.Module:
    torch.manual_seed(0)
    settings = {"vocab_size": 128, "decoder_start_token_id": 0, **CONFIGS[name]}
    kind = transformers.AutoModelForSeq2SeqLM if name == "t5" else transformers.AutoModelForCausalLM
    model = kind.from_config(transformers.AutoConfig.for_model(name, **settings)).eval()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(steps):
        model(**draw_batch(name)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def compare_estimators(name: str, steps: int, sequences: int, seeds: int) -> list[object]:
    model, batches = train_model(name, steps), [draw_batch(name, sequences)]
    runs = {"auto": [], "xtrace": []}
    estimate_trace(model, None, [draw_batch(name, 2)], budget=4)  # to warm up
    for seed in range(seeds):
        for method, results in runs.items():
            start = time.process_time()
            run = estimate_trace(
                model, None, batches, method=method, seed=seed, sampling_error=False
            )
            results.append(replace(run, seconds=time.process_time() - start))
    cells, costs = [], []
    for results in runs.values():
        values, seconds = (
            [run.value for run in results],
            statistics.median(r.seconds for r in results),
        )
        reported = statistics.mean(run.stderr**2 for run in results)
        cells.append(f"{statistics.mean(values):.4g} ± {reported**0.5:.2g}, {seconds:.2f} s")
        costs.append((reported * seconds, statistics.variance(values) * seconds))
    return [
        name,
        steps,
        *cells,
        *(f"{peer / auto_runs:.0f}×" for auto_runs, peer in zip(*costs, strict=True)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=list(CONFIGS))
    parser.add_argument("--seeds", type=int, default=12)
    parser.add_argument("--steps", type=int, nargs="+", default=[0, 100])
    parser.add_argument("--sequences", type=int, default=16)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print_table(
        ["model", "steps", "auto", "xtrace", "by reported errors", "by the spread over seeds"],
        (
            compare_estimators(m, steps, arguments.sequences, arguments.seeds)
            for m in arguments.models
            for steps in arguments.steps
        ),
    )


if __name__ == "__main__":
    main()
