"""Create a script's `Trial`, from the worker's request or, stand-alone, from the arguments."""

import atexit
import os
import shutil
import tempfile
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import torch

from kenian_schemas.catalog import Value
from kenian_workers.catalog import load_installed, load_plugin
from kenian_workers.own_loop.startup import read_launch
from kenian_workers.own_loop.trial import Trial
from kenian_workers.own_loop.trial_log import TrialLog, TrialRequest
from kenian_workers.plugins.registry import OPTIMIZERS
from kenian_workers.reproducibility.seeding import derive_seed, seed_globally

_command_trial: Trial | None = None


def get_trial(
    *,
    steps: int = 1000,
    seed: int = 0,
    settings: dict[str, Value] | None = None,
    optimizer: str = "adamw",
    **optimizer_settings: Value,
) -> Trial:
    """Return this script's trial, and seed the global generators. Call it on every rank.

    The arguments apply only when the script runs stand-alone, without Kenian. Its trial then
    records nothing, and its `checkpoint_directory` is temporary.

    Args:
        steps: The value of `trial.steps`.
        seed: The value of `trial.seed`.
        settings: The value of `trial.settings`.
        optimizer: The name of the optimizer that `trial.build_optimizer` builds.
        **optimizer_settings: Its settings, such as `lr`.

    Returns:
        The trial. In a command, every call returns the same one.

    Raises:
        InputError: If `optimizer` is not registered.

    Examples:
        >>> trial = get_trial(steps=10, lr=0.01)
        >>> optimizer = trial.build_optimizer(torch.nn.Linear(2, 1))
        >>> trial.steps, optimizer.param_groups[0]["lr"]
        (10, 0.01)
    """
    global _command_trial
    if _command_trial is not None:
        return _command_trial
    if (launch := read_launch()) is None:
        _load_optimizer(optimizer)
        directory = tempfile.mkdtemp(prefix="kenian-trial-")
        atexit.register(shutil.rmtree, directory, ignore_errors=True)
        request = TrialRequest(
            seed=seed,
            steps=steps,
            device="cuda" if torch.cuda.is_available() else "cpu",
            optimizer=optimizer,
            optimizer_settings=optimizer_settings,
            directory=directory,
            settings=settings or {},
        )
        return _create_trial(request, log_path=None)
    request = TrialRequest(**launch["request"])
    _load_optimizer(request.optimizer, launch["optimizer_module"], launch["optimizer_file"])
    if request.device != "cpu":  # so that identical arms give identical results
        torch.use_deterministic_algorithms(True, warn_only=True)
    _command_trial = _create_trial(request, request.log_path)
    return _command_trial


def _load_optimizer(name: str, module_name: str | None = None, file: str = "") -> None:
    """Import only the module that registers `name`, so that no other plug-in affects the trial."""
    import_module("kenian_workers.optimizers.built_in")
    if name in OPTIMIZERS.items:
        return
    if module_name is None:
        load_installed()
    elif module_name.startswith("kenian_plugin_"):
        load_plugin(file)
    else:
        import_module(module_name)


def _create_trial(request: TrialRequest, log_path: Path | None) -> Trial:
    """Create this rank's trial. Only rank 0 logs; the others get different seeds."""
    rank = int(os.environ.get("RANK", "0"))
    seed_globally(derive_seed(request.seed, "order") + rank if rank else request.seed)
    if request.device != "cpu":
        request = replace(request, device=f"cuda:{os.environ.get('LOCAL_RANK', '0')}")
        torch.cuda.manual_seed_all(torch.initial_seed())
    log = TrialLog(None if rank else log_path)
    log.read_updates()
    return Trial(replace(request, saves_weights=request.saves_weights and not rank), log)
