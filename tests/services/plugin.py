"""Optimizers with the side effects that the service's tests need."""

import os
import time

import torch

from kenian.optim import AdamW, Kenian
from kenian_workers import register_optimizer


def _add_step_hook(base, hook):
    class Hooked(base):
        def step(self, closure=None):
            hook()
            return super().step(closure)

    return Hooked


def _register_scaled(name, optimizer, factor=1):
    @register_optimizer(name)
    def build_optimizer(model, lr=1e-3):
        return optimizer(model.parameters(), lr=factor * lr)


_register_scaled("torch-adamw", torch.optim.AdamW)
_register_scaled("tenfold", torch.optim.AdamW, factor=10)
_register_scaled("rng-consumer", _add_step_hook(torch.optim.AdamW, lambda: torch.rand(100)))
_register_scaled("sleeper", _add_step_hook(AdamW, lambda: time.sleep(0.01)))
_register_scaled("slow-kenian", _add_step_hook(Kenian, lambda: time.sleep(0.01)))
_register_scaled("stuck", _add_step_hook(AdamW, lambda: time.sleep(600)))
_register_scaled("broken", _add_step_hook(AdamW, lambda: 1 / 0))
_register_scaled("crasher", _add_step_hook(AdamW, lambda: os._exit(1)))


@register_optimizer("waiter")
def build_waiter(model, lr=1e-3, delay_file=""):
    """Each step takes 0.1 s while the file `delay_file` exists."""
    delayed = _add_step_hook(AdamW, lambda: time.sleep(0.1 * os.path.exists(delay_file)))
    return delayed(model.parameters(), lr=lr)


@register_optimizer("gpu-user")
def build_gpu_user(model, lr=1e-3, min_share=0.0):
    """Runs out of memory on a worker that has less than `min_share` of a GPU."""
    if float(os.environ["SIMULATED_GPU_SHARE"]) < min_share:
        raise torch.OutOfMemoryError("CUDA out of memory.")
    return AdamW(model.parameters(), lr=lr)
