"""Train with Kenian on several CPU ranks.

    torchrun --nproc-per-node 2 examples/train_ddp.py

An argument, if given, is the process group's `init_method`, such as file:///tmp/store.
"""

import os
import sys

import torch
import torch.distributed.nn  # imported later, as by any optimizer, it would keep the group alive
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from kenian import Kenian

STEPS, BATCH, PROBE_BATCH = 100, 128, 32

rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
address = sys.argv[1] if len(sys.argv) > 1 else "env://"
distributed.init_process_group("gloo", address, rank=rank, world_size=ranks)

torch.manual_seed(0)  # all ranks draw the same batches, and each takes its share of the rows
model = DistributedDataParallel(nn.Sequential(nn.Linear(4, 32), nn.GELU(), nn.Linear(32, 1)))
loss_fn = nn.MSELoss()
optimizer = Kenian(model.parameters(), lr=1e-2, gate="none")  # every batch here is fresh

for _ in range(STEPS):
    inputs = torch.randn(BATCH, 4)
    targets = inputs.sin().sum(dim=1, keepdim=True)
    shard, probe_shard = slice(rank, BATCH, ranks), slice(rank, PROBE_BATCH, ranks)
    optimizer.zero_grad()
    loss_fn(model(inputs[shard]), targets[shard]).backward()
    optimizer.probe(model, loss_fn, (inputs[probe_shard], targets[probe_shard]))
    optimizer.step()

with torch.no_grad():
    loss = loss_fn(model.module(inputs), targets)
print(f"loss {loss:.9f}, slice norm {optimizer.diagnostics().slice_norm:.9f}")  # equal on all ranks
distributed.destroy_process_group()
