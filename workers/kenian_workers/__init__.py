"""Built-in workloads and optimizers, the trainer, and the plug-in API.

Names are exported lazily, so importing this package does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kenian_workers.errors import InputError
    from kenian_workers.own_loop.registration import register_command, register_training
    from kenian_workers.own_loop.script import get_trial
    from kenian_workers.own_loop.trial import Trial
    from kenian_workers.plugins.metrics import Metric
    from kenian_workers.plugins.parameter_roles import get_parameter_roles
    from kenian_workers.plugins.registry import register_optimizer, register_workload
    from kenian_workers.plugins.settings import Artifact, Bounds, HubModel, SplitSeed
    from kenian_workers.plugins.workload import Split, Workload

__all__ = [
    "Artifact",
    "Bounds",
    "HubModel",
    "InputError",
    "Metric",
    "Split",
    "SplitSeed",
    "Trial",
    "Workload",
    "get_parameter_roles",
    "get_trial",
    "register_command",
    "register_optimizer",
    "register_training",
    "register_workload",
]

_MODULES = {
    "Artifact": "plugins.settings",
    "Bounds": "plugins.settings",
    "HubModel": "plugins.settings",
    "InputError": "errors",
    "Metric": "plugins.metrics",
    "Split": "plugins.workload",
    "SplitSeed": "plugins.settings",
    "Trial": "own_loop.trial",
    "Workload": "plugins.workload",
    "get_parameter_roles": "plugins.parameter_roles",
    "get_trial": "own_loop.script",
    "register_command": "own_loop.registration",
    "register_optimizer": "plugins.registry",
    "register_training": "own_loop.registration",
    "register_workload": "plugins.registry",
}


def __getattr__(name: str) -> object:
    if name in _MODULES:
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
