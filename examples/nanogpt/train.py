"""A nanoGPT-style script: a character-level GPT with DDP, gradient accumulation and checkpoints.

It runs alone, as `python train.py` or `torchrun --nproc-per-node=2 train.py`, and as the workload
that `plugin.py` registers. The six numbered lines are all that the benchmark changed.
"""

import argparse
import math
import os
from contextlib import nullcontext
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import distributed, nn
from torch.nn import functional

from kenian_workers import get_trial  # 1

parser = argparse.ArgumentParser()
parser.add_argument("--max_iters", type=int, default=200)
parser.add_argument("--seed", type=int, default=1337)
parser.add_argument("--out_dir", type=Path, default=Path("out"))
parser.add_argument("--learning_rate", type=float, default=3e-3)
config = parser.parse_args()
BLOCK_SIZE, BATCH_SIZE, ACCUMULATION_STEPS, WIDTH = 32, 8, 2, 32
trial = get_trial(lr=config.learning_rate)  # 2

is_ddp = "RANK" in os.environ
rank = int(os.environ.get("RANK", "0"))
device = f"cuda:{os.environ.get('LOCAL_RANK', '0')}" if torch.cuda.is_available() else "cpu"
if is_ddp:
    distributed.init_process_group("gloo" if device == "cpu" else "nccl")
torch.manual_seed(config.seed)

tokens = torch.tensor(list("".join(topics.values()).encode("ascii", "replace")))
held_out = len(tokens) // 20
sizes = [len(tokens) - 2 * held_out, held_out, held_out]
data = dict(zip(("train", "validation", "test"), tokens.split(sizes), strict=True))


def get_batch(split, seed):
    generator = torch.Generator().manual_seed(seed)
    starts = torch.randint(len(data[split]) - BLOCK_SIZE, (BATCH_SIZE, 1), generator=generator)
    windows = data[split][starts + torch.arange(BLOCK_SIZE + 1)].to(device)
    return windows[:, :-1], windows[:, 1:]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.projection = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.projection(heads.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.mlp_norm(x))))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(128, WIDTH), nn.Embedding(BLOCK_SIZE, WIDTH)
        self.blocks = nn.Sequential(Block(), Block(), nn.LayerNorm(WIDTH))
        self.lm_head = nn.Linear(WIDTH, 128, bias=False)

    def forward(self, inputs, labels):
        logits = self.lm_head(self.blocks(self.wte(inputs) + self.wpe.weight))
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def get_lr(step):
    """Linear warm-up, and then cosine decay to a tenth."""
    warmup = max(1, config.max_iters // 10)
    if step < warmup:
        return config.learning_rate * (step + 1) / warmup
    fraction = (step - warmup) / max(1, config.max_iters - warmup)
    return config.learning_rate * (0.55 + 0.45 * math.cos(math.pi * fraction))


@torch.no_grad()
def estimate_losses():
    return {
        split: sum(raw_model(*get_batch(split, seed)).item() for seed in range(8)) / 8
        for split in ("validation", "test")
    }


raw_model = GPT().to(device)
optimizer = trial.build_optimizer(raw_model)  # 3: was `torch.optim.AdamW(raw_model.parameters())`
first_step, checkpoint_path = 0, config.out_dir / "checkpoint.pt"
if checkpoint_path.exists():
    checkpoint = torch.load(checkpoint_path, map_location=device)
    raw_model.load_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    first_step = checkpoint["step"]
model = nn.parallel.DistributedDataParallel(raw_model) if is_ddp else raw_model

for step in range(first_step, config.max_iters):
    if step % max(1, config.max_iters // 5) == 0 and rank == 0:
        losses = estimate_losses()
        print(f"step {step}: {losses}")
        trial.report(step, **losses)  # 4
        config.out_dir.mkdir(exist_ok=True)
        state = {"model": raw_model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        torch.save(state, checkpoint_path.with_suffix(".partial"))
        checkpoint_path.with_suffix(".partial").replace(checkpoint_path)
    for group in optimizer.param_groups:
        group["lr"] = group["initial_lr"] * get_lr(step) / config.learning_rate  # 5: was `get_lr`
    for micro_step in range(ACCUMULATION_STEPS):
        inputs, labels = get_batch("train", hash((config.seed, step, micro_step, rank)) % 2**32)
        is_synchronized = not is_ddp or micro_step == ACCUMULATION_STEPS - 1
        with nullcontext() if is_synchronized else model.no_sync():
            (model(inputs, labels=labels) / ACCUMULATION_STEPS).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()

losses = estimate_losses()
print(f"rank {rank}, final: {losses}")
trial.finish(**losses)  # 6
if is_ddp:
    distributed.destroy_process_group()
