"""Unwrap a user's model, and run it without side effects."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from kenian.objective.errors import UnsupportedModelError
from kenian.torch_internals import get_buffer_table, get_compiled_original

# By name, since importing these classes takes a second.
_SHARDED = {"FSDPModule", "FullyShardedDataParallel", "DTensor", "FlatParameter", "ShardedTensor"}


def unwrap_model(model: nn.Module) -> "tuple[nn.Module, distributed.ProcessGroup | None]":
    """Return the module inside parallel and compiled wrappers, and DDP's process group.

    Through DDP, `autograd.grad` is silently rank-local; a compiled graph has no double backward.
    """
    group = None
    while True:
        if isinstance(model, DistributedDataParallel):
            group = model.process_group
        if isinstance(model, DistributedDataParallel | nn.DataParallel):
            model = model.module
        elif (original := get_compiled_original(model)) is not None:
            model = original
        else:
            return model, group


def get_trainable_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters that require a gradient, by name.

    Raises:
        UnsupportedModelError: If one is sharded, lazy or on the meta device.
        ValueError: If there is none.
    """
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    for name, member in (*parameters.items(), *model.named_modules()):
        is_partitioned = hasattr(member, "ds_numel")  # by DeepSpeed's ZeRO-3
        if is_partitioned or any(cls.__name__ in _SHARDED for cls in type(member).__mro__):
            raise UnsupportedModelError(
                f"{repr(name) if name else 'the model'} is sharded, so this process lacks its full "
                "parameters. Load the full weights into a plain module, or use "
                "DistributedDataParallel"
            )
    for name, parameter in parameters.items():
        if nn.parameter.is_lazy(parameter) or parameter.is_meta:
            raise UnsupportedModelError(
                f"parameter {name!r} has no values: it is offloaded, on the meta device, or "
                "belongs to a lazy module that has not run yet"
            )
    if not any(parameter.numel() for parameter in parameters.values()):
        raise ValueError("the model has no trainable parameters")
    return parameters


@contextmanager
def isolate_model(model: nn.Module, generator: torch.Generator | None = None) -> Iterator[None]:
    """Run the model on copies of its buffers, and with separately seeded random generators.

    The seed is one draw from `generator`, or from torch's global generator if that is None.
    On exit the buffers and the random states of torch, NumPy and Python are restored.
    The real buffers are never written, so a graph that saved them can still run backward.
    """
    buffer_entries = [
        (get_buffer_table(module), name, buffer)
        for module in model.modules()
        for name, buffer in get_buffer_table(module).items()
        if buffer is not None
    ]
    copies = {id(buffer): buffer.clone() for _, _, buffer in buffer_entries}
    generators = [torch.default_generator]
    if torch.cuda.is_initialized():
        generators += torch.cuda.default_generators
    states = [rng.get_state() for rng in generators]
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        seed = draw_seed(generator)
        if generator in generators:  # keep its advanced state, or the seed would never change
            states[generators.index(generator)] = generator.get_state()
        for rng in generators:
            rng.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        for buffers, name, buffer in buffer_entries:
            buffers[name] = copies[id(buffer)]
        yield
    finally:
        for buffers, name, buffer in buffer_entries:
            buffers[name] = buffer
        for rng, state in zip(generators, states, strict=True):
            rng.set_state(state)
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def draw_seed(generator: torch.Generator | None) -> int:
    """Draw one seed from `generator`, or from torch's global generator."""
    device = "cpu" if generator is None else generator.device
    return int(torch.randint(2**62, (), generator=generator, device=device))
