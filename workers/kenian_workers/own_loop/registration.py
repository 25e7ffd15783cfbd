"""Register a user's training function or command as a workload."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from inspect import Parameter, Signature
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from kenian_schemas.catalog import Direction, Settings
from kenian_workers.errors import PluginError
from kenian_workers.plugins.registry import (
    DEFAULT_RATES,
    WORKLOADS,
    Registered,
    check_name,
    create_workload_decorator,
    get_caller_file,
    override_recipe_defaults,
)
from kenian_workers.reproducibility.hashes import COMMAND_FILES

# Another file among the arguments may be an output. If it is read, the input record covers it.
_SOURCE_SUFFIXES = (".py", ".sh", ".yaml", ".yml", ".toml", ".gin", ".cfg", ".ini")

type PathArgument = str | os.PathLike[str]


@dataclass(frozen=True)
class OwnLoop:
    """How to run a user's training loop. `command` is empty for a training function.

    `source` is the file that registered it, and `files` are the scripts and configuration files
    among the command's arguments.
    """

    source: Path
    directory: Path
    inputs: list[Path] | None
    command: Sequence[str] = ()
    files: Sequence[Path] = ()


OWN_LOOPS: WeakKeyDictionary[Registered[Any], OwnLoop] = WeakKeyDictionary()


def register_training[Function: Callable[..., Mapping[str, Any] | None]](
    name: str,
    *,
    rates: Sequence[float] = DEFAULT_RATES,
    steps: int = 1000,
    optimizer_defaults: Settings | None = None,
    metrics: Mapping[str, Direction] | None = None,
    inputs: Sequence[PathArgument] | None = None,
) -> Callable[[Function], Function]:
    """Register `train(trial, ...)` as a workload, whose settings are its keywords and `steps`.

    The function returns `{"validation": loss, "test": loss}`, or calls `trial.finish`.

    Args:
        name: The workload's name in a spec.
        rates: The learning rates at which the baseline's search starts.
        steps: The default of `trial.steps`.
        optimizer_defaults: Replaces the default of every optimizer that has such a setting.
        metrics: For each metric besides the loss, whether "lower" or "higher" is better. Each
            reported value is then a mapping of these names and "loss".
        inputs: Files and directories, relative to the plug-in, that cover everything the loop
            reads through other programs or the network. Without it, such a loop is never cached.

    Returns:
        A decorator that registers the function and returns it unchanged.

    Raises:
        PluginError: If `name` is invalid or taken, or a direction is invalid.

    Examples:
        >>> @register_training("regression", rates=[1e-3, 1e-2], steps=100)  # doctest: +SKIP
        ... def train(trial, width=32): ...
    """
    check_name(name, "training")
    source = get_caller_file()
    decorator = _create_decorator(name, source, rates, steps, optimizer_defaults, metrics)

    def register_function(function: Function) -> Function:
        decorator(function)
        directory = source.absolute().parent
        OWN_LOOPS[WORKLOADS[name]] = OwnLoop(source, directory, _resolve_inputs(directory, inputs))
        return function

    return register_function


def register_command(
    name: str,
    command: Sequence[PathArgument],
    *,
    rates: Sequence[float] = DEFAULT_RATES,
    steps: int = 1000,
    settings: Settings | None = None,
    directory: PathArgument = ".",
    optimizer_defaults: Settings | None = None,
    metrics: Mapping[str, Direction] | None = None,
    inputs: Sequence[PathArgument] | None = None,
) -> None:
    """Register a command as a workload. Its script calls `get_trial` and `trial.finish`.

    Args:
        name: The workload's name in a spec.
        command: The program and its arguments, run without a shell. `{seed}`, `{steps}` and
            `{checkpoint_directory}` in an argument are replaced by the trial's.
        rates: The learning rates at which the baseline's search starts.
        steps: The default of `trial.steps`.
        settings: The workload's other settings with their defaults. The script reads them from
            `trial.settings`; they never enter the command line.
        directory: The working directory, relative to the plug-in.
        optimizer_defaults: As for `register_training`.
        metrics: As for `register_training`.
        inputs: As for `register_training`, but relative to `directory`.

    Raises:
        PluginError: If `name` is invalid or taken, `command` is not a list of strings, a setting
            is not a JSON value, or `directory` does not exist.

    Examples:
        >>> command = ["torchrun", "--nproc-per-node=gpu", "train.py", "--max_iters={steps}"]
        >>> register_command("my-script", command, rates=[1e-3], steps=5000)  # doctest: +SKIP
    """
    check_name(name, "command")
    source = get_caller_file()
    is_list = isinstance(command, list | tuple) and len(command) > 0
    if not is_list or not all(isinstance(argument, str | os.PathLike) for argument in command):
        raise PluginError(
            f'The command {name!r} must be a list of strings, such as ["python", "train.py"]; '
            f"got {command!r}."
        )
    working_directory = Path(os.path.normpath(source.absolute().parent / directory))
    if not working_directory.is_dir():
        raise PluginError(f"The directory {working_directory} of {name!r} does not exist.")
    arguments = [os.fspath(argument) for argument in command]

    def describe_settings() -> None: ...

    describe_settings.__doc__ = f"Runs `{' '.join(arguments)}`."
    describe_settings.__signature__ = _create_signature(name, settings or {})  # type: ignore[attr-defined]
    _create_decorator(name, source, rates, steps, optimizer_defaults, metrics)(describe_settings)
    registered = WORKLOADS[name]
    if invalid := sorted((settings or {}).keys() - registered.keywords.keys()):
        raise PluginError(
            f"The default of the setting {invalid[0]!r} of {name!r} must be a number, a string, a "
            "boolean, None, or a list of numbers or strings."
        )
    entry = replace(registered.entry, is_command=True)
    registered = WORKLOADS.items[name] = replace(registered, entry=entry)
    files = _find_argument_files(arguments, working_directory)
    COMMAND_FILES.setdefault(source, {})[name] = files
    declared_inputs = _resolve_inputs(working_directory, inputs)
    OWN_LOOPS[registered] = OwnLoop(source, working_directory, declared_inputs, arguments, files)


def _create_decorator(
    name: str,
    source: Path,
    rates: Sequence[float],
    steps: int,
    optimizer_defaults: Settings | None,
    metrics: Mapping[str, Direction] | None,
) -> Callable[[Any], Any]:
    directions: dict[str, Direction] = {"loss": "lower", **(metrics or {})}
    if not set(directions.values()) <= {"lower", "higher"}:
        raise PluginError(f'Each of the `metrics` of {name!r} must be "lower" or "higher".')
    recipe = override_recipe_defaults({"steps": steps})
    return create_workload_decorator(name, source, rates, optimizer_defaults, recipe, directions)


def _create_signature(name: str, settings: Settings) -> Signature:
    """Return the signature of a training function that has these settings."""
    try:
        keywords = [Parameter(k, Parameter.KEYWORD_ONLY, default=v) for k, v in settings.items()]
        return Signature([Parameter("trial", Parameter.POSITIONAL_ONLY), *keywords])
    except (TypeError, ValueError) as error:
        raise PluginError(f"The `settings` of {name!r} are invalid: {error}.") from error


def _resolve_inputs(directory: Path, inputs: Sequence[PathArgument] | None) -> list[Path] | None:
    if isinstance(inputs, str | os.PathLike):
        inputs = [inputs]
    return None if inputs is None else [directory / Path(path).expanduser() for path in inputs]


def _find_argument_files(arguments: Sequence[str], directory: Path) -> list[Path]:
    """Return the scripts and configuration files that the arguments name, also after `-m`."""
    names = [
        argument.replace(".", "/") + ".py" if previous == "-m" else argument
        for previous, argument in zip(["", *arguments], arguments, strict=False)
    ]
    paths = [Path(os.path.normpath(directory / name)) for name in names]
    return [path for path in paths if path.suffix in _SOURCE_SUFFIXES and os.path.isfile(path)]
