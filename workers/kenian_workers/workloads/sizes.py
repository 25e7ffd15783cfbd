"""The settings that size a model, and their limits."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, ParamSpec

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from kenian_workers.errors import InputError
from kenian_workers.plugins.settings import Bounds

MAX_PARAMETERS = 1_000_000_000
_INITIALIZERS = {nn.init.normal_, nn.init.uniform_, nn.init.kaiming_uniform_}

Width = Annotated[int, Bounds(at_least=1, at_most=16_384)]
Depth = Annotated[int, Bounds(at_least=1, at_most=64)]
Stages = Annotated[int, Bounds(at_least=1, at_most=8)]
Heads = Annotated[int, Bounds(at_least=1, at_most=128)]
Patch = Annotated[int, Bounds(at_least=1, at_most=32)]
Context = Annotated[int, Bounds(at_least=2, at_most=8192)]
Dropout = Annotated[float, Bounds(at_least=0, below=1)]

Arguments = ParamSpec("Arguments")


class SizedModel:
    """A model's constructor and arguments, checked without allocating the model."""

    def __init__(
        self,
        model: Callable[Arguments, nn.Module],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> None:
        self.build = partial(model, *args, **kwargs)
        try:
            with torch.device("meta"), _SkipInitialization():
                self.parameters = sum(parameter.numel() for parameter in self.build().parameters())
        except ValueError as error:
            raise InputError(f"The model settings are invalid: {error}.") from error
        check_parameter_count(self.parameters, "Lower `width` or `depth`.")


def check_parameter_count(count: int, remedy: str) -> None:
    if count > MAX_PARAMETERS:
        raise InputError(
            f"The model would have {count:,} parameters, and the limit is {MAX_PARAMETERS:,}. "
            + remedy
        )


class _SkipInitialization(TorchFunctionMode):
    """Random initialization on the meta device imports PyTorch's compiler, taking a second."""

    def __torch_function__(self, func, types, args=(), kwargs=None):  # type: ignore[no-untyped-def]
        return kwargs["tensor"] if func in _INITIALIZERS else func(*args, **(kwargs or {}))
