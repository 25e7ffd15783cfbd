"""An optimizer plug-in: `kenian run SPEC --plugin examples/my_optimizer.py`."""

import torch

from kenian_workers import register_optimizer


class Signum(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                average = self.state[p].setdefault("average", torch.zeros_like(p))
                average.lerp_(p.grad, 1 - group["momentum"])
                p.sub_(average.sign(), alpha=group["lr"])


@register_optimizer("my-optimizer")
def build_signum(model, lr=1e-3, momentum=0.9):
    """Signum: steps by the sign of the gradient's moving average."""
    return Signum(model.parameters(), {"lr": lr, "momentum": momentum})
